"""Whether two runs saw the same rows, and if not, how their rows differ.

A profile holds no values, so rows are known by their lengths alone, which are also all that their cost depends on.
Two runs saw the same rows if each sequence has the same lengths equally often in both, counting every step and every
rank. Order, batch size, padding and gradient accumulation then make no difference. A further sequence, such as a
target, takes part only if both runs revealed its padding: unknown lengths are stored as the batch's width.

A language model is often given ``batch[:, :-1]``, which shortens only the longest rows of each batch, so that the
lengths seem to change with the batching. Rows that agree once that position is put back are the same too.

Lightning's sanity check runs two batches of validation first, which hold more rows if the batches are larger. So rows
may be left out of the match if they come before any training and are validated again later.
"""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from ..results.batch import Batch
from ..results.result import Result

# Of the runs with more and with fewer positions: "repeated" is several passes against one, "subset" is one with some
# rows left out, and "cut" is one with its rows truncated.
RowRelation = Literal["same", "repeated", "subset", "cut", "other", "unknown"]
_Batches = Sequence[tuple[int, tuple[int, ...]]]  # The width and the lengths of one sequence, in each batch.
_STRAY_WORK = 0.01  # A metric after the last backward makes a step of its own, with no batch.


@dataclass(frozen=True)
class SeenRows:
    """Of one run, over all its ranks."""

    count: int
    positions: int  # The real ones of the first sequence, and those generated.
    longest: int
    batch_size: int  # The median, in the main mode.


def seen_rows(result: Result) -> SeenRows | None:
    """None unless the lengths are known in all of the run's steps, and on all of its ranks."""
    with_batch = {batch.step for batch in result.batches}
    stray = sum(step.macs for index, step in enumerate(result.steps) if index not in with_batch)
    blind = {member.padding_share is None for member in result.ranks.members} if result.ranks else set()
    if not result.batches or stray > _STRAY_WORK * result.forward.macs or len(blind) > 1:
        return None
    batches, generated = _given(result), (result.decoding and result.decoding.tokens) or 0
    return SeenRows(
        sum(len(batch.lengths) for batch in batches),
        sum(batch.real_positions for batch in batches) + generated,
        max(max(batch.lengths) for batch in batches),
        statistics.median_high(len(batch.lengths) for batch in result.main_batches),
    )


def steps_with_backward(result: Result) -> set[int]:
    """The first release stored no phases, and a step's backward there shows only by its time."""
    if result.phases:
        return {step for phase in result.phases if phase.training for step in phase.steps}
    return {index for index, step in enumerate(result.steps) if step.backward_seconds != 0}


def row_relation(before: Result, after: Result) -> RowRelation:
    if seen_rows(before) is None or seen_rows(after) is None:
        return "unknown"
    relation = _relation(before, after)
    return (
        "same" if relation != "same" and _relation(*map(_without_sanity_check, (before, after))) == "same" else relation
    )


def _without_sanity_check(result: Result) -> Result:
    trained = steps_with_backward(result)
    start = min(trained, default=0)
    early = Counter(length for batch in result.batches if batch.step < start for length in batch.lengths)
    rest = tuple(batch for batch in result.batches if batch.step >= start)
    later = Counter(length for batch in rest if batch.step not in trained for length in batch.lengths)
    return replace(result, batches=rest) if early <= later else result


def _relation(before: Result, after: Result) -> RowRelation:
    first, *others = zip(_sequences(before), _sequences(after), strict=False)
    if _same(*first):
        return "same" if all(_same(*pair) for pair in others if all(map(_is_padded, pair))) else "other"
    less, more = sorted(map(_tally, first), key=lambda tally: sum(size * rows for size, rows in tally.items()))
    passes = more.total() // less.total()
    if more == {length: passes * rows for length, rows in less.items()}:
        return "repeated"
    if less <= more:
        return "subset"
    longest = max(less)
    return "cut" if less == Counter(min(length, longest) for length in more.elements()) else "other"


def _given(result: Result) -> list[Batch]:
    """A decoder that ends at its first token shows no loop, and its start tokens pass for a batch of their own."""
    wide = {batch.step for batch in result.batches if batch.width > 1}
    return [batch for batch in result.batches if batch.width > 1 or batch.step not in wide or not batch.other_lengths]


def _sequences(result: Result) -> list[_Batches]:
    found: dict[int, list[tuple[int, tuple[int, ...]]]] = {}
    for batch in _given(result):
        for place, sequence in enumerate(zip(*batch.sequences, strict=True)):
            found.setdefault(place, []).append(sequence)
    return list(found.values())


def _is_padded(batches: _Batches) -> bool:
    return any(min(lengths) < width for width, lengths in batches)


def _tally(batches: _Batches) -> Counter[int]:
    return Counter(length for _, lengths in batches for length in lengths)


def _same(one: _Batches, other: _Batches) -> bool:
    first, second = _tally(one), _tally(other)
    if first == second or first.total() != second.total():
        return first == second
    pairs = zip(_before_shifting(one), _before_shifting(other), strict=True)
    return all(max(a[0], b[0]) <= min(a[1], b[1]) for a, b in pairs)


def _before_shifting(batches: _Batches) -> list[tuple[int, int]]:
    """The least and the most that each row's length can have been, in order, had each batch lost its last column."""
    bounds = []
    for width, lengths in batches:
        bounds += [(length, length) for length in lengths if length < width]
        if full := lengths.count(width):
            bounds += [(width + 1, width + 1), *[(width, width + 1)] * (full - 1)]
    return sorted(bounds)
