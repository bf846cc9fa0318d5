"""Follows the outputs of each model's first padded calls, and of all its calls once its loss is found to leak."""

import weakref
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..rerun.axes import SequenceAxis
from ..results.leak import Cause
from ..support import torch_internals
from ..support.frames import stack
from ..support.places import Place, is_users
from .hooks.call_log import Operation
from .hooks.state import Args, Kwargs
from .ledger.loss_log import CellSite
from .ledger.timeline import PROFILER
from .ledger.window import StepWindow
from .losses.functions import LOSSES, averages, terms_of, values_of
from .losses.maps import PositionMap, any_feature, carried, name_of
from .losses.outputs import OutputPositions, ends_on_positions, numbered, places_padding, positions_of
from .losses.pooling import POOLS, as_reduction, column_of, pooling_change, time_axis
from .losses.uses import Reduction, ResultUses, Use
from .padding.claims import PaddingEvidence, Strength
from .padding.model_call import ModelCall

_PADDED_CALLS = 4
_UNPADDED_CALLS = 64  # Their terms count towards the share, should a later batch have padding.
_MOST_OUTPUTS = 4
_REDUCTIONS = (*POOLS, "logsumexp", "norm", "linalg_norm", "linalg_vector_norm")


class LossFollower:
    """It keeps no tensor of the user's alive."""

    def __init__(self, window: StepWindow) -> None:
        self._window = window
        self._maps: dict[int, tuple[weakref.ref[Tensor], int, PositionMap]] = {}  # By the id, with the version.
        self._calls: Counter[object] = Counter()
        self._results = ResultUses()
        self._packed: tuple[weakref.ref[Tensor], str] | None = None  # The latest first output, which may be packed.

    def __bool__(self) -> bool:
        return bool(self._maps or self._results.followed)

    def clear(self) -> None:
        self._maps.clear()
        self._results.followed.clear()

    def begin(
        self,
        model: str,
        call: ModelCall,
        work: dict[Operation, int],
        evidence: PaddingEvidence,
        tensors: list[Tensor],
        batch: SequenceAxis | None,
    ) -> None:
        """A call has returned these tensors. ``batch`` is the first one's, after any strides."""
        log = self._window.ledger.losses
        log.read()
        sequences = [one for one in evidence.axes if not one.jagged]
        sequences += [batch] if batch and all(batch.width != one.width for one in sequences) else []
        if not sequences or call.has_cache or evidence.notes or not self._is_wanted(model, call, sequences):
            return
        self._packed = (weakref.ref(tensors[0]), model)
        given = self._of(next(iter(call.tensors()), None))
        inherits = any(claim.strength is Strength.INHERITED for claim, _ in evidence.claims)
        placed = (inherits and given is not None and given.whole and given.output.placed) or places_padding(evidence)
        for place, tensor in enumerate(tensors[:_MOST_OUTPUTS]):
            if _is_plain(tensor) and tensor.dim() > 1:
                if (found := positions_of(model, tensor, sequences, evidence, not place)) is None:
                    continue
                output, places = found
                if not output.sequences:
                    log.own_width.add(model)
                output.certain &= bool(work) and ends_on_positions(next(reversed(work.items())), output, tensors)
                output.placed = placed and output.rows != output.width
                if output.sequences or evidence.known:
                    self._note(tensor, PositionMap(output, places))

    def unpacked(self, data: Tensor, tensor: Tensor, sequence: SequenceAxis, batch_first: bool) -> None:
        """The cell has padded ``data`` again."""
        with torch_internals.unobserved():
            if self._packed is not None and self._packed[0]() is data and _is_plain(tensor):
                rows, width = sequence.rows, sequence.width
                output = OutputPositions(self._packed[1], rows, width, [sequence], True, True, not batch_first)
                sizes = [*tensor.shape[:2], *[1] * (tensor.dim() - 2)]
                self._note(tensor, PositionMap(output, numbered(output, sizes, tensor.device)))

    def enters(self, module: nn.Module, call: ModelCall) -> bool:
        """Whether ``see`` is to be shown the calls inside the module, as inside a loss or an activation."""
        if not self or not self._follows(call.tensors()):
            return False
        if next(module.parameters(), None) is None:
            return True
        self._results.add(call.tensors(), Use.RESCALED if isinstance(module, nn.LayerNorm | nn.RMSNorm) else Use.KEPT)
        return False

    def through_layer(self, operands: list[Tensor], output: Any) -> bool:
        """Says whether the output has the first operand's positions, as after a linear layer."""
        self._results.add(operands, Use.KEPT)
        found = self._of(operands[0]) if operands else None
        if found is None or not _is_plain(output) or found.target:
            return False
        with torch_internals.unobserved():
            if any(one.dim() > 2 or not one.is_floating_point() for one in operands[1:]):
                return False
            places = found.places
            if output.shape[:-1] != operands[0].shape[:-1] or places.size(-1) > 1 or output.device != places.device:
                return False
            # A bias fills the positions that were masked.
            places = places if found.mask is None else torch.maximum(places, ~places)
            self._note(output, PositionMap(found.output, places, found.whole and found.mask is None))
        return True

    def see(self, func: Any, args: Args, kwargs: Kwargs, output: Any) -> None:
        """A light call has ended, in the cell or in a module without weights."""
        if not self._follows(args[0] if args and type(args[0]) in (list, tuple) else args[:3]) or isinstance(
            func, torch_internals.Overload
        ):
            return
        timeline = self._window.ledger.timeline
        timeline.begin(PROFILER)
        try:
            # The maps are not laid out as the tensors are, so torch may refuse them what it did to those.
            with torch_internals.unobserved(), suppress(RuntimeError, IndexError):
                self._results.see(func, args, kwargs, output, self._maps)
                self._see(func, args, kwargs, output)
        finally:
            timeline.end(PROFILER)

    def _see(self, func: Any, args: Args, kwargs: Kwargs, output: Any) -> None:
        name, first = name_of(func), args[0]
        if name == "setitem" or (output is first and id(first) in self._maps):
            self._written(name, func, args, kwargs)
            return
        found = next(filter(None, map(self._of, args[:3])), None)
        output = output[0] if name == "max" and isinstance(output, tuple) else output
        if found is None or not _is_plain(output) or not _are_plain(*args, *kwargs.values()):
            return
        if func in LOSSES:
            terms = terms_of(found, func, args, kwargs, self._of(first) is not None)
            if output.dim() and func is not functional.ctc_loss:
                self._note(output, terms)
            elif terms is not None:
                self._loss(name, terms, values_of(func, args, kwargs), output, *averages(func, args, kwargs))
        elif (reduction := as_reduction(name, args, kwargs, output))[0] not in _REDUCTIONS or name == "softmax":
            self._note(output, carried(found, func, args, kwargs, output, self._of))
            if name == "getitem":
                self._picked_column(found, first, args[1], output)
            elif name == "softmax" and self._of(output) is None:
                self._reduced(found, *reduction, first, output)
        else:
            self._reduced(found, *reduction, first, output)

    def _written(self, name: str, func: Any, args: Args, kwargs: Kwargs) -> None:
        """The call changed its first argument in place, or returned it as it was."""
        tensor = args[0]
        if (entry := self._maps.pop(id(tensor), None)) is None or name == "setitem":
            return
        if torch_internals.version_of(tensor) <= entry[1] + 1 and _are_plain(*args, *kwargs.values()):
            of = partial(self._of, written=(tensor, entry[2]))
            self._note(tensor, carried(entry[2], func, args, kwargs, tensor, of))

    def _reduced(self, found: PositionMap, name: str, dim: Any, tensor: Tensor, output: Tensor) -> None:
        if self._of(tensor) is None or not tensor.dim() or not isinstance(dim, int | tuple | list | None):
            return
        axes = [axis % tensor.dim() for axis in ([dim] if isinstance(dim, int) else dim or range(tensor.dim()))]
        if (rest := found.without(axes)) is not None:
            self._note(output, found if output.dim() == tensor.dim() else rest)
        elif found.target is not None and name in ("sum", "mean"):
            self._loss(name, found, tensor, output, name == "mean", output.numel() == 1)
        elif output.numel() > 1:
            self._pooled(name, POOLS.get(name) if axes == [time_axis(found)] else None, tensor, found, output)

    def _picked_column(self, found: PositionMap, tensor: Tensor, index: Any, output: Tensor) -> None:
        time = time_axis(found) if self._of(tensor) is not None else None
        if time is None or (picked := column_of(index, time, tensor.dim())) is None:
            return
        (column, others), left = picked, found.output.sequences[0].side == "left"
        found.output.looped |= column not in (0, -1)
        kept = tensor.detach()[others]
        if column == (0 if left else -1) and all(
            n in (1, m) for n, m in zip(found.places.shape, kept.shape, strict=True)
        ):
            self._pooled("column", Cause.FIRST_COLUMN if left else Cause.LAST_COLUMN, kept, found, output)

    def _loss(
        self, name: str, found: PositionMap, values: Tensor | None, output: Tensor, averaged: bool, even: bool
    ) -> None:
        places = found.places
        averaged &= places.numel() > found.output.rows  # The mean of a column divides by the rows, at any width.
        nonzero = places >= 0 if values is None else any_feature(values, places).expand(places.shape)
        tensors = [places, nonzero, *map(torch.as_tensor, (averaged, even and (found.mask is None or found.mask)))]
        if found.target is not None:
            at, values, one_feature = found.target
            tensors += [at, values.float() if values.is_floating_point() else values.long(), torch.tensor(one_feature)]
        self._add(name, Cause.LOSS, found, tensors, output)

    def _pooled(self, name: str, cause: Cause | None, tensor: Tensor, found: PositionMap, output: Tensor) -> None:
        """``cause`` is None if its change cannot be measured."""
        if sum(size > 1 for size in found.places.shape) > 1:  # Not a part of one row, nor a selection of positions.
            self._add(name, Cause.OTHER, found, [(found.places >= 0).all()])
        time = time_axis(found) if _is_padded(found.output.sequences) else None
        if cause is not None and time is not None and (changes := pooling_change(name, tensor, found, time)):
            self._add(name, cause, found, changes, output)

    def _add(
        self, name: str, cause: Cause, found: PositionMap, tensors: list[Tensor], output: Tensor | None = None
    ) -> None:
        place = next((Place.of(frame) for frame in stack() if is_users(frame.f_code.co_filename)), None)
        site, log = (
            CellSite(found.output.model, place, name, cause, found.output.time_major),
            self._window.ledger.losses,
        )
        log.add(site, found.output, tensors)
        if output is not None:
            summed = found.output if name == "sum" else None
            self._results.note(output, Reduction(cause, log.uses.setdefault(site, set()), summed))

    def _follows(self, values: Iterable[Any]) -> bool:
        return any(id(value) in self._maps or id(value) in self._results.followed for value in values)

    def _is_wanted(self, model: str, call: ModelCall, sequences: list[SequenceAxis]) -> bool:
        log, padded = self._window.ledger.losses, _is_padded(sequences)
        sites = [site for site in log.losses if site.model == model]
        key = (model, call.training, call.modes.grad, padded)  # Validation has a loss of its own.
        self._calls[key] += 1
        most = _UNPADDED_CALLS if sites and not padded else _PADDED_CALLS
        return self._calls[key] <= most or any(map(log.leaks, sites))

    def _of(self, value: Any, written: tuple[Tensor, PositionMap] | None = None) -> PositionMap | None:
        if written is not None and value is written[0]:
            return written[1]
        if (entry := self._maps.get(id(value))) is None:
            return None
        with torch_internals.functions_off():
            return entry[2] if torch_internals.version_of(value) == entry[1] else None

    def _note(self, tensor: Tensor, found: PositionMap | None) -> None:
        if found is not None and found.places.dim() == tensor.dim() > 0:
            alive = weakref.ref(tensor, partial(self._maps.pop, id(tensor)))
            self._maps[id(tensor)] = (alive, torch_internals.version_of(tensor), found)


def _is_padded(sequences: list[SequenceAxis]) -> bool:
    """By more than a position, which may be an end token that equals the pad id."""
    return any(one.lengths and min(one.lengths) + 1 < one.width for one in sequences)


def _is_plain(value: Any) -> bool:
    with torch_internals.functions_off():
        return isinstance(value, Tensor) and _are_plain(value) and value.is_floating_point() and value.numel() > 0


def _are_plain(*values: Any) -> bool:
    """Whether the tensors among them can be computed with, and later read without a wait."""
    return all(
        torch_internals.is_readable(one)
        and (one.is_cpu or (one.is_cuda and not torch.cuda.is_current_stream_capturing()))
        for one in values
        if isinstance(one, Tensor)
    )
