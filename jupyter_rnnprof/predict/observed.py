"""What the cell did, in the terms of a what-if: its lengths, its batching policy and its variant of RNNs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from ..lengths import shapes
from ..lengths.batching import Epoch, plan_epoch
from ..lengths.distribution import Lengths, exact_dot
from ..results.batch import Batch
from ..results.change import Change
from ..results.result import Result
from ..results.variant import Variant
from ..support.arrays import Ints


@dataclass(frozen=True)
class Setting:
    """How a data set is batched, and how the model runs (``variant``; None is as written)."""

    batching: str = "random"
    batch_size: int = 32
    max_length: int | None = None
    max_tokens: int | None = None
    variant: Variant | None = None

    def plan(self, lengths: Lengths) -> Epoch:
        return plan_epoch(lengths, self.batching, self.batch_size, self.max_length, self.max_tokens)

    def after(self, change: Change) -> "Setting":
        kept = Setting(change.batching, self.batch_size, None, change.max_tokens) if change.batching else self
        size, cut = change.batch_size or kept.batch_size, change.max_length or kept.max_length
        return replace(kept, batch_size=size, max_length=cut)


@dataclass(frozen=True)
class ObservedBatches:
    """Some batches as an epoch, and the setting that would form batches like them."""

    epoch: Epoch  # All of them, those of later passes too.
    setting: Setting
    rows: Lengths  # Each row that was seen, once.
    dataset: Lengths  # The same, scaled up if the cell stopped before the end of its loader.
    batches: Sequence[Batch] = ()  # None are listed for lengths that the cell did not run.
    is_mixed: bool = False  # They come from several sources, as with two loaders or towers, or change between passes.

    @property
    def passes(self) -> float:
        return self.epoch.lengths.count / self.dataset.count

    @property
    def can_reorder(self) -> bool:
        """Whether the rows are those of one data set, and fill more than one batch."""
        return not self.is_mixed and self.dataset.count > int(self.epoch.rows.max())


def observed_in(result: Result) -> ObservedBatches | None:
    """None when the cell revealed no lengths."""
    batches, ranks = result.main_batches, len(result.ranks.members) if result.ranks else 1
    found = observed_of(batches, result.loop.dataset_rows)
    several_a_step = result.steps and len(batches) > 1.5 * max(1, ranks) * len({batch.step for batch in batches})
    return replace(found, is_mixed=True) if found and several_a_step else found


def observed_of(every: Sequence[Batch], dataset_rows: int | None) -> ObservedBatches | None:
    batches = [batch for batch in every if batch.real_positions]
    if not batches:
        return None
    lengths, rows, widths = _columns(batches)
    starts = np.cumsum(rows) - rows
    period = _period(lengths, starts)
    is_mixed = dataset_rows is not None and not _repeats(lengths, dataset_rows, int(rows.max()))
    seen = Lengths.from_rows(lengths[: period or (None if is_mixed else dataset_rows)], "The lengths seen")
    whole = seen.scaled(dataset_rows) if not period and (dataset_rows or 0) > seen.count and dataset_rows else seen
    # Batches that come round again are no further evidence of a policy.
    firsts = np.sort(list({batch.lengths: index for index, batch in reversed(list(enumerate(batches)))}.values()))
    longest, real = np.maximum.reduceat(lengths, starts), np.add.reduceat(lengths, starts)
    setting = _setting(seen, rows[firsts], widths[firsts], longest[firsts], real[firsts])
    return ObservedBatches(epoch_of(batches, setting), setting, seen, whole, batches, is_mixed)


def epoch_of(batches: Sequence[Batch], setting: Setting) -> Epoch:
    lengths, rows, widths = _columns(batches)
    found = shapes.merged(rows, widths, np.ones(rows.size), np.add.reduceat(lengths, np.cumsum(rows) - rows))
    return Epoch(
        setting.batching,
        setting.batch_size,
        setting.max_tokens,
        Lengths.from_rows(lengths, "The lengths seen"),
        *found,
        padded_positions=exact_dot(rows, widths),
        lost_positions=0,
        truncated_rows=0,
        basis="exact",
        method="the cell's own batches",
    )


def _columns(batches: Sequence[Batch]) -> tuple[Ints, Ints, Ints]:
    """Every row's length, and every batch's rows and width."""
    lengths = np.fromiter(chain.from_iterable(batch.lengths for batch in batches), np.int64)
    return lengths, np.array([len(batch.lengths) for batch in batches]), np.array([batch.width for batch in batches])


def _period(lengths: Ints, starts: Ints) -> int | None:
    """The rows in one pass, if the same lengths come round at least twice, in any order, and in whole batches."""
    values, places = np.unique(lengths, return_inverse=True)
    if values.size == 1:  # Equal lengths say nothing about which rows they are.
        return None
    # Sums of random keys, which wrap around, are equal only for the same lengths.
    keys = np.random.default_rng(0).integers(2**64, size=values.size, dtype=np.uint64)
    sums, edges = np.append(np.uint64(0), np.cumsum(keys[places])), np.append(starts, lengths.size)
    sizes = edges[(edges > 0) & (2 * edges <= lengths.size)]
    for size in sizes[sums[2 * sizes] - sums[sizes] == sums[sizes]].tolist():
        ends = np.arange(0, lengths.size + 1, size)
        if (np.diff(sums[ends]) == sums[size]).all() and np.isin(ends, edges).all():
            first, unfinished = (
                np.bincount(part, minlength=values.size) for part in (places[:size], places[ends[-1] :])
            )
            if (unfinished <= first).all():
                return int(size)
    return None


def _repeats(lengths: Ints, size: int, batch_size: int) -> bool:
    """Whether any rows past the first ``size`` are those again, but for a batch that a pass may have dropped."""
    first, second = Counter(lengths[:size].tolist()), Counter(lengths[size : 2 * size].tolist())
    return (second - first).total() <= min(batch_size, size / 4)


def _setting(lengths: Lengths, rows: Ints, widths: Ints, longest: Ints, real_positions: Ints) -> Setting:
    """The policy that would form such batches.

    A token budget shows in batch sizes that fall as the width grows, and fixed padding in one width that some longest
    row does not reach. Bucketing leaves much less padding than a shuffle would, and sorting also gives the batches in
    order.
    """
    tally = Counter(rows.tolist())
    batch_size = max(tally, key=lambda size: size * tally[size])
    if len(tally) > 2 and np.ptp(widths) and np.corrcoef(np.log(rows), np.log(widths))[0, 1] < -0.8:
        return Setting("token-budget", round(float(rows.mean())), max_tokens=int((rows * widths).max()))
    if not np.ptp(widths) and (widths > longest).any():
        return Setting("fixed", batch_size, int(widths[0]))
    padding = 1 - real_positions.sum() / (rows * longest).sum()
    shuffled, least = (plan_epoch(lengths, policy, batch_size).padding_share for policy in ("random", "sorted"))
    if rows.size > 1 and padding < least + 0.4 * (shuffled - least) and padding < 0.9 * shuffled:
        changes = np.diff(longest)
        in_order = (changes >= 0).all() or (changes <= 0).all()
        return Setting("sorted" if in_order else "bucketed", batch_size)
    return Setting("random", batch_size)


def written_variant(result: Result) -> Variant | None:
    """How the model ran. None if it is not known to have any other variant."""
    return Variant.UNPADDED if result.unpadded else padded_variant(result)


def padded_variant(result: Result) -> Variant | None:
    """The model's without ``unpad``: that of its recurrent layers, by most of their work."""
    work = Counter[Variant]()
    for layer in result.layers:
        if layer.recurrent:
            work[Variant.of(layer.packed, layer.accelerated)] += layer.forward.macs
    return work.most_common(1)[0][0] if work else Variant.DENSE if result.unpadding or result.unpadded else None


def has_layer_variants(result: Result) -> bool:
    """Whether its recurrent layers can be timed packed and dense."""
    return any(layer.recurrent for layer in result.layers) and not result.unpadded
