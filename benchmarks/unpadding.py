"""Times `rp.unpad` beside the padded model, and prints a Markdown table.

    python -m benchmarks.unpadding [--device cuda] [--layers 2] [--rounds 12] [--bf16] [--only WORDS]

The model is ``BertForTokenClassification`` at BERT-base's width, with dropout and ``labels=``. A training step is
forward and backward, without the optimiser. Every batch draws new lengths from a preset, the variants take turns on it,
and times are means. "No padding" is the stock model on as many real positions, in rows of one length.

"Gain × share" would be 1 if time followed the real positions. It can pass 1 in training, where attention with dropout
grows with the square of the width. On two CPU cores the run takes about six minutes.
"""

import argparse
import copy
import itertools
import statistics
import time
from typing import NamedTuple

import torch
import transformers
from torch import Tensor, nn

import jupyter_rnnprof as rp
from jupyter_rnnprof.lengths.presets import PRESETS, preset

WORDS, TAGS = 30522, 17


class Setting(NamedTuple):
    lengths: str
    rows: int
    width: int | None  # None pads each batch to its longest row.
    padded: bool = True


ON_CPU = [
    Setting("ud-ewt", 32, None),
    Setting("ud-ewt", 32, 128),
    Setting("squad", 12, None),
    Setting("squad", 12, 384),
    Setting("ud-ewt", 32, None, padded=False),
]
# A GPU is kept busy only by larger batches.
ON_GPU = [
    *ON_CPU,
    *(setting._replace(rows=rows) for setting, rows in zip(ON_CPU, (512, 512, 128, 128, 512), strict=True)),
]


def batch(lengths: Tensor, width: int | None, device: str) -> dict[str, Tensor]:
    real = torch.arange(width or int(lengths.max())) < lengths[:, None]
    ids, tags = torch.randint(1, WORDS, real.shape) * real, torch.randint(TAGS, real.shape).masked_fill(~real, -100)
    return {"input_ids": ids.to(device), "attention_mask": real.long().to(device), "labels": tags.to(device)}


def evened(lengths: Tensor) -> Tensor:
    """As many real positions, with no padding."""
    return torch.full_like(lengths, round(float(lengths.float().mean())))


def seconds(model: nn.Module, arguments: dict[str, Tensor], half: bool) -> float:
    device = arguments["labels"].device
    model.zero_grad()
    torch.get_device_module(device).synchronize()
    start = time.perf_counter()
    with torch.set_grad_enabled(model.training), torch.autocast(device.type, torch.bfloat16, enabled=half):
        loss = model(**arguments).loss
    if model.training:
        loss.backward()
    torch.get_device_module(device).synchronize()
    return time.perf_counter() - start


def row(models: tuple[nn.Module, nn.Module], setting: Setting, device: str, rounds: int, half: bool) -> str:
    times: dict[str, list[float]] = {"padded": [], "unpadded": [], "even": []}
    real = positions = 0
    for seed in range(-1, rounds):  # The first is the warm-up, in which the check is made.
        lengths = torch.tensor(preset(setting.lengths).sample(setting.rows, seed + 1)).clamp(max=setting.width or 512)
        ragged = batch(lengths if setting.padded else evened(lengths), setting.width, device)
        runs = [("padded", models[0], ragged), ("unpadded", models[1], ragged)]
        runs.append(("even", models[0], batch(evened(lengths), None, device)))
        for name, model, arguments in runs[seed % 3 :] + runs[: seed % 3]:
            # A GPU's libraries choose their kernels anew for each shape, which a long run soon ceases to pay for.
            times[name].append(min(seconds(model, arguments, half) for _ in range(1 if device == "cpu" else 2)))
        real += (seed >= 0) * int(ragged["attention_mask"].sum())
        positions += (seed >= 0) * ragged["attention_mask"].numel()
    padded, unpadded, even = (statistics.fmean(each[1:]) for each in times.values())
    gain, share = padded / unpadded, real / positions
    cells = (
        PRESETS[setting.lengths].title.split()[0],
        setting.rows,
        (setting.width or "longest") if setting.padded else "no padding",
        "training" if models[0].training else "inference",
        f"{share:.0%}",
        *(f"{each * 1e3:,.{int(each < 0.1)}f}" for each in (padded, unpadded, even)),
        f"**{gain:.2f}×**",
        f"{gain * share:.2f}",
    )
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--layers", type=int, default=2, help="BERT-base has 12")
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--bf16", action="store_true", help="run under autocast")
    parser.add_argument("--only", default="", help="just the settings with these words, such as squad")
    options = parser.parse_args()
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=WORDS, num_labels=TAGS, num_hidden_layers=options.layers)
    model = transformers.BertForTokenClassification(config).to(options.device)
    models = model, rp.unpad(copy.deepcopy(model))
    print(f"torch {torch.__version__}, {options.device}, {torch.get_num_threads()} threads, {options.layers} layers\n")
    print(
        "| Lengths | Rows | Padded to | Step | Real share | Padded, ms | Unpadded | No padding | Gain | Gain × share |"
    )
    print("|---|--:|---|---|--:|--:|--:|--:|--:|--:|")
    for training, setting in itertools.product((True, False), ON_CPU if options.device == "cpu" else ON_GPU):
        if options.only in str(setting):
            for each in models:
                each.train(training)
            print(row(models, setting, options.device, options.rounds, options.bf16), flush=True)


if __name__ == "__main__":
    main()
