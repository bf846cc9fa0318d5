"""Ways to fit many layers into a few rows."""

import re
from collections.abc import Sequence

from ...results.cost import total_cost
from ...results.layer import Layer

_INDEX = re.compile(r"(?<=[.\[])\d+(?=[.\]]|$)")


def by_role(layers: Sequence[Layer]) -> list[Layer]:
    """Those whose names differ only by indices as one: ``blocks.*.attention ×12``.

    Layers whose waste is unknown stay apart from the others, whose waste would otherwise be lost in the sum.
    """
    groups: dict[tuple[str, str, bool], list[Layer]] = {}
    for layer in layers:
        groups.setdefault((_INDEX.sub("*", layer.name), layer.kind, layer.forward.waste is None), []).append(layer)
    return [
        merged(f"{pattern} ×{len(group):,}", group) if len(group) > 1 else group[0]
        for (pattern, _, _), group in groups.items()
    ]


def heaviest(layers: Sequence[Layer], limit: int) -> tuple[list[Layer], list[Layer]]:
    """The layers to name, in the order in which they ran, and the rest, for which one row is left."""
    if len(layers) <= limit:
        return list(layers), []
    ranked = sorted(range(len(layers)), key=lambda at: (-layers[at].forward.macs, -(layers[at].seconds or 0)))
    return [layers[at] for at in sorted(ranked[: limit - 1])], [layers[at] for at in ranked[limit - 1 :]]


def merged(name: str, layers: Sequence[Layer]) -> Layer:
    """Several layers as one row. It has no type, calls or parameters: layers can share those."""
    saved = [layer.saved_macs for layer in layers if layer.packed]
    times = [layer.seconds for layer in layers]
    return Layer(
        name,
        "",
        0,
        0,
        total_cost(layer.forward for layer in layers),
        total_cost(layer.backward for layer in layers),
        seconds=None if None in times else sum(each or 0 for each in times),
        recomputed_macs=sum(layer.recomputed_macs for layer in layers),
        packed=bool(saved),
        saved_macs=None if None in saved else sum(each or 0 for each in saved),
    )
