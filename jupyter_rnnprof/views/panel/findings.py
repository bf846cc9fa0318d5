"""The headline figures, and the warnings that qualify them. The panel and the text summary both open with these."""

from ...advice.option import Option
from ...results.cost import Cost
from ...results.notes import NoteKind
from ...results.result import Result
from ...results.timing import NO_CLOCK
from ...support import formatting
from .. import rank_words
from ..document.blocks import Figure, Text
from . import comparison, leaks, parts

NO_MODEL = "No PyTorch model ran here, so there is nothing to count."
_NO_MODEL_HINT = (
    "The profiled code has to call a model, as in model(x). Defining one, or a loop over no data, runs none."
)
_NAMED_OPERATORS = 8


def figures(result: Result, advised: Option | None = None) -> list[Figure]:
    """A report lines profiles up by these labels."""
    if not result.layers:
        return [] if _only_warmed_up(result) else [_time(result)]
    steps = formatting.plural(len(result.steps), "step") if result.steps else ""
    shown = [
        _work(result, "Forward", result.forward, steps),
        _backward(result),
        _waste(result),
        leaks.headline(result),
        parts.headline(result),
        comparison.headline(result, advised),
        _time(result),
    ]
    return [figure for figure in shown if figure is not None]


def no_layers(result: Result) -> str:
    """The verdict for a result without layers."""
    if _has_reason(result):
        return "Nothing could be counted, for the reason below."
    return f"No PyTorch model ran before {result.stopped_by} stopped the code." if result.stopped_by else NO_MODEL


def _only_warmed_up(result: Result) -> bool:
    return any(note.kind is NoteKind.WARM_UP_ONLY for note in result.notes)


def _has_reason(result: Result) -> bool:
    return bool(result.failure or result.uncounted or _only_warmed_up(result))


def _backward(result: Result) -> Figure | None:
    cost, forward = result.backward, result.forward
    detail = f"{formatting.ratio(cost.macs / forward.macs)} the forward" if cost.macs and forward.macs else ""
    return _work(result, "Backward", cost, detail) if cost.macs or result.training else None


def _work(result: Result, label: str, cost: Cost, detail: str) -> Figure:
    if not result.uncounted and not result.failure:
        return Figure(label, formatting.flops(cost.flops), "counted", detail)
    if not cost.macs:
        return Figure(label, formatting.UNKNOWN, "unknown", "the work was not counted")
    return Figure(label, f"≥ {formatting.flops(cost.flops)}", "counted", "some work was not counted")


def _waste(result: Result) -> Figure:
    label, forward = "Padding waste", result.forward
    padded = "" if result.padding_share is None else f"{formatting.percent(result.padding_share)} of {result.unit}"
    scope = "counted forward" if result.uncounted or result.failure else "forward"
    if forward.waste is not None:
        return Figure(
            label, formatting.percent(forward.waste), "counted", f"of {scope} FLOPs" + (padded and f", {padded}")
        )
    if not forward.macs:
        return Figure(label, formatting.UNKNOWN, "unknown", "no FLOPs were counted")
    if (bounds := result.waste_bounds) is None:
        reason = f"{padded} are padding, at an unknown cost" if padded else "nothing revealed the rows' lengths"
        return Figure(label, formatting.UNKNOWN, "unknown", reason)
    working = [layer.forward for layer in result.layers if layer.forward.macs]
    coverage = f"unknown for {sum(cost.waste is None for cost in working):,} of {len(working):,} layers"
    return Figure(label, formatting.percent_range(*bounds), "counted", f"of {scope} FLOPs; {coverage}")


def _time(result: Result) -> Figure:
    timing = result.timing
    if timing.clock == NO_CLOCK:
        return Figure("Time", formatting.UNKNOWN, "unknown", "the device's work was not timed")
    if not result.layers or not timing.wall:
        detail = ""
    elif timing.outside is None:
        detail = "the model's part is unknown"
    else:
        detail = f"{formatting.percent(timing.outside / timing.wall)} outside the model"
    return Figure("Time", formatting.seconds(timing.wall), "measured", detail)


def alerts(result: Result) -> list[Text]:
    """What the reader must know before trusting the figures, the gravest first."""
    warnings = []
    if result.failure:
        failure = result.failure.rstrip(".")
        warnings.append(f"The profiler failed: {failure}. Your code was not affected, but the figures stop there.")
    if result.stopped_by and result.layers:
        warnings.append(f"{result.stopped_by} stopped the code early. The figures cover what ran before it.")
    if result.uncounted:
        warnings.append(_uncounted(result))
    warnings += filter(None, [rank_words.missing(result.ranks), rank_words.slow_in_brief(result.ranks)])
    own = (note.text for note in result.notes if note.kind is not NoteKind.MISSING_RANKS)
    notes = [*filter(None, [leaks.gaps(result)]), *own]
    if not (result.layers or result.stopped_by or _has_reason(result)):
        notes.append(_NO_MODEL_HINT)
    return [*(Text(text, "warning") for text in warnings), *(Text(text, "note") for text in notes)]


def _uncounted(result: Result) -> str:
    ranked = sorted(result.uncounted.items(), key=lambda pair: -pair[1])
    named = [f"{name} ({formatting.plural(calls, 'call')})" for name, calls in ranked]
    rest = ", listed in run.uncounted" * (len(named) > _NAMED_OPERATORS)
    text = f"Not counted, so the FLOPs are a lower bound: {formatting.listed(named, _NAMED_OPERATORS)}{rest}."
    if result.used_other_threads:
        return text  # No rule reaches those.
    return f"{text} jupyter_rnnprof.register_rule gives an operator or a layer its cost."


def environment(result: Result) -> dict[str, str]:
    """Where the figures were taken."""
    place = result.environment
    return {
        "Hardware": place.hardware,
        "Device": place.device,
        "Threads": str(place.threads),
        "PyTorch": place.torch,
        "Python": place.python,
        "rnnprof": place.rnnprof,
    }
