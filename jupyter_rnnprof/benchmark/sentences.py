"""What a comparison says in words."""

import math
from dataclasses import dataclass

from ..results.variant import Variant
from ..support.formatting import percent, ratio
from .scheduler import Estimate


@dataclass(frozen=True)
class VariantTime:
    """One variant's time over all the layers."""

    parts: tuple[Estimate, ...]

    @property
    def seconds(self) -> float:
        return sum(part.seconds for part in self.parts)

    @property
    def low(self) -> float:
        return sum(part.low for part in self.parts)

    @property
    def high(self) -> float:
        return sum(part.high for part in self.parts)

    @property
    def extrapolated(self) -> bool:
        return any(part.extrapolated for part in self.parts)

    @property
    def shortened(self) -> tuple[int, int] | None:
        cut = [part for part in self.parts if part.shortened]
        return max(cut, key=lambda part: part.seconds).shortened if cut else None


def winner(packed: VariantTime, dense: VariantTime) -> Variant | None:
    """None when the intervals overlap."""
    return Variant.PACKED if packed.high < dense.low else Variant.DENSE if dense.high < packed.low else None


def speed(totals: dict[Variant, VariantTime], padding: float, loses_fused_kernel: bool) -> str:
    """The verdict on speed. ``padding`` is the share of the dense FLOPs that packing skips."""
    packed, dense = totals[Variant.PACKED], totals[Variant.DENSE]
    won = winner(packed, dense)
    if won is None:
        sentence = "There is no clear difference between packed and dense here"
        if not padding:
            sentence += ", and these batches have no padding for packing to skip"
        elif packed.extrapolated or dense.extrapolated:
            sentence += ", as far as this budget can tell from batches too slow to run in full"
        else:
            sentence += f", although packing skips {percent(padding)} of the FLOPs"
    elif won is Variant.PACKED:
        sentence = f"Packing is {_gain(packed, dense, 'faster')}"
        sentence += f", because it skips the {percent(padding)} of the FLOPs that go on padding" if padding else ""
    else:
        sentence = f"Packing is {_gain(dense, packed, 'slower')}, because "
        sentence += _why_slower(packed, dense, padding, loses_fused_kernel)
    accelerated, best = totals.get(Variant.ACCELERATED), min(packed, dense, key=lambda total: total.seconds)
    if accelerated and accelerated.high < best.low:
        sentence += f"; rp.accelerate is {_factor(accelerated, best)} faster than the better of the two"
    elif accelerated and accelerated.high < packed.low:
        sentence += f"; rp.accelerate is {_factor(accelerated, packed)} faster than packed, with the same results"
    return sentence


def results(outputs: float | None, states: float | None) -> str:
    """A closing clause, if dense and packed give different results."""
    names = [name for name, gap in (("outputs", outputs), ("final states", states)) if gap]
    return f"; dense gives different {' and '.join(names)}" if names else ""


def method(what: str, totals: dict[Variant, VariantTime], calls: int, backward: bool) -> str:
    parts = [part for total in totals.values() for part in total.parts]
    timed = min(sum(part.batches for part in total.parts) for total in totals.values())
    fewest, most = min(part.runs for part in parts), max(part.runs for part in parts)
    runs = "one run" if most == 1 else f"{most} runs" if fewest == most else f"{fewest} to {most} runs"
    passes = "forward and backward" if backward else "forward only"
    scaled = f", scaled to all {calls:,} calls" if calls > timed else ""
    batches = "one batch" if timed == 1 else f"each of {timed} batches"
    return f"{what}, {passes}: the median of {runs} of {batches}{scaled}."


def caveats(totals: dict[Variant, VariantTime]) -> list[str]:
    cuts = [
        f"{variant} on {total.shortened[0]:,} of {total.shortened[1]:,} positions"
        if total.shortened
        else f"{variant} on part of its backward"
        for variant, total in totals.items()
        if total.extrapolated
    ]
    notes = [f"Timed in part and scaled up: {', '.join(cuts)}. A larger budget times it in full."] if cuts else []
    for variant, total in totals.items():
        extra = sum(part.first_run_extra for part in total.parts) / total.seconds
        # Only many batches tell a cost of new shapes from one slow run.
        if extra > 0.25 and sum(part.batches for part in total.parts) >= 4:
            notes.append(
                f"The first {variant} run of each batch took {percent(extra)} longer, which is left out. A loop pays "
                "such set-up costs until it has met each shape."
            )
    return notes


def _why_slower(packed: VariantTime, dense: VariantTime, padding: float, loses_fused_kernel: bool) -> str:
    gradients = sum(part.gradient_seconds for part in packed.parts) / (packed.seconds - dense.seconds)
    quadratic = "its backward on CPU builds a gradient for the whole batch at every position"
    unfused = "a ragged packed LSTM cannot use oneDNN's fused kernel"
    if gradients > 0.25:
        if loses_fused_kernel and gradients < 0.6:
            return f"{unfused}, and {quadratic}"
        return f"{quadratic}, so its time grows with the square of the length"
    if not padding:
        return "these batches have no padding to skip, and packing and unpacking take time"
    if loses_fused_kernel:
        return f"{unfused}, which costs more than skipping {percent(padding)} of the FLOPs saves"
    return (
        f"packing, unpacking and products of varying size cost more than skipping {percent(padding)} of the FLOPs saves"
    )


def _gain(fast: VariantTime, slow: VariantTime, word: str) -> str:
    text = f"{_factor(fast, slow)} {word} here"
    if fast.extrapolated or slow.extrapolated:
        cut = slow.shortened or fast.shortened
        source = f"{cut[0]:,} of {cut[1]:,} positions" if cut else "part of a backward"
        text += f" (about {ratio(slow.seconds / fast.seconds)}, extrapolated from {source})"
    return text


def _factor(fast: VariantTime, slow: VariantTime) -> str:
    if fast.extrapolated or slow.extrapolated:
        bound = slow.low / fast.high
        unit = 1 if bound >= 10 else 0.1 if bound >= 2 else 0.01
        return f"at least {ratio(math.floor(bound / unit) * unit)}"
    return ratio(slow.seconds / fast.seconds)
