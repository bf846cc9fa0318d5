"""Says what a DataLoader draws, from the iterator that is giving a batch."""

import functools
import operator
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from torch.utils.data import DataLoader, RandomSampler, SequentialSampler

from ...results.loop import SeenLoader
from ...speedup.sampler import BucketBatchSampler, drawn_by
from ...support.patches import patched
from ..naming.variables import attributes_of
from .scope import Scope, is_a

Draws = Literal["all", "subset", "share", "other"]

# Asking a sampler for its length would run the data set's ``__len__``, so torch's own answer is overheard.
_SIZES: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()


def overhear_sizes(cleanup: ExitStack) -> None:
    cleanup.enter_context(patched(RandomSampler, "num_samples", lambda stock: property(_noting(stock.fget, int))))
    cleanup.enter_context(patched(SequentialSampler, "__iter__", lambda stock: _noting(stock, operator.length_hint)))


def _noting(stock: Callable[[Any], Any], size: Callable[[Any], int]) -> Callable[[Any], Any]:
    @functools.wraps(stock)
    def stand_in(sampler: Any) -> Any:
        __tracebackhide__ = True
        answer = stock(sampler)
        if type(sampler).__module__.startswith(("torch.", "accelerate.")) and not isinstance(answer, float):
            _SIZES[sampler] = size(answer)
        return answer

    return stand_in


def describe(iterator: Any) -> tuple[SeenLoader, int | None]:
    """Its loader, so far as the iterator tells; and the rows in one pass."""
    own = attributes_of(iterator)
    seen, rows = _of_batch_sampler(own.get("_index_sampler")) if own.get("_auto_collation") else (SeenLoader(), None)
    starts = {type(attributes_of(worker).get("_popen")).__module__ for worker in own.get("_workers", ())}
    return replace(seen, has_workers=bool(starts), forks=starts <= {"multiprocessing.popen_fork"}), rows


def named(seen: SeenLoader, batch_sampler: Any, scope: Scope) -> SeenLoader:
    """With the variable that holds the loader of this batch sampler."""
    for variable, value, is_read in scope.named:
        inner = attributes_of(value).get("base_dataloader", value)  # As accelerate wraps it.
        if is_read and is_a(inner, "DataLoader") and attributes_of(inner).get("batch_sampler") is batch_sampler:
            accelerator = None if inner is value else scope.find(lambda one: is_a(one, "Accelerator", "accelerate"))
            is_plain = type(inner) is DataLoader and (inner is value or bool(accelerator and seen.draws != "subset"))
            return replace(seen, variable=variable, is_plain=is_plain, accelerator=accelerator)
    return seen


def _of_batch_sampler(sampler: Any) -> tuple[SeenLoader, int | None]:
    own, kind = attributes_of(sampler), type(sampler).__name__
    if type(sampler) is BucketBatchSampler:
        rows, is_shared, drop_last = drawn_by(sampler)
        return SeenLoader(draws="share" if is_shared else "all", drop_last=drop_last), rows
    if kind == "BatchSamplerShard":  # accelerate deals out the batches, and the sampler knows nothing of it.
        seen, whole = _of_batch_sampler(own.get("batch_sampler"))
        return seen, whole and -(-whole // own.get("num_processes", 1))
    if kind in ("BatchSampler", "_IndexBatchSamplerWrapper") and type(size := own.get("batch_size")) is int:
        (draws, count), drop_last = _of_sampler(own.get("sampler")), own.get("drop_last") is True
        in_order = type(own.get("sampler")) is SequentialSampler or _size(own.get("sampler")) is not None
        seen = SeenLoader(draws=draws, batch_size=size, drop_last=drop_last, in_order=in_order)
        return seen, count and (count - count % size if drop_last else count)
    if type(sampler) is list and all(type(batch) is list for batch in sampler):
        return SeenLoader(), sum(map(len, sampler))
    return SeenLoader(), None


def _of_sampler(sampler: Any) -> tuple[Draws, int | None]:
    own, kind = attributes_of(sampler), type(sampler).__name__
    if kind in ("SequentialSampler", "RandomSampler", "SeedableRandomSampler") and is_a(sampler, "Sampler", "torch"):
        is_whole = not own.get("replacement") and own.get("_num_samples") is None
        return "all" if is_whole else "other", _SIZES.get(sampler)
    if kind in ("DistributedSampler", "WeightedRandomSampler") and type(own.get("num_samples")) is int:
        return "share" if kind == "DistributedSampler" else "other", own["num_samples"]
    if kind == "LengthGroupedSampler":
        return "all", _size(own.get("lengths"))
    count = _size(own.get("indices") if kind == "SubsetRandomSampler" else sampler)
    return "other" if count is None else "subset", count


def _size(indices: Any) -> int | None:
    return len(indices) if type(indices) in (list, tuple, range, np.ndarray, torch.Tensor) else None
