"""A diff's figures in words, the same in text and in the panel."""

import math
from collections.abc import Callable

from ..diff.changes import Diff, FigureChange, LayerChange
from ..diff.leaks import LeakChange
from ..diff.limits import Ruling
from ..diff.noise import DRIFT, NEGLIGIBLE
from ..support import formatting
from . import leak_words
from .document.blocks import Basis

Format = Callable[[float | None], str]
NOISE = (
    f"A change in time is noise if it is under {formatting.percent(DRIFT)}, under {formatting.percent(NEGLIGIBLE, 0)} "
    "of the forward time, or within the 95% interval from the spread between steps."
)


def growth(change: FigureChange) -> str:
    """``+12%``, with noise marked."""
    if (relative := change.relative) is None or not relative:
        return change.status
    size = formatting.percent(abs(relative))
    up, down = ("+", "-") if formatting.is_in_digits(abs(relative)) else ("up ", "down ")
    amount = "new" if math.isinf(relative) else (up if relative > 0 else down) + size
    return {"noise": f"noise ({amount})", "unjudged": f"{amount} (noise unknown)"}.get(change.status, amount)


def points(change: FigureChange) -> str:
    """A change in a share: ``-12.0 points``."""
    if not (difference := change.difference):
        return change.status
    return f"{100 * difference:+.1f} points" if abs(difference) >= 5e-4 else f"{100 * difference:+.1g} points"


def both(change: FigureChange | None, show: Format) -> str:
    """``1.2 ms → 3.4 ms``, or the one value if they read the same."""
    if change is None:
        return ""
    return " → ".join(dict.fromkeys((show(change.before), show(change.after))))


def totals(diff: Diff) -> list[tuple[str, FigureChange, Format, str, Basis]]:
    """Each headline figure's label, values, format, change in words, and basis."""
    counts = {"FLOPs": diff.flops, "Forward FLOPs": diff.forward_flops, "Backward FLOPs": diff.backward_flops}
    shares = {"Padding waste": diff.waste, "Padding share": diff.padding_share}
    times = {"Model time": diff.seconds, "Forward time": diff.forward_seconds, "Backward time": diff.backward_seconds}
    groups: list[tuple[dict[str, FigureChange], Format, Callable[[FigureChange], str], Basis]] = [
        (counts, formatting.flops, growth, "counted"),
        (shares, formatting.percent, points, "counted"),
        (times, formatting.seconds, growth, "measured"),
    ]
    return [
        (label, change, show, say(change), "unknown" if change.status == "unknown" else basis)
        for changes, show, say, basis in groups
        for label, change in changes.items()
    ]


def layer_fields(layer: LayerChange) -> list[str]:
    """Name, FLOPs, their change, waste, time, its change."""
    there = layer.presence == "both"
    return [
        layer.name,
        both(layer.flops, formatting.flops),
        growth(layer.flops) if there else layer.presence,
        both(layer.waste, formatting.percent),
        both(layer.seconds, formatting.seconds),
        growth(layer.seconds) if there else layer.presence,
    ]


def is_changed(layer: LayerChange) -> bool:
    changes = (layer.flops, layer.waste, layer.seconds)
    return layer.presence != "both" or any(change is not None and change.status == "changed" for change in changes)


def verdict(diff: Diff) -> str:
    """The changes, and what is compared."""
    each = " per step" if diff.per_step else ""
    flops = f"FLOPs{each} are unchanged" if diff.flops.status == "same" else f"FLOPs{each} {_moved(diff.flops)}"
    waste = {"unknown": "padding waste is unknown", "same": "padding waste is unchanged"}.get(
        diff.waste.status,
        f"padding waste went from {formatting.percent(diff.waste.before)} to {formatting.percent(diff.waste.after)}",
    )
    time = {
        "unknown": "is unknown",
        "same": "is unchanged",
        "noise": "is the same within noise",
        "unjudged": "cannot be compared" if diff.time_doubt else f"{_moved(diff.seconds)}, which may be noise",
    }.get(diff.seconds.status, _moved(diff.seconds))
    counts = {word: sum(layer.presence == word for layer in diff.layers) for word in ("added", "removed")}
    layers = " and ".join(f"{formatting.plural(count, 'layer')} {word}" for word, count in counts.items() if count)
    sentences = [f"{flops}, {waste}, and the model's time{each} {time}.", layers and f"{layers}.", _basis(diff)]
    return " ".join(filter(None, sentences))


def _basis(diff: Diff) -> str:
    if not diff.per_step:
        return "Whole runs are compared" + (", since both saw the same rows." if diff.rows == "same" else ".")
    why = "it is unknown whether the runs saw the same" if diff.rows == "unknown" else "the runs saw different"
    return f"Figures are per step, since {why} rows."


def sources(diff: Diff) -> dict[str, str]:
    """Each run's whole path or its variable, if either has one."""
    found = [source or name for source, name in zip(diff.sources, diff.names, strict=True)]
    return dict(zip(("Before", "After"), map(formatting.printable, found), strict=True)) if any(diff.sources) else {}


def _moved(change: FigureChange) -> str:
    relative = change.relative or 0.0
    if math.isinf(relative):
        return "rose from nothing"
    return f"{'rose' if relative > 0 else 'fell'} by {formatting.percent(abs(relative))}"


def leak(change: LeakChange, names: tuple[str, str]) -> str:
    place, sentence = leak_words.place(change.leak), change.leak.sentence
    return {
        "new": f"New leak: {sentence}",
        "found": f"Leak, which {names[0]} did not rule out: {sentence}",
        "remains": f"Still leaking: {sentence}",
        "unknown": f"The leak {place} in {names[0]} may still be there: {names[1]} does not rule it out.",
        "mended": f"Mended: the leak {place} is gone.",
    }[change.status]


def _leak_checks(diff: Diff) -> list[str]:
    if all(check and check.found == () for check in diff.leak_checks):
        return ["Both runs were checked for leaks, and have none."]
    if not diff.leaks and diff.padding_share.before == diff.padding_share.after == 0:
        return []
    first, second = map(leak_words.gaps, diff.leak_checks)
    runs = {"Both runs": first} if first == second else {f"In {diff.names[0]}": first, f"In {diff.names[1]}": second}
    return [f"{run}: {gaps[0].lower()}{gaps[1:]}" for run, gaps in runs.items() if gaps]


def caveats(diff: Diff) -> list[str]:
    """What qualifies the figures."""
    doubts = (("FLOPs may not compare", diff.flops_doubt), ("Times do not compare", diff.time_doubt))
    lines = [f"{start}: {doubt}." for start, doubt in doubts if doubt]
    if not diff.time_doubt and diff.seconds.status == "unjudged":
        lines.append("The noise in the times is unknown: it takes at least two timed steps in each run.")
    return [*lines, *diff.notes, *_leak_checks(diff)]


def ruling(each: Ruling, per_step: bool) -> str:
    """One figure against its limit, starting with the result."""
    subject = each.figure if each.layer is None else f"{each.figure} of {each.layer}"
    subject += " per step" * (per_step and each.figure != "waste")
    if each.result == "unknown":
        return f"FAIL  {subject} cannot be checked: {each.reason}."
    change, limit = (points(each.change), " points") if each.figure == "waste" else (growth(each.change), "%")
    return f"{'ok  ' if each.passed else 'FAIL'}  {subject}: {change}; the limit is +{100 * each.limit:g}{limit}."
