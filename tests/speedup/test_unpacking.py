"""Unpacking an accelerated layer's output, and its batch sizes as a tensor like any other."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_packed_sequence, unpack_sequence
from torch.utils._python_dispatch import TorchDispatchMode

from tests.speedup.batches import assert_same, ragged, results_and_gradients, twins


class Operators(TorchDispatchMode):
    calls = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls += 1
        return func(*args, **(kwargs or {}))


def both_outputs(packed):
    """The same output with the accelerated layer's batch sizes, and with the input's."""
    out = twins(nn.GRU, 6, 8)[1](packed)[0]
    return out, out._replace(batch_sizes=packed.batch_sizes)


@pytest.mark.parametrize("options", [{}, {"batch_first": True, "padding_value": -2.0}, {"total_length": 50}])
@pytest.mark.parametrize("enforce_sorted", [False, True])
def test_values_strides_and_gradients_are_identical(options, enforce_sorted):
    seen = []
    for out in both_outputs(ragged()):
        out = out._replace(sorted_indices=None, unsorted_indices=None) if enforce_sorted else out
        padded, lengths = pad_packed_sequence(out, **options)
        lengths -= 1
        (first,) = torch.autograd.grad(padded.mul_(2).sin().sum(), out.data, create_graph=True)
        (second,) = torch.autograd.grad(first.square().sum(), out.data, retain_graph=True)
        (batched,) = torch.autograd.grad(padded, out.data, torch.stack([padded, -padded]), is_grads_batched=True)
        seen.append([padded, lengths, torch.tensor(padded.stride()), first, second, batched])
    assert all(map(torch.equal, *seen))


def test_backward_does_no_more_work_for_more_distinct_lengths():
    calls = []
    for lengths in ([40] * 19 + [21], range(21, 41)):
        out = both_outputs(ragged(lengths=lengths))[0]
        loss = pad_packed_sequence(out)[0].sum()
        with Operators() as operators:
            torch.autograd.grad(loss, out.data)
        calls.append(operators.calls)
    assert calls[0] == calls[1]


def test_the_batch_sizes_print_copy_and_save_as_a_plain_tensor():
    ours, theirs = (out.batch_sizes for out in both_outputs(ragged()))
    file = io.BytesIO()
    torch.save(ours, file)
    file.seek(0)
    for other in (torch.load(file, weights_only=True), copy.deepcopy(ours), ours + 0, torch.cat([ours]), ours[:]):
        assert type(other) is torch.Tensor
        assert torch.equal(other, theirs)
    assert (repr(ours), f"{ours}", ours.tolist()) == (repr(theirs), f"{theirs}", theirs.tolist())


def test_the_output_feeds_other_layers():
    ours, theirs = both_outputs(ragged())
    stock, fast = twins(nn.LSTM, 8, 5)
    for layer in (stock, fast):
        assert_same(results_and_gradients(layer, ours), results_and_gradients(stock, theirs))
    assert_same(unpack_sequence(ours), unpack_sequence(theirs))


@pytest.mark.filterwarnings("error::UserWarning:jupyter_rnnprof", "ignore::DeprecationWarning")
def test_a_compiled_model_can_unpack_it():
    def step(layer, packed):
        return torch.autograd.grad(pad_packed_sequence(layer(packed)[0])[0].sin().sum(), packed.data)

    stock, fast = twins(nn.GRU, 6, 8)
    try:
        assert_same(torch.compile(step, backend="aot_eager")(fast, ragged()), step(stock, ragged()))
    finally:
        torch.compiler.reset()


def test_another_tensor_subclass_still_gets_its_turn():
    class Marked(torch.Tensor):
        pass

    out, expected = both_outputs(ragged())
    padded = pad_packed_sequence(out._replace(data=out.data.as_subclass(Marked)))[0]
    assert type(padded) is Marked
    assert torch.equal(padded, pad_packed_sequence(expected)[0])
