"""A run's headline figures as one flat dict of plain numbers, for an experiment tracker.

The keys are public. A figure that is unknown has no key, and a lower bound has its own, so that a tracker's chart never
joins it to exact values. FLOPs are floats, since they can outgrow the 64-bit integers that trackers store.
"""

import math

from ..results.result import Result
from ..results.timing import NO_CLOCK

Figures = dict[str, float | None]


def metrics(result: Result) -> dict[str, float]:
    """Empty if no model ran."""
    if not result.layers:
        return {}
    missing = bool(result.ranks and result.ranks.members and result.ranks.missing)
    partial = missing or bool(result.failure) or result.used_other_threads
    leaks = result.leak_check.found if result.leak_check else None
    figures = {
        **_bounded(_flops(result), partial or bool(result.uncounted)),
        **_bounded(_counts(result), partial),
        "padding_waste_fraction": result.forward.waste,
        "padding_share_fraction": result.padding_share,
        "leaks_found": None if leaks is None else len(leaks),
        **({} if result.failure else _times(result, whole_job=not missing)),
    }
    if result.ranks and result.ranks.members:
        figures |= {"ranks": len(result.ranks.members), "missing_ranks": len(result.ranks.missing)}
    return {
        key: value if type(value) is int else float(value)
        for key, value in figures.items()
        if value is not None and math.isfinite(value)
    }


def _bounded(figures: Figures, is_lower_bound: bool) -> Figures:
    return {f"{key}_at_least": value or None for key, value in figures.items()} if is_lower_bound else figures


def _flops(result: Result) -> Figures:
    return {"forward_flops": float(result.forward.flops), "backward_flops": float(result.backward.flops)}


def _counts(result: Result) -> Figures:
    return {
        "steps": len(result.steps),
        "generated_tokens": result.decoding.tokens if result.decoding else None,
        "peak_memory_bytes": result.peak_bytes,
    }


def _times(result: Result, whole_job: bool) -> Figures:
    timing = result.timing
    return {
        "wall_seconds": None if timing.clock == NO_CLOCK else timing.wall,
        "forward_seconds": timing.forward,
        "backward_seconds": timing.backward,
        "outside_seconds": timing.outside,
        "generated_tokens_per_second": result.decoding.tokens_per_second if result.decoding and whole_job else None,
    }
