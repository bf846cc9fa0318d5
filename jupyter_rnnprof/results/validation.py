"""What a stored result must satisfy beyond its types, so that no view is handed figures that cannot be."""

import math
from collections.abc import Callable
from typing import Any, get_args

from .batch import Batch, SequencePadding
from .calibration import Fit
from .change import Change
from .codec import Mismatch, stored_fields
from .comparison import Comparison
from .formula import Factor, Formula, Term
from .leak import Leak, RowChange, VariantEffect
from .ranks import MAX_RANKS, Member, Pace, Ranks, StepActivities, Waiting
from .result import Result
from .timing import Timing
from .trial import TimedChange
from .unpadding import GroupPrices

MAX_WIDTH = 2**31 - 1
MAX_DEGREE = 8
MAX_TERMS = 1024
MAX_SEQUENCES = 16
# Far above any real count or time, and low enough that sums and squares stay finite.
_MAX_AMOUNT = 1e39
_MOST_ERROR = 100  # Of a logarithm.
# These may be negative or infinite. Lengths are most of a profile, and are checked a batch at a time.
_DIFFERENCES = ("output_difference", "state_difference", "difference", "changes")
_PAD_VALUES = ("fill", "fills")
_EXEMPT = ("offset", "coefficients", "bucketed_saving", *_DIFFERENCES, *_PAD_VALUES, "lengths", "other_lengths")


def _require(holds: object, field: str, problem: str) -> None:
    if not holds:
        raise Mismatch(problem, f".{field}")


def _amount(held: Any, field: str) -> None:
    if isinstance(held, tuple | dict):
        for each in held.values() if isinstance(held, dict) else held:
            _amount(each, field)
    elif held is not None and not 0 <= held < _MAX_AMOUNT:
        raise Mismatch(f"is {held}, which no count or time can be", f".{field}")


def _batch(batch: Batch) -> None:
    _require(batch.lengths, "lengths", "is empty")
    _require(0 <= batch.width <= MAX_WIDTH, "width", f"is not from 0 to {MAX_WIDTH:,}")
    _require(min(batch.lengths) >= 0, "lengths", "holds a negative length")
    _require(max(batch.lengths) <= batch.width, "lengths", "holds a length above the batch's width")
    _require(len(batch.other_lengths) == len(batch.other_widths), "other_widths", "does not match other_lengths")
    for lengths, width in zip(batch.other_lengths, batch.other_widths, strict=True):
        fits = len(lengths) == len(batch.lengths) and 0 <= min(lengths) <= max(lengths) <= width <= MAX_WIDTH
        _require(fits, "other_lengths", "does not fit the batch")


def _sequence(sequence: SequencePadding) -> None:
    _require(sequence.real_positions <= sequence.padded_positions, "real_positions", "is above padded_positions")


def _factor(factor: Factor) -> None:
    _require(0 < factor.stride <= MAX_WIDTH, "stride", f"is not from 1 to {MAX_WIDTH:,}")
    _require(abs(factor.offset) <= MAX_WIDTH, "offset", f"is beyond {MAX_WIDTH:,}")
    _require(0 <= factor.sequence < MAX_SEQUENCES, "sequence", f"is not from 0 to {MAX_SEQUENCES - 1}")


def _term(term: Term) -> None:
    _require(0 <= term.rows <= 2, "rows", "is not 0, 1 or 2")
    _require(len(term.factors) <= MAX_DEGREE, "factors", f"holds more than {MAX_DEGREE}")


def _formula(formula: Formula) -> None:
    _require(len(formula.terms) <= MAX_TERMS, "terms", f"holds more than {MAX_TERMS:,}")


def _timing(timing: Timing) -> None:
    _require((timing.contention or 0) <= 1, "contention", "is above 1")


def _comparison(comparison: Comparison) -> None:
    _require(all(comparison.seconds.values()), "seconds", "holds a time of zero")


def _trial(trial: TimedChange) -> None:
    _require(trial.before and trial.after and trial.batches, "after", "is a time or a count of zero")
    _require(trial.error <= _MOST_ERROR, "error", f"is above {_MOST_ERROR}")


def _change(change: Change) -> None:
    for name in ("batch_size", "max_length", "threads"):
        _require((getattr(change, name) or 0) <= MAX_WIDTH, name, f"is above {MAX_WIDTH:,}")


def _fit(fit: Fit) -> None:
    _require(all(map(math.isfinite, fit.coefficients.values())), "coefficients", "holds a number that is not finite")


def _prices(prices: GroupPrices) -> None:
    _require(prices.skipped_share <= 1, "skipped_share", "is above 1")


def _difference(change: Leak | VariantEffect) -> None:
    _require(not change.difference < 0, "difference", "is negative")


def _leak(leak: Leak) -> None:
    _difference(leak)
    _require((leak.share or 0) <= 1, "share", "is above 1")
    _require(leak.sentence, "sentence", "is empty")


def _row_change(row: RowChange) -> None:
    _require(row.width <= MAX_WIDTH, "width", f"is above {MAX_WIDTH:,}")
    _require(row.length <= row.width, "length", "is above the row's width")
    _require(len(row.changes) <= row.length, "changes", "has more entries than the row has real positions")
    _require(not any(change < 0 for change in row.changes), "changes", "holds a negative change")


def _member(member: Member) -> None:
    _require((member.padding_share or 0) <= 1, "padding_share", "is above 1")


def _activities(activities: StepActivities) -> None:
    columns = (activities.loading, activities.optimizer, activities.collectives, activities.profiler)
    _require(len(set(map(len, columns))) == 1, "loading", "does not have as many steps as the other activities")


def _pace(pace: Pace) -> None:
    _require(pace.steps, "steps", "is zero")


def _waiting(waiting: Waiting) -> None:
    _require(len(waiting.slowest) == len(waiting.step_seconds), "slowest", "does not have one entry for each step")
    _require(math.isfinite(waiting.bucketed_saving or 0), "bucketed_saving", "is not finite")


def _ranks(ranks: Ranks) -> None:
    _require(1 <= ranks.world_size <= MAX_RANKS, "world_size", f"is not from 1 to {MAX_RANKS:,}")
    numbers = [member.rank for member in ranks.members] + ([ranks.origin.rank] if ranks.origin else [])
    _require(all(0 <= rank < ranks.world_size for rank in numbers), "world_size", "does not cover the ranks named")
    _require(len(set(numbers)) == len(numbers), "members", "names a rank twice")


def _result(result: Result) -> None:
    _require(
        1 <= len(result.sequence_ratios) <= MAX_SEQUENCES, "sequence_ratios", f"needs 1 to {MAX_SEQUENCES} entries"
    )


_FURTHER: dict[type, Callable[[Any], None]] = {
    Batch: _batch,
    Change: _change,
    Comparison: _comparison,
    Factor: _factor,
    Fit: _fit,
    Formula: _formula,
    GroupPrices: _prices,
    Leak: _leak,
    Member: _member,
    Pace: _pace,
    Ranks: _ranks,
    Result: _result,
    RowChange: _row_change,
    SequencePadding: _sequence,
    StepActivities: _activities,
    Term: _term,
    TimedChange: _trial,
    Timing: _timing,
    VariantEffect: _difference,
    Waiting: _waiting,
}


def check_for(cls: type) -> Callable[[Any], None]:
    """Each number in a stored class is a count or a time, unless it is exempt."""
    numbers = [name for name, hint in stored_fields(cls).items() if _holds_numbers(hint) and name not in _EXEMPT]

    def check(value: Any) -> None:
        for field in numbers:
            _amount(getattr(value, field), field)
        if cls in _FURTHER:
            _FURTHER[cls](value)

    return check


def _holds_numbers(hint: Any) -> bool:
    return hint in (int, float) or any(map(_holds_numbers, get_args(hint)))
