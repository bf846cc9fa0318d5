"""The verdict as blocks: the ranked options, and the code that applies each."""

from ..advice.options import Option, is_clear
from ..advice.verdict import Verdict
from ..support import formatting
from .document.blocks import Bar, Block, Code, Color, Column, Details, Field, Table, Text

_ORDER = "The advised option is first, and the rest follow by gain; a grey bar is inside the noise, or may do harm. "
_CAPTION = (
    "A gain is the cell's time now over its time afterwards. "
    "The FLOP ceiling is the same ratio for FLOPs; time can fall by less than that, or by more."
)


def blocks(verdict: Verdict) -> list[Block]:
    """Everything but the sentence and the warning."""
    found: list[Block] = [table(verdict)] if len(verdict.options) > 1 else []
    found += [
        Details(f"How to: {option.title[0].lower()}{option.title[1:]}", [Code(option.code)], option is verdict.advised)
        for option in verdict.options
        if option.code
    ]
    return [*found, *(Text(note, "muted") for note in verdict.notes)]


def table(verdict: Verdict) -> Table:
    """The options, each with its gain, its FLOP ceiling and its cost."""
    top = max((option.gain or 0 for option in verdict.options if option.basis != "upper bound"), default=1)
    columns = [
        Column("Option"),
        Column("Gain", "number", help="On the whole cell, the time outside the model included"),
        Column("Basis"),
        Column("FLOP ceiling", "number", help="Forward and backward FLOPs now, over those afterwards"),
        Column("What it costs"),
    ]
    rows: list[list[Field | str]] = [
        [
            option.title + (" (advised)" if option is verdict.advised else ""),
            _gain(option, top),
            _basis(option),
            Field(formatting.ratio(option.flop_ceiling), option.flop_ceiling and round(option.flop_ceiling, 3)),
            option.cost,
        ]
        for option in verdict.options
    ]
    return Table(columns, rows, caption=_ORDER + _CAPTION if verdict.advised else _CAPTION)


def _gain(option: Option, top: float) -> Field:
    if option.gain is None:
        return Field(formatting.UNKNOWN)
    if option.basis == "upper bound":
        return Field(f"up to {formatting.ratio(option.gain)}", round(option.gain, 3))
    bar = Bar(option.gain / top, Color.REAL if is_clear(option) and not option.harmful else Color.UNKNOWN)
    return Field(formatting.ratio(option.gain), round(option.gain, 3), [bar])


def _basis(option: Option) -> str:
    if option.interval is None:
        return {"upper bound": "if that time vanished", "unknown": "not timed"}.get(option.basis, "")
    low, high = option.interval
    # Word joiners keep the interval on one line.
    return f"{option.basis}, {formatting.ratio(low)[:-1]}\u2060–\u2060{formatting.ratio(high)}"
