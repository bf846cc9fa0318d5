"""What watching costs: each loop bare and under each tool, interleaved, as ratios. Also how the cost grows.

    python -m benchmarks.overhead [--rounds 41] [--cpu-time] [--only WORDS] [--no-peers] [--device cuda]

"rnnprof" is the whole ``with`` block. "Later steps" leaves out what a profile does once: naming the layers, and keeping
a copy of the model that shares its weights. "Skipped steps" is a block in which ``skip`` covers every step. The other
tools join one round in ``PEERS_EVERY``, so a run of seven rounds or fewer has no figure for them.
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
import transformers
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
    "later": rp.profile,
    "skipped": lambda: rp.profile(skip=1_000_000),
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


def batches(count: int, device: str = "cpu") -> list[Batch]:
    """UD-EWT sentence lengths, 32 to a batch."""
    rows = np.random.default_rng(0).choice(preset("ud-ewt").rows(), (count, 32))
    made = []
    for lengths in torch.from_numpy(rows).long():
        real = torch.arange(int(lengths.max())) < lengths[:, None]
        ids, tags = torch.randint(1, WORDS, real.shape) * real, torch.randint(TAGS, real.shape)
        made.append((ids.to(device), lengths, tags.masked_fill(~real, -100).to(device)))
    return made


def trainer(call: Callable[..., Tensor], model: nn.Module, data: list[Batch]) -> Callable[[], None]:
    optimizer = torch.optim.Adam(model.parameters())

    def loop() -> None:
        for ids, lengths, tags in data:
            optimizer.zero_grad()
            nn.functional.cross_entropy(call(ids, lengths).flatten(0, 1), tags.flatten()).backward()
            optimizer.step()

    return loop


def inference(model: Callable[..., Tensor], data: list[Batch]) -> Callable[[], None]:
    @torch.no_grad()
    def loop() -> None:
        for ids, lengths, _ in data:
            model(ids, lengths)

    return loop


def bert(width: int) -> nn.Module:
    """At width 8 it has as many calls as BERT-base and next to no arithmetic, so its time is the host's."""
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": max(2, width // 64)}
    return transformers.BertForTokenClassification(transformers.BertConfig(vocab_size=WORDS, num_labels=TAGS, **sizes))


def two_short_rows(data: list[Batch]) -> list[Batch]:
    return [(ids[:2, :16].clone(), lengths[:2].clamp(max=16), tags[:2, :16].clone()) for ids, lengths, tags in data]


def tagging(model: nn.Module) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda ids, _: model(input_ids=ids, attention_mask=(ids != 0).long()).logits


def generation(width: int, data: list[Batch]) -> Callable[[], None]:
    """Sixteen tokens after left-padded prompts, from a GPT-2 of six layers."""
    config = transformers.GPT2Config(
        vocab_size=WORDS, n_embd=width, n_layer=6, n_head=2, bos_token_id=1, eos_token_id=1
    )
    model, prompts = transformers.GPT2LMHeadModel(config).eval(), [ids.flip(1) for ids, _, _ in data]
    model.to(prompts[0].device)

    def loop() -> None:
        for ids in prompts:
            model.generate(ids, attention_mask=(ids != 0).long(), min_new_tokens=16, max_new_tokens=16, pad_token_id=0)

    return loop


def loops(device: str) -> dict[str, Callable[[], None]]:
    data = batches(12, device)
    dense, packed, cells, narrow = (model.to(device) for model in (Tagger(False), Tagger(True), CellLoop(), bert(8)))
    small = two_short_rows(data)
    found = {
        "BiLSTM tagger, dense, training": trainer(dense, dense, data),
        "BiLSTM tagger, packed, training": trainer(packed, packed, data),
        "`LSTMCell` loop, training": trainer(cells, cells, data),
        "The same, with no model around the layers": trainer(cells.forward, cells, data),
        "BERT of width 8, training": trainer(tagging(narrow), narrow, small),
        "BiLSTM tagger, dense, inference": inference(dense, data),
        "`LSTMCell` loop, inference": inference(cells, data),
        "BERT of width 8, inference": inference(tagging(bert(8).to(device).eval()), small),
        "`generate()`, GPT-2 of width 8": generation(8, small[:3]),
        "`generate()`, GPT-2 of width 256": generation(256, small[:3]),
    }
    if device != "cpu":
        base = bert(768).to(device)
        wide = [(ids.repeat_interleave(8, 1), 8 * lengths, tags.repeat_interleave(8, 1)) for ids, lengths, tags in data]
        found["BERT-base, training"] = trainer(tagging(base), base, data)
        found["BERT-base, training, rows 8 times as long"] = trainer(tagging(base), base, wide[:4])
    return found


def ratios(loop: Callable[[], None], rounds: int, clock: Callable[[], float], peers: bool) -> list[str]:
    """The median over rounds of each tool's time over that round's bare time.

    Entering is left out only for "later", which is a second pass in a profile that has seen one.
    """
    found: dict[str, list[float]] = {name: [] for name in TOOLS if name != "bare"}
    with rp.profile():
        loop()
    for turn in range(rounds):
        names = list(TOOLS)[: None if peers and turn % PEERS_EVERY == PEERS_EVERY // 2 else -2]
        seconds = {}
        for name in random.Random(turn).sample(names, len(names)):
            gc.collect()
            began = clock()
            with TOOLS[name]():
                if name == "later":
                    loop()
                    began = clock()
                loop()
            seconds[name] = clock() - began
        for name in names[1:]:
            found[name].append(seconds[name] / seconds["bare"])
    return [f"{statistics.median(each):.2f}×" if each else "" for each in found.values()]


def overhead(rounds: int, clock: Callable[[], float], only: str, peers: bool, device: str) -> None:
    print(
        "| Loop | rnnprof | Later steps | Skipped steps | `FlopCounterMode` | `torch.profiler` |\n" + "|---" * 6 + "|"
    )
    for name, loop in loops(device).items():
        if only in name:
            print(f"| {name} | {' | '.join(ratios(loop, rounds, clock, peers))} |", flush=True)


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
    parser.add_argument("--only", default="", help="just the loops with these words in their names")
    parser.add_argument("--no-peers", action="store_true", help="leave out the other tools")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    def clock() -> float:
        torch.get_device_module(args.device).synchronize()
        return time.process_time() if args.cpu_time else time.perf_counter()

    print(f"torch {torch.__version__}, {args.device}, {torch.get_num_threads()} threads\n")
    overhead(args.rounds, clock, args.only, not args.no_peers, args.device)
    if not args.only and args.device == "cpu":
        growth(clock)


if __name__ == "__main__":
    main()
