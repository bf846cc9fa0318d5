"""A run in this process, from watching it to its counts, its waste and its leaks."""

import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial, wraps
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

from .analysis.assemble import RunAnalysis, assemble
from .analysis.figures import GroupAnalysis
from .analysis.leaks.check import check_leaks
from .benchmark.budget import Progress
from .capture.ledger.kept import drop_kept, kept_for_reruns
from .capture.ledger.options import WatchOptions
from .capture.ledger.steps import StepLog
from .capture.watcher import Watcher
from .distributed.launcher import this_rank
from .distributed.no_sync import under_no_sync
from .rerun.child import Child, NoChild, end_idle_child, one_child
from .rerun.sample import KeptModel
from .results.leak import LeakCheck
from .results.notes import Note, NoteKind
from .results.ranks import Ranks
from .results.result import Result
from .results.so_far import SoFar, WarmingUp
from .running_totals import RunningTotals
from .support.errors import InputError
from .support.guards import OwnCode
from .support.progress import ProgressBar, one_bar

if TYPE_CHECKING:
    from .recording.recorder import Recorder

_P = ParamSpec("_P")
_T = TypeVar("_T")
_Run = TypeVar("_Run", bound="WatchedRun")
_DELETED = "it has been deleted"


def in_one_wait(method: Callable[Concatenate[_Run, _P], _T]) -> Callable[Concatenate[_Run, _P], _T]:
    @wraps(method)
    def waiting(run: _Run, /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        with run.one_wait():
            return method(run, *args, **kwargs)

    return waiting


class WatchedRun:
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

    @property
    def stopped(self) -> bool:
        return self._watcher is not None and self._watcher.stopped

    @property
    def early_seconds(self) -> float:
        """Those before the first step that went on a known activity, such as loading the first batch."""
        return sum(self._watcher.ledger.timeline.step_activities[None].values()) if self._watcher else 0.0

    def start(self, home: int | None = None, ranks: Ranks | None = None) -> None:
        """``home`` is the id of the frame whose variables name the models first."""
        if self._watcher is not None:
            raise InputError("This profile has already been used. Call rp.profile() for a new one.")
        end_idle_child()
        self._ranks = ranks or this_rank()
        self._watcher = Watcher(self._options, home, is_rank=self._ranks is not None)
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

    @in_one_wait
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
        timer = self._watcher.rank_timer if self._watcher else None
        return replace(result, ranks=self._ranks and self._ranks.ended(unsynced, timer.activities() if timer else None))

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
        if self._result is not None:
            groups = [GroupAnalysis(group, obstacle=_DELETED) for group in self._watcher.ledger.groups.values()]
            self._analysis = RunAnalysis(self._result, [], None, _DELETED, groups)

    def _check_failed(self, problem: str) -> None:
        self._note(NoteKind.OWN_FAILURE, f"The profiler failed while checking for leaks: {problem}")

    def _begin_step(self, step: StepLog) -> None:
        if self._recorder is not None:
            self._recorder.on_step(step)
        if self._watcher is not None and self._watcher.rank_timer is not None:
            self._watcher.rank_timer.begin_step(step)
            if under_no_sync():
                self._unsynced.append(step)

    def _note(self, kind: NoteKind, text: str) -> None:
        self._result = replace(self.result(), notes=(*self.result().notes, Note(kind, text)))


def _weakly(method: Callable[[], None]) -> Callable[[], object]:
    reference = weakref.WeakMethod(method)
    return lambda: (alive := reference()) and alive()


def _warn(problem: str) -> None:
    # Shown, not raised as a warning, which a filter could turn into an error in the user's run.
    warnings.showwarning(f"rnnprof failed, and its counts are incomplete: {problem}", RuntimeWarning, "rnnprof", 0)
