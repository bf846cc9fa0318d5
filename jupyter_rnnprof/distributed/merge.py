"""Merges the profiles of a job's ranks: work is summed, and time is the mean over ranks.

Throughput is thus the whole job's. The comparison, calibration, formulas and trace are those of the lowest rank that
has them, so a predicted time is one device's. A missing rank is named, and is in no figure.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import fields, replace
from itertools import chain, zip_longest
from typing import Any

from ..results.batch import Evidence, common_unit, summed
from ..results.cost import total_cost
from ..results.decoding import Decoding
from ..results.layer import Layer
from ..results.notes import Note, NoteKind, NoteLog
from ..results.phase import Phase
from ..results.ranks import Member, Origin, Ranks, name_ranks
from ..results.result import Result
from ..results.timing import Step, Timing, other_seconds
from .leak_checks import merge_checks
from .slow_ranks import find_slow_ranks
from .waiting import predict_waiting


def ranks_of(result: Result) -> Ranks:
    assert result.ranks is not None
    return result.ranks


def origin_of(result: Result) -> Origin:
    origin = ranks_of(result).origin
    assert origin is not None
    return origin


def merge(results: Sequence[Result]) -> Result:
    """One result from those of distinct ranks of one job, in the order of their ranks."""
    first, numbers = results[0], [origin_of(result).rank for result in results]
    members = [_member(result) for result in results]
    ranks = Ranks(ranks_of(first).world_size, members=tuple(members))
    ranks = predict_waiting(find_slow_ranks(ranks, results), results)

    evidence: Counter[tuple[str, str | None]] = Counter()
    uncounted: Counter[str] = Counter()
    by_name: dict[str, list[Layer]] = {}
    for result in results:
        uncounted.update(result.uncounted)
        for each in result.evidence:
            evidence[each.model, each.source] += each.calls
        for layer in result.layers:
            by_name.setdefault(layer.name, []).append(layer)
    scaling = {each.layer: each for result in reversed(results) for each in result.scaling}
    failed = {rank: result.failure for rank, result in zip(numbers, results, strict=True) if result.failure}
    return replace(
        first,
        loop=replace(first.loop, dataset_rows=_all_rows(results)),
        timing=_timing([result.timing for result in results]),
        layers=tuple(_layer(layers, len(results)) for layers in by_name.values()),
        uncounted=dict(uncounted),
        evidence=tuple(Evidence(model, source, calls) for (model, source), calls in evidence.items()),
        batches=tuple(chain.from_iterable(result.batches for result in results)),
        picture=_first(result.picture for result in results),
        steps=tuple(_step(list(filter(None, steps))) for steps in zip_longest(*(each.steps for each in results))),
        scaling=tuple(scaling[name] for name in dict.fromkeys([*by_name, *scaling]) if name in scaling),
        training=any(result.training for result in results),
        peak_bytes=max((result.peak_bytes for result in results if result.peak_bytes is not None), default=None),
        notes=_notes(ranks, results),
        failure=f"on {name_ranks(list(failed))}: {next(iter(failed.values()))}" if failed else None,
        stopped_by=_first(result.stopped_by for result in results),
        comparison=_first(result.comparison for result in results),
        calibration=_first(result.calibration for result in results),
        unpadding=_first(result.unpadding for result in results),
        unpadded=any(result.unpadded for result in results),
        ranks=ranks,
        estimated_backward=_mean([result.estimated_backward for result in results]),
        unit=common_unit(result.unit for result in results if result.layers),
        phases=_phases(results),
        decoding=_decoding([result.decoding for result in results if result.decoding]),
        constant_turns=next(filter(None, (result.constant_turns for result in results)), None),
        one_width=any(result.one_width for result in results),
        leak_check=merge_checks({origin_of(result).rank: result.leak_check for result in results}, ranks.missing),
    )


def _member(result: Result) -> Member:
    origin, timing = origin_of(result), result.timing
    figures = (len(result.steps), result.forward, result.padding_share, timing.forward, timing.backward)
    member = Member(origin.rank, origin.host, *figures, stopped_by=result.stopped_by)
    if timing.outside is None:
        return member
    return replace(
        member,
        loading_seconds=timing.loading,
        optimizer_seconds=timing.optimizer,
        other_seconds=other_seconds(timing),
        collective_seconds=timing.collectives if origin.activities else None,
    )


def _notes(ranks: Ranks, results: Sequence[Result]) -> tuple[Note, ...]:
    notes = [f"Work is summed over {len(results):,} of {ranks.world_size:,} ranks, and times are the mean of those."]
    timed = [origin_of(result).rank for result in results if result.comparison or result.calibration]
    if timed:
        notes[0] += f" Packed against dense and predicted times are for one device, rank {timed[0]}'s."
    if len({(result.environment.hardware, result.environment.threads) for result in results}) > 1:
        notes.append(f"The ranks' hardware or thread counts differ. Those shown are rank {ranks.members[0].rank}'s.")
    own = NoteLog()
    if ranks.missing:
        own.add(NoteKind.MISSING_RANKS, f"Missing: {name_ranks(ranks.missing)}. No figure includes what is missing.")
    for note in chain.from_iterable(result.notes for result in results):
        own.add(note.kind, note.text)
    return (*(Note(NoteKind.RANKS, text) for text in notes), *own)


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


def _all_rows(results: Sequence[Result]) -> int | None:
    rows = [result.loop.dataset_rows for result in results]
    return sum(filter(None, rows)) if all(rows) else None


def _step(steps: Sequence[Step]) -> Step:
    names = ("start", "forward_seconds", "backward_seconds")
    means = {name: _mean([getattr(step, name) for step in steps]) for name in names}
    return replace(steps[0], macs=sum(step.macs for step in steps), **means)


def _phases(results: Sequence[Result]) -> tuple[Phase, ...]:
    if any(result.layers and not result.phases for result in results):
        return ()
    every = [phase for result in results for phase in result.phases]
    return tuple(
        Phase(
            training,
            tuple(sorted({step for phase in phases for step in phase.steps})),
            total_cost(phase.forward for phase in phases),
            total_cost(phase.backward for phase in phases),
            _mean([phase.seconds for phase in phases], len(results)),
            summed(each for phase in phases for each in phase.sequences),
        )
        for training in (True, False)
        if (phases := [phase for phase in every if phase.training == training])
    )


def _decoding(parts: Sequence[Decoding]) -> Decoding | None:
    if not parts:
        return None
    return Decoding(
        total_cost(part.prefill for part in parts),
        total_cost(part.decode for part in parts),
        **{name: _sum([getattr(part, name) for part in parts]) for name in ("tokens", "finished", "finished_macs")},
        **{name: _mean([getattr(part, name) for part in parts]) for name in ("prefill_seconds", "decode_seconds")},
    )


def _layer(layers: Sequence[Layer], rank_count: int) -> Layer:
    summed = ("calls", "total_macs", "recomputed_macs", "saved_macs", "deepspeed_flops")
    errors: list[Any] = [layer.seconds_error for layer in layers]
    return replace(
        layers[0],
        forward=total_cost(layer.forward for layer in layers),
        backward=total_cost(layer.backward for layer in layers),
        seconds=_mean([layer.seconds for layer in layers], rank_count),
        backward_seconds=_mean([layer.backward_seconds for layer in layers], rank_count),
        seconds_error=None if None in errors else math.hypot(*errors) / rank_count,
        **{name: _sum([getattr(layer, name) for layer in layers]) for name in summed},
    )
