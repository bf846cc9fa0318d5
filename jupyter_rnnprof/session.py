"""A run in this process, from watching it to timing its model. It is all that the front ends know of a run."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from .analysis.assemble import RunAnalysis, assemble
from .benchmark.budget import Progress, checked_budget
from .benchmark.calibrate import calibrate
from .benchmark.compare import compare
from .benchmark.measure import measure
from .capture.ledger.options import WatchOptions
from .capture.ledger.steps import StepLog
from .capture.watcher import Watcher
from .distributed.launcher import this_rank
from .distributed.no_sync import under_no_sync
from .lengths.batching import Epoch
from .rerun.replica import CannotRerun
from .results.calibration import Calibration, Prediction
from .results.comparison import Comparison
from .results.notes import Note, NoteKind
from .results.ranks import Ranks
from .results.result import Result
from .results.variant import Variant
from .support.errors import InputError
from .support.guards import OwnCode, UserCodeError, user_code

if TYPE_CHECKING:
    from .recording.recorder import Recorder

_RECURRENT = ("LSTM", "GRU", "RNN")


class _Cancelled(BaseException):
    """Carries what the user's progress function raised past the guards around the timing."""


class Session:
    """``options`` are those of ``WatchOptions``. The waste is worked out when first asked for, so ``stop`` is quick."""

    def __init__(self, recorder: "Recorder | None" = None, **options: Any) -> None:
        self._options, self._recorder = WatchOptions(**options, on_step=self._begin_step), recorder
        self._watcher: Watcher | None = None
        self._result: Result | None = None
        self._ranks: Ranks | None = None
        self._unsynced: list[StepLog] = []
        self._calibrated = False

    @property
    def stopped(self) -> bool:
        return self._watcher is not None and self._watcher.stopped

    def start(self, home: int | None = None, ranks: Ranks | None = None) -> None:
        """``home`` is the id of the frame whose variables name the models first."""
        if self._watcher is not None:
            raise InputError("This profile has already been used. Call rp.profile() for a new one.")
        self._ranks, self._watcher = ranks or this_rank(), Watcher(self._options, home)
        if self._recorder is not None:
            self._recorder.__enter__()
        self._watcher.start()

    def stop(self, error: BaseException | None = None) -> None:
        """``error`` is what ended the user's code, if anything did."""
        if self._watcher is None:
            return
        if self._recorder is not None:
            self._recorder.__exit__()
        self._watcher.stop(error)
        ledger = self._watcher.ledger
        models = [group.sample.model for group in ledger.groups.values() if group.sample is not None]
        # A large model's weights are not held, so it is probed now, while its user surely still has it.
        if error is None and not all(model.small for model in models):
            with OwnCode(_warn):
                self.result()
        for model in models:
            model.release()
        if ledger.failure:
            _warn(ledger.failure)

    def snapshot(self) -> Result:
        """The figures so far, during the run or after it. It runs no model, waits for no device, and changes nothing.

        Call it from the run's own thread. What only a probe can tell is unknown until ``result`` has been called.
        """
        if self._watcher is None:
            raise InputError("The profile has not been started.")
        return self._result or assemble(self._watcher.snapshot(), probe=False).result

    def result(self) -> Result:
        """The figures of a run that has stopped, with all that has been measured. The first call probes the model."""
        if self._result is None:
            self._result = self._analysis.result
            if self._recorder is not None:
                self._note(NoteKind.RECORDING, "The times include copying tensors for the recording.")
        return self._result

    def to_save(self) -> Result:
        """The result, with this process's place in a distributed job."""
        unsynced = [step.index for step in self._unsynced if step.joined_to is None and step.index >= 0]
        return replace(self.result(), ranks=self._ranks and self._ranks.ended(unsynced))

    def measurements(self) -> list[tuple[str, Callable[[float, Progress], object]]]:
        """The timed re-runs that this run still lacks: each one's label, and a function of a budget and a progress."""
        result = self.result()
        found: list[tuple[str, Callable[[float, Progress], object]]] = []
        if result.comparison is None and any(layer.recurrent for layer in result.layers):
            found.append(("timing packed against dense", self.compare))
        if result.layers and not self._calibrated:
            found.append(("timing the model at other lengths", self.calibrate))
        return found

    def compare(self, budget: float = 3.0, progress: Progress = None) -> Comparison:
        """Time the recurrent layers in each variant."""
        layers, budget = self._analysis.recurrent, checked_budget(budget)
        hidden = [layer.name for layer in self.result().layers if layer.recurrent or layer.kind in _RECURRENT]
        comparison = Comparison("The profiler failed while timing packed against dense. A note says how.")
        with self._timing("packed against dense", progress) as report:
            comparison = compare(layers, budget, report)
        if hidden and not layers:
            comparison = Comparison(
                f"{hidden[0]} is scripted, quantised or empty, so it cannot be timed packed against dense."
            )
        self._result = replace(self.result(), comparison=comparison)
        return comparison

    def calibrate(self, budget: float = 3.0, progress: Progress = None) -> None:
        """Try the formulas on longer rows, and time the whole model. Only the first call does anything."""
        if self._calibrated:
            return
        model, obstacle, budget = self._analysis.model, self._analysis.obstacle, checked_budget(budget)
        calibration = None
        if model is not None:
            calibration, obstacle = Calibration(notes=("The profiler failed while timing it.",)), None
            with self._timing("the model", progress) as report:
                try:
                    width, changes = model.reach()
                    self._result = replace(self.result(), checked_width=width, changes_beyond=changes)
                    calibration = calibrate(model, self._analysis.recurrent, self._result.batches, budget, report)
                except CannotRerun as error:
                    obstacle = str(error)
        if obstacle:
            calibration = Calibration(notes=(f"It could not be run again, because {obstacle}.",))
        self._result, self._calibrated = replace(self.result(), calibration=calibration), True

    def measurer(self) -> Callable[[Epoch, Variant | None, Progress], Prediction | None] | None:
        """What the Measure button calls; None if the model cannot be run again."""
        model, layers, batches = self._analysis.model, self._analysis.recurrent, self.result().batches
        if model is None:
            return None

        def run(epoch: Epoch, variant: Variant | None, progress: Progress) -> Prediction | None:
            try:
                return measure(model, layers, epoch, variant, progress=progress, batches=batches)
            except CannotRerun:
                return None

        return run

    @cached_property
    def _analysis(self) -> RunAnalysis:
        if self._watcher is None or not self._watcher.stopped:
            raise InputError("The profile has no results yet. Read them after its `with` block has ended.")
        return assemble(self._watcher.ledger)

    def _begin_step(self, step: StepLog) -> None:
        if self._recorder is not None:
            self._recorder.on_step(step)
        if self._ranks is not None and under_no_sync():
            self._unsynced.append(step)

    def _note(self, kind: NoteKind, text: str) -> None:
        self._result = replace(self.result(), notes=(*self.result().notes, Note(kind, text)))

    @contextmanager
    def _timing(self, what: str, progress: Progress) -> Iterator[Progress]:
        """A failure of ours in the block costs its figure, and becomes a note."""

        def report(done: float) -> None:
            try:
                with user_code():
                    if progress is not None:
                        progress(done)
            except UserCodeError as error:
                raise _Cancelled(error.__cause__) from None

        def failed(problem: str) -> None:
            self._note(NoteKind.OWN_FAILURE, f"The profiler failed while timing {what}: {problem}")

        try:
            with OwnCode(failed):
                yield report
        except _Cancelled as cancelled:
            raise cancelled.args[0] from None


def _warn(problem: str) -> None:
    # Shown, not raised as a warning, which a filter could turn into an error in the user's run.
    warnings.showwarning(f"rnnprof failed, and its counts are incomplete: {problem}", RuntimeWarning, "rnnprof", 0)
