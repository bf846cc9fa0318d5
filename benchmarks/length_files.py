"""Time and peak memory of reading ten million lengths in each format, and the time of a what-if repaint.

    python -m benchmarks.length_files [--rows 10000000]

Each file is read in a fresh process, which also times a bare ``int(line)`` loop over the same lengths as a yardstick.
Peak memory needs Linux.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from jupyter_rnnprof.lengths.batching import POLICIES, plan_epoch
from jupyter_rnnprof.lengths.presets import PRESETS, preset
from jupyter_rnnprof.lengths.readers.reading import read_lengths

# The opening, each row, what stands between rows, and the closing.
FORMATS = {
    "plain.txt": ("", "{1}", "\n", "\n"),
    "pandas.csv": (",path,length\n", "{0},a/{0}.wav,{1}", "\n", "\n"),
    "kaldi.txt": ("", "utt{0} {1}", "\n", "\n"),
    "array.json": ("[", "{1}", ", ", "]"),
    "object.json": ('{"lengths": [', "{1}", ", ", "]}"),
    "records.jsonl": ("", '{{"id": {0}, "length": {1}}}', "\n", "\n"),
    "records.json": ("[", '{{"id": {0}, "length": {1}}}', ", ", "]"),
    "utt2dur": ("", "utt{0} {2}", "\n", "\n"),
}
RATE = 100


def write(path: Path, rows: np.ndarray) -> None:
    if path.suffix == ".npy":
        np.save(path, rows)
        return
    if path.suffix == ".parquet":
        import pandas as pd  # Not at the top, where the measuring process would pay for it.

        pd.DataFrame({"id": np.arange(rows.size), "length": rows}).to_parquet(path)
        return
    opening, template, between, closing = FORMATS[path.name]
    with path.open("w") as file:
        for start in range(0, rows.size, 100_000):
            part = rows[start : start + 100_000].tolist()
            file.write(between if start else opening)
            file.write(
                between.join(map(template.format, range(start, rows.size), part, (each / RATE for each in part)))
            )
        file.write(closing)


def measure(path: Path) -> None:
    started = time.process_time()
    total = read_lengths(path, rate=RATE if path.name == "utt2dur" else None).total
    seconds = time.process_time() - started
    status = Path("/proc/self/status").read_text()
    megabytes = int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
    started = time.process_time()
    with path.with_name("plain.txt").open() as file:
        if total != sum(map(int, file)):
            raise SystemExit(f"{path.name} was misread")
    print(json.dumps([seconds, seconds / (time.process_time() - started), megabytes]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        measure(args.measure)
        return
    rows = preset("librispeech").sample(args.rows)
    print(f"| {args.rows:,} lengths | CPU seconds | Against `int(line)` | Peak MB |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name in (*FORMATS, "array.npy", "table.parquet"):
            write(path := Path(folder, name), rows)
            command = [sys.executable, __file__, "--measure", str(path)]
            seconds, ratio, megabytes = json.loads(subprocess.check_output(command))
            print(f"| {name} | {seconds:.1f} | {ratio:.1f}× | {megabytes:.0f} |", flush=True)
    print("\n| Preset | 5 policies × 10 batch sizes at a new cut, ms |\n|---|---|")
    for name in PRESETS:
        lengths, started = preset(name), time.process_time()
        for policy in POLICIES:
            for power in range(10):
                plan_epoch(lengths, policy, 2**power, lengths.longest - 1)
        print(f"| {name} | {1000 * (time.process_time() - started):.0f} |")


if __name__ == "__main__":
    main()
