"""What probes add to the estimate, what they leave to it, and how few of them there are."""

import os
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

import jupyter_rnnprof as rp
from jupyter_rnnprof.analysis import waste
from tests import oracle
from tests.models.agreement import assert_agrees, cut
from tests.profiling import (
    FEATURES,
    HIDDEN,
    LENGTHS,
    POSITIONS,
    ROWS,
    WIDTH,
    WORDS,
    by_name,
    floats,
    ids,
    is_real,
    profiled,
)
from tests.rerun.models import USEFUL, Scores, needs_fork

pytestmark = needs_fork


@pytest.fixture
def hollow(monkeypatch):
    """Probes treat any model as a large one."""
    monkeypatch.setattr(waste, "_HOLLOW_FROM_MACS", 0)


def agrees(model, x, lengths=LENGTHS, **options):
    rows = [(row, torch.tensor([length])) for row, length in zip(cut(x, lengths), lengths, strict=True)]
    step = lambda *batch: oracle.backward_from(model(*batch))  # noqa: E731
    return assert_agrees(model, step, (x, torch.tensor(lengths)), rows, **options)


class Listener(nn.Module):
    """Has every kind of product that a hollow probe skips."""

    def __init__(self, effect=lambda scores: None):
        super().__init__()
        self.front = nn.Sequential(nn.Conv1d(FEATURES, 4, 10, 5), nn.GELU(), nn.Conv1d(4, 8, 3, 2))
        self.mix, self.head, self.effect = nn.Linear(8, 8), nn.Linear(8, 3, bias=False), effect

    def forward(self, x, lengths):
        x = self.mix(self.front(x.mT).mT)
        x[:, 0] = 1  # This makes a probe run its backward.
        x = functional.scaled_dot_product_attention(*[x.unflatten(2, (2, 4)).transpose(1, 2)] * 3)
        x = x.transpose(1, 2).flatten(2)
        self.effect(scores := self.head(torch.baddbmm(x, x @ x.mT, x)))
        return scores


CLIPS = (400, 170, 333, 95)


def test_a_large_model_is_probed_a_few_times_and_only_once_with_its_arithmetic(hollow, tmp_path):
    def log(scores):
        with open(tmp_path / str(os.getpid()), "a") as file:
            print(bool(scores.any()), file=file)

    with torch.no_grad():
        run = profiled(Listener(log), floats(CLIPS, 400), CLIPS)
    assert run.forward.useful_macs is not None
    (probes,) = (path.read_text().split() for path in tmp_path.iterdir() if path.name != str(os.getpid()))
    assert (probes.count("True"), len(probes)) == (1, 7)


def test_hollow_probes_give_the_figures_of_real_ones(monkeypatch):
    def figures():
        layers = agrees(Listener(), floats(CLIPS, 400), CLIPS).layers
        return [(one.formula, one.shape, one.activation_bytes, one.activation_padding_bytes) for one in layers]

    real = figures()
    monkeypatch.setattr(waste, "_HOLLOW_FROM_MACS", 0)
    assert figures() == real


def test_a_model_that_reads_its_activations_is_probed_with_its_arithmetic(hollow):
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate = nn.Linear(FEATURES, 2, bias=False)

        def forward(self, x, lengths):
            gate = self.gate(x)
            return gate[:, 1:] @ gate.mT if gate.any() else gate

    agrees(Gated(), floats())


def test_rows_are_not_run_alone_where_their_values_choose_the_work():
    class Chooses(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.head = nn.Linear(FEATURES, 1, bias=False), nn.Linear(FEATURES, 2)

        def forward(self, x, lengths):
            return self.head(x[self.gate(x)[..., 0] > 0])

    layers = by_name(profiled(Chooses(), floats((40,), 47, fill=None), [40]))
    assert (layers["model.gate"].forward.useful_macs, layers["model.head"].forward.useful_macs) == (40 * FEATURES, None)


def test_backward_is_known_where_only_some_calls_have_one():
    model, other = Listener(), (230, 51, 77, 140)
    batches = [(floats(CLIPS, 400), CLIPS), (floats(other, 250), other)]
    with rp.profile() as run:
        [model(*batch) for batch in batches][1].sum().backward()
    truth = oracle.count_alone(model, lambda row: model(row, None).sum().backward(), cut(*batches[1]))
    assert run.backward.useful_macs == truth.backward.total()


def test_the_analysis_reads_no_clock():
    sources = (path.read_text() for path in Path(waste.__file__).parent.glob("*.py"))
    assert not any(re.search(r"^(import|from) (time|datetime)\b|support\.clocks", text, re.M) for text in sources)


def test_a_probe_that_runs_out_of_memory_is_no_refusal():
    def allocate(x):
        if x.size(1) < WIDTH:
            raise MemoryError

    run = profiled(Scores(in_child=allocate), floats())
    assert (run.forward.useful_macs, run._result.one_width) == (None, False)
    assert "ran out of memory" in run.notes[0]


def test_probes_overrule_an_estimate_that_a_coincidence_misled():
    class Latents(nn.Module):
        """Has as many queries as the batch happens to be wide."""

        def __init__(self):
            super().__init__()
            self.queries, self.head = nn.Parameter(torch.randn(WIDTH, FEATURES)), nn.Linear(FEATURES, 2)

        def forward(self, x, lengths):
            return self.head((self.queries.expand(len(x), -1, -1) @ x.mT) @ x)

    agrees(Latents(), floats())


def test_an_estimate_that_probes_refute_and_cannot_replace_is_unknown(monkeypatch):
    class Chunks(nn.Linear):
        def forward(self, x, lengths):
            return super().forward(functional.pad(x, (0, 0, 0, -x.size(1) % WIDTH)))

    model = Chunks(FEATURES, 2)
    agrees(model, floats())
    monkeypatch.setattr(waste, "_FOR_COUNTS", 0)
    run = profiled(model, floats(), LENGTHS, backward=True)
    assert (run.forward.useful_macs, run.backward.useful_macs, run.layers[0].formula) == (None, None, None)


def test_layers_that_are_dropped_at_random_waste_what_they_ran_on_padding(hollow):
    class Dropping(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(FEATURES, FEATURES) for _ in range(12))

        def forward(self, x):
            for layer in self.layers:
                x = layer(x) if torch.rand(()) > 0.3 else x
            return x

    model = Dropping()
    with rp.profile() as run:
        for _ in range(3):
            model(floats().requires_grad_()).sum().backward()
    for cost in (run.forward, run.backward):
        assert cost.useful_macs * ROWS * WIDTH == cost.macs * POSITIONS


def test_a_model_of_one_width_has_the_same_layers_counted_on_the_real_positions():
    class Placed(nn.Linear):
        def forward(self, x):
            x = super().forward(x + torch.ones(WIDTH, 1))
            return x @ x.mT

    run = profiled(Placed(FEATURES, HIDDEN), floats(), backward=True)
    weights, pairs = POSITIONS * FEATURES * HIDDEN, HIDDEN * sum(length**2 for length in LENGTHS)
    assert (run.forward.useful_macs, run.backward.useful_macs) == (weights + pairs, weights + 2 * pairs)
    assert run._result.one_width


def test_two_sequences_that_must_be_equally_wide_are_not_of_one_width():
    class Adds(nn.Linear):
        def forward(self, x, x_lengths, y, y_lengths):
            return super().forward(x + y)

    other = (3, 9, 1, 5)
    assert not profiled(Adds(FEATURES, 2), floats(), LENGTHS, floats(other), other)._result.one_width


class Translator(nn.Module):
    """Its decoder takes ``turns`` turns, whatever the targets' lengths."""

    def __init__(self, turns, shift):
        super().__init__()
        self.embed, self.turns, self.shift = nn.Embedding(WORDS, HIDDEN, padding_idx=0), turns, shift
        self.encoder, self.decoder = nn.GRU(HIDDEN, HIDDEN, batch_first=True), nn.GRUCell(HIDDEN, HIDDEN)
        self.keys, self.head = nn.Linear(HIDDEN, HIDDEN), nn.Linear(HIDDEN, WORDS)

    def forward(self, source, target):
        memory, (state,) = self.encoder(self.embed(source))
        states = []
        for turn in range(self.turns):
            weights = (self.keys(memory) * state[:, None]).sum(2, keepdim=True)
            token = target[:, turn - self.shift] if turn >= self.shift else torch.ones_like(target[:, 0])
            states.append(state := self.decoder(self.embed(token) + (weights * memory).sum(1), state))
        return self.head(torch.stack(states, 1))


TARGETS = (3, 8, 2, 5)


@pytest.mark.parametrize("shift", [0, 1])
def test_a_decoder_that_loops_to_a_constant_needs_a_turn_for_each_target_position(shift):
    model, source, target = Translator(WIDTH, shift), ids(), ids(TARGETS)
    run = profiled(model, source, target, backward=True)

    def alone(row):
        model.turns = row[1].size(1)
        model(*row).sum().backward()

    truth = oracle.count_alone(model, alone, zip(cut(source, LENGTHS), cut(target, TARGETS), strict=True))
    assert (run.forward.useful_macs, run.backward.useful_macs) == (truth.forward.total(), truth.backward.total())
    assert run._result.constant_turns == WIDTH


@pytest.mark.parametrize("linear", [True, False])
def test_a_constant_loop_may_attend_over_a_source_of_the_same_width(linear):
    class Attending(nn.Module):
        def forward(self, memory, target):
            query = memory[:, :1]
            for turn in range(WIDTH):
                query = self.mix(self.embed(target[:, turn, None]) + torch.bmm(torch.bmm(query, memory.mT), memory))
            return query

    model, memory = Attending(), floats().requires_grad_()
    model.embed = nn.Embedding(WORDS, FEATURES, padding_idx=0)
    model.mix = nn.Linear(FEATURES, FEATURES) if linear else nn.Identity()  # Only a layer shows that it is a loop.
    run = profiled(model, memory, ids(TARGETS), backward=True)
    pairs = sum(source * target for source, target in zip(LENGTHS, TARGETS, strict=True))
    assert run.forward.useful_macs == (2 * FEATURES * pairs + FEATURES**2 * sum(TARGETS) if linear else None)


@pytest.mark.parametrize("width", [WIDTH + 2, 3 * WIDTH])
def test_a_constant_loop_that_stops_short_of_the_width_is_not_called_useful(width):
    run = profiled(Translator(WIDTH, 0), ids(), ids(TARGETS, width))
    assert by_name(run)["model.decoder"].forward.useful_macs in (None, sum(TARGETS) * 6 * HIDDEN**2)


def test_experts_are_confirmed_together(hollow):
    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.experts = nn.Linear(FEATURES, 4), nn.ModuleList(nn.Linear(FEATURES, 3) for _ in range(4))

        def forward(self, x, lengths):
            x = x.flatten(0, 1)
            chosen = self.gate(x).topk(2).indices
            return torch.cat([expert(x[(chosen == index).any(1)]) for index, expert in enumerate(self.experts)])

    agrees(Mixture(), floats(fill=None), per_layer=False)


def test_a_call_to_a_framework_whose_loop_has_ended_is_left_out():
    framework = {"__name__": "framework", "nn": nn}
    exec("class Base(nn.Module):\n    def log(self, value):\n        self.loop.send(value)", framework)

    class Logs(framework["Base"], Scores):
        def forward(self, x):
            self.log(len(x))
            return super().forward(x)

    model = Logs()
    model.loop = (None for _ in range(9))
    next(model.loop)
    with rp.profile() as run:
        model(floats()).sum().backward()
        model.loop.close()
    assert run.forward.useful_macs == USEFUL
    assert run._session._analysis.model is not None


def test_a_transformer_encoder_has_its_activation_memory_at_any_lengths():
    model, x = nn.TransformerEncoder(nn.TransformerEncoderLayer(FEATURES, 2, 8, batch_first=True), 1), floats()
    saved, weights = {}, {weight.data_ptr() for weight in model.parameters()}

    def keep(tensor):
        if (storage := tensor.untyped_storage()).data_ptr() not in weights:
            saved[storage.data_ptr()] = storage

    with torch.autograd.graph.saved_tensors_hooks(keep, print):
        model(x, src_key_padding_mask=~is_real())
    run = profiled(model, x, src_key_padding_mask=~is_real(), backward=True)
    kept = {layer.name.rpartition(".")[2]: layer.activation_bytes for layer in run.layers}
    assert kept["out_proj"] == x.nbytes
    assert sum(layer.activation_bytes for layer in run.layers) == sum(each.nbytes() for each in saved.values())
    assert all(each.activation_bytes is not None for each in run._result.scaling)
