"""``verdict``: what to change, if anything, to make the cell faster."""

import textwrap
from dataclasses import dataclass, replace
from typing import Any

from ..lengths.batching import Epoch
from ..lengths.distribution import Lengths
from ..predict.forecast import Forecast
from ..predict.observed import ObservedBatches, Setting, observed_in, written_variant
from ..predict.what_if import lengths_for
from ..results.notes import NoteKind
from ..results.result import Result
from ..results.variant import Variant
from ..support.formatting import aligned, percent, ratio
from . import consequences, other_waste
from .options import LEAST_GAIN, Option, OptionFinder, OptionKind, is_clear

# Options are tried from the least disruptive on, and a later one must beat an earlier one by this much.
_WORTH_THE_TROUBLE = 1.1
# Fewer batches than this leave a sampler little to choose from.
_FEW_BATCHES = 20
_NO_LENGTHS = "The lengths are unknown, so padding cannot be judged. Give them with lengths= (--lengths)."
_OTHER_THREADS = "Layers ran in other threads, where they are neither counted nor timed, so nothing is advised."
_LEAVE = Option(OptionKind.LEAVE, "Leave it", 1.0, None, "measured", 1.0, "Nothing.", "")
_LEAVE_LEAKING = replace(_LEAVE, cost="The leak stays.", harmful=True)


@dataclass(frozen=True, repr=False)
class Verdict:
    """The answer in a sentence, and the options: the one advised first, then the rest by gain."""

    sentence: str
    options: tuple[Option, ...] = ()
    advised: Option | None = None  # None when too little is known to advise anything.
    warning: str = ""  # The leaks that were found. They are about the results, not the time.
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        paragraphs = [textwrap.fill(text, 100) for text in (self.warning, self.sentence) if text]
        if len(self.options) > 1:
            rows = [("Option", "Whole cell", "FLOP ceiling")]
            rows += [(option.title, _gain(option), ratio(option.flop_ceiling)) for option in self.options]
            paragraphs.append("\n".join(aligned(rows, "<<<")))
        if self.advised and self.advised.code:
            cost = textwrap.fill(f"{self.advised.title}. Cost: {self.advised.cost}", 100)
            paragraphs += [cost, textwrap.indent(self.advised.code, "    ")]
        return "\n\n".join([*paragraphs, *(textwrap.fill(note, 100) for note in self.notes)])


def verdict(result: Result, lengths: Any = None) -> Verdict:
    """The verdict on the cell's own batches, or on ``lengths`` batched as the cell batched its own."""
    observed = observed_in(result)
    if lengths is None:
        return judge(result, observed)
    setting = observed.setting if observed else Setting()
    return judge(result, observed, planned(setting, lengths_for(result, lengths)))


def planned(setting: Setting, lengths: Lengths) -> Epoch:
    """The cell's policy on other lengths. Its width or budget grows to hold their longest row."""
    width = setting.max_length and max(setting.max_length, lengths.longest)
    budget = setting.max_tokens and max(setting.max_tokens, lengths.longest)
    return Setting(setting.batching, setting.batch_size, width, budget).plan(lengths)


def judge(result: Result, observed: ObservedBatches | None, instead: Epoch | None = None) -> Verdict:
    """The verdict on what was seen, or on another epoch ``instead``."""
    now = instead or (observed.epoch if observed else None)
    leaks = consequences.leaks_in(result)
    warning = " ".join(leak.sentence for leak in leaks)
    if result.used_other_threads:
        return Verdict(_OTHER_THREADS, warning=warning)
    if not result.layers:
        return Verdict("No model ran, so there is nothing to advise.")
    setting = Setting(now.policy, now.batch_size, None, now.max_tokens) if now else Setting()
    reorder = instead is not None or (observed is not None and observed.distinct_batches > 1)
    finder = OptionFinder(result, now, setting, Forecast(result, observed))
    outside = sorted(finder.of_outside(), key=lambda option: -(option.gain or 0))
    regrouped = finder.of_batching(reorder) if other_waste.can_regroup(result) else ()
    inside = _without_idle_pairs([*finder.of_variants(), *regrouped])
    sentence, advised = _advice(result, now, outside, inside, reorder, instead is None)
    regroups_own = instead is None and other_waste.can_regroup(result)
    leave = _LEAVE_LEAKING if leaks else _LEAVE
    rest = [option for option in (leave, *outside, *inside) if option is not advised]
    rest.sort(key=lambda option: (-(option.gain or 0), -(option.flop_ceiling or 0)))
    options = (advised, *rest) if advised else tuple(rest)
    return Verdict(sentence, options, advised, warning, _notes(result, observed if regroups_own else None))


def _gain(option: Option) -> str:
    if option.gain is None or option.kind is OptionKind.LEAVE:
        return ratio(option.gain)
    return f"at most {ratio(option.gain)}" if option.basis == "upper bound" else f"{ratio(option.gain)} {option.basis}"


def _without_idle_pairs(options: list[Option]) -> list[Option]:
    """Two changes together are listed only if they do no harm, and beat each of them alone."""
    gains = {(option.kind, option.variant): option.gain or 0 for option in options}

    def is_worth_it(pair: Option) -> bool:
        alone = max(1, gains[pair.kind, None], gains[OptionKind.VARIANT, pair.variant])
        return not pair.harmful and (pair.gain or 0) > LEAST_GAIN * alone

    return [option for option in options if not option.is_pair or is_worth_it(option)]


def _best(options: list[Option]) -> Option | None:
    clear = [option for option in options if is_clear(option)]
    # Running dense is safe only for the model as it is now, and accelerating for any, so dense must be surely faster.
    exact = max(
        (option.interval[1] for option in clear if option.interval and option.variant is Variant.ACCELERATED), default=0
    )
    clear = [one for one in clear if one.variant is not Variant.DENSE or (one.interval and one.interval[0] > exact)]
    top = max((option.gain or 0 for option in clear), default=0)
    near = [option for option in clear if (option.gain or 0) * _WORTH_THE_TROUBLE >= top]
    return min(near, key=_trouble, default=None)


def _trouble(option: Option) -> tuple[bool, bool, bool, float]:
    unpacks = option.variant is Variant.DENSE and not option.is_pair
    one_line = option.variant is Variant.UNPADDED
    return option.is_pair, unpacks or option.kind is OptionKind.TOKEN_BUDGET, not one_line, -(option.gain or 0)


def _mends(result: Result, option: Option) -> bool:
    written = written_variant(result)
    if option.kind is not OptionKind.VARIANT or option.variant is None or written is None:
        return False
    return consequences.of_variant(result, written, option.variant).mends


def _advice(
    result: Result, now: Epoch | None, outside: list[Option], inside: list[Option], reorder: bool, as_seen: bool
) -> tuple[str, Option | None]:
    timing = result.timing
    other = other_waste.explanation(result, now) if as_seen or not other_waste.can_regroup(result) else None
    if timing.outside is None:
        known = other or (f"{_padding(now, timed=False)} {_without_times(inside)}" if now else _NO_LENGTHS)
        return f"The model could not be timed, so nothing is advised. {known}", None
    if outside and timing.outside > timing.wall / 2:
        first, share = outside[0], timing.outside / timing.wall
        sentence = (
            f"{first.title} first: {percent(share)} of the cell's time is outside the model, "
            f"so no change to the model or its padding can gain more than {ratio(1 / share)}."
        )
        return sentence if now or other else f"{sentence} {_NO_LENGTHS}", first
    if best := _best([option for option in inside if not option.harmful]):
        return f"{best.title}: {_promise(best)}.", best
    if other or now is None:
        return other or _NO_LENGTHS, None
    if fixes := [option for option in inside if option.gain and _mends(result, option)]:
        fix = max(fixes, key=lambda option: option.gain or 0)
        which = "the leak in the layers" if len(consequences.leaks_in(result)) > 1 else "the leak"
        return f'No option is clearly faster, but "{fix.title}" mends {which}, at {ratio(fix.gain)} the speed.', fix
    timed, is_padded = any(option.gain for option in inside), now.padding_share > other_waste.LITTLE_WASTE
    untimed = [option for option in inside if option.gain is None]
    if (untimed and not timed) or (is_padded and any(not option.harmful for option in untimed)):
        return f"{_padding(now, timed)} {_without_times(untimed)}", None
    if leaks := consequences.leaks_in(result):
        which = "leaks" if leaks[1:] else "leak"
        return f"Mend the {which}. As for speed, no harmless option that was timed is clearly faster.", None
    if drastic := _best(inside):
        return f'Leave it. Only "{drastic.title}" is clearly faster, at {ratio(drastic.gain)}. {drastic.cost}', _LEAVE
    if is_padded and not reorder:
        return f"{_padding(now, timed)} It takes more than one batch to judge sorting or bucketing.", None
    if not now.padding_share:
        return "Leave it: these batches have no padding, and no option is clearly faster.", _LEAVE
    return "Leave it: no option is clearly faster.", _LEAVE


def _padding(now: Epoch, timed: bool) -> str:
    start = f"Padding is {percent(now.padding_share)} of the steps" if now.padding_share else "There is no padding"
    return f"{start}, and no option that was timed is clearly faster." if timed else f"{start}."


def _without_times(untimed: list[Option]) -> str:
    # Packing often costs time, and a token budget changes the batch size, so they must save clearly more.
    handicaps = dict.fromkeys(
        [(OptionKind.VARIANT, Variant.PACKED), (OptionKind.TOKEN_BUDGET, None)], _WORTH_THE_TROUBLE
    )
    saving = [option for option in untimed if not option.harmful and (option.flop_ceiling or 0) >= LEAST_GAIN]
    if not saving:
        return "What the options would gain has not been measured."
    most = max(saving, key=lambda option: (option.flop_ceiling or 1) / handicaps.get((option.kind, option.variant), 1))
    saved = percent(1 - 1 / (most.flop_ceiling or 1))
    return f'"{most.title}" would save {saved} of the FLOPs; its effect on time has not been measured.'


def _promise(option: Option) -> str:
    part = "the model" if option.variant is Variant.UNPADDED else "its recurrent layers"
    basis = {"measured": f"measured on {part}", "extrapolated": "predicted, by extrapolation"}
    return f"the whole cell would run {ratio(option.gain)} as fast ({basis.get(option.basis, option.basis)})"


def _notes(result: Result, observed: ObservedBatches | None) -> tuple[str, ...]:
    notes = []
    if observed and observed.distinct_batches == 1:
        notes.append(
            "One batch cannot show what sorting, bucketing or truncation would gain. "
            "Profile more batches, or try the data set's lengths in what_if."
        )
    elif observed and observed.distinct_batches < _FEW_BATCHES and observed.setting.batching in ("fixed", "random"):
        notes.append(
            f"These gains come from regrouping only {observed.distinct_batches} batches. "
            "Sorting or bucketing a whole data set removes more padding."
        )
    notes += [note.text for note in result.notes if note.kind is NoteKind.UNTIMED]
    if result.uncounted:
        notes.append("FLOP ceilings leave out the operators that could not be counted.")
    return tuple(notes)
