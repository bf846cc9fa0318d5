"""A profile as plain text, for terminals and logs. It lays out the figures and tables that the panel shows."""

import math
import textwrap
from collections.abc import Sequence

from ..advice.consequences import leaks_in
from ..advice.option import is_mended
from ..advice.verdict import Verdict, verdict
from ..results.leak import Leak
from ..results.result import Result
from ..support import formatting
from ..support.formatting import shortened
from . import leak_words
from .document.blocks import Field, Figure, Findings, Table
from .panel import comparison, findings, layer_tables, leaks, padding, parts, ranks, timing

WIDTH = 100
_MAX_LAYERS = 25
_MAX_NAME = 40
_ROW_WIDTH = 60
_HEIGHTS = "_▁▂▃▄▅▆▇█"


def summary(result: Result) -> str:
    """Leaks, the verdict and the headline figures, then the evidence. No line holds a control character."""
    advice = verdict(result) if result.layers else Verdict(findings.no_layers(result))
    paragraphs = [
        *(paragraph for leak in leaks_in(result) for paragraph in _leak(leak, is_mended(leak, advice.advised))),
        wrapped(advice.sentence),
        _figures(findings.figures(result, advice.advised)),
        "\n".join(
            wrapped(f"{'Warning' if alert.tone == 'warning' else 'Note'}: {alert.text}", indent="  ")
            for alert in findings.alerts(result)
        ),
    ]
    if result.layers:
        paragraphs += [
            *(f"{_table(table)}\n{wrapped(table.caption)}" for table in parts.tables(result)),
            _layers(result),
            wrapped(padding.evidence(result)),
            _time(result),
            *_comparison(result, advice),
            *_advice(advice),
        ]
    if result.ranks is not None:
        paragraphs.append(_lines(ranks.text(result)))
    paragraphs.append(wrapped(", ".join(f"{label}: {value}" for label, value in findings.environment(result).items())))
    return "\n\n".join(filter(None, paragraphs))


def headline(title: str, found: Findings) -> str:
    """A title, and under it a profile's verdict and headline figures."""
    body = "\n".join(
        filter(
            None,
            [wrapped(found.warning and f"Warning: {found.warning}"), wrapped(found.verdict), _figures(found.figures)],
        )
    )
    return f"{wrapped(title)}\n{textwrap.indent(body, '  ')}"


def _leak(leak: Leak, in_plan: bool) -> list[str]:
    code = "" if in_plan else textwrap.indent(_lines(leak.code), "    ")
    return [wrapped(leak_words.sentence(leak)), _row(leak), code]


def _row(leak: Leak) -> str:
    """The panel's picture in one line. A pooled result and a loss have nothing to add to their sentence."""
    row = leak.row
    if row is None or not row.changes or leak.share is not None:
        return ""
    drawn = leaks.drawn_padding(row)
    scale = min(1, _ROW_WIDTH / (row.length + drawn))
    changes = [change for _, _, change in leaks.binned(leak, row, math.ceil(scale * row.length))]
    top = max(filter(math.isfinite, changes), default=0) or 1
    real = "".join(_HEIGHTS[math.ceil(min(change / top, 1) * (len(_HEIGHTS) - 1))] for change in changes)
    padded = "·" * math.ceil(scale * drawn)
    key = f"_ unchanged, █ {formatting.percent(top) if math.isfinite(min(changes)) else 'not finite'}, · padding"
    return f"    {padded + real if row.side == 'left' else real + padded}  ({key})\n" + textwrap.fill(
        formatting.printable(leaks.caption(leak, row)), WIDTH, initial_indent="    ", subsequent_indent="    "
    )


def _figures(figures: Sequence[Figure]) -> str:
    rows = [
        [figure.label, figure.value, "" if figure.basis == "unknown" else figure.basis, figure.detail]
        for figure in figures
    ]
    return "\n".join(formatting.aligned(rows, "<<<<")) if rows else ""


def _layers(result: Result) -> str:
    table = layer_tables.brief_costs(result, _MAX_LAYERS)
    return f"{_table(table, layer_tables.SPARE_COLUMNS)}\n{wrapped(table.caption)}".rstrip()


def _time(result: Result) -> str:
    wall, seconds = result.timing.wall, timing.parts(result.timing)
    shares = [
        f"{name} {formatting.seconds(each)} ({formatting.percent(each / wall)})"
        for name, each in seconds.items()
        if wall
    ]
    return wrapped((f"Measured time: {', '.join(shares)}. " if shares else "") + timing.method(result))


def _comparison(result: Result, advice: Verdict) -> list[str]:
    if not comparison.applies(result):
        return []
    measured = result.comparison
    if measured is None or not measured.seconds:
        return [wrapped(f"{comparison.TITLE}: {comparison.sentence(result)}")]
    sentences = [measured.verdict, *comparison.qualifications(result, measured, advice.advised)]
    return [wrapped(" ".join(sentences)), _table(comparison.table(measured, result.unit))]


def _advice(advice: Verdict) -> list[str]:
    advised = advice.advised
    if advised is None or not advised.code:
        return []
    return [wrapped(f"{advised.title}. Cost: {advised.cost}"), textwrap.indent(_lines(advised.code), "    ")]


def _table(table: Table, spare: Sequence[str] = ()) -> str:
    """It does without the ``spare`` columns, one by one, while it is too wide."""
    labels = [column.label for column in table.columns]
    bases: list[str] = [column.basis or "" for column in table.columns]
    body = [
        [shortened(formatting.printable(field.text if isinstance(field, Field) else field), _MAX_NAME) for field in row]
        for row in [*table.rows, table.total]
        if row
    ]
    sides = "".join(">" if column.kind == "number" else "<" for column in table.columns)
    for count in range(len(spare) + 1):
        rows = [
            ["" if label in spare[:count] else text for label, text in zip(labels, row, strict=True)]
            for row in (labels, bases, *body)
        ]
        lines = formatting.aligned(rows, sides)
        if max(map(len, lines)) <= WIDTH:
            break
    return "\n".join(filter(None, lines))


def wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(formatting.printable(text), WIDTH, subsequent_indent=indent, break_on_hyphens=False)


def _lines(text: str) -> str:
    return "\n".join(map(formatting.printable, text.split("\n")))
