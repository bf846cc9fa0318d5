"""Times `rp.accelerate` beside stock packed and stock dense layers, and prints Markdown tables.

    python benchmarks/acceleration.py [--only training|small|scaling] [--threads 1 2]

docs/accelerate.md describes the method. The whole run takes about six minutes on two cores.
"""

import argparse
import contextlib
import copy
import itertools
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

import jupyter_rnnprof as rp
from jupyter_rnnprof.lengths.presets import PRESETS, preset
from jupyter_rnnprof.speedup.kernel import plan

KINDS = (nn.LSTM, nn.GRU)
HIDDEN = (64, 128, 256, 512)
# Each data set's batch size, and whether its model is bidirectional.
SETS = {"ud-ewt": (32, True), "ljspeech": (32, True), "librispeech": (16, False)}
VOCABULARY, CLASSES = 1000, 20
SECONDS_A_ROW, FEWEST_ROUNDS, MOST_ROUNDS = 1.5, 3, 40
GIVE_UP_AT = 1.25  # times the dense step

Batch = tuple[Tensor, Tensor, Tensor]


class Tagger(nn.Module):
    """An embedding, a recurrent layer and a classifier, written as most tutorials write it."""

    def __init__(self, kind: type[nn.LSTM | nn.GRU], hidden: int, bidirectional: bool) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, hidden, padding_idx=0)
        self.rnn = kind(hidden, hidden, batch_first=True, bidirectional=bidirectional)
        self.head = nn.Linear(hidden * (1 + bidirectional), CLASSES)

    def forward(self, ids: Tensor, lengths: Tensor | None) -> Tensor:
        features = self.embedding(ids)
        if lengths is None:
            features = self.rnn(features)[0]
        else:
            packed = pack_padded_sequence(features, lengths, batch_first=True, enforce_sorted=False)
            features = pad_packed_sequence(self.rnn(packed)[0], batch_first=True)[0]
        scores: Tensor = self.head(features)
        return scores


class Trainer:
    """One variant: its own copy of a model, with an optimiser."""

    def __init__(self, model: Tagger, packs: bool, accelerated: bool = False) -> None:
        self.model, self.packs = copy.deepcopy(model), packs
        if accelerated:
            rp.accelerate(self.model)
        self.optimiser = torch.optim.SGD(self.model.parameters(), lr=0.01)

    def step(self, batch: Batch) -> float:
        """The seconds that a training step takes."""
        ids, lengths, tags = batch
        start = time.perf_counter()
        self.optimiser.zero_grad()
        scores = self.model(ids, lengths if self.packs else None)
        nn.functional.cross_entropy(scores.flatten(0, 1), tags.flatten(), ignore_index=0).backward()
        self.optimiser.step()
        return time.perf_counter() - start


def make_batch(lengths: Tensor) -> Batch:
    real = torch.arange(int(lengths.max())) < lengths[:, None]
    return torch.randint(1, VOCABULARY, real.shape) * real, lengths, torch.randint(1, CLASSES, real.shape) * real


def draw(name: str, rows: int, seed: int) -> Tensor:
    return torch.tensor(preset(name).sample(rows, seed))


def finishes_within(seconds: float, trainer: Trainer, batch: Batch) -> bool:
    """Try a step, and stop it at a deadline: on long sequences, one stock packed step can take minutes."""
    deadline = time.perf_counter() + seconds

    def check(tensor: Tensor) -> Tensor:
        if time.perf_counter() > deadline:
            raise TimeoutError
        return tensor

    with contextlib.suppress(TimeoutError), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, check):
        trainer.step(batch)
        return True
    return False


def rounds(seconds: float, fewest: int, most: int) -> Iterator[int]:
    start = time.perf_counter()
    return itertools.takewhile(lambda done: done < fewest or time.perf_counter() - start < seconds, range(most))


def median_ratio(above: list[float], below: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(above, below, strict=True))


def strategy(layer: nn.RNNBase, lengths: Tensor) -> str:
    packed = pack_random(layer, lengths)
    states = [torch.zeros(layer.num_layers * (1 + layer.bidirectional), len(lengths), layer.hidden_size)] * 2
    options = (layer.bias, layer.num_layers, layer.dropout, layer.training, layer.bidirectional)
    hx = states if isinstance(layer, nn.LSTM) else states[0]
    return plan(layer.mode, packed.data, packed.batch_sizes, hx, list(layer.parameters()), *options).strategy


def pack_random(layer: nn.RNNBase, lengths: Tensor) -> PackedSequence:
    dense = torch.randn(int(lengths.max()), len(lengths), layer.input_size)
    return pack_padded_sequence(dense, lengths, enforce_sorted=False)


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(title: str, *names: str) -> None:
    print(f"\n### {title}\n")
    row(*names)
    row(*["---"] * len(names))


def training_row(kind: type[nn.LSTM | nn.GRU], name: str, hidden: int) -> float:
    rows, bidirectional = SETS[name]
    model = Tagger(kind, hidden, bidirectional)
    trainers = {
        "packed": Trainer(model, packs=True),
        "dense": Trainer(model, packs=False),
        "accelerated": Trainer(model, packs=True, accelerated=True),
        "limit": Trainer(model, packs=False),
    }
    for seed in rounds(SECONDS_A_ROW / 3, 1, MOST_ROUNDS):
        warm_up = make_batch(draw(name, rows, MOST_ROUNDS + seed))
        trainers["accelerated"].step(warm_up)
        dense_seconds = trainers["dense"].step(warm_up)
    if not finishes_within(max(GIVE_UP_AT * dense_seconds, 0.25), trainers["packed"], warm_up):
        del trainers["packed"]
    seconds: dict[str, list[float]] = {variant: [] for variant in trainers}
    for seed in rounds(SECONDS_A_ROW, FEWEST_ROUNDS, MOST_ROUNDS):
        lengths = draw(name, rows, seed)
        ragged, even = make_batch(lengths), make_batch(torch.full((rows,), round(int(lengths.sum()) / rows)))
        order = list(trainers)
        for variant in order[seed % len(order) :] + order[: seed % len(order)]:
            seconds[variant].append(trainers[variant].step(even if variant == "limit" else ragged))
    gain = min(median_ratio(seconds[stock], seconds["accelerated"]) for stock in seconds.keys() & {"packed", "dense"})
    times = [
        f"{statistics.median(seconds[variant]) * 1e3:.1f}" if variant in seconds else "stopped"
        for variant in ("packed", "dense", "accelerated", "limit")
    ]
    used = strategy(model.rnn, lengths)
    row(kind.__name__, PRESETS[name].title.split()[0], hidden, *times, f"{gain:.2f}×", used, len(seconds["dense"]))
    return gain


def training(threads: list[int]) -> None:
    gains: dict[str, list[float]] = {kind.__name__: [] for kind in KINDS}
    for count in threads:
        torch.set_num_threads(count)
        columns = ("Packed", "Dense", "Accelerated", "Limit", "Gain", "Strategy", "Batches")
        header(f"Training step in ms, threads: {count}", "Layer", "Lengths", "Hidden", *columns)
        for kind, name, hidden in itertools.product(KINDS, SETS, HIDDEN):
            gains[kind.__name__].append(training_row(kind, name, hidden))
    every = [gain for values in gains.values() for gain in values]
    each = ", ".join(f"{name} {statistics.geometric_mean(values):.2f}×" for name, values in gains.items())
    print(f"\nGeometric mean of the gain: **{statistics.geometric_mean(every):.2f}×** ({each}).", end=" ")
    print(f"Lowest {min(every):.2f}×, highest {max(every):.2f}×.")


def layer_seconds(layer: nn.Module, packed: PackedSequence, trains: bool) -> float:
    layer.zero_grad()
    start = time.perf_counter()
    with torch.set_grad_enabled(trains):
        out = layer(packed)[0].data
        if trains:
            out.sum().backward()
    return time.perf_counter() - start


def small(threads: list[int]) -> None:
    modes = list(itertools.product(threads, (False, True)))
    columns = [f"{'Training' if trains else 'Inference'}, threads: {count}" for count, trains in modes]
    header(
        "Small shapes: gain over stock packed", "Layer", "Hidden", "Rows", "Longest", "Strategy in training", *columns
    )
    shapes = [(16, 2, 3), (16, 4, 12), (16, 4, 24), (64, 1, 40), (64, 32, 16), (128, 32, 60), (512, 4, 16)]
    lowest = float("inf")
    for kind, (hidden, rows, longest) in itertools.product((*KINDS, nn.RNN), shapes):
        stock = kind(hidden, hidden)
        layers, gains = (stock, rp.accelerate(copy.deepcopy(stock))), []
        for count, trains in modes:
            torch.set_num_threads(count)
            seconds: tuple[list[float], list[float]] = ([], [])
            for done in rounds(0.2, 9, 400):
                lengths = torch.cat([torch.tensor([longest]), torch.randint(1, longest + 1, (rows - 1,))])
                packed = pack_random(stock, lengths)
                for index in (done % 2, 1 - done % 2):
                    seconds[index].append(layer_seconds(layers[index], packed, trains))
            gains.append(median_ratio(*seconds))
        lowest = min(lowest, *gains)
        row(kind.__name__, hidden, rows, longest, strategy(stock, lengths), *(f"{gain:.2f}×" for gain in gains))
    print(f"\nLowest: {lowest:.2f}×.")


def peak_bytes(kind: type[nn.LSTM | nn.GRU], stretch: int) -> int:
    """How far one step raises the peak resident memory of a fresh process."""
    torch.set_num_threads(1)
    trainer = Trainer(Tagger(kind, 128, True), packs=True, accelerated=True)
    trainer.step(make_batch(torch.tensor([20, 10])))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    trainer.step(make_batch(draw("ljspeech", 32, 0) * stretch))
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * (1 if sys.platform == "darwin" else 1024)


def scaling(threads: list[int]) -> None:
    torch.set_num_threads(threads[0])
    header("Ten times the length", "Layer", "Time, ms", "At 10×", "Ratio", "Memory, MB", "At 10×", "Ratio")
    for kind in KINDS:
        trainer = Trainer(Tagger(kind, 128, True), packs=True, accelerated=True)
        steps = [partial(trainer.step, make_batch(draw("ljspeech", 32, 0) * stretch)) for stretch in (1, 10)]
        usual, long = zip(*([step() for step in steps] for _ in range(4)), strict=True)
        times = [statistics.median(seconds[1:]) * 1e3 for seconds in (usual, long)]
        # A spawned process would start with this one's peak; the server that forks these has a low one.
        with multiprocessing.get_context("forkserver").Pool(1, maxtasksperchild=1) as pool:
            memory = [pool.apply(peak_bytes, (kind, stretch)) / 1e6 for stretch in (1, 10)]
        row(kind.__name__, *(cell for a, b in (times, memory) for cell in (f"{a:.0f}", f"{b:.0f}", f"{b / a:.1f}×")))


def main() -> None:
    parts: dict[str, Callable[[list[int]], None]] = {"training": training, "small": small, "scaling": scaling}
    parser = argparse.ArgumentParser(description="Time rp.accelerate beside stock packed and stock dense layers.")
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    options = parser.parse_args()
    torch.manual_seed(0)
    processor = torch.cpu.get_capabilities().get("cpu_name", "unknown CPU")
    print(f"PyTorch {torch.__version__}, {processor}, {torch.backends.cpu.get_cpu_capability()}, float32.")
    for name, part in parts.items():
        if options.only in (None, name):
            part(options.threads)


if __name__ == "__main__":
    main()
