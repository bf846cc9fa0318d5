"""Pasted code keeps rows with their labels, says how to restore their order, and is withheld where it would raise."""

import pytest

from jupyter_rnnprof.advice.snippets import code_for
from jupyter_rnnprof.predict.observed import Setting
from jupyter_rnnprof.results.change import Change
from jupyter_rnnprof.results.variant import Variant
from tests.advice.snippets.test_own_loop import TAGGER

FEW = """
xs, ys = [words for words, _ in pairs[:20]], torch.arange(20)
pad_words = lambda rows: pad_sequence(rows, True)
train = data.DataLoader(xs, 4, collate_fn=pad_words)
ready, labels = list(train), ys.split(4)

def labels_at(start):
    return ys[start : start + 4]
"""
SLICES = "for i in range(0, 20, 4):\n    net(pad_words(xs[i : i + 4])).sum().backward()\n    "


def test_rows_are_not_reordered_without_their_labels(notebook):
    notebook.run(TAGGER, FEW)
    for cell in (
        f"{SLICES}y = [ys[i + k] for k in range(4)]",
        f"{SLICES}y = labels_at(i)",
        f"{SLICES}y = labels[i // 4]",
        "for x, y in zip(ready, labels):\n    net(x).sum().backward()",
        "for x, y in zip(train, labels):\n    net(x).sum().backward()",
    ):
        notebook.profile(cell)
        code = notebook.code(Change("bucketed"))
        assert code is None or "def grouped_by_length" in code, cell
    notebook.profile(f"{SLICES}y = ys[i : i + 4]")
    assert "ys = ys[new_order]" in notebook.code(Change("bucketed"))


@pytest.mark.parametrize(("batches", "policy"), [("train", "sorted"), ("train", "bucketed"), ("ready", "sorted")])
def test_the_results_of_inference_can_be_put_back_in_order(notebook, batches, policy):
    notebook.run(TAGGER, FEW)
    notebook.profile(f"results = []\nfor x in {batches}:\n    net(x)\n    results += x.sum(1).tolist()")
    before, code = notebook.names["results"], notebook.code(Change(policy))
    notebook.run(code, code, notebook.cell, notebook.cell, f"restored = {code.splitlines()[-1].removeprefix('# ')}")
    assert notebook.names["restored"] == before != notebook.names["results"]


PACKING = (
    "for x in train:\n    net.lstm(pack_padded_sequence(net.embed(x), (x != 0).sum(1), True))[1][0].sum().backward()"
)


@pytest.mark.parametrize(
    ("setup", "cell", "change"),
    [
        ("xs.sort(key=len, reverse=True)", PACKING, Change("bucketed")),
        ("", "h = None\nfor x in train:\n    _, h = net.lstm(net.embed(x), h)", Change(batch_size=8)),
        (
            "cycle = torch.optim.lr_scheduler.OneCycleLR(adam, 0.1, len(train))",
            "for x in train:\n    net(x).sum().backward()",
            Change("token-budget", max_tokens=40),
        ),
    ],
    ids=["rows sorted for packing", "a carried state", "a schedule of so many steps"],
)
def test_there_is_no_code_that_would_make_the_loop_raise(notebook, setup, cell, change):
    notebook.run(TAGGER, FEW, setup)
    notebook.profile(cell)
    assert notebook.code(change) is None


def test_gradients_that_the_cell_reads_are_not_called_unused(notebook):
    clip = "def clip():\n    nn.utils.clip_grad_norm_(net.parameters(), 1)"
    notebook.run(TAGGER, FEW, clip, "adam = torch.optim.SGD(net.head.parameters())")
    cell = "for x in ready[:1]:\n    net(x).sum().backward()\n    adam.step()\n    "
    assert notebook.profile(cell).loop.unstepped
    assert not notebook.profile(f"{cell}clip()").loop.unstepped
    assert not notebook.profile(f"{cell}net.embed.weight.data -= net.embed.weight.grad").loop.unstepped


def test_code_is_never_empty_and_begins_with_where_it_goes(notebook):
    notebook.run(TAGGER, FEW)
    result = notebook.profile(SLICES)
    assert "32" in code_for(result, Setting(), Change(batch_size=32))
    assert notebook.code(Change(variant=Variant.DENSE)) is None
    placed, rest = notebook.code(Change("bucketed", threads=1)).split("# Run the rest in a new cell:")
    assert placed.startswith("# Put this in the profiled code")
    assert "set_num_threads" in rest
