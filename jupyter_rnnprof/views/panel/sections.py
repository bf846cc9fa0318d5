"""The whole panel for one result: the answer, then the evidence, the advice and the sliders."""

from collections.abc import Sequence
from typing import Any

from ...advice.trial import can_try
from ...advice.verdict import Verdict, verdict
from ...predict.what_if import lengths_for
from ...results.result import Result
from ...support import formatting
from ...support.formatting import shortened
from .. import option_table as verdict_view
from .. import rank_words
from ..document.blocks import Block, Document, Explorer, Findings, Row, Section, Text
from ..document.grid import store
from ..try_it import Trier, TryIt
from ..what_if.explorer import Measure, explore
from . import comparison, findings, layer_chart, layer_tables, leaks, padding, parts, ranks, timing

_GRID_SECONDS = 0.5


def build(
    result: Result, measure: Measure | None = None, trier: Trier | None = None
) -> tuple[Document, Explorer | None]:
    """The document, with slider positions stored for use without a kernel, and what answers the sliders with one."""
    advice = verdict(result) if result.layers else Verdict(findings.no_layers(result))
    exploration = explore(result, measure) if result.layers else None
    sections = [Section("Overview", [*findings.alerts(result), *_overview(result, advice)])]
    explorer: Explorer | None = exploration.explorer if exploration else None
    if exploration is not None:
        triable, button = [option for option in advice.options if can_try(option)], []
        if trier and triable:
            explorer = try_it = TryIt(triable, trier, exploration.explorer)
            button = try_it.blocks()
        if options := verdict_view.blocks(advice, button):
            sections.append(Section("Options", options))
        sections += [exploration.section, Section("Details", _details(result))]
    if result.ranks is not None:
        sections.append(ranks.section(result))
    warnings = [leaks.warning(result), rank_words.missing(result.ranks), rank_words.slow_in_brief(result.ranks)]
    headline = Findings(advice.sentence, findings.figures(result, advice.advised), " ".join(filter(None, warnings)))
    opening = leaks.opening(result, advice.advised)
    document = Document(_title(result), headline, sections, findings.environment(result), opening=opening)
    if exploration is None:
        return document, None
    return store(document, exploration.explorer, exploration.sweeps, max_seconds=_GRID_SECONDS), explorer


def build_what_if(result: Result, measure: Measure | None = None, lengths: Any = None) -> tuple[Document, Explorer]:
    """The what-if tab alone, under the verdict on ``lengths``, with positions stored for use without a kernel."""
    given = None if lengths is None else lengths_for(result, lengths)
    found, advice = explore(result, measure, given), verdict(result, given)
    title = f"What if: {formatting.printable(given.name)}" if given and given.name else "What if"
    sections = [found.section, Section("Options", verdict_view.blocks(advice))]
    headline = Findings(advice.sentence, warning=leaks.warning(result))
    opening = leaks.opening(result, advice.advised)
    whole = Document(title, headline, sections, findings.environment(result), opening=opening)
    return store(whole, found.explorer, found.sweeps, max_seconds=_GRID_SECONDS), found.explorer


def _title(result: Result) -> str:
    models = list(dict.fromkeys(layer.name.partition(".")[0] for layer in result.layers if layer.parameters))
    names = [shortened(formatting.printable(name), 30) for name in models]
    return f"Profile of {formatting.listed(names)}" if names else "Profile"


def _overview(result: Result, advice: Verdict) -> list[Block]:
    if not result.layers:
        return []
    return [
        Row([layer_chart.chart(result), padding.picture(result)]),
        *parts.tables(result),
        _row([comparison.chart(result, advice.advised) if comparison.applies(result) else None, timing.chart(result)]),
        layer_tables.costs(result),
    ]


def _details(result: Result) -> list[Block]:
    measured = result.comparison
    blocks = [
        layer_tables.shapes(result),
        comparison.table(measured, result.unit) if measured and measured.seconds else None,
        _row([padding.spread(result), timing.steps(result)]),
        _row([padding.evidence_table(result) if result.evidence else None, layer_tables.memory(result)]),
        leaks.details(result),
    ]
    return [block for block in blocks if block is not None]


def _row(blocks: Sequence[Block | None]) -> Block:
    """Those that exist, side by side."""
    present = [block for block in blocks if block is not None]
    return Row(present) if len(present) > 1 else present[0] if present else Text("")
