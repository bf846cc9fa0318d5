"""The ranks of a distributed job, in the panel and as text."""

import textwrap
from collections.abc import Callable, Sequence

from ...results.ranks import Member, Ranks, Waiting, name_ranks
from ...results.result import Result
from ...support import formatting
from ...support.formatting import aligned
from .. import rank_words
from ..document.blocks import Bar, Block, Color, Column, Field, Figure, Row, Section, Table, Text, Tiles
from . import rank_charts

_TABLE_ROWS = 64
_TEXT_ROWS = 8
_TEXT_WIDTH = 100
_RANK = Column("Rank", "number")
_TIME_COLUMNS = (
    _RANK,
    Column("Host", "code"),
    Column("Loading", "number", "measured", "Waiting for a DataLoader. Data read in another manner is other code"),
    Column("Forward", "number", "measured"),
    Column("Optimiser", "number", "measured"),
    Column("Other code", "number", "measured"),
    Column("Backward", "number", "measured", "Under DDP this includes waiting for the other ranks"),
    Column("Collectives", "number", "measured", "Those outside backward, with the waiting in them"),
)
_WORK_COLUMNS = (
    _RANK,
    Column("Steps", "number"),
    Column("Forward", "number", "counted"),
    Column("Padding", "number", "counted", "The share of the rank's tokens or frames that is padding"),
    Column("Wait for longer batches", "number", "predicted"),
    Column("Longest batch in", "number", "predicted", "The number of steps in which this rank had the most to do"),
)


def section(result: Result) -> Section:
    """The panel's tab for a result that has ranks."""
    ranks = result.ranks
    assert ranks is not None
    if not ranks.members:
        return Section("Ranks", [Text(_finding(ranks), "lead")])
    first, second = _findings(ranks)
    blocks: list[Block] = [Text(first, "lead"), Text(second)]
    blocks += [Text(warning, "warning") for warning in _warnings(ranks)]
    charts = [rank_charts.work(ranks.members), *rank_charts.times(ranks.members)]
    blocks += [Tiles(_figures(result, ranks)), Row(charts), *_tables(ranks, _TABLE_ROWS)]
    if ranks.waiting and _is_uneven(ranks.waiting):
        blocks += [rank_charts.longest_batch(ranks.waiting), Text(_method(ranks.waiting, result.unit), "muted")]
    return Section("Ranks", blocks)


def text(result: Result) -> str:
    """The summary's part on the ranks."""
    ranks = result.ranks
    assert ranks is not None
    if not ranks.members:
        return textwrap.fill(_finding(ranks), _TEXT_WIDTH)
    lines = [
        *(textwrap.fill(sentence, _TEXT_WIDTH) for sentence in _findings(ranks)),
        *(f"Warning: {each}" for each in _warnings(ranks)),
    ]
    for table in _tables(ranks, _TEXT_ROWS):
        places = [place for place, column in enumerate(table.columns) if column.kind == "number"]
        rows = [
            [column.label for column in table.columns],
            *([each.text for each in row if isinstance(each, Field)] for row in table.rows),
        ]
        lines += ["", *aligned([[row[place] for place in places] for row in rows], ">" * len(places))]
        lines += filter(None, [table.caption])
    return "\n".join(lines)


def _findings(ranks: Ranks) -> list[str]:
    """What was measured of slow ranks, and what is predicted of long batches. A slow rank leads."""
    sentences = [_finding(ranks), rank_words.slow(ranks)]
    return sentences[::-1] if ranks.slow else sentences


def _is_uneven(waiting: Waiting) -> bool:
    return any(rank is not None for rank in waiting.slowest)


def _finding(ranks: Ranks) -> str:
    if not ranks.members:
        who = f"rank {ranks.origin.rank}" if ranks.origin else "one rank"
        return f"This is {who} of {ranks.world_size:,}. Load the job's folder to see all of them together."
    if (waiting := ranks.waiting) is None:
        return f"The time that ranks wait for the longest batch is unknown: {ranks.waiting_unknown}."
    steps = formatting.plural(len(waiting.step_seconds), "step")
    if not _is_uneven(waiting):
        return f"The ranks had equal work in all {steps}, so none waits for a longer batch."
    sentence = (
        f"The average rank waits a predicted {formatting.seconds(waiting.seconds)} over {steps} for the one with the "
        f"longest batch, {formatting.percent(waiting.share)} of its time in the model."
    )
    if (recovered := waiting.recovered_seconds) is None:
        return f"{sentence} What bucketing would recover is unknown, since the lengths do not explain the time."
    if recovered <= 0:
        return f"{sentence} Bucketing would recover none of that."
    sentence += f" Bucketing would recover {formatting.seconds(recovered)} of that"
    if (waiting.bucketed_saving or 0) > recovered:
        return f"{sentence}, and {formatting.seconds(waiting.bucketed_saving)} with the padding that it removes."
    return f"{sentence}."


def _warnings(ranks: Ranks) -> list[str]:
    warnings = list(filter(None, [rank_words.missing(ranks)]))
    for cause in dict.fromkeys(member.stopped_by for member in ranks.members if member.stopped_by):
        stopped = [member.rank for member in ranks.members if member.stopped_by == cause]
        warnings.append(f"{formatting.printable(cause)} stopped {name_ranks(stopped)}.")
    if len(counts := {member.steps for member in ranks.members}) > 1:
        warnings.append(f"The ranks ran from {min(counts):,} to {max(counts):,} steps.")
    return warnings


def _figures(result: Result, ranks: Ranks) -> list[Figure]:
    shares = [member.padding_share for member in ranks.members if member.padding_share is not None]
    spread = (
        f"{formatting.percent(min(shares))} to {formatting.percent(max(shares))} by rank"
        if len(set(shares)) > 1
        else ""
    )
    waiting = ranks.waiting
    saving = waiting.bucketed_saving if waiting else None
    return [
        Figure("Ranks", f"{len(ranks.members):,} of {ranks.world_size:,}", "counted"),
        Figure("Padding share", formatting.percent(result.padding_share), "counted" if shares else "unknown", spread),
        _slow_figure(ranks),
        _long_batch_figure(waiting),
        Figure(
            "Bucketing saves",
            "nothing" if saving is not None and saving <= 0 else formatting.seconds(saving),
            "unknown" if saving is None else "predicted",
            "" if saving is None else "waiting and padding together",
        ),
    ]


def _slow_figure(ranks: Ranks) -> Figure:
    if ranks.pace is None:
        return Figure("Slow rank", formatting.UNKNOWN, "unknown")
    if not ranks.slow:
        return Figure("Slow rank", "none", "measured")
    worst = ranks.slow[0]
    label = f"{'Waiting for' if ranks.pace.meet else 'Lost on'} rank {worst.rank}"
    value = "≥ " * rank_words.is_lower_bound(worst) + formatting.seconds(worst.delay_seconds)
    return Figure(label, value, "measured", rank_words.CAUSES[worst.delays[0].cause])


def _long_batch_figure(waiting: Waiting | None) -> Figure:
    label = "Longer batches cost"
    if waiting is None:
        return Figure(label, formatting.UNKNOWN, "unknown")
    if not _is_uneven(waiting):
        return Figure(label, "nothing", "predicted", "the ranks had equal work")
    share = f"{formatting.percent(waiting.share)} of a rank's time in the model"
    return Figure(label, formatting.seconds(waiting.seconds), "predicted", share)


def _tables(ranks: Ranks, limit: int) -> list[Table]:
    by_time, which_times = _shown(ranks.members, limit, "time of their own", _own_time)
    by_work, which_work = _shown(ranks.members, limit, "work", lambda member: (member.forward.macs,))
    return [
        Table(_TIME_COLUMNS, [_time_row(member) for member in by_time], "Time by rank", which_times),
        Table(_WORK_COLUMNS, [_work_row(member) for member in by_work], "Work by rank", which_work),
    ]


def _own_time(member: Member) -> tuple[float, ...]:
    own = (member.loading_seconds, member.forward_seconds, member.optimizer_seconds, member.other_seconds)
    return member.delay_seconds, sum(filter(None, own))


def _shown(
    members: Sequence[Member], limit: int, measure: str, key: Callable[[Member], tuple[float, ...]]
) -> tuple[Sequence[Member], str]:
    """The ranks that a table has room for, and a sentence if those are not all."""
    if len(members) <= limit:
        return members, ""
    ordered, half = sorted(members, key=key, reverse=True), limit // 2
    which = f"The {half} ranks with the most {measure} and the {half} with the least, of {len(members):,}."
    return ordered[:half] + ordered[-half:], which


def _time_row(member: Member) -> list[Field]:
    loading = member.loading_seconds
    own = (member.forward_seconds, member.optimizer_seconds, member.other_seconds)
    return [
        Field(str(member.rank), member.rank),
        Field(member.host),
        Field("no loader" if loading == 0 else formatting.seconds(loading), loading),
        *(Field(formatting.seconds(each), each) for each in (*own, member.backward_seconds, member.collective_seconds)),
    ]


def _work_row(member: Member) -> list[Field]:
    share, wait, slowest = member.padding_share, member.waiting_seconds, member.slowest_steps
    return [
        Field(str(member.rank), member.rank),
        Field(formatting.count(member.steps), member.steps),
        Field(formatting.flops(member.forward.flops), member.forward.flops),
        Field(formatting.percent(share), share, [] if share is None else [Bar(share, Color.PADDING)]),
        Field("none" if wait == 0 else formatting.seconds(wait), wait),
        Field(formatting.count(slowest) if slowest is None else formatting.plural(slowest, "step"), slowest),
    ]


def _method(waiting: Waiting, unit: str) -> str:
    driver = {"padded steps": f"{unit} with padding", "real steps": f"real {unit}"}.get(waiting.driver, waiting.driver)
    return (
        f"This waiting is predicted from how the forward time follows each batch's {driver}. A slow rank is "
        "measured apart, above. To bucket, give the DataLoader "
        "batch_sampler=rp.BucketBatchSampler(lengths, batch_size, rank=rank, world_size=world_size)."
    )
