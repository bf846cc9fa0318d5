"""Merges the profiles of a job's ranks: work is summed, and time is the mean over ranks."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import fields, replace
from itertools import chain, zip_longest
from typing import Any

from ..results.batch import Evidence
from ..results.cost import total_cost
from ..results.layer import Layer
from ..results.ranks import Member, Origin, Ranks, name_ranks
from ..results.result import Record
from ..results.timing import Step, Timing
from .waiting import predict_waiting

_MAX_NOTES = 12


def ranks_of(record: Record) -> Ranks:
    assert record.ranks is not None
    return record.ranks


def origin_of(record: Record) -> Origin:
    origin = ranks_of(record).origin
    assert origin is not None
    return origin


def merge(records: Sequence[Record]) -> Record:
    """One record from those of distinct ranks of one job, in the order of their ranks."""
    first, numbers = records[0], [origin_of(record).rank for record in records]
    members = [_member(record) for record in records]
    ranks = Ranks(ranks_of(first).world_size, members=tuple(members))
    ranks = predict_waiting(ranks, records)

    evidence: Counter[tuple[str, str | None]] = Counter()
    uncounted: Counter[str] = Counter()
    by_name: dict[str, list[Layer]] = {}
    for record in records:
        uncounted.update(record.uncounted)
        for each in record.evidence:
            evidence[each.model, each.source] += each.calls
        for layer in record.layers:
            by_name.setdefault(layer.name, []).append(layer)
    scaling = {each.layer: each for record in reversed(records) for each in record.scaling}
    failed = {rank: record.failure for rank, record in zip(numbers, records, strict=True) if record.failure}
    return replace(
        first,
        timing=_timing([record.timing for record in records]),
        layers=tuple(_layer(layers, len(records)) for layers in by_name.values()),
        uncounted=dict(uncounted),
        evidence=tuple(Evidence(model, source, calls) for (model, source), calls in evidence.items()),
        batches=tuple(chain.from_iterable(record.batches for record in records)),
        picture=_first(record.picture for record in records),
        steps=tuple(_step(list(filter(None, steps))) for steps in zip_longest(*(each.steps for each in records))),
        scaling=tuple(scaling[name] for name in dict.fromkeys([*by_name, *scaling]) if name in scaling),
        training=any(record.training for record in records),
        peak_bytes=max((record.peak_bytes for record in records if record.peak_bytes is not None), default=None),
        notes=_notes(ranks, records),
        failure=f"on {name_ranks(list(failed))}: {next(iter(failed.values()))}" if failed else None,
        stopped_by=_first(record.stopped_by for record in records),
        comparison=_first(record.comparison for record in records),
        calibration=_first(record.calibration for record in records),
        ranks=ranks,
    )


def _member(record: Record) -> Member:
    origin, timing = origin_of(record), record.timing
    figures = (len(record.steps), record.forward, record.padding_share, timing.forward, timing.backward)
    return Member(origin.rank, origin.host, *figures, stopped_by=record.stopped_by)


def _notes(ranks: Ranks, records: Sequence[Record]) -> tuple[str, ...]:
    notes = [f"Work is summed over {len(records):,} of {ranks.world_size:,} ranks, and times are the mean of those."]
    timed = [origin_of(record).rank for record in records if record.comparison or record.calibration]
    if timed:
        notes[0] += f" Packed against dense and predicted times are for one device, rank {timed[0]}'s."
    if ranks.missing:
        notes.append(f"Missing: {name_ranks(ranks.missing)}. No figure includes what is missing.")
    if len({(record.environment.hardware, record.environment.threads) for record in records}) > 1:
        notes.append(f"The ranks' hardware or thread counts differ. Those shown are rank {ranks.members[0].rank}'s.")
    own = list(dict.fromkeys(note for record in records for note in record.notes))
    kept = max(_MAX_NOTES, len(records[0].notes))
    return (*notes, *own[:kept], *[f"The ranks' own files have {len(own) - kept:,} more notes."] * (len(own) > kept))


def _first(values: Iterable[Any]) -> Any:
    return next((value for value in values if value is not None), None)


def _sum(values: Sequence[Any]) -> Any:
    """Unknown if any term is."""
    return None if None in values else sum(values)


def _mean(values: Sequence[Any], count: int = 0) -> Any:
    return None if None in values else math.fsum(values) / (count or len(values))


def _timing(timings: Sequence[Timing]) -> Timing:
    names = [field.name for field in fields(Timing) if field.name != "clock"]
    return replace(timings[0], **{name: _mean([getattr(each, name) for each in timings]) for name in names})


def _step(steps: Sequence[Step]) -> Step:
    names = ("start", "forward_seconds", "backward_seconds")
    means = {name: _mean([getattr(step, name) for step in steps]) for name in names}
    return replace(steps[0], macs=sum(step.macs for step in steps), **means)


def _layer(layers: Sequence[Layer], rank_count: int) -> Layer:
    summed = ("calls", "total_macs", "recomputed_macs", "saved_macs", "deepspeed_flops")
    errors: list[Any] = [layer.seconds_error for layer in layers]
    return replace(
        layers[0],
        forward=total_cost(layer.forward for layer in layers),
        backward=total_cost(layer.backward for layer in layers),
        seconds=_mean([layer.seconds for layer in layers], rank_count),
        seconds_error=None if None in errors else math.hypot(*errors) / rank_count,
        **{name: _sum([getattr(layer, name) for layer in layers]) for name in summed},
    )
