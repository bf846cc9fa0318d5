"""``BucketBatchSampler``: batches of rows with similar lengths.

The order comes from numpy's ``Generator``, which does not promise the same stream in every release, so a position
within an epoch holds only on the numpy version that saved it.

Under a framework the rows must be divided in one place only. accelerate's ``prepare`` deals out the batches itself, and
would silently divide a rank's share again. It also counts epochs from 0 and overrides the sampler's.
"""

import hashlib
import heapq
import sys
import warnings
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from torch.utils.data import Sampler

from ..lengths import bucketing
from ..lengths.bucketing import Stream
from ..lengths.distribution import MAX_LENGTH, whole_number
from ..lengths.sources import as_lengths
from ..support.arrays import Ints
from ..support.errors import InputError

_STATE_VERSION = 1
_EXACT_IN_JSON = 2**53  # Many JSON tools round a larger number, so such a seed is saved as text.


class BucketBatchSampler(Sampler[list[int]]):
    """For ``DataLoader(batch_sampler=...)``: little padding, every row in every epoch, and new batches each epoch.

    ``lengths`` has one length for each row of the data set, in its order. Batches hold ``batch_size`` rows (32 by
    default) or, with ``max_tokens`` instead, as many as fit in that many steps, padding included. Every rank must be
    given the same lengths and seed, and then gets the same number of batches. Call ``set_epoch`` before each epoch,
    unless a framework does, or pass ``reshuffle=True`` to make each pass the next epoch. ``drop_last`` leaves out the
    short batch.
    """

    # These have their defaults here, since a sampler pickled by an earlier release lacks them.
    _chosen: int | None = None  # The epoch given to set_epoch, until a pass over it begins.
    _epochs_are_set = False
    _reshuffle = False
    _drop_last = False

    def __init__(
        self,
        lengths: Any,
        batch_size: int | None = None,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        *,
        max_tokens: int | None = None,
        reshuffle: bool = False,
        drop_last: bool = False,
    ) -> None:
        if drop_last and max_tokens is not None:
            raise InputError("With max_tokens no batch is the short one, so drop_last has no meaning. Leave it out.")
        self._reshuffle, self._drop_last = bool(reshuffle), bool(drop_last)
        if batch_size is not None and max_tokens is not None:
            raise InputError("Both batch_size and max_tokens are given. Give one of them.")
        self._max_tokens = None if max_tokens is None else whole_number(max_tokens, "max_tokens")
        self._batch_size = whole_number(32 if batch_size is None else batch_size, "batch_size", most=MAX_LENGTH)
        self._seed = whole_number(seed, "seed", 0, 2**64 - 1)
        self._rank, self._world_size = whole_number(rank, "rank", 0), whole_number(world_size, "world_size")
        if self._rank >= self._world_size:
            raise InputError(f"rank is {rank} with world_size={world_size}. Give a rank from 0 to {world_size - 1}.")
        found = as_lengths(lengths)
        if not found.has_row_order:
            raise InputError(
                f"{found.name or 'lengths'} is a histogram, which does not say which row has which length. "
                "Give one length for each row, in the data set's order."
            )
        self._lengths = found.rows().astype(np.min_scalar_type(found.longest))
        if self._max_tokens is not None:
            bucketing.check_budget(found.longest, self._max_tokens, f"Row {self._lengths.argmax()}")
        self._digest = hashlib.blake2b(self._lengths.astype("<u4").data, digest_size=8).hexdigest()
        self._epoch = 0
        self._resume_at = 0  # Where the next pass starts.
        self._pass_start = 0
        self._position = 0  # Batches of this epoch that have been handed out.
        self._plan: tuple[Ints, Ints] | None = None

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch, and with it the batches. A loaded position is kept if it belongs to this epoch."""
        self._chosen, self._epochs_are_set = whole_number(epoch, "epoch", 0), True
        self._enter(self._chosen)

    @cached_property
    def sampler(self) -> "_EpochSetter":
        """Where Lightning and accelerate look for ``set_epoch``."""
        return _EpochSetter(self)

    def _enter(self, epoch: int) -> None:
        if epoch != self._epoch:
            self._epoch, self._resume_at, self._plan = epoch, 0, None
        self._position = self._pass_start = self._resume_at

    def __len__(self) -> int:
        """This rank's batches in the whole of the current epoch."""
        if self._max_tokens is None:
            full, rest = divmod(self._lengths.size, self._batch_size * self._world_size)
            return full + bool(rest and not self._drop_last)
        return len(self._planned()[1])

    def __iter__(self) -> Iterator[list[int]]:
        # A stateful loader loads its state only now, after set_epoch. The chosen epoch follows the loaded one.
        if self._chosen is not None and self._chosen > self._epoch and self._position >= len(self):
            self._enter(self._chosen)
        elif self._reshuffle and self._chosen is None and self._position > self._resume_at:
            self._enter(self._epoch + 1)
        self._position = self._pass_start = self._resume_at
        return _EpochPass(self)

    def _batches(self) -> Iterator[list[int]]:
        # A DataLoader with workers makes two iterators and drops the first, so only a draw uses up a loaded position.
        order, spans = self._planned()
        epoch, first, self._resume_at = self._epoch, self._resume_at, 0
        if self._chosen == epoch:
            self._chosen = None
        for index in range(first, len(spans)):
            if epoch == self._epoch:
                self._position = index + 1
            yield order[spans[index, 0] : spans[index, 1]].tolist()

    def _restored_batches(self, epochs_were_set: bool) -> Iterator[list[int]]:
        """The pass that a stateful loader resumes. At an epoch's end the loader may drop it and start another."""
        self._epochs_are_set |= epochs_were_set
        if self._resume_at >= len(self) and self._chosen != self._epoch:
            if not epochs_were_set:  # Every pass is this same epoch, so that other one is whole.
                self._resume_at = 0
                return iter(())
            self._enter(self._epoch + 1)  # Lightning will name this epoch, but only after the workers have drawn.
        return self._batches_if_any()

    def _batches_if_any(self) -> Iterator[list[int]]:
        """An empty pass leaves the position to the next, which would otherwise repeat the epoch."""
        if self._resume_at < len(self):
            yield from self._batches()

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """The epoch and the position in it, as plain values that suit every rank.

        A ``DataLoader`` with workers draws batches ahead of the loop. Give ``consumed``, the number of batches that
        the current ``for`` loop has finished, or those drawn ahead would be skipped on resuming.
        """
        position = self._position
        if consumed is not None:
            position = self._pass_start + whole_number(consumed, "consumed", 0, self._position - self._pass_start)
        seed = self._seed if self._seed < _EXACT_IN_JSON else str(self._seed)
        state = {"version": _STATE_VERSION, "seed": seed, "epoch": self._epoch, "position": position}
        return state | {name: value for name, value in self._settings().items() if value or name != "drop_last"}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over a saved seed and epoch. The next pass gives the rest of that epoch, and later ones are whole.

        If ``set_epoch`` has just chosen a later epoch, that one follows as soon as nothing is left of the saved one.
        """
        if not isinstance(state, Mapping) or not {"version", "seed", "epoch", "position"} <= state.keys():
            raise InputError("This is not a BucketBatchSampler's state. Give what its state_dict() returned.")
        if whole_number(state["version"], "The sampler state's version") != _STATE_VERSION:
            raise InputError(f"This sampler state has format {state['version']!r}. Upgrade jupyter_rnnprof to load it.")
        for name, value in self._settings().items():
            if state.get(name) != value:
                raise InputError(
                    f"The state was saved with {name} {state.get(name)!r}, but this sampler has {value!r}. "
                    "Build it as before, or start a new epoch with set_epoch."
                )
        seed = state["seed"]
        if isinstance(seed, float) and seed >= _EXACT_IN_JSON:
            raise InputError(f"The state's seed has been rounded to {seed}. Load the file as it was first saved.")
        if isinstance(seed, str) and seed.isdecimal():
            seed = int(seed)
        seed, epoch = whole_number(seed, "seed", 0, 2**64 - 1), whole_number(state["epoch"], "epoch", 0)
        position = whole_number(state["position"], "position", 0, self._lengths.size)
        self._seed, self._epoch, self._plan = seed, epoch, None
        self._position = self._pass_start = self._resume_at = position

    def _settings(self) -> dict[str, Any]:
        """What must be the same for a position to mean the same batches."""
        return {
            "max_tokens": self._max_tokens,
            "batch_size": self._batch_size if self._max_tokens is None else None,
            "world_size": self._world_size,
            "lengths": f"{self._lengths.size} rows, digest {self._digest}",
            "drop_last": self._drop_last or None,  # A state of an earlier release has none.
        }

    def _planned(self) -> tuple[Ints, Ints]:
        """All row indices in batch order, and the (start, end) in them of each batch of this rank."""
        if self._plan is None:
            seed, epoch, lengths = self._seed, self._epoch, self._lengths
            order = bucketing.generator(Stream.TIES, seed, epoch).permutation(lengths.size)
            if self._drop_last:
                order = order[: len(self) * self._batch_size * self._world_size]
            if not order.size:
                return order, order.reshape(0, 2)
            order = order[np.argsort(lengths[order], kind="stable")[::-1]]
            order = order[bucketing.loose_order(lengths[order], seed, epoch)]
            if self._max_tokens is None:
                starts = bucketing.starts_by_size(order.size, self._batch_size, seed, epoch)
            else:
                starts = bucketing.starts_by_budget(bucketing.width_stairs(lengths[order]), self._max_tokens)
            random = bucketing.generator(Stream.BATCH_ORDER, seed, epoch)
            spans = _evened(starts, order.size, self._world_size, random)
            # The ranks wait for each other at every step, so a step takes neighbouring batches, of similar cost.
            steps = spans.reshape(-1, self._world_size, 2)
            turns = (self._rank + random.integers(self._world_size, size=len(steps))) % self._world_size
            self._plan = order, steps[random.permutation(len(steps)), turns]
        return self._plan


def drawn_by(sampler: BucketBatchSampler) -> tuple[int, bool, bool]:
    """The rows in this rank's pass; whether other ranks have the rest; and whether the short batch is dropped."""
    spans = sampler._planned()[1]
    return int((spans[:, 1] - spans[:, 0]).sum()), sampler._world_size > 1, sampler._drop_last


class _EpochPass(Iterator[list[int]]):
    """One pass over the sampler. torchdata's loader saves and restores it too, just after the sampler itself."""

    def __init__(self, owner: BucketBatchSampler) -> None:
        self._owner, self._batches = owner, owner._batches()

    def __next__(self) -> list[int]:
        return next(self._batches)

    def state_dict(self) -> dict[str, bool]:
        return {"epochs_are_set": self._owner._epochs_are_set}

    def load_state_dict(self, state: Mapping[str, bool]) -> None:
        self._batches = self._owner._restored_batches(state["epochs_are_set"])


class _EpochSetter:
    """Takes the place of a ``BatchSampler``'s sampler of rows, for frameworks that set the epoch on that."""

    def __init__(self, owner: BucketBatchSampler) -> None:
        self._owner = owner

    def set_epoch(self, epoch: int) -> None:
        counted = len(self._owner)
        self._owner.set_epoch(epoch)
        if len(self._owner) != counted and {"lightning.pytorch", "pytorch_lightning"} & sys.modules.keys():
            warnings.warn(
                "With max_tokens, epochs differ in their number of batches. Lightning's Trainer counts them once, so "
                "it would cut a longer epoch short and skip validation after a shorter one. Give it "
                "reload_dataloaders_every_n_epochs=1, and call sampler.set_epoch(self.trainer.current_epoch) in "
                "train_dataloader.",
                stacklevel=2,
            )


def _evened(starts: Ints, count: int, world_size: int, random: np.random.Generator) -> Ints:
    """(start, end) of a multiple of ``world_size`` batches: the largest are halved, and only single rows repeated."""
    missing = -starts.size % world_size
    sizes = np.diff(starts, append=count)
    largest = np.lexsort((random.random(sizes.size), -sizes))[:missing] if missing else starts[:0]
    heap = sorted(zip((-sizes[largest]).tolist(), starts[largest].tolist(), strict=True))
    cuts: list[int] = []
    while len(cuts) < missing and heap[0][0] < -1:
        negative_size, start = heapq.heappop(heap)
        half = -negative_size // 2
        cuts.append(start + half)
        heapq.heappush(heap, (-half, start))
        heapq.heappush(heap, (negative_size + half, start + half))
    starts = np.sort(np.append(starts, np.array(cuts, dtype=np.int64)))
    if len(cuts) < missing:
        again = np.resize(random.permutation(count), missing - len(cuts))
        starts = np.sort(np.append(starts, again))
        return np.stack([starts, starts + 1], axis=1)
    return np.stack([starts, np.append(starts[1:], count)], axis=1)
