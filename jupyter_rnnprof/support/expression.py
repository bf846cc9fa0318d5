"""Evaluates the expression of ``--lengths`` among the variables of the code that is running."""

import ast
import inspect
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

from .frames import frame_variables, stack
from .guards import UserCodeError, user_code


class LengthsExpression:
    """Gives the expression's value when called during a model call, or None while it has none.

    A name is looked up in the running frames that ``is_users``, innermost first, and then in ``namespaces``.
    """

    def __init__(self, text: str, is_users: Callable[[FrameType], bool], *namespaces: Mapping[str, Any]) -> None:
        self._text, self._is_users, self._namespaces = text, is_users, namespaces
        tree = ast.parse(text, mode="eval")
        self._code = compile(tree, "<--lengths>", "eval")
        self._names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        self._calls = self._failures = 0
        self._reason = ""

    def __call__(self) -> Any:
        self._calls += 1
        scopes = [
            frame_variables(frame) if frame.f_code.co_flags & inspect.CO_OPTIMIZED else frame.f_locals
            for frame in filter(self._is_users, stack())
        ]
        found = {
            name: each[name] for each in reversed([*scopes, *self._namespaces]) for name in self._names if name in each
        }
        try:
            with user_code():
                return eval(self._code, found)
        except UserCodeError as error:
            self._failures, self._reason = self._failures + 1, str(error)
            return None

    def complaint(self) -> str | None:
        """A sentence if the expression ever failed."""
        if not self._failures:
            return None
        where = "at any model call" if self._failures == self._calls else "at some model calls"
        return f"--lengths {self._text} had no value {where} ({self._reason}), so it was not used there."
