"""Evaluates ``rnnprof run --lengths`` among the script's variables."""

import ast
from typing import Any

from ..support.frames import frame_variables, stack

_LIBRARIES = ("torch", "jupyter_rnnprof", "runpy")


class Expression:
    """Gives the expression's value when called during a model call, or None while it has none."""

    def __init__(self, text: str, namespace: dict[str, Any]) -> None:
        self._text, self._namespace = text, namespace
        self._code = compile(text, "--lengths", "eval")
        self._names = {node.id for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Name)}
        self.complaint: str | None = None

    def __call__(self) -> Any:
        scope: dict[str, Any] = {}
        for frame in stack():
            if str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES:
                variables = frame_variables(frame)
                scope = {name: variables[name] for name in self._names if name in variables} | scope
        try:
            return eval(
                self._code, {name: self._namespace[name] for name in self._names & self._namespace.keys()} | scope
            )
        except Exception as error:
            self.complaint = f"--lengths {self._text} was not used where it had no value ({error!r:.120})."
            return None
