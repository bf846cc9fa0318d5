"""What the user says about a run before it starts."""

import operator
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ...support.errors import InputError
from ..padding.given_lengths import as_batches
from .steps import StepLog


@dataclass(frozen=True)
class WatchOptions:
    """Checked when made, so that a mistake shows before any of the user's code runs."""

    lengths: Any = None  # One batch's lengths, a list of those, or a function that gives the current batch's.
    pad_id: int | None = None
    skip: int = 0  # Warm-up steps to leave out.
    steps: int | None = None  # Stop watching after this many.
    namespace: Mapping[str, Any] | None = None  # Where to look first for the models' names.
    on_step: Callable[[StepLog], None] | None = None
    on_alarm: Callable[[], bool] | None = None  # About once a second, for as long as it returns True.
    on_stop: Callable[[], None] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "skip", _count("skip", self.skip, 0, "0 leaves out none"))
        if self.steps is not None:
            object.__setattr__(self, "steps", _count("steps", self.steps, 1, "None watches them all"))
        if self.pad_id is not None:
            try:
                object.__setattr__(self, "pad_id", operator.index(self.pad_id))
            except TypeError:
                raise InputError(f"pad_id={self.pad_id!r} is not a token id. Pass a whole number.") from None
        if self.lengths is not None and not callable(self.lengths):
            object.__setattr__(self, "lengths", as_batches(self.lengths))


def _count(name: str, value: Any, least: int, default: str) -> int:
    with suppress(TypeError):
        if not isinstance(value, bool) and (count := operator.index(value)) >= least:
            return count
    raise InputError(f"{name}={value!r} is not a number of steps. Pass a whole number of {least} or more; {default}.")
