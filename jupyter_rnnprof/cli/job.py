"""The profile of one script in one process: when it starts, and how it is saved however the script ends.

The counts are saved as soon as the script ends, and again as the re-runs add to them. A script that raises, or gets
Ctrl-C or SIGTERM, is saved without timed re-runs. If the output cannot be written, the profile goes to a temporary
folder. A run with no model does not replace an earlier profile, and a pipe gets only the last one. Of a job's ranks,
only the first makes the timed re-runs and prints a summary.
"""

import argparse
import os
import sys
import tempfile
import threading
import time
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING

from ..distributed.launcher import this_rank
from ..recording.flags import recorder_for
from ..results.notes import Note, NoteKind
from ..results.timing import other_seconds
from ..support.errors import InputError
from ..support.expression import LengthsExpression
from ..support.files import is_stream
from ..support.formatting import printable
from ..support.guards import OwnCode, UserCodeError, user_code
from .leak_gate import LeakGate
from .script import Script
from .termination import Termination
from .torch_import import TorchImport

if TYPE_CHECKING:  # These load numpy or torch, which must wait for the script's set-up.
    from ..recording.recorder import Recorder
    from ..results.result import Result
    from ..session import Session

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
        self._gate = LeakGate() if args.fail_on_leak else None
        self._session: Session | None = None
        self._recorder: Recorder | None = None
        self._lengths = args.lengths and LengthsExpression(args.lengths, _is_users, vars(script.main))
        self._saved: Path | None = None
        self._begun = self._ending = self._lost = False
        self._unwatched_seconds = 0.0  # The time of a script that never imported torch.

    def begin(self) -> None:
        """Call just before the script."""
        self._termination.install()
        self._import.wait()

    def end(self, error: BaseException | None) -> int:
        """Save, measure if the script succeeded, and print the summary. Returns the status for a script that did."""
        if os.getpid() != self._process:
            return 0  # A child of os.fork() has run to the script's end.
        saved = self._wind_up(error)
        status = self._rule(self._gate) if self._gate and error is None else 0
        return status if saved else 2

    def _wind_up(self, error: BaseException | None) -> bool:
        """False if something asked for was not saved."""
        self._import.cancel()
        if not self._begun:
            if error is not None and "torch" not in sys.modules:
                return True  # A mistyped argument, say. There is nothing to save, or to add to the script's message.
            if "torch" in sys.modules:
                self._tell("torch was first imported in another thread, so nothing was watched. Import it at the top.")
            self._unwatched_seconds = time.time() - self._started
            self._start()
        with nullcontext() if self._session is None else self._session.one_wait():
            with self._termination.deferred():
                self._stop(error)
            if self._session is None:
                return not self._output and not self._recording
            if error is None and self._args.compare and self._leads:
                self._measure(self._session)
        self._report(self._session, failed=error is not None)
        return not self._lost

    def _rule(self, gate: LeakGate) -> int:
        with self._reported("judging the check for leaks"), self._script.unshadowed():
            for line in gate.rule(self._session.snapshot() if self._session else None):
                if gate.status or self._leads:
                    self._tell(line)
        return gate.status

    def _start(self) -> None:
        if threading.current_thread() is not threading.main_thread() or os.getpid() != self._process:
            return
        self._begun = True
        args, namespace = self._args, vars(self._script.main)
        with self._reported("starting the profiler"), self._script.unshadowed():
            from ..session import Session

            if self._recording is not None:
                with self._reported("starting the recording", loses=True):
                    self._recorder = recorder_for(args, self._recording, namespace)
            options = {"lengths": self._lengths, "pad_id": args.pad_id, "skip": args.skip, "steps": args.steps}
            session = Session(self._recorder, namespace=namespace, rerun=args.rerun, on_stop=self._stopped, **options)
            session.start(ranks=self._ranks)
            self._session = session

    def _stopped(self) -> None:
        """The job may be killed while the model is probed, or run for days after ``--steps``, so it is saved now."""
        session = self._session
        if session is None or os.getpid() != self._process:
            return
        with nullcontext() if self._ending else self._termination.deferred():
            with self._reported("saving the counts"), self._script.unshadowed():
                self._save(self._completed(session, probe=False))
            if self._ending:
                return
            self._save_all(session)
        if self._saved and self._leads:
            self._tell(f"stopped watching after --steps {self._args.steps}, and saved {self._saved}.")

    def _terminated(self) -> None:
        if not self._ending and self._session is not None:
            self._stop(SIGTERM())
            self._report(self._session)

    def _stop(self, error: BaseException | None) -> None:
        self._ending = True
        if self._session is not None:
            with self._reported("stopping the profiler"):
                self._session.stop(error)
            self._save_all(self._session)

    def _save_all(self, session: "Session") -> None:
        result = None
        with self._reported("saving the profile", loses=True), self._script.unshadowed():
            if session.result().leak_check is None:  # A job that is killed during the check keeps its waste.
                self._save(self._completed(session, probe=False))
            result = self._completed(session)
            if self._would_erase(result):
                self._tell(f"no model was profiled, so the earlier {self._output} was kept.")
            self._save(result)
        if (recorder := self._recorder) is not None:
            self._recorder = None
            recorder.__exit__()
            with self._reported("saving the recording", loses=True):
                sentences = recorder.save(result)
                if self._leads:
                    self._tell(sentences)

    def _would_erase(self, result: "Result") -> bool:
        is_file = self._output is not None and self._output.exists() and not is_stream(self._output)
        return is_file and not result.layers and self._saved is None

    def _save(self, result: "Result", *, last: bool = False) -> None:
        from ..results import storage

        if self._output is None or self._would_erase(result) or is_stream(self._output) != last:
            return
        try:
            storage.save(result, self._output)
        except (InputError, OSError) as error:
            self._tell(str(error))
            self._output, self._lost = Path(tempfile.mkdtemp(prefix="rnnprof-")) / self._output.name, True
            storage.save(result, self._output)
        self._saved = self._output

    def _completed(self, session: "Session", *, probe: bool = True) -> "Result":
        """With what only this command knows."""
        result = _without_set_up(session.to_save(probe=probe), session.early_seconds)
        wall = self._unwatched_seconds or result.timing.wall
        return replace(result, timing=replace(result.timing, wall=wall))

    def _measure(self, session: "Session") -> None:
        try:
            _join_threads()
            with self._reported("timing the model"), self._script.unshadowed():
                try:
                    session.measure(self._args.budget)
                finally:
                    with self._termination.deferred():
                        self._save(self._completed(session))
        except KeyboardInterrupt:
            self._tell("the timed re-runs were interrupted. The script had finished, and its profile is complete.")

    def _report(self, session: "Session", *, failed: bool = False) -> None:
        if self._output is not None and is_stream(self._output):  # It cannot take a profile back, so it gets the last.
            with self._reported("saving the profile", loses=True), self._script.unshadowed():
                self._save(self._completed(session), last=True)
        if self._leads:
            with self._reported("writing the summary"), self._script.unshadowed():
                from ..views.text import summary

                result = self._completed(session)
                if failed and not result.layers and not result.failure:
                    return  # The script's own message is all that there is to read.
                _write(f"\n{summary(result)}\n")
            if self._lengths and (complaint := self._lengths.complaint()):
                self._tell(complaint)
            self._report_job(session)
        if self._saved and (self._leads or self._lost):
            self._tell(f"saved {self._saved}")
        elif self._leads and self._output is None:
            self._tell("the profile was not saved. To keep it, put -o PATH before the script's name.")

    def _report_job(self, session: "Session") -> None:
        """A rank that was stopped has no time to wait for the others, and one started by hand no reason to."""
        if self._ranks is None or self._ranks.world_size == 1 or self._saved is None or self._lost:
            return
        with self._reported("reading the other ranks' profiles"), self._script.unshadowed():
            from .other_ranks import job_summary

            wait = bool(self._ranks.origin and self._ranks.origin.job) and not session.result().stopped_by
            try:
                _write(f"{job_summary(self._saved.parent, self._ranks.world_size, self._started, wait=wait)}\n")
            except InputError as error:
                self._tell(str(error))
            except KeyboardInterrupt:
                self._tell("the other ranks' profiles were not read.")

    def _reported(self, work: str, *, loses: bool = False) -> OwnCode:
        def report(problem: str) -> None:
            self._lost |= loses
            self._tell(f"{work} failed ({problem}). The script was not affected.")

        return OwnCode(report)

    def _tell(self, message: str) -> None:
        rank = f" (rank {self._ranks.origin.rank})" if self._ranks and self._ranks.origin else ""
        _write(f"rnnprof{rank}: {printable(message)}")


def _is_users(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in ("torch", "jupyter_rnnprof", "runpy")


def _without_set_up(result: "Result", early_seconds: float) -> "Result":
    """Imports and reading the data happen once, and would pass for slow code around the model. Loading stays."""
    timing = result.timing
    if not result.steps or timing.outside is None:
        return result
    seconds = min(result.steps[0].start - early_seconds, other_seconds(timing))
    if seconds < _NOTABLE_SECONDS:
        return result
    return replace(
        result,
        timing=replace(timing, wall=timing.wall - seconds),
        steps=tuple(replace(step, start=max(0.0, step.start - seconds)) for step in result.steps),
        spans=tuple(replace(span, start=max(0.0, span.start - seconds)) for span in result.spans),
        notes=(
            *result.notes,
            Note(NoteKind.TIMING, "The script's set-up, before its first model call, is left out of the time."),
        ),
    )


def _write(text: str) -> None:
    """To the real standard error, after the script's output. The script may have redirected or closed either."""
    with suppress(UserCodeError), user_code():
        sys.stdout.flush()
    with suppress(UserCodeError), user_code():
        if sys.__stderr__ is not None:
            print(text, file=sys.__stderr__, flush=True)


def _join_threads() -> None:
    """Wait for the script's threads as the interpreter would, since their work would slow what is timed."""
    if any(not thread.daemon and thread is not threading.main_thread() for thread in threading.enumerate()):
        vars(threading)["_shutdown"]()
