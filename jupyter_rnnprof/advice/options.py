"""The ways to make a cell faster, each with its gain on the whole cell."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from enum import StrEnum

from ..lengths.batching import Epoch
from ..predict.epoch_cost import formulas_of, merged
from ..predict.forecast import Forecast, GainBasis
from ..predict.observed import Setting, has_layer_variants, written_variant
from ..predict.what_if import cost_on
from ..results.change import Change
from ..results.result import Result
from ..results.variant import STOCK_VARIANTS, Variant
from ..support.formatting import percent
from . import consequences, snippets

# A smaller gain is not worth a change of code, however well it was measured.
LEAST_GAIN = 1.05
# Truncation is offered at the length that this share of the rows fit in.
_KEPT_ROWS = 0.95


class OptionKind(StrEnum):
    """What an option changes. The values are the names that users see."""

    LEAVE = "leave"
    LOADER = "loader"
    OPTIMIZER = "optimizer"
    ACCUMULATE = "accumulate"
    OUTSIDE = "outside"
    TRIM = "trim"
    BUCKET = "bucket"
    SORT = "sort"
    TOKEN_BUDGET = "token-budget"
    TRUNCATE = "truncate"
    VARIANT = ""  # Nothing but the variant, which has a name of its own.


_POLICIES = {
    "random": (OptionKind.TRIM, "Pad each batch to its longest row"),
    "bucketed": (OptionKind.BUCKET, "Bucket by length"),
    "sorted": (OptionKind.SORT, "Sort by length"),
    "token-budget": (OptionKind.TOKEN_BUDGET, "Batch by token budget"),
}


@dataclass(frozen=True)
class Option:
    """One change. ``gain`` is the cell's time now over its time afterwards; None is unknown."""

    name: str = field(init=False)  # Such as "bucket", "accelerate" or "bucket+accelerate".
    kind: OptionKind = field(repr=False)
    title: str
    gain: float | None
    interval: tuple[float, float] | None
    basis: GainBasis
    flop_ceiling: float | None  # FLOPs now over FLOPs afterwards. It is no speed-up: time follows other things too.
    cost: str
    code: str
    harmful: bool = False  # It loses data, stops shuffling for training, or was not shown to keep or mend the results.
    variant: Variant | None = field(default=None, repr=False)  # The one that it changes to, besides what ``kind`` says.
    waste: float | None = None  # The forward waste that would remain.

    def __post_init__(self) -> None:
        object.__setattr__(
            self, "name", "+".join(filter(None, [self.kind.value, self.variant and self.variant.option]))
        )

    @property
    def is_pair(self) -> bool:
        return self.variant is not None and self.kind is not OptionKind.VARIANT


def is_clear(option: Option) -> bool:
    """Whether its gain is outside the noise, and worth having."""
    return option.interval is not None and option.interval[0] > 1 and (option.gain or 0) >= LEAST_GAIN


class OptionFinder:
    """Changes from one way of batching some lengths."""

    def __init__(self, result: Result, now: Epoch | None, setting: Setting, forecast: Forecast) -> None:
        self._result, self._now, self._setting, self._forecast = result, now, setting, forecast
        self._parts, self._written = merged(formulas_of(result)), written_variant(result)
        self._macs_now = self._macs(now, None)

    def of_variants(self) -> Iterator[Option]:
        """Pack, unpack, accelerate and unpad. The last two are offered only where they have been timed."""
        for variant in self._other_variants():
            yield self._option(OptionKind.VARIANT, self._variant_title(variant), self._now, variant)

    def of_batching(self, reorder: bool) -> Iterator[Option]:
        """Other policies, alone and with another variant, and truncation."""
        now, setting = self._now, self._setting
        if now is None:
            return
        policies = ["random"] if now.policy == "fixed" else []
        grouping = ["bucketed", "sorted"] if self._result.training else ["sorted", "bucketed"]
        if reorder and now.lengths.values.size > 1 and now.policy != "token-budget":
            policies += [*(() if now.policy in grouping else grouping), "token-budget"]
        for policy in policies:
            epoch = Setting(policy, setting.batch_size).plan(now.lengths)
            kind, title = _POLICIES[policy]
            yield self._option(kind, title, epoch, None)
            for variant in self._other_variants() if policy == grouping[0] else ():
                joint = "," if self._must_pack(variant) else " and"
                yield self._option(
                    kind, f"{kind.title()}{joint} {self._variant_title(variant).lower()}", epoch, variant
                )
        cut = now.lengths.quantile(_KEPT_ROWS)
        if reorder and 0 < cut < now.lengths.longest:
            epoch = replace(setting, max_length=cut).plan(now.lengths)
            yield replace(
                self._option(OptionKind.TRUNCATE, f"Truncate to {cut:,} steps", epoch, None),
                cost=f"Loses data: {percent(epoch.lost_positions / now.real_positions, 1)} of the steps, "
                f"from {percent(epoch.truncated_rows / now.lengths.count, 1)} of the rows.",
                code=snippets.code_for(self._result, setting, Change(max_length=cut)) or "",
                harmful=True,
            )

    def of_outside(self) -> Iterator[Option]:
        """The loader, the optimiser and the rest of the cell, each where it takes a fifth of the time or more."""
        timing = self._result.timing
        if timing.outside is None or timing.outside >= timing.wall:
            return
        loading, optimizer = min(timing.loading, timing.outside), min(timing.optimizer, timing.outside)
        fusable = min(timing.fusable, optimizer)
        for kind, title, seconds, cost in (
            (
                OptionKind.LOADER,
                "Speed up the data loader",
                loading,
                "The rows must fit in memory, and random augmentation is drawn only once. Otherwise, try num_workers.",
            ),
            (OptionKind.OPTIMIZER, "Fuse the optimiser", fusable, "Nothing but rounding."),
            (
                OptionKind.ACCUMULATE,
                "Step the optimiser less often",
                optimizer - fusable,
                "The batch that each update sees is larger, so training changes, and the learning rate may need to.",
            ),
            (
                OptionKind.OUTSIDE,
                "Find the slow code around the model",
                timing.outside - loading - optimizer,
                "It depends on what that code does. Set-up that the cell does only once counts here too.",
            ),
        ):
            if seconds >= 0.2 * timing.wall or (seconds >= timing.outside / 3 > timing.wall / 6):
                code = snippets.outside_code(self._result, self._setting, kind.value) or ""
                yield Option(kind, title, timing.wall / (timing.wall - seconds), None, "upper bound", 1.0, cost, code)

    def _other_variants(self) -> list[Variant]:
        result, written = self._result, self._written
        if written is None or self._now is None:
            return []
        timed = {*(result.comparison.seconds if result.comparison else ()), *self._forecast.variants}
        faster = [each for each in Variant if each in timed and each not in (*STOCK_VARIANTS, written)]
        if not has_layer_variants(result):
            return faster
        return [*faster, Variant.DENSE if written.skips_padding else Variant.PACKED]

    def _must_pack(self, variant: Variant) -> bool:
        return variant is Variant.ACCELERATED and self._written is Variant.DENSE

    def _variant_title(self, variant: Variant) -> str:
        return f"Pack and {variant.advice.lower()}" if self._must_pack(variant) else variant.advice

    def _option(self, kind: OptionKind, title: str, epoch: Epoch | None, variant: Variant | None) -> Option:
        costs: list[str] = []
        result, harmful, wanted = self._result, False, Change(variant=variant)
        change = consequences.of_variant(result, self._written, variant) if variant and self._written else None
        if epoch is not None and epoch is not self._now:
            padding = consequences.of_other_padding(result, mended=bool(change and change.mends))
            costs += filter(None, [consequences.of_batching(result, epoch), padding])
            wanted = Change(epoch.policy, max_tokens=epoch.max_tokens, variant=variant)
            harmful = epoch.policy == "sorted" and result.training
        if change and variant and self._written:
            recomputes = variant.skips_padding != self._written.skips_padding
            if recomputes or not costs or variant is Variant.UNPADDED:
                costs.append(change.sentence)
            if recomputes and variant.skips_padding and snippets.is_left_padded(result):
                costs.append("Moving the padding to the right and back is not in the gain.")
            harmful |= change.harmful
        cost = " ".join(costs) or "Nothing: the model's results do not depend on the padding."
        macs = self._macs(epoch, variant)
        ceiling = self._macs_now / macs if self._macs_now and macs else None
        ratio = self._forecast.ratio(self._now, epoch, variant) if self._now and epoch else None
        wall, outside = result.timing.wall, result.timing.outside
        code = snippets.code_for(result, self._setting, wanted) or ""
        work = epoch and cost_on(result, self._parts, epoch, variant).cost(self._parts)
        waste = work.waste if work else None
        option = Option(kind, title, None, None, "unknown", ceiling, cost, code, harmful, variant, waste)
        if ratio is None or outside is None or not wall:
            return option
        other = result.other_phase if epoch is not self._now else None  # Its batches stay as they are.
        kept = min(wall, outside + ((other and other.seconds) or 0))
        low, gain, high = (
            wall / (kept + (wall - kept) * ratio.value * math.exp(sign * ratio.error)) for sign in (1, 0, -1)
        )
        return replace(option, gain=gain, interval=(low, high), basis=ratio.basis)

    def _macs(self, epoch: Epoch | None, variant: Variant | None) -> int | None:
        if epoch is None:
            return None
        work = cost_on(self._result, self._parts, epoch, variant)
        forward, backward = work.cost(self._parts), work.cost(self._parts, backward=True)
        return forward.macs + (backward.macs if backward else 0) if forward else None
