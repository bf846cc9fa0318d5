"""What a run's generating loops did."""

from dataclasses import dataclass

from .cost import Cost


@dataclass(frozen=True, slots=True)
class SortedInputs:
    """The same rows in order of length, each batch padded to its longest. Each row keeps its answer's length."""

    saved_macs: int  # Forward, in the whole run. 0 if there would be no fewer.
    in_order: bool  # The rows came in order of length already.
    time_ratios: tuple[float, float, float] | None  # The loops' time afterwards over now: least, likely and most.


@dataclass(frozen=True, slots=True)
class Decoding:
    """All of the run's generation together. The costs are forward, and None is unknown."""

    prefill: Cost  # Up to each row's first token, an encoder included.
    decode: Cost  # Every later turn.
    tokens: int | None  # Generated, end tokens included. The beams of one prompt count as one row.
    finished: int | None  # Positions fed to rows that had ended, a fed end token included.
    finished_macs: int | None = None  # The part of ``decode`` that went to those.
    prefill_seconds: float | None = None  # Measured, with the choosing of tokens between the model's calls.
    decode_seconds: float | None = None
    if_sorted: SortedInputs | None = None  # Predicted.

    @property
    def seconds(self) -> float | None:
        if self.prefill_seconds is None or self.decode_seconds is None:
            return None
        return self.prefill_seconds + self.decode_seconds

    @property
    def tokens_per_second(self) -> float | None:
        return self.tokens / self.seconds if self.tokens is not None and self.seconds else None
