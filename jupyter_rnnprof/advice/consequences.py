"""What an option does to the whole model's results. Only the leak check can tell, and a layer's own outputs cannot."""

import math
from dataclasses import dataclass

from ..lengths.batching import Epoch
from ..predict.observed import ObservedBatches, written_variant
from ..results.change import Change
from ..results.leak import Leak, VariantEffect
from ..results.result import Result
from ..results.trial import TimedChange
from ..results.variant import Variant
from ..support.formatting import listed, percent
from .snippets import is_left_padded


@dataclass(frozen=True)
class Consequence:
    sentence: str
    harmful: bool = False
    mends: bool = False


def leaks_in(result: Result) -> tuple[Leak, ...]:
    """Those that were found. That there are none does not make a run clean."""
    return result.leak_check.leaks if result.leak_check else ()


def of_variant(result: Result, written: Variant, wanted: Variant) -> Consequence:
    """Of taking the model from one variant to another."""
    if wanted is Variant.UNPADDED:
        return _of_unpadding(result)
    if written is Variant.UNPADDED or written.skips_padding == wanted.skips_padding:
        return Consequence("Nothing: outputs and gradients stay the same, to rounding.")
    effect = _effect(result, wanted)
    if effect is None:
        change = "stop reading" if wanted.skips_padding else "read"
        return Consequence(
            f"The layers would {change} padding, and the model's results were not shown to stay the same.", harmful=True
        )
    size = f" by up to {percent(effect.difference)}" if math.isfinite(effect.difference) else ""
    if effect.mends:
        return Consequence(
            f"This mends the leak, so the model's results change{size}. Trained weights may need tuning again.",
            mends=True,
        )
    if not effect.difference:
        # Only real positions were compared, and a pooling or a loss in the cell can read the others.
        outside = {leak.kind for leak in leaks_in(result) if leak.layer is None}
        if "output" in outside:
            return Consequence("The pooled results would change, since they read the padded positions.", harmful=True)
        loss = " The loss would change, since padding leaks into it." if outside else ""
        return Consequence(f"The model's results were shown to stay the same.{loss}")
    if wanted.skips_padding:
        stays = ", and the leak would stay" if any(leak.kind == "output" for leak in leaks_in(result)) else ""
        return Consequence(f"The model's results would change{size}{stays}.", harmful=True)
    return Consequence(f"Wrong results: the model would read padding, and its results change{size}.", harmful=True)


def _of_unpadding(result: Result) -> Consequence:
    """``unpad`` checks the model itself, but not what the cell does with its outputs at padded positions."""
    if leaks_in(result):
        return Consequence("The results would change, since padding leaks into them.", harmful=True)
    checked = result.leak_check is not None and result.leak_check.loss_checked
    dropout = " Any dropout draws other masks." if result.training else ""
    loss = "" if checked else " Code outside the model must ignore its outputs at padded positions."
    return Consequence(f"The model's results were shown to stay the same, to rounding.{dropout}{loss}")


def _effect(result: Result, wanted: Variant) -> VariantEffect | None:
    """The check's finding for this variant, or for the stock one that gives the same results."""
    effect = result.leak_check.effect if result.leak_check else None
    return effect if effect and effect.variant.skips_padding == wanted.skips_padding else None


def _of_other_padding(result: Result, *, mended: bool = False) -> str:
    """Of giving rows another amount of padding; empty if it was shown not to matter.

    ``mended`` is for a change that comes together with the fix for the leak in the model's layers.
    """
    check, kinds = result.leak_check, {leak.kind for leak in leaks_in(result) if not (mended and leak.layer)}
    if "output" in kinds:
        return "The model's results would change, since padding leaks into them."
    sentences = ["The loss would change, since padding leaks into it."] if "loss" in kinds else []
    if check is None or check.unchecked or not check.checked:
        sentences.append("The results may change, since the model could not be checked for leaks.")
    return " ".join(sentences)


def of_change(
    result: Result, change: Change, now: ObservedBatches | None, after: ObservedBatches | None
) -> Consequence:
    """Of all its parts. ``after`` has the batches that it would make of those ``now``."""
    written, variant = written_variant(result), change.variant
    effect = of_variant(result, written, variant) if variant and written else Consequence("")
    costs = [_of_policy(result, after.epoch) if change.batching and after else ""]
    if change.max_length and now and after:
        cut = now.dataset.count - int(now.dataset.counts[now.dataset.values <= change.max_length].sum())
        lost = 1 - now.dataset.truncated(change.max_length).total / now.dataset.total
        share = percent(cut / now.dataset.count, 1)
        costs.append(f"Loses data: {percent(lost, 1)} of the {result.unit}, from {share} of the rows.")
    elif change.rebatches and now and now.epoch.padding_share:
        costs.append(_of_other_padding(result, mended=effect.mends))
    if change.batch_size:
        learning = ", and fewer updates, so the learning rate may need tuning" * result.training
        costs.append(f"More memory{learning}.")
    if change.no_grad:
        costs.append("No backward can follow. None did in this cell.")
    if change.frozen:
        costs.append(f"No gradients for {listed(change.frozen)}, which no optimiser in this cell updates.")
    if change.threads:
        costs.append("The thread count holds for the whole process.")
    if variant and written:
        recomputes = variant.skips_padding != written.skips_padding
        costs.append(effect.sentence if recomputes or not any(costs) or variant is Variant.UNPADDED else "")
        if recomputes and variant.skips_padding and is_left_padded(result):
            costs.append("Moving the padding to the right and back is not in the gain.")
    sentence = " ".join(filter(None, costs)) or "Nothing: the model's results do not depend on the padding."
    harmful = effect.harmful or bool(change.max_length) or (change.batching == "sorted" and result.training)
    return Consequence(sentence, harmful, effect.mends)


def _of_policy(result: Result, epoch: Epoch) -> str:
    """Apart from what other padding does to the results."""
    if epoch.policy == "random":
        return ""
    if not result.training:
        if result.loop.pipeline:
            return "Nothing that you see: the results are put back in the order of the inputs."
        return "Results come out in another order, so put them back before you match them with anything kept apart."
    if epoch.policy == "sorted":
        return "No shuffling: every epoch has the same batches in order of length, which often harms training."
    if epoch.policy != "token-budget":
        later = "and is the same in every epoch" if result.loop.batch_list else "though batches still change each epoch"
        return f"Less shuffling: a batch holds rows of similar length, {later}."
    return (
        f"Less shuffling, and batches of {epoch.rows.min():,} to {epoch.rows.max():,} rows, "
        "so weight each batch's loss by its size."
    )


def keeps_results(result: Result, tried: TimedChange, padded: bool) -> bool | None:
    """Whether each row's results stay the same; None if that was not shown. ``padded`` is whether any batch was."""
    change, check, written = tried.change, result.leak_check, written_variant(result)
    findings = [tried.agrees, not change.max_length]
    if change.rebatches:
        regroups = change.batch_size or change.batching not in (None, "random")
        findings.append(not (regroups and tried.mixes_rows))
    if padded and (change.rebatches or change.variant is Variant.UNPADDED):
        findings.append(None if check is None or check.found is None else not check.leaks)
    if padded and written and change.variant and change.variant.skips_padding != written.skips_padding:
        effect = _effect(result, change.variant)
        in_cell = any(leak.layer is None for leak in leaks_in(result))
        findings.append(None if effect is None else not (effect.difference or in_cell))
    return False if False in findings else None if None in findings else True
