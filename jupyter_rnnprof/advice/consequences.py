"""What an option does to the whole model's results. Only the leak check can tell, and a layer's own outputs cannot."""

import math
from dataclasses import dataclass

from ..lengths.batching import Epoch
from ..results.leak import Leak, VariantEffect
from ..results.result import Result
from ..results.variant import Variant
from ..support.formatting import percent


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


def of_other_padding(result: Result, *, mended: bool = False) -> str:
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


def of_batching(result: Result, epoch: Epoch) -> str:
    """Apart from what other padding does to the results."""
    if epoch.policy == "random":
        return ""
    if epoch.policy == "sorted":
        if result.training:
            return "No shuffling: every epoch has the same batches in order of length, which often harms training."
        return "Results come out in order of length."
    if epoch.policy == "bucketed":
        return "Less shuffling: a batch holds rows of similar length, though batches still change each epoch."
    return (
        f"Less shuffling, and batches of {epoch.rows.min():,} to {epoch.rows.max():,} rows, "
        "so weight each batch's loss by its size."
    )
