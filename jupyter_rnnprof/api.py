"""``Profile``, the object that users hold. Views are imported when asked for: a bare machine has no Jupyter."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from .advice import verdict
from .advice.option import Option
from .advice.trial import Trial, option_named, trial_of
from .diff import changes
from .distributed.folder import read_profile
from .predict import what_if
from .results import storage
from .results.batch import Evidence, SequencePadding
from .results.change import Change
from .results.comparison import Comparison
from .results.cost import Cost
from .results.decoding import Decoding
from .results.layer import Layer
from .results.leak import Leak
from .results.phase import Phase
from .results.result import Result
from .results.timing import Timing
from .support.errors import InputError
from .support.files import write_text
from .support.frames import frame_variables, stack
from .support.progress import one_bar

if TYPE_CHECKING:
    from .session import Session
    from .views.document.blocks import Document, Explorer

FilePath = str | os.PathLike[str]
_TRIAL_SECONDS = 10.0


def profile(
    *, lengths: Any = None, pad_id: int | None = None, skip: int = 0, steps: int | None = None, rerun: bool = True
) -> "Profile":
    """Watch whatever models run inside a ``with`` block, without changing them.

    Two options are for padding that nothing else reveals. ``lengths`` is one batch's lengths, a list of those with
    one for each step, or a function that gives the current batch's. ``pad_id`` is the token id of padding.

    ``skip`` leaves out that many warm-up steps, and ``steps`` stops the watching after that many more. The block runs
    to its end either way.

    Waste and predictions come from calling the model again in a child process, unless ``rerun=False``.
    """
    from .session import Session

    return Profile(Session(lengths=lengths, pad_id=pad_id, skip=skip, steps=steps, rerun=rerun))


def load(path: FilePath) -> "Profile":
    """A saved profile, or the merge of a folder with one for each rank."""
    run = of_result(read_profile(path))
    run._paths = os.fspath(path), os.path.abspath(os.path.expanduser(path))
    return run


def of_result(result: Result) -> "Profile":
    """A profile that runs nothing again."""
    return Profile(_SavedRun(result))


class _SavedRun:
    """Stands in for the session of a profile that was loaded, which has no model to measure."""

    stopped = True
    one_wait = staticmethod(one_bar)

    def __init__(self, result: Result) -> None:
        self._saved = result

    def result(self) -> Result:
        return self._saved

    to_save = checked_result = result

    def compare(self, *_: object) -> Comparison:
        return self._saved.comparison or Comparison(
            "Packed against dense was not measured before this profile was saved."
        )

    def calibrate(self) -> None:
        pass

    measure = calibrate

    def trial(self, change: Change, *_: object) -> Result:
        if not change.fused_cells and all(each.change != change for each in self._saved.trials):
            raise InputError("A loaded profile has no model to try this on. Call trial() before saving it.")
        return self._saved

    def measurer(self) -> None:
        pass

    def release(self) -> None:
        pass


def _try(
    session: "Session | _SavedRun", budget: float, option: Option | str, progress: Callable[[float], None] | None = None
) -> Trial:
    """No method of ``Profile``, since a panel's button must not keep that alive."""
    promised = option_named(session.result(), option)
    return trial_of(session.trial(promised.change, budget, progress), promised)


class Profile:
    """What one run did. Get one from ``%%rnnprof -o NAME``, ``profile()`` or ``load()``. None always means unknown."""

    _paths: tuple[str, str] | None = None  # Of a loaded one: as given, and from the root.

    def __init__(self, session: "Session | _SavedRun | None" = None) -> None:
        self._session: Session | _SavedRun = profile()._session if session is None else session

    def __enter__(self) -> Self:
        if isinstance(self._session, _SavedRun):
            raise InputError("This profile has already been used. Call rp.profile() for a new one.")
        self._session.start(id(sys._getframe(1)))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not isinstance(self._session, _SavedRun):
            self._session.stop(error)
            self._session.release_large_models(probe=error is None)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:  # By then, sys may be None.
        if not is_finalizing() and "_session" in vars(self):
            self._session.release()

    @property
    def _result(self) -> Result:
        return self._session.result()

    @property
    def forward(self) -> Cost:
        """``.macs``, ``.flops``, ``.useful_macs`` and ``.waste`` of all forward calls."""
        return self._result.forward

    @property
    def backward(self) -> Cost:
        """Likewise for the gradients that were needed."""
        return self._result.backward

    @property
    def layers(self) -> tuple[Layer, ...]:
        """In the order in which they first ran. Each has its own cost and time, so they add up to the run's."""
        return self._result.layers

    @property
    def uncounted(self) -> dict[str, int]:
        """Calls of operators that may be heavy and have no rule. If there are any, the MACs are a lower bound."""
        return dict(self._result.uncounted)

    @property
    def timing(self) -> Timing:
        """Seconds: ``.wall``, ``.forward``, ``.backward``, and ``.outside`` the model."""
        return self._result.timing

    @property
    def evidence(self) -> tuple[Evidence, ...]:
        """How the lengths were found."""
        return self._result.evidence

    @property
    def padding_share(self) -> float | None:
        """The fraction of positions that are padding, over all sequences, in the batches whose lengths are known."""
        return self._result.padding_share

    @property
    def sequences(self) -> tuple[SequencePadding, ...]:
        """The ``.name`` and ``.padding_share`` of each sequence that the models were given, as source and target."""
        return self._result.sequences

    @property
    def phases(self) -> tuple[Phase, ...]:
        """Training and validation apart: ``.training``, ``.forward``, ``.backward`` and ``.padding_share`` of each."""
        return self._result.phases

    @property
    def decoding(self) -> Decoding | None:
        """``.prefill``, ``.decode``, ``.tokens`` and ``.finished``; None unless the run generated."""
        return self._result.decoding

    @property
    def notes(self) -> tuple[str, ...]:
        """Whatever qualifies the figures, such as conflicting evidence or a failure of the profiler."""
        result = self._result
        return (
            *([f"The profiler failed: {result.failure}"] if result.failure else []),
            *(note.text for note in result.notes),
        )

    def leaks(self) -> tuple[Leak, ...] | None:
        """Where padding changes the results: () if checked and clean, None if it could not be checked."""
        check = self._session.checked_result().leak_check
        return None if check is None else check.found

    def flops(self, convention: str = "products") -> int:
        """Forward FLOPs: ``2 * macs``, or with "deepspeed" as DeepSpeed's profiler defines them."""
        if convention == "products":
            return self.forward.flops
        if convention == "deepspeed":
            return sum(layer.deepspeed_flops for layer in self.layers)
        raise InputError(f'{convention!r} is not a FLOP convention. Choose "products" or "deepspeed".')

    def compare(self, budget: float = 3.0, *, progress: Callable[[float], None] | None = None) -> Comparison:
        """Time the recurrent layers packed against dense, or any other model unpadded, in about ``budget`` seconds.

        ``progress`` is called with the fraction done. A loaded profile gives the comparison that it was saved with.
        """
        return self._session.compare(budget, progress)

    def what_if(
        self,
        lengths: Any = None,
        batch_size: int = 32,
        batching: str = "random",
        max_length: int | None = None,
        *,
        max_tokens: int | None = None,
        way: str | None = None,
    ) -> what_if.WhatIf:
        """Predict one pass over ``lengths``, by default those seen, under a batching policy.

        ``batching`` is "fixed", "random", "sorted", "bucketed" or "token-budget", whose budget is ``max_tokens``.
        ``way`` is "packed", "dense", "accelerated" or "unpadded". The first call times the model briefly.
        """
        ask = partial(what_if.what_if, batch_size=batch_size, batching=batching, max_length=max_length)
        with self._session.one_wait():
            given = what_if.lengths_for(self._result, lengths)
            if self._result.calibration is None:
                ask(self._result, given, max_tokens=max_tokens, way=way)  # Bad arguments fail before the timing.
                self._session.calibrate()
        return ask(self._result, given, max_tokens=max_tokens, way=way)

    def verdict(self, lengths: Any = None) -> verdict.Verdict:
        """What to do, with the options ranked: for the batches seen, or for ``lengths``. It measures what it lacks."""
        self._session.measure()
        return verdict.verdict(self._result, lengths)

    def trial(self, option: Option | str, *, budget: float = _TRIAL_SECONDS) -> Trial:
        """Time the cell's own rows before and after one of the verdict's options, in about ``budget`` seconds.

        The model is not changed. From then on, the verdict gives the option its measured gain.
        """
        with self._session.one_wait():
            self._session.measure()
            return _try(self._session, budget, option)

    def panel(self, lengths: Any = None) -> Any:
        """The panel as an ipywidgets widget, whose controls are traits. With ``lengths``, the sliders for those."""
        from .views.document.widget import Panel
        from .views.panel import sections

        with self._drawing(timed=lengths is not None) as result:
            if lengths is None:
                parts, text = self._document(result), str(self)
            else:
                text = repr(verdict.verdict(result, lengths))
                parts = sections.build_what_if(result, self._session.measurer(), lengths)
        return Panel(*parts, text=text)

    def _document(self, result: Result) -> "tuple[Document, Explorer | None]":
        from .views.panel import sections

        measurer = self._session.measurer()
        return sections.build(result, measurer, measurer and partial(_try, self._session, _TRIAL_SECONDS))

    @contextmanager
    def _drawing(self, *, timed: bool = False) -> Iterator[Result]:
        with self._session.one_wait() as bar:
            if timed:
                self._session.calibrate()
            result = self._session.checked_result()
            with bar.stage("drawing the panel"):
                yield result

    def diff(self, after: "Profile") -> "Difference":
        """What changed from this run to another: in all if both saw the same rows, and otherwise per step."""
        if not isinstance(after, Profile):
            raise InputError(f"diff needs another profile, not a {type(after).__name__}. Open a file with rp.load().")
        # The same relative path can have been loaded in two working directories.
        alike = self._paths and after._paths and self._paths[0] == after._paths[0]
        old, new = (run._paths[bool(alike)] if run._paths else _variable_of(run) for run in (self, after))
        return Difference(changes.diff(self._session.checked_result(), after._session.checked_result(), (old, new)))

    def metrics(self) -> dict[str, float]:
        """The headline figures as a flat dict of numbers, for an experiment tracker. Nothing is timed again.

        A figure that is unknown is left out. One that is only a lower bound has ``_at_least`` after its key.
        """
        from .views import metrics

        return metrics.metrics(self._session.checked_result())

    def save(self, path: FilePath) -> None:
        """Write versioned JSON for ``load``. The model is timed first if it has not been, for ``what_if``'s seconds."""
        self._session.calibrate()
        storage.save(self._session.to_save(), path)

    def to_html(self, path: FilePath) -> None:
        """Write the panel as one page that needs no network and no kernel."""
        from .views.document import html

        with self._drawing() as result:
            page = html.page(self._document(result)[0])
        write_text(path, page)

    def to_dataframe(self) -> Any:
        """A pandas table with a row for each layer."""
        from .views import dataframe

        return dataframe.to_dataframe(self._result)

    def to_csv(self, path: FilePath) -> None:
        """Write that table as CSV."""
        from .views import dataframe

        dataframe.write_csv(self._result, path)

    def to_trace(self, path: FilePath) -> None:
        """Write the first calls as a trace that Perfetto opens."""
        from .views import trace

        trace.write_trace(self._result, path)

    def __str__(self) -> str:
        from .views import text

        return text.summary(self._session.checked_result())

    def __repr__(self) -> str:
        return str(self) if self._session.stopped else "<Profile with no results yet>"

    def _repr_mimebundle_(self, **kwargs: Any) -> Any:
        return self.panel()._repr_mimebundle_(**kwargs)


def _variable_of(run: Profile) -> str | None:
    """What the user's code calls it. IPython's names for earlier outputs begin with an underscore."""
    frame = next(frame for frame in stack() if frame.f_globals is not globals())
    variables = [*frame_variables(frame).items(), *frame.f_globals.items()]
    return next((name for name, value in variables if value is run and not name.startswith("_")), None)


class Difference:
    """Two profiles side by side. It prints as a table, and shows in a notebook as a panel."""

    def __init__(self, found: changes.Diff) -> None:
        self._found = found

    def __repr__(self) -> str:
        from .views import diff as view

        return view.text(self._found)

    def _repr_mimebundle_(self, **kwargs: Any) -> Any:
        from .views import diff as view
        from .views.document.widget import Panel

        return Panel(view.document(self._found), text=repr(self))._repr_mimebundle_(**kwargs)
