"""The ranks of a distributed job, in the panel and as text."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...results.ranks import Member, Ranks, Waiting, name_ranks
from ...results.result import Result
from ...support import formatting
from ...support.formatting import aligned
from ..document.blocks import Bar, Block, Chart, Color, Column, Field, Figure, Row, Section, Table, Text, Tiles
from ..document.plots import axis, bars

_BARS = 32  # More ranks than this are drawn as lines.
_TABLE_ROWS = 64
_TEXT_ROWS = 8
_TEXT_WIDTH = 100
_CHART_STEPS = 400
_COLUMNS = (
    Column("Rank", "number"),
    Column("Host", "code"),
    Column("Steps", "number"),
    Column("Forward", "number", "counted"),
    Column("Padding", "number", "counted", "The share of the rank's tokens or frames that is padding"),
    Column("Forward time", "number", "measured"),
    Column("Backward time", "number", "measured", "Under DDP this includes the waiting"),
    Column("Waiting", "number", "predicted"),
    Column("Slowest in", "number", "predicted", "The number of steps in which the others waited for this rank"),
)


def section(result: Result) -> Section:
    """The panel's tab for a result that has ranks."""
    ranks = result.ranks
    assert ranks is not None
    blocks: list[Block] = [Text(_finding(ranks), "lead")]
    if not ranks.members:
        return Section("Ranks", blocks)
    blocks += [Text(warning, "warning") for warning in _warnings(ranks)]
    blocks.append(Tiles(_figures(result, ranks)))
    charts = [_work_chart(ranks.members), *([_waiting_chart(ranks.waiting)] if ranks.waiting else [])]
    shown, which = _shown(ranks.members, _TABLE_ROWS)
    blocks += [Row(charts), Table(_COLUMNS, [_row(member) for member in shown], "By rank", which)]
    if ranks.waiting:
        blocks.append(Text(_method(ranks.waiting, result.unit), "muted"))
    return Section("Ranks", blocks)


def text(result: Result) -> str:
    """The summary's part on the ranks."""
    ranks = result.ranks
    assert ranks is not None
    lines = [textwrap.fill(_finding(ranks), _TEXT_WIDTH)]
    if ranks.members:
        shown, which = _shown(ranks.members, _TEXT_ROWS)
        rows = [[column.label for column in _COLUMNS], *([field.text for field in _row(member)] for member in shown)]
        table = aligned([[row[0], *row[2:]] for row in rows], ">" * (len(_COLUMNS) - 1))
        lines += [*_warnings(ranks), *table, *filter(None, [which])]
    return "\n".join(lines)


def _finding(ranks: Ranks) -> str:
    if not ranks.members:
        who = f"rank {ranks.origin.rank}" if ranks.origin else "one rank"
        return f"This is {who} of {ranks.world_size:,}. Load the job's folder to see all of them together."
    if (waiting := ranks.waiting) is None:
        return f"The time that ranks spend waiting for each other is unknown: {ranks.waiting_unknown}."
    steps = formatting.plural(len(waiting.step_seconds), "step")
    if all(rank is None for rank in waiting.slowest):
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
    warnings = []
    if missing := ranks.missing:
        warnings.append(f"Missing: {name_ranks(missing)}. The figures cover the other {len(ranks.members):,}.")
    for cause in dict.fromkeys(member.stopped_by for member in ranks.members if member.stopped_by):
        stopped = [member.rank for member in ranks.members if member.stopped_by == cause]
        warnings.append(f"{formatting.printable(cause)} stopped {name_ranks(stopped)}.")
    if len(counts := {member.steps for member in ranks.members}) > 1:
        warnings.append(f"The ranks ran from {min(counts):,} to {max(counts):,} steps.")
    return warnings


def _figures(result: Result, ranks: Ranks) -> list[Figure]:
    shares = [member.padding_share for member in ranks.members if member.padding_share is not None]
    spread = f"{formatting.percent(min(shares))} to {formatting.percent(max(shares))} by rank" if shares else ""
    waiting = ranks.waiting
    share, seconds = (waiting.share, waiting.seconds) if waiting else (None, None)
    saving = waiting.bucketed_saving if waiting else None
    return [
        Figure("Ranks", f"{len(ranks.members):,} of {ranks.world_size:,}", "counted"),
        Figure("Padding share", formatting.percent(result.padding_share), "counted" if shares else "unknown", spread),
        Figure(
            "Waiting",
            formatting.seconds(seconds),
            "predicted" if waiting else "unknown",
            f"{formatting.percent(share)} of a rank's time in the model" if waiting else "",
        ),
        Figure(
            "Bucketing saves",
            "nothing" if saving is not None and saving <= 0 else formatting.seconds(saving),
            "unknown" if saving is None else "predicted",
            "" if saving is None else "waiting and padding together",
        ),
    ]


def _shown(members: Sequence[Member], limit: int) -> tuple[Sequence[Member], str]:
    """The ranks that a table has room for, and a sentence if those are not all."""
    if len(members) <= limit:
        return members, ""
    ordered = sorted(members, key=lambda member: -member.forward.macs)
    half = limit // 2
    which = f"The {half} ranks with the most work and the {half} with the least, of {len(members):,}."
    return ordered[:half] + ordered[-half:], which


def _row(member: Member) -> list[Field]:
    share, slowest = member.padding_share, member.slowest_steps
    times = (member.forward_seconds, member.backward_seconds, member.waiting_seconds)
    return [
        Field(str(member.rank), member.rank),
        Field(member.host),
        Field(formatting.count(member.steps), member.steps),
        Field(formatting.flops(member.forward.flops), member.forward.flops),
        Field(formatting.percent(share), share, [] if share is None else [Bar(share, Color.PADDING)]),
        *(Field(formatting.seconds(seconds), seconds) for seconds in times),
        Field(formatting.count(slowest) if slowest is None else formatting.plural(slowest, "step"), slowest),
    ]


def _work_chart(members: Sequence[Member]) -> Chart:
    divisor, unit = formatting.flop_unit(max(member.forward.flops for member in members))
    total = np.array([member.forward.flops / divisor for member in members])
    parts: list[tuple[str, Any, Color]] = [("Padding unknown", total, Color.UNKNOWN)]
    if all(member.forward.padding_macs is not None for member in members):
        padding = np.array([2 * (member.forward.padding_macs or 0) / divisor for member in members])
        parts = [("Useful", total - padding, Color.REAL), ("Padding", padding, Color.PADDING)]
    ranks = [member.rank for member in members]
    few = len(members) <= _BARS
    data = []
    for name, values, color in parts:
        area = {"type": "scatter", "stackgroup": "work", "fillcolor": color, "line": {"width": 0, "shape": "hvh"}}
        style = {"type": "bar", "marker": {"color": color}} if few else {**area, "mode": "lines"}
        hover = f"rank %{{x}}: %{{y:.3r}} {unit}"
        data.append({**style, "name": name, "x": ranks, "y": values.round(2), "hovertemplate": hover})
    layout = {
        "barmode": "stack",
        "showlegend": True,
        "xaxis": axis("Rank", **({"type": "category"} if few else {})),
        "yaxis": axis(unit),
    }
    most, least = (pick(members, key=lambda member: member.forward.macs) for pick in (max, min))
    caption = f"Every rank did {formatting.flops(most.forward.flops)}."
    if most.forward.macs != least.forward.macs:
        caption = (
            f"Rank {most.rank} did the most, {formatting.flops(most.forward.flops)}, "
            f"and rank {least.rank} the least, {formatting.flops(least.forward.flops)}."
        )
    return Chart("Forward work by rank", {"data": data, "layout": layout}, caption, "counted")


def _waiting_chart(waiting: Waiting) -> Chart:
    count = len(waiting.step_seconds)
    group = max(1, -(-count // _CHART_STEPS))
    starts = np.arange(0, count, group)
    milliseconds = 1000 * np.add.reduceat(waiting.step_seconds, starts) / np.diff(starts, append=count) if count else []
    trace = bars("As run", Color.OUTSIDE, x=starts, y=milliseconds, hovertemplate="step %{x}: %{y:.3r} ms")
    caption = f"The mean over ranks, and over each {group:,} steps."
    if group == 1:
        trace["customdata"] = ["no rank" if rank is None else f"rank {rank}" for rank in waiting.slowest]
        trace["hovertemplate"] = "step %{x}: %{y:.3r} ms, for %{customdata}"
        caption = "The mean over ranks. Hover for the rank that the others waited for."
    data = [trace]
    if waiting.bucketed_seconds is not None and count:
        level = 1000 * waiting.bucketed_seconds / count
        line = {"type": "scatter", "mode": "lines", "line": {"color": Color.BUCKETED, "dash": "dash"}}
        data.append({**line, "name": "Bucketed, mean", "x": [-0.5, count - 0.5], "y": [level, level]})
    layout = {
        "xaxis": axis("Training step", **({"dtick": 1} if count <= 12 else {})),
        "yaxis": axis("ms", rangemode="tozero"),
    }
    return Chart("Waiting at each step", {"data": data, "layout": layout}, caption, "predicted")


def _method(waiting: Waiting, unit: str) -> str:
    driver = {"padded steps": f"{unit} with padding", "real steps": f"real {unit}"}.get(waiting.driver, waiting.driver)
    return (
        f"Waiting is predicted from how the forward time follows each batch's {driver}. It leaves out "
        "slow hardware and slow loading. To bucket, give the DataLoader "
        "batch_sampler=rp.BucketBatchSampler(lengths, batch_size, rank=rank, world_size=world_size)."
    )
