"""The whole model as a workload, and its recurrent layers as workloads that take the model's batches."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import torch

from ..analysis.whole_model import ModelChange, Prepare
from ..capture.ledger.recurrent_calls import RecurrentLayer
from ..results.batch import Batch
from ..results.variant import Variant
from ..support.guards import user_code
from .budget import BudgetTimer
from .layer_workload import LayerCopy, LayerWorkload, macs_a_position, signature
from .packed_backward import GradientCost
from .workload import TimedRun, Workload, resized


@dataclass(frozen=True)
class PlacedLayer:
    """A recurrent layer, and how its batch follows from the model's."""

    copy: LayerCopy
    stretch: float  # Its positions for each of the model's: below 1 after a stride.
    calls: float  # For each of the model's batches.

    def batch(self, batch: Batch) -> Batch:
        return resized(batch, max(1, round(batch.width * self.stretch)))


def place(
    layers: Sequence[RecurrentLayer], batches: Sequence[Batch], training: bool
) -> tuple[Variant | None, list[PlacedLayer]]:
    """The variant that the model is written in, and its layers of that variant whose rows are the model's rows.

    Any others, such as a layer over each word's characters or a decoder's single positions, count as part of the rest.
    """
    calls: Counter[str] = Counter()
    chosen: dict[str, RecurrentLayer] = {}
    for layer in sorted(layers, key=lambda layer: (layer.backward == training, layer.count)):
        calls[layer.name] += layer.count
        chosen[layer.name] = layer
    rows = fmean(len(batch.lengths) for batch in batches)
    length = sum(batch.real_positions for batch in batches) / sum(len(batch.lengths) for batch in batches)
    found: dict[tuple[Variant, Hashable, float], list[RecurrentLayer]] = defaultdict(list)
    for layer in chosen.values():
        known = [call.lengths for call in layer.calls if call.lengths]
        if known and length and abs(fmean(map(len, known)) / rows - 1) < 0.25 and max(map(max, known)) > 1:
            stretch = sum(map(sum, known)) / sum(map(len, known)) / length
            # The layer's calls are a sample of the batches, so a ratio near 1 is 1.
            found[layer.written, signature(layer), 1.0 if abs(stretch - 1) < 0.15 else stretch].append(layer)
    placed: dict[Variant, list[PlacedLayer]] = defaultdict(list)
    for (written, _, stretch), alike in found.items():
        each = sum(max(1, round(calls[layer.name] / len(batches))) for layer in alike)
        placed[written].append(PlacedLayer(LayerCopy(alike[0]), stretch, each))
    if not placed:
        return None, []
    return max(
        placed.items(), key=lambda pair: sum(macs_a_position(p.copy.layer) * p.stretch * p.calls for p in pair[1])
    )


class LayersWorkload(Workload):
    """All the placed layers in one variant."""

    def __init__(
        self, placed: Sequence[PlacedLayer], variant: Variant, timer: BudgetTimer, gradient_cost: GradientCost
    ) -> None:
        self.variant = variant
        self._layers = [(each, LayerWorkload(each.copy, variant, timer, gradient_cost)) for each in placed]
        self.stoppable = len(placed) == 1

    def time(self, batch: Batch, limit: float = math.inf) -> TimedRun:
        runs = [(each.calls, layer.time(each.batch(batch), limit / len(self._layers))) for each, layer in self._layers]
        return TimedRun(sum(calls * run.seconds for calls, run in runs), all(run.finished for _, run in runs))

    def work(self, batch: Batch) -> float:
        return self._layers[0][1].work(batch)

    def gradient_seconds(self, batch: Batch) -> float:
        return sum(each.calls * layer.gradient_seconds(each.batch(batch)) for each, layer in self._layers)

    def accelerates(self, batches: Sequence[Batch]) -> bool:
        return any(each.copy.accelerates(each.batch(batch)) for each, _ in self._layers for batch in batches)

    def gradient_curve(self) -> tuple[tuple[float, float, float], ...]:
        """``gradient_seconds`` in the form that a ``Fit`` stores."""
        layers = [
            (each, layer) for each, layer in self._layers if self.variant is Variant.PACKED and each.copy.sliced[True]
        ]
        if not layers:
            return ()
        knots = np.array([positions / each.stretch for each, layer in layers for positions in layer.gradient_knots()])
        curve = []
        for positions in np.unique(knots).tolist():
            even, ragged = (
                sum(
                    each.calls * each.copy.sliced[kind] * each.stretch * layer.one_gradient(positions * each.stretch)
                    for each, layer in layers
                )
                for kind in (False, True)
            )
            curve.append((positions, even / positions, ragged / positions))
        return tuple(curve)


class ModelWorkload(Workload):
    """The whole model, as written or after a ``change`` such as ``unpad``."""

    linear = False

    def __init__(
        self,
        prepare: Prepare,
        device: torch.device,
        shortest: int,
        timer: BudgetTimer,
        layers: LayersWorkload | None,
        change: ModelChange | None = None,
    ) -> None:
        self._change = change
        self._prepare, self._device, self._timer, self._layers = prepare, device, timer, layers
        self.shortest = max(1, shortest)

    @user_code(only=RuntimeError)
    def time(self, batch: Batch, limit: float = math.inf) -> TimedRun:
        return TimedRun(self._timer.time(self._prepare(batch, self._change), self._device))

    def work(self, batch: Batch) -> float:
        return self._layers.work(batch) if self._layers else batch.padded_positions

    def gradient_seconds(self, batch: Batch) -> float:
        return self._layers.gradient_seconds(batch) if self._layers else 0.0
