"""The batches that the cell's own rows would make after a change.

They are formed as the option's code would form them, with each row's own length in every sequence, so sorting by the
source is not promised to trim the target. The figures are for whole passes: each of ``Trainer``'s pools begins with its
longest rows, so a few steps can cost more.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, cycle, islice, repeat

import numpy as np

from ..lengths.batching import example_batches
from ..results.batch import Batch
from ..results.change import Change
from .observed import ObservedBatches, Setting, epoch_of

_MOST_ROWS, _LEAST_BATCHES, _MOST_PASSES = 20_000, 150, 10

Row = tuple[int, ...]  # Its length in each of the model's sequences.


def rebatched(now: ObservedBatches, change: Change) -> ObservedBatches:
    """They may stand for more or fewer rows than ``now`` has, so compare the two for each row."""
    if not change.rebatches:
        return now
    setting = now.setting.after(change)
    if not now.batches:
        return replace(now, epoch=setting.plan(now.dataset), setting=setting)
    regroups = change.batching not in (None, "random") or change.batch_size
    groups = _regrouped(now, setting) if regroups else map(_rows_of, now.batches)
    multiples = () if now.setting.batching == "fixed" else _multiples(now.batches)
    batches = [_batch(rows, setting, now.batches[0], multiples) for rows in groups]
    return replace(now, epoch=epoch_of(batches, setting), setting=setting, batches=batches)


def trimmed(batches: Sequence[Batch]) -> list[Batch]:
    """Each padded to its longest row."""
    return [_batch(_rows_of(batch), Setting(), batch, ()) for batch in batches]


def _regrouped(now: ObservedBatches, setting: Setting) -> Iterator[list[Row]]:
    """For as many passes as the cell made, since one shuffle of a small data set is unlike the next."""
    most = max(_MOST_ROWS, _LEAST_BATCHES * setting.batch_size)
    dataset = now.dataset if now.dataset.count <= most else now.dataset.scaled(most)
    epoch, shuffler = replace(setting, max_length=None).plan(dataset), np.random.default_rng(0)
    seen: dict[int, list[Row]] = defaultdict(list)
    for row in islice(chain.from_iterable(map(_rows_of, now.batches)), now.rows.count):
        seen[row[0]].append(row)
    for seed in range(max(1, min(math.floor(now.passes + 0.5), _MOST_PASSES, most // dataset.count))):
        # A policy knows only the first sequence, so the others follow whichever row has that length.
        left = {length: cycle([rows[i] for i in shuffler.permutation(len(rows))]) for length, rows in seen.items()}
        for lengths in example_batches(epoch, epoch.batch_count, seed):
            yield [next(left[length]) for length in lengths]


def _rows_of(batch: Batch) -> list[Row]:
    return list(zip(batch.lengths, *batch.other_lengths, strict=True))


def _multiples(batches: Sequence[Batch]) -> list[int]:
    """For each sequence, the number whose next multiple its batches were padded to, as by ``pad_to_multiple_of``."""
    found = []
    for columns in zip(*(zip(*batch.sequences, strict=True) for batch in batches), strict=False):
        step, spare = math.gcd(*(width for width, _ in columns)), max(width - max(rows) for width, rows in columns)
        found.append(step if 0 < spare < step else 1)
    return found


def _batch(rows: list[Row], setting: Setting, like: Batch, multiples: Sequence[int]) -> Batch:
    first, *others = zip(*rows, strict=False)
    cut, fixed = setting.max_length, setting.batching == "fixed"
    lengths = tuple(min(length, cut) for length in first) if cut else first
    steps = chain(multiples, repeat(1))
    width, *widths = (-(-max(column) // step) * step for column, step in zip((lengths, *others), steps, strict=False))
    if fixed:
        widths = [max(pair) for pair in zip(widths, like.other_widths, strict=False)]
    return Batch(
        lengths, cut if cut and fixed else min(width, cut or width), 0, like.side, tuple(others), tuple(widths)
    )
