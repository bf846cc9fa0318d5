"""One thing that the user could do, and what it is called."""

from dataclasses import dataclass, field
from enum import StrEnum

from ..predict.forecast import GainBasis
from ..predict.observed import written_variant
from ..results.change import Change
from ..results.leak import Leak
from ..results.result import Result
from ..results.variant import Variant
from ..support.formatting import listed, plural

# A smaller gain is not worth a change of code, however well it was measured.
LEAST_GAIN = 1.05


class OptionKind(StrEnum):
    """The parts of options' names, besides those that the variants have."""

    LEAVE = "leave"
    LOADER = "loader"
    OPTIMIZER = "optimizer"
    ACCUMULATE = "accumulate"
    OUTSIDE = "outside"
    TRIM = "trim"
    BUCKET = "bucket"
    SORT = "sort"
    TOKEN_BUDGET = "token-budget"
    TRUNCATE = "truncate"
    BATCH_SIZE = "batch-size"
    NO_GRAD = "no-grad"
    FREEZE = "freeze"
    THREADS = "threads"
    FUSE_CELLS = "fuse-cells"


@dataclass(frozen=True)
class Option:
    """``gain`` is the cell's time now over its time afterwards. None is unknown."""

    name: str  # Such as "bucket", "accelerate" or "bucket+accelerate".
    title: str
    gain: float | None
    interval: tuple[float, float] | None
    basis: GainBasis
    flop_ceiling: float | None  # FLOPs now over FLOPs afterwards. It is no speed-up: time follows other things too.
    cost: str
    code: str
    harmful: bool = False  # It loses data, stops shuffling for training, or was not shown to keep or mend the results.
    waste: float | None = None  # The forward waste that would remain.
    change: Change = field(default=Change(), repr=False)  # Empty if it is about the time outside the model.
    mends: bool = field(default=False, repr=False)  # The leak in the model's layers.


def is_clear(option: Option) -> bool:
    """Whether its gain is outside the noise, and worth having."""
    return option.interval is not None and option.interval[0] > 1 and (option.gain or 0) >= LEAST_GAIN


def is_mended(leak: Leak, option: Option | None) -> bool:
    return option is not None and option.mends and leak.layer is not None


_POLICIES = {
    "random": (OptionKind.TRIM, "pad each batch to its longest row"),
    "sorted": (OptionKind.SORT, "sort by length"),
    "token-budget": (OptionKind.TOKEN_BUDGET, "batch by token budget"),
}


def name_and_title(result: Result, change: Change) -> tuple[str, str]:
    """Each has a part for everything that the change alters."""
    parts: list[tuple[str, str]] = []
    if change.batching:
        parts.append(_POLICIES.get(change.batching, (OptionKind.BUCKET, "bucket by length")))
    if change.max_length:
        parts.append((OptionKind.TRUNCATE, f"truncate to {change.max_length:,} {result.unit}"))
    if change.batch_size:
        parts.append((OptionKind.BATCH_SIZE, f"raise the batch size to {change.batch_size:,}"))
    if change.variant is Variant.ACCELERATED and written_variant(result) is Variant.DENSE:
        parts.append(("", "pack"))
    if change.variant:
        parts.append((change.variant.option, change.variant.advice))
    if change.no_grad:
        parts.append((OptionKind.NO_GRAD, "turn gradients off"))
    if change.frozen:
        parts.append((OptionKind.FREEZE, f"freeze {listed(change.frozen)}"))
    if change.threads:
        parts.append((OptionKind.THREADS, f"use {plural(change.threads, 'thread')}"))
    if change.fused_cells:
        parts.append((OptionKind.FUSE_CELLS, "replace the loop over RNN cells with a fused layer"))
    title = listed([words for _, words in parts], len(parts))
    return "+".join(name for name, _ in parts if name), title[:1].upper() + title[1:]


def in_sentence(option: Option) -> str:
    """Its title, where that does not begin one."""
    return option.title[0].lower() + option.title[1:]
