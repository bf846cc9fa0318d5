"""The profile of one script in one process: when it starts, and how it is saved however the script ends."""

import argparse
import os
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ..distributed.launcher import this_rank
from ..recording.limits import DEFAULT_BYTES
from ..support.errors import InputError
from ..support.formatting import printable
from .script import Script
from .termination import Termination
from .torch_import import TorchImport

if TYPE_CHECKING:
    from ..api import Profile
    from ..recording.recorder import Recorder
    from ..results.result import Result
    from .expression import Expression


_NOTABLE_SECONDS = 0.001


class SIGTERM(BaseException):
    """Never raised: it is what a profile says that the run was stopped by."""


class Job:
    """No failure in here reaches the script."""

    def __init__(self, args: argparse.Namespace, script: Script, output: Path | None, recording: Path | None) -> None:
        self._args, self._script, self._output, self._recording = args, script, output, recording
        self._process, self._started = os.getpid(), time.time()
        self._ranks = this_rank()  # Before the script can change its environment.
        self._leads = self._ranks is None or (self._ranks.origin is not None and self._ranks.origin.rank == 0)
        self._import = TorchImport(self._start)
        self._termination = Termination(self._terminated)
        self._run: Profile | None = None
        self._recorder: Recorder | None = None
        self._lengths: Expression | None = None
        self._unsynced: list[int] = []
        self._saved: Path | None = None
        self._begun = self._ending = self._lost = False
        self._unwatched_seconds = 0.0  # The time of a script that never imported torch.

    def begin(self) -> None:
        """Call just before the script."""
        self._termination.install()
        self._import.wait()

    def end(self, error: BaseException | None) -> bool:
        """Save, measure if the script succeeded, and print the summary. False if something asked for was not saved."""
        if os.getpid() != self._process:
            return True  # A child of os.fork() has run to the script's end.
        self._import.cancel()
        if not self._begun:
            if error is not None and "torch" not in sys.modules:
                return True  # A mistyped argument, say. There is nothing to save, or to add to the script's message.
            if "torch" in sys.modules:
                self._tell("torch was first imported in another thread, so nothing was watched. Import it at the top.")
            self._unwatched_seconds = time.time() - self._started
            self._start()
        with self._termination.deferred():
            self._stop(error)
        if self._run is None:
            return not self._output and not self._recording
        if error is None and self._args.compare and self._leads:
            self._measure(self._run)
        self._report(self._run, failed=error is not None)
        return not self._lost

    def _start(self) -> None:
        if threading.current_thread() is not threading.main_thread() or os.getpid() != self._process:
            return
        self._begun = True
        args, namespace = self._args, vars(self._script.main)
        with self._reported("starting the profiler"), self._script.unshadowed():
            from ..api import Profile
            from ..capture.options import WatchOptions
            from ..distributed.no_sync import under_no_sync
            from .expression import Expression

            self._lengths = Expression(args.lengths, namespace) if args.lengths else None
            self._start_recorder()

            def on_step(index: int) -> None:
                if self._recorder is not None:
                    self._recorder.on_step(index)
                if self._ranks is not None and index >= 0 and under_no_sync():
                    self._unsynced.append(index)

            options = WatchOptions(
                self._lengths, args.pad_id, args.skip, args.steps, namespace, on_step, self._stopped_early
            )
            self._run = Profile(options).__enter__()

    def _start_recorder(self) -> None:
        if self._recording is None:
            return
        with self._reported("starting the recording", loses=True):
            from ..recording.recorder import Recorder

            args = self._args
            self._recorder = Recorder(
                self._recording,
                layers=[
                    name.strip() for names in args.record_layers or () for name in names.split(",") if name.strip()
                ],
                steps=args.record_steps or 1,
                max_bytes=round(args.record_limit * 2**20) if args.record_limit else DEFAULT_BYTES,
                namespace=vars(self._script.main),
            ).__enter__()

    def _stopped_early(self) -> None:
        """``--steps`` has been reached. The job may run for days more, or be killed, so the files are written now."""
        if self._run is not None and not self._ending and os.getpid() == self._process:
            with self._termination.deferred():
                self._save_all(self._run)
            if self._saved and self._leads:
                self._tell(f"stopped watching after --steps {self._args.steps}, and saved {self._saved}.")

    def _terminated(self) -> None:
        if not self._ending and self._run is not None:
            self._stop(SIGTERM())
            self._report(self._run)

    def _stop(self, error: BaseException | None) -> None:
        self._ending = True
        if self._run is not None:
            with self._reported("stopping the profiler"):
                self._run.__exit__(None if error is None else type(error), error, None)
            self._save_all(self._run)

    def _save_all(self, run: "Profile") -> None:
        if self._recorder is not None:
            self._recorder.__exit__()
        result = None
        with self._reported("saving the profile", loses=True), self._script.unshadowed():
            result = run._result
            if self._would_erase(result):
                self._tell(f"no model was profiled, so the earlier {self._output} was kept.")
            self._save(result)
        if (recorder := self._recorder) is not None:
            self._recorder = None
            with self._reported("saving the recording", loses=True):
                sentences = recorder.save(result)
                if self._leads:
                    self._tell(sentences)

    def _would_erase(self, result: "Result") -> bool:
        return self._output is not None and not result.layers and self._saved is None and self._output.exists()

    def _save(self, result: "Result") -> None:
        from ..results import storage

        if self._output is None or self._would_erase(result):
            return
        try:
            storage.save(self._completed(result), self._output)
        except (InputError, OSError) as error:
            self._tell(str(error))
            self._output, self._lost = Path(tempfile.mkdtemp(prefix="rnnprof-")) / self._output.name, True
            storage.save(self._completed(result), self._output)
        self._saved = self._output

    def _completed(self, result: "Result") -> "Result":
        """With what only this command knows."""
        from ..results.result import RECORDING_NOTE  # Not at the top: numpy must load after the script's set-up.

        result = _without_set_up(result)
        if self._recording is not None:
            result = replace(result, notes=(*result.notes, RECORDING_NOTE))
        if self._unwatched_seconds:
            result = replace(result, timing=replace(result.timing, wall=self._unwatched_seconds))
        return replace(result, ranks=self._ranks and self._ranks.ended(self._unsynced))

    def _measure(self, run: "Profile") -> None:
        try:
            _join_threads()
            with self._reported("timing the replays"), self._script.unshadowed():
                try:
                    if any(layer.recurrent for layer in run._result.layers):
                        run.compare(budget=self._args.budget)
                    if run._result.layers:
                        run._calibrate(budget=self._args.budget)
                finally:
                    with self._termination.deferred():
                        self._save(run._result)
        except KeyboardInterrupt:
            self._tell("the timed replays were interrupted. The script had finished, and its profile is complete.")

    def _report(self, run: "Profile", *, failed: bool = False) -> None:
        if self._leads:
            with self._reported("writing the summary"), self._script.unshadowed():
                from ..views.text import summary

                if failed and not run._result.layers and not run._result.failure:
                    return  # The script's own message is all that there is to read.
                _write(f"\n{summary(self._completed(run._result))}\n")
            if self._lengths and self._lengths.complaint:
                self._tell(self._lengths.complaint)
        if self._saved and (self._leads or self._lost):
            self._tell(f"saved {self._saved}")
        elif self._leads and self._output is None:
            self._tell("the profile was not saved. To keep it, put -o PATH before the script's name.")

    @contextmanager
    def _reported(self, work: str, *, loses: bool = False) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._lost |= loses
            cause = str(error).strip().partition("\n")[0]
            self._tell(f"{work} failed ({type(error).__name__}: {cause}). The script was not affected.")

    def _tell(self, message: str) -> None:
        rank = f" (rank {self._ranks.origin.rank})" if self._ranks and self._ranks.origin else ""
        _write(f"rnnprof{rank}: {printable(message)}")


def _without_set_up(result: "Result") -> "Result":
    """Imports and reading the data happen once, and would pass for slow code around the model."""
    timing = result.timing
    if not result.steps or timing.outside is None:
        return result
    seconds = min(result.steps[0].start, timing.outside - timing.loading - timing.optimizer)
    if seconds < _NOTABLE_SECONDS:
        return result
    return replace(
        result,
        timing=replace(timing, wall=timing.wall - seconds),
        steps=tuple(replace(step, start=max(0.0, step.start - seconds)) for step in result.steps),
        spans=tuple(replace(span, start=max(0.0, span.start - seconds)) for span in result.spans),
        notes=(*result.notes, "The script's set-up, before its first model call, is left out of the time."),
    )


def _write(text: str) -> None:
    """To the real standard error, after the script's output. The script may have redirected or closed either."""
    with suppress(Exception):
        sys.stdout.flush()
    with suppress(Exception):
        if sys.__stderr__ is not None:
            print(text, file=sys.__stderr__, flush=True)


def _join_threads() -> None:
    """Wait for the script's threads as the interpreter would, since a re-run silences output and rewinds the RNG."""
    if any(not thread.daemon and thread is not threading.main_thread() for thread in threading.enumerate()):
        vars(threading)["_shutdown"]()
