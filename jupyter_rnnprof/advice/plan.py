"""The one plan, in a few sentences: any leak first, then what to change, what that gains and what waste is left.

Where the times can be trusted, the first of these holds: the largest part of the time outside the model, if most of the
cell's time is there; the fastest option that mends a leak; the fastest harmless one whose gain is clear; a large bound
outside the model; a likely gain with a wide interval, chosen by FLOPs. "Leave it" needs every harmless option for the
padding to have been timed. Where they cannot, the plan goes by counted FLOPs, which are the same from run to run.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ..predict.observed import ObservedBatches
from ..predict.whole_cell import unwatched
from ..results.result import Result
from ..support.formatting import percent, ratio
from . import choice, consequences, noise, other_waste
from .option import LEAST_GAIN, Option, in_sentence, is_mended

_NO_LENGTHS = "The lengths are unknown: if the rows are padded, give them with lengths= (--lengths)."
_WORTH_A_REASON = 1.2  # "Leave it" says why it passes over a gain of this much.
_LARGE_BOUND = 1.5


@dataclass(frozen=True)
class Planner:
    """``outside`` has the options about the time outside the model, largest first, and ``inside`` the rest."""

    result: Result
    now: ObservedBatches | None
    leave: Option
    outside: Sequence[Option]
    inside: Sequence[Option]

    def plan(self) -> tuple[str, Option | None]:
        """The sentences, and the option to take; None if too little is known."""
        if self.result.timing.outside is None:
            return self._after_leaks(f"The model could not be timed, so nothing is advised. {self._unadvised()}"), None
        if doubt := noise.doubt(self.result):
            return self._under_noise(doubt)
        best = self._mending() or choice.fastest(self._harmless)
        timing = unwatched(self.result.timing)
        is_mostly_outside = (timing.outside or 0) > timing.wall / 2
        if self.outside and (is_mostly_outside or (not best and (self.outside[0].gain or 0) >= _LARGE_BOUND)):
            return self._outside_first(best), self.outside[0]
        if best:
            return self._steps(best, self._promise(best)), best
        if unsure := [option for option in self._harmless if choice.is_unsure(option)]:
            return self._with_wide_spread(unsure)
        return self._nothing_clear()

    @property
    def _harmless(self) -> list[Option]:
        """If packing mends a leak, the plan packs: other gains would not hold once the leak was mended."""
        harmless = [option for option in self.inside if not option.harmful]
        return [option for option in harmless if option.mends] or harmless

    def _mending(self) -> Option | None:
        """Even at a loss."""
        fixes = [option for option in self._harmless if option.mends and option.gain]
        return choice.fastest(fixes) or max(fixes, key=lambda option: option.gain or 0, default=None)

    def _under_noise(self, doubt: str) -> tuple[str, Option | None]:
        again = "Profile it again when the machine is quiet."
        if best := choice.by_counts(self._harmless):
            steps = self._steps(best, f"{ratio(best.flop_ceiling)} fewer FLOPs{self._waste(best)}")
            return f"{steps} {doubt}, so this rests on counted FLOPs, and not on times.", best
        if best := choice.beyond_noise(self._harmless):
            return f"{self._steps(best, self._promise(best))} {doubt}, so that figure is rough. {again}", best
        counted = self._explanation() or f"{self._padding()}."
        return self._after_leaks(f"{doubt}, and counted FLOPs show nothing sure to gain. {counted} {again}"), None

    def _with_wide_spread(self, unsure: list[Option]) -> tuple[str, Option | None]:
        best = choice.by_counts(unsure)
        option = best or max(unsure, key=lambda option: option.gain or 0)
        assert option.interval is not None
        spread = f"anywhere from {ratio(option.interval[0])} to {ratio(option.interval[1])} as fast"
        cause = "as happens with a slow model or a busy machine. A trial narrows that"
        if best is None:
            return self._after_leaks(f'{self._padding()}. "{option.title}" may be {spread}, {cause}.'), None
        steps = self._steps(best, f"{ratio(best.flop_ceiling)} fewer FLOPs{self._waste(best)}")
        return f"{steps} This rests on counted FLOPs: it may be {spread}, {cause}.", best

    def _outside_first(self, best: Option | None) -> str:
        timing, first = self.result.timing, self.outside[0]
        share = (timing.outside or 0) / timing.wall
        reason = (
            f"{percent(share)} of the cell's time is outside the model, and this could gain up to {ratio(first.gain)}"
        )
        then = f" Then {in_sentence(best)}{_mends(best)}: {self._promise(best)}." if best else ""
        unknown = "" if self.now or best or self._explanation() else f" {_NO_LENGTHS}"
        return f"{self._steps(first, reason, best)}{then}{unknown}"

    def _nothing_clear(self) -> tuple[str, Option | None]:
        now = self.now
        timed, untimed = any(one.gain for one in self.inside), [one for one in self.inside if one.gain is None]
        is_padded = now is not None and now.epoch.padding_share > other_waste.LITTLE_WASTE
        if now is None or self._explanation() or (untimed and not timed):
            return self._after_leaks(self._unadvised()), None
        if is_padded and any(not option.harmful for option in untimed):
            return self._after_leaks(self._unadvised()), None
        if leaks := consequences.leaks_in(self.result):
            which = "leaks" if leaks[1:] else "leak"
            return f"Mend the {which}. As for speed, no harmless option that was timed is clearly faster.", None
        passed = [one for one in (*self.outside, *self.inside) if (one.gain or 0) >= _WORTH_A_REASON]
        reasons = [choice.reason_against(one, self.leave) for one in sorted(passed, key=lambda one: -(one.gain or 0))]
        if is_padded and now.is_mixed:
            return f"{self._padding()}, and no option that could be judged is clearly faster.", None
        if is_padded and not now.can_reorder and not choice.fastest(self.inside):
            return f"{self._padding()}. It takes more than one batch to judge sorting or bucketing.", None
        none = "" if now.epoch.padding_share else "no padding was found, and "
        return " ".join(
            [f"Leave it: {none}no{' harmless' * bool(reasons)} option is clearly faster.", *reasons]
        ), self.leave

    def _steps(self, option: Option, outcome: str, then: Option | None = None) -> str:
        leaks = consequences.leaks_in(self.result)
        left = [leak for leak in leaks if not is_mended(leak, then or option)]
        if left:
            which = ("other " if len(left) < len(leaks) else "") + ("leaks" if left[1:] else "leak")
            return f"First mend the {which}. Then {in_sentence(option)}{_mends(option)}: {outcome}."
        if self._has_no_padding():
            return f"No padding was found. {option.title}: {outcome}."
        return f"{option.title}{_mends(option)}: {outcome}."

    def _after_leaks(self, sentences: str) -> str:
        leaks = consequences.leaks_in(self.result)
        return f"Mend the {'leaks' if leaks[1:] else 'leak'}. {sentences}" if leaks else sentences

    def _promise(self, option: Option) -> str:
        basis = "predicted, by extrapolation" if option.basis == "extrapolated" else option.basis
        return f"the whole cell would run {ratio(option.gain)} as fast ({basis}){self._waste(option)}"

    def _waste(self, option: Option) -> str:
        before, after = self.leave.waste, option.waste
        if before is None or after is None or not (before or after):
            return ""
        if percent(before) == percent(after):
            return f", and the padding waste would stay at {percent(after)}"
        moves = "fall" if after < before else "rise"
        return f", and the padding waste would {moves} from {percent(before)} to {percent(after)}"

    def _has_no_padding(self) -> bool:
        if self.result.forward.waste or self.result.padding_share or self.result.one_width:
            return False
        return self.now is None or not self.now.epoch.padding_share

    def _explanation(self) -> str | None:
        is_own = self.now is None or bool(self.now.batches) or not other_waste.can_regroup(self.result)
        return other_waste.explanation(self.result, self.now.epoch if self.now else None) if is_own else None

    def _padding(self) -> str:
        share = self.now.epoch.padding_share if self.now else 0
        waste = self.leave.waste
        skipped = f", but only {percent(waste)} of the FLOPs" if waste is not None and waste < share / 2 else ""
        return f"Padding is {percent(share)} of the {self.result.unit}{skipped}" if share else "No padding was found"

    def _unadvised(self) -> str:
        """What is known, short of advice."""
        if explanation := self._explanation():
            return explanation
        timed = ", and no option that was timed is clearly faster" * any(option.gain for option in self.inside)
        if self.now is None:
            return f"{self._padding()}{timed}. {_NO_LENGTHS}"
        untimed = [option for option in self._harmless if option.gain is None]
        saving = [option for option in untimed if (option.flop_ceiling or 0) >= LEAST_GAIN]
        most = choice.by_counts(saving) or max(saving, key=lambda option: option.flop_ceiling or 0, default=None)
        if most is None:
            return (
                f"{self._padding()}{timed}. What the {'other ' * bool(timed)}options would gain has not been measured."
            )
        saved = percent(1 - 1 / (most.flop_ceiling or 1))
        return (
            f'{self._padding()}{timed}. "{most.title}" would save {saved} of the FLOPs; its time has not been measured.'
        )


def _mends(option: Option) -> str:
    return ", which mends the leak" if option.mends else ""
