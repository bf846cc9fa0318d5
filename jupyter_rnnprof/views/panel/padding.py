"""The padding itself: a picture of a real batch, how it varied, and how the lengths were found."""

import numpy as np

from ...results.batch import Batch
from ...results.result import Result
from ...support import formatting
from ..document.blocks import Block, Chart, Color, Column, Field, Stack, Table, Text
from ..document.plots import axis, bars

TITLE = "A real batch"
HOW_TO_PASS = (
    "Add --lengths NAME, where NAME holds each batch's lengths, or --pad-id ID for token ids. In rp.profile() these "
    "are lengths= and pad_id=."
)
_MAX_ROWS = 64
_BARE = {"showticklabels": False, "showgrid": False, "zeroline": False}


def picture(result: Result) -> Block:
    """The batch whose padding is nearest to the run's, with a bar for each row; or how to reveal the lengths."""
    if not (batches := _padded_batches(result)):
        return Stack([Text(TITLE, "heading"), Text(evidence(result), "note")])
    overall = _share(*batches)
    batch = min(batches, key=lambda each: abs(_share(each) - overall))
    lengths = np.sort(batch.lengths)[::-1]
    share = formatting.percent(_share(batch))
    caption = f"{formatting.plural(len(lengths), 'row')} of width {batch.width:,}: {share} padding."
    if len(batches) > 1:
        caption = f"The most typical of {len(batches):,} batches has {caption}"
    rows = "Rows, by length"
    if len(lengths) > _MAX_ROWS:
        lengths = lengths[np.linspace(0, len(lengths) - 1, _MAX_ROWS).round().astype(int)]
        rows = f"{_MAX_ROWS} of the rows, by length"
    parts = [(f"Real {result.unit}", lengths, Color.REAL), ("Padding", batch.width - lengths, Color.PADDING)]
    traces = [
        bars(name, color, orientation="h", x=positions.tolist(), hovertemplate=f"{name}: %{{x:,}}<extra></extra>")
        for name, positions, color in (parts if batch.side == "right" else parts[::-1])
    ]
    layout = {
        "barmode": "stack",
        "bargap": 0.2,
        "xaxis": axis(result.unit.capitalize(), range=[0, batch.width], showgrid=False),
        "yaxis": axis(rows, range=[max(len(lengths), 4) - 0.5, -0.5], **_BARE),
    }
    return Chart(TITLE, {"data": traces, "layout": layout}, f"{caption} {evidence(result)}", "counted", height=250)


def evidence(result: Result) -> str:
    """Where the lengths came from, and how to give those that nothing revealed."""
    sources = list(dict.fromkeys(each.source for each in result.evidence if each.source))
    blind = [each for each in result.evidence if each.source is None]
    if result.used_other_threads and not sources:
        return "The rows' lengths are unknown, as only one thread is watched."
    if not sources and not result.batches:
        return f"Nothing revealed the rows' lengths, so the padding is unknown. {HOW_TO_PASS}"
    text = f"Lengths came from {formatting.listed(sources)}." if sources else ""
    if blind:
        calls = formatting.plural(sum(each.calls for each in blind), "call")
        models = formatting.listed(list(dict.fromkeys(each.model for each in blind)))
        operators = {layer.name for layer in result.layers if layer.kind == "operator"}
        outside = sources and all(each.model in operators for each in blind)  # Such as a feature extractor's.
        text += f" Nothing revealed them in {calls} of {models}"
        text += ", which ran outside any module." if outside else f". {HOW_TO_PASS}"
    return text.strip()


def evidence_table(result: Result) -> Table:
    """The evidence, model by model."""
    columns = [Column("Model", "code"), Column("Lengths came from"), Column("Calls", "number", "counted")]
    rows = [
        [
            Field(formatting.printable(each.model)),
            Field(each.source or "nothing: they are unknown"),
            Field(formatting.count(each.calls), each.calls),
        ]
        for each in result.evidence
    ]
    return Table(columns, rows, "Evidence for the lengths")


def spread(result: Result) -> Chart | None:
    """How many batches had each share of padding, if there were several."""
    batches = _padded_batches(result)
    shares = [_share(batch) for batch in batches]
    if len(shares) < 2:
        return None
    counts, edges = np.histogram(shares, bins=25, range=(0, 1))
    hover = "Batches near %{x}%: %{y:,}<extra></extra>"
    middles = (100 * edges[:-1] + 2).round().tolist()
    data = [bars("Batches", Color.PADDING, x=middles, y=counts.tolist(), hovertemplate=hover)]
    layout = {
        "bargap": 0.08,
        "xaxis": axis(f"{result.unit.capitalize()} that are padding", range=[0, 100], ticksuffix="%"),
        "yaxis": axis("Batches", **({"dtick": 1} if counts.max() < 6 else {})),
    }
    caption = (
        f"The {len(shares):,} batches range from {formatting.percent(min(shares))} to "
        f"{formatting.percent(max(shares))} padding, and together have {formatting.percent(_share(*batches))}."
    )
    return Chart("Padding from batch to batch", {"data": data, "layout": layout}, caption, "counted", height=200)


def _padded_batches(result: Result) -> list[Batch]:
    return [] if result.is_jagged else [batch for batch in result.main_batches if batch.padded_positions]


def _share(*batches: Batch) -> float:
    return 1 - sum(batch.real_positions for batch in batches) / sum(batch.padded_positions for batch in batches)
