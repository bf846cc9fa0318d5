"""``compare()`` against a plain stopwatch, on the same real batch: python -m benchmarks.compare [--device cuda]

Each row profiles one step of a bare layer, asks for the comparison with its default budget, and then times the same
step packed and dense with nothing but ``perf_counter``. The error is that of the packed/dense ratio.
"""

import argparse
import statistics
from time import perf_counter

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import jupyter_rnnprof as rp
from jupyter_rnnprof.lengths.presets import preset

# The layer, the lengths, the rows, and whether the step includes backward.
CASES = [
    (lambda: nn.LSTM(100, 128, 2, bidirectional=True), "ud-ewt", 32, True),
    (lambda: nn.GRU(100, 256), "ud-ewt", 64, True),
    (lambda: nn.GRU(100, 256), "ud-ewt", 64, False),
    (lambda: nn.RNN(1, 3), "ud-ewt", 32, True),
    (lambda: nn.LSTM(128, 128, bidirectional=True), "ljspeech", 32, True),
    (lambda: nn.LSTM(80, 128), "librispeech", 16, False),
    (lambda: nn.GRU(40, 64), "librispeech", 8, True),
    (lambda: nn.LSTM(80, 128), "librispeech", 12, True),
]
STOPWATCH_SECONDS = 3.0  # For each way, after at least one run.
BLOCKS = 3


def step(layer: nn.RNNBase, inputs: torch.Tensor, lengths: torch.Tensor, packed: bool, backward: bool) -> None:
    with torch.set_grad_enabled(backward):
        if packed:
            outputs = pad_packed_sequence(layer(pack_padded_sequence(inputs, lengths, enforce_sorted=False))[0])[0]
        else:
            outputs = layer(inputs)[0]
        if backward:
            layer.zero_grad()
            outputs.sum().backward()


def stopwatch(layer: nn.RNNBase, inputs: torch.Tensor, lengths: torch.Tensor, backward: bool) -> float:
    """Packed over dense: the ratio of medians, taken in alternating blocks."""
    runs: dict[bool, list[float]] = {True: [], False: []}
    for block, packed in enumerate((False, True) * BLOCKS):
        while sum(runs[packed]) < STOPWATCH_SECONDS * (block // 2 + 1) / BLOCKS:
            start = perf_counter()
            step(layer, inputs, lengths, packed, backward)
            torch.get_device_module(inputs.device).synchronize()
            runs[packed].append(perf_counter() - start)
    return statistics.median(runs[True]) / statistics.median(runs[False])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    torch.manual_seed(0)
    print("| Layer | Lengths | Batch | Step | Packed/dense, stopwatch | `compare()` | Error | Took | Extrapolated |")
    print("|---|---|---|---|--:|--:|--:|--:|---|")
    errors = []
    for make, name, rows, backward in CASES:
        layer, lengths = make().to(device), torch.tensor(preset(name).sample(rows))
        inputs = torch.randn(int(lengths.max()), rows, layer.input_size, device=device)
        with rp.profile(lengths=lengths) as run:
            step(layer, inputs, lengths, False, backward)
        start = perf_counter()
        seconds = (comparison := run.compare()).seconds
        took = perf_counter() - start
        found, truth = seconds["packed"] / seconds["dense"], stopwatch(layer, inputs, lengths, backward)
        errors.append(abs(found / truth - 1))
        print(
            f"| `{layer}` | {name} | {rows} × {len(inputs):,} | {'training' if backward else 'inference'} "
            f"| {truth:.2f} | {found:.2f} | {found / truth - 1:+.0%} | {took:.1f} s "
            f"| {', '.join(comparison.extrapolated) or 'no'} |",
            flush=True,
        )
    print(
        f"\nMedian error {statistics.median(errors):.0%}, worst {max(errors):.0%}; "
        f"torch {torch.__version__}, {device}, threads: {torch.get_num_threads()}."
    )


if __name__ == "__main__":
    main()
