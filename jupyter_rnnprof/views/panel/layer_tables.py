"""The tables with a row for each layer. A column that no layer has anything for is left out."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ...results.cost import Cost
from ...results.layer import Layer
from ...results.result import Result
from ...results.variant import Variant
from ...support import formatting
from ..document.blocks import Bar, Column, Field, Table
from .layer_chart import PARTS, split
from .layer_groups import by_role, heaviest, merged

_NONE = Field("–")  # Does not apply, which is not the same as unknown.
_ColumnSpec = tuple[Column, Callable[[Layer], Field]]
_NAME: _ColumnSpec = (Column("Layer", "code"), lambda layer: Field(formatting.printable(layer.name)))
_SYMBOLS = (
    "B is the number of rows, T the padded width, M the longest row, L the rows' lengths, N their sum and Q the sum "
    "of their squares. A second sequence has T2, N2 and so on."
)


def costs(result: Result, limit: int | None = None) -> Table:
    """Work and time. Past ``limit`` rows, repeated layers share a row, and then the lightest share the last."""
    layers = list(result.layers)
    if limit is not None and len(layers) > limit:
        named, rest = heaviest(by_role(layers), limit)
        layers = [*named, merged("(all the others)", rest)] if rest else named
    most = max((layer.forward.macs for layer in layers), default=0)
    specs: list[_ColumnSpec] = [
        _NAME,
        (Column("Type"), _kind),
        (Column("Calls", "number"), lambda layer: _whole(layer.calls) if layer.kind else Field("")),
        (Column("Params", "number"), lambda layer: _parameters(layer) if layer.kind else Field("")),
        (Column("Forward", "number", "counted"), lambda layer: _split(layer.forward, most)),
        (
            Column("Waste", "number", "counted", "The share of the forward FLOPs that went on padding."),
            lambda layer: waste_field(layer.forward),
        ),
    ]
    if any(layer.packed for layer in layers):
        help = "The forward FLOPs that the padded batches would have added, had the layer not been packed."
        specs.append((Column("Saved", "number", "counted", help), _saved))
    if result.backward.macs:
        specs.append((Column("Backward", "number", "counted"), lambda layer: flops_field(layer.backward.macs)))
    if any(layer.recomputed_macs for layer in layers):
        help = "Forward work done again during backward, for a checkpoint. It is not part of Backward."
        specs.append(
            (Column("Recomputed", "number", "counted", help), lambda layer: flops_field(layer.recomputed_macs))
        )
    specs.append((Column("Forward time", "number", "measured", "In all calls."), _seconds))
    table = _table(specs, layers, "Layers", "Each row is without the layers inside it, so the rows add up.")
    whole = replace(merged("Total", result.layers), forward=result.forward, seconds=result.timing.forward)
    return replace(table, total=[replace(field(whole), bars=()) for _, field in specs])


def shapes(result: Result) -> Table:
    """Shapes, formulas and the work of whole containers."""
    specs: list[_ColumnSpec] = [
        _NAME,
        (Column("Input", "code", help="Of the first call."), lambda layer: _shape(layer.input_shape)),
        (Column("Output", "code", help="Of the first call."), lambda layer: _shape(layer.output_shape)),
        (Column("In symbols", "code", help="The output's shape."), lambda layer: Field(layer.shape or _NONE.text)),
        (Column("MACs per batch", "code", help="Forward. A MAC is two FLOPs."), _formula),
        (Column("With inner layers", "number", "counted", "Forward."), lambda layer: flops_field(layer.total_macs)),
    ]
    return _table(specs, result.layers, "Shapes and formulas", _SYMBOLS)


def memory(result: Result) -> Table | None:
    """The activations that layers keep for backward, if any do."""
    layers = [layer for layer in result.layers if layer.activation_bytes]
    if not layers:
        return None
    specs: list[_ColumnSpec] = [
        _NAME,
        (Column("Kept for backward", "number", "measured"), lambda layer: _bytes(layer.activation_bytes)),
        (Column("Holding padding", "number", "predicted"), lambda layer: _bytes(layer.activation_padding_bytes)),
    ]
    caption = "On one batch" + (
        f", {len(batch.lengths):,} × {batch.width:,} steps." if (batch := result.picture) else "."
    )
    if unknown := sum(layer.activation_bytes is None and layer.backward.macs > 0 for layer in result.layers):
        caption += f" Unknown for {formatting.plural(unknown, 'other layer')}."
    return _table(specs, layers, "Activation memory", caption)


def _table(specs: Sequence[_ColumnSpec], layers: Sequence[Layer], title: str, caption: str) -> Table:
    rows = [[field(layer) for _, field in specs] for layer in layers]
    return Table([column for column, _ in specs], rows, title, caption)


def _kind(layer: Layer) -> Field:
    variant = Variant.of(layer.packed, layer.accelerated)
    return Field(formatting.printable(f"{layer.kind}, {variant}" if layer.kind and layer.packed else layer.kind))


def _whole(value: int) -> Field:
    return Field(formatting.count(value), value)


def _parameters(layer: Layer) -> Field:
    return Field(formatting.compact(layer.parameters), layer.parameters, help=formatting.count(layer.parameters))


def flops_field(macs: int | None) -> Field:
    if macs is None:
        return Field(formatting.UNKNOWN)
    return (
        Field(formatting.macs_as_flops(macs), macs, help=f"{formatting.count(2 * macs)} FLOPs")
        if macs
        else Field("0", 0)
    )


def _split(cost: Cost, most: int) -> Field:
    parts = zip(split(cost), PARTS.values(), strict=True)
    return replace(flops_field(cost.macs), bars=[Bar(round(macs / most, 3), color) for macs, color in parts if macs])


def waste_field(cost: Cost) -> Field:
    if not cost.macs:
        return _NONE
    wasted = "" if cost.waste is None else formatting.macs_as_flops(cost.padding_macs)
    return Field(formatting.percent(cost.waste), cost.waste, help=wasted)


def _saved(layer: Layer) -> Field:
    return flops_field(layer.saved_macs) if layer.packed else _NONE


def _seconds(layer: Layer) -> Field:
    error = "" if layer.seconds_error is None else f"standard error {formatting.seconds(layer.seconds_error)}"
    return Field(formatting.seconds(layer.seconds), layer.seconds, help=error)


def _shape(shape: tuple[int, ...] | None) -> Field:
    return _NONE if shape is None else Field(str(tuple(shape)))


def _formula(layer: Layer) -> Field:
    return Field(layer.formula or (formatting.UNKNOWN if layer.forward.macs else "0"))


def _bytes(size: int | None) -> Field:
    return Field(formatting.size(size), size)
