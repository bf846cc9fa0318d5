"""The changes to the model and its batches that are worth listing, each with its gain on the whole cell."""

from collections.abc import Iterator
from functools import cache

from ..lengths.batching import default_budget
from ..predict.forecast import Forecast
from ..predict.observed import ObservedBatches, Setting, has_layer_variants, written_variant
from ..predict.rebatching import rebatched
from ..predict.whole_cell import WholeCell
from ..results.change import Change
from ..results.result import Result
from ..results.variant import STOCK_VARIANTS, Variant
from . import consequences, other_waste, snippets
from .option import LEAST_GAIN, Option, name_and_title

_KEPT_ROWS = 0.95  # Truncation is offered at the length that this share of the rows fit in.
_LEAST_SAVING = 0.03  # Of the positions. A policy that saves fewer is as good as in use.


class OptionFinder:
    """``now`` has the batches to start from, and ``setting`` says how they are formed even if no lengths are known."""

    def __init__(self, result: Result, now: ObservedBatches | None, setting: Setting, forecast: Forecast) -> None:
        self._result, self._now, self._setting, self._forecast = result, now, setting, forecast
        self._cell = WholeCell(result, now, forecast)
        self._rebatched = cache(lambda change: now and rebatched(now, change))

    def options(self) -> list[Option]:
        """Those about padding, alone and in pairs, and whatever else has been tried."""
        policies, variants = list(self._policies()), [Change(variant=each) for each in self._other_variants()]
        pairs = [policy | variant for policy in policies[:2] if not policy.max_tokens for variant in variants]
        is_own = self._now is None or bool(self._now.batches)
        tried = [each.change for each in self._result.trials if is_own]
        if self._now and any(batch.width > max(batch.lengths) for batch in self._now.batches):
            # Its code pads to the longest row, whereas the formulas and the timings run dense at the whole width.
            variants = [change for change in variants if change.variant is not Variant.DENSE]
        changes = dict.fromkeys([*variants, *policies, *pairs, *self._truncations(), *tried])
        found = {change: option for change in changes if (option := self.option(change))}
        idle = _idle_pairs([found[pair] for pair in pairs if pair in found], found) - {*tried}
        return [option for change, option in found.items() if change not in idle]

    def option(self, change: Change) -> Option | None:
        """None if there is no code that would make the change."""
        result, after = self._result, self._after(change)
        if (code := snippets.code_for(result, self._setting, change)) is None:
            return None
        effect, gain = consequences.of_change(result, change, self._now, after), self._cell.gain(change, after)
        fewer_flops, waste = self._cell.work(change, after)
        return Option(
            *name_and_title(result, change),
            gain=gain.value if gain else None,
            interval=gain.interval if gain else None,
            basis=gain.basis if gain else "unknown",
            flop_ceiling=fewer_flops,
            cost=effect.sentence,
            code=code,
            harmful=effect.harmful,
            waste=waste,
            change=change,
            mends=effect.mends,
        )

    def waste_of(self, change: Change) -> float | None:
        return self._cell.work(change, self._after(change))[1]

    def _after(self, change: Change) -> ObservedBatches | None:
        return self._rebatched(Change(change.batching, change.batch_size, change.max_tokens, change.max_length))

    def _policies(self) -> Iterator[Change]:
        """The likeliest to be advised come first."""
        now, result = self._now, self._result
        if now is None or not other_waste.can_regroup(result):
            return
        policy, changes = now.setting.batching, [Change("random")] if now.setting.batching == "fixed" else []
        if now.can_reorder and policy != "token-budget":
            grouping = [snippets.bucketing_policy(result), "sorted"][:: 1 if result.training else -1]
            changes += [] if policy in ("bucketed", "sorted") else map(Change, grouping)
            changes.append(Change("token-budget", max_tokens=default_budget(now.dataset, now.setting.batch_size)))
        for change in changes:
            after = self._after(change)
            if after and (1 - now.epoch.padding_share) < (1 - _LEAST_SAVING) * (1 - after.epoch.padding_share):
                yield change

    def _truncations(self) -> list[Change]:
        now = self._now
        if now is None or not now.can_reorder or not other_waste.can_regroup(self._result):
            return []
        cut = now.dataset.quantile(_KEPT_ROWS)
        return [Change(max_length=cut)] if 0 < cut < now.dataset.longest else []

    def _other_variants(self) -> list[Variant]:
        """``accelerate`` and ``unpad`` are offered only where they have been timed."""
        result, written = self._result, written_variant(self._result)
        if written is None or self._now is None:
            return []
        timed = {*(result.comparison.seconds if result.comparison else ()), *self._forecast.variants}
        faster = [each for each in Variant if each in timed and each not in (*STOCK_VARIANTS, written)]
        if not has_layer_variants(result):
            return faster
        return [*faster, Variant.DENSE if written.skips_padding else Variant.PACKED]


def _idle_pairs(pairs: list[Option], found: dict[Change, Option]) -> set[Change]:
    """A harmless pair is listed if it beats each of its halves, and so is the best of them all."""

    def beats_its_halves(pair: Option) -> bool:
        halves = (found.get(Change(pair.change.batching)), found.get(Change(variant=pair.change.variant)))
        return (pair.gain or 0) > LEAST_GAIN * max(1, *((half and half.gain) or 0 for half in halves))

    harmless = [pair for pair in pairs if not pair.harmful]
    best = [max(harmless, key=key) for key in (_gain, _fewer_flops) if harmless]
    return {pair.change for pair in pairs if pair not in best and (pair.harmful or not beats_its_halves(pair))}


def _gain(option: Option) -> tuple[float, float]:
    return option.gain or 0, option.flop_ceiling or 0


def _fewer_flops(option: Option) -> tuple[bool, float]:
    return option.change.variant not in STOCK_VARIANTS, option.flop_ceiling or 0
