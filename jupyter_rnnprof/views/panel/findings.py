"""The headline figures, and the warnings that qualify them. The panel and the text summary both open with these."""

from ...results.result import WARM_UP_ONLY, Record
from ...support import formatting
from ..document.blocks import Figure, Text
from .comparison import headline

NO_MODEL = "No PyTorch model ran here, so there is nothing to count."
_NO_MODEL_HINT = (
    "The profiled code has to call a model, as in model(x). Defining one, or a loop over no data, runs none."
)
_NAMED_OPERATORS = 8


def figures(record: Record) -> list[Figure]:
    """A report lines profiles up by these labels."""
    if not record.layers:
        return [] if _only_warmed_up(record) else [_time(record)]
    shown = [_work(record, "Forward"), _work(record, "Backward"), _waste(record), headline(record), _time(record)]
    return [figure for figure in shown if figure is not None]


def no_layers(record: Record) -> str:
    """The verdict for a record without layers."""
    if record.failure or record.uncounted or _only_warmed_up(record):
        return "Nothing could be counted, for the reason below."
    return f"No PyTorch model ran before {record.stopped_by} stopped the code." if record.stopped_by else NO_MODEL


def _only_warmed_up(record: Record) -> bool:
    return any(WARM_UP_ONLY in note for note in record.notes)


def _work(record: Record, label: str) -> Figure | None:
    cost = record.forward if label == "Forward" else record.backward
    if label == "Forward":
        detail = formatting.plural(len(record.steps), "iteration") if record.steps else ""
    elif cost.macs and record.forward.macs:
        detail = f"{formatting.ratio(cost.macs / record.forward.macs)} the forward"
    elif cost.macs or record.training:
        detail = ""
    else:
        return None
    if not record.uncounted and not record.failure:
        return Figure(label, formatting.flops(cost.flops), "counted", detail)
    if not cost.macs:
        return Figure(label, formatting.UNKNOWN, "unknown", "the work was not counted")
    return Figure(label, f"≥ {formatting.flops(cost.flops)}", "counted", "some work was not counted")


def _waste(record: Record) -> Figure:
    label, forward = "Padding waste", record.forward
    steps = "" if record.padding_share is None else f"{formatting.share(record.padding_share)} of steps"
    if forward.waste is not None:
        scope = "counted forward" if record.uncounted or record.failure else "forward"
        return Figure(label, formatting.share(forward.waste), "counted", f"of {scope} FLOPs" + (steps and f", {steps}"))
    working = [layer.forward for layer in record.layers if layer.forward.macs]
    known = [cost.padding_macs for cost in working if cost.padding_macs is not None]
    if not working:
        return Figure(label, formatting.UNKNOWN, "unknown", "no FLOPs were counted")
    if not known:
        reason = f"{steps} are padding, at an unknown cost" if steps else "nothing revealed the rows' lengths"
        return Figure(label, formatting.UNKNOWN, "unknown", reason)
    coverage = f"known for only {len(known):,} of {len(working):,} layers"
    if not sum(known):
        return Figure(label, formatting.UNKNOWN, "unknown", f"{coverage}, which waste none")
    least = formatting.share(sum(known) / forward.macs)
    return Figure(label, least if least[0] in "<>" else f"≥ {least}", "counted", f"of forward FLOPs; {coverage}")


def _time(record: Record) -> Figure:
    timing = record.timing
    if not record.layers or not timing.wall:
        detail = ""
    elif timing.outside is None:
        detail = "the model's part is unknown"
    else:
        detail = f"{formatting.share(timing.outside / timing.wall)} outside the model"
    return Figure("Time", formatting.seconds(timing.wall), "measured", detail)


def alerts(record: Record, warning: str = "") -> list[Text]:
    """What the reader must know before trusting the figures, the gravest first. ``warning`` is the verdict's."""
    warnings = []
    if record.failure:
        failure = record.failure.rstrip(".")
        warnings.append(f"The profiler failed: {failure}. Your code was not affected, but the figures stop there.")
    if record.stopped_by and record.layers:
        warnings.append(f"{record.stopped_by} stopped the code early. The figures cover what ran before it.")
    if record.uncounted:
        warnings.append(_uncounted(record.uncounted))
    if warning:
        warnings.append(warning)
    notes = list(record.notes)
    if not record.layers and no_layers(record) == NO_MODEL:
        notes.append(_NO_MODEL_HINT)
    return [*(Text(text, "warning") for text in warnings), *(Text(text, "note") for text in notes)]


def _uncounted(uncounted: dict[str, int]) -> str:
    ranked = sorted(uncounted.items(), key=lambda pair: -pair[1])
    named = [f"{name} ({formatting.plural(calls, 'call')})" for name, calls in ranked[:_NAMED_OPERATORS]]
    if len(ranked) > _NAMED_OPERATORS:
        named.append(f"and {len(ranked) - _NAMED_OPERATORS:,} more, listed in run.uncounted")
    return (
        f"Not counted, so the FLOPs are a lower bound: {', '.join(named)}. "
        "jupyter_rnnprof.register_rule gives an operator or a layer its cost."
    )


def environment(record: Record) -> dict[str, str]:
    """Where the figures were taken."""
    place = record.environment
    return {
        "Hardware": place.hardware,
        "Device": place.device,
        "Threads": str(place.threads),
        "PyTorch": place.torch,
        "Python": place.python,
        "rnnprof": place.rnnprof,
    }
