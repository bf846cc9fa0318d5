"""Predicted speed-ups between batching policies against real epochs: python -m benchmarks.prediction

Each model is profiled on two shuffled batches, and ``what_if`` predicts an epoch over a sample of real lengths under
each policy. Then those epochs are run, with their batches interleaved so that drift hits all alike. A speed-up is the
time of random batching over that of another policy.
"""

import statistics
from collections import Counter
from time import perf_counter

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import jupyter_rnnprof as rp
from jupyter_rnnprof.lengths.presets import preset

ROWS = {"ud-ewt": 3072, "ljspeech": 640, "squad": 320}  # In an epoch.
POLICIES = ("random", "fixed", "sorted", "bucketed")
BATCH_SIZE, WORDS, FEATURES, TAGS = 32, 2000, 64, 32


class Recurrent(nn.Module):
    def __init__(self, rnn: nn.RNNBase, packed: bool) -> None:
        super().__init__()
        self.embedding, self.rnn, self.packed = nn.Embedding(WORDS, FEATURES, padding_idx=0), rnn, packed
        self.head = nn.Linear(rnn.hidden_size * (1 + rnn.bidirectional), TAGS)

    def forward(self, ids: Tensor, lengths: Tensor) -> Tensor:
        steps = self.embedding(ids)
        if not self.packed:
            return self.head(self.rnn(steps)[0])
        packed = pack_padded_sequence(steps, lengths, batch_first=True, enforce_sorted=False)
        return self.head(pad_packed_sequence(self.rnn(packed)[0], batch_first=True)[0])


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.positions = nn.Embedding(WORDS, FEATURES, padding_idx=0), nn.Embedding(512, FEATURES)
        self.encoder = nn.TransformerEncoderLayer(FEATURES, 2, 256, dropout=0.0, batch_first=True)
        self.head = nn.Linear(FEATURES, TAGS)

    def forward(self, ids: Tensor, lengths: Tensor) -> Tensor:
        places = torch.arange(ids.shape[1])
        steps = self.embedding(ids) + self.positions(places)
        return self.head(self.encoder(steps, src_key_padding_mask=places >= lengths[:, None]))


MODELS = {
    "BiLSTM, dense": lambda: Recurrent(nn.LSTM(FEATURES, 128, batch_first=True, bidirectional=True), packed=False),
    "LSTM, packed": lambda: Recurrent(nn.LSTM(FEATURES, 96, batch_first=True), packed=True),
    "GRU, dense": lambda: Recurrent(nn.GRU(FEATURES, 128, batch_first=True), packed=False),
    "GRU, packed": lambda: Recurrent(nn.GRU(FEATURES, 96, batch_first=True), packed=True),
    "Transformer": Transformer,
}


def batches_of(lengths: np.ndarray, policy: str) -> list[tuple[Tensor, Tensor]]:
    """Token ids and lengths."""
    if policy == "bucketed":
        groups = [lengths[rows] for rows in rp.BucketBatchSampler(lengths, batch_size=BATCH_SIZE)]
    else:
        groups = list((np.sort(lengths) if policy == "sorted" else lengths).reshape(-1, BATCH_SIZE))
    batches = []
    for group in map(torch.tensor, groups):
        width = int(lengths.max() if policy == "fixed" else group.max())
        batches.append((torch.randint(1, WORDS, (len(group), width)) * (torch.arange(width) < group[:, None]), group))
    return batches


def real_epochs(model: nn.Module, lengths: np.ndarray) -> Counter[str]:
    turns = [(policy, batch) for policy in POLICIES for batch in batches_of(lengths, policy)]
    seconds: Counter[str] = Counter()
    for index in np.random.default_rng(0).permutation(len(turns)):
        policy, batch = turns[index]
        model.zero_grad()
        start = perf_counter()
        model(*batch).sum().backward()
        seconds[policy] += perf_counter() - start
    return seconds


def main() -> None:
    torch.manual_seed(0)
    print("Speed-up over random batching: predicted / real.\n")
    print("| Model | Lengths | Fixed | Sorted | Bucketed | Worst error | Random epoch, predicted / real |")
    print("|---|---|--:|--:|--:|--:|--:|")
    errors, absolute, held = [], [], []
    for label, make in MODELS.items():
        for name, count in ROWS.items():
            model, lengths = make(), np.random.default_rng(0).permutation(preset(name).sample(count))
            seen = batches_of(lengths, "random")[:2]
            with rp.profile() as run:
                for batch in seen:
                    model(*batch).sum().backward()
            answers = {policy: run.what_if(lengths, batch_size=BATCH_SIZE, batching=policy) for policy in POLICIES}
            predicted = {policy: answer.seconds for policy, answer in answers.items()}
            real = real_epochs(model, lengths)
            gains = [[times["random"] / times[policy] for times in (predicted, real)] for policy in POLICIES[1:]]
            errors += [abs(found / truth - 1) for found, truth in gains]
            absolute += [abs(predicted[policy] / real[policy] - 1) for policy in POLICIES]
            held += [answer.interval[0] <= real[policy] <= answer.interval[1] for policy, answer in answers.items()]
            cells = " | ".join(f"{found:.2f} / {truth:.2f}" for found, truth in gains)
            print(
                f"| {label} | {name} | {cells} | {max(errors[-len(gains) :]):.0%} "
                f"| {predicted['random']:.2f} / {real['random']:.2f} s |",
                flush=True,
            )
    print(
        f"\nError of {len(errors)} speed-ups: median {statistics.median(errors):.1%}, worst {max(errors):.0%}. "
        f"Error of {len(absolute)} epoch times: median {statistics.median(absolute):.1%}, worst {max(absolute):.0%}; "
        f"{sum(held)} lay within their interval. torch {torch.__version__}, CPU, threads: {torch.get_num_threads()}."
    )


if __name__ == "__main__":
    main()
