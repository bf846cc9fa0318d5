"""Starts and stops the watching of one run, and puts its parts together."""

from ..results.notes import NoteKind
from ..support import torch_internals
from ..support.interrupts import InterruptShield
from .bookkeeper import Bookkeeper
from .cell_loops.finder import CellLoopFinder
from .generation.outer_loop import OuterLoop
from .hooks.installation import Hooks
from .hooks.own_frames import is_bookkeeping
from .ledger.batches import BatchTracker
from .ledger.ledger import Ledger
from .ledger.options import WatchOptions
from .ledger.window import StepWindow
from .model_calls import ModelCalls
from .naming.layers import LayerNames
from .outside_time import OutsideTimer
from .rank_time import RankTimer
from .user_loop.reader import UserLoopReader


class Watcher:
    """One run, from ``start`` to ``stop``. ``home`` is the id of the frame whose variables name the models first."""

    def __init__(self, options: WatchOptions, home: int | None = None, *, is_rank: bool = False) -> None:
        self._options, self._names = options, LayerNames(options.namespace, home)
        self._hooks = Hooks(self._names)
        self.window = StepWindow(self._names, options, on_full=self._stop_early)
        self.batches = BatchTracker(self.window, options)
        self._user_loop = UserLoopReader(self._hooks, self.window, self._names, home)
        self._models = ModelCalls(self._hooks, self.window, self.batches, self._user_loop)
        self._outside = OutsideTimer(self._hooks, self.window, self._user_loop.drew)
        self._cells = CellLoopFinder(self._hooks, self.window)
        self.rank_timer = RankTimer(self._hooks, self.window) if is_rank else None
        self._shield = InterruptShield(is_bookkeeping)
        self.stopped = False

    @property
    def ledger(self) -> Ledger:
        """Read it once the run has stopped; before that, take a ``snapshot``."""
        return self.window.ledger

    @property
    def open_loop(self) -> OuterLoop | None:
        """The generating loop that is under way. Its turns are in the ledger, as yet without their lengths."""
        return self._models.open_loop

    def start(self) -> None:
        """Until ``stop``, Ctrl-C is raised only in the user's code, so that nothing of ours is left half done."""
        self._shield.put_up()
        with self._hooks.state.guard:
            self._hooks.install(Bookkeeper(self._hooks, self.window, self._models, self._outside, self._cells))
            self._outside.install()
            self._user_loop.install()
            if self.rank_timer is not None:
                self.rank_timer.install()
            self.window.reopen()  # The clock leaves out the imports that installing may make.
            self.window.alarm.start()

    def snapshot(self) -> Ledger:
        ledger = self.window.snapshot()
        if not self.stopped:
            self.batches.settle_snapshot(ledger)
        ledger.failure = ledger.failure or self._hooks.state.failure
        return ledger

    def stop(self, error: BaseException | None = None) -> None:
        """Remove everything, then close the books. A second call only repeats the removal."""
        try:
            self._stop(error, ran_to_end=True)
        finally:
            self._shield.take_down()

    def _stop_early(self) -> None:
        in_mode = not self._hooks.has_function_mode()
        self._stop(None, ran_to_end=False)
        if in_mode:
            self._hooks.uninstall_soon()

    def _stop(self, error: BaseException | None, ran_to_end: bool) -> None:
        hooks, counting = self._hooks, self._hooks.state.active
        hooks.uninstall()
        if self.stopped:
            return
        # What went wrong after the steps asked for is no part of the profile.
        self.stopped, cause = True, None if error is None or self.window.is_full else type(error).__name__
        with hooks.state.guard, torch_internals.unobserved():
            self._outside.pause()
            if counting:
                hooks.counter.modules.drop_dead(None)
                hooks.counter.flush()
            self._close(ran_to_end and error is None)
        hooks.stack.calls.clear()
        self._names.namespace = None
        self.ledger.stopped_by = cause
        self.ledger.failure = hooks.state.failure
        self._announce_stop()

    def _announce_stop(self) -> None:
        __tracebackhide__ = True  # What it calls may take long, and can be interrupted.
        if self._options.on_stop is not None:
            self._options.on_stop()

    def _close(self, ran_to_end: bool) -> None:
        self._models.close()
        self._cells.close()
        self.window.close()
        ledger = self.ledger
        ledger.timeline.finish()
        self.batches.close(ran_to_end)
        ledger.close()
        ledger.user_loops = self._user_loop.loops()
        if ledger.peak_bytes is None and any(device.type == "cuda" for device in ledger.timeline.clocks):
            ledger.notes.add(
                NoteKind.MEMORY,
                "The run's peak memory is unknown, as it stayed below an earlier peak. "
                "Call torch.cuda.reset_peak_memory_stats() first to see it.",
            )
