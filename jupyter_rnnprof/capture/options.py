"""What the user says about a run before it starts."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ..rerun.axes import Rows
from ..support.errors import InputError


@dataclass(frozen=True)
class WatchOptions:
    """Checked when made, so that a mistake shows before any of the user's code runs."""

    lengths: Any = None  # One batch's lengths, a list of those, or a function that gives the current batch's.
    pad_id: int | None = None
    skip: int = 0  # Warm-up steps to leave out.
    steps: int | None = None  # Stop watching after this many.
    namespace: Mapping[str, Any] | None = None  # Where to look first for the models' names.
    on_step: Callable[[int], None] | None = None
    on_stop: Callable[[], None] | None = None

    def __post_init__(self) -> None:
        if self.pad_id is not None:
            try:
                object.__setattr__(self, "pad_id", operator.index(self.pad_id))
            except TypeError:
                raise InputError(f"pad_id={self.pad_id!r} is not a token id. Pass a whole number.") from None
        if self.lengths is not None and not callable(self.lengths):
            object.__setattr__(self, "lengths", as_batches(self.lengths))


def as_batches(lengths: Any) -> tuple[Rows, ...]:
    """One batch's lengths or several batches', as the latter."""
    items = _items(lengths)
    if isinstance(_plain(items[0]), list | tuple | range):
        return tuple(_rows(_items(batch)) for batch in items)
    return (_rows(items),)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _items(value: Any) -> list[Any]:
    items = _plain(value)
    if not isinstance(items, list | tuple | range) or not items:
        raise InputError(
            f"lengths holds {value!r:.40} where a batch's lengths belong. Pass one whole number for each row, "
            "or one such list for each batch."
        )
    return list(items)


def _rows(items: list[Any]) -> Rows:
    values = [_plain(item) for item in items]
    for value in values:
        whole = type(value) is int or (isinstance(value, float) and value.is_integer())
        if not whole or value < 0:
            raise InputError(f"lengths holds {value!r:.40}, which is not a length. Pass whole numbers, 0 or more.")
    return tuple(int(value) for value in values)
