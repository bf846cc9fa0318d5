"""What one pass over a data set looks like under a batching policy, worked out from its histogram."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np

from ..support.arrays import Floats, Ints
from ..support.errors import InputError
from . import bucketing, shapes
from .distribution import MAX_LENGTH, Lengths, exact_dot, whole_number

POLICIES = ("fixed", "random", "sorted", "bucketed", "token-budget")
# The usual hand-written bucketing: shuffle, then sort within pools of batches. It is here to be compared with.
POOLED = "pooled"
POOL_BATCHES = 50
# Hugging Face's group_by_length: the same, with at least four pools. See ``grouped_policy``.
_GROUPED = re.compile(r"length-grouped(?:-([1-9][0-9]{0,5}))?")
# Policies that have to be simulated are run on at most this many rows.
SIMULATED_ROWS = 100_000
_MOST_SHUFFLES = 32

ShapeBasis = Literal["exact", "expected", "estimated"]


@dataclass(frozen=True, eq=False)
class Epoch:
    """One pass over a data set. The four arrays have one entry for each distinct shape of batch.

    A cost of ``f(rows, width)`` a batch sums to ``batches @ f(rows, widths)``, and one of ``g(length)`` a row to
    ``lengths.counts @ g(lengths.values)``. With ``basis`` "exact", ``batches`` holds whole numbers; "expected" is the
    mean over all shuffles; "estimated" comes from a simulation, which ``method`` describes.
    """

    policy: str
    batch_size: int
    max_tokens: int | None
    lengths: Lengths  # After truncation.
    rows: Ints
    widths: Ints
    batches: Floats
    mean_real_positions: Floats
    padded_positions: float  # All the positions in the batches, real and padding. An int when exact.
    lost_positions: int
    truncated_rows: int
    basis: ShapeBasis
    method: str

    @property
    def real_positions(self) -> int:
        return self.lengths.total

    @property
    def padding_share(self) -> float:
        """The fraction of the batches' positions that are padding."""
        return max(0.0, 1 - self.real_positions / self.padded_positions) if self.padded_positions else 0.0

    @property
    def batch_count(self) -> int:
        return round(float(self.batches.sum()))


def policy_named(name: str) -> str:
    """The policy's name as ``POLICIES`` spells it."""
    spelled = str(name).strip().lower().replace("_", "-").replace(" ", "-")
    if spelled not in (*POLICIES, POOLED) and not is_grouped(spelled):
        raise InputError(f"{name!r} is not a batching policy. Choose one of {', '.join((*POLICIES, POOLED))}.")
    return spelled


def grouped_policy(accumulation: int = 1) -> str:
    """The name of Trainer's length grouping. Its pools are of whole updates, each of ``accumulation`` batches."""
    return "length-grouped" if accumulation == 1 else f"length-grouped-{accumulation}"


def is_grouped(policy: str | None) -> bool:
    return bool(policy and _GROUPED.fullmatch(policy))


def default_budget(lengths: Lengths, batch_size: int) -> int:
    """The token budget that gives about ``batch_size`` rows a batch and still holds the longest row."""
    return max(round(batch_size * lengths.mean), lengths.longest, 1)


def plan_epoch(
    lengths: Lengths,
    policy: str = "random",
    batch_size: int = 32,
    max_length: int | None = None,
    max_tokens: int | None = None,
) -> Epoch:
    """The batches of one pass, with rows cut to ``max_length`` first.

    Only the token-budget policy uses ``max_tokens``, which defaults to ``default_budget`` of the cut rows.
    """
    policy, batch_size = policy_named(policy), whole_number(batch_size, "batch_size", most=MAX_LENGTH)
    if max_length is not None:
        max_length = whole_number(max_length, "max_length", most=MAX_LENGTH)
    kept = lengths.truncated(max_length)
    budget = None
    if policy == "token-budget":
        budget = default_budget(kept, batch_size) if max_tokens is None else whole_number(max_tokens, "max_tokens")
        bucketing.check_budget(kept.longest, budget)

    basis: ShapeBasis = "exact"
    if policy == "fixed":
        found, method = shapes.of_fixed(kept, batch_size, max_length or kept.longest), "counted"
    elif policy == "sorted":
        found, method = shapes.of_sorted(kept, batch_size), "counted"
    elif policy == "random":
        found, basis, method = shapes.of_random(kept, batch_size), "expected", "the mean over all shuffles"
    else:
        found, basis, method = _simulated(_bare(kept), policy, batch_size, budget)

    if basis == "exact":
        padded_positions: float = exact_dot(found.widths, found.rows * found.batches.astype(np.int64))
    else:
        padded_positions = float(found.batches * found.rows @ found.widths)
    for array in found:
        array.setflags(write=False)
    cut = int(lengths.counts[lengths.values > kept.longest].sum())
    return Epoch(
        policy, batch_size, budget, kept, *found, padded_positions, lengths.total - kept.total, cut, basis, method
    )


def example_batches(epoch: Epoch, count: int = 5, seed: int = 0) -> list[list[int]]:
    """At most ``count`` real batches of the policy as lists of lengths, from the smallest to the largest.

    Each stands for an equal share of the pass's batches. Under the fixed policy they are to be padded to
    ``epoch.widths[0]``, and under the others to their longest row.
    """
    count = min(whole_number(count, "count"), epoch.batch_count)
    lengths, size = epoch.lengths, min(epoch.batch_size, epoch.lengths.count)
    shares = (np.arange(count) + 0.5) / count
    if epoch.policy == "sorted":
        firsts = (shares * epoch.batch_count).astype(np.int64) * size
        return [lengths.at_ranks(np.arange(first, min(first + size, lengths.count))).tolist() for first in firsts]
    if epoch.policy in ("fixed", "random"):
        ordered = lengths.sample(min(lengths.count, max(SIMULATED_ROWS // size, count) * size), seed)
        starts = np.arange(0, ordered.size, size)
    else:
        ordered, starts = _batches(_bare(lengths), epoch.policy, size, epoch.max_tokens, seed)
    rows = np.diff(starts, append=ordered.size)
    ranked = np.lexsort((np.add.reduceat(ordered, starts), rows * np.maximum.reduceat(ordered, starts)))
    chosen = ranked[np.unique((shares * starts.size).astype(np.int64))]
    return [ordered[starts[index] : starts[index] + rows[index]].tolist() for index in chosen]


def _bare(lengths: Lengths) -> Lengths:
    """The histogram alone, so that the caches below keep no list of rows alive."""
    return Lengths(lengths.values, lengths.counts)


@lru_cache(maxsize=128)
def _simulated(
    lengths: Lengths, policy: str, batch_size: int, budget: int | None
) -> tuple[shapes.ShapeCounts, ShapeBasis, str]:
    ordered, starts = _batches(lengths, policy, batch_size, budget, 0)
    found, is_shuffle = shapes.of_batches(ordered, starts), policy == POOLED or is_grouped(policy)
    method = "one shuffle" if is_shuffle else "BucketBatchSampler's first epoch with seed 0"
    if is_grouped(policy) and (shuffles := min(_MOST_SHUFFLES, SIMULATED_ROWS // ordered.size)) > 1:
        # With few pools, much depends on where the longest rows fall.
        passes = [_batches(lengths, policy, batch_size, budget, seed)[0] for seed in range(shuffles)]
        found = shapes.of_batches(
            np.concatenate(passes), np.add.outer(np.arange(shuffles) * ordered.size, starts).ravel()
        )
        found, method = found._replace(batches=found.batches / shuffles), f"the mean of {shuffles} shuffles"
    if ordered.size == lengths.count:
        return found, "estimated" if is_shuffle else "exact", method
    # The positions are scaled, not the rows, so that the sample's padding share carries over unchanged.
    scale = lengths.total / int(ordered.sum()) if ordered.any() else lengths.count / ordered.size
    method += f" on {ordered.size:,} evenly spaced rows, scaled up"
    return found._replace(batches=found.batches * scale), "estimated", method


def _batches(lengths: Lengths, policy: str, batch_size: int, budget: int | None, seed: int) -> tuple[Ints, Ints]:
    """The lengths of all the rows, or of a stand-in for too many, in batch order; and where each batch starts."""
    count = _simulated_rows(lengths.count, batch_size if budget is None else round(budget / max(lengths.mean, 1)))
    if policy == POOLED:
        return _sorted_in_pools(_shuffled(lengths, count, seed), POOL_BATCHES * batch_size), np.arange(
            0, count, batch_size
        )
    if grouped := _GROUPED.fullmatch(policy):
        update = batch_size * int(grouped[1] or 1)
        pool = update * max(1, min(count // (4 * update), POOL_BATCHES))
        ordered = -_sorted_in_pools(-_shuffled(lengths, count, seed), pool)
        # The longest row of all changes places with the first, so that a lack of memory shows at once.
        longest = int(ordered[::pool].argmax()) * pool
        ordered[[0, longest]] = ordered[[longest, 0]]
        return ordered, np.arange(0, count, batch_size)
    ordered, stairs = _loosely_sorted(lengths, count, seed)
    if budget is None:
        return ordered, bucketing.starts_by_size(count, batch_size, seed, 0)
    return ordered, bucketing.starts_by_budget(stairs, budget)


def _sorted_in_pools(rows: Ints, pool: int) -> Ints:
    ordered, whole = rows.copy(), rows.size - rows.size % pool
    ordered[:whole].reshape(-1, pool).sort()
    ordered[whole:].sort()
    return ordered


def _simulated_rows(count: int, rows_a_batch: int) -> int:
    """All the rows if they are few. A stand-in that made too few batches would overstate the padding."""
    size = SIMULATED_ROWS
    while size < 150 * rows_a_batch and size < 16 * SIMULATED_ROWS:
        size *= 4
    return min(count, size)


def _descending(lengths: Lengths, count: int) -> Ints:
    stand_in = lengths if count == lengths.count else lengths.scaled(count)
    return np.repeat(stand_in.values[::-1], stand_in.counts[::-1])


@lru_cache(maxsize=4)
def _shuffled(lengths: Lengths, count: int, seed: int) -> Ints:
    return np.random.default_rng(seed).permutation(_descending(lengths, count))


@lru_cache(maxsize=8)
def _loosely_sorted(lengths: Lengths, count: int, seed: int) -> tuple[Ints, tuple[Ints, Ints]]:
    """The costly part, which every batch size and budget shares."""
    descending = _descending(lengths, count)
    ordered = descending[bucketing.loose_order(descending, seed, 0)]
    return ordered, bucketing.width_stairs(ordered)
