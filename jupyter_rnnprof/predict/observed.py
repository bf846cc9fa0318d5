"""What the cell did, in the terms of a what-if: its lengths, its batching policy and its variant of RNNs."""

from collections import Counter
from dataclasses import dataclass
from itertools import chain

import numpy as np

from ..lengths import shapes
from ..lengths.batching import Epoch, plan_epoch
from ..lengths.distribution import Lengths, exact_dot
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


@dataclass(frozen=True)
class ObservedBatches:
    """The cell's own batches as an epoch, and the setting that would form batches like them."""

    epoch: Epoch
    setting: Setting
    distinct_batches: int


def observed_in(result: Result) -> ObservedBatches | None:
    """None when the cell revealed no lengths."""
    batches = [batch for batch in result.main_batches if batch.real_positions]
    if not batches:
        return None
    every = np.fromiter(chain.from_iterable(batch.lengths for batch in batches), np.int64)
    rows = np.array([len(batch.lengths) for batch in batches])
    widths = np.array([batch.width for batch in batches])
    starts = np.cumsum(rows) - rows
    lengths = Lengths.from_rows(every, "The lengths seen")
    longest = np.maximum.reduceat(every, starts)
    # A loop over epochs, or over one batch, repeats itself, which is no evidence of a policy.
    firsts = np.sort(list({batch.lengths: index for index, batch in reversed(list(enumerate(batches)))}.values()))
    setting = _setting(lengths, rows[firsts], widths[firsts], longest[firsts], np.add.reduceat(every, starts)[firsts])
    found = shapes.merged(rows, widths, np.ones(rows.size), np.add.reduceat(every, starts))
    epoch = Epoch(
        setting.batching,
        setting.batch_size,
        setting.max_tokens,
        lengths,
        *found,
        padded_positions=exact_dot(rows, widths),
        lost_positions=0,
        truncated_rows=0,
        basis="exact",
        method="the cell's own batches",
    )
    return ObservedBatches(epoch, setting, firsts.size)


def _setting(lengths: Lengths, rows: Ints, widths: Ints, longest: Ints, real_positions: Ints) -> Setting:
    tally = Counter(rows.tolist())
    batch_size = max(tally, key=lambda size: size * tally[size])
    if len(tally) > 2 and np.ptp(widths) and np.corrcoef(np.log(rows), np.log(widths))[0, 1] < -0.8:
        return Setting("token-budget", round(float(rows.mean())), max_tokens=int((rows * widths).max()))
    if not np.ptp(widths) and (widths > longest).any():
        return Setting("fixed", batch_size, int(widths[0]))
    padding = 1 - real_positions.sum() / (rows * longest).sum()
    if rows.size > 1 and padding < 0.6 * plan_epoch(lengths, "random", batch_size).padding_share:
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
