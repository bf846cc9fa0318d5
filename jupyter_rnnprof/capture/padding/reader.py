"""Reads the lengths of each outermost call, with what the user gave and what earlier calls have shown."""

import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch

from ...rerun.axes import Rows, SequenceAxis
from ...rules.work import Extent, Grid, Packed
from ...support import torch_internals
from ..hooks.call_log import CallLog
from ..naming.layers import LayerId
from .candidates import CallContext
from .claims import Axes, PaddingEvidence
from .evidence import read
from .history import ModelHistory, StrideHistory
from .model_call import ModelCall, is_time_major


class LengthsReader:
    def __init__(self, pad_id: int | None) -> None:
        self._pad_id = pad_id
        self._histories: dict[LayerId, ModelHistory] = {}
        self._strides = StrideHistory()

    def read(
        self,
        layer: LayerId,
        call: ModelCall,
        call_log: CallLog,
        origins: list[SequenceAxis | None],
        offers: Sequence[Rows | None],
        fills: dict[str, tuple[int, Axes]],
        outputs: set[int],
    ) -> PaddingEvidence:
        """``origins`` are the batches that the call's tensors came from, and ``fills`` the pad ids found so far.

        ``offers`` are the given lengths that may be this call's. There are several while its step is in doubt.
        """
        tensors = call.tensors()
        if any(tensor.is_cuda for tensor in tensors) and torch.cuda.is_current_stream_capturing():
            return PaddingEvidence()
        call.wait_for_copies()
        if layer not in self._histories:
            self._histories[layer] = ModelHistory(is_time_major(call.module))
        history = self._histories[layer]
        grids = dict.fromkeys(extent for _, extent, _ in call_log.operations if isinstance(extent, Grid))
        strides = [one for grid in grids for one in grid.strides]
        calls: Counter[tuple[LayerId, int | None]] = Counter()
        for (inner, extent, _), times in call_log.operations.items():
            calls[inner, _positions(extent)] += times
        context = CallContext(
            call_log.clues,
            {positions for _, positions in calls if positions},
            {(positions, times) for (_, positions), times in calls.items() if times > 1},
            {size for grid in grids if not grid.strides for size in grid.sizes if grid.sizes.count(size) > 1},
            history,
            self._strides,
            call.uses,
            call.has_cache,
            None,
            self._pad_id,
            {id(tensor): batch for tensor, batch in zip(tensors, origins, strict=True) if batch},
            fills,
            {torch_internals.storage_of(tensor) for tensor in tensors},
            [tensor.numel() for tensor in tensors if not tensor.is_floating_point()],
            outputs,
        )
        readings = [read(call.leaves, context if given is None else replace(context, given=given)) for given in offers]
        if len(readings) == 1:
            history.layout = _layout(readings[0])
        # Another step's lengths may fit nothing, contradict a mask, or fit only an axis that holds no positions.
        evidence = max(readings, key=lambda one: (_layout(one) == history.layout, one.known, not one.notes))
        history.tensors = [weakref.ref(tensor) for tensor in tensors]
        if strides and evidence.known:
            self._strides.note(evidence.axes[0], strides)
        return evidence


def _positions(extent: Extent) -> int | None:
    """How many shared an operator's cost, if those are all that it was given. -1 if they were packed."""
    if isinstance(extent, Grid):
        keeps_width = len(extent.strides) == 1 and extent.strides[0].width == extent.sizes[0]
        return extent.count * extent.sizes[0] if keeps_width else None
    return -1 if isinstance(extent, Packed) else extent


def _layout(evidence: PaddingEvidence) -> object:
    return [axes for _, axes in evidence.anchors], [axis.source for axis in evidence.axes]
