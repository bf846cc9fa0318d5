"""Finds what ties a loop to the order of its rows: labels that are kept beside them, or a state that is carried on.

A state is found in the loop's source, so one that the model keeps in an attribute is not seen.
"""

import ast
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain
from types import FrameType, GeneratorType
from typing import Any

from ...results.loop import UserLoop
from . import source
from .fields import has_rows
from .reach import ReachedValues
from .scope import Scope, is_a

_ITERATORS: tuple[type, ...] = (GeneratorType, zip, map, enumerate, type(iter([])), type(iter(())))


def leaves_behind(scope: Scope, frame: FrameType, moved: Collection[Any], rows: int, batches: Collection[int]) -> bool:
    """Whether the code of the loop's frame, or of its callers, reaches more than ``moved`` that follows the rows."""
    named, words = list[Any](), set[str]()
    for one in scope.users[scope.users.index(frame) :]:
        nodes = source.around(one)
        start = next((node.lineno for node in nodes[1:] if isinstance(node, ast.For | ast.While)), one.f_lineno)
        named += _inputs(nodes[:1], start, scope.visible_in(one))
        words.update(source.attributes_in(nodes[:1]))
    return any(_follows_rows(value, rows, batches) for value in ReachedValues(named, words, moved).values)


def keeps_batches(scope: Scope, loop: UserLoop, iterator: Mapping[str, Any]) -> bool:
    """Whether each batch must hold the rows that it does. ``iterator`` has the attributes of the loader's."""
    if loop.trainer or loop.lightning or loop.pipeline or (found := _batch_loop(scope, loop)) is None:
        return False
    frame, node = found
    variables = scope.visible_in(frame)
    running = source.around(frame)
    calls = (one for one in ast.walk(node) if isinstance(one, ast.Call))
    of_models = (one for one in calls if one in running or is_a(scope.value_of(one.func, variables), "Module", "torch"))
    if any(_carries_state(node, call, variables) for call in of_models):
        return True
    loader, rows = loop.loader, loop.dataset_rows
    if not (loader and loader.in_order and loader.batch_size and rows):
        return False
    is_zipped = any(name.id == "zip" for name in source.names_in(node.iter))
    nodes = [node] if is_zipped else node.body
    targets = {name.id for name in source.names_in(node.target)}
    named = _inputs(nodes, node.lineno, {name: value for name, value in variables.items() if name not in targets})
    reach = ReachedValues(
        named, source.attributes_in(nodes), [iterator.get("_dataset"), iterator.get("_index_sampler")]
    )
    return any(_follows_rows(value, rows, [-(-rows // loader.batch_size)]) for value in reach.values)


def _batch_loop(scope: Scope, loop: UserLoop) -> tuple[FrameType, ast.For] | None:
    """A loop inside it may count a row's positions, and one around it the epochs."""
    for frame in scope.users:
        for node in (one for one in source.loops_around(frame) if isinstance(one, ast.For)):
            if loop.slices is not None:
                is_it = any(name.id == loop.slices.counter for name in source.names_in(node.target))
            else:
                is_it = all(name.id not in ("range", "trange") for name in source.names_in(node.iter))
            if is_it:
                return frame, node
    return None


def _carries_state(loop: ast.For, call: ast.Call, variables: Mapping[str, Any]) -> bool:
    """As in ``output, hidden = model(x, hidden)``, where nothing before it in the loop begins ``hidden`` anew."""
    line = max(one.lineno for one in ast.walk(loop) if isinstance(one, ast.stmt) and one.lineno <= call.lineno)
    given = {name.id for part in (*call.args, *call.keywords) for name in source.names_in(part)}
    stored = {name.id for name in source.names_in(loop) if isinstance(name.ctx, ast.Store)}
    own = [one.target for one in ast.walk(loop) if isinstance(one, ast.For | ast.comprehension)]
    begun = [*(name for name in _assigned_anew([loop]) if name.lineno < line), *chain(*map(source.names_in, own))]
    carried = (given & stored) - {name.id for name in begun}
    return any(type(variables.get(name)) not in (int, float, bool, str) for name in carried)


def _assigned_anew(nodes: Iterable[ast.AST]) -> Iterator[ast.Name]:
    """The targets whose new value is not made from their old one."""
    parts, updated = [part for node in nodes for part in ast.walk(node)], set()
    for part in parts:
        if isinstance(part, ast.Assign):
            read = {name.id for name in source.names_in(part.value)}
            updated |= {name for target in part.targets for name in source.names_in(target) if name.id in read}
    stores = (part for part in parts if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store))
    return (name for name in stores if name not in updated)


def _inputs(nodes: Collection[ast.AST], start: int, variables: Mapping[str, Any]) -> list[Any]:
    """The values that the code names, but for its results: what it assigns from the line ``start`` on, or adds to."""
    results = {name.id for name in _assigned_anew(nodes) if name.lineno >= start}
    for part in (part for node in nodes for part in ast.walk(node)):
        match part:
            case ast.Attribute(value=ast.Name(id=name), attr="append" | "extend") if part.lineno >= start:
                results.add(name)
    return [variables.get(name) for name in {name.id for node in nodes for name in source.names_in(node)} - results]


def _follows_rows(value: Any, rows: int, batches: Collection[int]) -> bool:
    """Whether it has an entry for each row or for each batch. An iterator may."""
    is_table = is_a(value, "NDFrame", "pandas") or is_a(value, "Dataset", "datasets")
    if has_rows(value) or is_table or type(value) is dict:
        return len(value) == rows or (len(value) > 1 and len(value) in batches and type(value) is not dict)
    return type(value) in _ITERATORS
