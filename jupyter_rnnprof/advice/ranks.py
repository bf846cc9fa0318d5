"""Merges the profiles of a job's ranks: work is summed, and time is the mean over ranks."""

import gc
import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..records import storage
from ..records.batch import Evidence
from ..records.cost import total_cost
from ..records.layer import Layer
from ..records.ranks import Member, Origin, Ranks, name_ranks
from ..records.record import Record
from ..records.timing import Step, Timing
from .ranks_waiting import predict_waiting

_CLOCK_SKEW_SECONDS = 60.0
_MAX_NOTES = 12


def read_folder(path: str | os.PathLike[str]) -> Record:
    """The merge of the newest job whose ranks' files are in the folder. Its notes name what is missing or left out."""
    folder = Path(path).expanduser()
    with _collector_paused():
        found = _read_all(folder)
    ranked = {file: record for file, record in found.items() if record.ranks and record.ranks.origin}
    if not ranked:
        if len(found) == 1:
            return storage.read(next(iter(found)))
        what = f"{len(found):,} profiles that are not ranks of a job" if found else "no profiles"
        raise InputError(f"{folder} holds {what}. Give one file, or the folder from rnnprof run under torchrun.")
    newest = max(ranked.values(), key=lambda record: _origin(record).started)
    files: dict[int, Path] = {}
    for file in sorted(ranked, key=lambda file: _origin(ranked[file]).started):
        if _same_job(ranked[file], newest):
            files[_origin(ranked[file]).rank] = file
    records: list[Record] = []
    names: set[str] = set()
    for _, file in sorted(files.items()):
        # Only a rank with layers of its own, as in a pipeline, has formulas to add to the first one's.
        own = {layer.name for layer in ranked[file].layers}
        records.append(ranked[file] if records and own <= names else storage.read(file))
        names |= own

    notes = []
    if stale := sorted(file.name for file in ranked.keys() - files.values()):
        more = f" and {len(stale) - 4:,} more" if len(stale) > 4 else ""
        notes.append(f"Left out, as stale or from another job: {', '.join(stale[:4])}{more}.")
    if apart := [_origin(record).rank for record in records if _ended_before(record, newest)]:
        notes.append(f"The files may be from different jobs: {name_ranks(apart)} had ended before the last one began.")
    merged = merge(records)
    return replace(merged, notes=(*notes, *merged.notes))


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Records hold no cycles, and searching a growing heap for some would take a quarter of the time."""
    running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if running:
            gc.enable()


def _read_all(folder: Path) -> dict[Path, Record]:
    """Without the bulky parts that a merge takes from one rank only."""
    try:
        files = sorted(file for file in folder.iterdir() if file.suffix == ".json" and not file.name.startswith("."))
    except OSError as error:
        raise InputError(f"{folder} cannot be read: {error.strerror}. Check the path.") from None
    named = [file for file in files if file.name.startswith("rank-")]
    found = {}
    for file in named or files:
        try:
            found[file] = storage.read(file, without=("spans", "scaling"))
        except storage.ForeignFileError:
            if named:
                raise
    return found


def _ranks(record: Record) -> Ranks:
    assert record.ranks is not None
    return record.ranks


def _origin(record: Record) -> Origin:
    origin = _ranks(record).origin
    assert origin is not None
    return origin


def _same_job(record: Record, newest: Record) -> bool:
    job = _origin(newest).job
    if (_origin(record).job, _ranks(record).world_size) != (job, _ranks(newest).world_size):
        return False
    # With a fixed port, torchrun calls every job "none". But it starts all of a job's ranks at once.
    return not (job and _ended_before(record, newest))


def _ended_before(record: Record, other: Record) -> bool:
    first, second = _origin(record), _origin(other)
    return first.finished < second.started - (0 if first.host == second.host else _CLOCK_SKEW_SECONDS)


def merge(records: Sequence[Record]) -> Record:
    """One record from those of distinct ranks of one job, in the order of their ranks."""
    first, numbers = records[0], [_origin(record).rank for record in records]
    members = [_member(record) for record in records]
    ranks = Ranks(_ranks(first).world_size, members=tuple(members))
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
    origin, timing = _origin(record), record.timing
    figures = (len(record.steps), record.forward, record.padding_share, timing.forward, timing.backward)
    return Member(origin.rank, origin.host, *figures, stopped_by=record.stopped_by)


def _notes(ranks: Ranks, records: Sequence[Record]) -> tuple[str, ...]:
    notes = [f"Work is summed over {len(records):,} of {ranks.world_size:,} ranks, and times are the mean of those."]
    timed = [_origin(record).rank for record in records if record.comparison or record.calibration]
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
