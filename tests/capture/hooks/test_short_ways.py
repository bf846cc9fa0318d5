"""A layer that has run before takes shorter ways through the hooks, which must notice whatever has changed since."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional

import jupyter_rnnprof as rp
from jupyter_rnnprof.support import torch_internals
from tests.profiling import by_name

ROWS, SIZE = 3, 4
MACS = ROWS * SIZE * SIZE


def stack():
    return nn.Sequential(nn.Linear(SIZE, SIZE), nn.LayerNorm(SIZE), nn.Dropout(0.5), nn.Linear(SIZE, SIZE, bias=False))


def batch():
    return torch.randn(ROWS, SIZE)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.stack, self.cell = stack(), nn.GRUCell(SIZE, SIZE)

    def forward(self, x):
        x = self.cell(self.stack(x))[None, None]
        return functional.scaled_dot_product_attention(x, x.detach(), x, is_causal=True)


@pytest.mark.parametrize("inputs", [False, True])
def test_counts_and_results_are_those_of_the_long_way(inputs):
    model, x = Attention(), batch()

    def three_steps():
        torch.manual_seed(1)
        wanted = [model.stack[3].weight] if inputs else list(model.parameters())
        model.zero_grad()
        for _ in range(3):
            model(x).sum().backward(inputs=wanted if inputs else None)
        return [weight.grad for weight in wanted]

    def figures(run):
        return [(one.name, one.calls, one.forward.macs, one.backward.macs, one.output_shape) for one in run.layers]

    with rp.profile(rerun=False) as short:
        gradients = three_steps()
    with torch.overrides.BaseTorchFunctionMode(), rp.profile(rerun=False) as long:  # Another mode bars the short ways.
        three_steps()
    assert figures(short) == figures(long)
    assert short.forward.macs == 3 * (8 * MACS + 2 * ROWS * ROWS * SIZE)
    assert all(map(torch.equal, gradients, three_steps()))


def twice(x, weight, bias=None):
    return x @ weight @ weight


CHANGES = {
    "its own forward": lambda patch, layer: patch.setattr(layer, "forward", lambda x: twice(x, layer.weight)),
    "its class's forward": lambda patch, layer: patch.setattr(
        nn.Linear, "forward", lambda self, x: twice(x, self.weight)
    ),
    "the function": lambda patch, layer: patch.setattr(functional, "linear", twice),
    "a hook": lambda patch, layer: layer.register_forward_hook(lambda _, args, output: output @ layer.weight),
    "a rule": lambda patch, layer: rp.register_rule(nn.Linear)(lambda *_: 2 * MACS),
}


@pytest.mark.usefixtures("own_rules")
@pytest.mark.parametrize("change", CHANGES)
def test_a_layer_that_is_changed_during_the_run_is_counted_as_it_then_is(change, monkeypatch):
    model = stack()
    with rp.profile(rerun=False) as run, torch.no_grad():
        for step in range(4):
            if step == 2:
                CHANGES[change](monkeypatch, model[0])
            model(batch())
    assert run.forward.macs == (12 if "class" in change or change in ("the function", "a rule") else 10) * MACS


def test_a_layer_that_raises_leaves_the_modes_and_the_stack_as_they_were():
    model = stack()
    with rp.profile(rerun=False) as run, torch.no_grad():
        model(batch())
        with pytest.raises(RuntimeError, match="shapes"):
            model(torch.randn(ROWS, SIZE + 1))
        assert (torch_internals.function_depth(), torch_internals.dispatch_depth()) == (1, 1)
        model(batch())
    assert [by_name(run)[name].forward.macs for name in ("model.0", "model.3")] == [2 * MACS] * 2


def test_a_layer_that_the_user_drops_is_not_kept():
    model = stack()
    with rp.profile(rerun=False), torch.no_grad():
        model(batch()), model(batch())
        dropped, model[2] = weakref.ref(model[2]), nn.Identity()
        gc.collect()
        assert dropped() is None
