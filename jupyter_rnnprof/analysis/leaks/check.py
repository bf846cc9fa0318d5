"""Decides which calls of a run are checked for leaks, has the child check them, and gathers what it found.

Only a model's first leak is named, since it changes all that follows. A few rows stand for all, so a leak that needs
other values or lengths is missed, and the size found is that of the row that was checked. A generating loop is checked
by its first call, which misses a mask that only later turns forget.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from ...capture.ledger.groups import CallGroup
from ...capture.ledger.ledger import Ledger
from ...capture.naming.layers import LayerId, LayerNames
from ...rerun.axes import is_padded
from ...rerun.child import Child
from ...rerun.errors import CannotRerun
from ...results.batch import common_unit
from ...results.leak import Cause, Leak, LeakCheck, VariantEffect
from ...results.variant import Variant
from ...support.guards import UserCodeError
from ..fidelity import OTHER_WORK
from ..figures import GroupAnalysis
from ..setups import ProbeSetup
from .describing import FoundLeak, describe
from .loss import loss_leaks, pooling_leaks
from .reruns import TracedReruns
from .rows import SHORTEST, CheckedRow
from .sample_check import SampleCheck, SampleFindings
from .trace import Trace

MOST_RERUNS = 10  # Of each model.
_A_ROW = 2  # Re-runs: without its padding, and with it.
_BY_MASK = (Cause.MEAN, Cause.SOFTMAX, Cause.MISSING_MASK, Cause.INVERTED_MASK, Cause.LAST_COLUMN, Cause.FIRST_COLUMN)
_NO_PADDING = "none of its batches had padding"
_MADE_UP_FOR = "the cell scales a mean or subtracts from a sum over its padded width, which may make up for the padding"


def check_leaks(
    ledger: Ledger, analyses: list[GroupAnalysis], child: Child, progress: Callable[[float], None] | None
) -> LeakCheck:
    """``progress`` is called with the fraction done."""
    chosen, unchecked = _choose([*analyses, *map(_first_turn, ledger.first_turns)])
    findings: list[tuple[LayerId, SampleFindings]] = []
    spent: Counter[LayerId] = Counter()
    for index, (model, analysis) in enumerate(chosen):
        later = sum(other is model for other, _ in chosen[index + 1 :])
        reserved = later and _A_ROW * later + 1  # One more tells a leak from noise.
        prompts = not analysis.group.entries and _prompts_end_in_padding(ledger, model)
        task = partial(
            _check, analysis.group, analysis.setup, ledger.names, MOST_RERUNS - spent[model], reserved, prompts
        )
        try:
            findings.append((model, found := child.run(task)))
            spent[model] += found.reruns
        except CannotRerun as error:
            found = SampleFindings(doubt=str(error))
        if found.doubt and not found.leaks:
            unchecked.setdefault(model.name, found.doubt)
        if progress is not None:
            progress((index + 1) / len(chosen))
    in_cell, leaks = loss_leaks(ledger), dict[object, Leak]()
    in_models = [describe(leak, common_unit(ledger.units)) for _, found in findings for leak in found.leaks]
    for leak in [*in_models, *pooling_leaks(ledger), *(in_cell or ())]:
        leaks.setdefault((leak.model, leak.layer, leak.cause, leak.place), leak)
    unchecked |= dict.fromkeys(ledger.losses.in_doubt(), _MADE_UP_FOR)
    done = [(model, found) for model, found in findings if found.leaks or not found.doubt]
    return LeakCheck(
        leaks=tuple(sorted(leaks.values(), key=lambda leak: leak.kind == "loss")),
        checked=tuple(dict.fromkeys(model.name for model, _ in done)),
        unchecked=unchecked,
        tolerance=max((found.tolerance for _, found in done), default=0.0),
        reruns=spent.total(),
        loss_checked=in_cell is not None,
        effect=_effect(ledger, analyses, done),
    )


def _first_turn(group: CallGroup) -> GroupAnalysis:
    """It stands for its loop. No probe has been made of it."""
    if (sample := group.sample) is None:
        return GroupAnalysis(group, obstacle="it has been deleted")
    return GroupAnalysis(group, setup=ProbeSetup(sample.layouts[0], None, False, (SHORTEST,) * len(sample.axes)))


def _choose(analyses: list[GroupAnalysis]) -> tuple[list[tuple[LayerId, GroupAnalysis]], dict[str, str]]:
    """One group for each way in which a model was called with padding, and why other models cannot be checked."""
    chosen: dict[object, tuple[LayerId, GroupAnalysis]] = {}
    unchecked, unpadded = dict[str, str](), dict[str, str]()
    first_turns = {one.group.model for one in analyses if not one.group.entries and one.group.sample}
    for analysis in analyses:
        group, sample = analysis.group, analysis.group.sample
        axes = [*(axis for entry in group.entries for axis in entry.axes), *(sample.axes if sample else ())]
        if group.turns and group.model in first_turns:
            continue
        padded = any(is_padded(axis) or (axis.inner and is_padded(axis.inner)) for axis in axes)
        if group.model is None:
            cells = (layer.name for layer in group.tallies if layer.cell and padded)
            unchecked |= dict.fromkeys(cells, "the loop over its positions is outside any model")
        elif not padded:
            unknown = any(axis.lengths is None for axis in axes) and not any(axis.lengths for axis in axes)
            reason = "nothing revealed its rows' lengths" if unknown or not axes else _NO_PADDING
            (unchecked if unknown else unpadded).setdefault(group.model.name, reason)
        elif sample is None:
            looped = (
                "the first call of its generating loop could not be kept"
                if group.turns
                else "it cannot be called again on its own"
            )
            unchecked.setdefault(group.model.name, group.obstacle or analysis.obstacle or looped)
        elif analysis.obstacle == OTHER_WORK:
            unchecked.setdefault(group.model.name, "a re-run does other work than it did, as when a hook changes it")
        else:
            (training, _, leaves, _), *_ = group.signature
            chosen.setdefault((group.model, training, tuple(path for path, _ in leaves)), (group.model, analysis))
    return list(chosen.values()), unchecked or ({} if chosen else unpadded)


def _check(
    group: CallGroup,
    setup: ProbeSetup | None,
    names: LayerNames,
    allowed: int,
    reserved: int,
    prompts: bool,
    progress: Callable[[float], None],
) -> SampleFindings:
    """The child's part. A model's first group is checked the most closely, but leaves the re-runs ``reserved``."""
    sample, model, first = group.sample, group.model, allowed == MOST_RERUNS
    assert sample is not None and model is not None  # noqa: PT018
    row, reruns = CheckedRow(sample, setup), TracedReruns(sample, names, setup.muted if setup else (), allowed)
    found, varied = SampleFindings(), set(row.varied)

    def checked(row: CheckedRow, plain: Trace, thorough: bool) -> SampleCheck:
        check = SampleCheck(model, row, reruns, plain, group.used_outputs, prompts)
        check.run(thorough)
        return check

    try:
        if varied:
            check = checked(row, reruns.first(row.plain()), first)
            if any(map(_may_come_from_thinning, check.found.leaks)):
                whole = CheckedRow(sample, setup, thin=False)
                confirmed = checked(whole, reruns.run(whole.plain()), first)
                check = check if confirmed.found.leaks else confirmed  # A long row's trace may not have fitted.
            found = replace(check.found, effect=check.other_variant() if first else None, by_position=check.by_position)
    except UserCodeError as error:
        found.doubt = str(error) if isinstance(error, CannotRerun) else f"it fails on a batch of other sizes ({error})"
    if varied and not found.leaks and not found.doubt and reruns.left >= max(reserved, 1) + _A_ROW:
        second = CheckedRow(sample, setup, after=row)
        second = second if set(second.varied) <= varied else CheckedRow(sample, setup, after=row, thin=False)
        with suppress(UserCodeError):  # It may be too short for the model.
            if second.takes_wider:
                check = checked(second, reruns.run(second.plain()), False)
                found.leaks = [leak for leak in check.found.leaks if not _may_come_from_thinning(leak)]
                varied.update(() if check.found.doubt else second.varied)
                if found.effect and reruns.left > reserved and (effect := check.other_variant()):
                    found.effect = max(found.effect, effect, key=lambda one: one.difference)
    found.doubt, found.reruns = found.doubt or _left_out(group, row, varied, prompts), allowed - reruns.left
    return found


def _may_come_from_thinning(leak: FoundLeak) -> bool:
    """A row may have lost the marker or the span that a mask is made from, and a mask that hides all hides nothing."""
    return leak.thinned and leak.cause in _BY_MASK


def _prompts_end_in_padding(ledger: Ledger, model: LayerId) -> bool:
    turns = (
        entry for group in ledger.groups.values() if group.turns and group.model is model for entry in group.entries
    )
    prompts = (turn.axes[1] for turn in turns if turn.prefill and turn.axes)
    return any(is_padded(prompt) and prompt.side == "right" for prompt in prompts)


def _left_out(group: CallGroup, row: CheckedRow, varied: set[int], prompts: bool) -> str | None:
    """Why a group that showed no leak is still not known to be clean."""
    calls = [*(entry.axes for entry in group.entries), group.sample.axes if group.sample else ()]
    missed = {index for axes in calls for index, axis in enumerate(axes) if is_padded(axis)} - varied
    if missed & set(row.pinned):
        return "it or one of its arguments holds for one width only, so its padding cannot be taken away"
    if any(axis.inner and is_padded(axis.inner) for axes in calls for axis in axes):
        return "the padding of the sequences inside its positions cannot be taken away"
    if missed or not varied:
        return "one of its sequences had no padding in the rows that were checked"
    return "it generates from prompts that are padded on the right, and so may go on from padding" if prompts else None


def _effect(
    ledger: Ledger, analyses: list[GroupAnalysis], done: list[tuple[LayerId, SampleFindings]]
) -> VariantEffect | None:
    """Known only if it is for every model that has a recurrent layer."""
    recurrent = {layer for layer, stats in ledger.stats.items() if stats.recurrent}
    models = {one.group.model for one in analyses if recurrent & one.group.tallies.keys()}
    handed_on = any(axis.computed for one in analyses for entry in one.group.entries[:1] for axis in entry.axes)
    effects = {}
    for model, found in done:
        # What reads its padded positions may be right only because unpacking fills them with zeros.
        read_on = found.by_position and (handed_on or model.name in ledger.losses.pooled)
        if (effect := found.effect) and not (read_on and effect.variant is Variant.DENSE and not effect.difference):
            effects[model] = effect
    if not effects or not models <= effects.keys() or len({one.variant for one in effects.values()}) > 1:
        return None
    changed = [one for one in effects.values() if one.difference]
    worst = max(effects.values(), key=lambda one: one.difference)
    return VariantEffect(worst.variant, worst.difference, bool(changed) and all(one.mends for one in changed))
