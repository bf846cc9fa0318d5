"""A run in this process, whose model can still be probed and timed."""

from collections.abc import Callable
from dataclasses import replace

from .analysis.assemble import RunAnalysis, assemble
from .benchmark.calibrate import calibrate
from .benchmark.compare import compare
from .benchmark.measure import measure
from .capture.options import WatchOptions
from .capture.watcher import Watcher
from .lengths.batching import Epoch
from .rerun.replica import CannotRerun
from .results.calibration import Calibration, Prediction
from .results.comparison import Comparison
from .results.result import Result

Progress = Callable[[float], None] | None
_RECURRENT = ("LSTM", "GRU", "RNN")


class Session:
    """The waste is worked out when first asked for, so that the ``with`` block ends at once."""

    def __init__(self, options: WatchOptions | None, home: int) -> None:
        self._session = Watcher(options or WatchOptions(), home)
        self._outcome: RunAnalysis | None = None

    @property
    def stopped(self) -> bool:
        return self._session.stopped

    def start(self) -> None:
        self._session.start()

    def stop(self, error: BaseException | None) -> str | None:
        """Returns why the profiler failed, if it did."""
        self._session.stop(error)
        ledger = self._session.ledger
        models = [group.sample.model for group in ledger.groups.values() if group.sample is not None]
        # A large model's weights are not held, so it is probed now, while its user surely still has it.
        if error is None and not all(model.small for model in models):
            self.outcome()
        for model in models:
            model.release()
        return ledger.failure

    def outcome(self) -> RunAnalysis:
        if self._outcome is None:
            self._outcome = assemble(self._session.ledger)
        return self._outcome

    def compare(self, budget: float, progress: Progress) -> Comparison:
        outcome = self.outcome()
        comparison = compare(outcome.recurrent, budget, progress)
        hidden = [layer.name for layer in outcome.result.layers if layer.recurrent or layer.kind in _RECURRENT]
        if hidden and not outcome.recurrent:
            return Comparison(
                f"{hidden[0]} is scripted, quantised or empty, so it cannot be timed packed against dense."
            )
        return comparison

    def with_reach(self, result: Result) -> Result:
        """The result, after its formulas have been tried on longer rows than the run had."""
        model = self.outcome().model
        if model is None:
            return result
        try:
            width, changes = model.reach()
        except CannotRerun:
            return result
        return replace(result, checked_width=width, changes_beyond=changes)

    def calibrate(self, budget: float, progress: Progress) -> Calibration | None:
        outcome = self.outcome()
        obstacle = outcome.obstacle
        if outcome.model is not None:
            try:
                return calibrate(outcome.model, outcome.recurrent, outcome.result.batches, budget, progress)
            except CannotRerun as error:
                obstacle = str(error)
        return Calibration(notes=(f"It could not be run again, because {obstacle}.",)) if obstacle else None

    def measurer(self) -> Callable[[Epoch, str | None, Progress], Prediction | None] | None:
        outcome = self.outcome()
        model, batches = outcome.model, outcome.result.batches
        if model is None:
            return None

        def run(epoch: Epoch, variant: str | None, progress: Progress) -> Prediction | None:
            try:
                return measure(model, outcome.recurrent, epoch, variant, progress=progress, batches=batches)
            except CannotRerun:
                return None

        return run
