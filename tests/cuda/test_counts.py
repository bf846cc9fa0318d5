"""A model costs the same on every device, and is left as it was."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import jupyter_rnnprof as rp
from jupyter_rnnprof.support.nesting import rebuild, tensors_in
from tests.cases.counts import CASES
from tests.profiling import FEATURES, HIDDEN, LENGTHS, Dense, Tagger, floats, ids, is_real, profiled

pytestmark = pytest.mark.filterwarnings("ignore")
# Quantised kernels exist only on the CPU, and a meta model is on no device.
MOVABLE = [case for case in CASES if not case.name.startswith(("int8", "meta"))]


def moved(args, device):
    """Lengths stay on the CPU, where packing wants them."""

    def move(_, value):
        is_lengths = isinstance(value, torch.Tensor) and value.dim() == 1 and not value.is_floating_point()
        return value.to(device) if hasattr(value, "to") and not is_lengths else value

    return rebuild({"args": args}, move)["args"]


class Checkpointed(Dense):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class Cells(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(FEATURES, HIDDEN)

    def forward(self, x):
        state = None
        for step in x.unbind(1):
            state = self.cell(step, state)
        return state


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(16, 2, 24, dropout=0.0, batch_first=True)

    def forward(self, x, padding_mask):
        return self.layer(x, src_key_padding_mask=padding_mask)


TRAINED = {
    "dense": lambda: (Tagger(), (ids(),)),
    "packed": lambda: (Tagger(), (ids(), torch.tensor(LENGTHS))),
    "accelerated": lambda: (rp.accelerate(Tagger()), (ids(), torch.tensor(LENGTHS))),
    "checkpointed": lambda: (Checkpointed(), (floats(),)),
    "cells": lambda: (Cells(), (floats(),)),
    "attention": lambda: (Encoder(), (floats(features=16), ~is_real())),
}


@pytest.mark.parametrize("case", MOVABLE, ids=lambda case: case.name)
def test_the_closed_forms_hold_on_the_gpu(gpu, case):
    def build():
        model, args = case.build()
        return model.to(gpu), moved(args, gpu)

    if case.name.startswith("hf_"):
        pytest.importorskip("transformers")
    model, args = build()
    try:
        expected = list(tensors_in(model(*args)))
    except RuntimeError as error:
        if "device" not in str(error):
            raise
        pytest.skip("the model makes tensors on the CPU itself")
    model, args = build()
    with rp.profile() as run:
        output = model(*args)
    assert (run.forward.macs, run.uncounted, run._result.failure) == (case.macs, {}, None)
    assert case.useful_macs in (None, run.forward.useful_macs)
    assert all(torch.equal(got, want) for got, want in zip(tensors_in(output), expected, strict=True))


@pytest.mark.parametrize("name", TRAINED)
def test_training_costs_what_it_does_on_the_cpu(device, name):
    model, args = TRAINED[name]()
    twin = copy.deepcopy(model).to(device)
    runs = profiled(model, *args, backward=True), profiled(twin, *moved(args, device), backward=True)
    on_cpu, here = ([(one.forward, one.backward, one.recomputed_macs) for one in run.layers] for run in runs)
    assert here == on_cpu
    assert runs[1].forward.useful_macs
    assert runs[1].backward.macs


@pytest.mark.parametrize("packs", [False, True])
def test_reruns_leave_gradients_and_random_numbers_alone(device, packs):
    model = Tagger(dropout=0.5).to(device)
    args = moved((ids(), torch.tensor(LENGTHS) if packs else None), device)

    def state():
        generator = torch.cuda.get_rng_state() if device.type == "cuda" else torch.get_rng_state()
        return [generator, *(tensor.clone() for weight in model.parameters() for tensor in (weight, weight.grad))]

    run = profiled(model, *args, backward=True)
    before = state()
    assert {"packed", "dense"} <= set(run.compare(budget=1.0).seconds)
    assert run.what_if(LENGTHS * 8, batch_size=4).seconds > 0
    assert all(map(torch.equal, state(), before))


class Entities(Tagger):
    """At a narrower width, its positions are past the end."""

    def forward(self, tokens, places):
        states = super().forward(tokens)
        return states[torch.arange(len(tokens), device=tokens.device), places] @ states.mT


def test_no_rerun_uses_this_processs_device_or_gives_a_kernel_a_bad_index(device):
    model, args = Entities().to(device), moved((ids(), torch.tensor([8, 0, 5, 0])), device)
    with rp.profile() as run:
        model(*args).sum().backward()

    def allocations():
        return torch.cuda.memory_stats()["allocation.all.allocated"] if device.type == "cuda" else None

    before = allocations()
    run.compare(budget=0.5)
    run._session.calibrate(budget=0.5)
    assert allocations() == before
    assert not any("crashed" in note or "failed" in note for note in run.notes)
    assert model(*args).isfinite().all()
