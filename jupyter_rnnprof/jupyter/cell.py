"""One profiled cell: the watching, then the measurements and the panel."""

import operator
import sys
from contextlib import ExitStack

from IPython.core.interactiveshell import InteractiveShell
from IPython.display import display

from ..api import Profile, of_result
from ..recording.flags import recorder_for
from ..session import Session
from ..support.errors import InputError
from ..support.expression import LengthsExpression
from ..support.formatting import printable
from ..support.guards import OwnCode, UserCodeError, user_code
from ..support.notebook_output import NotebookOutput
from ..support.progress import one_bar
from ..support.tracebacks import hide_profiler
from ..views import live
from . import flags


class ProfiledCell:
    """The context manager around a cell's body. Once the body has begun, only an interrupt gets out of it."""

    # Its panel's Measure button must work without -o too, on a model that the cell has let go of.
    _latest: Profile | None = None

    def __init__(self, shell: InteractiveShell, line: str) -> None:
        self._shell = shell
        self._flags = given = flags.parse(line)
        self._lengths = given.lengths and LengthsExpression(
            given.lengths, lambda frame: frame.f_globals is shell.user_global_ns, shell.user_ns, shell.user_global_ns
        )
        try:
            with user_code():
                pad_id = given.pad_id and operator.index(eval(given.pad_id, shell.user_global_ns, shell.user_ns))
        except UserCodeError as error:
            flags.refuse(f"argument --pad-id: {given.pad_id} does not give a whole number ({error})")
        try:
            self._recorder = None if given.record is None else recorder_for(given, given.record, shell.user_ns)
        except InputError as error:
            flags.refuse(f"argument --record: {error}")
        options = {"lengths": self._lengths, "pad_id": pad_id, "skip": given.skip, "steps": given.steps}
        self._output, self._beside = NotebookOutput.of_this_cell(), ExitStack()
        if self._output is not None:
            options |= {"on_alarm": self._show_so_far, "on_stop": self._show_stop}
        self._session = Session(self._recorder, rerun=given.rerun, namespace=shell.user_ns, **options)

    def __enter__(self) -> None:
        ProfiledCell._latest = None
        with _reported("starting the profiler"):
            if self._output is not None:
                self._beside.enter_context(self._output.among_the_cells_own())
            self._session.start()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            with _reported("clearing the figures so far"):
                self._beside.close()
            with one_bar(self._output), self._session.one_wait():
                self._finish(error)
        finally:
            self._session.release_large_models()

    def _show_so_far(self) -> bool:
        """A failure of ours here costs only these figures."""
        with _reported("showing the figures so far"):
            if self._output is not None and (found := self._session.so_far()):
                self._output.offer(live.bundle(found))
            return True
        return False

    def _show_stop(self) -> None:
        """The figures would otherwise stand still while the cell runs on after --steps."""
        if self._output is not None and self._output.has_content:
            self._output.offer(live.stopped(self._flags.steps))

    def _finish(self, error: BaseException | None) -> None:
        run = ProfiledCell._latest = Profile(self._session)
        try:
            with _reported("stopping the profiler"):
                self._session.stop(error)
        finally:
            if self._flags.output and self._session.stopped:
                self._shell.user_ns[self._flags.output] = run
        if not self._session.stopped:
            return
        if self._lengths and (complaint := self._lengths.complaint()):
            _tell(complaint)
        if error is not None:
            hide_profiler(error)
        try:
            self._probe()
            if error is None and self._flags.compare:
                self._measure()
        except KeyboardInterrupt:
            _tell("the measurements were interrupted. The cell had ended, and its counts are complete.")
            self._show(of_result(self._session.snapshot()))
            raise KeyboardInterrupt from None  # It still stops "Run All", without the re-run's frames.
        self._show(run)

    def _probe(self) -> None:
        """The recording takes its lengths and leaks from these re-runs, but is saved even if they are interrupted."""
        try:
            with _reported("working out the waste and the leaks"):
                self._session.checked_result()
        finally:
            if self._recorder is not None:
                with _reported("saving the recording"):
                    print(printable(self._recorder.save(self._session.snapshot())))

    def _measure(self) -> None:
        with _reported("measuring the model"):
            self._session.measure(self._flags.budget)

    def _show(self, run: Profile) -> None:
        formatter = self._shell.display_formatter
        if formatter is not None and "text/html" in formatter.active_types:
            with _reported("drawing the panel"):
                # IPython's own formatter would turn a failure into an error output of the user's cell.
                data, metadata = run._repr_mimebundle_()
                display(data, metadata=metadata, raw=True)
                return
        with _reported("writing the summary"):
            print(run)


def _reported(work: str) -> OwnCode:
    return OwnCode(lambda problem: _tell(f"{work} failed ({problem}). The cell itself was not affected."))


def _tell(message: str) -> None:
    print(f"rnnprof: {printable(message)}", file=sys.stderr)
