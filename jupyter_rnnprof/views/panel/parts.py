"""The parts of a run that have figures of their own: prefill and decoding, training and validation, each sequence."""

from ...results.cost import Cost
from ...results.decoding import Decoding
from ...results.result import Result
from ...support import formatting
from ..document.blocks import Column, Field, Figure, Table
from .layer_fields import flops_field, waste_field

_WORK = [Column("Forward", "number", "counted"), Column("Waste", "number", "counted")]
_PADDING = Column("Padding", "number", "counted", "The share of the tokens or frames.")


def tables(result: Result) -> list[Table]:
    """Only those that tell more than the headline does."""
    found = [_generation(result.decoding) if result.decoding else None, _phases(result), _sequences(result)]
    return [table for table in found if table is not None]


def headline(result: Result) -> Figure | None:
    if (decoding := result.decoding) is None:
        return None
    if decoding.tokens is None:
        return Figure("Generation", formatting.UNKNOWN, "unknown", "nothing showed where the rows ended")
    rate, detail = decoding.tokens_per_second, formatting.plural(decoding.tokens, "token")
    if rate is None:
        return Figure("Generation", detail, "counted", "in an unknown time")
    return Figure("Generation", formatting.rate(rate, "tokens"), "measured", f"{detail}, prefill included")


def _generation(decoding: Decoding) -> Table:
    def row(name: str, cost: Cost, seconds: float | None) -> list[Field]:
        return [Field(name), flops_field(cost.macs), waste_field(cost), Field(formatting.seconds(seconds), seconds)]

    rows = [
        row("Prefill", decoding.prefill, decoding.prefill_seconds),
        row("Decoding", decoding.decode, decoding.decode_seconds),
    ]
    caption = f"Prefill is all the work up to each row's first token. {_ended_rows(decoding)}"
    return Table([Column("Stage"), *_WORK, Column("Time", "number", "measured")], rows, "Generation", caption)


def _ended_rows(decoding: Decoding) -> str:
    if decoding.finished is None or decoding.finished_macs is None:
        return "The work on rows that had ended is unknown."
    if not decoding.finished:
        return "The loop ended no row before the others."
    share = formatting.percent(decoding.finished_macs / max(decoding.decode.macs, 1))
    return (
        f"Rows that had ended were fed {formatting.plural(decoding.finished, 'more token')}, which cost "
        f"{formatting.macs_as_flops(decoding.finished_macs)}, or {share} of decoding."
    )


def _phases(result: Result) -> Table | None:
    if result.other_phase is None:
        return None
    columns = [
        Column("Phase"),
        Column("Steps", "number"),
        *_WORK,
        Column("Backward", "number", "counted"),
        _PADDING,
        Column("Model time", "number", "measured", "Forward and backward."),
    ]
    rows = [
        [
            Field("Training" if phase.training else "Validation"),
            Field(formatting.count(len(phase.steps)), len(phase.steps)),
            flops_field(phase.forward.macs),
            waste_field(phase.forward),
            flops_field(phase.backward.macs),
            _share(phase.padding_share),
            Field(formatting.seconds(phase.seconds), phase.seconds),
        ]
        for phase in result.phases
    ]
    main = "training" if result.training else "validation"
    caption = f"Validation is every step with no backward. Advice and predictions are about {main}."
    return Table(columns, rows, "Training and validation", caption)


def _sequences(result: Result) -> Table | None:
    if len(result.sequences) < 2:
        return None
    columns = [Column("Sequence", "code"), *(Column(name, "number", "counted") for name in ("Real", "All")), _PADDING]
    rows = [
        [
            Field(formatting.printable(each.name)),
            *(_count(size if each.padded_positions else None) for size in (each.real_positions, each.padded_positions)),
            _share(each.padding_share),
        ]
        for each in result.sequences
    ]
    return Table(columns, rows, "Sequences", "Tokens or frames, as they went into the model.")


def _count(count: int | None) -> Field:
    return Field(formatting.count(count), count)


def _share(share: float | None) -> Field:
    return Field(formatting.percent(share), share)
