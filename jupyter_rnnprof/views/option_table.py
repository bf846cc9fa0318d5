"""The verdict as blocks: the ranked options, and the code that applies each."""

from collections.abc import Sequence

from ..advice.option import Option, in_sentence, is_clear
from ..advice.verdict import Verdict
from ..support import formatting
from .document.blocks import Bar, Block, Code, Color, Column, Details, Field, Table, Text

_CAPTION = "A gain is the cell's time now over its time afterwards. A grey bar is inside the noise, or may do harm."


def blocks(verdict: Verdict, try_it: Sequence[Block] = ()) -> list[Block]:
    """Everything but the sentence and the warning. The plan's code comes first."""
    how = {
        option.name: Details(f"How to: {in_sentence(option)}", [Code(option.code)], option is verdict.advised)
        for option in verdict.options
        if option.code
    }
    plan = [how.pop(verdict.advised.name)] if verdict.advised and verdict.advised.code else []
    ranked = [table(verdict)] if len(verdict.options) > 1 else []
    return [*plan, *try_it, *ranked, *(Text(note, "muted") for note in verdict.notes), *how.values()]


def table(verdict: Verdict) -> Table:
    """The options, each with its gain, the FLOPs that it saves, the waste that it leaves and its cost."""
    top = max((option.gain or 0 for option in verdict.options if option.basis != "upper bound"), default=1)
    columns = [
        Column("Option"),
        Column("Gain", "number", help="On the whole cell, the time outside the model included"),
        Column("Basis"),
        Column("Fewer FLOPs", "number", help="FLOPs now over FLOPs afterwards. Time can fall by less, or by more."),
        Column("Waste left", "number", help="The share of the forward FLOPs that would still go on padding"),
        Column("What it costs"),
    ]
    rows: list[list[Field | str]] = [
        [
            option.title + (" (advised)" if option is verdict.advised else ""),
            _gain(option, top),
            _basis(option),
            Field(formatting.ratio(option.flop_ceiling), option.flop_ceiling and round(option.flop_ceiling, 3)),
            Field(formatting.percent(option.waste), option.waste and round(option.waste, 4)),
            option.cost,
        ]
        for option in verdict.options
    ]
    return Table(columns, rows, caption=_CAPTION)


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
