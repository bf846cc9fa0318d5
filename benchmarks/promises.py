"""The verdict's promises and its trials against real epochs: python -m benchmarks.promises

Each job is a whole loop, with a DataLoader, a loss and Adam. One epoch is profiled, and each of some options is then
tried, and made by hand. The real gain is the median over epochs that take turns with the unchanged job's.
"""

import argparse
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import jupyter_rnnprof as rp
from jupyter_rnnprof.lengths.presets import preset

from .prediction import FEATURES, TAGS, WORDS, Recurrent, Transformer


class Pretrained(nn.Module):
    def __init__(self, name: str) -> None:
        from transformers import AutoModelForTokenClassification

        super().__init__()
        self.body = AutoModelForTokenClassification.from_pretrained(name, num_labels=TAGS).train()

    def forward(self, ids: Tensor, lengths: Tensor) -> Tensor:
        logits: Tensor = self.body(input_ids=ids, attention_mask=ids > 0).logits
        return logits


@dataclass(frozen=True)
class Job:
    make: Callable[[], nn.Module]
    lengths: str | int  # A preset, or the length of every row.
    rows: int
    options: tuple[str, ...]
    batch_size: int = 32
    trains: bool = True
    head_only: bool = False  # The optimiser has no other weights.


def recurrent(kind: type[nn.RNNBase], size: int, packed: bool = False, **more: Any) -> Callable[[], nn.Module]:
    return lambda: Recurrent(kind(FEATURES, size, batch_first=True, **more), packed)  # type: ignore[call-arg]


BILSTM = recurrent(nn.LSTM, 128, bidirectional=True)
JOBS = {
    "BiLSTM, dense, ud-ewt": Job(BILSTM, "ud-ewt", 1536, ("bucket", "accelerate", "bucket+accelerate", "pack")),
    "LSTM, packed, ud-ewt": Job(recurrent(nn.LSTM, 96, True), "ud-ewt", 1536, ("bucket", "accelerate")),
    "GRU, dense, ljspeech": Job(recurrent(nn.GRU, 128), "ljspeech", 512, ("bucket", "bucket+accelerate")),
    "Transformer, ud-ewt": Job(Transformer, "ud-ewt", 2048, ("bucket", "unpad")),
    "Transformer, squad": Job(Transformer, "squad", 320, ("bucket", "token-budget")),
    "GRU, no padding, batches of 2": Job(recurrent(nn.GRU, 32), 48, 256, ("batch-size", "no-grad"), 2, trains=False),
    "LSTM, no padding, batches of 4": Job(recurrent(nn.LSTM, 32), 20, 1024, ("batch-size",), 4),
    "BiLSTM, only its head trained": Job(BILSTM, 40, 1024, ("freeze",), head_only=True),
}
PRETRAINED = {
    "MiniLM, ud-ewt": Job(
        partial(Pretrained, "sentence-transformers/all-MiniLM-L6-v2"), "ud-ewt", 384, ("bucket", "unpad"), 16
    ),
    "BERT-base, ud-ewt": Job(
        partial(Pretrained, "google-bert/bert-base-uncased"), "ud-ewt", 128, ("bucket", "unpad"), 16
    ),
}


@dataclass
class Loop:
    """A job, with a change made to it as its user would."""

    job: Job
    device: str
    change: Any = None

    def __post_init__(self) -> None:
        job, change = self.job, self.change
        torch.manual_seed(0)
        self.model = job.make().to(self.device)
        self.optimizer = torch.optim.Adam(
            self.model.get_submodule("head" * job.head_only).parameters(), 1e-5, fused=True
        )
        drawn = np.full(job.rows, job.lengths) if isinstance(job.lengths, int) else preset(job.lengths).sample(job.rows)
        rows = [(torch.randint(1, WORDS, (length,)), torch.randint(TAGS, (length,))) for length in drawn]
        batching: dict[str, Any] = {"batch_size": (change and change.batch_size) or job.batch_size, "shuffle": True}
        if change and change.batching:
            size = {"max_tokens": change.max_tokens} if change.max_tokens else {"batch_size": job.batch_size}
            batching = {"batch_sampler": rp.BucketBatchSampler(drawn, **size)}
        self.loader = DataLoader(rows, collate_fn=collate, **batching)  # type: ignore[arg-type,var-annotated]
        for name in change.frozen if change else ():
            self.model.get_submodule(name.partition(".")[2]).requires_grad_(False)
        if change and change.variant == "unpadded":
            rp.unpad(self.model)
        elif change and change.variant:
            self.model.packed = True  # type: ignore[assignment]
            rp.accelerate(self.model, undo=change.variant != "accelerated")

    def epoch(self) -> float:
        start = perf_counter()
        if isinstance(self.loader.batch_sampler, rp.BucketBatchSampler):
            self.loader.batch_sampler.set_epoch(0)
        with torch.set_grad_enabled(not (self.change and self.change.no_grad)):
            for ids, lengths, tags in self.loader:
                scores = self.model(ids.to(self.device), lengths)
                if self.job.trains:
                    functional.cross_entropy(scores.flatten(0, 1), tags.to(self.device).flatten()).backward()
                    self.optimizer.step()
                    self.optimizer.zero_grad()
        if self.device != "cpu":
            torch.accelerator.synchronize()
        return perf_counter() - start

    def profiled(self) -> tuple[Any, int]:
        """And how many FLOPs it took. Each epoch of a loop has the same batches."""
        torch.manual_seed(1)
        with rp.profile() as run:
            self.epoch()
        return run, run.forward.flops + run.backward.flops


def collate(rows: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor, Tensor]:
    ids, tags = zip(*rows, strict=True)
    return pad_sequence([*ids], True), torch.tensor([*map(len, ids)]), pad_sequence([*tags], True, -100)


def real_gains(before: Loop, changed: dict[str, Loop], rounds: int) -> dict[str, float]:
    def seconds(loop: Loop) -> float:
        torch.manual_seed(1)
        return loop.epoch()

    loops = [before, *changed.values()]
    times = [{id(loop): seconds(loop) for loop in loops[:: 1 if turn % 2 else -1]} for turn in range(rounds)]
    return {name: statistics.median(one[id(before)] / one[id(loop)] for one in times) for name, loop in changed.items()}


def rows_of(job: Job, device: str, rounds: int) -> Iterator[tuple[Any, Any, float, float]]:
    """Each option as promised, its trial, and its real ratios of time and of FLOPs."""
    before = Loop(job, device)
    run, flops = before.profiled()
    promised = {option.name: option for option in run.verdict().options if option.name in job.options}
    trials = {name: run.trial(name) for name in promised}
    del run
    changed = {name: Loop(job, device, option.change) for name, option in promised.items()}
    fewer = {name: flops / loop.profiled()[1] for name, loop in changed.items()}
    for name, gain in real_gains(before, changed, rounds).items():
        yield promised[name], trials[name], gain, fewer[name]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--pretrained", action="store_true", help="also two models from the Hugging Face Hub")
    parser.add_argument("--only", default="", help="the jobs whose label holds this")
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    print("| Job | Option | Promised | Trial | Real | FLOPs, promised / real |\n|---|---|--:|--:|--:|--:|")
    errors: dict[str, list[float]] = {"Promised gains": [], "Trials": [], "Promised FLOPs": []}
    for label, job in (JOBS | (PRETRAINED if given.pretrained else {})).items():
        for option, trial, gain, fewer in rows_of(job, given.device, given.rounds) if given.only in label else ():
            pairs = ((option.gain, gain), (trial.gain, gain), (option.flop_ceiling, fewer))
            for found, (said, real) in zip(errors.values(), pairs, strict=True):
                found += [abs(said / real - 1)] if said else []
            said, flops = (f"{one:.2f}" if one else "unknown" for one in (option.gain, option.flop_ceiling))
            print(
                f"| {label} | `{option.name}` | {said} | {trial.gain:.2f} | {gain:.2f} | {flops} / {fewer:.2f} |",
                flush=True,
            )
    print()
    for what, found in errors.items():
        print(f"{what}: median error {statistics.median(found):.1%}, worst {max(found):.1%}, of {len(found)}.")
    print(f"torch {torch.__version__}, {given.device}, threads: {torch.get_num_threads()}.")


if __name__ == "__main__":
    main()
