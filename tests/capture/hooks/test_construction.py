"""Building a model is no part of its cost."""

import torch
from torch import nn
from torch.nn.utils import parametrizations

import jupyter_rnnprof as rp

X = torch.ones(3, 4)


class Built(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 5)
        nn.init.orthogonal_(self.first.weight)
        self.register_buffer("table", X @ X.T)
        trial = self.first(X)
        trial.sum().backward()
        self.last = parametrizations.weight_norm(nn.Linear(trial.size(1), 2))

    def forward(self, x):
        return self.last(self.first(x))


def test_a_constructors_products_and_calls_are_neither_counted_nor_steps():
    with rp.profile(steps=1, rerun=False) as run:
        model = Built()
        model(X)
    assert (run.forward.macs, run.backward.macs, run.uncounted) == (3 * (4 * 5 + 5 * 2), 0, {})
    assert run.layers[0].name == "model"
    assert {layer.calls for layer in run.layers} == {1}


def test_nor_are_those_of_initialising_a_model_afterwards():
    with rp.profile() as run:
        layer = nn.Linear(4, 4)
        nn.init.orthogonal_(layer.weight)
        layer.apply(lambda part: part.weight.data.copy_(X.T @ X))
        parametrizations.spectral_norm(layer)
    assert (run.layers, run.uncounted) == ((), {})


def test_the_constructor_of_anything_else_is_counted():
    class Features:
        def __init__(self, model):
            self.values = model(X)

    with rp.profile(rerun=False) as run:
        Features(nn.Linear(4, 5))
    assert run.forward.macs == 3 * 4 * 5


def test_so_is_a_profile_inside_a_constructor():
    class Measured(nn.Module):
        def __init__(self):
            super().__init__()
            with rp.profile(rerun=False) as self.run:
                Built()(X)

    assert Measured().run.forward.macs == 3 * (4 * 5 + 5 * 2)
