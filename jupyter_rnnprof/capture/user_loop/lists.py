"""Finds the lists that feed a loop which has no DataLoader: rows that it slices, or batches that are ready."""

import ast
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from ...rerun.axes import SequenceAxis
from ...results.loop import LengthsSource, SeenBatchList, SeenSlices, SlicedKind, Variable, root_of
from ..naming.variables import attributes_of
from . import source
from .cutting import fill_of, padded_groups
from .fields import BatchField, best_source, fields_of, grouping_source, has_rows
from .row_order import leaves_behind
from .scope import Scope, function_of, is_a, keyed

_Header = ast.For | ast.comprehension
_MOST_SKIPPED = 16  # Batches among which the running one is looked for.


def batch_list_in(scope: Scope, axes: Sequence[SequenceAxis], has_tokenizer: bool) -> SeenBatchList | None:
    """The one list that the innermost loop goes through, if the running batch is in it and can be taken apart."""
    found = next(((frame, loops[0]) for frame in scope.users if (loops := source.loops_around(frame))), None)
    if found is None or (header := source.header_of(found[1])) is None:
        return None
    variables = scope.visible_in(found[0])
    names = {name.id for name in source.names_in(header.iter) if type(variables.get(name.id)) is list}
    if len(names) != 1:
        return None
    variable, batches = scope.variable(name := names.pop(), found[0]), variables[name]
    for batch in batches[:_MOST_SKIPPED]:
        fields = fields_of([("", batch)])
        seen = _padded_batches(variable, batch, fields, axes[0]) if len(axes) == 1 else None
        if not seen and type(batch) is list and (lengths := grouping_source(fields[:1], axes[0], has_tokenizer)):
            seen = SeenBatchList(variable, lengths)
        if seen:
            rows = sum(_rows_in(each, seen.lengths) for each in batches)
            return None if leaves_behind(scope, found[0], [batches], rows, [len(batches)]) else seen
    return None


def _rows_in(batch: Any, lengths: LengthsSource) -> int:
    part: Any = dict(keyed(batch)).get(lengths.path) if lengths.path else batch
    if not has_rows(part):
        return 0
    return part.shape[lengths.axes[0]] if type(part) is Tensor and part.dim() > lengths.axes[0] else len(part)


def _padded_batches(
    variable: Variable, batch: Any, fields: list[BatchField], axis: SequenceAxis
) -> SeenBatchList | None:
    """If it is a tensor, or a plain tuple or a mapping of tensors that each have the rows."""
    keys = [key for key, _ in keyed(batch)] or [""]
    parts = {each.path: each for each in fields if each.shape and each.path in keys}
    is_plain = len(parts) == len(keys) and (type(batch) in (tuple, list, Tensor) or keys[0].startswith('["'))
    if not (is_plain and (seen := best_source(fields, axis)) and (groups := padded_groups(fields, [axis]))):
        return None
    times, lengths = groups[0].tensors, seen[1]
    if not all(times[key] < 2 if key in times else part.shape[0] == len(lengths) for key, part in parts.items()):
        return None
    fills = {key: fill_of(parts[key], times[key], lengths) if key in times else None for key in keys}
    return SeenBatchList(variable, groups[0].lengths, groups[0], fills)


def slices_in(scope: Scope, axis: SequenceAxis, has_tokenizer: bool, training: bool) -> SeenSlices | None:
    """The innermost loop that cuts the running batch out of longer lists."""
    for frame in scope.users:
        variables = scope.visible_in(frame)
        for loop in source.loops_around(frame):
            header = source.header_of(loop)
            if header is None or not (counters := [name.id for name in source.names_in(header.target)]):
                continue
            size_node, owners = _sliced(loop, header, counters) or _given_to_helper(header, training)
            values = dict(_holder(owner, scope, variables) for owner in owners)
            kinds = [_kind(value) for value in values.values()]
            if not values or not all(kinds) or len(set(map(len, values.values()))) > 1:
                continue
            size, counter = size_node and scope.value_of(size_node, variables), variables.get(counters[0])
            rows = size if type(size) is int and size > 0 else axis.rows
            for start in dict.fromkeys([counter, counter * rows] if type(counter) is int else [0]):
                for through, fields in _ways_to_rows(values, slice(start, start + rows), loop, variables):
                    if lengths := grouping_source(fields, axis, has_tokenizer):
                        moved = [*values.values(), *(_picked_by(through, loop, scope, variables) if through else ())]
                        count = len(moved[0])
                        if leaves_behind(scope, frame, moved, count, [count // rows, -(-count // rows)]):
                            return None
                        return SeenSlices(
                            counters[-1],
                            tuple(replace(scope.variable(root_of(path), frame), path=path) for path in values),
                            tuple(filter(None, kinds)),
                            lengths,
                            through,
                            scope.variable(size_node.id, frame) if isinstance(size_node, ast.Name) else None,
                            _extended(loop, variables),
                            function_of(frame),
                        )
    return None


def _picked_by(through: str, loop: ast.AST, scope: Scope, variables: Mapping[str, Any]) -> list[Any]:
    """What the loop indexes by the indices that it slices, and so follows their order."""
    indices, nodes = {root_of(through)}, list(ast.walk(loop))
    for node in nodes * 2:  # They are not in the order in which they run.
        match node:
            case ast.Assign(targets=[ast.Name(id=name)], value=value) if _reads(value, indices):
                indices.add(name)
            case ast.comprehension(target=ast.Name(id=name), iter=value) if _reads(value, indices):
                indices.add(name)
    owners = (node.value for node in nodes if isinstance(node, ast.Subscript) and _reads(node.slice, indices))
    return [_holder(owner, scope, variables)[1] for owner in owners]


def _sliced(loop: ast.AST, header: _Header, counters: list[str]) -> tuple[ast.expr | None, list[ast.expr]] | None:
    """What gives the batch size, and what is sliced by the counter."""
    moving = set(counters)
    for node in ast.walk(loop):
        match node:
            case ast.Assign(value=ast.BinOp() | ast.Tuple() as value) if _reads(value, moving):  # start = step * size
                moving.update(name.id for target in node.targets for name in source.names_in(target))
    owners = []
    for node in ast.walk(loop):
        match node:
            case ast.Subscript(slice=ast.Slice(lower=ast.expr() as lower)) if _reads(lower, moving):
                owners.append(node.value)
    steps = (node.args[2] for node in ast.walk(header.iter) if isinstance(node, ast.Call) and len(node.args) == 3)
    return (next(steps, None), owners) if owners else None


def _given_to_helper(header: _Header, training: bool) -> tuple[ast.expr | None, list[ast.expr]]:
    """Likewise for ``batched(texts, 8)`` and its like. One that serves training probably shuffles."""
    for node in ast.walk(header.iter):
        match node:
            case ast.Call(func=ast.Attribute(value=ast.Name() as owner, attr="split"), args=[size]):
                return size, [owner]
            case ast.Call(args=[ast.Name() as owner, ast.Name() | ast.Constant() as size]) if not training:
                return size, [owner] if getattr(node.func, "id", "") != "zip" else []
    return None, []


def _holder(owner: ast.expr, scope: Scope, variables: Mapping[str, Any]) -> tuple[str, Any]:
    """The path and the value of what is sliced. For a table's column or ``iloc``, that is the whole table."""
    root = owner
    while isinstance(root, ast.Attribute | ast.Subscript):
        root = root.value
    whole = root if _kind(scope.value_of(root, variables)) in ("table", "data set") else owner
    return ast.unparse(whole), scope.value_of(whole, variables)


def _kind(value: Any) -> SlicedKind | None:
    if has_rows(value):
        return "list" if type(value) is list else "tuple" if type(value) is tuple else "array"
    if is_a(value, "Dataset", "datasets"):  # With a format, reading it might run the user's transform.
        return "data set" if attributes_of(value).get("_format_type", "") is None else None
    is_table = type(value).__module__.startswith("pandas") and type(value).__name__ in ("DataFrame", "Series")
    return "table" if is_table else None


def _reads(node: ast.AST, names: set[str]) -> bool:
    return any(name.id in names for name in source.names_in(node))


def _ways_to_rows(
    values: dict[str, Any], rows: slice, loop: ast.AST, variables: Mapping[str, Any]
) -> Iterator[tuple[str | None, list[BatchField]]]:
    """The slices themselves; then the rows that one of them picks from other variables, as a permutation does."""
    batch = {path: piece for name, value in values.items() for path, piece in _pieces(name, value, rows, loop)}
    yield None, _outermost(batch)
    for through, piece in batch.items():
        indices = piece if type(piece) in (list, tuple) else piece.tolist() if piece.ndim == 1 else ()
        if through in values and indices and all(type(index) is int and index >= 0 for index in indices):
            others: dict[str, Any] = {
                name.id: variables.get(name.id) for name in source.names_in(loop) if name.id not in batch
            }
            picked = {
                name: [value[index] for index in indices] if type(value) in (list, tuple) else value[list(indices)]
                for name, value in others.items()
                if has_rows(value) and len(value) == len(values[through])
                if len(value) > max(indices)
            }
            yield through, _outermost(picked)


def _pieces(path: str, value: Any, rows: slice, loop: ast.AST) -> Iterator[tuple[str, Any]]:
    """Of a table, the columns that the loop names."""
    if has_rows(value):
        yield path, value[rows]
    elif _kind(value) == "table" and value.ndim == 1:
        yield path, value.iloc[rows].tolist()
    else:
        words = {node.attr for node in ast.walk(loop) if isinstance(node, ast.Attribute)}
        words |= {str(node.value) for node in ast.walk(loop) if isinstance(node, ast.Constant)}
        if _kind(value) == "table":
            columns = {name: column.tolist() for name, column in value.iloc[rows].items() if name in words}
        else:
            columns = value.select_columns([name for name in value.column_names if name in words])[rows]
        yield from ((f"{path}[{name!r}]", column) for name, column in columns.items())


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
