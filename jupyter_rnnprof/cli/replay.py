"""``rnnprof replay``: check a recording, and time it packed against dense on this machine."""

import argparse
from collections import Counter
from collections.abc import Sequence

import torch

from ..benchmark.compare import compare
from ..recording.check import CallCheck, check
from ..recording.file import open_recording
from ..recording.recurrent import recurrent_layers
from ..results.comparison import Comparison
from ..support import formatting
from ..support.errors import InputError
from ..support.flag_types import positive
from ..support.formatting import aligned
from .inspect import heading


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("recording", metavar="RECORDING", help="a file from --record")
    add("--device", help="where to run (default: cuda if there is one, else cpu)")
    add("--tolerance", type=positive, metavar="ERROR", help="the largest relative error (default: by precision)")
    add("--budget", type=positive, default=3.0, metavar="SECONDS", help="time for packed against dense (default: 3)")
    add("--no-compare", dest="compare", action="store_false", help="check only, and time nothing")


def execute(args: argparse.Namespace) -> int:
    recording, device = open_recording(args.recording), _device(args.device)
    outcomes = [check(recording, call, device, args.tolerance) for call in recording.manifest.calls]
    where = (
        f"Replayed with torch {torch.__version__} on {device}, {formatting.plural(torch.get_num_threads(), 'thread')}."
    )
    print(heading(recording), where, "", *_table(outcomes), "", _conclusion(outcomes), sep="\n", flush=True)
    if all(outcome.skipped for outcome in outcomes):
        raise InputError(f"{recording.path} has no call that can be checked here. rnnprof inspect shows its values.")
    if args.compare:
        layers, notes = recurrent_layers(recording, device)
        lines = _timings(compare(layers, args.budget, None)) if layers else ["No RNN, GRU or LSTM to time."]
        print("", *map(formatting.printable, lines + notes), sep="\n")
    return int(any(outcome.differs for outcome in outcomes))


def _device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros(1, device=device).item()
    except (AssertionError, ImportError, RuntimeError):
        raise InputError(f"This machine cannot run on the device {name!r}. Try --device cpu.") from None
    return device


def _table(outcomes: Sequence[CallCheck]) -> list[str]:
    groups: dict[tuple[str, str, str | None], list[CallCheck]] = {}
    for outcome in outcomes:
        groups.setdefault((outcome.call.layer, outcome.call.kind, outcome.skipped), []).append(outcome)
    rows = [("Layer", "Kind", "Calls", "Output error", "Gradient error", "Result")]
    for (layer, kind, skipped), group in groups.items():
        if skipped:
            rows.append((layer, kind, f"{len(group):,}", "", "", f"not checked: {skipped}"))
            continue
        result = "matches"
        if wrong := next((each for each in group if each.differs), None):
            result = f"DIFFERS: {wrong.worst} in step {wrong.call.step}, beyond {wrong.tolerance:g}"
        outputs = max(each.output_error or 0.0 for each in group)
        gradients = max((each.gradient_error for each in group if each.gradient_error is not None), default=None)
        errors = f"{outputs:.2g}", "not recorded" if gradients is None else f"{gradients:.2g}"
        rows.append((layer, kind, f"{len(group):,}", *errors, result))
    return aligned(rows, "<<>>><")


def _conclusion(outcomes: Sequence[CallCheck]) -> str:
    counts = Counter(
        "not checked" if each.skipped else "differing" if each.differs else "matching" for each in outcomes
    )
    return f"Calls: {', '.join(f'{count:,} {result}' for result, count in counts.items())}."


def _timings(comparison: Comparison) -> list[str]:
    rows = [("Variant", "Time", "Interval", "Real positions", "Forward")]
    for variant, seconds in comparison.seconds.items():
        interval = " to ".join(map(formatting.seconds, comparison.spread.get(variant, ())))
        rate, flops = (
            formatting.rate(comparison.steps_per_second[variant]),
            formatting.macs_as_flops(comparison.macs.get(variant)),
        )
        name = (
            variant
            + " (as recorded)" * (variant == comparison.written)
            + " (extrapolated)" * (variant in comparison.extrapolated)
        )
        rows.append((name, formatting.seconds(seconds), interval, rate, flops))
    table = aligned(rows, "<>>>>") if comparison.seconds else []
    gaps = (("outputs at real positions", comparison.output_difference), ("final states", comparison.state_difference))
    differences = [
        f"Dense {what} differ from packed ones by up to {formatting.percent(gap)}." for what, gap in gaps if gap
    ]
    return list(filter(None, [comparison.verdict, *table, *differences, comparison.method, *comparison.notes]))
