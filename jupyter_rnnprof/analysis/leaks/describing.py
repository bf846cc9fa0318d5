"""Puts what the search found into a ``Leak``."""

from ...capture.naming.layers import LayerId, common_layer
from ...results.batch import Side
from ...results.leak import Cause, Leak, RowChange
from ...support.formatting import percent, plural
from .fixes import fix_for
from .matching import TensorChange
from .search import Pair

_MOST_POSITIONS = 512  # In a picture.


def describe(
    model: LayerId,
    cause: Cause,
    blamed: Pair,
    size: float,
    row: RowChange,
    picture: RowChange | None = None,
    thinned: bool = False,
) -> Leak:
    """``row`` counts the positions of the model's input."""
    calls = [one.call for one in blamed if one.call is not None]
    layer = (common_layer([call.layer for call in calls]) if calls else None) or model
    place, fix = calls[-1].place if calls else None, fix_for(cause, row.side)
    line = place.quoted() if place else ""
    padding = f"Padding a {'shortened ' * thinned}row of {plural(row.length, 'position')} to {row.width:,}"
    if cause is Cause.BATCH_FIRST:
        start = f"The other rows of its batch change a row's results by {percent(size)}, first in {layer.name}{line}."
    elif cause is Cause.LOSS:
        start = f"{padding} changes the loss in {layer.name} by {percent(size)}{line}."
    else:
        start = f"{padding} changes its results by {percent(size)}, first in {layer.name}{line}."
    operator = f" The operator is {calls[-1].name}." if cause is Cause.OTHER and calls else ""
    return Leak(
        kind="loss" if cause is Cause.LOSS else "output",
        layer=None if cause is Cause.LOSS else layer.name,
        difference=size,
        sentence=f"{start}{operator} {fix.words}",
        code=fix.code,
        cause=cause,
        model=model.name,
        place=place.label() if place else None,
        row=picture or row,
    )


def picture_of(side: Side, result: TensorChange | None, at_layer: TensorChange | None) -> RowChange | None:
    """Along the result's own positions, or else along those of the layer that leaks."""
    for change in (result, at_layer):
        if change is not None and change.along:
            step = -(-len(change.along) // _MOST_POSITIONS)
            sizes = tuple(max(change.along[start : start + step]) for start in range(0, len(change.along), step))
            return RowChange(len(change.along), change.width, side, sizes, change is not result)
    return None
