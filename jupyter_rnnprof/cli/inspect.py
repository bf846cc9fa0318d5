"""``rnnprof inspect``: what a recording holds. It needs no torch."""

import argparse
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..recording.file import Recording, open_recording
from ..recording.manifest import Call, name_matches
from ..results.variant import Variant
from ..support import formatting
from ..support.errors import InputError
from ..support.formatting import aligned

_VALUES_IN_FULL = 1000


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recording", metavar="RECORDING", help="a file from --record")
    parser.add_argument("--layer", metavar="NAME", help="only this layer: a name, its end, or a shell pattern")
    parser.add_argument("--step", type=int, metavar="N", help="only this step, counted from 0")
    parser.add_argument(
        "--values",
        nargs="?",
        const="*",
        metavar="TENSOR",
        help="print the values of every tensor, or of those with this name or pattern (output, 'weight*.grad')",
    )


def execute(args: argparse.Namespace) -> int:
    recording = open_recording(args.recording)
    calls = [
        call
        for call in recording.manifest.calls
        if name_matches(call.layer, args.layer or "*") and args.step in (None, call.step)
    ]
    if not calls:
        layers = formatting.printable(
            ", ".join(list(dict.fromkeys(call.layer for call in recording.manifest.calls))[:8])
        )
        raise InputError(f"{recording.path} has no such call. Leave out --layer and --step to list all ({layers}).")
    if args.values and not any(name_matches(name, args.values) for call in calls for name, _, _ in _tensors(call)):
        raise InputError(f"{recording.path} has no tensor {args.values!r}. Leave out --values to list the names.")
    print(heading(recording))
    for call in calls:
        print("", *_listing(recording, call), sep="\n")
        for name, _, key in _tensors(call):
            if args.values and name_matches(name, args.values):
                print(f"\n  {formatting.printable(name)} =", _values(recording, key), sep="\n")
    return 0


def heading(recording: Recording) -> str:
    """The recording in a line, and its notes."""
    manifest = recording.manifest
    counts = (
        formatting.plural(len(manifest.calls), "call"),
        formatting.plural(len({call.layer for call in manifest.calls}), "layer"),
        formatting.plural(len({call.step for call in manifest.calls}), "step"),
        formatting.size(sum(stored.size for stored in recording.tensors.values())),
    )
    line = f"{recording.path}: {', '.join(counts)}. Recorded with torch {manifest.torch} on {manifest.machine}."
    return "\n".join(map(formatting.printable, (line, *manifest.notes)))


def _tensors(call: Call) -> Iterator[tuple[str, str, str]]:
    """The name, role and key of each."""
    for role in ("input", "parameter", "output"):
        yield from ((name, role, each.key) for name, each in call.tensors.items() if each.role == role)
    yield from ((f"{name}.grad", "gradient", each.gradient) for name, each in call.tensors.items() if each.gradient)


def _listing(recording: Recording, call: Call) -> list[str]:
    modes = [call.device, "training" if call.training else "eval"]
    modes += [Variant.PACKED] * ("batch_sizes" in call.tensors) + [f"autocast {call.autocast}"] * bool(call.autocast)
    lines = [formatting.printable(f"Step {call.step}: {call.layer} ({call.kind}; {', '.join(modes)})")]
    if settings := [
        f"{name.removeprefix('config.')}={each!r}" for name, each in call.settings.items() if each is not None
    ]:
        lines.append(formatting.printable(f"  {', '.join(settings)}"))
    rows = []
    for name, role, key in _tensors(call):
        stored = recording.tensors[key]
        rows.append((name, role, str(stored.shape), stored.dtype, formatting.size(stored.size)))
    return lines + [f"  {line}" for line in aligned(rows, "<<<<>")]


def _values(recording: Recording, key: str) -> str:
    """The file is mapped, so only the values that are printed are read."""
    stored = recording.tensors[key]
    if not stored.size:
        return "    []"
    formatter: Any = None
    if stored.dtype == "bfloat16":  # numpy lacks it. It is the upper half of a float32.
        formatter = {"int": lambda half: f"{np.uint32(int(half) << 16).view(np.float32):.4g}"}
    dtype = np.dtype("uint16" if formatter else stored.dtype).newbyteorder("<")
    array = np.memmap(recording.path, dtype, "r", stored.start, (math.prod(stored.shape),)).reshape(stored.shape)
    return "    " + np.array2string(array, 116, threshold=_VALUES_IN_FULL, prefix="    ", formatter=formatter)
