"""``verdict``: what to change, if anything, to make the cell faster."""

import textwrap
from dataclasses import dataclass, replace
from typing import Any

from ..lengths.batching import Epoch
from ..lengths.distribution import Lengths
from ..predict.forecast import Forecast
from ..predict.observed import ObservedBatches, Setting, observed_in
from ..predict.what_if import lengths_for
from ..results.change import Change
from ..results.notes import NoteKind
from ..results.result import Result
from ..support.formatting import aligned, percent, ratio
from . import choice, consequences, noise, other_waste
from .fused_cells import fusing_options
from .option import Option, OptionKind
from .options import OptionFinder
from .outside import outside_options
from .plan import Planner
from .sorted_inputs import sorting_options

# Fewer batches than this leave a sampler little to choose from.
_FEW_BATCHES = 20
_OTHER_THREADS = "Layers ran in other threads, where they are neither counted nor timed, so nothing is advised."


@dataclass(frozen=True, repr=False)
class Verdict:
    """The plan in a sentence or two, and the options: the one advised first, then the rest by gain."""

    sentence: str
    options: tuple[Option, ...] = ()
    advised: Option | None = None  # None when too little is known to advise anything.
    warning: str = ""  # The leaks that were found. They are about the results, not the time.
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        paragraphs = [textwrap.fill(text, 100) for text in (self.warning, self.sentence) if text]
        if len(self.options) > 1:
            rows = [("Option", "Whole cell", "Fewer FLOPs", "Waste left")]
            rows += [(one.title, _gain(one), ratio(one.flop_ceiling), percent(one.waste)) for one in self.options]
            paragraphs.append("\n".join(aligned(rows, "<<<<")))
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
    given = lengths_for(result, lengths)
    found = judge(result, observed, planned(setting, given))
    return replace(found, notes=(*given.notes, *found.notes))


def planned(setting: Setting, lengths: Lengths) -> Epoch:
    """The cell's policy on other lengths. Its width or budget grows to hold their longest row."""
    width = setting.max_length and max(setting.max_length, lengths.longest)
    budget = setting.max_tokens and max(setting.max_tokens, lengths.longest)
    return Setting(setting.batching, setting.batch_size, width, budget).plan(lengths)


def judge(result: Result, observed: ObservedBatches | None, instead: Epoch | None = None) -> Verdict:
    """The verdict on what was seen, or on another epoch ``instead``."""
    leaks = consequences.leaks_in(result)
    warning = " ".join(leak.sentence for leak in leaks)
    if result.used_other_threads:
        return Verdict(_OTHER_THREADS, warning=warning)
    if not result.layers:
        return Verdict("No model ran, so there is nothing to advise.")
    now = observed if instead is None else _unseen(instead)
    setting = now.setting if now else Setting()
    finder = OptionFinder(result, now, setting, Forecast(result, observed))
    inside = finder.options()
    if instead is None:
        inside += [*sorting_options(result, now), *fusing_options(result, setting)]
    outside = sorted(outside_options(result, setting), key=lambda option: -(option.gain or 0))
    cost, waste = "The leak stays." if leaks else "Nothing.", finder.waste_of(Change())
    leave = Option(OptionKind.LEAVE.value, "Leave it", 1.0, None, "measured", 1.0, cost, "", bool(leaks), waste)
    sentence, advised = Planner(result, now, leave, outside, inside).plan()
    rest = [option for option in (leave, *outside, *inside) if option is not advised]
    rest.sort(key=lambda option: (-(option.gain or 0), -(option.flop_ceiling or 0)))
    notes = (*_passed_over(result, advised, rest), *_notes(result, now, instead is None, advised))
    return Verdict(sentence, (advised, *rest) if advised else tuple(rest), advised, warning, notes)


def _unseen(epoch: Epoch) -> ObservedBatches:
    width = int(epoch.widths[0]) if epoch.policy == "fixed" else None
    setting = Setting(epoch.policy, epoch.batch_size, width, epoch.max_tokens)
    return ObservedBatches(epoch, setting, epoch.lengths, epoch.lengths)


def _gain(option: Option) -> str:
    if option.gain is None or option.name == OptionKind.LEAVE:
        return ratio(option.gain)
    return f"at most {ratio(option.gain)}" if option.basis == "upper bound" else f"{ratio(option.gain)} {option.basis}"


def _passed_over(result: Result, advised: Option | None, rest: list[Option]) -> list[str]:
    """Why no harmless option with a larger gain is the plan. A harmful one says so in its cost."""
    if advised is None or advised.change == Change() or noise.doubt(result):
        return []
    faster = (one for one in rest if one.interval and not one.harmful and (one.gain or 0) > 1.02 * (advised.gain or 0))
    return [choice.reason_against(option, advised) for option in faster][:1]


def _notes(result: Result, now: ObservedBatches | None, is_own: bool, advised: Option | None) -> list[str]:
    notes = []
    if now and is_own and now.epoch.padding_share and other_waste.can_regroup(result):
        notes += _on_the_rows(now)
    if now is None and advised and advised.basis != "upper bound" and result.forward.waste is None:
        notes.append("Nothing revealed the rows' lengths. If they are padded, give them with lengths= (--lengths).")
    if doubt := noise.doubt(result):
        notes.append(f"{doubt}, so the gains in time may be far off.")
    notes += [note.text for note in result.notes if note.kind is NoteKind.UNTIMED]
    if result.uncounted:
        notes.append("The ratios of FLOPs leave out the operators that could not be counted.")
    return notes


def _on_the_rows(now: ObservedBatches) -> list[str]:
    rows, batches = now.dataset.count, now.dataset.count / now.setting.batch_size
    if now.is_mixed:
        return [
            "The batches are not those of one data set, as with two loaders, two towers or random crops, so what "
            "bucketing would gain is unknown. Profile one source at a time, or try its lengths in what_if."
        ]
    if not now.can_reorder:
        return [
            "One batch cannot show what sorting, bucketing or truncation would gain. "
            "Profile more batches, or try the data set's lengths in what_if."
        ]
    if now.passes > 1:
        return [f"The cell went {now.passes:.2g} times over the same {rows:,} rows, so only those can be regrouped."]
    if now.passes < 1:
        return [f"The cell saw {now.rows.count:,} of its {rows:,} rows. The others are taken to be like them."]
    if batches < _FEW_BATCHES and now.setting.batching in ("fixed", "random"):
        return [f"Only {rows:,} rows were seen. Sorting or bucketing a larger data set removes more padding."]
    return []
