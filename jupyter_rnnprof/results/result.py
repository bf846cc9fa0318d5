"""Everything that is known about one run: the one value that is saved, merged and shown."""

from dataclasses import dataclass, field

from .batch import Batch, Evidence
from .calibration import Calibration
from .comparison import Comparison
from .cost import Cost, total_cost
from .layer import Layer, Scaling
from .notes import Note, NoteKind
from .ranks import Ranks
from .timing import Span, Step, Timing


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

    @property
    def forward(self) -> Cost:
        return self._total([layer.forward for layer in self.layers])

    @property
    def backward(self) -> Cost:
        return self._total([layer.backward for layer in self.layers])

    def _total(self, costs: list[Cost]) -> Cost:
        total = total_cost(costs)
        # With no work and no lengths, "none of it was padding" would read as a finding.
        return total if total.macs or self.batches else Cost(0, None)

    @property
    def used_other_threads(self) -> bool:
        """Whether layers ran where they are neither counted nor timed."""
        return any(note.kind is NoteKind.OTHER_THREADS for note in self.notes)

    @property
    def padding_share(self) -> float | None:
        """The fraction of positions that are padding, in the batches whose lengths are known."""
        padded = sum(batch.padded_positions for batch in self.batches)
        return 1 - sum(batch.real_positions for batch in self.batches) / padded if padded else None
