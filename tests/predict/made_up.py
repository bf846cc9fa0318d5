"""A made-up tagger whose costs and times are plain arithmetic, so that tests can work out every figure themselves."""

from dataclasses import dataclass, field
from fractions import Fraction

import numpy as np

from jupyter_rnnprof.lengths.presets import preset
from jupyter_rnnprof.results.batch import Batch
from jupyter_rnnprof.results.calibration import REST, Prediction
from jupyter_rnnprof.results.cost import Cost
from jupyter_rnnprof.results.formula import Factor, Formula, Term
from jupyter_rnnprof.results.layer import Layer, Scaling
from jupyter_rnnprof.results.result import Environment, Result
from jupyter_rnnprof.results.timing import Timing

RNN, HEAD = 200_000, 5_000  # MACs a position.
BYTES = 1024  # Kept for backward by each position of the recurrent layer.
ENVIRONMENT = Environment("cpu", "a test", 1, "2", "3", "0")


def formula(weight, *sizes, rows=1):
    return Formula(((Fraction(weight), Term(rows, tuple(Factor(size) for size in sizes))),))


@dataclass(frozen=True)
class Clock:
    """Stands in for a calibration. For each variant: seconds a padded position, a real one, and a unit of width."""

    written: str | None = "dense"
    rates: dict = field(default_factory=lambda: {"dense": (1e-5, 0, 0), "packed": (0, 1e-5, 4e-4)})
    error: float = 0.03
    longest: int = 1000
    notes: tuple = ()
    scatter: float | None = None
    contention: float | None = None

    @property
    def variants(self):
        return tuple(variant for variant in self.rates if variant not in (None, REST))

    def predict(self, epoch, variant=None):
        if (rates := self.rates.get(variant or self.written)) is None:
            return None
        seconds = float(
            epoch.batches @ (rates @ np.array([epoch.rows * epoch.widths, epoch.mean_real_positions, epoch.widths]))
        )
        return Prediction(
            seconds, seconds / (1 + self.error), seconds * (1 + self.error), epoch.widths.max() > self.longest
        )


def shuffled(count=40, size=32, name="ud-ewt"):
    return preset(name).sample(count * size).reshape(count, size).tolist()


def tagger(batches=None, *, packed=False, width=None, model_seconds=9.0, wall=10.0, loading=0.0, **fields):
    """A recurrent layer and a head, trained on these batches of lengths."""
    seen = tuple(Batch(tuple(rows), width or max(rows)) for rows in (shuffled() if batches is None else batches))
    real, padded = sum(batch.real_positions for batch in seen), sum(batch.padded_positions for batch in seen)
    run = real if packed else padded
    rnn, head = ("L", "M") if packed else ("T", "T")
    defaults = {
        "layers": (
            Layer("net.rnn", "LSTM", 1, 1, Cost(RNN * run, RNN * real), Cost(0, 0), recurrent=True, packed=packed),
            Layer("net.head", "Linear", 1, 1, Cost(HEAD * padded, HEAD * real), Cost(0, 0)),
        ),
        "scaling": (
            Scaling("net.rnn", formula(RNN, rnn), formula(2 * RNN, rnn), formula(BYTES, rnn)),
            Scaling("net.head", formula(HEAD, head), formula(2 * HEAD, head), Formula()),
        ),
        "timing": Timing("host", wall, model_seconds / 3, 2 * model_seconds / 3, loading),
        "training": True,
    }
    return Result(ENVIRONMENT, batches=seen, **defaults | fields)
