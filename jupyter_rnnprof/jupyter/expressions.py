"""Evaluates the Python expressions that ``--lengths`` and ``--pad-id`` take."""

import ast
import inspect
import operator
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from . import flags


def pad_id(shell: InteractiveShell, text: str) -> int:
    """The expression's value now, or a ``UsageError`` if that is not a whole number."""
    try:
        return operator.index(eval(text, shell.user_global_ns, shell.user_ns))
    except Exception as error:
        flags.refuse(f"argument --pad-id: {text} does not give a whole number ({describe(error)})")


def describe(error: BaseException) -> str:
    """An exception in one line."""
    message = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


class LengthsExpression:
    """Gives the expression's value when called during a model call, or None while it has none."""

    def __init__(self, shell: InteractiveShell, text: str) -> None:
        self._shell, self._text = shell, text
        tree = ast.parse(text, mode="eval")
        self._code = compile(tree, "<--lengths>", "eval")
        self._names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        self._calls = self._failures = 0
        self._reason = ""

    def __call__(self) -> Any:
        self._calls += 1
        try:
            return eval(self._code, self._scope())
        except Exception as error:
            self._failures += 1
            self._reason = describe(error)
            return None

    def _scope(self) -> dict[str, Any]:
        """Each name's value in the innermost running function of the notebook that has it, else in the notebook."""
        scope: dict[str, Any] = {}
        frame = inspect.currentframe()
        while frame is not None:
            code = frame.f_code
            own = self._names.intersection(code.co_varnames + code.co_cellvars + code.co_freevars)
            if own and frame.f_globals is self._shell.user_global_ns:
                scope = {name: frame.f_locals[name] for name in own if name in frame.f_locals} | scope
            frame = frame.f_back
        for namespace in (self._shell.user_ns, self._shell.user_global_ns):
            scope = {name: namespace[name] for name in self._names if name in namespace} | scope
        return scope

    def complaint(self) -> str | None:
        """A sentence if the expression ever failed."""
        if not self._failures:
            return None
        where = "at any model call" if self._failures == self._calls else "at some model calls"
        return f"--lengths {self._text} had no value {where} ({self._reason}), so it was not used there."
