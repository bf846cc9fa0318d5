"""How long ``rp.load`` takes to merge many ranks, beside only parsing their JSON: ``python -m benchmarks.ranks``."""

import argparse
import json
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

import jupyter_rnnprof as rp
from jupyter_rnnprof.lengths.sources import as_lengths
from jupyter_rnnprof.results import storage
from jupyter_rnnprof.results.batch import Batch
from jupyter_rnnprof.results.ranks import Origin, Ranks, StepActivities
from jupyter_rnnprof.results.result import Result

ROWS = 32
SECONDS_PER_POSITION = 1e-5


def one_rank(steps: int) -> Result:
    """A real profile, for its layers, formulas and spans."""
    model = nn.Sequential(nn.Embedding(50, 8, padding_idx=0), *(nn.Linear(8, 8) for _ in range(20)))
    with rp.profile() as run:
        for step in range(steps):
            model(torch.ones(ROWS, 8 + step % 7, dtype=torch.long).triu()).sum().backward()
    return run._result


def write_ranks(folder: Path, template: Result, ranks: int) -> None:
    """That profile on every rank, with each one's own UD-EWT lengths, and times that follow them."""
    lengths, random = as_lengths("ud-ewt"), np.random.default_rng(0)
    drawn = random.choice(lengths.values, (ranks, len(template.steps), ROWS), p=lengths.counts / lengths.count)
    forward = SECONDS_PER_POSITION * ROWS * drawn.max(axis=2)
    backward = 3 * forward.max(axis=0) - forward
    for rank in range(ranks):
        times = zip(template.steps, forward[rank].tolist(), backward[rank].tolist(), strict=True)
        activities = StepActivities(*map(tuple, random.uniform(0, 1e-3, (5, len(template.steps))).round(6).tolist()))
        result = replace(
            template,
            batches=tuple(Batch(tuple(rows), max(rows), step) for step, rows in enumerate(drawn[rank].tolist())),
            steps=tuple(replace(step, forward_seconds=ahead, backward_seconds=back) for step, ahead, back in times),
            ranks=Ranks(
                ranks,
                Origin(
                    rank, "benchmark", f"node{rank // 8}", activities=replace(activities, queued=activities.queued[:-1])
                ),
            ),
        )
        storage.save(result, folder / f"rank-{rank:05d}.json")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[128, 1024])
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    template = one_rank(args.steps)
    print(f"{args.steps} steps of {ROWS} rows and {len(template.layers)} layers a rank; medians of {args.repeats}\n")
    print("| Ranks | Files | Parsing the JSON | `rp.load` | Ratio |\n|--:|--:|--:|--:|--:|")
    for ranks in args.ranks:
        with tempfile.TemporaryDirectory() as name:
            write_ranks(folder := Path(name), template, ranks)
            parsing, loading = [], []
            for _ in range(args.repeats):
                start = time.perf_counter()
                for file in folder.iterdir():
                    json.loads(file.read_bytes())
                middle = time.perf_counter()
                rp.load(folder)
                parsing.append(middle - start)
                loading.append(time.perf_counter() - middle)
            size = sum(file.stat().st_size for file in folder.iterdir()) / 2**20
        parse, load = statistics.median(parsing), statistics.median(loading)
        print(f"| {ranks:,} | {size:.0f} MiB | {parse:.2f} s | {load:.2f} s | {load / parse:.1f}x |")


if __name__ == "__main__":
    main()
