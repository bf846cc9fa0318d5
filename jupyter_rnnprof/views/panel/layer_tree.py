"""Lays out a table of layers. One with more than a few is shown as a tree that opens along its costliest parts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ...results.layer import Layer
from ...support import formatting
from ..document.blocks import Branch, Column, Field, Grouping, Table
from ..layer_groups import FEW_LAYERS, LayerGroup, alone, by_kind, counted, tree

OPEN_ROWS = 18
_NOTABLE_SHARE = 0.05
_ITSELF = "(its own code)"
Weight = Callable[[Sequence[Layer]], float]


@dataclass(frozen=True)
class LayerColumn:
    """A heading, and the field under it for any group."""

    column: Column
    field: Callable[[LayerGroup], Field]

    @staticmethod
    def summing(column: Column, field: Callable[[Sequence[Layer]], Field]) -> "LayerColumn":
        """For a figure that covers the layers inside a group too."""
        return LayerColumn(column, lambda group: field(group.layers))

    @staticmethod
    def each(column: Column, field: Callable[[Layer], Field], of_holders: bool = True) -> "LayerColumn":
        """For a figure of one copy of the group's own layer. Without ``of_holders``, one with inner layers has none."""

        def common(group: LayerGroup) -> Field:
            fields = [field(layer) for layer in group.own] if of_holders or not group.inner else []
            return Field("") if not fields else fields[0] if fields.count(fields[0]) == len(fields) else Field("varies")

        return LayerColumn(column, common)


def table(
    columns: Sequence[LayerColumn],
    layers: Sequence[Layer],
    weight: Weight,
    *,
    kinds: bool = True,
    open_rows: int = OPEN_ROWS,
) -> Table:
    """A row for each layer. ``weight`` is what some layers cost; ``kinds`` adds the totals for each class."""
    places = {id(layer): at for at, layer in enumerate(layers)}

    def branch(group: LayerGroup, inner: Sequence[Branch] = (), is_open: bool = False) -> Branch:
        return Branch(row(columns, group), [places[id(layer)] for layer in group.own], inner, is_open)

    def grown(group: LayerGroup) -> Branch:
        return branch(group, [grown(part) for part in parts[group]], group in opened)

    groupings = []
    if len(layers) > FEW_LAYERS:
        tops = tree(layers)
        parts = _parts(tops, weight)
        opened = _opened(tops, parts, weight, open_rows)
        groupings.append(Grouping("Tree", [grown(top) for top in tops]))
        if kinds:
            ranked = sorted(by_kind(layers), key=lambda group: -weight(group.own))
            groupings.append(Grouping("By type", [branch(group) for group in ranked]))
    headings = [Column("Layer", "code"), *(each.column for each in columns)]
    return Table(headings, [row(columns, alone(layer)) for layer in layers], groupings=groupings)


def row(columns: Sequence[LayerColumn], group: LayerGroup) -> list[Field]:
    name = counted(group.label, group.copies)
    if group.label != group.name and group.copies == 1 and group.own and group.label.rpartition(".")[2].isdigit():
        name += f" {group.own[0].kind}"  # An index alone tells nothing.
    full = "" if group.name == group.label else formatting.printable(group.title)
    return [Field(formatting.printable(name), help=full), *(each.field(group) for each in columns)]


def _parts(tops: Sequence[LayerGroup], weight: Weight) -> dict[LayerGroup, list[LayerGroup]]:
    """The rows under each group. What a block does between its layers has one, unless it is next to nothing."""
    parts: dict[LayerGroup, list[LayerGroup]] = {}
    for group in (group for top in tops for group in top.walk()):
        parts[group] = list(group.inner)
        works = any(layer.forward.macs or layer.parameters for layer in group.own)
        if group.inner and (works or weight(group.own) > _NOTABLE_SHARE * weight(group.layers)):
            itself = LayerGroup(_ITSELF, group.name, group.own)
            parts[group], parts[itself] = [itself, *group.inner], []
    return parts


def _opened(
    tops: Sequence[LayerGroup], parts: dict[LayerGroup, list[LayerGroup]], weight: Weight, most_rows: int
) -> set[LayerGroup]:
    """The costliest first, while there is room. A tree that shows next to nothing is opened whatever it holds."""
    opened, rows = set(), len(tops)
    closed = {top: weight(top.layers) for top in tops}
    least = _NOTABLE_SHARE * sum(closed.values())
    while closed:
        group = max(closed, key=closed.__getitem__)
        if closed.pop(group) >= least and parts[group] and (rows <= 2 or rows + len(parts[group]) <= most_rows):
            opened.add(group)
            rows += len(parts[group])
            closed |= {part: weight(part.layers) for part in parts[group] if parts[part]}
    return opened
