"""The tables with a row for each layer. A column that no layer has anything for is left out."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import attrgetter

from ...results.layer import Layer
from ...results.result import Result
from ...support import formatting
from ..document.blocks import Column, Field, Table
from ..layer_groups import FEW_LAYERS, LayerGroup, by_role, heaviest
from . import layer_fields as fields
from . import layer_tree
from .layer_tree import LayerColumn, Weight

_SYMBOLS = (
    "B is the number of rows, T the padded width, M the longest row, L the rows' lengths, N their sum and Q the sum "
    "of their squares. A second sequence has T2, N2 and so on."
)
_FORWARD, _WASTE, _FORWARD_TIME, _BACKWARD_TIME = "Forward", "Waste", "Forward time", "Backward time"
_SHARE, _TYPE, _CALLS, _PARAMETERS = "Share of time", "Type", "Calls", "Params"
# Those that a table of plain text does without, in this order, if it is too wide.
SPARE_COLUMNS = (_CALLS, _PARAMETERS, _TYPE, "Backward", _SHARE)


def costs(result: Result) -> Table:
    """Work and time."""
    columns = _cost_columns(result)
    table = layer_tree.table(columns, result.layers, _weight(result))
    return replace(table, title="Layers", caption=_cost_caption(result), total=_total(result, columns))


def brief_costs(result: Result, limit: int) -> Table:
    """The same in at most ``limit`` plain rows: the open part of the tree, or else the costliest layers."""
    columns, weight = _cost_columns(result), _weight(result)
    table = layer_tree.table(columns, result.layers, weight, kinds=False, open_rows=limit).outline()
    if len(table.rows) > limit:
        named, rest = heaviest(by_role(result.layers), limit, lambda group: weight(group.own))
        groups = [LayerGroup(group.title, group.title, group.own) for group in named]
        groups += [_all_of("(all the others)", rest)] if rest else []
        table = replace(table, rows=[layer_tree.row(columns, group) for group in groups])
    return replace(table, caption=_backward_caption(result), total=_total(result, columns))


def shapes(result: Result) -> Table:
    """Shapes and formulas."""
    first_call = "Of the first call."
    columns = [
        LayerColumn.each(Column("Input", "code", help=first_call), lambda layer: fields.shape(layer.input_shape)),
        LayerColumn.each(Column("Output", "code", help=first_call), lambda layer: fields.shape(layer.output_shape)),
        LayerColumn.each(
            Column("In symbols", "code", help="The output's shape."),
            lambda layer: Field(layer.shape) if layer.shape else fields.NONE,
        ),
        LayerColumn.each(
            Column("MACs per batch", "code", help="Forward, for one copy, without inner layers. A MAC is two FLOPs."),
            fields.formula,
            of_holders=False,
        ),
    ]
    if len(result.layers) <= FEW_LAYERS:  # The tree of a larger model has these sums.
        column = Column("With inner layers", "number", "counted", "Forward.")
        columns.append(LayerColumn.each(column, lambda layer: fields.flops_field(layer.total_macs)))
    table = layer_tree.table(columns, result.layers, _macs, kinds=False)
    return replace(table, title="Shapes and formulas", caption=_SYMBOLS)


def memory(result: Result) -> Table | None:
    """The activations that layers keep for backward, if any do."""
    if not any(layer.activation_bytes for layer in result.layers):
        return None
    unknown = [layer for layer in result.layers if layer.activation_bytes is None and layer.backward.macs]
    layers = [layer for layer in result.layers if layer.activation_bytes or layer in unknown]
    kept = Column("Kept for backward", "number", "measured", adds="bytes")
    padding = Column("Holding padding", "number", "predicted", adds="bytes")
    columns = [
        _summing(kept, attrgetter("activation_bytes"), formatting.size),
        _summing(padding, attrgetter("activation_padding_bytes"), formatting.size),
    ]
    table = layer_tree.table(columns, layers, lambda some: sum(layer.activation_bytes or 0 for layer in some))
    batch = result.picture
    caption = "On one batch" + (f" of {len(batch.lengths):,} × {batch.width:,} {result.unit}." if batch else ".")
    caption += " A tensor that several layers keep counts for the first."
    total = layer_tree.row(columns, LayerGroup("Total", "Total", layers))
    return replace(table, title="Activation memory", caption=caption, total=total)


def _cost_columns(result: Result) -> list[LayerColumn]:
    """Those that a narrow panel has room for come first."""
    layers, timing, summing = result.layers, result.timing, LayerColumn.summing
    is_tree, trained = len(layers) > FEW_LAYERS, bool(result.backward.macs or timing.backward)
    full = _macs(layers) if is_tree else max((layer.forward.macs for layer in layers), default=0)
    help = "The share of the forward FLOPs that went on padding."
    columns = [
        summing(Column(_FORWARD, "number", "counted", adds="flops"), lambda some: fields.forward(some, full)),
        summing(Column(_WASTE, "number", "counted", help, adds="weighted"), fields.waste),
    ]
    if is_tree and (whole := (timing.forward or 0) + (timing.backward or 0)):
        column = Column(_SHARE, "number", "measured", "Of the model's, forward and backward.", adds="share")
        columns.append(summing(column, lambda some: fields.time_share(some, whole, trained)))
    columns.append(
        summing(Column(_FORWARD_TIME, "number", "measured", "In all calls.", "seconds"), fields.forward_time)
    )
    if trained:
        column = Column(_BACKWARD_TIME, "number", "measured", "In all passes, with any recomputation.", "seconds")
        columns.append(_summing(column, attrgetter("backward_seconds"), formatting.seconds))
    if result.backward.macs:
        columns.append(_flops("Backward", "", attrgetter("backward.macs")))
    if any(layer.recomputed_macs for layer in layers):
        help = "Forward work done again during backward, for a checkpoint. It is not part of Backward."
        columns.append(_flops("Recomputed", help, attrgetter("recomputed_macs")))
    if any(layer.packed for layer in layers):
        help = "The forward FLOPs that the padded batches would have added, had the layer not been packed."
        columns.append(summing(Column("Saved", "number", "counted", help, "flops"), fields.saved))
    return [
        *columns,
        LayerColumn.each(Column(_TYPE), fields.kind),
        LayerColumn.each(Column(_CALLS, "number", help="Of one copy."), fields.calls),
        # Layers can share their weights, so these are never added up.
        LayerColumn.each(Column(_PARAMETERS, "number", help="Of one copy."), fields.parameters, of_holders=False),
    ]


def _summing(column: Column, read: Callable[[Layer], float | None], written: Callable[[float], str]) -> LayerColumn:
    return LayerColumn.summing(column, lambda layers: fields.summed(map(read, layers), written))


def _flops(label: str, help: str, macs: Callable[[Layer], int]) -> LayerColumn:
    column = Column(label, "number", "counted", help, "flops")
    return LayerColumn.summing(column, lambda layers: fields.flops_field(sum(map(macs, layers))))


def _all_of(name: str, groups: Sequence[LayerGroup]) -> LayerGroup:
    return LayerGroup(name, name, (), groups)


def _macs(layers: Sequence[Layer]) -> int:
    return sum(layer.forward.macs for layer in layers)


def _seconds(layers: Sequence[Layer]) -> float:
    return sum((layer.seconds or 0) + (layer.backward_seconds or 0) for layer in layers)


def _weight(result: Result) -> Weight:
    """Time, if every layer that did some work has one."""
    return _seconds if all(_seconds([layer]) for layer in result.layers if layer.forward.macs) else _macs


def _total(result: Result, columns: Sequence[LayerColumn]) -> list[Field]:
    """The run's own figures, which can be known where a layer's is not."""
    timing, whole = result.timing, _all_of("Total", [LayerGroup("", "", result.layers)])
    known = {
        _FORWARD_TIME: Field(formatting.seconds(timing.forward), timing.forward),
        _BACKWARD_TIME: Field(formatting.seconds(timing.backward), timing.backward),
        _SHARE: Field("100%", 1),
        **({} if result.forward.waste is None else {_WASTE: fields.waste_field(result.forward)}),
    }
    return [Field("Total"), *(known.get(each.column.label) or replace(each.field(whole), bars=()) for each in columns)]


def _cost_caption(result: Result) -> str:
    rows = "Each row is without the layers inside it, so the rows add up."
    if len(result.layers) > FEW_LAYERS:
        rows = (
            "In the tree, a row covers all its copies and the layers inside them. Elsewhere inner layers are left out."
        )
    return f"{rows} {_backward_caption(result)}".rstrip()


def _backward_caption(result: Result) -> str:
    layers, backward, sentences = result.layers, result.timing.backward, []
    if backward and all(layer.backward_seconds is not None for layer in layers):
        outside = backward - sum(layer.backward_seconds or 0 for layer in layers)
        if outside > 0.01 * backward:
            sentences.append(f"{formatting.seconds(outside)} of backward was in no layer: in the loss, for example.")
    if backward and result.estimated_backward and any(layer.backward_seconds for layer in layers):
        share = formatting.percent(1 - result.estimated_backward / backward)
        sentences.append(f"Backward times are estimated from the {share} of backward that was timed layer by layer.")
    return " ".join(sentences)
