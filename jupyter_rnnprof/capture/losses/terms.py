"""Counts the terms of one loss that are at padded positions, and says whether they are sure to be.

Padded means the target's padding, if it shows any. A loss leaks if some row has two padded terms or more, since one may
be an end token, and nothing hides them or they are zeros that its mean still divides by. A decoder with no input of its
own, whose unpadded target is always as wide as the padded source, is mistaken for a tagger.
"""

from typing import Any, NamedTuple

import numpy as np
import torch

from ...rerun.axes import SequenceAxis
from ...results.batch import Side
from ...results.leak import RowChange
from ..padding.claims import Leaf
from ..padding.runs import Booleans, real_positions, trailing
from ..padding.tails import tail_claim
from .outputs import OutputPositions

_UNLIKELY = 1e-3
_NEARLY_ALL = 0.9


class TermCount(NamedTuple):
    """Of one loss, or of the same loss in several steps."""

    terms: int = 0
    padded: int = 0
    leaks: bool = False  # By the target's own padding too.
    assumed: bool = False  # It leaks if the output has the input's positions.
    clean: bool = False
    unclear: bool = False
    fill: int | None = None  # The target's pad value, if no real position has it.
    row: RowChange | None = None
    adds: bool = False  # Otherwise the padded terms are zeros, which only a mean counts.

    def plus(self, other: "TermCount") -> "TermCount":
        fills = {one.fill for one in (self, other) if one.row}
        return TermCount(
            self.terms + other.terms,
            self.padded + other.padded,
            self.leaks or other.leaks,
            self.assumed or other.assumed,
            self.clean or other.clean,
            self.unclear or other.unclear,
            fills.pop() if len(fills) == 1 else None,
            self.row or other.row,
            self.adds or other.adds,
        )


class _Padding(NamedTuple):
    table: Booleans
    side: Side
    shown: bool = False  # The target has it too, and not by chance.
    fill: Any = None
    stops: bool = False  # The target is a stop flag, which is trained on the padding by design.


def count_terms(output: OutputPositions, arrays: list[Any], fill: int | None) -> TermCount:
    """``arrays`` has the terms' places, whether each is other than 0, whether they are averaged, whether that is with
    no weights but 0 and 1, and the fields of the ``Target``, if any.
    """
    places, nonzero, averaged, even, *target = arrays
    reached, counted = _table(output, places[places >= 0]), _table(output, places[(places >= 0) & nonzero])
    padded = [one for one in output.sequences if one.lengths and min(one.lengths) < one.width]
    count = TermCount(int(np.count_nonzero(reached)))
    padding = _by_target(output, padded, target[0], target[1], fill) if target else None
    if padding is None:
        tables = [_Padding(~real_positions(one), one.side) for one in padded]
        padding = next((one for one in tables if not (one.table & counted).any()), None)
        if padding is None and not (tables and (output.certain or not target) and len(output.sequences) == 1):
            return count
        padding = padding or tables[0]
    if padding.stops and target[2].all():  # The first class of a one-hot target looks the same.
        return TermCount()
    # Packing gives the lengths in another order than the rows.
    reordered = any(sorted(counted.sum(axis=1).tolist()) == sorted(one.lengths or ()) for one in padded)
    if not (adds := bool((counted & padding.table).any()) and not reordered):
        reached = counted = _table(output, np.where(places < 0, ~places, places))
        span = reached.any(axis=0)
        if not (averaged.any() and (padding.table & span).any() and (reached == span).all()):
            return count._replace(clean=True)
        count = TermCount(int(np.count_nonzero(reached)))
    hits, span = (counted & padding.table).sum(axis=1), reached.any(axis=0)
    # A mask that differs from ours, as by an end token, still hides some padding. A forgotten one hides none.
    expected = np.count_nonzero(padding.table & span)
    unmasked = not (padding.table & span & ~reached).any() and hits.sum() >= _NEARLY_ALL * expected
    found = bool(unmasked and hits.max() > 1 and (adds or even.all()))
    shortest = int((~padding.table & span).sum(axis=1).min())
    return count._replace(
        padded=int(np.count_nonzero(reached & padding.table)),
        leaks=found and padding.shown,
        assumed=found and bool((output.certain or not target) and (reached == span).all()),
        unclear=True,
        fill=padding.fill if isinstance(padding.fill, int) else None,
        row=RowChange(shortest, int(span.sum()), padding.side) if found else None,
        adds=found and adds,
    )


def _table(output: OutputPositions, places: Any, values: Any = True) -> Any:
    table = np.zeros(output.rows * output.width, np.asarray(values).dtype)
    table[places] = values
    return table.reshape(output.rows, output.width)


def _by_target(
    output: OutputPositions, padded: list[SequenceAxis], places: Any, values: Any, fill: int | None
) -> _Padding | None:
    places = np.where(places < 0, ~places, places)
    values = _table(output, places, np.nan_to_num(values, nan=3e4) if values.dtype.kind == "f" else values)
    seen = _table(output, places)
    found = [one for sequence in padded if (one := _beside(sequence, values, seen)) is not None]
    if found:
        return max(found, key=lambda one: (one.shown, np.count_nonzero(one.table)))
    span = seen.any(axis=0)
    if values.dtype.kind != "i" or not seen[:, span].all():
        return None
    # The target has lengths of its own.
    ids, table = values[:, span], np.zeros_like(seen)
    if fill is not None and (ids == fill).any():
        table[:, span] = ids == fill
        return _Padding(table, "right", fill=fill)
    tail = tail_claim(Leaf("", torch.from_numpy(ids)), (0, 1))
    if tail is None or not tail.certain or not tail.shows_padding:
        return None
    table[:, span] = tail.padding()
    if not padded and table.sum() <= 2:  # In a run of many batches, some row ends in two zeros by chance.
        return None
    chance = float(len(np.unique(ids))) ** -int(table.sum())
    return _Padding(table, tail.side or "right", chance < _UNLIKELY, tail.fill)


def _beside(sequence: SequenceAxis, values: Any, seen: Booleans) -> _Padding | None:
    """The target's padding, if it holds one value where the sequence is padded. A shift moves it by a position."""
    left = sequence.side == "left"
    turn = (slice(None), slice(None, None, -1 if left else 1))
    values, seen, pads = values[turn], seen[turn], sequence.width - np.array(sequence.lengths)
    table = np.arange(sequence.width, 0, -1) <= pads[:, None]
    row = int((table & seen).sum(axis=1).argmax())
    if not len(padding := values[row][table[row] & seen[row]]):
        return None
    same = (values == padding[-1]) & seen
    runs = trailing(same | ~seen)
    extra = (runs - pads)[pads > 0]
    if extra.min() < -left:
        return None
    own = np.arange(sequence.width, 0, -1) <= runs[:, None]
    alone = not (same & ~own).any()
    shifted = alone and extra.all() and ((values != 0) & (values != 1)).any()  # A stop flag is set a position early.
    table = own if shifted else table & own
    real = np.count_nonzero(seen & ~table)
    chance = ((np.count_nonzero(same & ~table) + 1) / (real + 1)) ** np.count_nonzero(same & table)
    fill = None if (same & ~table).any() else padding[-1].item()
    stops = padding[-1] == 1 and extra.max() <= 1 and not values[seen & ~own].any()
    return _Padding(table[turn], sequence.side, bool(chance < _UNLIKELY), fill, bool(stops))
