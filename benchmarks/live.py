"""What the live figures cost: their share of a profiled cell's time in a real kernel, early and late in the run.

python -m benchmarks.live [--steps 100000] [--seconds 20] [--only WORDS]

Both times are the kernel thread's own CPU time, taken in the same run, so a busy machine hardly moves their ratio.
"""

import argparse
import ast
import tempfile
from pathlib import Path

from tests.jupyter import kernel as kernels

SET_UP = """
%load_ext jupyter_rnnprof
import itertools, time, torch
from benchmarks import overhead
from jupyter_rnnprof.capture.ledger.alarm import Alarm
from jupyter_rnnprof.jupyter.cell import ProfiledCell

rings, ring = [], Alarm.ring
def timed_ring(alarm):
    began = time.thread_time()
    ring(alarm)
    rings.append((began, time.thread_time(), time.perf_counter()))
Alarm.ring = timed_ring
ProfiledCell._probe = ProfiledCell._show = lambda *_: None  # What follows the cell is not measured here.

def repeated(loop, seconds):
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        loop()

data = overhead.batches(100)
tiny, tagger = overhead.Tagger(False, hidden=8), overhead.Tagger(False)
"""
LOOPS = {
    "Tiny tagger, inference, {steps:,} steps": (
        "loop = overhead.inference(tiny, [(ids[:, :8], lengths.clamp(max=8), None) for ids, lengths, _ in data])",
        "for _ in range({steps} // len(data)): loop()",
    ),
    "BiLSTM tagger, training": ("loop = overhead.trainer(tagger, tagger, data[:10])", "repeated(loop, {seconds})"),
    "BERT-base, training": (
        "bert = overhead.bert(768); short = overhead.two_short_rows(data[:2])\n"
        "loop = overhead.trainer(overhead.tagging(bert), bert, short)",
        "repeated(loop, {seconds})",
    ),
    "`generate()`, GPT-2 of width 8": (
        "loop = overhead.generation(8, overhead.two_short_rows(data[:3]))",
        "repeated(loop, {seconds})",
    ),
}


def share(rings: list[tuple[float, float, float]]) -> str:
    """Of the time from the end of the first of these readings to the end of the last."""
    return f"{sum(ended - began for began, ended, _ in rings[1:]) / (rings[-1][1] - rings[0][1]):.2%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--only", default="", help="just the loops with these words in their names")
    options = vars(parser.parse_args())
    kernels.TIMEOUT = 3600
    root = str(Path(__file__).parents[1])
    print("| Loop | Seconds between updates | Share of the time | In the last quarter |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as home, kernels.started(Path(home), PYTHONPATH=root) as kernel:
        kernel.run(SET_UP)
        for name, (before, body) in LOOPS.items():
            if options["only"] in name:
                for cell in (f"rings.clear()\n{before}", f"%%rnnprof --no-compare\n{body.format(**options)}"):
                    reply = kernel.run(cell)
                    assert reply.status == "ok", reply.traceback
                rings = ast.literal_eval(ast.literal_eval(kernel.value("repr(rings)")))
                gap, last = (rings[-1][2] - rings[0][2]) / (len(rings) - 1), rings[-max(2, len(rings) // 4) :]
                print(f"| {name.format(**options)} | {gap:.2f} | {share(rings)} | {share(last)} |", flush=True)


if __name__ == "__main__":
    main()
