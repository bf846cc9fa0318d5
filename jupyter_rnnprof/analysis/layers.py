"""Gathers what the groups say about each layer into its result."""

from collections.abc import Iterable

from ..capture.ledger.ledger import LayerStats, Ledger
from ..capture.ledger.timeline import Timeline
from ..capture.naming.layers import LayerId
from ..results.cost import Cost, total_cost
from ..results.formula import Formula
from ..results.layer import Layer
from .figures import GroupAnalysis, LayerAnalysis

_SEQUENCE_LAYERS = ("RNN", "GRU", "LSTM")


def build_layers(ledger: Ledger, analyses: list[GroupAnalysis], main: list[GroupAnalysis]) -> tuple[Layer, ...]:
    """In the order in which they first ran."""
    # The formula, shape and memory shown are those of the busiest group of the main mode.
    ranked = sorted(analyses, key=lambda one: (one in main, len(one.group.entries)), reverse=True)
    forward = {layer: _cost(layer, ranked, False) for layer in ledger.stats}
    inside = dict.fromkeys(ledger.stats, 0)
    for layer, cost in forward.items():
        for holder in _line(layer):
            if holder in inside:
                inside[holder] += cost.macs
    parameters = dict.fromkeys(ledger.stats, 0)
    for layer in ledger.names.layer_ids():
        # A sublayer that never ran on its own, as under a fused kernel, lends its weights to the layer that did.
        nearest = next((one for one in _line(layer) if one in parameters), None)
        if nearest is not None:
            parameters[nearest] += layer.parameters
    backward = ledger.timeline.backward.by_layer() if ledger.timeline.whole else None
    return tuple(
        _layer(layer, stats, ledger, ranked, forward[layer], inside[layer], parameters[layer], backward)
        for layer, stats in ledger.stats.items()
    )


def _line(layer: LayerId | None) -> Iterable[LayerId]:
    while layer is not None:
        yield layer
        layer = layer.parent


def _cost(layer: LayerId, analyses: list[GroupAnalysis], backward: bool) -> Cost:
    costs = []
    for analysis in analyses:
        if (tally := analysis.group.tallies.get(layer)) is not None:
            figures = analysis.layers[layer]
            macs, useful = (tally.backward, figures.useful_backward) if backward else (tally.forward, figures.useful)
            costs.append(Cost(macs, useful if macs else 0))
    return total_cost(costs)


def _layer(
    layer: LayerId,
    stats: LayerStats,
    ledger: Ledger,
    ranked: list[GroupAnalysis],
    forward: Cost,
    inside: int,
    parameters: int,
    backward_times: dict[LayerId, float] | None,
) -> Layer:
    found = [(analysis, analysis.layers[layer]) for analysis in ranked if layer in analysis.layers]
    figures = found[0][1] if found else LayerAnalysis()
    total = ledger.timeline.totals.get(layer)
    timed = total is not None and layer not in ledger.timeline.untimed
    extra, saved = stats.extra_flops, stats.saved_macs
    scripted_rnn = layer.scripted and layer.kind in _SEQUENCE_LAYERS
    if layer.gates is not None and (layer.scripted or not extra):  # TorchScript shows only its products.
        extra = forward.macs // layer.gates[0] * layer.gates[1]
    if scripted_rnn and saved is None:
        saved = _saved_by_formula(found)
    unpadded = any(analysis.group.unpadded for analysis, _ in found)  # Its formula is the padded model's.
    formula = Formula() if not forward.macs else None if unpadded else figures.forward
    backward = _cost(layer, ranked, True)
    return Layer(
        name=layer.name,
        kind=layer.kind,
        calls=stats.calls,
        parameters=parameters,
        forward=forward,
        backward=backward,
        seconds=total.seconds if total and timed else None,
        seconds_error=total.error if total and timed else None,
        formula=None if formula is None else str(formula),
        input_shape=stats.input_shape,
        output_shape=stats.output_shape,
        shape=_symbolic(figures.dimensions),
        total_macs=inside,
        recomputed_macs=stats.recomputed_macs,
        recurrent=stats.recurrent or scripted_rnn,
        packed=saved is not None,
        saved_macs=saved,
        accelerated=stats.accelerated,
        deepspeed_flops=forward.flops + extra,
        activation_bytes=figures.kept_bytes,
        activation_padding_bytes=figures.kept_padding_bytes,
        backward_seconds=_backward_seconds(layer, backward, ledger.timeline, backward_times),
    )


def _backward_seconds(
    layer: LayerId, work: Cost, timeline: Timeline, times: dict[LayerId, float] | None
) -> float | None:
    if times is None or layer in timeline.untimed or layer in timeline.backward.hidden:
        return None
    return times.get(layer, None if work.macs else 0.0)  # Work with no node of its own was done in another layer's.


def _saved_by_formula(found: list[tuple[GroupAnalysis, LayerAnalysis]]) -> int | None:
    """TorchScript hides the packed call, but a cost in real positions gives it away."""
    saved = 0
    for analysis, figures in found:
        formula, shapes = figures.forward, analysis.shapes
        if formula is None or shapes is None or {factor.size for factor in formula.factors} != {"L"}:
            return None
        saved += formula.total(shapes.filled()) - formula.total(shapes)
    return saved if found else None


def _symbolic(dimensions: list[Formula | None] | None) -> str | None:
    if dimensions is None:
        return None
    sizes = ["?" if size is None else str(size) for size in dimensions]
    bare = [
        size[1:-1] if size.startswith("((") and size.endswith(")") and len(d.terms) == 1 else size
        for size, d in zip(sizes, (d or Formula() for d in dimensions), strict=True)
    ]
    return f"({', '.join(bare)}{',' if len(bare) == 1 else ''})"
