"""The answer for a run whose waste no trimming or regrouping of its batches can be shown to remove."""

from ..lengths.batching import Epoch
from ..results.cost import total_cost
from ..results.decoding import Decoding
from ..results.result import Result
from ..support.formatting import listed, percent, percent_range

LITTLE_WASTE = 0.05
_LEAST_SAVING = 0.03  # Of the FLOPs.


def mostly_generates(result: Result) -> bool:
    decoding = result.decoding
    if decoding is None:
        return False
    return 2 * (decoding.prefill.macs + decoding.decode.macs) > result.forward.macs + result.backward.macs


def can_regroup(result: Result) -> bool:
    return not (result.one_width or result.is_jagged or mostly_generates(result))


def saved_by_sorting(result: Result) -> float:
    """The share of the FLOPs that sorting a generation's inputs would save; 0 unless it is known to be worth it."""
    found, macs = result.decoding.if_sorted if result.decoding else None, result.forward.macs + result.backward.macs
    if found is None or found.in_order or result.one_width or not _LEAST_SAVING * macs <= found.saved_macs < macs:
        return 0.0
    return found.saved_macs / macs


def explanation(result: Result, now: Epoch | None) -> str | None:
    """None if the options for regrouping have the answer."""
    waste = result.forward.waste
    if result.one_width and now is not None and now.padding_share > LITTLE_WASTE:
        bounds = result.waste_bounds
        cost = (
            f"{percent_range(*bounds)} of the FLOPs" if bounds else f"{percent(now.padding_share)} of the {result.unit}"
        )
        if result.constant_turns:
            return (
                f"Padding is {cost}. A loop in the model runs over {result.constant_turns:,} {result.unit}, however "
                "short the rows are. End it at each batch's longest row, and then trim and bucket the batches."
            )
        return (
            f"Padding is {cost}. The mean row fills {percent(1 - now.padding_share)} of the {int(now.widths.max()):,} "
            f"{result.unit} that this model always takes, so sorting and trimming cannot help. "
            "Join short rows end to end, where the task allows it."
        )
    if result.decoding is not None and mostly_generates(result):
        return _of_generation(result, result.decoding)
    if result.is_jagged:
        return "There is no padding: the rows lie end to end."
    if now is None or now.padding_share or waste is None or waste <= LITTLE_WASTE:
        return None
    if padded := [each.name for each in result.sequences if each.padding_share]:
        return f"Padding in {listed(padded)} is {percent(waste)} of the FLOPs. Group the rows by that length."
    return (
        f"There is no padding, but each sequence alone would cost {percent(waste)} less, as when attention runs "
        "across documents that share a row. A kernel that takes their boundaries skips that work."
    )


def _of_generation(result: Result, decoding: Decoding) -> str:
    whole, ended = total_cost([decoding.prefill, decoding.decode]), decoding.finished_macs
    if whole.padding_macs is None or ended is None:
        return "The waste of this generation is not known in full, for the reason below."
    if not whole.padding_macs:
        return "No waste was found in this generation: no input shows padding, and the loop ends no row early."
    ended = min(ended, whole.padding_macs)
    prompts = whole.padding_macs - ended
    causes = [
        f"{percent(macs / whole.macs)} {cause}"
        for macs, cause in sorted([(prompts, "on padded inputs"), (ended, "on rows that had ended")], reverse=True)
        if macs
    ]
    start = f"Of its FLOPs, this generation spent {' and '.join(causes)}."
    if whole.padding_macs <= LITTLE_WASTE * whole.macs:
        return f"{start} That leaves little to gain."
    if saved := saved_by_sorting(result):
        return f"{start} Sorting the inputs by length would save {percent(saved)} of the FLOPs."
    if prompts < ended:
        return f"{start} Batch inputs whose answers are alike in length, or use continuous batching."
    if any(0 < max(batch.lengths) < (1 - LITTLE_WASTE) * batch.width for batch in result.batches):
        return f"{start} Pad each batch only to its longest input."
    if decoding.if_sorted is None or len(result.batches) < 2:
        return f"{start} If there are more inputs than one batch holds, sort them by length."
    order = "The inputs are in order of length already" if decoding.if_sorted.in_order else "Sorting would save little"
    return f"{start} {order}, so only smaller batches would pad less."
