"""What an option alters, as a value that can be predicted, tried, stored and turned into code."""

from dataclasses import dataclass, fields, replace

from .variant import Variant


@dataclass(frozen=True, slots=True)
class Change:
    """A field at its default stays as the cell has it."""

    batching: str | None = None  # A policy. "random" regroups nothing, and pads each batch to its longest row.
    batch_size: int | None = None
    max_tokens: int | None = None  # The budget of the token-budget policy.
    max_length: int | None = None  # Longer rows are cut.
    variant: Variant | None = None
    threads: int | None = None
    no_grad: bool = False
    frozen: tuple[str, ...] = ()  # The layers whose weights stop taking gradients, with all that is inside them.
    fused_cells: bool = False  # Fused layers replace the loops over RNN cells. No trial of the whole model can make it.

    @property
    def rebatches(self) -> bool:
        return bool(self.batching or self.batch_size or self.max_length)

    @property
    def is_about_padding(self) -> bool:
        """Whether it is only of the kinds whose gain the calibration predicts. The others have to be tried."""
        return self == Change(self.batching, None, self.max_tokens, self.max_length, self.variant)

    def __or__(self, other: "Change") -> "Change":
        """Both. Where they differ, ``other`` holds."""
        given = {each.name: value for each in fields(other) if (value := getattr(other, each.name))}
        return replace(self, **given)
