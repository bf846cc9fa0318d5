"""The tables with a row for each layer. A column that no layer has anything for is left out."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ...results.cost import Cost
from ...results.layer import Layer
from ...results.result import Record
from ...support import formatting
from ..document.blocks import Bar, Cell, Column, Table
from .layer_chart import PARTS, split
from .layer_groups import by_role, heaviest, merged

_NONE = Cell("–")  # Does not apply, which is not the same as unknown.
_Field = tuple[Column, Callable[[Layer], Cell]]
_NAME: _Field = (Column("Layer", "code"), lambda layer: Cell(formatting.printable(layer.name)))
_SYMBOLS = (
    "B is the number of rows, T the padded width, M the longest row, L the rows' lengths, N their sum and Q the sum "
    "of their squares. A second sequence has T2, N2 and so on."
)


def costs(record: Record, limit: int | None = None) -> Table:
    """Work and time. Past ``limit`` rows, repeated layers share a row, and then the lightest share the last."""
    layers = list(record.layers)
    if limit is not None and len(layers) > limit:
        named, rest = heaviest(by_role(layers), limit)
        layers = [*named, merged("(all the others)", rest)] if rest else named
    most = max((layer.forward.macs for layer in layers), default=0)
    fields: list[_Field] = [
        _NAME,
        (Column("Type"), _kind),
        (Column("Calls", "number"), lambda layer: _whole(layer.calls) if layer.kind else Cell("")),
        (Column("Params", "number"), lambda layer: _parameters(layer) if layer.kind else Cell("")),
        (Column("Forward", "number", "counted"), lambda layer: _split(layer.forward, most)),
        (
            Column("Waste", "number", "counted", "The share of the forward FLOPs that went on padding."),
            lambda layer: _waste(layer.forward),
        ),
    ]
    if any(layer.packed for layer in layers):
        help = "The forward FLOPs that the padded batches would have added, had the layer not been packed."
        fields.append((Column("Saved", "number", "counted", help), _saved))
    if record.backward.macs:
        fields.append((Column("Backward", "number", "counted"), lambda layer: _flops(layer.backward.macs)))
    if any(layer.recomputed_macs for layer in layers):
        help = "Forward work done again during backward, for a checkpoint. It is not part of Backward."
        fields.append((Column("Recomputed", "number", "counted", help), lambda layer: _flops(layer.recomputed_macs)))
    fields.append((Column("Forward time", "number", "measured", "In all calls."), _seconds))
    table = _table(fields, layers, "Layers", "Each row is without the layers inside it, so the rows add up.")
    whole = replace(merged("Total", record.layers), seconds=record.timing.forward)
    return replace(table, total=[replace(cell(whole), bars=()) for _, cell in fields])


def shapes(record: Record) -> Table:
    """Shapes, formulas and the work of whole containers."""
    fields: list[_Field] = [
        _NAME,
        (Column("Input", "code", help="Of the first call."), lambda layer: _shape(layer.input_shape)),
        (Column("Output", "code", help="Of the first call."), lambda layer: _shape(layer.output_shape)),
        (Column("In symbols", "code", help="The output's shape."), lambda layer: Cell(layer.shape or _NONE.text)),
        (Column("MACs per batch", "code", help="Forward. A MAC is two FLOPs."), _formula),
        (Column("With inner layers", "number", "counted", "Forward."), lambda layer: _flops(layer.total_macs)),
    ]
    return _table(fields, record.layers, "Shapes and formulas", _SYMBOLS)


def memory(record: Record) -> Table | None:
    """The activations that layers keep for backward, if any do."""
    layers = [layer for layer in record.layers if layer.activation_bytes]
    if not layers:
        return None
    fields: list[_Field] = [
        _NAME,
        (Column("Kept for backward", "number", "measured"), lambda layer: _bytes(layer.activation_bytes)),
        (Column("Holding padding", "number", "predicted"), lambda layer: _bytes(layer.activation_padding_bytes)),
    ]
    caption = "On one batch" + (
        f", {len(batch.lengths):,} × {batch.width:,} steps." if (batch := record.picture) else "."
    )
    if unknown := sum(layer.activation_bytes is None and layer.backward.macs > 0 for layer in record.layers):
        caption += f" Unknown for {formatting.plural(unknown, 'other layer')}."
    return _table(fields, layers, "Activation memory", caption)


def _table(fields: Sequence[_Field], layers: Sequence[Layer], title: str, caption: str) -> Table:
    rows = [[cell(layer) for _, cell in fields] for layer in layers]
    return Table([column for column, _ in fields], rows, title, caption)


def _kind(layer: Layer) -> Cell:
    way = "accelerated" if layer.accelerated else "packed" if layer.packed else ""
    return Cell(formatting.printable(f"{layer.kind}, {way}" if layer.kind and way else layer.kind))


def _whole(value: int) -> Cell:
    return Cell(formatting.count(value), value)


def _parameters(layer: Layer) -> Cell:
    return Cell(formatting.compact(layer.parameters), layer.parameters, help=formatting.count(layer.parameters))


def _flops(macs: int | None) -> Cell:
    if macs is None:
        return Cell(formatting.UNKNOWN)
    return (
        Cell(formatting.macs_as_flops(macs), macs, help=f"{formatting.count(2 * macs)} FLOPs") if macs else Cell("0", 0)
    )


def _split(cost: Cost, most: int) -> Cell:
    parts = zip(split(cost), PARTS.values(), strict=True)
    return replace(_flops(cost.macs), bars=[Bar(round(macs / most, 3), color) for macs, color in parts if macs])


def _waste(cost: Cost) -> Cell:
    if not cost.macs:
        return _NONE
    wasted = "" if cost.waste is None else formatting.macs_as_flops(cost.padding_macs)
    return Cell(formatting.share(cost.waste), cost.waste, help=wasted)


def _saved(layer: Layer) -> Cell:
    return _flops(layer.saved_macs) if layer.packed else _NONE


def _seconds(layer: Layer) -> Cell:
    error = "" if layer.seconds_error is None else f"standard error {formatting.seconds(layer.seconds_error)}"
    return Cell(formatting.seconds(layer.seconds), layer.seconds, help=error)


def _shape(shape: tuple[int, ...] | None) -> Cell:
    return _NONE if shape is None else Cell(str(tuple(shape)))


def _formula(layer: Layer) -> Cell:
    return Cell(layer.formula or (formatting.UNKNOWN if layer.forward.macs else "0"))


def _bytes(size: int | None) -> Cell:
    return Cell(formatting.size(size), size)
