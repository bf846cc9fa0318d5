"""Puts what the search found into a ``Leak``."""

from dataclasses import dataclass

from ...capture.naming.layers import LayerId, common_layer
from ...results.batch import Side
from ...results.leak import Cause, Leak, RowChange
from ...support.formatting import percent, plural
from ...support.places import Place
from .fixes import fix_for
from .matching import TensorChange
from .search import Pair

_MOST_POSITIONS = 512  # In a picture.


@dataclass(frozen=True)
class FoundLeak:
    """What the child sends back. Only the user's own process knows a notebook's cells and their text."""

    model: str
    layer: str
    operator: str
    place: Place | None
    cause: Cause
    size: float
    row: RowChange  # In the positions of the model's input.
    picture: RowChange | None = None
    thinned: bool = False
    by_mask: bool = False  # The size is the change that an inverted mask makes, with or without padding.

    @classmethod
    def at(cls, blamed: Pair, model: LayerId, cause: Cause, size: float, row: RowChange) -> "FoundLeak":
        calls = [one.call for one in blamed if one.call is not None]
        if not calls:
            return cls(model.name, model.name, "", None, cause, size, row)
        layer = common_layer([call.layer for call in calls]) or model
        return cls(model.name, layer.name, calls[-1].name, calls[-1].place, cause, size, row)


def describe(found: FoundLeak, unit: str) -> Leak:
    cause, row, size, place = found.cause, found.row, percent(found.size), found.place
    fix, line = fix_for(cause, row.side), place.quoted() if place else ""
    padding = (
        f"Padding a {'shortened ' * found.thinned}row of {plural(row.length, unit.removesuffix('s'))} to {row.width:,}"
    )
    if cause is Cause.BATCH_FIRST:
        start = f"The other rows of its batch change a row's results by {size}, first in {found.layer}{line}."
    elif found.by_mask:
        start = f"Attending to the padding alone changes a row's results by {size}, first in {found.layer}{line}."
    elif cause is Cause.LOSS:
        start = f"{padding} changes the loss in {found.layer} by {size}{line}."
    else:
        start = f"{padding} changes its results by {size}, first in {found.layer}{line}."
    operator = f" The operator is {found.operator}." if cause is Cause.OTHER and found.operator else ""
    return Leak(
        kind="loss" if cause is Cause.LOSS else "output",
        layer=None if cause is Cause.LOSS else found.layer,
        difference=found.size,
        sentence=f"{start}{operator} {fix.words}",
        code=fix.code,
        cause=cause,
        model=found.model,
        place=place.label() if place else None,
        row=found.picture or row,
    )


def picture_of(side: Side, result: TensorChange | None, at_layer: TensorChange | None) -> RowChange | None:
    """Along the result's own positions, or else along those of the layer that leaks."""
    for change in (result, at_layer):
        if change is not None and change.along:
            step = -(-len(change.along) // _MOST_POSITIONS)
            sizes = tuple(max(change.along[start : start + step]) for start in range(0, len(change.along), step))
            return RowChange(len(change.along), change.width, side, sizes, change is not result)
    return None
