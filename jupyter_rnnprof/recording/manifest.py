"""What a recording says about its tensors."""

from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, Literal

from ..results.batch import Side

TensorRole = Literal["input", "parameter", "output"]


@dataclass(frozen=True)
class Entry:
    """One named tensor of a call. ``key`` and ``gradient`` name tensors of the file, which entries may share."""

    role: TensorRole
    key: str
    needs_grad: bool = False
    # For an output, all the gradient that reached it. For the others, the part that flowed back through this call.
    gradient: str | None = None


@dataclass(frozen=True)
class Call:
    """One call of one layer."""

    layer: str
    kind: str  # The class name.
    step: int
    tensors: dict[str, Entry]
    settings: dict[str, Any] = field(default_factory=dict)
    standard: str | None = None  # The torch.nn class whose own forward ran, if it is one that can be rebuilt.
    device: str = "cpu"  # The type alone.
    training: bool = False
    grad_enabled: bool = False
    autocast: Literal["float16", "bfloat16"] | None = None
    accelerated: bool = False
    side: Side = "right"  # Where a dense input with known lengths has its padding.
    random_state: str | None = None  # The key of the CPU generator's state, for a call with dropout.


@dataclass(frozen=True)
class Manifest:
    """The calls, in the order in which they returned, and where they ran."""

    torch: str
    machine: str
    rnnprof: str
    calls: tuple[Call, ...]
    checksums: dict[str, int]  # The CRC-32 of each tensor's bytes.
    notes: tuple[str, ...] = ()


def name_matches(name: str, pattern: str) -> bool:
    """Whether the pattern, taken literally or as a shell would, is the name or its part after some dot."""
    return f".{name}".endswith(f".{pattern}") or fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")
