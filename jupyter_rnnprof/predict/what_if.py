"""``what_if``: one pass over other lengths, or under another batching policy, without running the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..lengths.batching import Epoch, policy_named
from ..lengths.distribution import Lengths
from ..lengths.sources import as_lengths
from ..results.batch import Batch
from ..results.cost import Cost
from ..results.result import Result
from ..results.variant import Variant
from ..support.errors import InputError
from ..support.formatting import listed, percent
from .epoch_cost import EpochCost, LayerFormulas, formulas_of
from .forecast import Forecast
from .observed import Setting, has_layer_variants, observed_in, padded_variant, written_variant
from .unpadded_cost import UnpaddedCost


@dataclass(frozen=True, repr=False)
class WhatIf:
    """The figures of one pass. None is unknown, and ``notes`` then says why."""

    padding_share: float
    real_steps: int
    batches: int
    lost_steps: int  # Cut off by ``max_length``.
    truncated_rows: int
    macs: int | None  # Forward.
    useful_macs: int | None
    backward_macs: int | None
    exact: bool  # Whether the MACs are what a run would count. If not, they are a mean over shuffles or an estimate.
    layers: dict[str, Cost | None]  # Forward, by name.
    activation_bytes: int | None  # Kept for backward by the largest batch.
    seconds: float | None  # For the whole model, in the cell's mode.
    interval: tuple[float, float] | None
    extrapolated: bool  # Whether ``seconds`` rests on batches unlike those that were timed.
    notes: tuple[str, ...]
    unit: str = "positions"

    def __repr__(self) -> str:
        macs = "unknown" if self.macs is None else f"{'' if self.exact else 'about '}{self.macs:,}"
        time = "unknown"
        if self.seconds is not None and self.interval is not None:
            seconds, low, high = (
                f"{each:,.{'0f' if each >= 99.5 else '3g'}}" for each in (self.seconds, *self.interval)
            )
            time = f"{seconds} s ({low} to {high}{'; extrapolated' if self.extrapolated else ''})"
        padding = percent(self.padding_share, 2)
        lines = [
            f"One pass: {self.real_steps:,} real {self.unit} in {self.batches:,} batches, {padding} padding",
            f"Predicted forward MACs: {macs}",
            f"Predicted time: {time}",
        ]
        if self.truncated_rows:
            lines.append(f"Truncation cuts {self.lost_steps:,} {self.unit} from {self.truncated_rows:,} rows")
        return "\n".join([*lines, *self.notes])


def what_if(
    result: Result,
    lengths: Any = None,
    batch_size: int = 32,
    batching: str = "random",
    max_length: int | None = None,
    *,
    max_tokens: int | None = None,
    way: str | None = None,
) -> WhatIf:
    """One pass over ``lengths``: anything ``as_lengths`` takes, or None for those that the cell was seen to use.

    ``max_tokens`` is the budget of the token-budget policy. ``way`` names a ``Variant``, by default the one written.
    """
    if max_tokens is not None and policy_named(batching) != "token-budget":
        raise InputError(f'max_tokens does not apply to batching={batching!r}. Give batching="token-budget" with it.')
    variant = None if way is None else Variant.named(way)
    possible = (Variant.UNPADDED, padded_variant(result) or Variant.DENSE)
    if variant not in (None, *possible) and not has_layer_variants(result):
        cause = "this model ran under rp.unpad" if result.unpadded else "no RNN, GRU or LSTM ran in this profile"
        raise InputError(f"way is {way!r}, but {cause}. Leave it out, or choose {' or '.join(possible)}.")
    variant = None if variant is (written_variant(result) or Variant.DENSE) else variant
    epoch = Setting(batching, batch_size, max_length, max_tokens).plan(lengths_for(result, lengths))
    parts = formulas_of(result)
    work = cost_on(result, parts, epoch, variant)
    forward, backward, memory = work.cost(parts), work.cost(parts, backward=True), work.memory()
    time = Forecast(result, observed_in(result)).predict(epoch, variant)
    doubts = (result.uncounted, _is_too_wide(result, epoch))
    return WhatIf(
        padding_share=epoch.padding_share,
        real_steps=epoch.real_positions,
        batches=epoch.batch_count,
        lost_steps=epoch.lost_positions,
        truncated_rows=epoch.truncated_rows,
        macs=forward.macs if forward else None,
        useful_macs=forward.useful_macs if forward else None,
        backward_macs=backward.macs if backward else None,
        exact=forward is not None and work.exact and not any(doubts),
        layers={part.name: work.cost([part]) for part in parts},
        activation_bytes=memory.largest if memory else None,
        seconds=time.seconds if time else None,
        interval=(time.low, time.high) if time else None,
        extrapolated=time is not None and time.extrapolated,
        notes=(*count_notes(result, parts, work, epoch, variant), *([] if time else [why_no_time(result, variant)])),
        unit=result.unit,
    )


def lengths_for(result: Result, source: Any) -> Lengths:
    """The lengths in ``source``, or for None those seen, each row once."""
    if source is None:
        observed = observed_in(result)
        if observed is None:
            raise InputError("The cell revealed no lengths. Give some: a list, a file, or a preset such as 'ud-ewt'.")
        return observed.rows
    lengths = as_lengths(source)
    if not lengths.total:
        raise InputError(f"{lengths.name or 'lengths'} holds only rows of length zero. Give at least one longer row.")
    return lengths


def cost_on(
    result: Result, parts: Sequence[LayerFormulas], epoch: Epoch, variant: Variant | None, batches: Sequence[Batch] = ()
) -> EpochCost:
    """If the epoch's ``batches`` are listed, no sequence has to be assumed to follow the first."""
    ratios = result.sequence_ratios
    listed = batches if all(len(batch.other_widths) + 1 == len(ratios) for batch in batches) else ()
    if _is_unpadded(result, variant):
        work: EpochCost = UnpaddedCost(epoch, ratios, parts, result.unpadding, listed)
    else:
        work = EpochCost(epoch, ratios, parts, None if variant is None else variant.skips_padding, listed)
    work.known &= not (result.changes_beyond and _is_too_wide(result, epoch))
    return work


def _is_too_wide(result: Result, epoch: Epoch) -> bool:
    return result.checked_width is not None and int(epoch.widths.max()) > result.checked_width


def _is_unpadded(result: Result, variant: Variant | None) -> bool:
    return variant is Variant.UNPADDED if variant else result.unpadded


def why_no_time(result: Result, variant: Variant | None) -> str:
    calibration = result.calibration
    if calibration is None:
        return "Time is unknown: this profile holds no calibration of the model's speed."
    return " ".join([f"Time is unknown: the model was not calibrated {variant or 'as written'}.", *calibration.notes])


def count_notes(
    result: Result, parts: Sequence[LayerFormulas], work: EpochCost, epoch: Epoch, variant: Variant | None
) -> list[str]:
    """What qualifies the MACs that ``work`` gave for these parts."""
    notes = [*epoch.lengths.notes]
    unknown = [part.name for part in parts if work.cost([part]) is None]
    if _is_unpadded(result, variant) and result.unpadding is None:
        reason = result.why_not_unpadded
        notes.append(
            f"FLOPs are unknown: under rp.unpad it would run as before, because {reason}."
            if reason
            else "FLOPs are unknown: rp.unpad has not been tried on this model."
        )
    elif unknown and not work.known:
        notes.append(
            f"FLOPs are unknown: somewhere past {result.checked_width:,} {result.unit}, the model's cost stops "
            "following that of shorter rows. Profile a batch with longer rows."
        )
    elif unknown and result.decoding is not None:
        notes.append(
            "FLOPs are unknown: how many tokens other prompts would generate cannot be told from their lengths."
        )
    elif unknown:
        notes.append(f"FLOPs are unknown: no formula gives the cost of {listed(unknown)} on these batches.")
    elif not parts and not result.layers:
        notes.append("FLOPs are unknown: no model ran in this profile.")
    elif not parts:
        advice = "" if result.batches else " Profile it again with lengths= (--lengths)."
        notes.append(f"FLOPs are unknown: how the model's cost grows with length could not be found.{advice}")
    elif len(result.sequence_ratios) > 1:
        ratios = " and ".join(f"{ratio:.2f}" for ratio in result.sequence_ratios[1:])
        notes.append(f"This assumes that each row's other sequence is {ratios} times as long, its mean in the cell.")
    elif _is_unpadded(result, variant):
        notes.append("FLOPs are estimated from the groups of rows that rp.unpad would form in some of these batches.")
    elif not work.exact and epoch.basis == "estimated":
        notes.append(f"FLOPs are estimated from {epoch.method}.")
    elif not work.exact:
        notes.append("FLOPs are the mean over all shuffles; one epoch differs a little.")
    if result.one_width and epoch.policy != "fixed":
        notes.append("This model takes one width only, so it would refuse these batches.")
    if _is_too_wide(result, epoch) and parts and not unknown:
        notes.append(
            f"FLOPs were checked up to {result.checked_width:,} {result.unit}, and are extrapolated past that."
        )
    if result.uncounted and parts and not unknown:
        notes.append(f"FLOPs are a lower bound: {listed(sorted(result.uncounted))} could not be counted.")
    if epoch.lengths.zeros:
        notes.append(f"Rows of length zero: {epoch.lengths.zeros:,}. pack_padded_sequence refuses them.")
    return notes
