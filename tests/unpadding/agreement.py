"""Runs a model padded and unpadded, and compares the two."""

import copy
import warnings
from contextlib import contextmanager

import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import jupyter_rnnprof as rp

FIRST = (11, 3, 8, 5, 2, 7)  # The batch that is checked.
LATER = [(4, 13, 2, 2, 9, 6, 12), (5, 5, 1), (6, 2, 6, 3, 1, 6)]


@contextmanager
def messages():
    said = []
    with warnings.catch_warnings(record=True) as caught:
        yield said
    said += [str(one.message) for one in caught if one.filename == "rp.unpad"]


def step(model, results, *args, **kwargs):
    """The real results, the gradients of their sum of squares, and the FLOPs of the forward products."""
    model.zero_grad()
    with FlopCounterMode(display=False) as counter:
        found = results(model(*args, **kwargs))
    if found[0].requires_grad:
        sum(
            (one * torch.linspace(0.5, 1, one.numel(), device=one.device).view_as(one)).square().sum() for one in found
        ).backward()
    return found, {name: weight.grad for name, weight in model.named_parameters()}, counter.get_total_flops()


def compared(model, batch, batches=(FIRST, *LATER), tolerance=2e-5):
    """``batch(lengths)`` gives the keywords, and a function that picks the real results. Gives the messages, and the
    share of the FLOPs that remains."""
    unpadded, before, after = rp.unpad(copy.deepcopy(model)), 0, 0
    with messages() as said:
        for lengths in batches:
            arguments, results = batch(lengths)
            wanted, got = (step(each, results, **copy.deepcopy(arguments)) for each in (model, unpadded))
            for one, other in zip(got[0], wanted[0], strict=True):
                assert_close(one, other, rtol=tolerance, atol=tolerance * float(other.detach().abs().max()))
            scale = max([float(one.abs().max()) for one in wanted[1].values() if one is not None], default=0)
            assert_close(got[1], wanted[1], rtol=tolerance, atol=tolerance * scale)
            before, after = before + wanted[2], after + got[2]
    assert_close(unpadded.state_dict(), model.state_dict())
    return said, after / max(before, 1)
