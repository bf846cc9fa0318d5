"""What watching costs: each loop bare and under each tool, interleaved, as ratios. Also how the cost grows.

python benchmarks/overhead.py [--rounds 41] [--cpu-time]
"""

import argparse
import gc
import random
import statistics
import time
import tracemalloc
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.flop_counter import FlopCounterMode

import jupyter_rnnprof as rp
from jupyter_rnnprof.lengths.presets import preset

Batch = tuple[Tensor, Tensor, Tensor]
WORDS, TAGS = 5000, 17
PEERS_EVERY = 14  # Rounds. The other tools take many times longer.
TOOLS: dict[str, Callable[[], AbstractContextManager[Any]]] = {
    "bare": nullcontext,
    "rnnprof": rp.profile,
    "FlopCounterMode": lambda: FlopCounterMode(display=False),
    "torch.profiler": lambda: torch.profiler.profile(with_flops=True),
}


class Tagger(nn.Module):
    def __init__(self, packed: bool, hidden: int = 128) -> None:
        super().__init__()
        self.packed = packed
        self.embed = nn.Embedding(WORDS, 100 * hidden // 128, padding_idx=0)
        self.rnn = nn.LSTM(self.embed.embedding_dim, hidden, batch_first=True, bidirectional=True)
        self.head = nn.Linear(2 * hidden, TAGS)

    def forward(self, ids: Tensor, lengths: Tensor) -> Tensor:
        x = self.embed(ids)
        if not self.packed:
            return self.head(self.rnn(x)[0])
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return self.head(pad_packed_sequence(self.rnn(packed)[0], batch_first=True)[0])


class CellLoop(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(WORDS, 100, padding_idx=0)
        self.cell = nn.LSTMCell(100, 128)
        self.head = nn.Linear(128, TAGS)

    def forward(self, ids: Tensor, lengths: Tensor) -> Tensor:
        state, outputs = None, []
        for step in self.embed(ids).unbind(1):
            state = self.cell(step, state)
            outputs.append(state[0])
        return self.head(torch.stack(outputs, 1))


def batches(count: int) -> list[Batch]:
    """UD-EWT sentence lengths, 32 to a batch."""
    rows = np.random.default_rng(0).choice(preset("ud-ewt").rows(), (count, 32))
    made = []
    for lengths in torch.from_numpy(rows).long():
        real = torch.arange(int(lengths.max())) < lengths[:, None]
        made.append((torch.randint(1, WORDS, real.shape) * real, lengths, torch.randint(TAGS, real.shape)))
    return made


def trainer(call: Callable[..., Tensor], model: nn.Module, data: list[Batch]) -> Callable[[], None]:
    optimizer = torch.optim.Adam(model.parameters())

    def loop() -> None:
        for ids, lengths, tags in data:
            optimizer.zero_grad()
            nn.functional.cross_entropy(call(ids, lengths).flatten(0, 1), tags.flatten()).backward()
            optimizer.step()

    return loop


def inference(model: nn.Module, data: list[Batch]) -> Callable[[], None]:
    @torch.no_grad()
    def loop() -> None:
        for ids, lengths, _ in data:
            model(ids, lengths)

    return loop


def ratios(loop: Callable[[], None], rounds: int, clock: Callable[[], float]) -> list[str]:
    """The median over rounds of each tool's time over that round's bare time, entering and leaving included."""
    found: dict[str, list[float]] = {name: [] for name in TOOLS if name != "bare"}
    with rp.profile():
        loop()
    for turn in range(rounds):
        names = list(TOOLS) if turn % PEERS_EVERY == PEERS_EVERY // 2 else ["bare", "rnnprof"]
        seconds = {}
        for name in random.Random(turn).sample(names, len(names)):
            gc.collect()
            began = clock()
            with TOOLS[name]():
                loop()
            seconds[name] = clock() - began
        for name in names[1:]:
            found[name].append(seconds[name] / seconds["bare"])
    return [f"{statistics.median(each):.2f}×" if each else "" for each in found.values()]


def overhead(rounds: int, clock: Callable[[], float]) -> None:
    data, dense, packed, cells = batches(12), Tagger(False), Tagger(True), CellLoop()
    loops = {
        "BiLSTM tagger, dense, training": trainer(dense, dense, data),
        "BiLSTM tagger, packed, training": trainer(packed, packed, data),
        "`LSTMCell` loop, training": trainer(cells, cells, data),
        "The same, with no model around the layers": trainer(cells.forward, cells, data),
        "BiLSTM tagger, dense, inference": inference(dense, data),
        "`LSTMCell` loop, inference": inference(cells, data),
    }
    print("| Loop | rnnprof | `FlopCounterMode` | `torch.profiler` |\n|---|---|---|---|")
    for name, loop in loops.items():
        print(f"| {name} | {' | '.join(ratios(loop, rounds, clock))} |", flush=True)


def growth(clock: Callable[[], float]) -> None:
    data, small, tagger = batches(10_000), Tagger(False, hidden=8), Tagger(False)
    print("\n| Batches | Run | Against bare | Working out the waste | Memory kept |\n|---|---|---|---|---|")
    for count in (1_000, 10_000):
        loop = inference(small, data[:count])
        rounds = []
        for _ in range(3):
            began = clock()
            loop()
            bare = clock() - began
            with rp.profile() as run:
                loop()
            ended = clock()
            assert run.forward.useful_macs
            rounds.append((ended - began - bare, (ended - began - bare) / bare, clock() - ended))
        seconds, ratio, worked = map(statistics.median, zip(*rounds, strict=True))
        tracemalloc.start()
        with rp.profile() as run:
            loop()
        gc.collect()
        kept = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        print(f"| {count:,} | {seconds:.2f} s | {ratio:.1f}× | {worked:.2f} s | {kept / 1e6:.1f} MB |", flush=True)
    with rp.profile() as run:
        trainer(tagger, tagger, data[:1000])()
    began = clock()
    assert run.forward.useful_macs
    print(f"\nWorking out the waste after 1,000 training batches of the BiLSTM tagger: {clock() - began:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=41)
    parser.add_argument("--cpu-time", action="store_true", help="steadier on a busy machine; use one thread")
    args = parser.parse_args()
    clock = time.process_time if args.cpu_time else time.perf_counter
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads\n")
    overhead(args.rounds, clock)
    growth(clock)


if __name__ == "__main__":
    main()
