"""A run in this process, from watching it to timing its model. It is all that the front ends know of a run."""

import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property, partial, wraps
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

from .analysis.assemble import RunAnalysis, assemble
from .analysis.figures import GroupAnalysis
from .analysis.leaks.check import check_leaks
from .analysis.running import RunningTotals
from .benchmark.budget import Progress, checked_budget
from .benchmark.calibrate import reach_and_calibrate, slow_steps_of
from .benchmark.cell_fusion import jobs_of, time_fusion, untimed_fusion
from .benchmark.compare import compare
from .benchmark.measure import MEASURE_SECONDS, measure
from .capture.ledger.kept import drop_kept, kept_for_reruns
from .capture.ledger.options import WatchOptions
from .capture.ledger.steps import StepLog
from .capture.watcher import Watcher
from .distributed.launcher import this_rank
from .distributed.no_sync import under_no_sync
from .lengths.batching import Epoch
from .predict.observed import has_layer_variants, written_variant
from .rerun.child import Child, NoChild, end_idle_child, one_child
from .rerun.errors import CannotRerun, ChildProblem
from .rerun.sample import KeptModel
from .results.calibration import Calibration, Prediction
from .results.change import Change
from .results.comparison import Comparison
from .results.leak import LeakCheck
from .results.notes import Note, NoteKind
from .results.ranks import Ranks
from .results.result import Result
from .results.so_far import SoFar, WarmingUp
from .results.trial import TimedChange
from .results.variant import Variant
from .support.errors import InputError
from .support.guards import OwnCode, UserCodeError, user_code
from .support.progress import ProgressBar, one_bar
from .trials import TrialRunner, with_trials
from .unpadded_variant import UnpaddedVariant, may_unpad

if TYPE_CHECKING:
    from .recording.recorder import Recorder

_P = ParamSpec("_P")
_T = TypeVar("_T")
_EXPLORING_SHARE = 2 / 3
_DELETED = "it has been deleted"
_RECURRENT = ("LSTM", "GRU", "RNN")


class _Cancelled(BaseException):
    """Carries what the user's progress function raised past the guards around the timing."""


def _in_one_wait(method: Callable[Concatenate["Session", _P], _T]) -> Callable[Concatenate["Session", _P], _T]:
    @wraps(method)
    def waiting(session: "Session", /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        with session.one_wait():
            return method(session, *args, **kwargs)

    return waiting


class Session:
    """``options`` are those of ``WatchOptions``. The waste is worked out when first asked for, so ``stop`` is quick."""

    def __init__(self, recorder: "Recorder | None" = None, *, rerun: bool = True, **options: Any) -> None:
        if not isinstance(rerun, bool):
            raise InputError(f"rerun={rerun!r} is neither True nor False. Pass rerun=False to turn re-runs off.")
        self._rerun = rerun
        self._options, self._recorder = WatchOptions(**options, on_step=self._begin_step), recorder
        self._watcher: Watcher | None = None
        self._result: Result | None = None
        self._ranks: Ranks | None = None
        self._unsynced: list[StepLog] = []
        self._calibrated = self._explored = False
        self._unpadded: UnpaddedVariant | None = None

    @property
    def stopped(self) -> bool:
        return self._watcher is not None and self._watcher.stopped

    def start(self, home: int | None = None, ranks: Ranks | None = None) -> None:
        """``home`` is the id of the frame whose variables name the models first."""
        if self._watcher is not None:
            raise InputError("This profile has already been used. Call rp.profile() for a new one.")
        end_idle_child()
        self._ranks, self._watcher = ranks or this_rank(), Watcher(self._options, home)
        self._watcher.start()  # From here on, Ctrl-C waits for the user's code.
        if self._recorder is not None:
            self._recorder.__enter__()

    def stop(self, error: BaseException | None = None) -> None:
        """``error`` is what ended the user's code, if anything did."""
        if self._watcher is None:
            return
        if self._recorder is not None:
            self._recorder.__exit__()
        self._watcher.stop(error)
        if failure := self._watcher.ledger.failure:
            _warn(failure)

    def release_large_models(self, *, probe: bool = False) -> None:
        """Their weights are not held from now on. To ``probe`` first is to do so while their user surely has them.

        The leak check can wait for a model that its user still holds.
        """
        large = [model for model in self._models() if not model.small]
        try:
            if probe and large:
                with OwnCode(_warn):
                    (self.checked_result if any(model.is_orphan for model in large) else self.result)()
        finally:
            for model in large:
                model.release(_weakly(self._end_child))

    def release(self) -> None:
        """The user no longer holds the profile. Its panel may live on, but keeps no model and no batch alive."""
        self._end_child()
        for model in self._models():
            model.release(_weakly(self._forget))

    def snapshot(self) -> Result:
        """The figures so far, during the run or after it. It runs no model, waits for no device, and changes nothing.

        Call it from the run's own thread. What only a probe can tell is unknown until ``result`` has been called.
        """
        if self._watcher is None:
            raise InputError("The profile has not been started.")
        return self._result or assemble(self._watcher.snapshot()).result

    def so_far(self) -> SoFar | WarmingUp | None:
        """A few figures of a run that is under way, for ``on_alarm``. Their cost does not grow with the run."""
        return self._running.read()

    def result(self) -> Result:
        """The figures of a run that has stopped, with all that has been measured. The first call probes the model."""
        if self._result is None:
            self._result = self._analysis.result
            if self._recorder is not None:
                self._note(NoteKind.RECORDING, "The times include copying tensors for the recording.")
        return self._result

    @_in_one_wait
    def checked_result(self) -> Result:
        """The result with its leak check, which the first call makes. The figures alone do not wait for it."""
        if self.result().leak_check is None:
            assert self._watcher is not None
            check = LeakCheck(unchecked={"the model": "the profiler failed"})
            with OwnCode(self._check_failed), self._stage("checking for leaks") as progress:
                check = check_leaks(self._watcher.ledger, self._analysis.groups, self._child, progress)
            self._result = replace(self.result(), leak_check=check)
        return self.result()

    def to_save(self, *, probe: bool = True) -> Result:
        """The result, or without ``probe`` a snapshot, with this process's place in a distributed job."""
        unsynced = [step.index for step in self._unsynced if step.joined_to is None and step.index >= 0]
        with nullcontext() if probe else self._stage("adding up the counts"):
            result = self.checked_result() if probe else self.snapshot()
        return replace(result, ranks=self._ranks and self._ranks.ended(unsynced))

    @_in_one_wait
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

    @_in_one_wait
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

    @_in_one_wait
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

    @_in_one_wait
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

    @contextmanager
    def one_wait(self) -> Iterator[ProgressBar]:
        """A block whose re-runs share one progress bar, and one child process even if that is too costly to keep."""
        with one_bar() as bar, one_child():
            yield bar

    @contextmanager
    def _stage(self, label: str, progress: Progress = None) -> Iterator[Progress]:
        """A caller's own ``progress`` takes the bar's place. Of a job's ranks, only the first shows one."""
        if progress is not None or (self._ranks and self._ranks.origin and self._ranks.origin.rank):
            yield progress
        else:
            with self.one_wait() as bar, bar.stage(label) as report:
                yield report

    @cached_property
    def _analysis(self) -> RunAnalysis:
        if self._watcher is None or not self._watcher.stopped:
            raise InputError("The profile has no results yet. Read them after its with block has ended.")
        with self._stage("working out the waste") as progress:
            return assemble(self._watcher.ledger, self._child, progress)

    @cached_property
    def _running(self) -> RunningTotals:
        assert self._watcher is not None
        return RunningTotals(self._watcher)

    @cached_property
    def _child(self) -> Child:
        assert self._watcher is not None
        ledger = self._watcher.ledger
        slowest = max((span.seconds for span in ledger.timeline.spans()), default=0.0)
        return (Child if self._rerun else NoChild)(
            ledger.names, partial(kept_for_reruns, ledger), ledger.timeline.clocks, slowest
        )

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

    def _models(self) -> list[KeptModel]:
        groups = self._watcher.ledger.sampled() if self._watcher and self.stopped else ()
        return [group.sample.model for group in groups if group.sample is not None]

    def _end_child(self) -> None:
        if "_child" in vars(self):
            end_idle_child(self._child)

    def _forget(self) -> None:
        """The model has gone, so its recurrent layers' weights and its batches are of no more use."""
        assert self._watcher is not None
        self._end_child()
        drop_kept(self._watcher.ledger)
        self._unpadded = None
        if self._result is not None:
            groups = [GroupAnalysis(group, obstacle=_DELETED) for group in self._watcher.ledger.groups.values()]
            self._analysis = RunAnalysis(self._result, [], None, _DELETED, groups)

    def _note_problem(self, error: CannotRerun, text: str) -> None:
        if isinstance(error, ChildProblem) and all(note.text != text for note in self.result().notes):
            self._note(NoteKind.RERUN, text)

    def _check_failed(self, problem: str) -> None:
        self._note(NoteKind.OWN_FAILURE, f"The profiler failed while checking for leaks: {problem}")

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


def _weakly(method: Callable[[], None]) -> Callable[[], object]:
    reference = weakref.WeakMethod(method)
    return lambda: (alive := reference()) and alive()


def _warn(problem: str) -> None:
    # Shown, not raised as a warning, which a filter could turn into an error in the user's run.
    warnings.showwarning(f"rnnprof failed, and its counts are incomplete: {problem}", RuntimeWarning, "rnnprof", 0)
