"""Gives each turn of a loop the sequences that its work can follow, with the rows that have ended at length 0."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from ...rerun.axes import SequenceAxis
from ...rules.work import Grid
from ..ledger.generations import GENERATED
from ..ledger.groups import Operations
from .row_ends import RowEnds


def fed(ends: RowEnds, turn: int, rows: int) -> SequenceAxis:
    """The one position of each row that is new in a turn."""
    lengths = None if ends.turns is None else tuple(int(turn < turns) for turns in ends.turns)
    if lengths is None and not turn:
        lengths = (1,) * rows
    return SequenceAxis(rows, 1, lengths, ends.source, name=GENERATED)


def generated(ends: RowEnds, turns: int, rows: int) -> SequenceAxis:
    """All that the loop gave, for the layers that work on it afterwards."""
    return SequenceAxis(rows, turns, ends.turns, ends.source, computed=True, name=GENERATED)


def context(prompt: SequenceAxis, turn: int, most: int | None = None) -> SequenceAxis:
    """The prompt with the tokens since, or the last ``most`` positions of those."""
    width = min(prompt.width + turn, most or prompt.width + turn)
    lengths = prompt.lengths and tuple(min(length + turn, width) for length in prompt.lengths)
    return replace(prompt, width=width, lengths=lengths, documents=None, inner=None)


def axes_of(new: SequenceAxis, others: Iterable[SequenceAxis], counted: bool = False) -> tuple[SequenceAxis, ...]:
    """Only in the first turn are the positions of the others ``counted``, and then in place of the new ones."""
    axes = [_alive(axis, new) if counted else replace(_alive(axis, new), computed=True) for axis in others]
    return replace(new, computed=new.computed or any(not axis.computed for axis in axes[:1])), *axes


def _alive(axis: SequenceAxis, new: SequenceAxis) -> SequenceAxis:
    lengths = axis.lengths
    if lengths and len(lengths) != new.rows:  # The loop has dropped or added rows, and nothing shows which.
        lengths = lengths[:1] * new.rows if len(set(lengths)) == 1 else None
    if lengths and new.lengths:
        alive = tuple(length * real for length, real in zip(lengths, new.lengths, strict=True))
        return replace(axis, rows=new.rows, lengths=alive, packed=False)
    return replace(axis, rows=new.rows, lengths=None, packed=False)


def distinct(axes: Iterable[SequenceAxis]) -> list[SequenceAxis]:
    """Of equals, the first. One of unknown lengths gives way to a known one of its width."""
    found: dict[object, SequenceAxis] = {}
    for axis in axes:
        found.setdefault((axis.width, axis.lengths and tuple(sorted(axis.lengths))), axis)
    known = {axis.width for axis in found.values() if axis.lengths}
    return [axis for axis in found.values() if axis.lengths or axis.width not in known]


def windows(turns: Sequence[Operations], width: int) -> list[int]:
    """The sizes at which attention's keys stopped growing, while the context went on to ``width``.

    A product does not tell its keys from its features, but the first turn had the same features.
    """
    first, *last = (
        [extent for (_, extent, _), _ in turn if isinstance(extent, Grid) and not extent.strides]
        for turn in (turns[0], *turns[-2:])
    )
    features = {size for grid in first for size in grid.sizes}
    keys = [
        {size for grid in turn for size in (set(grid.sizes) - features if grid.features else grid.sizes[1:2])}
        for turn in last
    ]
    return sorted(size for size in set.intersection(*keys) if 1 < size < width)
