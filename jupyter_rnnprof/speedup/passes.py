"""One layer's forward and backward pass in the compiled loop. Only here does a tensor become a pointer."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .library import CELLS, INSTRUCTION_SETS, TENSORS, Library, NativeCall, pack_call
from .shapes import LayerShape

Slots = Sequence[Tensor | None]


class NativeLayer(NamedTuple):
    """Its inputs are the data, the initial states and the parameters; its outputs, the data and the final states.

    The caller has checked that all tensors fit `shape`, in float32. Any strides will do.
    """

    shape: LayerShape
    library: Library
    instructions: str  # The records' layout depends on it.

    def forward(self, inputs: Sequence[Tensor], keep: bool) -> tuple[list[Tensor], Tensor | None]:
        """The outputs, and if `keep`, the records that `backward` needs."""
        inputs = [tensor.contiguous() for tensor in inputs]
        outputs = [inputs[0].new_empty(*size) for size in self.shape.outputs()]
        call = self._call(False, self._addresses(outputs, inputs))
        records = inputs[0].new_empty(call.record_floats) if keep else None
        self._run(call, records, inputs[0])
        return outputs, records

    def backward(self, inputs: Sequence[Tensor], records: Tensor, grads: Slots, wants: Sequence[bool]) -> Slots:
        """The wanted gradients of the inputs, from those of the outputs. The records are left as they are."""
        inputs = [one.contiguous() for one in inputs]
        grads = [None if one is None else one.contiguous() for one in grads]
        found = [one.new_empty(one.shape) if wanted else None for one, wanted in zip(inputs, wants, strict=True)]
        call = self._call(True, self._addresses([None] * len(grads), inputs), self._addresses(grads, found))
        self._run(call, records.contiguous(), inputs[0])
        return found

    def _addresses(self, outputs: Slots, inputs: Slots) -> list[int]:
        """In the order of `Tensors` in native/call.h, which has room for a cell state, biases and two directions."""
        found = [0 if tensor is None else tensor.data_ptr() for tensor in (*outputs, *inputs)]
        if self.shape.mode != "LSTM":
            found.insert(2, 0)
            found.insert(5, 0)
        if not self.shape.has_biases:
            found[8:8] = 0, 0
        return found + [0] * (TENSORS - len(found))

    def _call(self, backward: bool, values: list[int], gradients: Sequence[int] = (0,) * TENSORS) -> NativeCall:
        mode, batch_sizes, positions, inputs, hidden, _, directions, _ = self.shape
        sizes = CELLS.index(mode), directions, len(batch_sizes), positions, inputs, hidden, batch_sizes.buffer_info()[0]
        settings = INSTRUCTION_SETS.index(self.instructions), torch.get_num_threads(), backward
        call = NativeCall.from_buffer_copy(pack_call(*sizes, *settings, *values, *gradients, 0, 0, 0, 0))
        self.library.measure(call)
        return call

    def _run(self, call: NativeCall, records: Tensor | None, like: Tensor) -> None:
        scratch = like.new_empty(call.scratch_floats)
        call.scratch, call.records = scratch.data_ptr(), None if records is None else records.data_ptr()
        if not self.library.run(call):
            call.threads = 1
            self.library.measure(call)
            self._run(call, records, like)
