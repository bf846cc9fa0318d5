"""A watched run with its timed re-runs. It is all that the front ends know of a run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

from .benchmark.budget import Progress, checked_budget
from .benchmark.calibrate import reach_and_calibrate, slow_steps_of
from .benchmark.cell_fusion import jobs_of, time_fusion, untimed_fusion
from .benchmark.compare import compare
from .benchmark.measure import MEASURE_SECONDS, measure
from .lengths.batching import Epoch
from .predict.observed import has_layer_variants, written_variant
from .rerun.errors import CannotRerun, ChildProblem
from .results.calibration import Calibration, Prediction
from .results.change import Change
from .results.comparison import Comparison
from .results.notes import NoteKind
from .results.result import Result
from .results.trial import TimedChange
from .results.variant import Variant
from .support.errors import InputError
from .support.guards import OwnCode, UserCodeError, user_code
from .trials import TrialRunner, with_trials
from .unpadded_variant import UnpaddedVariant, may_unpad
from .watched_run import WatchedRun, in_one_wait

_EXPLORING_SHARE = 2 / 3
_RECURRENT = ("LSTM", "GRU", "RNN")


class _Cancelled(BaseException):
    """Carries what the user's progress function raised past the guards around the timing."""


class Session(WatchedRun):
    """Each kind of timing adds its figures to the result."""

    _calibrated = _explored = False
    _unpadded: UnpaddedVariant | None = None

    @in_one_wait
    def measure(self, budget: float = 3.0) -> None:
        """Make the timed re-runs that this run still lacks, each within the budget."""
        result = self.checked_result()
        if self._rerun and result.comparison is None and (has_layer_variants(result) or self._may_unpad):
            self.compare(budget)
        if result.layers:
            self.calibrate(budget)
            if self.result().cell_fusion is None:
                self._time_cell_loops(budget / 2)
            self._explore(budget)

    @in_one_wait
    def compare(self, budget: float = 3.0, progress: Progress = None) -> Comparison:
        """Time the recurrent layers in each variant, or if there are none, the whole model with ``unpad``."""
        layers, budget = self._analysis.recurrent, checked_budget(budget)
        hidden = [layer.name for layer in self.result().layers if layer.recurrent or layer.kind in _RECURRENT]
        comparison = Comparison("The profiler failed while timing packed against dense. A note says how.")
        with self._timing("packed against dense", progress) as report:
            try:
                if layers:
                    comparison = self._child.run(partial(compare, layers, budget), report, budget)
                elif self._may_unpad and not has_layer_variants(self.result()):
                    comparison, hidden = self._checked_unpadding().compare(self.result(), budget, report), []
                else:
                    comparison = compare((), budget, report)
                    if may_unpad(self.result()) and (obstacle := self._analysis.obstacle):
                        untried = f"The model could not be run again to try rp.unpad, because {obstacle}."
                        comparison = Comparison(f"{comparison.verdict} {untried}")
            except CannotRerun as error:
                comparison = Comparison(f"Packed against dense could not be timed, because {error}.")
                self._note_problem(error, comparison.verdict)
        if hidden and not layers:
            comparison = Comparison(
                f"{hidden[0]} is scripted, quantised or empty, so it cannot be timed packed against dense."
            )
        self._result = replace(self.result(), comparison=comparison)
        return comparison

    @in_one_wait
    def calibrate(self, budget: float = 3.0, progress: Progress = None) -> None:
        """Try the formulas on longer rows, and time the whole model. Only the first call does anything."""
        if self._calibrated:
            return
        model, obstacle, budget = self._analysis.model, self._analysis.obstacle, checked_budget(budget)
        calibration = None
        if model is not None:
            calibration, obstacle = Calibration(notes=("The profiler failed while timing it.",)), None
            with self._timing("the model", progress) as report:
                seen = self.result().batches, slow_steps_of(self.result())
                task = partial(reach_and_calibrate, model, self._analysis.recurrent, *seen, budget)
                try:
                    (width, changes), calibration = self._child.run(task, report, budget)
                    self._result = replace(self.result(), checked_width=width, changes_beyond=changes)
                    if calibration is not None and self._may_unpad:
                        calibration = self._checked_unpadding().added_to(calibration, self.result(), budget / 2)
                except CannotRerun as error:
                    obstacle = str(error)
                    self._note_problem(error, f"The model could not be timed at other lengths, because {error}.")
        if obstacle:
            calibration = Calibration(notes=(f"It could not be run again, because {obstacle}.",))
        self._result, self._calibrated = replace(self.result(), calibration=calibration), True

    @in_one_wait
    def trial(self, change: Change, budget: float, progress: Progress = None) -> Result:
        """The result, with a new trial of the change."""
        if change.fused_cells:
            self._time_cell_loops(checked_budget(budget), progress)
            return self.result()
        budget = checked_budget(budget)
        found: TimedChange | str = "the profiler failed; a note says how"
        with self._timing("the change", progress) as report:
            try:
                found = self._trials().run(self.checked_result(), [change], budget, report)[change]
            except CannotRerun as error:
                found = str(error)
        if isinstance(found, str):
            raise InputError(f"The change could not be tried, because {found}.")
        self._result = with_trials(self.result(), [found])
        return self._result

    def measurer(self) -> Callable[[Epoch, Variant | None, Progress], Prediction] | None:
        """What the Measure button calls; None if the model cannot be run again."""
        return None if self._analysis.model is None else self._measure

    @property
    def _may_unpad(self) -> bool:
        return self._analysis.model is not None and may_unpad(self.result())

    def _trials(self) -> TrialRunner:
        if self._analysis.model is None:
            raise CannotRerun(self._analysis.obstacle or "the model cannot be run again as a whole")
        plan = self._checked_unpadding().plan if self._may_unpad else None
        return TrialRunner(self._analysis.model, self._child, plan)

    def _explore(self, budget: float) -> None:
        """Only the first call does anything. If the model cannot be run again, the calibration has said why."""
        if not self._explored:
            with self._timing("what else would help", None) as report, suppress(CannotRerun):
                self._result = self._trials().explore(self.result(), budget * _EXPLORING_SHARE, report)
            self._explored = True

    def _checked_unpadding(self) -> UnpaddedVariant:
        """Only if ``_may_unpad``. The result then has what the check found."""
        assert self._analysis.model is not None
        self._unpadded = self._unpadded or UnpaddedVariant(self._analysis.model, self._child)
        self._result = self._unpadded.noted(self.result())
        return self._unpadded

    def _measure(self, epoch: Epoch, variant: Variant | None, progress: Progress) -> Prediction:
        model, layers, batches = self._analysis.model, self._analysis.recurrent, self.result().batches
        try:
            if model is None:
                raise CannotRerun(self._analysis.obstacle)
            unpadded = (variant or written_variant(self.result())) is Variant.UNPADDED
            plan = self._checked_unpadding().plan if unpadded and self._may_unpad else None
            if unpadded and plan is None:
                raise CannotRerun(self.result().why_not_unpadded or "rp.unpad has no padding to skip")
            of_layers = variant if layers and not unpadded else None
            task = partial(measure, model, layers, epoch, of_layers, batches=batches, plan=plan)
            return self._child.run(task, progress, MEASURE_SECONDS)
        except CannotRerun as error:
            raise InputError(f"Nothing was measured, because {error}.") from None

    def _time_cell_loops(self, budget: float, progress: Progress = None) -> None:
        assert self._watcher is not None
        ledger = self._watcher.ledger
        loops = [] if ledger.generations else ledger.cell_loops.fusable()
        if not (jobs := jobs_of(loops)):
            return
        fusion = untimed_fusion(jobs)
        with self._timing("the loops over RNN cells", progress) as report:
            task = partial(time_fusion, jobs, self.result().timing, sum(each.seconds for each in loops), budget)
            try:
                fusion = self._child.run(task, report, budget)
            except CannotRerun as error:
                fusion = replace(fusion, why_not_timed=str(error))
        self._result = replace(self.result(), cell_fusion=fusion)

    def _note_problem(self, error: CannotRerun, text: str) -> None:
        if isinstance(error, ChildProblem) and all(note.text != text for note in self.result().notes):
            self._note(NoteKind.RERUN, text)

    @contextmanager
    def _timing(self, what: str, progress: Progress) -> Iterator[Progress]:
        """A failure of ours in the block costs its figure, and becomes a note."""

        def report(done: float) -> None:
            try:
                with user_code():
                    if shown is not None:
                        shown(done)
            except UserCodeError as error:
                raise _Cancelled(error.__cause__) from None

        def failed(problem: str) -> None:
            self._note(NoteKind.OWN_FAILURE, f"The profiler failed while timing {what}: {problem}")

        try:
            with OwnCode(failed), self._stage(f"timing {what}", progress) as shown:
                yield report
        except _Cancelled as cancelled:
            raise cancelled.args[0] from None

    def _forget(self) -> None:
        self._unpadded = None
        super()._forget()
