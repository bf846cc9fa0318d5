"""One profiled cell: the watching, then the measurements and the panel."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import TracebackType

from IPython.core.interactiveshell import InteractiveShell
from IPython.display import display

from ..api import Profile
from ..capture.options import WatchOptions
from ..recording.limits import DEFAULT_BYTES
from ..recording.recorder import Recorder
from ..results.result import RECORDING_NOTE
from ..support.errors import InputError
from ..support.formatting import printable
from ..support.tracebacks import hide_profiler
from . import expressions, flags
from .progress import ProgressBar


class ProfiledCell:
    """The context manager around a cell's body. Once the body has begun, only an interrupt gets out of it."""

    def __init__(self, shell: InteractiveShell, line: str) -> None:
        self._shell = shell
        self._flags = given = flags.parse(line)
        self._lengths = None if given.lengths is None else expressions.LengthsExpression(shell, given.lengths)
        self._pad_id = None if given.pad_id is None else expressions.pad_id(shell, given.pad_id)
        self._recorder = _recorder(shell, given)
        self._run: Profile | None = None
        self._watching = ExitStack()

    def __enter__(self) -> None:
        on_step = None if self._recorder is None else self._recorder.on_step
        options = WatchOptions(
            lengths=self._lengths, pad_id=self._pad_id, namespace=self._shell.user_ns, on_step=on_step
        )
        try:
            with ExitStack() as starting:
                if self._recorder is not None:
                    starting.enter_context(self._recorder)
                self._run = starting.enter_context(Profile(options))
                self._watching = starting.pop_all()
        except Exception as error:
            _tell(f"the profiler could not start ({expressions.describe(error)}). The cell runs without it.")

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if (run := self._run) is None:
            return
        try:
            with _reported("stopping the profiler"):
                self._watching.__exit__(kind, error, traceback)
        finally:
            if self._flags.output:
                self._shell.user_ns[self._flags.output] = run
        if self._lengths is not None and (complaint := self._lengths.complaint()):
            _tell(complaint)
        if self._recorder is not None:
            with _reported("saving the recording"):
                result = run._result
                run._finished = replace(result, notes=(*result.notes, RECORDING_NOTE))
                print(printable(self._recorder.save(result)))
        if error is not None:
            hide_profiler(error)
        elif self._flags.compare:
            try:
                self._measure(run)
            except KeyboardInterrupt:
                _tell("the measurements were interrupted. The cell had finished, and its profile is complete.")
                self._show(run)
                raise KeyboardInterrupt from None  # It still stops "Run All", without the re-run's frames.
        self._show(run)

    def _measure(self, run: Profile) -> None:
        stages: list[tuple[str, Callable[..., object]]] = []
        with _reported("working out the padding"):
            layers = run._result.layers
            if any(layer.recurrent for layer in layers):
                stages.append(("timing packed against dense", run.compare))
            if layers:
                stages.append(("timing the model at other lengths", run._calibrate))
        with ProgressBar(self._shell) as bar:
            for index, (label, measure) in enumerate(stages):
                with _reported(label):
                    measure(budget=self._flags.budget, progress=bar.stage(f"rnnprof: {label}", index, len(stages)))

    def _show(self, run: Profile) -> None:
        formatter = self._shell.display_formatter
        if formatter is not None and "text/html" in formatter.active_types:
            with _reported("drawing the panel"):
                # IPython's own formatter would turn a failure into an error output of the user's cell.
                bundle = run._repr_mimebundle_()
                data, metadata = bundle if isinstance(bundle, tuple) else (bundle, None)
                display(data, metadata=metadata, raw=True)
                return
        with _reported("writing the summary"):
            print(run)


def _recorder(shell: InteractiveShell, given: flags.MagicFlags) -> Recorder | None:
    if given.record is None:
        return None
    try:
        return Recorder(
            given.record,
            layers=given.record_layers or (),
            steps=given.record_steps or 1,
            max_bytes=int(given.record_limit * 2**20) if given.record_limit else DEFAULT_BYTES,
            namespace=shell.user_ns,
        )
    except InputError as error:
        flags.refuse(f"argument --record: {error}")


@contextmanager
def _reported(work: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _tell(f"{work} failed ({expressions.describe(error)}). The cell itself was not affected.")


def _tell(message: str) -> None:
    print(f"rnnprof: {printable(message)}", file=sys.stderr)
