"""What qualifies a diff: why a figure cannot be relied on, and how the runs differ in more than their model."""

import math
from collections.abc import Iterator

from ..results.batch import common_unit
from ..results.ranks import name_ranks
from ..support.formatting import listed, percent, plural
from .amounts import first_input_shape
from .noise import DRIFT, contention_drift
from .rows import RowRelation
from .sides import ComparedRun, rank_count

_NOTABLE_CONTENTION = 0.05
_NOTABLE_RISE = 0.05
_NOTABLE_MIX = 0.02  # A change in the share of steps that are validation.


def flops_doubt(old: ComparedRun, new: ComparedRun) -> str | None:
    if reason := _incomplete(old, new):
        return reason
    if added := sorted(new.result.uncounted.keys() - old.result.uncounted.keys()):
        return f"{new.name} has operators that were not counted ({listed(added)})"
    return None


def time_doubt(old: ComparedRun, new: ComparedRun) -> str | None:
    first, second = (
        f"{place.hardware}, {place.device.partition(':')[0]}, {plural(place.threads, 'thread')}"
        for place in (old.result.environment, new.result.environment)
    )
    if first != second:
        return f"the runs are from different set-ups ({first} in {old.name}; {second} in {new.name})"
    return _incomplete(old, new)


def _incomplete(*sides: ComparedRun) -> str | None:
    for side in sides:
        if side.result.failure:
            return f"the profiler failed during {side.name}"
        if not side.result.layers:
            return f"no model ran in {side.name}"
        if side.result.stopped_by:
            return f"{side.result.stopped_by} stopped {side.name}, perhaps within a step"
    return None


def warnings(
    old: ComparedRun, new: ComparedRun, per_step: bool, growth: float | None, like_for_like: float | None
) -> Iterator[str]:
    """What a reader of the headline alone would be misled by. The FLOPs' growth is as shown, and for equal data."""
    for side in (old, new):
        if (ranks := side.result.ranks) and ranks.members and ranks.missing:
            covered = f"{len(ranks.members):,} of its {ranks.world_size:,} ranks"
            yield f"Missing from {side.name}: {name_ranks(ranks.missing)}. Its figures cover {covered}."
    if per_step and old.rows and new.rows and old.rows.batch_size != new.rows.batch_size:
        yield (
            f"The batch sizes differ: {plural(old.rows.batch_size, 'row')} in {old.name} and "
            f"{new.rows.batch_size:,} in {new.name}, so a step is not the same work in both.{_per_position(old, new)} "
            "To compare whole runs, profile the same rows in both."
        )
    elif growth is not None and like_for_like is not None and growth <= 0 and like_for_like >= _NOTABLE_RISE:
        yield f"The FLOPs do not show it, but {hidden_rise(new.name, like_for_like, bool(old.rows and new.rows))}."


def hidden_rise(name: str, growth: float | None, lengths_known: bool) -> str:
    if not lengths_known:
        return f"{name} seems to have less data in a step, or to train on less of it, which would hide a rise"
    return f"{name} has less data, or trains on less of it, which hides a rise of {percent(growth)} for the same amount"


def _per_position(old: ComparedRun, new: ComparedRun) -> str:
    first, second = (
        (side.result.forward.flops + side.result.backward.flops) / side.rows.positions
        if side.rows and side.rows.positions
        else 0
        for side in (old, new)
    )
    if not first or not second:
        return ""
    moved = f"{'rose' if second > first else 'fell'} by {percent(abs(second / first - 1))}"
    unit = common_unit((old.result.unit, new.result.unit)).removesuffix("s")
    return f" For each real {unit}, FLOPs {'are unchanged' if math.isclose(first, second) else moved}."


def notes(old: ComparedRun, new: ComparedRun, relation: RowRelation, per_step: bool) -> Iterator[str]:
    before, after = old.result, new.result
    if rank_count(before) != rank_count(after):
        basis = "FLOPs are per rank" if per_step else "times are summed over the ranks, as FLOPs are"
        yield f"The runs have {rank_count(before):,} and {rank_count(after):,} ranks, so {basis}."
    if per_step:
        yield from _on_steps(old, new, relation)
    elif old.rows and new.rows and old.rows.count != new.rows.count:
        yield (
            f"The figures include a validation before training, such as Lightning's sanity check. With it, {old.name} "
            f"has {plural(old.rows.count, 'row')}, and {new.name} has {new.rows.count:,}."
        )
    tokens = [run.decoding and run.decoding.tokens for run in (before, after)]
    if all(tokens) and tokens[0] != tokens[1]:
        yield f"The answers differ: {tokens[0]:,} tokens were generated in {old.name}, and {tokens[1]:,} in {new.name}."
    if (drift := contention_drift(before, after)) >= _NOTABLE_CONTENTION:
        waited = " and ".join(percent(run.timing.contention) for run in (before, after))
        yield (
            f"The machine was busy: the runs waited for a free core for {waited} of their time, "
            f"so a change of up to {percent(DRIFT + drift)} is noise."
        )
    if before.environment.torch != after.environment.torch:
        yield f"PyTorch changed from {before.environment.torch} to {after.environment.torch}."
    for side in (old, new):
        if side.result.stopped_by:
            yield f"{side.result.stopped_by} stopped {side.name} early."
        if (ranks := side.result.ranks) and ranks.slow and ranks.pace and ranks.pace.meet:
            slow = name_ranks(sorted(member.rank for member in ranks.slow))
            yield f"In {side.name} the others wait for {slow}, which can be part of their time in backward."
        if side.result.uncounted:
            yield f"The FLOPs of {side.name} are a lower bound, since it has uncounted operators."


def _on_steps(old: ComparedRun, new: ComparedRun, relation: RowRelation) -> Iterator[str]:
    sides = old, new
    if old.rows and new.rows:
        yield _on_rows(old, new, relation)
    else:
        blind = listed([side.name for side in sides if not side.rows])
        steps = " and ".join(f"{len(side.result.steps):,}" for side in sides)
        yield f"The runs have {steps} steps. Some lengths are unknown in {blind}: pass lengths= or pad_id=."
        shapes = [first_input_shape(side.result) for side in sides]
        if all(shapes) and shapes[0] != shapes[1]:
            yield f"The batch sizes may differ: the first input's shape was {shapes[0]}, and is now {shapes[1]}."
    if old.result.phases and new.result.phases:
        first, second = (
            sum(len(phase.steps) for phase in side.result.phases if not phase.training) / len(side.result.steps)
            for side in sides
        )
        if abs(first - second) >= _NOTABLE_MIX:
            yield (
                f"The mean step differs in kind: {percent(first)} of those in {old.name} had no backward, "
                f"and {percent(second)} in {new.name}."
            )


def _on_rows(old: ComparedRun, new: ComparedRun, relation: RowRelation) -> str:
    unit = common_unit((old.result.unit, new.result.unit))
    seen = [(side.rows, side.name, len(side.result.steps)) for side in (old, new) if side.rows]
    sizes = [
        f"{name} has {plural(rows.count, 'row')} with {rows.positions:,} real {unit} in {plural(steps, 'step')}"
        for rows, name, steps in seen
    ]
    (less, lesser, _), (more, greater, _) = sorted(seen, key=lambda each: (each[0].count, each[0].longest))
    if relation == "other" and (less.count, less.positions) == (more.count, more.positions):
        return f"Both runs have {plural(less.count, 'row')}, but their lengths differ, or those of a further sequence."
    how = {
        "repeated": f" Each row of {lesser} is in {greater} {more.count // less.count:,} times.",
        "subset": f" All the rows of {lesser} are among the other's, as after drop_last or a limit on the steps.",
        "cut": f" The rows of {lesser} are the other's, cut to {less.longest:,} {unit}.",
    }
    return f"The data differ: {sizes[0]}, and {sizes[1]}.{how.get(relation, '')}"
