"""Reads the first steps that each place in the user's code makes, and says what feeds them."""

import weakref
from collections import Counter, deque
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from ...rerun.axes import SequenceAxis
from ...results.loop import RecurrentInput, SeenLoader, UserLoop, Variable, root_of
from ...support import torch_internals
from ...support.frames import frame_variables, stack
from ...support.nesting import tensors_in
from ..hooks.arguments import parameter_names
from ..hooks.call_log import BatchClues, Operation
from ..hooks.installation import Hooks
from ..ledger.steps import StepLog
from ..ledger.timeline import PROFILER
from ..ledger.window import StepWindow
from ..naming.layers import LayerId, LayerNames
from ..naming.variables import attributes_of
from ..padding.model_call import ModelCall
from . import loaders
from .call_site import CallSite, reads_batch_size, sizes_written
from .cutting import padded_groups
from .fields import BatchField, best_source, fields_of, grouping_source, tuple_kind
from .frameworks import is_tokenizer, with_framework
from .lists import batch_list_in, slices_in
from .optimizers import OptimizerLog
from .row_order import keeps_batches
from .scope import Scope, function_of, is_a

_MOST_PLACES = 16
_MOST_TRIES = 4  # Steps in which to find a batch with padding.
_MOST_CALLS = 16  # Of one step.
_FEW_BATCHES = 8  # For each call of a pipeline. Sorting so few gives less than sorting all.
_MOST_AHEAD = 64  # Batches that a framework draws before the first of them is run.
_MOST_MEASURED = 96  # Batches in all, since a cell may make a new loader for every step.


@dataclass(eq=False)
class _Draws:
    """The batches that one loader has given."""

    seen: SeenLoader
    rows: int | None
    iterator: weakref.ref[Any]
    batches: deque[list[BatchField]] = field(default_factory=lambda: deque(maxlen=_MOST_AHEAD))
    left: int = _MOST_AHEAD  # How many more to measure.


@dataclass(eq=False)
class _Feed:
    """The steps that one place in the user's code makes."""

    step: StepLog  # The last that was read.
    draws: _Draws | None
    training: bool
    loop: UserLoop = field(default_factory=UserLoop)
    calls: list[tuple[LayerId, tuple[str, ...], list[BatchField]]] = field(default_factory=list)  # Of that step.
    tries: int = 0  # Steps that have been read. Those of the warm-up show no lengths.
    saw_padding: bool = False


class UserLoopReader:
    """After a place's first batch with padding, its steps cost a look-up each."""

    def __init__(self, hooks: Hooks, window: StepWindow, names: LayerNames, home: int | None) -> None:
        self._hooks, self._window, self._names, self._home = hooks, window, names, home
        self._loaders: weakref.WeakKeyDictionary[Any, _Draws] = weakref.WeakKeyDictionary()  # By iterator.
        self._drawn: dict[_Draws, None] = {}  # Since the last step began.
        self._left = _MOST_MEASURED
        self._step: StepLog | None = None
        self._feeds: dict[Hashable, _Feed] = {}
        self._sought: set[LayerId] = set()  # The layers whose variables have been looked for.
        self._models: dict[str, Variable] = {}
        self._optimizers, self._optimizer_names = OptimizerLog(names), list[Variable | None]()

    def install(self) -> None:
        loaders.overhear_sizes(self._hooks.cleanup)
        self._hooks.cleanup.enter_context(register_optimizer_step_post_hook(self._after_optimizer))

    def drew(self) -> None:
        """A loader's iterator is about to return a batch."""
        frame = next((one for one in islice(stack(), 32) if one.f_code is torch_internals.NEXT_BATCH), None)
        variables = frame_variables(frame) if frame else {}
        if "data" not in variables:
            return
        iterator = variables["self"]
        if (draws := self._loaders.get(iterator)) is None:
            draws = self._loaders[iterator] = _Draws(*loaders.describe(iterator), weakref.ref(iterator))
        if len(self._drawn) < _MOST_PLACES:
            self._drawn[draws] = None
        if draws.left and self._left:
            spent = not self._window.is_warming_up
            draws.left, self._left = draws.left - spent, self._left - spent
            draws.seen = replace(draws.seen, tuple_kind=tuple_kind(variables["data"]))
            with self._aside():
                draws.batches.append(fields_of([("", variables["data"])]))

    def called(
        self,
        layer: LayerId,
        call: ModelCall,
        output: Any,
        work: Mapping[Operation, int],
        clues: BatchClues,
        axes: list[SequenceAxis],
    ) -> None:
        """An outermost call has ended. It did this ``work``, and ``axes`` are its sequences."""
        step = self._window.steps.current
        if step is None:
            return
        if step is not self._step:
            self._begin(step, call.training)
        feed = self._feeds.get(step.site)
        if feed is None or feed.step is not step or not feed.tries or len(feed.calls) >= _MOST_CALLS:
            return
        with self._aside():
            scope = Scope(self._names.namespace, self._home)
            if layer not in self._sought:
                self._name_models(layer, scope)
            if feed.tries == 1 and not feed.calls:
                self._read_setting(feed, scope)
            makes_graph = feed.loop.makes_graph or any(one.requires_grad for one in tensors_in(output))
            feed.loop = replace(feed.loop, makes_graph=makes_graph)
            # Features are dear to measure, and serve only a recurrent layer in this very call.
            is_recurrent = any(one.gates for one, _, _ in work)
            fields = fields_of(pair for pair in call.arguments.items() if is_recurrent or not _is_features(pair[1]))
            feed.calls.append((layer, parameter_names(call.module), fields))
            known = [axis for axis in axes if axis.lengths and not axis.jagged]
            site = CallSite(scope) if known and scope.users else None
            if known and known[0] is axes[0] and not known[0].computed and not feed.saw_padding:
                self._read_batch(feed, scope, site, known)
            self._read_recurrent(
                feed, site, scope, work, [one for one in known if (one.rows, one.width) in clues.shapes]
            )

    def loops(self) -> dict[bool, UserLoop]:
        """For the steps with a backward, and for those without. Call it once the ledger is closed."""
        ledger = self._window.ledger
        work: dict[bool, Counter[Hashable]] = {False: Counter(), True: Counter()}
        for step in ledger.steps:
            if step.site in self._feeds:
                work[step.whole.backward][step.site] += step.macs
        main = {mode: self._feeds[max(sites, key=sites.__getitem__)].loop for mode, sites in work.items() if sites}
        unstepped = self._optimizers.unstepped(ledger.groups.values())
        return {
            mode: replace(
                main.get(mode, UserLoop()),
                unstepped=unstepped,
                models=self._models,
                optimizer=self._optimizer_names[0] if len(self._optimizer_names) == 1 else None,
                can_fuse=self._optimizers.can_fuse,
                validates_in_eval=all(self._feeds[site].training is each for each in work for site in work[each]),
            )
            for mode in work
        }

    @contextmanager
    def _aside(self) -> Iterator[None]:
        timeline = self._window.ledger.timeline
        timeline.begin(PROFILER)
        try:
            with torch_internals.unobserved():
                yield
        finally:
            timeline.end(PROFILER)

    def _after_optimizer(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if self._hooks.state.active and self._hooks.stack.is_ours() and self._optimizers.is_new(optimizer):
            with self._hooks.state.guard, self._aside():
                scope = Scope(self._names.namespace, self._home)
                self._optimizers.add(optimizer, scope)
                self._optimizer_names.append(scope.name_of(optimizer))

    def _begin(self, step: StepLog, training: bool) -> None:
        """A loader that was only peeked at has lost its iterator by now. Of two that go on, neither is the one."""
        drawn = [draws for draws in self._drawn if draws.iterator() is not None] or list(self._drawn)
        self._step, self._drawn = step, {}
        feed = self._feeds.get(step.site)
        if feed is None and len(self._feeds) < _MOST_PLACES:
            feed = self._feeds[step.site] = _Feed(step, drawn[0] if len(drawn) == 1 else None, training)
        if feed is not None and feed.draws is not None:
            for draws in drawn:
                feed.loop = feed.loop if draws is feed.draws else _fed_again(feed.loop, draws)
        if feed is not None and not feed.saw_padding and feed.tries < _MOST_TRIES:
            feed.step, feed.calls, feed.tries = step, [], feed.tries + (not self._window.is_warming_up)
            feed.draws = drawn[0] if feed.draws and len(drawn) == 1 else feed.draws
        else:
            for draws in drawn:
                draws.left = 0
                draws.batches.clear()

    def _name_models(self, called: LayerId, scope: Scope) -> None:
        self._sought.update([called, *self._names.layer_ids()])
        for variable, value, _ in scope.named:
            if issubclass(type(value), nn.Module) and "_modules" in attributes_of(value):
                inner, path = torch_internals.unwrapped(value), variable.path
                if inner is not value:
                    path += next((f".{key}" for key, part in value.named_modules() if part is inner), "")
                if (layer := self._names.known(inner)) is not None:
                    self._models.setdefault(layer.name, replace(variable, path=path))

    def _read_setting(self, feed: _Feed, scope: Scope) -> None:
        """What no batch's values are needed for."""
        loop, iterator = UserLoop(tokenizer=scope.find(is_tokenizer)), feed.draws and feed.draws.iterator()
        own = attributes_of(iterator)
        if feed.draws is not None:
            seen = loaders.named(feed.draws.seen, own["_index_sampler"], scope) if own else feed.draws.seen
            loop = replace(
                loop, dataset_rows=feed.draws.rows, loader=replace(seen, size_is_read=reads_batch_size(scope))
            )
        loop = with_framework(loop, scope, own.get("_dataset"), feed.training)
        has_cycle = scope.find(lambda value: is_a(value, "OneCycleLR")) is not None
        feed.loop = replace(loop, keeps_batches=keeps_batches(scope, loop, own), fixed_steps=has_cycle)

    def _read_batch(self, feed: _Feed, scope: Scope, site: CallSite | None, axes: list[SequenceAxis]) -> None:
        loop, first = feed.loop, axes[0]
        feed.saw_padding = min(first.lengths or ()) < first.width
        sizes, has_tokenizer = sizes_written(scope), loop.tokenizer is not None
        loop = replace(loop, fixed_rows=first.rows in sizes, fixed_width=first.width in sizes)
        if feed.draws is not None and loop.loader is not None:
            batches = feed.draws.batches
            fields = next((one for one in batches if best_source(one, first)), batches[0] if batches else [])
            lengths = grouping_source(fields, first, has_tokenizer)
            loop = replace(loop, loader=replace(loop.loader, lengths=lengths, padded=padded_groups(fields, axes)))
            if first.rows > (feed.draws.seen.batch_size or first.rows):  # Its items are not the model's rows.
                loop = replace(loop, dataset_rows=None)
        if loop.loader is None or loop.pipeline is not None:
            loop = replace(loop, slices=slices_in(scope, first, has_tokenizer, feed.training))
        if loop.slices is not None:
            loop = replace(loop, keeps_batches=keeps_batches(scope, loop, {}))
        if loop.loader is None and loop.slices is None:
            loop = replace(loop, batch_list=batch_list_in(scope, axes, has_tokenizer))
        if site is not None:
            loop = replace(loop, padded=site.padded(axes), caller=function_of(site.frame))
        feed.loop = loop

    def _read_recurrent(
        self, feed: _Feed, site: CallSite | None, scope: Scope, work: Mapping[Operation, int], axes: list[SequenceAxis]
    ) -> None:
        """For each stock recurrent layer that ran once, over just the positions of one padded sequence."""
        ran = Counter[LayerId]()
        for (layer, _, _), times in work.items():
            ran[layer] += times if layer.gates else 0
        modules = self._names.modules() if +ran else {}
        for layer, extent, _ in work:
            fitting = [axis for axis in axes if axis.rows * axis.width == extent and not axis.packed]
            if ran[layer] != 1 or len(fitting) != 1 or not is_a(modules.get(layer), "RNNBase", "torch"):
                continue
            if (found := _recurrent_input(feed, site, scope, fitting[0])) is not None:
                feed.loop = replace(feed.loop, recurrent=feed.loop.recurrent | {layer.name: found})


def _is_features(value: Any) -> bool:
    return type(value) is Tensor and value.dim() > 2 and value.is_floating_point()


def _fed_again(loop: UserLoop, draws: _Draws) -> UserLoop:
    """A new pass has begun. If it is a pipeline's, it may well be over other rows."""
    if loop.pipeline is None:
        return loop if draws.rows == loop.dataset_rows else replace(loop, dataset_rows=None)
    has_few = (draws.rows or 0) < _FEW_BATCHES * (draws.seen.batch_size or 1)
    return replace(loop, dataset_rows=None, pipeline=replace(loop.pipeline, inputs=None) if has_few else loop.pipeline)


def _recurrent_input(feed: _Feed, site: CallSite | None, scope: Scope, axis: SequenceAxis) -> RecurrentInput | None:
    """An argument of this call or of an earlier one in the step; failing those, a variable of the notebook."""
    if min(axis.lengths or ()) == axis.width:
        return None
    offers = []
    for layer, parameters, fields in reversed(feed.calls):
        if found := best_source(fields, axis, exact=True):
            name = root_of(found[0].path)
            position = parameters.index(name) if name in parameters else None
            if name != "args":
                offers.append(RecurrentInput(replace(found[0], side=axis.side), layer.name, position))
    if site is not None and (found := best_source(site.fields, axis, exact=True)):
        name = root_of(found[0].path)
        if not scope.variable(name, site.frame).made_in:
            offers.append(RecurrentInput(replace(found[0], side=axis.side)))
    # A layer's output may end in zeros by chance, or no longer once it has been trained.
    return min(offers, key=lambda one: (one.module is None, one.lengths.dims > 2), default=None)
