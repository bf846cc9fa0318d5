"""Everything that is known about one run: the one value that is saved, merged and shown."""

from dataclasses import dataclass, field

from .batch import Batch, Evidence, SequencePadding, Unit, share_of, summed
from .calibration import Calibration
from .cell_fusion import CellFusion
from .comparison import Comparison
from .cost import Cost, total_cost, waste_bounds
from .decoding import Decoding
from .layer import Layer, Scaling
from .leak import LeakCheck
from .loop import UserLoop
from .notes import Note, NoteKind
from .phase import Phase
from .ranks import Ranks
from .timing import Span, Step, Timing
from .trial import TimedChange
from .unpadding import Unpadding


@dataclass(frozen=True, slots=True)
class Environment:
    """Where the run took place."""

    device: str  # As torch names it: "cpu", "cuda:0".
    hardware: str
    threads: int
    torch: str
    python: str
    rnnprof: str


@dataclass(frozen=True)
class Result:
    """Shapes, lengths and figures. It never holds a tensor's values."""

    environment: Environment
    timing: Timing
    layers: tuple[Layer, ...] = ()  # In the order in which they first ran. Empty if no model ran.
    uncounted: dict[str, int] = field(default_factory=dict)  # Calls by name. If any, MACs are a lower bound.
    evidence: tuple[Evidence, ...] = ()
    batches: tuple[Batch, ...] = ()
    picture: Batch | None = None  # One real batch, to show, and on which memory was measured.
    steps: tuple[Step, ...] = ()
    spans: tuple[Span, ...] = ()  # The first calls only.
    scaling: tuple[Scaling, ...] = ()  # An entry for each layer that did work in the main mode.
    # For each of the model's sequences, its real positions over those of the first: (1.0,) for most models.
    sequence_ratios: tuple[float, ...] = (1.0,)
    checked_width: int | None = None  # The widest batch at which ``scaling`` is known to hold.
    changes_beyond: bool = False  # A wider one was tried, and cost something else.
    training: bool = False  # Whether the main mode, the one with the most work, includes backward.
    peak_bytes: int | None = None  # The most memory allocated on CUDA.
    notes: tuple[Note, ...] = ()
    failure: str | None = None  # If the profiler itself failed, why. The counts then cover only the time before that.
    stopped_by: str | None = None  # The class of the exception that ended the run early.
    comparison: Comparison | None = None
    calibration: Calibration | None = None
    ranks: Ranks | None = None  # Set on the profile of one rank, and on a merge of several.
    phases: tuple[Phase, ...] = ()  # Training first. Profiles of format version 1 have none.
    decoding: Decoding | None = None  # Set if the run generated.
    one_width: bool = False  # The model takes batches of one width only, so they cannot be trimmed.
    constant_turns: int | None = None  # If that is because a loop in it always takes so many turns.
    leak_check: LeakCheck | None = None  # None until it has been made.
    unpadded: bool = False  # ``unpad`` was at work. ``scaling`` is then that of the model without it.
    unpadding: Unpadding | None = None  # Set once ``unpad`` has been shown to be exact for the model.
    why_not_unpadded: str | None = None  # If it was tried instead, and would run as before.
    estimated_backward: float = 0.0  # The seconds of backward that are shared among the layers as other passes' were.
    trials: tuple[TimedChange, ...] = ()
    cell_fusion: CellFusion | None = None  # Set once it has been timed, if a fused layer could replace some loop.
    loop: UserLoop = field(default_factory=UserLoop)
    unit: Unit = "positions"  # Of the first sequence.

    @property
    def forward(self) -> Cost:
        return self._total([layer.forward for layer in self.layers], [phase.forward for phase in self.phases])

    @property
    def backward(self) -> Cost:
        return self._total([layer.backward for layer in self.layers], [phase.backward for phase in self.phases])

    def _total(self, layers: list[Cost], phases: list[Cost]) -> Cost:
        total, by_phase = total_cost(layers), total_cost(phases)
        if total.useful_macs is None and by_phase.macs == total.macs:  # The waste of experts is known only together.
            total = by_phase
        # With no work and no lengths, "none of it was padding" would read as a finding.
        return total if total.macs or self.batches or self.decoding else Cost(0, None)

    @property
    def waste_bounds(self) -> tuple[float, float] | None:
        """The forward waste if the layers whose own is unknown waste nothing, and if all. None if all are unknown."""
        waste = self.forward.waste
        return waste_bounds([layer.forward for layer in self.layers]) if waste is None else (waste, waste)

    @property
    def used_other_threads(self) -> bool:
        """Whether layers ran where they are neither counted nor timed."""
        return any(note.kind is NoteKind.OTHER_THREADS for note in self.notes)

    @property
    def sequences(self) -> tuple[SequencePadding, ...]:
        """Each sequence's own padding."""
        if self.phases:
            return summed(each for phase in self.phases for each in phase.sequences)
        return summed(SequencePadding("input", each.real_positions, each.padded_positions) for each in self.batches)

    @property
    def padding_share(self) -> float | None:
        """The fraction of positions that are padding, over all sequences, in the batches whose lengths are known."""
        return share_of(self.sequences, self.forward)

    @property
    def is_jagged(self) -> bool:
        """Whether the rows differed in length and yet had no padding, so that a batch's width means nothing."""
        return self.padding_share == 0 and any(one.real_positions < one.padded_positions for one in self.batches)

    @property
    def other_phase(self) -> Phase | None:
        """The one that is not the main mode, as validation is in most of training."""
        return next((phase for phase in self.phases if phase.training != self.training), None)

    @property
    def main_batches(self) -> tuple[Batch, ...]:
        """Those that predictions and advice are about."""
        others = set(self.other_phase.steps if self.other_phase else ())
        return tuple(batch for batch in self.batches if batch.step not in others) or self.batches
