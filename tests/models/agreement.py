"""Holds a profile of any model against the oracle and against the same run without the profiler."""

import torch

import jupyter_rnnprof as rp
from tests import oracle


def outcome(model, step):
    """All that a step leaves behind: its result, the gradients and the state of the random numbers."""
    model.zero_grad()
    torch.manual_seed(1)
    result = oracle.tensors_in(step())
    return [*result, *(p.grad for p in model.parameters() if p.grad is not None), torch.get_rng_state()]


def profile_unchanged(model, step):
    """The profile of ``step()``, which must be complete and leave the run as it was, bit for bit."""
    expected = outcome(model, step)
    with rp.profile() as run:
        observed = outcome(model, step)
    assert len(expected) > 1
    for got, want in zip(observed, expected, strict=True):
        assert torch.equal(got, want)
    assert run._result.failure is None
    assert run.uncounted == {}
    return run


def by_path(run, direction, figure):
    """One figure of each layer that has any, under the oracle's names, which leave out the model's own."""
    figures = {layer.name.partition(".")[2]: getattr(getattr(layer, direction), figure) for layer in run.layers}
    return {path: value for path, value in figures.items() if value != 0}


def assert_agrees(model, step, batch, rows, per_layer=True, packed=False):
    """``step(*batch)`` costs what the oracle counts, and its useful part is ``step(*row)`` over the rows.

    Spelt out, a ``packed`` reverse direction forms gradients for the constant states of rows that join it late.
    Nothing needs them, so the rows alone give the backward MACs of packed layers.
    """
    run = profile_unchanged(model, lambda: step(*batch))
    executed = oracle.count(model, lambda: step(*batch))
    useful = oracle.count_alone(model, lambda row: step(*row), rows)
    assert executed.forward.total() > 0
    for path, module in model.named_modules():
        if packed and isinstance(module, torch.nn.RNNBase):
            executed.backward[path] = useful.backward[path]
    for direction in ("forward", "backward"):
        for figure, count in (("macs", executed), ("useful_macs", useful)):
            expected = getattr(count, direction)
            if per_layer:
                found = by_path(run, direction, figure)
                assert found == +expected, f"{direction}.{figure}: {found}, not {dict(expected)}. {run.notes}"
            assert getattr(getattr(run, direction), figure) == expected.total(), (direction, figure, run.notes)
    return run


def cut(tensor, lengths, left=False):
    """Each row of a batch-first tensor as a batch of one, without its padding."""
    return [row[None, -length:] if left else row[None, :length] for row, length in zip(tensor, lengths, strict=True)]
