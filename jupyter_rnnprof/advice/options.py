"""The ways to make a cell faster, each with its gain on the whole cell."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..lengths.batching import Epoch
from ..predict.epoch_cost import formulas_of, merged
from ..predict.forecast import Forecast, GainBasis
from ..predict.observed import Setting, written_variant
from ..predict.what_if import cost_on
from ..results.result import Result
from . import snippets

# A smaller gain is not worth a change of code, however well it was measured.
LEAST_GAIN = 1.05
# Truncation is offered at the length that this share of the rows fit in.
_KEPT_ROWS = 0.95
_TITLES = {
    "random": ("trim", "Pad each batch to its longest row"),
    "bucketed": ("bucket", "Bucket by length"),
    "sorted": ("sort", "Sort by length"),
    "token-budget": ("token-budget", "Batch by token budget"),
}


@dataclass(frozen=True)
class Option:
    """One change. ``gain`` is the cell's time now over its time afterwards; None is unknown."""

    name: str
    title: str
    gain: float | None
    interval: tuple[float, float] | None
    basis: GainBasis
    flop_ceiling: float | None  # FLOPs now over FLOPs afterwards. It is no speed-up: time follows other things too.
    cost: str
    code: str
    harmful: bool = False  # It loses data, stops shuffling for training, or can give wrong results.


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
        """Pack, unpack and accelerate. Acceleration is offered only where it has been timed."""
        for variant in self._other_variants():
            name, title = self._variant_title(variant)
            yield self._option(name, title, self._now, variant)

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
            name, title = _TITLES[policy]
            yield self._option(name, title, epoch, None)
            for variant in self._other_variants() if policy == grouping[0] else ():
                variant_name, variant_title = self._variant_title(variant)
                joint = "," if " and " in variant_title else " and"
                yield self._option(
                    f"{name}+{variant_name}", f"{name.title()}{joint} {variant_title.lower()}", epoch, variant
                )
        cut = now.lengths.quantile(_KEPT_ROWS)
        if reorder and 0 < cut < now.lengths.longest:
            epoch = replace(setting, max_length=cut).plan(now.lengths)
            yield replace(
                self._option("truncate", f"Truncate to {cut:,} steps", epoch, None),
                cost=f"Loses data: {epoch.lost_positions / now.real_positions:.1%} of the steps, "
                f"from {epoch.truncated_rows / now.lengths.count:.1%} of the rows.",
                code=snippets.truncate(self._result, cut),
                harmful=True,
            )

    def of_outside(self) -> Iterator[Option]:
        """The loader, the optimiser and the rest of the cell, each where it takes a fifth of the time or more."""
        timing = self._result.timing
        if timing.outside is None or timing.outside >= timing.wall:
            return
        loading, optimizer = min(timing.loading, timing.outside), min(timing.optimizer, timing.outside)
        fusable = min(timing.fusable, optimizer)
        preload = snippets.PRELOAD.format(batch_size=self._setting.batch_size, shuffle=self._result.training)
        for name, title, seconds, cost, code in (
            (
                "loader",
                "Speed up the data loader",
                loading,
                "The rows must fit in memory, and random augmentation is drawn only once. Otherwise, try num_workers.",
                preload,
            ),
            ("optimizer", "Fuse the optimiser", fusable, "Nothing but rounding.", snippets.FUSE),
            (
                "accumulate",
                "Step the optimiser less often",
                optimizer - fusable,
                "The batch that each update sees is larger, so training changes, and the learning rate may need to.",
                snippets.ACCUMULATE,
            ),
            (
                "outside",
                "Find the slow code around the model",
                timing.outside - loading - optimizer,
                "It depends on what that code does. Set-up that the cell does only once counts here too.",
                snippets.TRACE,
            ),
        ):
            if seconds >= 0.2 * timing.wall or (seconds >= timing.outside / 3 > timing.wall / 6):
                yield Option(name, title, timing.wall / (timing.wall - seconds), None, "upper bound", 1.0, cost, code)

    def _other_variants(self) -> list[str]:
        result, written = self._result, self._written
        if written is None or self._now is None:
            return []
        timed = {*(result.comparison.seconds if result.comparison else ()), *self._forecast.variants}
        variants = ["accelerated"] if "accelerated" in timed and written != "accelerated" else []
        return [*variants, "packed" if written == "dense" else "dense"]

    def _variant_title(self, variant: str) -> tuple[str, str]:
        if variant == "accelerated":
            return "accelerate", "Pack and use rp.accelerate" if self._written == "dense" else "Use rp.accelerate"
        return ("pack", "Pack the sequences") if variant == "packed" else ("unpack", "Run dense, without packing")

    def _option(self, name: str, title: str, epoch: Epoch | None, variant: str | None) -> Option:
        result, costs, code, harmful = self._result, [], [], False
        if epoch is not None and epoch is not self._now:
            costs.append(snippets.batching_cost(result, epoch))
            code += [] if epoch.policy == "random" else [snippets.batching(epoch)]
            code += [snippets.trim(result)] if self._setting.batching == "fixed" else []
            if (
                variant is None
                and self._written == "dense"
                and result.comparison
                and result.comparison.output_difference
            ):
                costs.append("This model's outputs depend on the padding, so they change.")
            harmful = epoch.policy == "sorted" and result.training
        if variant is not None and self._written is not None:
            cost = snippets.variant_cost(result, self._written, variant)
            costs += [] if costs and cost.startswith("Nothing") else [cost]
            code.append(snippets.variant(result, self._written, variant))
            harmful = variant == "dense" and (result.comparison is None or result.comparison.output_difference != 0)
        macs = self._macs(epoch, variant)
        ceiling = self._macs_now / macs if self._macs_now and macs else None
        ratio = self._forecast.ratio(self._now, epoch, variant) if self._now and epoch else None
        wall, outside = result.timing.wall, result.timing.outside
        if ratio is None or outside is None or not wall:
            return Option(name, title, None, None, "unknown", ceiling, " ".join(costs), snippets.joined(code), harmful)
        low, gain, high = (
            wall / (outside + (wall - outside) * ratio.value * math.exp(sign * ratio.error)) for sign in (1, 0, -1)
        )
        return Option(
            name, title, gain, (low, high), ratio.basis, ceiling, " ".join(costs), snippets.joined(code), harmful
        )

    def _macs(self, epoch: Epoch | None, variant: str | None) -> int | None:
        if epoch is None:
            return None
        work = cost_on(self._result, self._parts, epoch, variant)
        forward, backward = work.cost(self._parts), work.cost(self._parts, backward=True)
        return forward.macs + (backward.macs if backward else 0) if forward else None
