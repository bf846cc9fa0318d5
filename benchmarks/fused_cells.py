"""Sets the gain that "fuse-cells" promises beside that of really rewriting the loop, and prints a Markdown table.

    python -m benchmarks.fused_cells [--rounds 5] [--only WORDS]

One epoch of a tagger is profiled, with Adam, and the promise is that of ``run.trial("fuse-cells")``. The real gain is
the median over epochs, looped and rewritten by turns. On two CPU cores it takes about three minutes.
"""

import argparse
import statistics
import time

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import jupyter_rnnprof as rp

WORDS, TAGS, ROWS, STEPS = 2000, 17, 32, 12


def fused(cell: nn.RNNCellBase) -> nn.RNNBase:
    layer = getattr(nn, type(cell).__name__.removesuffix("Cell"))(cell.input_size, cell.hidden_size, batch_first=True)
    for name, weight in cell.named_parameters():
        setattr(layer, f"{name}_l0", weight)
    return layer


def hidden(state: Tensor | tuple[Tensor, Tensor]) -> Tensor:
    return state[0] if isinstance(state, tuple) else state


class Tagger(nn.Module):
    """``looped`` and ``rewritten`` give the same scores."""

    def __init__(self, kind: type[nn.RNNCellBase], size: int, cells: int = 1, width: int = 1) -> None:
        super().__init__()
        self.embed, self.drop = nn.Embedding(WORDS, size), nn.Dropout(0.1)
        self.cells, self.head = nn.ModuleList(kind(size, size) for _ in range(cells)), nn.Linear(width * size, TAGS)
        self.layers, self.fuse = [fused(cell) for cell in self.cells], False

    def forward(self, ids: Tensor) -> Tensor:
        return self.rewritten(ids) if self.fuse else self.looped(ids)

    def looped(self, ids: Tensor) -> Tensor:
        x, states, outputs = self.embed(ids), [None] * len(self.cells), []
        for position in range(ids.size(1)):
            below = x[:, position]
            for number, cell in enumerate(self.cells):
                states[number] = cell(self.drop(below) if number else below, states[number])
                below = hidden(states[number])
            outputs.append(below)
        return self.head(torch.stack(outputs, 1))

    def rewritten(self, ids: Tensor) -> Tensor:
        x = self.embed(ids)
        for number, layer in enumerate(self.layers):
            x = layer(self.drop(x) if number else x)[0]
        return self.head(x)


class TwoDirections(Tagger):
    def looped(self, ids: Tensor) -> Tensor:
        positions, halves = self.embed(ids).unbind(1), []
        for cell, order in zip(self.cells, (1, -1), strict=True):
            state, outputs = None, []
            for x in positions[::order]:
                state = cell(x, state)
                outputs.append(hidden(state))
            halves.append(torch.stack(outputs[::order], 1))
        return self.head(torch.cat(halves, 2))

    def rewritten(self, ids: Tensor) -> Tensor:
        x = self.embed(ids)
        return self.head(torch.cat([self.layers[0](x)[0], self.layers[1](x.flip(1))[0].flip(1)], 2))


class AllInTheLoop(Tagger):
    def looped(self, ids: Tensor) -> Tensor:
        scores, state = torch.zeros(*ids.shape, TAGS), None
        for position in range(ids.size(1)):
            state = self.cells[0](self.embed(ids[:, position]), state)
            scores[:, position] = self.head(hidden(state))
        return scores


JOBS = {
    "`LSTMCell`, 64 wide": (lambda: Tagger(nn.LSTMCell, 64), {}),
    "`LSTMCell`, 256 wide": (lambda: Tagger(nn.LSTMCell, 256), {}),
    "`GRUCell`, 128 wide": (lambda: Tagger(nn.GRUCell, 128), {}),
    "Two stacked, with dropout": (lambda: Tagger(nn.LSTMCell, 96, cells=2), {}),
    "Two directions": (lambda: TwoDirections(nn.LSTMCell, 64, cells=2, width=2), {}),
    "Embedding and head in the loop": (lambda: AllInTheLoop(nn.LSTMCell, 64), {}),
    "The loop in the notebook": (lambda: Tagger(nn.LSTMCell, 64), {"as_module": False}),
    "All in the notebook's loop": (lambda: AllInTheLoop(nn.GRUCell, 64), {"as_module": False}),
    "300 to 500 turns": (lambda: Tagger(nn.LSTMCell, 32), {"widths": (300, 500)}),
    "8 to 20 turns": (lambda: Tagger(nn.LSTMCell, 128), {"widths": (8, 20)}),
    "Inference": (lambda: Tagger(nn.LSTMCell, 64), {"training": False}),
}


def row(
    name: str,
    model: Tagger,
    rounds: int,
    as_module: bool = True,
    training: bool = True,
    widths: tuple[int, int] = (30, 70),
) -> str:
    batches = [torch.randint(WORDS, (ROWS, int(width))) for width in torch.randint(*widths, (STEPS,))]
    optimizer = torch.optim.Adam(model.parameters())

    def epoch(fuse: bool) -> float:
        model.fuse, began = fuse, time.perf_counter()
        for ids in batches:
            with torch.set_grad_enabled(training):
                scores = model(ids) if as_module else model.forward(ids)
            if training:
                optimizer.zero_grad()
                cross_entropy(scores.flatten(0, 1), ids.flatten() % TAGS).backward()
                optimizer.step()
        return time.perf_counter() - began

    epoch(False), epoch(True)
    with rp.profile() as run:
        epoch(False)
    tried = run.trial("fuse-cells")
    real, (low, high) = statistics.median(epoch(False) / epoch(True) for _ in range(rounds)), tried.interval
    return f"| {name} | {tried.gain:.2f}× | {low:.2f}–{high:.2f} | {real:.2f}× | {tried.gain / real - 1:+.0%} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    print("| Loop | Promised | Interval | Real | Error |\n|---|---|---|---|---|")
    for name, (build, settings) in JOBS.items():
        if arguments.only in name:
            print(row(name, build(), arguments.rounds, **settings), flush=True)


if __name__ == "__main__":
    main()
