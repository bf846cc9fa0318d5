import contextlib
import dataclasses
import re

import pytest
import torch
from torch import nn

from jupyter_rnnprof.benchmark.compare import compare
from jupyter_rnnprof.benchmark.layer_workload import LayerCopy
from jupyter_rnnprof.benchmark.packed_backward import GradientCost
from jupyter_rnnprof.capture.ledger.recurrent_calls import RecurrentCall
from tests.benchmark.machine import Clock, call_of, layer_of

LENGTHS = [2, 10, 3, 5]  # Half of the 40 positions are padding.


def real_positions(seconds):
    return lambda lengths, width: seconds * sum(lengths)


def all_positions(seconds):
    return lambda lengths, width: seconds * len(lengths) * width


@pytest.fixture
def clock(monkeypatch):
    clock = Clock(monkeypatch)
    clock.price_layers(packed=real_positions(1e-3), dense=all_positions(1e-3))
    return clock


def compared(monkeypatch, layers, budget=3.0, noise=0.0, **costs):
    Clock(monkeypatch, noise).price_layers(**costs)
    return compare(layers, budget)


def test_the_figures_cover_all_of_the_runs_calls(clock):
    found = compare([layer_of(nn.LSTM(3, 4), LENGTHS, [4, 4, 1, 1], count=10, written="packed")])
    assert found.seconds == pytest.approx({"packed": 5 * 0.030, "dense": 5 * 0.056})
    assert found.macs == {"packed": 150 * 4 * 4 * 7, "dense": 280 * 4 * 4 * 7}
    assert found.steps_per_second["packed"] == pytest.approx(1000)
    assert (found.real_steps, found.written, found.winner, found.extrapolated) == (150, "packed", "packed", ())
    assert all(low < found.seconds[variant] < high for variant, (low, high) in found.spread.items())
    assert "forward only" in found.method
    assert "all 10 calls" in found.method
    assert clock.now <= 3


def test_a_win_is_put_down_to_the_padding(clock):
    assert compare([layer_of(nn.GRU(3, 4), LENGTHS)]).verdict == (
        "Packing is 2.0× faster here, because it skips the 50% of the FLOPs that go on padding; "
        "dense gives different final states."
    )


def test_overlapping_intervals_are_no_clear_difference(monkeypatch):
    layers = [layer_of(nn.GRU(3, 4), LENGTHS)]
    found = compared(monkeypatch, layers, noise=0.5, packed=real_positions(2.1e-3), dense=all_positions(1e-3))
    assert found.winner is None
    assert "no clear difference" in found.verdict


@pytest.mark.parametrize(
    ("module", "backward", "reason"),
    [
        (nn.GRU(3, 4), False, "products of varying size"),
        (nn.LSTM(3, 4).double(), False, "products of varying size"),
        (nn.LSTM(3, 4), False, "oneDNN" if torch.backends.mkldnn.is_available() else "products of varying size"),
        (nn.GRU(3, 4), True, "a gradient for the whole batch at every position"),
    ],
)
def test_a_loss_gets_only_a_reason_that_is_true_of_that_layer(monkeypatch, module, backward, reason):
    monkeypatch.setattr(GradientCost, "seconds", lambda self, size: 3e-6 * size)
    layers = [layer_of(module, LENGTHS, backward=backward)]
    found = compared(monkeypatch, layers, packed=real_positions(1.8e-3), dense=all_positions(1e-4))
    assert found.verdict.startswith("Packing is 9.0× slower here, because")
    assert reason in found.verdict
    assert (found.winner, found.backward, "backward" in found.verdict) == ("dense", backward, backward)


def test_accelerate_is_the_third_variant_and_layers_it_leaves_alone_keep_their_packed_time(monkeypatch):
    Clock(monkeypatch).price_layers(
        packed=real_positions(1e-3), dense=all_positions(1e-3), accelerated=real_positions(2e-4)
    )
    monkeypatch.setattr(LayerCopy, "accelerates", lambda copy, batch: copy.layer.mode == "LSTM")
    found = compare([layer_of(nn.LSTM(3, 4), LENGTHS), layer_of(nn.GRU(3, 4), LENGTHS, name="top")])
    assert found.seconds == pytest.approx({"packed": 0.04, "dense": 0.08, "accelerated": 0.024})
    assert "rp.accelerate is 1.67× faster than the better of the two" in found.verdict


def test_an_extrapolated_ratio_is_given_as_a_bound_with_the_size_timed(monkeypatch):
    clock = Clock(monkeypatch)
    clock.price_layers(packed=real_positions(0.02), dense=all_positions(1e-4))
    found = compare([layer_of(nn.GRU(1, 1), [1000, 500])], budget=3)
    bound = re.match(
        r"Packing is at least (\d+)× slower here \(about 1[45]\d×, .* \d+ of 1,000 positions\)", found.verdict
    )
    assert 30 < int(bound[1]) < 150
    assert found.extrapolated == ("packed",)
    assert re.search(r"scaled up: packed on \d+ of 1,000 positions", found.notes[0])
    assert clock.now <= 3.2


def test_a_layer_too_slow_for_any_batch_is_reported(monkeypatch):
    found = compared(
        monkeypatch, [layer_of(nn.GRU(3, 4), LENGTHS)], 1, packed=real_positions(0.3), dense=all_positions(0.3)
    )
    assert found.seconds == {}
    assert "could not be timed in a budget of 1 s" in found.verdict


def test_many_equal_layers_are_timed_once(clock):
    module = nn.GRU(3, 4)
    found = compare([layer_of(module, LENGTHS, name=f"rnn{index}") for index in range(500)])
    assert found.seconds["dense"] == pytest.approx(500 * 0.04)
    assert found.real_steps == 20
    assert clock.now <= 3


def test_the_smallest_of_many_different_layers_are_left_out_by_name(clock):
    found = compare([layer_of(nn.RNN(1, size), LENGTHS, name=f"rnn{size}") for size in range(1, 60)], budget=1)
    assert found.seconds["dense"] / found.seconds["packed"] == pytest.approx(2, rel=0.3)
    assert any(re.fullmatch(r"Left out, as the budget ran out: rnn.* and \d+ more\.", note) for note in found.notes)
    assert clock.now <= 1.2


@pytest.mark.parametrize(
    ("layers", "answer"),
    [
        ([], "No RNN, GRU or LSTM layer ran"),
        ([layer_of(nn.GRU(3, 4), RecurrentCall(4, 10, None))], "lengths are unknown"),
        ([layer_of(nn.GRU(3, 4, device="meta"), LENGTHS)], "meta device"),
        ([dataclasses.replace(layer_of(nn.GRU(3, 4), LENGTHS), num_layers=2)], "rnn could not be run"),
    ],
)
def test_what_cannot_be_timed_gets_a_reason_and_no_figure(layers, answer):
    found = compare(layers)
    assert answer in found.verdict
    assert (found.seconds, found.winner, found.output_difference, found.flop_ratio) == ({}, None, None, None)


def test_batches_without_padding_are_said_to_have_none(monkeypatch):
    layers = [layer_of(nn.LSTM(3, 4, bidirectional=True), [6, 6])]
    found = compared(monkeypatch, layers, packed=real_positions(1.5e-3), dense=all_positions(1e-3))
    assert found.verdict == (
        "Packing is 1.50× slower here, because these batches have no padding to skip, and packing and unpacking take "
        "time."
    )
    assert (found.flop_ratio, found.output_difference, found.state_difference) == (1, 0, 0)


def test_unknown_calls_and_empty_rows_earn_no_real_positions(clock):
    known = layer_of(nn.GRU(3, 4), call_of([0, 5], width=8), RecurrentCall(2, 8, None))
    found = compare([known, layer_of(nn.GRU(3, 4), RecurrentCall(2, 8, None), name="other")])
    assert (found.real_steps, found.seconds["dense"]) == (5, pytest.approx(0.016))
    assert all(text in " ".join(found.notes) for text in ("unknown: other", "Calls whose", "Empty rows"))


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
def test_backward_runs_in_any_mode_and_leaves_the_captured_tensors_alone(monkeypatch, mode):
    module, values = nn.LSTM(3, 4, 2, dropout=0.5, bidirectional=True), torch.randn(10, 4, 3)
    layer = layer_of(module, call_of(LENGTHS, values=values), backward=True)
    before = [tensor.clone() for tensor in (values, *module.parameters())]
    copies = []
    monkeypatch.setattr(
        LayerCopy, "inputs", lambda copy, batch, own=LayerCopy.inputs: copies.append(copy) or own(copy, batch)
    )
    with mode():
        found = compared(monkeypatch, [layer], **dict.fromkeys(["packed", "dense", "accelerated"], all_positions(4e-3)))
    assert len(found.seconds) == 3
    assert all(weight.grad is not None for weight in copies[0].module.parameters())
    assert all(map(torch.equal, before, (values, *module.parameters())))
    assert all(weight.grad is None for weight in (*module.parameters(), *layer.weights))


def test_weights_made_in_inference_mode_and_autocast_are_rerun(clock):
    with torch.inference_mode():
        layer = dataclasses.replace(layer_of(nn.GRU(3, 4), LENGTHS), autocast=torch.bfloat16)
    assert compare([layer]).winner == "packed"


def test_progress_rises_to_one(clock):
    seen = []
    compare([layer_of(nn.GRU(3, 4), LENGTHS)], 1, seen.append)
    assert seen == sorted(seen)
    assert 10 < len(seen) <= 51
    assert seen[-1] == 1


def test_the_text_gives_each_figure_and_the_size_of_the_difference(clock):
    text = str(compare([layer_of(nn.GRU(3, 4, bidirectional=True), LENGTHS)]))
    assert "0.02 s (0.0194 to 0.0206), 1,000 real positions/s, measured" in text
    assert "2.0× the FLOPs" in text
    assert re.search(r"outputs on real positions differ by up to [\d.]+%", text)


def test_a_layer_that_is_already_packed_raises_no_alarm_about_the_dense_ones(clock):
    encoder = layer_of(nn.GRU(3, 4, bidirectional=True), LENGTHS, name="encoder", written="packed")
    found = compare([encoder, layer_of(nn.GRU(3, 16), LENGTHS, name="decoder")])
    assert (found.written, found.output_difference) == ("dense", 0.0)
    assert any("Some layers ran packed and some dense" in note for note in found.notes)
