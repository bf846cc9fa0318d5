"""A private copy of a captured recurrent layer, run dense, packed or accelerated."""

import contextlib
import math
from collections.abc import Hashable, Iterator
from functools import cached_property
from typing import Any, assert_never

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from ..capture.ledger.recurrent_calls import RecurrentLayer
from ..results.batch import Batch
from ..results.variant import Variant
from ..speedup import kernel
from ..speedup.unpacking import quick_to_unpack
from ..support.guards import user_code
from .budget import BudgetTimer
from .packed_backward import KNOTS, GradientCost, backward_until, nodes_behind, position_slices
from .workload import TimedRun, Workload, is_ragged

_TRIAL_WIDTH = 5
_NOISE = 2**14  # Random numbers drawn; longer inputs repeat them.


def signature(layer: RecurrentLayer) -> Hashable:
    """Equal for layers that take the same time on the same batch."""
    weights = tuple((weight.shape, weight.dtype, weight.device) for weight in layer.weights)
    gradients = (tuple(layer.weights_need_grad), layer.input_needs_grad, layer.grad_enabled, layer.backward)
    options = (layer.num_layers, layer.dropout * layer.train, layer.bidirectional, layer.batch_first, layer.autocast)
    return layer.mode, weights, gradients, options


def macs_a_position(layer: RecurrentLayer) -> int:
    """Forward. Each matrix is used once for each position of each row."""
    return sum(weight.numel() for weight in layer.weights if weight.dim() == 2)


class LayerCopy:
    """The layer as a stock module with weights of its own, which on CUDA lie flat, as cuDNN wants them."""

    def __init__(self, layer: RecurrentLayer) -> None:
        self.layer = layer
        self.device, self.dtype = layer.weights[0].device, layer.weights[0].dtype
        self.gates, self.features = layer.weights[0].shape
        self.backward = layer.backward and (layer.input_needs_grad or any(layer.weights_need_grad))
        self._noise = torch.empty(0)

    @cached_property
    @user_code()  # torch builds it from the user's settings.
    def module(self) -> nn.RNNBase:
        layer = self.layer
        hidden = self.gates // {"LSTM": 4, "GRU": 3}.get(layer.mode, 1)
        options: dict[str, Any] = {"device": self.device, "dtype": self.dtype}
        if layer.mode.startswith("RNN"):
            options["nonlinearity"] = layer.mode.removeprefix("RNN_").lower()
        elif layer.weights[1].shape[1] != hidden:
            options["proj_size"] = layer.weights[1].shape[1]
        stock = {"LSTM": nn.LSTM, "GRU": nn.GRU}.get(layer.mode, nn.RNN)
        # Drawing initial weights only to overwrite them takes a large layer a good part of the budget.
        blank = type(stock.__name__, (stock,), {"reset_parameters": lambda self: None})
        with torch.inference_mode(False), torch.no_grad():
            module: nn.RNNBase = blank(
                self.features,
                hidden,
                num_layers=layer.num_layers,
                bias=layer.has_biases,
                batch_first=layer.batch_first,
                dropout=layer.dropout if layer.num_layers > 1 else 0.0,
                bidirectional=layer.bidirectional,
                **options,
            )
            for own, weight, needed in zip(module.parameters(), layer.weights, layer.weights_need_grad, strict=True):
                own.copy_(weight).requires_grad_(needed)
        return module.train(layer.train)

    @contextlib.contextmanager
    def modes(self) -> Iterator[None]:
        """The gradient and autocast modes that the layer ran in, whatever the caller's are."""
        cast = self.layer.autocast if isinstance(self.layer.autocast, torch.dtype) else None
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(self.layer.grad_enabled or self.backward),
            torch.autocast(self.device.type, cast, enabled=cast is not None, cache_enabled=False),
        ):
            yield

    def inputs(self, batch: Batch) -> Tensor:
        """Random in the padding too: a state that is fed zeros can decay into denormals, which are slow."""
        size = batch.padded_positions * self.features
        if size > len(self._noise):
            drawn = torch.randn(_NOISE, generator=torch.Generator().manual_seed(0), device="cpu")
            self._noise = drawn.to(self.device, self.dtype).repeat(size // _NOISE + 1)
        rows = len(batch.lengths)
        shape = (rows, batch.width) if self.layer.batch_first else (batch.width, rows)
        return self._noise[:size].view(*shape, self.features).detach().requires_grad_(self.layer.input_needs_grad)

    def run(self, variant: Variant, inputs: Tensor, lengths: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        """Padded outputs and final states, from padded inputs with their rows in any order."""
        assert variant is not Variant.UNPADDED, "That is a variant of the whole model."
        if variant is Variant.DENSE:
            outputs, state = self.module(inputs, state)
            return outputs, state
        first = self.layer.batch_first
        packed = pack_padded_sequence(inputs, lengths, batch_first=first, enforce_sorted=False)
        if variant is Variant.PACKED:
            packed, state = self.module(packed, state)
        elif variant is Variant.ACCELERATED:
            data, *finals = kernel.packed_rnn(*self._arguments(packed.data, packed.batch_sizes))
            packed = PackedSequence._make((data, quick_to_unpack(data, packed.batch_sizes), *packed[2:]))
            finals = [final.index_select(1, packed.unsorted_indices) for final in finals]  # type: ignore[arg-type]
            state = tuple(finals) if len(finals) > 1 else finals[0]
        else:
            assert_never(variant)
        return pad_packed_sequence(packed, batch_first=first, total_length=inputs.shape[first])[0], state

    @user_code(only=RuntimeError)
    def accelerates(self, batch: Batch) -> bool:
        """Whether ``accelerate`` would do anything but run the stock kernel on this batch."""
        with self.modes():
            ended = torch.tensor(batch.lengths, device="cpu").bincount().cumsum(0)[:-1]
            data = torch.empty(batch.real_positions, self.features, device=self.device, dtype=self.dtype)
            data.requires_grad_(self.layer.input_needs_grad)
            return kernel.plan(*self._arguments(data, len(batch.lengths) - ended)).strategy != "stock"

    def _arguments(self, data: Tensor, batch_sizes: Tensor) -> tuple[Any, ...]:
        module, layer = self.module, self.layer
        shape = (layer.num_layers * (1 + layer.bidirectional), int(batch_sizes[0]))
        hidden = data.new_zeros(*shape, module.proj_size or module.hidden_size)
        state = (hidden, data.new_zeros(*shape, module.hidden_size)) if layer.mode == "LSTM" else hidden
        options = (layer.has_biases, layer.num_layers, module.dropout, layer.train, layer.bidirectional)
        return layer.mode, data, batch_sizes, state, list(module.parameters()), *options

    @cached_property
    def sliced(self) -> dict[bool, int]:
        """How many full-size gradients the stock packed backward makes a position, by whether the batch is ragged."""
        if self.device.type != "cpu" or not self.backward:
            return {False: 0, True: 0}
        slices = {
            ragged: position_slices(self._trial(Variant.PACKED, ragged), _TRIAL_WIDTH) for ragged in (False, True)
        }
        return {ragged: len(found) // _TRIAL_WIDTH for ragged, found in slices.items()}

    @cached_property
    def loses_fused_kernel(self) -> bool:
        """Whether dense batches run in oneDNN and ragged packed ones do not."""
        if self.device.type != "cpu":
            return False
        dense, packed = (
            any("Mkldnn" in node.name() for node in nodes_behind(self._trial(variant, True, force_graph=True)))
            for variant in (Variant.DENSE, Variant.PACKED)
        )
        return dense and not packed

    @user_code(only=RuntimeError)
    def _trial(self, variant: Variant, ragged: bool, force_graph: bool = False) -> Tensor:
        """A tiny run, whose autograd graph shows what this version of torch does."""
        batch = Batch((_TRIAL_WIDTH - ragged, _TRIAL_WIDTH), _TRIAL_WIDTH)
        with self.modes(), torch.enable_grad():
            inputs = self.inputs(batch).requires_grad_(force_graph or self.layer.input_needs_grad)
            return self.run(variant, inputs, torch.tensor(batch.lengths, device="cpu"))[0]


class LayerWorkload(Workload):
    """One layer in one variant: packing, the layer, unpacking, and backward if the run had one."""

    stoppable = True

    def __init__(self, copy: LayerCopy, variant: Variant, timer: BudgetTimer, gradient_cost: GradientCost) -> None:
        self.copy, self.variant = copy, variant
        self._timer, self._gradient_cost = timer, gradient_cost
        self._slices: dict[Batch, int] = {}

    @user_code(only=RuntimeError)
    def time(self, batch: Batch, limit: float = math.inf) -> TimedRun:
        copy, timer = self.copy, self._timer
        deadline = timer.now() + limit
        # Its estimate has been seen to fall short by a factor of five, when the allocator changed its habits.
        watched = 10 * self.gradient_seconds(batch) > limit
        with copy.modes():
            inputs, lengths = copy.inputs(batch), torch.tensor(batch.lengths, device="cpu")
            copy.module.zero_grad()
            unfinished = []

            def step() -> None:
                outputs = copy.run(self.variant, inputs, lengths)[0]
                if watched:
                    unfinished.append(outputs.sum())
                elif copy.backward:
                    outputs.sum().backward()

            seconds = timer.time(step, copy.device)
            if not unfinished:
                return TimedRun(seconds)
            backward = backward_until(unfinished.pop(), max(batch.lengths), timer, deadline)
            return TimedRun(seconds + backward.seconds, backward.finished)

    def work(self, batch: Batch) -> float:
        if not self.variant.skips_padding:
            return batch.padded_positions
        # Arithmetic follows the real positions, and overheads follow the longest row.
        return (batch.real_positions + len(batch.lengths) * max(batch.lengths)) / 2

    def gradient_seconds(self, batch: Batch) -> float:
        if batch not in self._slices:
            slices = self.copy.sliced[is_ragged(batch)] if self.variant.skips_padding else 0
            self._slices[batch] = (
                0 if slices and self.variant is Variant.ACCELERATED and self.copy.accelerates(batch) else slices
            )
        slices = self._slices[batch]
        return slices * max(batch.lengths) * self.one_gradient(batch.real_positions) if slices else 0.0

    def one_gradient(self, real_positions: float) -> float:
        """The seconds that one position's full-size gradient takes, in one layer and direction."""
        return self._gradient_cost.seconds(real_positions * self._gate_bytes)

    def gradient_knots(self) -> list[float]:
        """The numbers of real positions between which the cost of a gradient, for each position, changes linearly."""
        return [size / self._gate_bytes for size in KNOTS]

    @property
    def _gate_bytes(self) -> int:
        cast = self.copy.layer.autocast
        return self.copy.gates * (cast if isinstance(cast, torch.dtype) else self.copy.dtype).itemsize
