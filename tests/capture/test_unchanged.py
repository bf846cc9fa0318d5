"""The user's run is the same, bit for bit, and nothing stays behind."""

import copy
import gc
import random
import threading
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn.modules import module as hooks
from torch.optim import optimizer as optimizer_hooks
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import jupyter_rnnprof as rp
from jupyter_rnnprof.capture.bookkeeper import Bookkeeper
from jupyter_rnnprof.capture.hooks.installation import Hooks
from jupyter_rnnprof.rerun import sample
from jupyter_rnnprof.support import torch_internals
from tests.profiling import (
    FEATURES,
    HEAD_MACS,
    LENGTHS,
    LSTM_MACS,
    POSITIONS,
    ROWS,
    WIDTH,
    Dense,
    Tagger,
    floats,
    ids,
    is_real,
)

CALLS = []
counter = 0


def global_state():
    tables = {name: dict(table) for name, table in vars(hooks).items() if name.startswith("_global_f")}
    return (
        tables,
        dict(optimizer_hooks._global_optimizer_pre_hooks),
        dict(optimizer_hooks._global_optimizer_post_hooks),
        torch_internals.function_modes(),
        torch_internals.dispatch_modes(),
        torch.overrides.has_torch_function,
        torch._dynamo.eval_frame._stance.stance,
        [entry for entry in warnings.filters if "compile" in str(entry)],
        torch.is_grad_enabled(),
    )


def use_everything(run):
    assert run._result.failure is None
    run.compare(budget=0.1)
    run._session.calibrate(budget=0.2)


class Stateful(Tagger):
    """Changes everything that it can reach."""

    instances_run = 0

    def __init__(self):
        super().__init__(dropout=0.3)
        self.embed.max_norm = 1.0
        self.norm = nn.BatchNorm1d(5)
        self.register_buffer("large", torch.zeros(1 << 17))
        self.history, self.generator = [], torch.Generator().manual_seed(1)

    def forward(self, tokens, lengths=None):
        global counter
        counter += 1
        Stateful.instances_run += 1
        CALLS.append(random.random() + np.random.rand())
        self.history.append(torch.rand(1, generator=self.generator).item())
        self.large += 1
        self.head.bias.data.mul_(0.5)
        print("forward")
        return self.norm(super().forward(tokens, lengths).transpose(1, 2))


def train(profile, packed):
    global counter
    counter = Stateful.instances_run = 0
    CALLS.clear()
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(3)
    model, hooked = Stateful(), []
    model.rnn.register_forward_hook(lambda *_: hooked.append("forward"))
    model.head.weight.register_hook(lambda _: hooked.append("gradient"))
    optimizer = torch.optim.Adam(model.parameters())

    def loop():
        for _ in range(3):
            optimizer.zero_grad()
            model(ids(), LENGTHS if packed else None).pow(3).sum().backward()
            optimizer.step()

    if profile:
        with rp.profile() as run:
            loop()
        use_everything(run)
        assert run.forward.useful_macs == 3 * POSITIONS * (LSTM_MACS + HEAD_MACS)
    else:
        loop()
    tensors = [*model.state_dict().values(), *(weight.grad for weight in model.parameters()), torch.rand(3)]
    attributes = [sorted(vars(part)) for part in model.modules()]
    versions = [weight._version for weight in model.parameters()]
    plain = (counter, Stateful.instances_run, list(CALLS), model.history, hooked, random.random(), np.random.rand())
    return tensors, (plain, attributes, versions, torch.rand(1, generator=model.generator).item(), model.training)


@pytest.mark.parametrize("packed", [False, True])
def test_training_is_bit_identical_with_every_rerun_included(packed, capsys):
    before = global_state()
    expected, expected_plain = train(False, packed)
    tensors, plain = train(True, packed)
    assert plain == expected_plain
    assert all(torch.equal(got, want) for got, want in zip(tensors, expected, strict=True))
    assert capsys.readouterr().out == "forward\n" * 6
    assert global_state() == before


def test_a_rerun_leaves_gradients_of_outside_tensors_alone():
    outside = torch.ones(FEATURES, requires_grad=True)

    class Scaled(Dense):
        def forward(self, x):
            return self.rnn(x * outside)[0]

    with rp.profile() as run:
        Scaled()(floats()).sum().backward()
    gradient = outside.grad.clone()
    use_everything(run)
    assert run._result.calibration is not None
    assert torch.equal(outside.grad, gradient)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("masked", [False, True])
def test_a_direct_forward_keeps_the_encoders_fast_path(masked):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
    x, padding, before = floats(features=8), ~is_real() if masked else None, global_state()
    with torch.no_grad():
        expected = encoder.forward(x, src_key_padding_mask=padding)
        with rp.profile() as run:
            output = encoder.forward(x, src_key_padding_mask=padding)
    assert torch.equal(output, expected)
    assert [layer.name for layer in run.layers] == ["encoder.layers.0", "encoder.layers.1"]
    assert global_state() == before


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_an_error_leaves_nothing_behind_but_a_partial_profile(error):
    class Fails(Dense):
        def forward(self, x):
            self.rnn(x)
            raise error

    before, run = global_state(), rp.profile()
    with pytest.raises(error), run:
        Fails()(floats())
    assert global_state() == before
    assert run.forward.macs == ROWS * WIDTH * LSTM_MACS
    assert (run._result.stopped_by, run._result.failure) == (error.__name__, None)


def test_counting_goes_on_after_an_interrupt_that_the_cell_catches():
    class Fails(Dense):
        def forward(self, x):
            raise KeyboardInterrupt

    model = Dense()
    with rp.profile() as run:
        with pytest.raises(KeyboardInterrupt):
            Fails()(floats())
        model(floats())
    assert run.forward.useful_macs == POSITIONS * LSTM_MACS


@pytest.mark.usefixtures("as_for_users")
@pytest.mark.parametrize("method", ["begin_layer", "end_layer", "counted", "begin_backward", "add_backward", "install"])
def test_a_failure_of_the_profiler_is_reported_and_the_run_completes(method, monkeypatch):
    def broken(*args):
        raise RuntimeError("on purpose")

    model, tokens, before = Tagger(), ids(), global_state()
    twin = copy.deepcopy(model)
    twin(tokens).sum().backward()
    monkeypatch.setattr(Hooks if method == "install" else Bookkeeper, method, broken)
    with pytest.warns(RuntimeWarning, match="on purpose"), rp.profile() as run:
        model(tokens).sum().backward()
    assert torch.equal(model.rnn.weight_hh_l0.grad, twin.rnn.weight_hh_l0.grad)
    assert "on purpose" in run.notes[0]
    assert global_state() == before


def test_neither_the_model_nor_its_graph_is_kept_alive():
    model = Tagger()
    with rp.profile() as run:
        output = model(ids(), LENGTHS)
        loss = output.sum()
    loss.grad_fn.metadata["witness"] = witness = nn.Identity()
    references = [weakref.ref(one) for one in (model, model.rnn.weight_hh_l0, output, witness)]
    del model, output, loss, witness
    gc.collect()
    assert [reference() for reference in references] == [None] * 4
    assert run.forward.useful_macs == POSITIONS * (LSTM_MACS + HEAD_MACS)


def test_a_large_models_memory_is_freed_with_it(monkeypatch):
    monkeypatch.setattr(sample, "SMALL_MODEL_BYTES", 0)
    model = nn.Sequential(nn.Linear(FEATURES, 3))
    storage = torch.multiprocessing.reductions.StorageWeakRef(model[0].weight.untyped_storage())
    with rp.profile() as run:
        model(floats())
    del model
    gc.collect()
    assert storage.expired()
    assert run.forward.useful_macs == POSITIONS * FEATURES * 3
    assert run.what_if().seconds is None


def test_a_batch_past_the_byte_cap_is_kept_as_one_row(monkeypatch):
    monkeypatch.setattr(sample, "SAMPLE_BYTES", 2 * WIDTH * FEATURES * 4)
    model = nn.Sequential(nn.Linear(FEATURES, 3))
    with rp.profile() as run:
        model(floats())
    (group,) = run._session._watcher.ledger.groups.values()
    assert group.sample.arguments["input"].shape == (1, WIDTH, FEATURES)
    assert run.layers[1].shape == "(B, T, 3)"


def test_the_users_own_modes_see_what_they_would_have_seen():
    model, x = nn.Linear(FEATURES, 3), floats()
    with rp.profile() as outer, FlopCounterMode(display=False) as theirs:
        model(x).sum().backward()
    with FlopCounterMode(display=False) as around, rp.profile() as inner:
        model(x).sum().backward()
        inner_total = around.get_total_flops()
    macs = ROWS * WIDTH * FEATURES * 3
    assert (outer.forward.macs, outer.backward.macs) == (inner.forward.macs, inner.backward.macs) == (macs, macs)
    assert theirs.get_total_flops() == inner_total == around.get_total_flops() == 4 * macs


def test_profiles_nest():
    model = Tagger()
    with rp.profile() as outer:
        model(ids())
        with rp.profile() as inner:
            checkpoint(model, ids(), use_reentrant=False).sum().backward()
        use_everything(inner)
    assert outer.forward.macs == 2 * inner.forward.macs == 2 * ROWS * WIDTH * (LSTM_MACS + HEAD_MACS)
    assert outer.backward == inner.backward


def test_work_in_another_thread_is_listed_as_uncounted():
    model = Dense()
    with rp.profile() as run:
        thread = threading.Thread(target=model, args=(floats(),))
        thread.start()
        thread.join()
    assert (run.uncounted, run.forward.macs) == ({"LSTM in another thread": 1}, 0)


@pytest.mark.filterwarnings("ignore")
def test_scripting_tracing_and_exporting_work_inside_a_profile():
    model, x = nn.Sequential(nn.Linear(FEATURES, 3), nn.ReLU()), floats()
    encoder = nn.TransformerEncoderLayer(FEATURES, 2, 8, batch_first=True)
    with rp.profile() as run:
        encoder(x)
        torch.jit.script(encoder)
        traced, symbolic = torch.jit.trace(model, x), torch.fx.symbolic_trace(model)
        exported = torch.export.export(model, (x,)).module()
    assert run._result.failure is None
    assert run.uncounted == {}
    assert all(torch.equal(made(x), model(x)) for made in (traced, symbolic, exported))


def test_a_data_loader_with_workers_is_timed_as_loading():
    model = Dense()
    with rp.profile() as run:
        for x in torch.utils.data.DataLoader(list(floats()), batch_size=2, num_workers=1):
            model(x)
    assert run.forward.macs == ROWS * WIDTH * LSTM_MACS
    assert 0 < run.timing.loading <= run.timing.outside


def test_a_model_of_fake_tensors_is_counted():
    with FakeTensorMode():
        model, x = nn.Linear(FEATURES, 3), torch.empty(ROWS, WIDTH, FEATURES)
        with rp.profile() as run:
            model(x)
    (note,) = run.notes
    assert (run.forward.macs, "its values cannot be read" in note) == (ROWS * WIDTH * FEATURES * 3, True)
