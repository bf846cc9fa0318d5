"""Reads the loop in which the user's code calls the model: its variables, and the lists that it slices."""

import ast
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from types import FrameType
from typing import Any

from torch import Tensor

from ...rerun.axes import SequenceAxis
from ...results.loop import PaddedGroup, SeenSlices
from . import source
from .cutting import padded_groups
from .fields import BatchField, best_source, fields_of, has_rows, text_source
from .scope import Scope, keyed


class CallSite:
    """The innermost of the user's frames, as the model has just returned to it."""

    def __init__(self, scope: Scope) -> None:
        self.frame = scope.users[0]
        nodes, variables = source.around(self.frame), scope.visible_in(self.frame)
        region = next((node for node in reversed(nodes) if isinstance(node, ast.For | ast.While)), nodes[0])
        statements = [node for node in nodes if isinstance(node, ast.stmt)]
        line = statements[-1].lineno if statements else 0
        names = source.names_in(region)
        stores = [name for name in names if isinstance(name.ctx, ast.Store)]
        # What is assigned only from the call on holds the last step's value, or the last run's.
        stale = {name.id for name in stores} - {name.id for name in stores if name.lineno < line}
        current = [name for name in dict.fromkeys(name.id for name in names) if name in variables.keys() - stale]
        self._read_later = {name.id for name in names if name.lineno >= line}
        # Cutting a variable that the loop does not set anew would cut the next step's batch too.
        self._lasting = set() if region is nodes[0] else set(current) - {name.id for name in stores}
        self.fields = fields_of((name, variables[name]) for name in current if name not in self._lasting)
        held = (variables[name] for name in self._lasting & self._read_later)
        parts = (part for value in held for part in (value, *dict(keyed(value)).values()))
        self._lasting_sizes = {size for part in parts if type(part) is Tensor and has_rows(part) for size in part.shape}

    def padded(self, axes: Sequence[SequenceAxis]) -> tuple[PaddedGroup, ...]:
        """The variables to cut just before the call."""
        if axes[0].width in self._lasting_sizes:
            return ()
        groups = padded_groups(self.fields, axes)
        if not all(any(self._is_read(path) for path in group.tensors) for group in groups):
            return ()
        return tuple(
            replace(group, tensors={path: axis for path, axis in group.tensors.items() if self._is_read(path)})
            for group in groups
        )

    def _is_read(self, path: str) -> bool:
        return path.partition("[")[0] in self._read_later


def sizes_written(scope: Scope) -> set[int]:
    """The numbers by which the loop's own lines make or reshape tensors."""
    sizes = set()
    for frame in scope.users:
        loops, variables = source.loops_around(frame), scope.visible_in(frame)
        if loops or frame.f_code.co_name != "<module>":
            body = getattr(loops[0], "body", loops[:1]) if loops else source.around(frame)[:1]
            values = (scope.value_of(node, variables) for node in source.sizes_in(body))
            sizes |= {value for value in values if type(value) is int and value > 1}
        if loops:
            break
    return sizes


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
