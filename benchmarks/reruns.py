"""The wait for the waste, what the child process costs, and whether its times are the parent's.

python -m benchmarks.reruns [--rounds 15] [--wait]

A wait is counted in bare runs of one batch. For the child's times, one training step is timed there and in the parent
by turns, with a forked child and with a fresh one. Peak memory is that of the cell, and then that of its verdict.
"""

import argparse
import statistics
import threading
import time
import timeit
from collections.abc import Callable
from functools import partial

import psutil
import torch
import transformers
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import jupyter_rnnprof as rp
from benchmarks.overhead import WORDS, CellLoop, Tagger, batches
from jupyter_rnnprof.rerun import child

RUNS = 4  # In each round; the first is left out.


class Encoder(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(WORDS, width, padding_idx=0)
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, layers)

    def forward(self, ids: Tensor, lengths: Tensor) -> Tensor:
        return self.encoder(self.embed(ids), src_key_padding_mask=ids == 0)


MODELS: dict[str, Callable[[], nn.Module]] = {
    "BiLSTM tagger, dense": partial(Tagger, packed=False),
    "BiLSTM tagger, packed": partial(Tagger, packed=True),
    "LSTMCell loop": CellLoop,
    "Transformer": partial(Encoder, 128, 2),
}


def step_seconds(model: nn.Module, ids: Tensor, lengths: Tensor, progress: object = None) -> float:
    times = []
    for _ in range(RUNS):
        model.zero_grad()
        start = time.perf_counter()
        model(ids, lengths).sum().backward()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def agreement(name: str, rounds: int) -> str:
    """The child's time over the parent's: the median of the rounds, and its quartiles."""
    model, (ids, lengths, _) = MODELS[name](), batches(1)[0]
    with rp.profile() as run:
        model(ids, lengths).sum().backward()
    step = partial(step_seconds, model, ids, lengths)
    with child.one_child():
        ratios = [run._session._child.run(step) / step() for _ in range(rounds)]
    low, middle, high = statistics.quantiles(ratios)
    return f"{middle:.2f} ({low:.2f} to {high:.2f})"


def nothing(progress: object) -> None:
    pass


def start_seconds() -> float:
    with rp.profile() as run:
        pass
    start = time.perf_counter()
    run._session._child.run(nothing)
    return time.perf_counter() - start


def peak_bytes(work: Callable[[], object]) -> int:
    """Of this process and its children together, with shared pages counted once."""
    done, samples = threading.Event(), [0]

    def watch() -> None:
        while not done.wait(0.02):
            try:
                family = (psutil.Process(), *psutil.Process().children())
                samples.append(sum(process.memory_full_info().pss for process in family))
            except psutil.Error:
                continue

    (watcher := threading.Thread(target=watch)).start()
    work()
    done.set()
    watcher.join()
    return max(samples)


def memory(build: Callable[[], nn.Module]) -> str:
    model, data, run = build(), batches(4), rp.profile()

    def cell() -> None:
        with run:
            for ids, lengths, _ in data:
                model(ids, lengths).sum().backward()

    own, verdict = peak_bytes(cell), peak_bytes(run.verdict)
    return f"{own / 1e9:.2f} GB, then {verdict / 1e9:.2f} GB: {verdict / own:.2f}x"


def full_size_bert() -> tuple[nn.Module, dict[str, Tensor]]:
    mask = torch.arange(128) < torch.tensor([128, 30, 77, 50])[:, None]
    ids = torch.randint(1000, 2000, mask.shape) * mask
    return transformers.BertModel(transformers.BertConfig()), {"input_ids": ids, "attention_mask": mask.long()}


def full_size_wav2vec2() -> tuple[nn.Module, dict[str, Tensor]]:
    clips = pad_sequence([torch.randn(samples) for samples in (64000, 21000)], batch_first=True)
    return transformers.Wav2Vec2Model(transformers.Wav2Vec2Config()), {"input_values": clips}


def wait(build: Callable[[], tuple[nn.Module, dict[str, Tensor]]], training: bool, rounds: int) -> str:
    """From the end of the user's code to the waste, over the time of one bare batch: the median, and the extremes.

    Then likewise from there to the end of the leak check.
    """
    model, batch = build()
    model.train(training)

    def step() -> None:
        with torch.set_grad_enabled(training):
            output = model(**batch).last_hidden_state
        if training:
            output.sum().backward()

    step()
    bare, waits, checks = [], [], []
    for _ in range(rounds):
        bare.append(timeit.timeit(step, number=1))
        with rp.profile() as run:
            step()
            end = time.perf_counter()
        assert run.forward.waste is not None
        waits.append(time.perf_counter() - end)
        checks.append(timeit.timeit(run.leaks, number=1) / bare[-1])
    ratios = sorted(waited / batch_seconds for waited, batch_seconds in zip(waits, bare, strict=True))
    middle = f"{statistics.median(waits):.2f} s, {statistics.median(ratios):.1f} batches"
    leaks = f"{statistics.median(checks):.1f} more for leaks ({min(checks):.1f} to {max(checks):.1f})"
    return f"{middle} ({ratios[0]:.1f} to {ratios[-1]:.1f}), {leaks}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--wait", action="store_true", help="measure only the wait for the waste")
    options = parser.parse_args()
    rounds = options.rounds
    print(f"The wait for the waste, in inference and in training, at {torch.get_num_threads()} threads")
    for name, build in (("BERT-base, 4 x 128", full_size_bert), ("wav2vec2-base, 2 x 4 s", full_size_wav2vec2)):
        print(f"  {name}: {'; '.join(wait(build, mode, min(rounds, 5)) for mode in (False, True))}", flush=True)
    if options.wait:
        return
    print("Peak memory of the cell, and of its verdict")
    print("  tagger:", memory(partial(Tagger, packed=False, hidden=512)))
    print("  Transformer:", memory(partial(Encoder, 256, 6)))
    for kind in ("forked", "fresh"):
        child.can_fork = partial(bool, kind == "forked")
        print(f"A {kind} child starts in {statistics.median(start_seconds() for _ in range(3)):.2f} s")
        for name in MODELS:
            figures = []
            for threads in (1, 2):
                torch.set_num_threads(threads)
                figures.append(agreement(name, rounds))
            print(f"  {name}, at one thread and at two: {', '.join(figures)}", flush=True)


if __name__ == "__main__":
    main()
