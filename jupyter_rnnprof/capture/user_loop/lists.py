"""Finds the lists that feed a loop which has no DataLoader: rows that it slices, or batches that are ready."""

import ast
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from types import FrameType
from typing import Any

from torch import Tensor

from ...rerun.axes import SequenceAxis
from ...results.loop import SeenBatchList, SeenSlices
from . import source
from .cutting import fill_of, padded_groups
from .fields import BatchField, best_source, fields_of, has_rows, text_source
from .scope import Scope, function_of, keyed

_MOST_SKIPPED = 16  # Batches among which the running one is looked for.


def batch_list_in(scope: Scope, axes: Sequence[SequenceAxis]) -> SeenBatchList | None:
    """The one list that the innermost loop reads, if the running batch is in it and can be taken apart."""
    found = next(((frame, loops[0]) for frame in scope.users if (loops := source.loops_around(frame))), None)
    if found is None or len(axes) != 1 or (header := source.header_of(found[1])) is None:
        return None
    variables = scope.visible_in(found[0])
    names = {name.id for name in source.names_in(header.iter) if type(variables.get(name.id)) is list}
    for batch in variables[name := names.pop()][:_MOST_SKIPPED] if len(names) == 1 else ():
        fields, keys = fields_of([("", batch)]), [key for key, _ in keyed(batch)] or [""]
        parts = {each.path: each for each in fields if each.shape and each.path in keys}
        is_plain = len(parts) == len(keys) and (type(batch) in (tuple, list, Tensor) or keys[0].startswith('["'))
        if is_plain and (seen := best_source(fields, axes[0])) and (groups := padded_groups(fields, axes)):
            times, rows = groups[0].tensors, len(seen[1])
            if all(times[key] < 2 if key in times else part.shape[0] == rows for key, part in parts.items()):
                fills = {key: fill_of(parts[key], times[key], seen[1]) if key in times else None for key in keys}
                return SeenBatchList(scope.variable(name, found[0]), groups[0], fills)
    return None


def slices_in(scope: Scope, axis: SequenceAxis, has_tokenizer: bool) -> SeenSlices | None:
    """The innermost loop that cuts the running batch out of longer lists."""
    for frame in scope.users:
        for loop in source.loops_around(frame):
            if (found := _slices_of(loop, frame, scope, axis, has_tokenizer)) is not None:
                return found
    return None


def _slices_of(loop: ast.AST, frame: FrameType, scope: Scope, axis: SequenceAxis, text: bool) -> SeenSlices | None:
    header, variables = source.header_of(loop), scope.visible_in(frame)
    if header is None or not (counters := [name.id for name in source.names_in(header.target)]):
        return None
    size_node, sliced = _sliced(loop, header, counters, variables)
    values: dict[str, Any] = {name: variables.get(name) for name in sliced}
    if not values or not all(map(has_rows, values.values())):
        return None
    size = size_node and scope.value_of(size_node, variables)
    rows, counter = size if type(size) is int and size > 0 else axis.rows, variables.get(counters[0])
    if len({len(value) for value in values.values()}) > 1:
        return None
    for start in dict.fromkeys([counter, counter * rows] if type(counter) is int else [0]):
        batch = {name: value[start : start + rows] for name, value in values.items()}
        for through, fields in _ways_to_rows(batch, loop, variables):
            found = best_source(fields, axis)
            if lengths := found[0] if found else text_source(fields, axis) if text else None:
                return SeenSlices(
                    counters[-1],
                    tuple(scope.variable(name, frame) for name in values),
                    tuple(name for name, value in values.items() if type(value) in (list, tuple)),
                    lengths,
                    through,
                    scope.variable(size_node.id, frame) if isinstance(size_node, ast.Name) else None,
                    _extended(loop, variables),
                    function_of(frame),
                )
    return None


def _sliced(
    loop: ast.AST, header: ast.For | ast.comprehension, counters: list[str], variables: Mapping[str, Any]
) -> tuple[ast.expr | None, list[str]]:
    """What gives the batch size, and the names that are sliced by the counter or by a helper such as ``batched``."""
    moving = set(counters)
    for node in ast.walk(loop):  # As in start = step * size.
        if (
            isinstance(node, ast.Assign)
            and isinstance(node.value, ast.BinOp | ast.Tuple)
            and _reads(node.value, moving)
        ):
            moving.update(name.id for target in node.targets for name in source.names_in(target))
    cuts = [
        (node.value, node.slice)
        for node in ast.walk(loop)
        if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Slice) and node.slice.lower
    ]
    owners = [owner for owner, cut in cuts if cut.lower and _reads(cut.lower, moving)]
    calls = [node for node in ast.walk(header.iter) if isinstance(node, ast.Call)]
    if owners:
        names = [owner.id if isinstance(owner, ast.Name) else "" for owner in owners]
        return next((call.args[2] for call in calls if len(call.args) == 3), None), list(dict.fromkeys(names))
    for call in calls:
        match call:
            case ast.Call(func=ast.Attribute(value=ast.Name(id=name), attr="split"), args=[size]):
                return size, [name]
            case ast.Call(args=[ast.Name(id=name), ast.Name() | ast.Constant() as size]) if len(counters) == 1:
                if type(variables.get(size.id) if isinstance(size, ast.Name) else size.value) is int:
                    return size, [name]
    return None, []


def _reads(node: ast.AST, names: set[str]) -> bool:
    return any(name.id in names for name in source.names_in(node))


def _ways_to_rows(
    batch: dict[str, Any], loop: ast.AST, variables: Mapping[str, Any]
) -> Iterator[tuple[str | None, list[BatchField]]]:
    """The slices themselves; then the rows that one of them picks from other variables, as a permutation does."""
    yield None, _outermost(batch)
    for through, piece in batch.items():
        indices = piece if type(piece) in (list, tuple) else piece.tolist() if piece.ndim == 1 else ()
        if indices and all(type(index) is int and index >= 0 for index in indices):
            others: dict[str, Any] = {
                name.id: variables.get(name.id) for name in source.names_in(loop) if name.id not in batch
            }
            picked = {
                name: [value[index] for index in indices] if type(value) in (list, tuple) else value[list(indices)]
                for name, value in others.items()
                if has_rows(value) and len(value) == len(variables[through])
                if len(value) > max(indices)
            }
            yield through, _outermost(picked)


def _outermost(batch: dict[str, Any]) -> list[BatchField]:
    fields = [each for each in fields_of(batch.items()) if each.path in batch]
    return [replace(each, measurements=[one for one in each.measurements if not one[0].axes[0]]) for each in fields]


def _extended(loop: ast.AST, variables: Mapping[str, Any]) -> str | None:
    names = set()
    for node in ast.walk(loop):
        match node:
            case ast.Call(func=ast.Attribute(value=ast.Name(id=name), attr="extend")):
                names.add(name)
            case ast.AugAssign(target=ast.Name(id=name), op=ast.Add()):
                names.add(name)
    lists = [name for name in names if type(variables.get(name)) is list]
    return lists[0] if len(lists) == 1 else None
