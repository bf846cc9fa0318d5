"""A diff as text, and as a panel."""

from collections.abc import Callable, Sequence

from ..diff.changes import Diff, FigureChange, LayerChange
from ..support import formatting
from ..support.formatting import aligned
from . import diff_words as words
from .document.blocks import (
    Basis,
    Block,
    Chart,
    Color,
    Column,
    Document,
    Field,
    Figure,
    Findings,
    Row,
    Section,
    Table,
    Text,
    literal,
)
from .document.plots import axis, bars

_TEXT_LAYERS = 40
_CHART_LAYERS = 10
_LABEL_LENGTH = 32
_COLUMNS = (
    Column("Layer", "code"),
    Column("FLOPs", "number", "counted", "The layer's own, forward and backward"),
    Column("Change", "number"),
    Column("Waste", "number", "counted", "The share of its forward work that is padding"),
    Column("Forward time", "number", "measured"),
    Column("Change", "number", help=words.NOISE),
)


def text(diff: Diff) -> str:
    """The verdict, the totals and the layers, for a terminal."""
    totals = [("Per step" if diff.per_step else "Whole run", "Before", "After", "Change", "Basis")]
    totals += [
        (label, show(change.before), show(change.after), said, basis)
        for label, change, show, said, basis in words.totals(diff)
    ]
    lines = [line for change in diff.leaks for line in (formatting.printable(words.leak(change, diff.names)), "")]
    lines += [words.verdict(diff), *(f"Warning: {formatting.printable(each)}" for each in diff.warnings), ""]
    if sources := words.sources(diff):
        lines += [*(f"{label + ':':8}{source}" for label, source in sources.items()), ""]
    lines += aligned(totals, "<>>><")
    if layers := _by_importance(diff.layers):
        rows = [[column.label for column in _COLUMNS], *map(words.layer_fields, layers[:_TEXT_LAYERS])]
        lines += ["", *aligned(rows, "<>>>>>")]
    if rest := layers[_TEXT_LAYERS:]:
        lines.append(
            f"{formatting.plural(len(rest), 'more layer')}, {sum(map(words.is_changed, rest)):,} of them changed."
        )
    return "\n".join([*lines, "", *map(formatting.printable, words.caveats(diff)), words.NOISE])


def document(diff: Diff) -> Document:
    """The same, with charts of the layers that changed most."""
    totals = words.totals(diff)
    figures = [
        Figure(
            label + " per step" * (diff.per_step and basis != "unknown" and change is not diff.waste),
            said,
            basis,
            words.both(change, show),
        )
        for label, change, show, said, basis in totals
        if any(change is headline for headline in (diff.flops, diff.waste, diff.seconds))
    ]
    layers, each = _by_importance(diff.layers), " per step" * diff.per_step
    blocks: list[Block] = [
        *(Text(formatting.printable(warning), "warning") for warning in diff.warnings),
        *(Text(formatting.printable(caveat), "note") for caveat in words.caveats(diff)),
    ]
    if layers:
        blocks += [Row([_flops_chart(layers, each), _time_chart(layers, each)]), _layer_table(layers, each)]
    columns = [Column("Figure"), *(Column(label, "number") for label in ("Before", "After", "Change")), Column("Basis")]
    rows = [
        [label, show(change.before), show(change.after), said, basis] for label, change, show, said, basis in totals
    ]
    blocks.append(Table(columns, rows, "Totals per step" if diff.per_step else "Totals of the whole runs"))
    labels = {"Hardware": "hardware", "Device": "device", "PyTorch": "torch", "Threads": "threads"}
    environment = {
        label: " → ".join(dict.fromkeys(str(getattr(place, field)) for place in diff.environments))
        for label, field in labels.items()
    }
    leaks = [
        Text(words.leak(change, diff.names), "note" if change.status == "mended" else "warning")
        for change in diff.leaks
    ]
    warnings = [*(leak.text for leak in leaks if leak.tone == "warning"), *diff.warnings]
    findings = Findings(words.verdict(diff), figures, " ".join(warnings))
    title = formatting.printable(" → ".join(diff.names)) if len(set(diff.sources)) > 1 else "Before and after"
    paths = {side: source for side, source in words.sources(diff).items() if source not in title.split(" → ")}
    return Document(title, findings, [Section("Changes", blocks)], paths | environment, opening=leaks)


def _by_importance(layers: Sequence[LayerChange]) -> list[LayerChange]:
    """Changed layers first, the largest change first; the rest in the order in which they ran."""

    def weight(layer: LayerChange) -> tuple[float, ...]:
        sizes = (abs(change.difference or 0) for change in (layer.flops, layer.seconds))
        return (1, *sizes) if words.is_changed(layer) else (0,)

    return sorted(layers, key=weight, reverse=True)


def _layer_table(layers: Sequence[LayerChange], each: str) -> Table:
    rows = []
    for layer in layers:
        keys = (layer.flops.after, layer.flops.difference, layer.waste.after if layer.waste else None)
        name, *fields = words.layer_fields(layer)
        pairs = zip(fields, (*keys, layer.seconds.after, layer.seconds.difference), strict=True)
        rows.append([Field(name, help=layer.kind), *(Field(text, key) for text, key in pairs)])
    return Table(_COLUMNS, rows, "By layer" + (each and f",{each}"), words.NOISE)


def _flops_chart(layers: Sequence[LayerChange], each: str) -> Block:
    divisor, unit = formatting.flop_unit(max(max(layer.flops.before or 0, layer.flops.after or 0) for layer in layers))
    return _chart(f"FLOPs{each}", layers, lambda layer: layer.flops, divisor, unit, "counted")


def _time_chart(layers: Sequence[LayerChange], each: str) -> Block:
    return _chart(f"Forward time{each}", layers, lambda layer: layer.seconds, 1e-3, "ms", "measured")


def _chart(
    title: str,
    layers: Sequence[LayerChange],
    pick: Callable[[LayerChange], FigureChange],
    divisor: float,
    unit: str,
    basis: Basis,
) -> Block:
    known = [layer for layer in layers if pick(layer).status != "unknown" and (pick(layer).before or pick(layer).after)]
    if not known:
        return Text(f"{title}: no layer has a figure in both runs.", "muted")
    known.sort(key=lambda layer: (abs(pick(layer).difference or 0), pick(layer).after or 0), reverse=True)
    shown = known[:_CHART_LAYERS]
    changes, places = [pick(layer) for layer in shown], list(range(len(shown)))
    timed = basis == "measured"
    common = {"orientation": "h", "y": places, "hovertemplate": f"%{{x:.3r}} {unit}"}
    before = bars("Before", Color.UNKNOWN, x=[(each.before or 0) / divisor for each in changes], **common)
    after = bars("After", Color.REAL, x=[(each.after or 0) / divisor for each in changes], **common)
    if timed:
        after["error_x"] = {"array": [each.noise and each.noise / divisor for each in changes], "color": Color.TEXT}
    labels = [formatting.shortened(layer.name, _LABEL_LENGTH) for layer in shown]
    layout = {
        "barmode": "group",
        "xaxis": axis(unit, rangemode="nonnegative"),
        "yaxis": {"tickvals": places, "ticktext": list(map(literal, labels)), "autorange": "reversed"},
    }
    caption = f"The {len(shown)} of {len(known):,} layers that changed most. " if len(known) > len(shown) else ""
    if not timed:
        caption += "Each layer's own work, forward and backward."
    elif any(each.noise for each in changes):
        caption += "A change is noise if the first bar ends within the whisker."
    else:
        caption += "The noise in these times is unknown."
    figure = {"data": [before, after], "layout": layout}
    return Chart(f"{title} by layer", figure, caption, basis, 110 + 34 * len(shown))
