"""Packed against dense, as measured."""

from dataclasses import dataclass, field
from typing import Any

from ..support import formatting
from .variant import Variant


@dataclass(frozen=True)
class Comparison:
    """The recurrent layers timed in each variant, or with "unpadded" the whole model. The dicts are by variant.

    ``seconds``, ``macs`` and ``real_steps`` (which counts positions) cover every call that the run made to those
    layers. Packing and unpacking are included, and backward where the run had one.
    """

    verdict: str  # One sentence; it gives the reason when nothing could be measured and ``seconds`` is empty.
    seconds: dict[str, float] = field(default_factory=dict)
    spread: dict[str, tuple[float, float]] = field(default_factory=dict)  # An interval around ``seconds``.
    real_steps: int = 0  # In the batches that ``seconds`` covers.
    macs: dict[str, int] = field(default_factory=dict)  # Forward; of packed and dense, or of the model's two.
    written: str | None = None  # The variant that the cell ran.
    winner: str | None = None  # The faster of those two, or None for no clear difference.
    output_difference: float | None = None  # On real positions: the largest difference over the largest packed value.
    state_difference: float | None = None  # Likewise for the final states. Each is 0.0 if only rounding differs.
    notes: tuple[str, ...] = ()
    backward: bool = False  # Whether ``seconds`` includes any backward.
    extrapolated: tuple[str, ...] = ()  # The variants that were too slow for the budget, and were timed in part.
    method: str = ""  # A sentence that says what was timed, and how often.
    contention: float | None = None  # As ``Timing.contention``.

    @property
    def steps_per_second(self) -> dict[str, float]:
        """Real positions; padding is never credited as work."""
        return {variant: self.real_steps / seconds for variant, seconds in self.seconds.items()}

    @property
    def flop_ratio(self) -> float | None:
        """Dense FLOPs over packed FLOPs: what packing would gain if time followed arithmetic."""
        padded, lean = self.rivals
        return self.macs[padded] / self.macs[lean] if self.macs.get(lean) and padded in self.macs else None

    @property
    def rivals(self) -> tuple[str, str]:
        """The variant that works on padding and the one that skips it, between which ``winner`` is."""
        timed = {*self.seconds, *self.macs}
        if Variant.UNPADDED in timed:
            return min(timed - {Variant.UNPADDED}, default=Variant.DENSE), Variant.UNPADDED
        return Variant.DENSE, Variant.PACKED

    def __str__(self) -> str:
        lines = [self.verdict]
        for variant, seconds in self.seconds.items():
            low, high = self.spread.get(variant, (seconds, seconds))
            basis = "extrapolated" if variant in self.extrapolated else "measured"
            rate = self.steps_per_second[variant]
            lines.append(
                f"  {variant:<12}{seconds:.3g} s ({low:.3g} to {high:.3g}), {rate:,.0f} real positions/s, {basis}"
            )
        if self.flop_ratio is not None:
            lines.append(
                f"{self.rivals[0].title()} does {formatting.ratio(self.flop_ratio)} the FLOPs of {self.rivals[1]}."
            )
        for name, gap in (
            ("outputs on real positions", self.output_difference),
            ("final states", self.state_difference),
        ):
            if gap:
                lines.append(f"The layers' {name} differ by up to {formatting.percent(gap)} of the largest value.")
        return "\n".join(filter(None, [*lines, self.method, *self.notes]))

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))
