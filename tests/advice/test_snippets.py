"""The verdict's lines of code run, and do what the option says."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from jupyter_rnnprof.advice.verdict import verdict
from jupyter_rnnprof.results.timing import Timing
from tests.predict.made_up import Clock, shuffled, tagger

BATCHES = shuffled(20, 8)
ROWS = [length for batch in BATCHES for length in batch]
RATES = {"packed": (0, 1e-5, 4e-4), "dense": (1e-4, 0, 0), "accelerated": (0, 2e-6, 1e-4)}
DENSE = tagger(BATCHES, calibration=Clock("dense", RATES))
PACKED = tagger(BATCHES, packed=True, calibration=Clock("packed", RATES))


def collate(rows):
    return pad_sequence(rows, batch_first=True), torch.tensor([len(row) for row in rows])


def run(result, name, batch_first=True, **names):
    """The option, and the names after its code has run among a user's."""
    torch.manual_seed(0)
    dataset = [torch.randn(length, 3) for length in ROWS]
    x, lengths = collate(dataset[:8])
    net = nn.ModuleDict({"rnn": nn.LSTM(3, 4, batch_first=batch_first, bidirectional=result is not PACKED)})
    names = {
        "dataset": dataset,
        "row_lengths": ROWS,
        "collate": collate,
        "net": net,
        "rnn": net.rnn,
        "x": x if batch_first else x.transpose(0, 1),
        "lengths": lengths,
    } | names
    option = next(option for option in verdict(result).options if option.name == name)
    exec(option.code, names)
    return option, names


@pytest.mark.parametrize("name", ["bucket", "sort", "token-budget"])
def test_a_new_loader_has_every_row_and_reaches_the_flop_ceiling(name):
    option, names = run(DENSE, name)
    batches = list(names["loader"])
    assert sorted(n for _, lengths in batches for n in lengths.tolist()) == sorted(ROWS)
    before, after = sum(8 * max(batch) for batch in BATCHES), sum(x.shape[0] * x.shape[1] for x, _ in batches)
    assert option.flop_ceiling == pytest.approx(before / after)


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize(("result", "name"), [(DENSE, "pack"), (DENSE, "accelerate"), (PACKED, "unpack")])
def test_each_variant_gives_every_row_its_output_alone(result, name, batch_first):
    _, names = run(result, name, batch_first)
    out = names["out"] if batch_first else names["out"].transpose(0, 1)
    for index, row in enumerate(names["dataset"][:8]):
        alone, (final, _) = names["rnn"](row)
        torch.testing.assert_close(out[index, : len(row)], alone)
        if name == "unpack":
            torch.testing.assert_close(names["last"][index], final[0])


@pytest.mark.parametrize("batch_first", [True, False])
def test_packing_rows_that_are_padded_on_the_left_gives_each_its_output_alone(batch_first):
    rows = [torch.randn(length, 3) for length in (2, 5, 3)]
    x = pad_sequence(rows, batch_first, padding_side="left")
    result = replace(DENSE, batches=tuple(replace(batch, side="left") for batch in DENSE.batches))
    _, names = run(result, "pack", batch_first, x=x, lengths=torch.tensor([2, 5, 3]))
    for row, out in zip(rows, names["out"].unbind(0 if batch_first else 1), strict=True):
        torch.testing.assert_close(out[-len(row) :], names["rnn"](row)[0])


@pytest.mark.parametrize("name", ["accelerate", "bucket+accelerate"])
def test_accelerating_changes_the_users_model(name):
    _, names = run(PACKED, name)
    packed = nn.utils.rnn.pack_sequence(names["dataset"][:8], enforce_sorted=False)
    stock = nn.LSTM(3, 4, batch_first=True)
    stock.load_state_dict(names["rnn"].state_dict())
    assert (type(names["rnn"]), vars(names["rnn"]).keys()) != (type(stock), vars(stock).keys())
    torch.testing.assert_close(names["rnn"](packed)[0].data, stock(packed)[0].data)


@pytest.mark.parametrize("side", ["left", "right"])
def test_trimming_keeps_every_real_position(side):
    result = tagger(BATCHES, width=200)
    result = replace(result, batches=tuple(replace(batch, side=side) for batch in result.batches))
    x = pad_sequence([torch.ones(n) for n in (3, 5, 200)], batch_first=True, padding_side=side)[:2]
    _, names = run(result, "trim", x=x, lengths=torch.tensor([3, 5]))
    assert (names["x"].shape, names["x"].sum()) == ((2, 5), 8)


def test_truncating_cuts_where_the_title_says():
    option, names = run(DENSE, "truncate", x=torch.ones(2, 500), lengths=torch.tensor([3, 500]))
    cut = sorted(ROWS)[151]  # 152 of the 160 rows fit.
    assert option.title == f"Truncate to {cut} positions"
    assert (names["x"].shape, names["lengths"].tolist()) == ((2, cut), [3, cut])


def test_the_fixes_outside_the_model(capsys):
    result = replace(DENSE, timing=Timing("host", 10, 1, 1, loading=3, optimizer=2.5, fusable=2.5))
    _, names = run(result, "loader")
    assert sum(len(lengths) for _, lengths in names["loader"]) == len(ROWS)
    weight = torch.ones(1, requires_grad=True)
    fused = run(result, "optimizer", optimizer=torch.optim.SGD([weight], lr=0.25, momentum=0.5))[1]["optimizer"]
    assert [fused.param_groups[0][key] for key in ("fused", "lr", "momentum")] == [True, 0.25, 0.5]
    weight.grad = torch.ones(1)
    for turn, expected in ((3, 1), (4, 0.75)):
        run(replace(result, timing=replace(result.timing, fusable=0)), "accumulate", optimizer=fused, turn=turn)
        assert weight.item() == expected
    run(result, "outside", step=lambda: sorted(ROWS))
    assert "builtins.sorted" in capsys.readouterr().out
