"""Batches, layers and comparisons that the tests of the faster kernels share."""

import copy
from contextlib import contextmanager

import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import jupyter_rnnprof as rp
from jupyter_rnnprof.speedup import library
from jupyter_rnnprof.speedup.kernel import plan

LENGTHS = [17, 40, 1, 23, 40, 5, 31]
assert isinstance(library.LOADED, library.Library), f"Run jupyter_rnnprof/speedup/build.py: {library.LOADED}"
INSTRUCTION_SETS = library.LOADED.supported
LAYERS = {
    "lstm": (nn.LSTM, {}),
    "gru": (nn.GRU, {}),
    "tanh": (nn.RNN, {}),
    "relu": (nn.RNN, {"nonlinearity": "relu"}),
}


@contextmanager
def on_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def ragged(width=6, lengths=LENGTHS, dtype=torch.float32, requires_grad=True, seed=0):
    generator = torch.Generator().manual_seed(seed)
    rows = [torch.randn(length, width, dtype=dtype, generator=generator) for length in lengths]
    packed = pack_sequence(rows, enforce_sorted=False)
    packed.data.requires_grad_(requires_grad)
    return packed


def twins(kind, *args, **options):
    """A stock layer and an accelerated one with equal weights."""
    torch.manual_seed(0)
    stock = kind(*args, **options)
    return stock, rp.accelerate(copy.deepcopy(stock))


def initial_states(layer, batch, requires_grad=True):
    rows = (layer.num_layers * (1 + layer.bidirectional), batch)
    widths = [layer.proj_size or layer.hidden_size, *[layer.hidden_size] * isinstance(layer, nn.LSTM)]
    dtype = next(layer.parameters()).dtype
    states = tuple(torch.randn(*rows, width, dtype=dtype, requires_grad=requires_grad) for width in widths)
    return states if len(states) == 2 else states[0]


def as_list(states):
    return [] if states is None else list(states) if isinstance(states, tuple) else [states]


def results(layer, packed, hx=None):
    out, final = layer(packed, hx)
    return [out.data, *as_list(final)]


def results_and_gradients(layer, packed, hx=None, used=slice(None)):
    outputs = results(layer, packed, hx)
    generator = torch.Generator().manual_seed(1)
    loss = sum((out * torch.randn(out.shape, dtype=out.dtype, generator=generator)).sum() for out in outputs[used])
    sources = [tensor for tensor in (packed.data, *as_list(hx), *layer.parameters()) if tensor.requires_grad]
    return [*outputs, *torch.autograd.grad(loss, sources)]


def plan_of(layer, packed, hx=None):
    if hx is None:
        with torch.random.fork_rng():
            hx = initial_states(layer, int(packed.batch_sizes[0]), requires_grad=False)
    options = (layer.bias, layer.num_layers, layer.dropout, layer.training, layer.bidirectional)
    return plan(layer.mode, packed.data, packed.batch_sizes, hx, layer._flat_weights, *options)


def assert_same(actual, expected):
    """Equal to 1e-5 of each tensor's largest value (1e-12 in float64), with NaN and infinity in the same places."""
    for ours, theirs in zip(actual, expected, strict=True):
        scale = theirs.detach().nan_to_num(0, 0, 0).abs().max().item()
        tolerance = 1e-12 if theirs.dtype == torch.float64 else 1e-5
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance * scale, equal_nan=True)
