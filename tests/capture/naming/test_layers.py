"""Layers go by the names that their user knows."""

import pytest
import torch
from torch import nn

import jupyter_rnnprof as rp
from tests.profiling import (
    CLASSES,
    FEATURES,
    HEAD_MACS,
    HIDDEN,
    LSTM_MACS,
    ROWS,
    WIDTH,
    WORDS,
    Dense,
    Tagger,
    by_name,
    floats,
    ids,
    profiled,
)


def names(run):
    return [layer.name for layer in run.layers]


def test_calls_parameters_and_shapes():
    tagger = Tagger()
    with rp.profile() as run:
        tagger(ids())
        tagger(ids())
    assert names(run) == ["tagger", "tagger.embed", "tagger.drop", "tagger.rnn", "tagger.head"]
    head = by_name(run)["tagger.head"]
    assert (head.kind, head.calls, head.parameters) == ("Linear", 2, HEAD_MACS + CLASSES)
    assert (head.input_shape, head.output_shape) == ((ROWS, WIDTH, HIDDEN), (ROWS, WIDTH, CLASSES))
    assert sum(layer.parameters for layer in run.layers) == sum(weight.numel() for weight in tagger.parameters())
    assert (run.layers[0].forward.macs, run.layers[0].total_macs) == (0, run.forward.macs)


def test_a_part_called_on_its_own_keeps_its_models_name():
    net = Tagger()
    with rp.profile() as run:
        net.rnn(floats())
        net.head.forward(torch.randn(3, HIDDEN))
    assert names(run) == ["net.rnn", "net.head"]
    assert all(layer.calls == 1 and layer.seconds > 0 for layer in run.layers)


def test_models_in_containers_and_with_no_name():
    models = {"fast": Dense()}
    with rp.profile() as run:
        models["fast"](floats())
        for _ in range(3):
            nn.Linear(FEATURES, 2)(floats())
            nn.ReLU()(floats())
    assert names(run) == ["models['fast']", "models['fast'].rnn", "Linear", "ReLU"]
    assert run.layers[2].calls == run.layers[3].calls == 3


def test_a_tied_head_is_not_charged_to_the_embedding():
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(WORDS, FEATURES)

        def forward(self, tokens):
            return self.embed(tokens) @ self.embed.weight.T

    assert [layer.forward.macs for layer in profiled(Tied(), ids()).layers] == [ROWS * WIDTH * WORDS * FEATURES, 0]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("scripted", [False, True])
def test_quantised_layers_have_names_and_parameters(scripted):
    plain = nn.Sequential(Dense(), nn.Linear(HIDDEN, CLASSES))
    model = torch.ao.quantization.quantize_dynamic(plain, {nn.LSTM, nn.Linear})
    layers = by_name(profiled(torch.jit.trace(model, floats()) if scripted else model, floats()))
    assert layers["model.0.rnn"].forward.macs == ROWS * WIDTH * LSTM_MACS
    assert layers["model.0.rnn"].parameters == LSTM_MACS + 8 * HIDDEN
    assert layers["model.1"].parameters == HEAD_MACS + CLASSES


def test_a_lazy_layer_is_described_once_it_has_weights():
    (layer,) = profiled(nn.LazyLinear(3), floats()).layers
    assert (layer.kind, layer.parameters, layer.formula) == ("Linear", FEATURES * 3 + 3, f"{FEATURES * 3}*B*T")


def test_a_cell_with_no_model_has_no_layers_and_no_waste():
    with rp.profile() as run:
        torch.ones(3).sum()
    assert (run.layers, run.forward.macs, run.forward.useful_macs) == ((), 0, None)


def test_nameless_wrappers_around_each_other_are_one_layer():
    class Call(nn.Module):
        def forward(self, x, depth):
            return Call()(x, depth - 1) if depth else x @ x.T

    with rp.profile(rerun=False) as run:
        Call()(torch.ones(2, 3), 3)
    assert [(layer.name, layer.total_macs) for layer in run.layers] == [("Call", 2 * 3 * 2)]
