"""Backward counts only the gradients that are needed."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import jupyter_rnnprof as rp
from jupyter_rnnprof.support import torch_internals
from tests.profiling import (
    CLASSES,
    FEATURES,
    HEAD_MACS,
    HIDDEN,
    LENGTHS,
    LSTM_MACS,
    POSITIONS,
    ROWS,
    WIDTH,
    Tagger,
    by_name,
    floats,
    ids,
    profiled,
)

PADDED = ROWS * WIDTH


def recurrent_backward(steps, gates=4, weights=True, inputs=True, state=False):
    each = gates * HIDDEN * (weights * (FEATURES + HIDDEN) + inputs * FEATURES + HIDDEN)
    return steps * each - (0 if state else ROWS * gates * HIDDEN * HIDDEN)


@pytest.mark.parametrize(("cls", "gates"), [(nn.RNN, 1), (nn.GRU, 3), (nn.LSTM, 4)])
@pytest.mark.parametrize(("weights", "inputs", "state"), [(1, 0, 0), (1, 1, 0), (0, 1, 0), (0, 0, 1), (1, 1, 1)])
def test_a_recurrent_layer_pays_for_what_needs_a_gradient(cls, gates, weights, inputs, state):
    layer = cls(FEATURES, HIDDEN, batch_first=True).requires_grad_(bool(weights))
    h0 = torch.randn(1, ROWS, HIDDEN, requires_grad=bool(state))
    hx = (h0, torch.zeros_like(h0)) if cls is nn.LSTM else h0
    run = profiled(layer, floats().requires_grad_(bool(inputs)), hx, backward=True)
    assert run.backward.macs == recurrent_backward(PADDED, gates, weights, inputs, state)
    assert run.backward.useful_macs == recurrent_backward(POSITIONS, gates, weights, inputs, state)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("packed", [False, True])
def test_torchscript_backward_is_counted_under_each_submodule_after_it_is_optimised(packed):
    class Scriptable(Tagger):
        def forward(self, tokens, lengths):
            x = self.embed(tokens)
            if self.packs:
                output = self.rnn(nn.utils.rnn.pack_padded_sequence(x, lengths, True, False))[0]
                return self.head(nn.utils.rnn.pad_packed_sequence(output, True)[0]).tanh() * 2
            return self.head(self.rnn(x)[0]).tanh() * 2

    eager = Scriptable()
    eager.packs = packed
    model = torch.jit.script(eager)
    with rp.profile() as run:
        for _ in range(4):
            model(ids(), torch.tensor(LENGTHS)).sum().backward()
    layers = by_name(run)
    assert layers["model.rnn"].backward.macs == 4 * recurrent_backward(POSITIONS if packed else PADDED)
    assert layers["model.head"].backward.macs == 4 * 2 * PADDED * HEAD_MACS
    assert (layers["model.rnn"].calls, layers["model.rnn"].packed) == (4, packed)
    assert run.forward.useful_macs == 4 * POSITIONS * (LSTM_MACS + HEAD_MACS)


def test_nothing_is_counted_until_backward_runs_and_only_where_it_reaches():
    used, unused = nn.Linear(FEATURES, 3), nn.Linear(FEATURES, 3)
    assert profiled(used, floats()).backward.macs == 0
    with rp.profile() as run:
        unused(floats())
        loss = torch.relu_(used(floats())).sum()
        loss.backward(retain_graph=True)
        loss.backward()
    assert [layer.backward.macs for layer in run.layers] == [0, 2 * PADDED * FEATURES * 3]


def test_autograd_grad_counts_only_the_way_to_its_inputs():
    model = nn.Sequential(nn.Linear(FEATURES, HIDDEN), nn.Linear(HIDDEN, CLASSES))
    x = floats().requires_grad_()
    with rp.profile() as to_input:
        torch.autograd.grad(model(x).sum(), x)
    with rp.profile() as to_head:
        model(x).sum().backward(inputs=model[1].parameters())
    assert to_input.backward.macs == to_input.forward.macs
    assert to_head.backward.macs == PADDED * HEAD_MACS
    assert model[1].weight.grad is not None


def test_a_second_derivative_is_counted():
    layer, x = nn.Linear(FEATURES, 3), torch.randn(ROWS, FEATURES, requires_grad=True)
    with rp.profile() as run:
        (gradient,) = torch.autograd.grad(layer(x).sum(), x, create_graph=True)
        gradient.pow(2).sum().backward()
    assert run.backward.macs == 2 * run.forward.macs == 2 * ROWS * FEATURES * 3


def test_a_backward_whose_forward_came_before_the_profile():
    model = nn.Sequential(nn.Conv1d(2, 3, 1), nn.Linear(5, 7))
    loss = model(torch.randn(ROWS, 2, 5)).sum()
    with rp.profile() as run:
        loss.backward()
    assert (run.forward.macs, run.backward.macs) == (0, ROWS * (5 * 2 * 3 + 2 * 3 * 5 * 7))


def test_a_custom_function_is_counted_by_what_it_runs():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x)
            return x @ weight

        @staticmethod
        def backward(ctx, gradient):
            return None, torch.einsum("bti,bto->io", ctx.saved_tensors[0], gradient)

    class Custom(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(FEATURES, 3))

        def forward(self, x):
            return Product.apply(x, self.weight)

    (layer,) = profiled(Custom(), floats(), backward=True).layers
    assert layer.forward == layer.backward == type(layer.forward)(PADDED * FEATURES * 3, POSITIONS * FEATURES * 3)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoints_recomputation_is_shown_apart(reentrant):
    class Checkpointed(Tagger):
        def forward(self, tokens):
            return self.head(checkpoint(lambda x: self.rnn(x)[0], self.embed(tokens), use_reentrant=reentrant))

    run = profiled(Checkpointed(), ids(), backward=True)
    rnn = by_name(run)["model.rnn"]
    assert (rnn.calls, rnn.forward.macs, rnn.recomputed_macs) == (1, PADDED * LSTM_MACS, PADDED * LSTM_MACS)
    assert run.backward.macs == recurrent_backward(PADDED) + 2 * PADDED * HEAD_MACS
    assert run.backward.useful_macs == recurrent_backward(POSITIONS) + 2 * POSITIONS * HEAD_MACS
    assert rnn.activation_bytes == 0


@pytest.mark.parametrize(
    ("saved", "again"),
    [((), (1, 1)), (("addmm",), (0, 1)), (("mm",), (1, 0)), (("addmm", "mm"), (0, 0))],
)
def test_a_selective_checkpoint_recomputes_only_what_it_did_not_save(saved, again):
    model = nn.Sequential(nn.Linear(FEATURES, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, CLASSES, bias=False), nn.Tanh())
    x, operators = torch.randn(ROWS, FEATURES), [getattr(torch.ops.aten, name).default for name in saved]
    with rp.profile() as run:
        contexts = create_selective_checkpoint_contexts(operators)
        checkpoint(model, x, use_reentrant=False, context_fn=lambda: contexts).sum().backward()
    layers, first, second = by_name(run), ROWS * FEATURES * HIDDEN, ROWS * HEAD_MACS
    assert [layers[name].recomputed_macs for name in ("model.0", "model.2")] == [again[0] * first, again[1] * second]
    assert (run.forward.macs, run.backward.macs) == (first + second, first + 2 * second)


@pytest.mark.parametrize(("checkpointed", "scripted"), [(False, False), (True, False), (False, True)])
@pytest.mark.filterwarnings("ignore")
def test_a_hook_that_runs_the_model_again_is_counted_as_a_checkpoint_is(checkpointed, scripted):
    model = nn.Sequential(nn.Linear(FEATURES, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, CLASSES), nn.Tanh())
    model = torch.jit.script(model) if scripted else model
    chunks = [floats(), floats().flip(0)]

    def step():
        with torch.no_grad():
            cached = torch.stack([model(chunk) for chunk in chunks]).requires_grad_()

        def again(gradient):
            for chunk in chunks:
                with torch.enable_grad():
                    output = checkpoint(model, chunk, use_reentrant=False) if checkpointed else model(chunk)
                    (output * gradient).sum().backward()

        loss = (1 + cached / 100).prod()  # Its gradient is worked out another way under a dispatch mode.
        loss.register_hook(again)
        model.zero_grad()
        loss.backward()
        return [cached.grad, *(weight.grad for weight in model.parameters())]

    with torch.jit.optimized_execution(False):
        bare = step()
        with rp.profile() as run:
            watched = step()
    first, second = 2 * PADDED * FEATURES * HIDDEN, 2 * PADDED * HIDDEN * CLASSES
    assert all(map(torch.equal, bare, watched))
    assert (run.forward.macs, run.backward.macs, run.uncounted) == (first + second, first + 2 * second, {})
    assert sum(layer.recomputed_macs for layer in run.layers) == (1 + checkpointed) * (first + second)
    assert run.backward.useful_macs is None


def test_a_backward_in_a_hook_that_calls_no_module_is_listed():
    layer, x = nn.Linear(FEATURES, FEATURES), floats().requires_grad_()
    with rp.profile() as run:
        inner, outer = layer(x), layer(x).tanh()
        outer.register_hook(lambda gradient: torch.autograd.grad(inner, x, gradient)[0])
        outer.sum().backward()
    assert run.uncounted == {"backward inside a hook": 1}


def test_a_checkpoint_from_before_the_profile_is_recomputed_as_it_first_ran():
    depths = []

    class Noting(nn.Tanh):
        def forward(self, x):
            depths.append(torch_internals.dispatch_depth())
            return super().forward(x)

    loss = checkpoint(Noting(), floats().requires_grad_(), use_reentrant=False).sum()
    with rp.profile():
        loss.backward()
    assert depths == [0, 0]


def test_functional_transforms_count_every_row():
    layer, x = nn.Linear(FEATURES, 3), torch.randn(ROWS, FEATURES)
    with rp.profile() as run:
        torch.vmap(torch.func.grad(lambda row: functional.linear(row, layer.weight).sum()))(x)
    assert run.forward.macs == run.backward.macs == ROWS * FEATURES * 3


def test_a_very_long_chain_of_cells_is_counted_and_freed():
    cell, state, x = nn.RNNCell(1, 1), None, torch.ones(1, 1)
    with rp.profile() as run:
        for _ in range(20_000):
            state = cell(x, state)
        state.backward()
        del state
    assert run.backward.macs == 3 * 20_000 - 1


def test_activations_kept_for_backward_and_their_padding():
    model = nn.Sequential(nn.Linear(FEATURES, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, CLASSES))
    _, first, tanh, last = profiled(model, floats(), backward=True).layers
    assert (first.activation_bytes, first.activation_padding_bytes) == (
        PADDED * FEATURES * 4,
        (PADDED - POSITIONS) * FEATURES * 4,
    )
    # The last layer's input is the tensor that tanh already keeps.
    assert (tanh.activation_bytes, last.activation_bytes) == (PADDED * HIDDEN * 4, 0)


def test_backward_through_padding_and_unpacking_is_not_watched_node_by_node():
    rnn, seen = nn.GRU(2, 3), []
    rows = [torch.randn(length, 2, requires_grad=True) for length in (5, 3, 2)]
    with rp.profile() as run:
        padded = nn.utils.rnn.pad_sequence(rows)
        output = nn.utils.rnn.pad_packed_sequence(rnn(nn.utils.rnn.pack_padded_sequence(padded, [5, 3, 2]))[0])[0]
        for node in (padded.grad_fn, output.grad_fn):
            node.register_hook(lambda *_: seen.append(torch_internals.dispatch_modes()))
        output.sum().backward()
    assert seen == [[], []]
    assert run.backward.macs == 2 * run.forward.macs - 3 * 9 * 3  # No gradient for the three initial states.
