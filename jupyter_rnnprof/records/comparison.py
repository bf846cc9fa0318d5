"""Packed against dense, as measured."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Comparison:
    """The recurrent layers timed each way. The dicts are keyed by "packed", "dense" and "accelerated"."""

    verdict: str  # One sentence; it gives the reason when nothing could be measured and ``seconds`` is empty.
    seconds: dict[str, float] = field(default_factory=dict)
    spread: dict[str, tuple[float, float]] = field(default_factory=dict)  # An interval around ``seconds``.
    real_steps: int = 0  # In the batches that ``seconds`` covers.
    macs: dict[str, int] = field(default_factory=dict)
    written: str | None = None  # The way the cell ran them.
    winner: str | None = None  # "packed", "dense", or None for no clear difference.
    output_difference: float | None = None  # Between dense and packed, on real steps, relative.
    state_difference: float | None = None
    notes: tuple[str, ...] = ()

    @property
    def steps_per_second(self) -> dict[str, float]:
        """Real steps; padding is never credited as work."""
        return {way: self.real_steps / seconds for way, seconds in self.seconds.items()}
