"""Turns a ``%%rnnprof`` cell into a plain cell inside a ``with`` block, so that IPython itself runs it.

Tracebacks, ``await``, ``Out`` and the debugger then need no imitation. It takes two passes: the text pass leaves the
body on its own lines under a string that holds the header, and the tree pass finds that string and adds the block.

A magic that skips IPython's tree transformers, as ``%%prun`` and ``%%debug`` do, leaves a cell below it unprofiled.
"""

import ast
import io
import re
import tokenize

from IPython.core.interactiveshell import InteractiveShell

_CALL = "get_ipython().run_cell_magic('rnnprof', "
_HEADER = re.compile(r"%%rnnprof(?: (.*))?")
_MAGICS = "get_ipython().magics_manager.registry['ProfileMagics']"


def plain_source(shell: InteractiveShell, flags: str, body: str) -> str:
    """The cell as Python, with every line under the number that the editor shows."""
    lines = body.splitlines()
    code: str = shell.input_transformer_manager.transform_cell(body)
    if len(code.splitlines()) == 1 and shell.prefilter_manager is not None:
        code = shell.prefilter_manager.prefilter_lines(code) + "\n"
    dropped = next((number for number, line in enumerate(lines) if line.strip()), 0)
    header = repr(f"%%rnnprof {flags}".rstrip())
    return header + ("" if _has_value(code) else "; pass") + "\n" * (1 + dropped) + code


def _has_value(code: str) -> bool:
    """Whether there is any code, and no semicolon at its end."""
    try:
        tokens = list(tokenize.generate_tokens(io.StringIO(code).readline))
    except (tokenize.TokenError, SyntaxError):
        return True  # The parser reports it, with its line.
    words = [token.string for token in tokens if token.type != tokenize.COMMENT and token.string.strip()]
    return bool(words) and words[-1] != ";"


class Rewriter(ast.NodeTransformer):
    """Both passes. Every other cell goes through them untouched."""

    def __init__(self, shell: InteractiveShell) -> None:
        self._shell = shell

    def install(self) -> None:
        # First in line, so that other extensions' transformers see the user's code.
        self._shell.input_transformers_post.insert(0, self)
        self._shell.ast_transformers.insert(0, self)

    def remove(self) -> None:
        for transformers in (self._shell.input_transformers_post, self._shell.ast_transformers):
            if self in transformers:
                transformers.remove(self)

    def __call__(self, lines: list[str]) -> list[str]:
        if len(lines) != 1 or not lines[0].startswith(_CALL):
            return lines
        try:
            flags, body = ast.literal_eval("(" + lines[0].removeprefix(_CALL))
        except (SyntaxError, ValueError):
            return lines  # A call written by hand, which the magic's own function serves.
        return plain_source(self._shell, flags, body).splitlines(keepends=True) if body else lines

    def visit(self, node: ast.AST) -> ast.AST:
        match node:
            case ast.Module(body=[ast.Expr(value=ast.Constant(value=str(text))), _, *_]):
                if header := _HEADER.fullmatch(text):
                    node.body = self._watched(header[1] or "", node.body[1:])
        return node

    def _watched(self, flags: str, body: list[ast.stmt]) -> list[ast.stmt]:
        silenced = isinstance(body[0], ast.Pass) and body[0].lineno == 1
        last = body[-1]
        after: list[ast.stmt] = []
        if not silenced and isinstance(last, ast.Expr):
            # The value is shown once the watching is over, so that its repr is not part of the profile.
            last.value = _call("keep", last.value, last)
            after = [ast.copy_location(ast.Expr(_call("take", None, last)), last)]
        elif not silenced and self._shell.ast_node_interactivity == "last_expr_or_assign":
            match last:
                case ast.Assign(targets=[ast.Name(id=name)]) | ast.AugAssign(target=ast.Name(id=name)):
                    after = [ast.copy_location(ast.Expr(ast.Name(name, ast.Load())), last)]
        before = [node for node in body if _is_declaration(node)]
        block = ast.With(
            items=[ast.withitem(_call("watch", ast.Constant(flags), ast.parse("0").body[0]))],
            body=[node for node in body if not _is_declaration(node)] or [ast.Pass()],
        )
        return [ast.fix_missing_locations(node) for node in (*before, block, *after)]


def _call(method: str, argument: ast.expr | None, place: ast.AST) -> ast.expr:
    function = ast.parse(f"{_MAGICS}.{method}", mode="eval").body
    for node in ast.walk(function):
        ast.copy_location(node, place)
    return ast.copy_location(ast.Call(function, [] if argument is None else [argument], []), place)


def _is_declaration(node: ast.stmt) -> bool:
    """IPython compiles each top-level statement alone, so these are legal anywhere in a cell, but not in a block."""
    return isinstance(node, ast.Global) or (isinstance(node, ast.ImportFrom) and node.module == "__future__")
