"""A frozen TorchScript layer has the DeepSpeed figure of its closed form, though it shows only its products."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import jupyter_rnnprof as rp
from tests.profiling import FEATURES, HIDDEN, LENGTHS, POSITIONS, ROWS, WIDTH, floats

pytestmark = pytest.mark.filterwarnings("ignore")


class Packed(nn.Module):
    def __init__(self, rnn):
        super().__init__()
        self.rnn = rnn

    def forward(self, x, lengths):
        return self.rnn(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))[0].data


class Padded(Packed):
    def forward(self, x, lengths):
        return self.rnn(x)[0]


class OneTurn(Packed):
    def forward(self, x, lengths):
        return self.rnn(x[:, 0])[0]


def flops(call):
    with torch.no_grad(), rp.profile(rerun=False) as run:
        for _ in range(3):  # TorchScript optimises the graph after the first calls.
            call(floats(), torch.tensor(LENGTHS))
    assert run._result.failure is None
    return run.flops("deepspeed") / 3


@pytest.mark.parametrize(("kind", "gates", "extra"), [("LSTM", 4, 10), ("GRU", 3, 7), ("RNN", 1, 1)])
@pytest.mark.parametrize(("wrap", "positions"), [(Packed, POSITIONS), (Padded, ROWS * WIDTH), (OneTurn, ROWS)])
def test_each_kind(wrap, positions, kind, gates, extra):
    model = wrap(getattr(nn, kind + "Cell" * (wrap is OneTurn))(FEATURES, HIDDEN)).eval()
    if kind == "RNN" and wrap is not OneTurn:
        compiled = torch.jit.trace(model, (floats(), torch.tensor(LENGTHS)))
    else:
        compiled = torch.jit.script(model)
    frozen = torch.jit.freeze(compiled)
    expected = positions * (2 * gates * HIDDEN * (FEATURES + HIDDEN) + extra * HIDDEN)
    assert flops(frozen) == flops(frozen.forward) == expected


@pytest.mark.parametrize("options", [{"bias": False}, {"proj_size": 3}, {"num_layers": 2, "bidirectional": True}])
def test_a_saved_lstm_with_options_has_the_eager_figure(options, tmp_path):
    model = Packed(nn.LSTM(FEATURES, HIDDEN, **options)).eval()
    torch.jit.freeze(torch.jit.script(model)).save(tmp_path / "model.pt")
    assert flops(torch.jit.load(tmp_path / "model.pt")) == flops(model)


def test_a_scripted_function_on_a_layers_weights_has_the_eager_figure():
    @torch.jit.script
    def on_packed(data, sizes, state, weights: list[torch.Tensor]):
        return torch.lstm(data, sizes, [state, state], weights, True, 1, 0.0, False, False)[0]

    def call(x, lengths):
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return on_packed(packed.data, packed.batch_sizes, torch.zeros(1, ROWS, HIDDEN), list(model.parameters()))

    model = Packed(nn.LSTM(FEATURES, HIDDEN))
    assert flops(call) == flops(model)


def test_a_note_says_when_autocast_hides_the_weights():
    frozen = torch.jit.freeze(torch.jit.script(Packed(nn.LSTM(FEATURES, HIDDEN)).eval()))
    with torch.no_grad(), torch.autocast("cpu"), rp.profile(rerun=False) as run:
        frozen(floats(), torch.tensor(LENGTHS))
    assert any("DeepSpeed figure is a lower bound" in note for note in run.notes)
