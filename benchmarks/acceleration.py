"""Times `rp.accelerate` beside stock packed and stock dense layers, and prints Markdown tables.

    python -m benchmarks.acceleration [--only training|inference|small|memory|scaling] [--threads 1 2]

A training step is forward, cross-entropy, backward and SGD, with packing and unpacking, on a ``Tagger``. Inference and
small shapes time the layer alone. Every batch draws new lengths from a preset, the variants take turns on it, and times
are medians.

- Gain: the time of the faster of packed and dense, over that of accelerated.
- No padding: the stock dense model on as many real positions, in rows of equal length.
- Of peak: the recurrent layer's FLOPs over the time of the step, or of the compiled loop alone, as a share of the rate
  that bare multiply-adds reach on as many cores.
- Stopped: stock packed was left out, as one step of it passed ``GIVE_UP_AT`` and a quarter of a second.

The whole run takes about eight minutes on two cores. It needs a C compiler to measure the peak, and times ONNX Runtime
if that is installed: ``pip install --no-deps onnxruntime``.
"""

import argparse
import contextlib
import copy
import ctypes
import importlib.util
import itertools
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

import jupyter_rnnprof as rp
from jupyter_rnnprof.lengths.presets import PRESETS, preset
from jupyter_rnnprof.speedup import library

KINDS = (nn.LSTM, nn.GRU)
HIDDEN = (64, 128, 256, 512)
# Each data set's batch size, and whether its model is bidirectional.
SETS = {"ud-ewt": (32, True), "ljspeech": (32, True), "librispeech": (16, False)}
VOCABULARY, CLASSES = 1000, 20
SECONDS_A_ROW, FEWEST_ROUNDS, MOST_ROUNDS = 1.5, 3, 40
GIVE_UP_AT = 1.25  # times the dense step
HAS_ONNX_RUNTIME = importlib.util.find_spec("onnxruntime") is not None

# Independent multiply-adds in registers, on the widest vectors that the CPU has. It returns the FLOPs that it did.
PEAK_SOURCE = """
#if defined(__AVX512F__)
enum { LANES = 16, SUMS = 24 };
#elif defined(__AVX__)
enum { LANES = 8, SUMS = 12 };
#else
enum { LANES = 4, SUMS = 24 };
#endif
typedef float Vector __attribute__((vector_size(4 * LANES)));
volatile Vector sink;
long spin(long rounds) {
  Vector sums[SUMS], factor = sink;
  _Pragma("GCC unroll 24") for (int i = 0; i < SUMS; i++) sums[i] = sink;
  for (long round = 0; round < rounds; round++)
    _Pragma("GCC unroll 24") for (int i = 0; i < SUMS; i++) sums[i] += sums[i] * factor;
  _Pragma("GCC unroll 24") for (int i = 0; i < SUMS; i++) sink = sums[i];
  return 2 * rounds * SUMS * LANES;
}
"""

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


def median_ratio(above: Sequence[float], below: Sequence[float]) -> float:
    return statistics.median(a / b for a, b in zip(above, below, strict=True))


@cache
def peak_rate(threads: int) -> float:
    """FLOPs a second on so many cores at once: the best of twenty tries."""
    with tempfile.TemporaryDirectory() as folder:
        flags = [
            "-O2",
            "-march=native",
            "-ffp-contract=fast",
            "-shared",
            "-fPIC",
            "-x",
            "c",
            "-",
            "-o",
            f"{folder}/a.so",
        ]
        subprocess.run([*shlex.split(os.environ.get("CC", "cc")), *flags], input=PEAK_SOURCE, text=True, check=True)
        spin = ctypes.CDLL(f"{folder}/a.so").spin
    spin.argtypes, spin.restype, rates = [ctypes.c_long], ctypes.c_long, []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(20):
            start = time.perf_counter()
            rates.append(sum(pool.map(spin, [20_000_000] * threads)) / (time.perf_counter() - start))
    return max(rates)


def of_peak(flops: Sequence[float], seconds: Sequence[float]) -> str:
    return f"{median_ratio(flops, seconds) / peak_rate(torch.get_num_threads()):.0%}"


def forward_flops(layer: nn.Module, lengths: Tensor) -> int:
    return 2 * int(lengths.sum()) * sum(weight.numel() for weight in layer.parameters() if weight.dim() == 2)


def training_flops(layer: nn.RNNBase, lengths: Tensor) -> int:
    """Backward is twice forward, less the gradient of the initial state, which nothing needs."""
    unneeded = 2 * len(lengths) * (1 + layer.bidirectional) * layer.weight_hh_l0.numel()
    return 3 * forward_flops(layer, lengths) - unneeded


@contextlib.contextmanager
def timing_the_loop() -> Iterator[list[float]]:
    """Collects the seconds of each call into the compiled loop."""
    seconds, run = [], library.LOADED.run

    def timed_run(call: library.NativeCall) -> bool:
        start = time.perf_counter()
        ran = run(call)
        seconds.append(time.perf_counter() - start)
        return ran

    library.LOADED.run = timed_run
    yield seconds
    library.LOADED.run = run


def in_turn(names: Sequence[str], done: int) -> list[str]:
    return [*names[done % len(names) :], *names[: done % len(names)]]


def gain_over_stock(seconds: dict[str, list[float]]) -> float:
    return min(median_ratio(seconds[stock], seconds["accelerated"]) for stock in seconds.keys() & {"packed", "dense"})


def summary(gains: dict[str, list[float]]) -> str:
    every = [gain for values in gains.values() for gain in values]
    each = ", ".join(f"{name} {statistics.geometric_mean(values):.2f}×" for name, values in gains.items())
    return (
        f"**{statistics.geometric_mean(every):.2f}×** in the geometric mean ({each}), and {min(every):.2f}× at least."
    )


def title_of(name: str) -> str:
    return PRESETS[name].title.split()[0]


def pack_random(layer: nn.RNNBase, lengths: Tensor) -> PackedSequence:
    dense = torch.randn(int(lengths.max()), len(lengths), layer.input_size)
    return pack_padded_sequence(dense, lengths, enforce_sorted=False)


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(title: str, *names: str) -> None:
    print(f"\n### {title}\n")
    row(*names)
    row(*["---"] * len(names))


def training_row(kind: type[nn.LSTM | nn.GRU], name: str, hidden: int) -> tuple[float, float]:
    """Prints a row, and returns the gains over stock and over the model with no padding."""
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
    flops, in_loop = [], []
    for seed in rounds(SECONDS_A_ROW, FEWEST_ROUNDS, MOST_ROUNDS):
        lengths = draw(name, rows, seed)
        ragged, even = make_batch(lengths), make_batch(torch.full((rows,), round(int(lengths.sum()) / rows)))
        with timing_the_loop() as calls:
            for variant in in_turn(list(trainers), seed):
                seconds[variant].append(trainers[variant].step(even if variant == "limit" else ragged))
        flops.append(training_flops(model.rnn, lengths))
        in_loop.append(sum(calls))
    gain = gain_over_stock(seconds)
    times = [
        f"{statistics.median(seconds[variant]) * 1e3:.1f}" if variant in seconds else "stopped"
        for variant in ("packed", "dense", "accelerated", "limit")
    ]
    shares = of_peak(flops, seconds["accelerated"]), of_peak(flops, in_loop)
    row(kind.__name__, title_of(name), hidden, *times, f"{gain:.2f}×", *shares, len(flops))
    return gain, median_ratio(seconds["limit"], seconds["accelerated"])


def training(threads: list[int]) -> None:
    for count in threads:
        torch.set_num_threads(count)
        columns = ("Packed", "Dense", "Accelerated", "No padding", "Gain", "Step, of peak", "Loop, of peak", "Batches")
        header(f"Training step in ms, threads: {count}", "Layer", "Lengths", "Hidden", *columns)
        narrow, wide = ({kind.__name__: [] for kind in KINDS} for _ in range(2))
        for kind, name, hidden in itertools.product(KINDS, SETS, HIDDEN):
            gain, over_no_padding = training_row(kind, name, hidden)
            if hidden <= 256:
                narrow[kind.__name__].append(gain)
            else:
                wide[kind.__name__].append(over_no_padding)
        print(f"\nUp to 256, the gain is {summary(narrow)}")
        print(f"At 512, the speed against no padding is {summary(wide)}")


def protobuf(*fields: tuple[int, int | str | bytes]) -> bytes:
    """A message of numbered fields. With this, making one ONNX node needs no other package."""

    def varint(number: int) -> bytes:
        return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)

    def field(number: int, value: int | str | bytes) -> bytes:
        if isinstance(value, int):
            return varint(number << 3) + varint(value)
        data = value.encode() if isinstance(value, str) else value
        return varint(number << 3 | 2) + varint(len(data)) + data

    return b"".join(itertools.starmap(field, fields))


def as_onnx(layer: nn.RNNBase) -> bytes:
    """The layer as ONNX's operator of the same name, with `sequence_lens`. The numbers are those of onnx.proto."""
    order = [0, 3, 1, 2] if isinstance(layer, nn.LSTM) else [1, 0, 2]
    w, r, b_w, b_r = (
        torch.stack([weight.detach().unflatten(0, (len(order), -1))[order].flatten(0, 1) for weight in directions])
        for directions in zip(*layer.all_weights, strict=True)
    )
    weights = [
        protobuf(*((1, size) for size in weight.shape), (2, 1), (8, name), (9, weight.numpy().tobytes()))
        for name, weight in (("W", w), ("R", r), ("B", torch.cat([b_w, b_r], 1)))
    ]
    numbers = {"hidden_size": layer.hidden_size} | ({"linear_before_reset": 1} if isinstance(layer, nn.GRU) else {})
    attributes = [protobuf((1, name), (3, value), (20, 2)) for name, value in numbers.items()]
    attributes.append(protobuf((1, "direction"), (4, "bidirectional" if layer.bidirectional else "forward"), (20, 3)))
    inputs = ((1, name) for name in ("X", "W", "R", "B", "lengths"))
    node = protobuf(*inputs, (2, "Y"), (4, layer.mode), *((5, attribute) for attribute in attributes))
    ends = [
        (number, protobuf((1, name), (2, protobuf((1, protobuf((1, dtype)))))))
        for number, name, dtype in ((11, "X", 1), (11, "lengths", 6), (12, "Y", 1))
    ]
    graph = protobuf((1, node), (2, "layer"), *((5, weight) for weight in weights), *ends)
    return protobuf((1, 8), (7, graph), (8, protobuf((2, 14))))


def onnx_runtime_seconds(layer: nn.RNNBase, batches: list[tuple[Tensor, Tensor]]) -> list[float]:
    """In a block of its own, since its threads and torch's each spin for a while after their work."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(as_onnx(layer), options, providers=["CPUExecutionProvider"])
    feeds = [{"X": dense.numpy(), "lengths": lengths.int().numpy()} for dense, lengths in batches]
    expected = pad_packed_sequence(layer(pack_padded_sequence(*batches[0], enforce_sorted=False))[0])[0]
    found = torch.from_numpy(session.run(None, feeds[0])[0]).transpose(1, 2).flatten(2)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)
    time.sleep(0.05)
    session.run(None, feeds[0])
    return [timed(partial(session.run, None, feed)) for feed in feeds]


def timed(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def inference_row(kind: type[nn.LSTM | nn.GRU], name: str, rows: int, hidden: int) -> tuple[float, float | None]:
    """Prints a row, and returns the gains over stock and over ONNX Runtime."""
    stock = kind(hidden, hidden, bidirectional=SETS[name][1]).eval()
    fast = rp.accelerate(copy.deepcopy(stock))
    seconds: dict[str, list[float]] = {"packed": [], "dense": [], "accelerated": []}
    batches = []
    for seed in rounds(SECONDS_A_ROW / 4, 1 + FEWEST_ROUNDS, MOST_ROUNDS):
        lengths = draw(name, rows, seed)
        batches.append((torch.randn(int(lengths.max()), rows, hidden), lengths))
        packed = pack_padded_sequence(*batches[-1], enforce_sorted=False)
        calls = {"packed": (stock, packed), "dense": (stock, batches[-1][0]), "accelerated": (fast, packed)}
        for variant in in_turn(list(calls), seed):
            seconds[variant].append(timed(partial(*calls[variant])))
    # The first round was the warm-up.
    batches, seconds = batches[1:], {variant: values[1:] for variant, values in seconds.items()}
    peer = onnx_runtime_seconds(fast, batches) if HAS_ONNX_RUNTIME else None
    times = [f"{statistics.median(values) * 1e3:.2f}" if values else "not run" for values in (*seconds.values(), peer)]
    share = of_peak([forward_flops(stock, lengths) for _, lengths in batches], seconds["accelerated"])
    gain = gain_over_stock(seconds)
    row(kind.__name__, title_of(name), rows, hidden, *times, f"{gain:.2f}×", share)
    return gain, peer and median_ratio(peer, seconds["accelerated"])


@torch.inference_mode()
def inference(threads: list[int]) -> None:
    batches = [("ud-ewt", 32), ("ljspeech", 32), ("ud-ewt", 1), ("librispeech", 1)]
    for count in threads:
        torch.set_num_threads(count)
        columns = ("Packed", "Dense", "Accelerated", "ONNX Runtime", "Gain", "Of peak")
        header(f"Inference in ms, threads: {count}", "Layer", "Lengths", "Rows", "Hidden", *columns)
        gains, over_peer = ({kind.__name__: [] for kind in KINDS} for _ in range(2))
        for kind, (name, rows), hidden in itertools.product(KINDS, batches, HIDDEN):
            for table, gain in zip((gains, over_peer), inference_row(kind, name, rows, hidden), strict=True):
                table[kind.__name__].append(gain)
        print(f"\nThe gain is {summary(gains)}")
        if HAS_ONNX_RUNTIME:
            print(f"The speed against ONNX Runtime is {summary(over_peer)}")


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
    header("Small shapes: gain over stock packed", "Layer", "Hidden", "Rows", "Longest", *columns)
    shapes = [
        (16, 1, 1),
        (16, 2, 3),
        (16, 4, 24),
        (50, 32, 16),
        (300, 8, 1),
        (512, 24, 1),
        (512, 1, 1),
        (512, 1, 12),
        (512, 4, 8),
    ]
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
        row(kind.__name__, hidden, rows, longest, *(f"{gain:.2f}×" for gain in gains))
    print(f"\nLowest: {lowest:.2f}×.")


def peak_megabytes(step: Callable[[], object]) -> float:
    """The most that torch's allocator held at once for a step. All the compiled loop's memory comes from there."""
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        step()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events)) / 1e6


def memory(threads: list[int]) -> None:
    torch.set_num_threads(threads[-1])
    columns = [f"{mode}, {variant}" for mode in ("Training", "Inference") for variant in ("packed", "accelerated")]
    header(f"Peak memory of a step in MB, threads: {threads[-1]}", "Layer", "Lengths", "Hidden", *columns)
    for kind, (name, hidden) in itertools.product(KINDS, [("ud-ewt", 64), ("ud-ewt", 512), ("ljspeech", 128)]):
        model, batch = Tagger(kind, hidden, True), make_batch(draw(name, 32, 0))
        trainers = [Trainer(model, packs=True, accelerated=accelerated) for accelerated in (False, True)]
        peaks = [peak_megabytes(partial(trainer.step, batch)) for trainer in trainers]
        with torch.no_grad():
            peaks += [peak_megabytes(partial(trainer.model, *batch[:2])) for trainer in trainers]
        row(kind.__name__, title_of(name), hidden, *(f"{peak:.1f}" for peak in peaks))


def scaling(threads: list[int]) -> None:
    torch.set_num_threads(threads[0])
    header("Ten times the length", "Layer", "Time, ms", "At 10×", "Ratio", "Memory, MB", "At 10×", "Ratio")
    for kind in KINDS:
        trainer = Trainer(Tagger(kind, 128, True), packs=True, accelerated=True)
        steps = [partial(trainer.step, make_batch(draw("ljspeech", 32, 0) * stretch)) for stretch in (1, 10)]
        usual, long = zip(*([step() for step in steps] for _ in range(4)), strict=True)
        times = [statistics.median(seconds[1:]) * 1e3 for seconds in (usual, long)]
        peaks = [peak_megabytes(step) for step in steps]
        row(kind.__name__, *(cell for a, b in (times, peaks) for cell in (f"{a:.0f}", f"{b:.0f}", f"{b / a:.1f}×")))


def main() -> None:
    parts = {part.__name__: part for part in (training, inference, small, memory, scaling)}
    parser = argparse.ArgumentParser(description="Time rp.accelerate beside stock packed and stock dense layers.")
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    options = parser.parse_args()
    if isinstance(library.LOADED, str):
        sys.exit(f"There is no native time loop: {library.LOADED}. Run jupyter_rnnprof/speedup/build.py.")
    torch.manual_seed(0)
    processor = torch.cpu.get_capabilities().get("cpu_name", "unknown CPU")
    peer = f" ONNX Runtime {importlib.import_module('onnxruntime').__version__}," if HAS_ONNX_RUNTIME else ""
    print(f"PyTorch {torch.__version__},{peer} {processor}, {library.LOADED.instructions}, float32.")
    peaks = (f"{peak_rate(count) / 1e9:.0f} on {count} thread{'s' * (count > 1)}" for count in options.threads)
    print(f"The measured peak, in GFLOP/s, is {' and '.join(peaks)}.")
    for name, part in parts.items():
        if options.only in (None, name):
            part(options.threads)


if __name__ == "__main__":
    main()
