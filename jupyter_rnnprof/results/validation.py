"""What a stored result must satisfy beyond its types, so that no view is handed figures that cannot be."""

import math
from collections.abc import Callable
from typing import Any

from .batch import Batch, Evidence
from .calibration import Fit, Reach
from .codec import Mismatch
from .comparison import Comparison
from .cost import Cost
from .formula import Factor, Formula, Term
from .layer import Layer
from .ranks import MAX_RANKS, Member, Origin, Ranks, Waiting
from .result import Environment, Result
from .timing import Span, Step, Timing

MAX_WIDTH = 2**31 - 1
MAX_DEGREE = 8
MAX_TERMS = 1024
MAX_SEQUENCES = 16
# Far above any real count or time, and low enough that sums and squares stay finite.
_MAX_AMOUNT = 1e39


def _require(holds: object, field: str, problem: str) -> None:
    if not holds:
        raise Mismatch(problem, f".{field}")


def _amounts(value: Any, *fields: str) -> None:
    """Each field holds counts or times: one, a tuple or dict of them, or None."""
    for field in fields:
        held = getattr(value, field)
        if not (type(held) in (int, float) and 0 <= held < _MAX_AMOUNT):
            _amount(held, field)


def _amount(held: Any, field: str) -> None:
    if isinstance(held, tuple | dict):
        for each in held.values() if isinstance(held, dict) else held:
            _amount(each, field)
    elif held is not None and not 0 <= held < _MAX_AMOUNT:
        raise Mismatch(f"is {held}, which no count or time can be", f".{field}")


def _only_amounts(*fields: str) -> Callable[[Any], None]:
    return lambda value: _amounts(value, *fields)


def _batch(batch: Batch) -> None:
    _require(batch.lengths, "lengths", "is empty")
    _require(0 <= batch.width <= MAX_WIDTH, "width", f"is not from 0 to {MAX_WIDTH:,}")
    _require(min(batch.lengths) >= 0, "lengths", "holds a negative length")
    _require(max(batch.lengths) <= batch.width, "lengths", "holds a length above the batch's width")
    _require(batch.step >= 0, "step", "is negative")


def _factor(factor: Factor) -> None:
    _require(0 < factor.stride <= MAX_WIDTH, "stride", f"is not from 1 to {MAX_WIDTH:,}")
    _require(abs(factor.offset) <= MAX_WIDTH, "offset", f"is beyond {MAX_WIDTH:,}")
    _require(0 <= factor.sequence < MAX_SEQUENCES, "sequence", f"is not from 0 to {MAX_SEQUENCES - 1}")


def _term(term: Term) -> None:
    _require(0 <= term.rows <= 2, "rows", "is not 0, 1 or 2")
    _require(len(term.factors) <= MAX_DEGREE, "factors", f"holds more than {MAX_DEGREE}")


def _formula(formula: Formula) -> None:
    _require(len(formula.terms) <= MAX_TERMS, "terms", f"holds more than {MAX_TERMS:,}")


def _layer(layer: Layer) -> None:
    _amounts(layer, "calls", "parameters", "seconds", "seconds_error", "input_shape", "output_shape", "total_macs")
    _amounts(layer, "recomputed_macs", "saved_macs", "deepspeed_flops", "activation_bytes", "activation_padding_bytes")


def _timing(timing: Timing) -> None:
    _amounts(timing, "wall", "forward", "backward", "loading", "optimizer", "profiler", "contention")
    _require((timing.contention or 0) <= 1, "contention", "is above 1")


def _comparison(comparison: Comparison) -> None:
    _amounts(comparison, "seconds", "spread", "real_steps", "macs")
    _require(all(comparison.seconds.values()), "seconds", "holds a time of zero")


def _fit(fit: Fit) -> None:
    _amounts(fit, "error", "gradients", "setup")
    _require(all(map(math.isfinite, fit.coefficients.values())), "coefficients", "holds a number that is not finite")


def _member(member: Member) -> None:
    _amounts(member, "steps", "padding_share", "forward_seconds", "backward_seconds", "waiting_seconds")
    _amounts(member, "slowest_steps")
    _require((member.padding_share or 0) <= 1, "padding_share", "is above 1")


def _waiting(waiting: Waiting) -> None:
    _amounts(waiting, "step_seconds", "slowest", "model_seconds", "bucketed_seconds")
    _require(len(waiting.slowest) == len(waiting.step_seconds), "slowest", "does not have one entry for each step")
    _require(math.isfinite(waiting.bucketed_saving or 0), "bucketed_saving", "is not finite")


def _ranks(ranks: Ranks) -> None:
    _require(1 <= ranks.world_size <= MAX_RANKS, "world_size", f"is not from 1 to {MAX_RANKS:,}")
    numbers = [member.rank for member in ranks.members] + ([ranks.origin.rank] if ranks.origin else [])
    _require(all(0 <= rank < ranks.world_size for rank in numbers), "world_size", "does not cover the ranks named")
    _require(len(set(numbers)) == len(numbers), "members", "names a rank twice")


def _result(result: Result) -> None:
    _amounts(result, "uncounted", "sequence_ratios", "checked_width", "peak_bytes")
    _require(
        1 <= len(result.sequence_ratios) <= MAX_SEQUENCES, "sequence_ratios", f"needs 1 to {MAX_SEQUENCES} entries"
    )


CHECKS: dict[type, Callable[[Any], None]] = {
    Batch: _batch,
    Comparison: _comparison,
    Cost: _only_amounts("macs", "useful_macs"),
    Environment: _only_amounts("threads"),
    Evidence: _only_amounts("calls"),
    Factor: _factor,
    Fit: _fit,
    Formula: _formula,
    Layer: _layer,
    Member: _member,
    Origin: _only_amounts("started", "finished", "unsynced"),
    Ranks: _ranks,
    Reach: _only_amounts("fewest_rows", "most_rows", "narrowest", "widest", "most_steps"),
    Result: _result,
    Span: _only_amounts("start", "seconds"),
    Step: _only_amounts("start", "forward_seconds", "backward_seconds", "macs"),
    Term: _term,
    Timing: _timing,
    Waiting: _waiting,
}
