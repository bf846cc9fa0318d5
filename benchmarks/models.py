"""Real jobs: the profiler's waste beside the truth from running every row alone, with the wait and the overhead.

    python -m benchmarks.models [JOB ...] [--rounds 3 1] [--quiet-only] [--no-timing] [--tiny] [--explain]

The jobs and their truths are in ``model_jobs``. Each is measured alone ("quiet"), and then beside a process that keeps
one core busy. Bare and watched runs take turns after one to warm up, and times are medians over the pairs.

- Waste: forward, and where a job trains, backward too.
- Exact: in every round, executed and useful MACs equal the truth to the integer, forward and backward. So do the tokens
  and the finished positions of greedy and sampled generation. The exit status is 1 unless every row is exact.
- Wait: from the end of the job's code until the waste is known, in seconds and in bare runs of one of its batches.
- Overhead: the job's time when watched, over its bare time. One under 1× is the machine's noise.

It needs requirements-dev.txt and requirements-models.txt, downloads eight checkpoints, and takes about a quarter of an
hour on two cores.
"""

import argparse
import gc
import logging
import os
import statistics
import subprocess
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers

import jupyter_rnnprof as rp
from benchmarks.model_jobs import JOBS, Job, Truth

DIRECTIONS = ("forward", "backward")
SPIN = "import os, sys\nwhile os.getppid() == int(sys.argv[1]): sum(range(100_000))"  # It cannot outlive its parent.


@dataclass(frozen=True)
class Reading:
    """One watched run of a job."""

    seconds: float
    wait: float
    waste: str
    misses: tuple[str, ...]  # In a word or two each; none if it is exact.
    details: tuple[str, ...]


@dataclass
class Rounds:
    readings: list[Reading] = field(default_factory=list)
    bare: list[float] = field(default_factory=list)

    @property
    def misses(self) -> list[str]:
        return list(dict.fromkeys(miss for reading in self.readings for miss in reading.misses))

    def cells(self, batches: int) -> list[str]:
        wastes = " or ".join(dict.fromkeys(reading.waste for reading in self.readings))
        cells = [wastes, f"**no**: {', '.join(self.misses)}" if self.misses else "yes"]
        if not self.bare:
            return cells
        wait = statistics.median(reading.wait for reading in self.readings)
        ratios = [reading.seconds / bare for reading, bare in zip(self.readings, self.bare, strict=True)]
        in_batches = wait * batches / statistics.median(self.bare)
        return [*cells, f"{wait:.2f} s, {in_batches:.1f} batches", f"{statistics.median(ratios):.2f}×"]


def directions(truth: Truth) -> tuple[str, ...]:
    return DIRECTIONS if truth.executed.backward.total() else DIRECTIONS[:1]


def percent(waste: float | None) -> str:
    return "unknown" if waste is None else f"{waste:.1%}"


def true_waste(truth: Truth) -> str:
    totals = [(getattr(truth.useful, way).total(), getattr(truth.executed, way).total()) for way in directions(truth)]
    return " / ".join(percent(1 - useful / executed) for useful, executed in totals)


def differences(run: Any, truth: Truth) -> Iterator[tuple[str, str]]:
    """Each figure that is not the truth's to the integer, in brief and in full."""
    for way in DIRECTIONS:
        cost = getattr(run, way)
        for label, ours, count in (("executed", cost.macs, truth.executed), ("useful", cost.useful_macs, truth.useful)):
            true = getattr(count, way).total()
            if ours is None and true:
                yield "unknown", f"{way} {label} MACs are unknown; the truth is {true:,}"
            elif ours not in (None, true):
                yield f"{way} {label} wrong", f"{way} {label} MACs are {ours:,}; the truth is {true:,}"
    decoding = run.decoding and (run.decoding.tokens, run.decoding.finished)
    if truth.decoding not in (None, decoding):
        yield "decoding", f"tokens and finished positions are {decoding}; the truth is {truth.decoding}"


def by_layer(run: Any, truth: Truth) -> Iterator[str]:
    """The layers that differ. The two may also charge one product to different layers, which changes no total."""
    for layer in run.layers:
        path = max((path for path in truth.executed.forward if layer.name.endswith(f".{path}")), key=len, default=None)
        for way in DIRECTIONS:
            ours = getattr(layer, way).macs, getattr(layer, way).useful_macs
            true = getattr(truth.executed, way)[path], getattr(truth.useful, way)[path]
            if ours != true:
                yield f"{layer.name}, {way}: executed and useful are {ours}; the truth is {true}"


def watched(code: Callable[[], Any]) -> tuple[Any, float, float]:
    """The profile, the seconds until the user's code ended, and those from then until the waste was known."""
    gc.collect()
    start = time.perf_counter()
    with rp.profile() as run:
        code()
        end = time.perf_counter()
    _ = run.forward.waste, run.backward.waste
    return run, end - start, time.perf_counter() - end


def read(job: Job, truth: Truth, explain: bool) -> Reading:
    run, seconds, wait = watched(job.run)
    found = list(differences(run, truth))
    details = [full for _, full in found]
    if explain:
        details += [*run.notes, *(by_layer(run, truth) if found else ())]
    waste = " / ".join(percent(getattr(run, way).waste) for way in directions(truth))
    return Reading(seconds, wait, waste, tuple(brief for brief, _ in found), tuple(details))


def bare_seconds(job: Job) -> float:
    gc.collect()
    start = time.perf_counter()
    job.run()
    return time.perf_counter() - start


def measure(job: Job, truth: Truth, pairs: int, options: argparse.Namespace) -> Rounds:
    rounds = Rounds()
    if options.no_timing:
        rounds.readings.append(read(job, truth, options.explain))
        return rounds
    turns = [
        lambda: rounds.bare.append(bare_seconds(job)),
        lambda: rounds.readings.append(read(job, truth, options.explain)),
    ]
    for _ in range(pairs):
        for turn in turns:
            turn()
        turns.reverse()
    return rounds


@contextmanager
def busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", SPIN, str(os.getpid())]) as process:
        try:
            yield
        finally:
            process.kill()


def print_row(cells: list[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def run_job(name: str, conditions: dict[str, Any], options: argparse.Namespace) -> tuple[bool, list[str]]:
    """Print the job's row. Gives whether it was exact every time, and what there is to say under the table."""
    job = JOBS[name](options.tiny)
    truth = job.truth()
    if not options.no_timing:
        watched(job.run)  # The first run is slow: it sets up the stock kernels, and imports the profiler.
    measured = []
    for condition, pairs in zip(conditions.values(), options.rounds, strict=False):
        with condition():
            measured.append(measure(job, truth, pairs, options))
    print_row([name, true_waste(truth), *(cell for rounds in measured for cell in rounds.cells(job.batches))])
    details = (detail for rounds in measured for reading in rounds.readings for detail in reading.details)
    return not any(rounds.misses for rounds in measured), list(dict.fromkeys(details))


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"any of {', '.join(JOBS)}; all by default")
    pairs = "pairs of a bare and a watched run"
    parser.add_argument("--rounds", type=int, nargs=2, default=(3, 1), metavar=("QUIET", "BUSY"), help=pairs)
    parser.add_argument("--quiet-only", action="store_true", help="start no busy process")
    parser.add_argument("--no-timing", action="store_true", help="watch each job once, and time nothing")
    parser.add_argument("--tiny", action="store_true", help="the tests' sizes, with no download")
    parser.add_argument("--explain", action="store_true", help="add the profile's notes and the layers that differ")
    options = parser.parse_args()
    if unknown := [name for name in options.jobs if name not in JOBS]:
        parser.error(f"{unknown[0]!r} is not a job. Choose from {', '.join(JOBS)}.")
    if min(options.rounds) < 1:
        parser.error("--rounds must be at least 1.")
    return options


def main() -> int:
    options = parse_options()
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", module="pytorch_lightning")
    conditions = {"Quiet": nullcontext} | ({} if options.quiet_only else {"Busy": busy_process})
    columns = ["Exact"] if options.no_timing else ["Exact", "Wait", "Overhead"]
    header = ["Job", "True waste", *(cell for name in conditions for cell in (f"{name}: our waste", *columns))]
    print(f"torch {torch.__version__}, transformers {transformers.__version__}, {torch.get_num_threads()} threads\n")
    print_row(header)
    print_row(["---"] * len(header))
    names, exact, remarks = options.jobs or list(JOBS), 0, []
    for name in names:
        try:
            is_exact, details = run_job(name, conditions, options)
        except Exception as error:  # The other jobs still get their rows.
            traceback.print_exc()
            print_row([name, "**failed**", *[""] * (len(header) - 2)])
            is_exact, details = False, [f"{type(error).__name__}: {error}"]
        exact += is_exact
        remarks += [f"- {name}: {detail}" for detail in details]
    print(f"\n{exact} of {len(names)} exact. Where a job trains, waste reads forward / backward.\n", *remarks, sep="\n")
    return int(exact < len(names))


if __name__ == "__main__":
    sys.exit(main())
