"""One figure of a layer, or of several together. A sum with an unknown part is a bound, never a plain number."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from ...results.cost import Cost, total_cost, waste_bounds
from ...results.layer import Layer
from ...results.variant import Variant
from ...support import formatting
from ..document.blocks import Bar, Color, Field

NONE = Field("–")  # Does not apply, which is not the same as unknown.
PARTS = {"Useful": Color.REAL, "Padding": Color.PADDING, "Lengths unknown": Color.UNKNOWN}


def split(layers: Sequence[Layer]) -> list[int]:
    """The forward MACs in each of ``PARTS``."""
    known = total_cost(layer.forward for layer in layers if layer.forward.useful_macs is not None)
    padding = known.padding_macs or 0
    return [known.macs - padding, padding, sum(layer.forward.macs for layer in layers) - known.macs]


def summed(values: Iterable[float | None], written: Callable[[float], str]) -> Field:
    listed = list(values)
    total, missing = sum(value or 0 for value in listed), listed.count(None)
    if not missing:
        return Field(written(total), total)
    if not total:
        return Field(formatting.UNKNOWN)
    return Field(f"≥ {written(total)}", total, help=f"Unknown for {formatting.plural(missing, 'layer')}")


def flops_field(macs: int | None) -> Field:
    if macs is None:
        return Field(formatting.UNKNOWN)
    if not macs:
        return Field("0", 0)
    return Field(formatting.macs_as_flops(macs), macs, help=f"{formatting.count(2 * macs)} FLOPs")


def waste_field(cost: Cost) -> Field:
    if not cost.macs:
        return NONE
    wasted = "" if cost.waste is None else formatting.macs_as_flops(cost.padding_macs)
    return Field(formatting.percent(cost.waste), cost.waste, help=wasted)


def forward(layers: Sequence[Layer], full_macs: int) -> Field:
    """``full_macs`` would fill its bar."""
    parts = split(layers)
    bars = [Bar(round(macs / full_macs, 3), color) for macs, color in zip(parts, PARTS.values(), strict=True) if macs]
    return replace(flops_field(sum(parts)), bars=bars)


def waste(layers: Sequence[Layer]) -> Field:
    costs = [layer.forward for layer in layers]
    whole, bounds = total_cost(costs), waste_bounds(costs)
    if whole.waste is not None or bounds is None:
        return waste_field(whole)
    return Field(formatting.percent_range(*bounds), bounds[0], help="The waste of some of these layers is unknown")


def saved(layers: Sequence[Layer]) -> Field:
    packed = [layer.saved_macs for layer in layers if layer.packed]
    return (
        flops_field(None if None in packed else sum(macs or 0 for macs in packed)) if packed else replace(NONE, key=0)
    )


def forward_time(layers: Sequence[Layer]) -> Field:
    field = summed((layer.seconds for layer in layers), formatting.seconds)
    if len(layers) == 1 and (error := layers[0].seconds_error) is not None:
        return replace(field, help=f"standard error {formatting.seconds(error)}")
    return field


def time_share(layers: Sequence[Layer], whole: float, with_backward: bool) -> Field:
    """Of ``whole`` seconds. One layer's is unknown if either of its times is."""
    pairs = [(layer.seconds, layer.backward_seconds if with_backward else 0.0) for layer in layers]
    shares = [None if ahead is None or back is None else (ahead / whole, back / whole) for ahead, back in pairs]
    field = summed((share and sum(share) for share in shares), lambda share: formatting.percent(min(share, 1)))
    parts = zip(map(sum, zip(*filter(None, shares), strict=True)), (Color.REAL, Color.BACKWARD), strict=False)
    return replace(field, bars=[Bar(round(share, 3), color) for share, color in parts if share])


def kind(layer: Layer) -> Field:
    variant = Variant.of(layer.packed, layer.accelerated)
    return Field(formatting.printable(f"{layer.kind}, {variant}" if layer.packed else layer.kind))


def calls(layer: Layer) -> Field:
    return Field(formatting.count(layer.calls), layer.calls)


def parameters(layer: Layer) -> Field:
    return Field(formatting.compact(layer.parameters), layer.parameters, help=formatting.count(layer.parameters))


def shape(sizes: tuple[int, ...] | None) -> Field:
    return NONE if sizes is None else Field(str(tuple(sizes)))


def formula(layer: Layer) -> Field:
    return Field(layer.formula or (formatting.UNKNOWN if layer.forward.macs else "0"))
