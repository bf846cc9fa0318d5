"""The training and the validation of one run, apart."""

from dataclasses import dataclass

from .batch import SequencePadding, share_of
from .cost import Cost


@dataclass(frozen=True, slots=True)
class Phase:
    """The steps with a backward, or those without."""

    training: bool
    steps: tuple[int, ...]  # Their indexes in ``Result.steps``.
    forward: Cost
    backward: Cost
    seconds: float | None  # The model's, forward and backward, measured.
    sequences: tuple[SequencePadding, ...] = ()

    @property
    def padding_share(self) -> float | None:
        return share_of(self.sequences, self.forward)
