"""Code that is pasted beside a hand-written loop runs there, and leaves the waste that was promised."""

import pytest
import torch

from jupyter_rnnprof.advice.snippets import outside_code
from jupyter_rnnprof.advice.verdict import verdict
from jupyter_rnnprof.predict.observed import Setting
from jupyter_rnnprof.results.change import Change
from jupyter_rnnprof.results.variant import Variant
from tests.advice.snippets.notebook import lengths_of

TAGGER = """
import random
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from torch.utils import data

sizes = torch.distributions.LogNormal(2.3, 0.6).sample((154,)).round().clamp(2, 40).long().tolist()
pairs = [(torch.randint(1, 30, (size,)), torch.randint(0, 5, (size,))) for size in sizes]

def pad(some, width=None):
    words, tags = zip(*some)
    words, tags = pad_sequence(words, True), pad_sequence(tags, True, -100)
    more = (0, (width or words.size(1)) - words.size(1))
    counts = torch.tensor([len(row) for row, _ in some])
    return nn.functional.pad(words, more), nn.functional.pad(tags, more, value=-100), counts

class Tagger(nn.Module):
    def __init__(self, batch_first=True):
        super().__init__()
        self.embed = nn.Embedding(30, 6, padding_idx=0)
        self.lstm, self.head = nn.LSTM(6, 7, batch_first=batch_first, bidirectional=True), nn.Linear(14, 5)

    def forward(self, words, counts=None, mask=None):
        return self.head(self.lstm(self.embed(words))[0])

net = Tagger()
adam = torch.optim.Adam(net.parameters())

def learn(scores, tags):
    nn.functional.cross_entropy(scores.view(-1, 5), tags.view(-1)).backward()
    adam.step()
    adam.zero_grad()
"""
LOADER = "train = data.DataLoader(pairs, 12, shuffle=True, collate_fn=pad)"
LOOP = "for x, y, n in train:\n    learn(net(x, n), y)"
WIDE = "train = data.DataLoader(data.TensorDataset(*pad(pairs, 48)), 12, shuffle=True)"
ROWS_AS_DICTS = """
def gather(some):
    words, tags, _ = pad([(row["words"], row["tags"]) for row in some], 48)
    return {"words": words, "mask": words != 0, "tags": tags}

loaders = {"train": data.DataLoader([{"words": w, "tags": t} for w, t in pairs], 12, True, collate_fn=gather)}
"""
NAMED = """
import collections
Batch = collections.namedtuple("Batch", "words tags counts")
train = data.DataLoader(pairs, 12, True, collate_fn=lambda some: Batch(*pad(some, 48)))
"""
DICT_LOOP = """
for batch in loaders["train"]:
    learn(net(batch["words"], mask=batch["mask"]), batch["tags"])
"""
SLICING = """
def epoch():
    random.shuffle(pairs)
    # HERE
    for start in range(0, len(pairs), 12):
        x, y, n = pad(pairs[start : start + 12])
        learn(net(x, n), y)
epoch()
"""
PERMUTING = """
shuffled = torch.randperm(len(pairs))
# HERE
for start in range(0, len(pairs), 12):
    x, y, n = pad([pairs[index] for index in shuffled[start : start + 12]])
    learn(net(x, n), y)
"""
SLICING_TENSORS = """
for start in range(0, len(X), 12):
    x, y = X[start : start + 12], Y[start : start + 12]
    # HERE
    learn(net(x), y)
"""
CELLS = {
    "tuples": (LOADER, LOOP, "bucket"),
    "token budget": (LOADER, LOOP, "token-budget"),
    "bucket and pack": (LOADER, LOOP, "bucket+pack"),
    "tensor data set": (WIDE, LOOP, "bucket"),
    "dicts of a fixed width": (ROWS_AS_DICTS, DICT_LOOP, "bucket"),
    "named tuples, and a loop that reads the batch size": (NAMED, f"{LOOP}\n    seen = train.batch_size + 0", "bucket"),
    "time first": (
        "net = Tagger(False); train = data.DataLoader([w for w, _ in pairs], 12, collate_fn=pad_sequence)",
        "with torch.no_grad():\n    for x in train:\n        net(x)",
        "sort",
    ),
    "loader made in the cell": ("", f"{LOADER}\n# HERE\n{LOOP}", "bucket"),
    "slices of a list": ("", SLICING, "bucket"),
    "slices of a permutation": ("", PERMUTING, "bucket"),
    "slices of wide tensors": ("X, Y, _ = pad(pairs, 48)", SLICING_TENSORS, "trim"),
    "ready lists of rows": (
        "groups = [pairs[start : start + 12] for start in range(0, 154, 12)]",
        "with torch.no_grad():\n    scores = [net(pad(group)[0]) for group in groups]",
        "sort",
    ),
    "slices of a table": (
        "import pandas\ntable = pandas.DataFrame({'words': [words.tolist() for words, _ in pairs]})",
        "for start in range(0, 154, 12):\n"
        "    net(pad_sequence([torch.tensor(row) for row in table.words[start : start + 12]], True))",
        "sort",
    ),
    "ready batches": ("train = [pad(pairs[start : start + 12]) for start in range(0, 154, 12)]", LOOP, "bucket"),
}


@pytest.mark.parametrize(("setup", "cell", "option"), CELLS.values(), ids=CELLS)
def test_the_promise_is_kept_with_the_same_rows(notebook, setup, cell, option):
    notebook.run(TAGGER, setup)
    before = notebook.profile(cell)
    code = notebook.follow(option)
    assert lengths_of(notebook.result) == lengths_of(before)
    assert ("DataLoader" in code) == ("DataLoader" in setup + cell)


def test_a_new_loader_keeps_its_rows_and_settings_and_shuffles_each_epoch(notebook):
    some = "sampler=data.SubsetRandomSampler(range(50, 100)), drop_last=True, num_workers=1, timeout=77"
    notebook.run(TAGGER, f"train = data.DataLoader(pairs, 12, collate_fn=pad, {some})")
    notebook.profile(LOOP)
    notebook.run(*[notebook.code(Change("bucketed"))] * 2)
    loader = notebook.names["train"]
    assert (loader.num_workers, loader.timeout, loader.collate_fn) == (1, 77, notebook.names["pad"])
    first, second = list(loader.batch_sampler), list(loader.batch_sampler)
    assert first != second
    assert list(map(len, first)) == [12] * 4
    assert [len(words) for words, _ in loader.dataset] == notebook.names["sizes"][50:100]


def alone_and_together(notebook, call, left=False):
    """Each row's scores from a batch, which only packing makes those of the row alone."""
    notebook.run(f"x, y, n = pad(pairs[:5], 48)\n{LEFT if left else ''}\nscores = {call}")
    for (words, _), scores in zip(notebook.names["pairs"], notebook.names["scores"], strict=False):
        real = scores[-len(words) :] if left else scores[: len(words)]
        net = notebook.names["net"]
        torch.testing.assert_close(real, net.head(torch.nn.LSTM.forward(net.lstm, net.embed.weight[words])[0]))


LEFT = "x = torch.stack([row.roll(48 - int(size)) for row, size in zip(x, n)])"
FEATURES = "net.lstm(net.embed.weight[x] + torch.randn(*x.shape, 6) * (x == 0)[..., None])"


@pytest.mark.parametrize(
    ("call", "left", "flags"),
    [
        ("net(x, n)", False, ""),
        ("net(x, mask=x != 0)", True, ""),
        ("net.head(net.lstm(net.embed(x))[0])", False, ""),
        (f"net.head({FEATURES}[0])", False, "--lengths n"),
    ],
    ids=["lengths", "mask on the left", "pad id of a layer before", "a variable"],
)
def test_packing_gives_each_row_its_results_alone(notebook, call, left, flags):
    notebook.run(TAGGER)
    notebook.profile(
        f"for start in (0, 9):\n    x, y, n = pad(pairs[start:][:9], 48)\n    {LEFT if left else ''}\n    {call}", flags
    )
    after = notebook.apply(variant=Variant.ACCELERATED)
    (lstm,) = (layer for layer in after.layers if layer.recurrent)
    assert (lstm.packed, lstm.accelerated, lstm.forward.waste) == (True, True, 0)
    assert not after.leak_check.leaks
    assert bool(after.leak_check.unchecked) == bool(flags)
    alone_and_together(notebook, call, left)


def test_the_next_profile_reruns_the_packed_model_and_blames_no_other(notebook):
    small = LOADER.replace("pairs, 12, shuffle=True", "pairs[:24], 12")
    notebook.run(TAGGER, small)
    notebook.profile(LOOP, flags="")
    assert notebook.names["run"].leaks()
    code = notebook.code(Change(variant=Variant.PACKED))
    after = notebook.paste(code)
    assert notebook.names["run"].leaks() == ()
    assert next(option for option in verdict(after).options if option.name == "bucket").waste < after.forward.waste
    notebook.run("del pack_input.in_reruns, pad_output.in_reruns")
    notebook.profile(LOOP, flags="")
    assert notebook.names["run"].leaks() is None


def test_a_packed_model_can_be_saved_copied_and_called_without_lengths(notebook):
    notebook.run(TAGGER, "x, y, n = pad(pairs[:5])")
    notebook.profile("dense = net(x, n)")
    notebook.run(*[notebook.code(Change(variant=Variant.PACKED))] * 2)
    notebook.run("import copy\ntorch.save(net, 'net.pt')\nscores = net(x, n), copy.deepcopy(net)(x, n), net(x)")
    packed, copied, without = notebook.names["scores"]
    assert torch.equal(packed, copied)
    assert torch.equal(without, notebook.names["dense"])
    assert not torch.allclose(packed, without)


def test_unpacking_undoes_packing(notebook):
    notebook.run(TAGGER, LOADER.replace("pairs, 12, shuffle=True", "pairs[:24], 12"))
    dense = notebook.profile(LOOP).forward.macs
    assert notebook.apply(variant=Variant.PACKED).forward.macs < 0.7 * dense
    assert notebook.apply(variant=Variant.DENSE).forward.macs == dense


def test_several_changes_at_once(notebook):
    notebook.run(TAGGER, WIDE)
    notebook.profile(LOOP)
    threads = torch.get_num_threads()
    try:
        after = notebook.apply(
            batching="sorted", batch_size=77, max_length=9, threads=threads + 1, frozen=("net.lstm",)
        )
        assert torch.get_num_threads() == threads + 1
    finally:
        torch.set_num_threads(threads)
    cut = sorted(min(size, 9) for size in notebook.names["sizes"])
    assert [(batch.lengths, batch.width) for batch in after.batches] == [
        (tuple(cut[:77]), cut[76]),
        (tuple(cut[77:]), 9),
    ]
    assert [name for name, weight in notebook.names["net"].named_parameters() if weight.requires_grad] == [
        "embed.weight",
        "head.weight",
        "head.bias",
    ]


def test_validation_loses_its_gradients_and_training_keeps_them(notebook):
    notebook.run(TAGGER, "x, y, n = pad(pairs[:5])")
    notebook.profile("learn(net.train()(x), y)\nscores = net.eval()(x)")
    assert notebook.names["scores"].requires_grad
    assert notebook.apply(no_grad=True).backward.macs
    assert not notebook.names["scores"].requires_grad
    assert torch.is_grad_enabled()
    notebook.profile("net.eval()(x)")
    assert notebook.code(Change(no_grad=True)) is None


@pytest.mark.parametrize(
    ("setup", "cell", "change"),
    [
        (WIDE, "for x, y, n in train:\n    net(x, mask=torch.arange(48) < n[:, None])", Change("random")),
        (
            LOADER.replace("pairs", "pairs[:24]"),
            "for x, y, n in train:\n    net(x).view(12, -1)",
            Change(batch_size=24),
        ),
        (
            "train = data.DataLoader(pairs[:3])",
            "for x, y in train:\n    net(x, torch.tensor([x.size(1)]))",
            Change(batch_size=8),
        ),
        (LOADER.replace("shuffle=True", "sampler=data.WeightedRandomSampler(sizes, 24)"), LOOP, Change("bucketed")),
    ],
    ids=["a width in the loop", "a batch size in the loop", "no way to pad", "a weighted draw"],
)
def test_there_is_no_code_for_what_would_raise_or_draw_other_rows(notebook, setup, cell, change):
    notebook.run(TAGGER, setup)
    notebook.profile(cell)
    assert notebook.code(change) is None
    assert notebook.code(Change(threads=1)) is not None


def test_every_option_of_a_loop_that_is_not_understood_runs_without_made_up_names(notebook):
    notebook.run(TAGGER, "def stream():\n    yield from (pad(pairs[start:][:12], 48) for start in range(0, 96, 12))")
    result = notebook.profile("for batch in stream():\n    learn(net(*batch[::2]), batch[1])")
    codes = {option.name: option.code for option in verdict(result).options}
    notebook.run(codes["bucket"], "groups = grouped_by_length(pairs, lambda pair: len(pair[0]))")
    widths = [len(group) * max(len(words) for words, _ in group) for group in notebook.names["groups"]]
    assert sum(notebook.names["sizes"]) > 0.8 * sum(widths)
    assert "DataLoader" not in "".join(codes.values())


def test_the_code_for_time_outside_the_model(notebook, capsys):
    notebook.run(TAGGER, "train = data.DataLoader(data.Subset(pairs, range(48)), 12, True, collate_fn=pad)")
    before = notebook.profile(LOOP)
    loader, fuse, accumulate, trace = (
        outside_code(before, Setting(), name) for name in ("loader", "optimizer", "accumulate", "outside")
    )
    assert lengths_of(notebook.paste(f"{loader}\n{fuse}")) == lengths_of(before)
    adam = notebook.names["adam"]
    assert (type(notebook.names["train"].dataset), adam.param_groups[0]["fused"]) == (list, True)
    notebook.run(*[f"net(x).sum().backward()\n{accumulate}"] * 7, trace)
    assert {int(state["step"]) for state in adam.state.values()} == {4 + 4 + 1}
    assert "function calls" in capsys.readouterr().out
