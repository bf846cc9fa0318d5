"""Whatever the layer, its sizes, the lengths and the layout, the counts are the oracle's."""

from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, assume, example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from tests import oracle
from tests.models.agreement import assert_agrees, cut, profile_unchanged
from tests.profiling import is_real

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")

sizes = st.integers(2, 7)  # Few enough that axes often have equal sizes.
flags = st.booleans()


def examples(count):
    return settings(max_examples=count, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


@dataclass(frozen=True)
class Batch:
    lengths: tuple[int, ...]
    spare: int  # Padding beyond the longest row.
    features: int
    batch_first: bool
    left: bool
    fill: float
    evidence: str

    def arguments(self):
        """The padded batch and each row alone, as the values and whatever else tells their lengths."""
        torch.manual_seed(0)
        real = is_real(self.lengths, max(self.lengths) + self.spare, self.left)
        x = torch.randn(*real.shape, self.features).masked_fill(~real[..., None], self.fill)
        rows = zip(cut(x, self.lengths, self.left), cut(real, self.lengths, self.left), strict=True)
        return self._told(x, real), [self._told(*row) for row in rows]

    def _told(self, x, real):
        told = {"lengths": real.sum(1), "attention_mask": real.long(), "padding_mask": ~real}
        named = {} if self.evidence == "tail" else {self.evidence: told[self.evidence]}
        return x if self.batch_first else x.transpose(0, 1).contiguous(), named


@st.composite
def batches(draw, shortest=1, evidence=("lengths", "attention_mask", "padding_mask", "tail"), left=flags):
    lengths = tuple(draw(st.lists(st.integers(shortest, shortest + 7), min_size=1, max_size=5)))
    source = draw(st.sampled_from(evidence))
    # One constant position that all rows share is data.
    spare = draw(st.integers(2 * (source == "tail" and len(set(lengths)) == 1), 2))
    fill = draw(st.sampled_from((0.0, -11.5)))
    return Batch(lengths, spare, draw(sizes), draw(flags), draw(left), fill, source)


class Model(nn.Module):
    """One layer and the way to call it."""

    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, x, lengths=None, attention_mask=None, padding_mask=None):
        return self.call(self.layer, x, lengths)


def check(batch, layer, call, input_gradient=False, **options):
    model = Model(layer, call)

    def step(x, named):
        return oracle.backward_from(model(x.clone().requires_grad_(input_gradient), **named))

    return assert_agrees(model, step, *batch.arguments(), **options)


@st.composite
def recurrent_layers(draw):
    kind, hidden = draw(st.sampled_from((nn.LSTM, nn.GRU, nn.RNN))), draw(sizes)
    options = {"num_layers": draw(st.integers(1, 2)), "bias": draw(flags), "bidirectional": draw(flags)}
    if kind is nn.LSTM and draw(flags):
        options["proj_size"] = hidden - 1
    return kind, {"hidden_size": hidden, **options}


@examples(15)
@given(batches(), recurrent_layers(), flags)
@example(Batch((4, 1, 3, 2), 0, 4, False, False, 0.0, "tail"), (nn.LSTM, {"hidden_size": 4}), False)
def test_dense_recurrent_layers(batch, recurrent, input_gradient):
    kind, options = recurrent
    layer = kind(batch.features, batch_first=batch.batch_first, **options)
    check(batch, layer, lambda layer, x, _: layer(x), input_gradient)


@examples(8)
@given(batches(evidence=("lengths",), left=st.just(False)), recurrent_layers(), flags)
def test_packed_recurrent_layers_waste_nothing(batch, recurrent, input_gradient):
    def call(layer, x, lengths):
        return layer(pack_padded_sequence(x, lengths, batch.batch_first, enforce_sorted=False))[0].data

    kind, options = recurrent
    run = check(batch, kind(batch.features, **options), call, input_gradient, packed=True)
    assert run.forward.waste == 0


@examples(8)
@given(batches(), st.sampled_from((nn.LSTMCell, nn.GRUCell, nn.RNNCell)), sizes)
def test_loops_over_cells(batch, kind, hidden):
    def call(cell, x, _):
        state = None
        for step in x.unbind(int(batch.batch_first)):
            state = cell(step, state)
        return state

    check(batch, kind(batch.features, hidden), call)


@examples(15)
@given(batches(shortest=7), st.sampled_from((nn.Conv1d, nn.ConvTranspose1d)), *[st.integers(1, 3)] * 3, flags, flags)
def test_convolutions(batch, kind, kernel, stride, dilation, depthwise, input_gradient):
    groups = batch.features if depthwise else 1
    layer = kind(batch.features, 2 * batch.features, kernel, stride, kernel // 2, groups=groups, dilation=dilation)
    order = (0, 2, 1) if batch.batch_first else (1, 2, 0)
    check(batch, layer, lambda layer, x, _: layer(x.permute(order)), input_gradient)


@examples(8)
@given(batches(), flags, flags)
def test_attention(batch, need_weights, input_gradient):
    layer = nn.MultiheadAttention(batch.features, 2 - batch.features % 2, batch_first=batch.batch_first)
    # The oracle goes by hooks, so it cannot give out_proj the product that reads its weight.
    check(
        batch, layer, lambda layer, x, _: layer(x, x, x, need_weights=need_weights)[0], input_gradient, per_layer=False
    )


@examples(8)
@given(batches(), sizes, st.sampled_from(("steps", "flattened", "pooled", "functional")))
@example(Batch((1, 1, 2), 1, 2, False, False, 0.0, "attention_mask"), 2, "pooled")
@example(Batch((1, 1, 2, 1), 0, 2, False, False, 0.0, "tail"), 2, "steps")
@example(Batch((1,), 0, 2, False, False, 0.0, "attention_mask"), 2, "steps")
def test_linear_heads(batch, outputs, way):
    assume(way != "pooled" or batch.evidence != "tail")  # No layer then shows that the input is a sequence.
    calls = {
        "steps": lambda layer, x, _: layer(x),
        "flattened": lambda layer, x, _: layer(x.flatten(0, 1)),
        "pooled": lambda layer, x, _: layer(x.mean(int(batch.batch_first))),
        "functional": lambda layer, x, _: F.linear(x, layer.weight),
    }
    check(batch, nn.Linear(batch.features, outputs), calls[way], per_layer=way != "functional")


@examples(30)
@given(recurrent_layers(), sizes, sizes, sizes, flags, flags, st.sets(st.integers(0, 19)))
def test_backward_counts_only_the_gradients_that_are_needed(recurrent, rows, steps, features, of_x, of_state, frozen):
    kind, options = recurrent
    layer = kind(features, **options)
    for index, parameter in enumerate(layer.parameters()):
        parameter.requires_grad_(index not in frozen)
    x = torch.randn(steps, rows, features, requires_grad=of_x)
    state = [torch.randn_like(part).requires_grad_(of_state) for part in oracle.tensors_in(layer(x)[1])]

    def step():
        return oracle.backward_from(layer(x, state if kind is nn.LSTM else state[0]))

    run, expected = profile_unchanged(layer, step), oracle.count(layer, step)
    assert (run.forward.macs, run.backward.macs) == (expected.forward.total(), expected.backward.total())
