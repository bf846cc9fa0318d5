"""What the user's source says about the place at which a frame is running."""

import ast
import linecache
import warnings
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from functools import lru_cache
from itertools import islice
from types import FrameType

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.GeneratorExp, ast.SetComp, ast.DictComp)
_LOOPS = (ast.For, ast.While, *_COMPREHENSIONS)
# A number that one of these is given sets no tensor's size.
_SIZELESS = {"range", "trange", "print", "min", "max", "round", "update", "append", "format", "DataLoader"}


def tree_of(frame: FrameType) -> ast.AST:
    """The whole cell or file; an empty one if its source is not at hand."""
    return _parsed("".join(linecache.getlines(frame.f_code.co_filename)))


@lru_cache(maxsize=4)
def _parsed(source: str) -> ast.AST:
    try:
        # A bad escape would be warned of again. Changing the filters makes other warnings repeat, so it is done rarely.
        with warnings.catch_warnings(action="ignore") if "\\" in source else nullcontext():
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return ast.Module([], [])


def around(frame: FrameType) -> list[ast.AST]:
    """The nodes that hold the running expression, from its function or its cell inwards."""
    line, last_line, column, last_column = next(islice(frame.f_code.co_positions(), max(0, frame.f_lasti) // 2, None))
    start, end, nodes = (line or 0, column or 0), (last_line or 0, last_column or 0), [tree_of(frame)]
    while (inner := next((one for one in _parts(nodes[-1]) if _holds(one, start, end)), None)) is not None:
        nodes = [inner] if isinstance(inner, _FUNCTIONS) else [*nodes, inner]
    return nodes


def _parts(node: ast.AST) -> Iterator[ast.stmt | ast.expr]:
    for child in ast.iter_child_nodes(node):
        yield from [child] if isinstance(child, ast.stmt | ast.expr) else _parts(child)


def _holds(node: ast.stmt | ast.expr, start: tuple[int, int], end: tuple[int, int]) -> bool:
    return (node.lineno, node.col_offset) <= start and end <= (node.end_lineno or 0, node.end_col_offset or 0)


def loops_around(frame: FrameType) -> list[ast.AST]:
    """Innermost first."""
    return [node for node in reversed(around(frame)) if isinstance(node, _LOOPS)]


def header_of(loop: ast.AST) -> ast.For | ast.comprehension | None:
    return loop.generators[0] if isinstance(loop, _COMPREHENSIONS) else loop if isinstance(loop, ast.For) else None


def names_in(node: ast.AST) -> list[ast.Name]:
    return [each for each in ast.walk(node) if isinstance(each, ast.Name)]


def attributes_in(nodes: Iterable[ast.AST]) -> Iterator[str]:
    return (part.attr for node in nodes for part in ast.walk(node) if isinstance(part, ast.Attribute))


def bound_in(tree: ast.AST) -> Iterator[str]:
    """The names that a cell assigns."""
    for node in ast.iter_child_nodes(tree):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.ClassDef | ast.FunctionDef):
            yield node.name
        elif not isinstance(node, (*_FUNCTIONS, *_COMPREHENSIONS)):
            yield from bound_in(node)


def sizes_in(nodes: Iterable[ast.AST]) -> Iterator[ast.expr]:
    """The plain arguments of calls that may make or reshape a tensor, as in ``view(32, -1)``."""
    for call in (each for node in nodes for each in ast.walk(node) if isinstance(each, ast.Call)):
        if getattr(call.func, "attr", getattr(call.func, "id", None)) not in _SIZELESS:
            arguments = list(call.args)
            while arguments:
                match arguments.pop():
                    case ast.Tuple(elts=parts):
                        arguments += parts
                    case ast.BinOp(left=left, op=ast.Mult(), right=right):
                        arguments += [left, right]
                    case plain:
                        yield plain
