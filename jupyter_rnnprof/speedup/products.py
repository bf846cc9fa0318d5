"""Matrix products, through oneDNN where it beats the BLAS.

oneDNN uses the full vector width of every x86 CPU, where MKL does so on Intel's alone. Against that, a call has a
fixed cost of ten BLAS calls, and each new shape compiles a kernel. So small products stay with the BLAS, and large ones
hand oneDNN a round number of rows, which keeps the shapes few however the lengths vary.
"""

from functools import cache

import torch
from torch import Tensor

from .layout import PackedLayout

_ONEDNN_FROM_MACS = 1 << 20
# A weight of this many numbers no longer fits the second-level cache. It is worth a finer choice of shapes, and a copy
# in oneDNN's own layout if enough steps will read it.
_LARGE_WEIGHT = 180_000
_REORDER_FROM_STEPS = 12
# Steps of up to this many rows each get a kernel of their own; taller ones are rounded down.
_EXACT_STEP_ROWS = 48
_STEP_GRANULE = 16


@cache
def _onednn_is_built() -> bool:
    return (
        torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
        and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")
    )


@cache
def onednn_beats_blas() -> bool:
    """Whether this is a CPU on which MKL leaves half of the vector width unused: AMD's, with AVX-512."""
    name = torch.cpu.get_capabilities().get("cpu_name", "") if hasattr(torch.cpu, "get_capabilities") else ""
    return "AMD" in name and torch.backends.mkl.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def onednn_takes(tensor: Tensor) -> bool:
    """Whether oneDNN is present, switched on, and able to work in this tensor's dtype."""
    return tensor.dtype == torch.float32 and _onednn_is_built() and torch._C._get_mkldnn_enabled()


def _linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    result: Tensor = torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], "")
    return result


def _onednn_rows(rows: Tensor, macs_per_row: int) -> int:
    """How many of the leading rows go to oneDNN."""
    granule = 8 if macs_per_row >= 4 * _LARGE_WEIGHT else 16 if macs_per_row >= _LARGE_WEIGHT else 32
    count = rows.shape[0] // granule * granule
    return count if count * macs_per_row >= 2 * _ONEDNN_FROM_MACS and onednn_takes(rows) else 0


def project(rows: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> Tensor:
    """Write `rows @ weight.T + bias` to `out`, for many rows at once."""
    head = _onednn_rows(rows, weight.numel())
    rest = out
    if head:
        out[:head] = _linear(rows[:head], weight, bias)
        if head == rows.shape[0]:
            return out
        rows, rest = rows[head:], out[head:]
    if bias is None:
        torch.mm(rows, weight.t(), out=rest)
    else:
        torch.addmm(bias, rows, weight.t(), out=rest)
    return out


class StepProduct:
    """`rows @ weight.T` for the few rows of one time step, with the weight prepared once for all the steps."""

    def __init__(self, weight: Tensor, layout: PackedLayout) -> None:
        self._weight, self._transposed = weight, weight.t()
        macs = weight.numel()
        self._onednn_from = max(2, _ONEDNN_FROM_MACS // macs) if onednn_takes(weight) else layout.batch + 1
        # With the largest weights, even a kernel that is used once repays its compilation.
        self._rounded_above = _EXACT_STEP_ROWS if macs < 4 * _LARGE_WEIGHT else layout.batch
        # oneDNN reads a transposed weight well as it lies, and takes three times as long to copy one.
        large = macs >= _LARGE_WEIGHT * (1 if weight.is_contiguous() else 3)
        if large and len(layout.sizes) >= _REORDER_FROM_STEPS and self._onednn_from <= layout.batch:
            self._weight = torch.ops.mkldnn._reorder_linear_weight.default(weight, 32)

    def add(self, rows: Tensor, count: int, out: Tensor) -> None:
        """Add the product of `count` rows to `out`."""
        if count < self._onednn_from:
            out.addmm_(rows, self._transposed)
        elif count > self._rounded_above and (rest := count % _STEP_GRANULE):
            out[:-rest].add_(_linear(rows[:-rest], self._weight))
            out[-rest:].addmm_(rows[-rest:], self._transposed)
        else:
            out.add_(_linear(rows, self._weight))

    def write(self, rows: Tensor, count: int, out: Tensor) -> None:
        """Write the product of `count` rows to `out`."""
        if count < self._onednn_from:
            torch.mm(rows, self._transposed, out=out)
        elif count > self._rounded_above:
            self.add(rows, count, out.zero_())
        else:
            out.copy_(_linear(rows, self._weight))


class WeightGradient:
    """The running sum of `grad.T @ rows` over chunks."""

    def __init__(self) -> None:
        # Held transposed: oneDNN copies its left operand to make it contiguous, and `rows` is the narrower of the two.
        self._sum: Tensor | None = None

    def add(self, grad: Tensor, rows: Tensor) -> None:
        head = _onednn_rows(rows, grad.shape[1] * rows.shape[1])
        if head:
            part = _linear(rows[:head].t(), grad[:head].t())
            self._sum = part if self._sum is None else self._sum.add_(part)
            if head == rows.shape[0]:
                return
            grad, rows = grad[head:], rows[head:]
        self._sum = torch.mm(rows.t(), grad) if self._sum is None else self._sum.addmm_(rows.t(), grad)

    def total(self) -> Tensor | None:
        """The gradient, or None if nothing was added."""
        return None if self._sum is None else self._sum.t().contiguous()
