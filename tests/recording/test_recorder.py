import copy
import threading

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.modules import module as modules
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

import jupyter_rnnprof as rp
from jupyter_rnnprof.recording.check import check
from jupyter_rnnprof.recording.file import open_recording
from jupyter_rnnprof.recording.recorder import Recorder
from jupyter_rnnprof.recording.recurrent import recurrent_layers
from jupyter_rnnprof.rules.registry import RECORDERS
from jupyter_rnnprof.session import Session
from jupyter_rnnprof.support.errors import InputError

CPU = torch.device("cpu")
LENGTHS = [3, 5, 1]


class Tagger(nn.Module):
    def __init__(self, packed=True):
        super().__init__()
        self.packed = packed
        self.embed = nn.Embedding(20, 4, padding_idx=0)
        self.rnn = nn.LSTM(4, 6, 2, batch_first=True, dropout=0.3, bidirectional=True)
        self.head = nn.Sequential(nn.Linear(12, 12), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(12, 3))

    def forward(self, ids, lengths):
        x = self.embed(ids)
        if not self.packed:
            return self.head(self.rnn(x)[0])
        x = self.rnn(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))[0]
        return self.head(pad_packed_sequence(x, batch_first=True)[0])


def train(model, steps):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(steps):
        lengths = torch.tensor(LENGTHS)
        ids = torch.randint(1, 20, (3, 5)) * (torch.arange(5) < lengths[:, None])
        optimizer.zero_grad()
        model(ids, lengths).square().sum().backward()
        optimizer.step()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "layers.safetensors"


def recorded(path, work, **options):
    with Recorder(path, **options) as recorder:
        work()
    recorder.save()
    return open_recording(path)


def profiled(path, model, turns, skip=0, **options):
    recorder = Recorder(path, **options)
    with rp.Profile(Session(recorder, skip=skip)) as run:
        train(model, turns)
    recorder.save(run._result)
    return open_recording(path), run


def values(recording, call):
    """By name, read with the format's own library."""
    stored = load_file(recording.path)
    gradients = {f"{name}.grad": stored[each.gradient] for name, each in call.tensors.items() if each.gradient}
    return {name: stored[each.key] for name, each in call.tensors.items()} | gradients


def assert_replays(recording, *, gradients=True):
    for call in recording.manifest.calls:
        outcome = check(recording, call, CPU)
        assert (outcome.skipped, outcome.differs) == (None, False), outcome
        assert (outcome.gradient_error is not None) == gradients, call.layer


def hooks():
    return {name: dict(table) for name, table in vars(modules).items() if name.startswith("_global_") and table}


def test_it_stores_what_autograd_itself_gives(path):
    rnn, x = nn.LSTM(4, 6), torch.randn(5, 3, 4, requires_grad=True)
    state = [torch.randn(1, 3, 6, requires_grad=True) for _ in range(2)]
    with Recorder(path) as recorder:
        packed = pack_padded_sequence(x, LENGTHS, enforce_sorted=False)
        output, (h_n, _) = rnn(packed, hx=state)
        packed.data.retain_grad()
        (output.data.square().sum() + 3 * h_n.sum()).backward()
    recorder.save()
    recording = open_recording(path)
    found = values(recording, recording.manifest.calls[0])
    assert found["lengths"].tolist() == LENGTHS
    expected = {"input": packed.data, "h0": state[0], "c0": state[1], **dict(rnn.named_parameters())}
    for name, tensor in expected.items():
        assert torch.equal(found[name], tensor)
        torch.testing.assert_close(found[f"{name}.grad"], tensor.grad)
    assert torch.equal(found["output.grad"], 2 * found["output"])
    assert found["h_n.grad"].unique().tolist() == [3]
    assert "c_n.grad" not in found
    assert_replays(recording)


@pytest.mark.parametrize("packed", [True, False])
def test_under_the_profiler_it_changes_neither_the_run_nor_the_counts(path, packed):
    model, before = Tagger(packed), hooks()
    twin, state = copy.deepcopy(model), torch.get_rng_state()
    recording, run = profiled(path, model, 4, skip=1, steps=2)
    after = torch.get_rng_state()
    torch.set_rng_state(state)
    train(twin, 4)
    assert torch.equal(after, torch.get_rng_state())
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        assert torch.equal(ours, theirs)
        assert torch.equal(ours.grad, theirs.grad)
    assert hooks() == before
    with rp.profile() as plain:
        train(twin, 3)
    assert (run.forward, run.backward) == (plain.forward, plain.backward)
    names = ["model.embed", "model.rnn", "model.head.0", "model.head.3"]
    assert [(call.step, call.layer) for call in recording.manifest.calls] == [
        (n, name) for n in (0, 1) for name in names
    ]
    assert_replays(recording)
    ((layer,), notes) = recurrent_layers(recording, CPU)
    assert [call.lengths for call in layer.calls] == [tuple(LENGTHS)] * 2
    assert (layer.written, layer.backward, notes) == ("packed" if packed else "dense", True, [])


def test_a_bare_layer_is_recorded_from_its_first_step_after_the_warm_up(path):
    rnn, recorder = nn.GRU(2, 3), Recorder(path, steps=2)
    with rp.Profile(Session(recorder, skip=2)):
        for width in range(1, 7):
            rnn(torch.randn(width, 1, 2))[0].sum().backward()
    recorder.save()
    recording = open_recording(path)
    assert [len(values(recording, call)["input"]) for call in recording.manifest.calls] == [3, 4]


def randn(*shape, **options):
    return torch.randn(*shape, requires_grad=True, **options)


def attend(layer):
    x = randn(5, 2, 4)
    return layer(x, x, x, key_padding_mask=torch.arange(5) >= torch.tensor([[5], [2]]), need_weights=False)


def loop(cell):
    state, inputs = None, randn(4, 3, 2)
    for x in inputs:
        state = cell(x, state)
    return state


def packed(rnn):
    return rnn(pack_padded_sequence(randn(5, 3, 2), sorted(LENGTHS, reverse=True)))[0].data


def twice_in_bfloat16(layer):
    with torch.autocast("cpu"):
        return layer(layer(randn(3, 4))).float()


def with_residual(layer):
    x = randn(2, 3, 4) * 2
    return layer(x) + x


LAYERS = {
    "projected": (lambda: nn.LSTM(2, 4, 2, bias=False, proj_size=3), packed),
    "relu": (lambda: nn.RNN(2, 3, nonlinearity="relu", bidirectional=True), packed),
    "unbatched": (lambda: nn.GRU(2, 3).double(), lambda rnn: rnn(randn(5, 2).double(), randn(1, 3).double())),
    "accelerated": (lambda: rp.accelerate(nn.GRU(2, 3)), packed),
    "parametrized": (lambda: parametrizations.weight_norm(nn.GRU(2, 3), "weight_hh_l0"), packed),
    "one state for both": (lambda: nn.LSTM(2, 3), lambda rnn: rnn(randn(5, 1, 2), (randn(1, 1, 3),) * 2)),
    "cell": (lambda: nn.LSTMCell(2, 3), loop),
    "gru cell": (lambda: nn.GRUCell(2, 3), loop),
    "residual": (lambda: nn.Linear(4, 4), with_residual),
    "changed in place": (lambda: nn.Linear(4, 4), lambda layer: layer(randn(2, 3, 4)).relu_()),
    "transposed and changed": (lambda: nn.GRU(2, 3, batch_first=True), lambda rnn: rnn(randn(4, 5, 2))[0].mul_(2)),
    "autocast": (lambda: nn.Linear(4, 4), twice_in_bfloat16),
    "frozen": (lambda: nn.Linear(4, 4).requires_grad_(False), with_residual),
    "checkpoint": (lambda: nn.Linear(4, 4), lambda layer: checkpoint(layer, randn(2, 4), use_reentrant=False)),
    "sparse": (lambda: nn.Embedding(9, 3, sparse=True, max_norm=1.0), lambda layer: layer(torch.tensor([[1, 1, 4]]))),
    "convolution": (lambda: nn.Conv1d(4, 2, 3, 2, 1, groups=2, padding_mode="reflect"), lambda c: c(randn(2, 4, 9))),
    "transposed": (lambda: nn.ConvTranspose1d(2, 2, 3, 2), lambda layer: layer(randn(1, 2, 4), output_size=[10])),
    "norms": (
        lambda: nn.Sequential(nn.Conv1d(2, 3, 1), nn.BatchNorm1d(3), nn.BatchNorm1d(3, momentum=None), nn.LayerNorm(5)),
        lambda m: m(randn(4, 2, 5)),
    ),
    "attention": (lambda: nn.MultiheadAttention(4, 2, dropout=0.2), attend),
}


def loss_of(output):
    if isinstance(output, tuple):
        return sum(loss_of(part) for part in output if part is not None)
    return (output * torch.randn_like(output)).sum()


@pytest.mark.parametrize("name", LAYERS)
def test_each_call_of_a_standard_layer_replays_alone(path, name):
    build, call = LAYERS[name]
    layer = build()
    recording = recorded(path, lambda: loss_of(call(layer)).backward())
    assert_replays(recording)
    assert recording.manifest.notes == ()
    assert len(recording.manifest.calls) == {"cell": 4, "gru cell": 4, "autocast": 2, "norms": 4}.get(name, 1)


def test_a_loops_weights_are_stored_once_and_its_calls_gradients_add_up(path):
    cell = nn.GRUCell(2, 3)
    recording = recorded(path, lambda: loop(cell).sum().backward())
    calls = recording.manifest.calls
    assert len({call.tensors["weight_hh"].key for call in calls}) == 1
    torch.testing.assert_close(sum(values(recording, call)["weight_hh.grad"] for call in calls), cell.weight_hh.grad)


@pytest.mark.parametrize("create_graph", [False, True])
def test_autograd_grad_still_works_and_passes_are_not_mixed(path, create_graph):
    cell, x = nn.GRUCell(2, 3), randn(4, 2)
    (expected,) = torch.autograd.grad(cell(x).sum(), x)
    with Recorder(path) as recorder:
        y = cell(x)
        (found,) = torch.autograd.grad(y.sum(), x, retain_graph=True, create_graph=create_graph)
        (y.square().sum() + found.square().sum()).backward()
    recorder.save()
    assert torch.equal(found, expected)
    assert_replays(open_recording(path))


def test_inference_has_no_gradients_to_check(path):
    rnn = nn.LSTM(2, 3).eval()
    assert_replays(recorded(path, torch.inference_mode()(lambda: rnn(torch.randn(4, 2, 2)))), gradients=False)


def test_a_parametrization_is_not_run_an_extra_time(path):
    layer = parametrizations.spectral_norm(nn.Linear(4, 4))
    twin, x = copy.deepcopy(layer), randn(2, 4)
    recording = recorded(path, lambda: layer(x))
    twin(x)
    torch.testing.assert_close(layer.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert "your code" in check(recording, recording.manifest.calls[-1], CPU).skipped


@pytest.mark.parametrize(
    ("layers", "names"),
    [(["rnn"], ["rnn"]), (["model.head"], ["head.0", "head.3"]), (["LSTM", "emb*"], ["embed", "rnn"])],
)
def test_layers_are_chosen_by_name_pattern_class_or_container(path, layers, names):
    model = Tagger()
    recording = recorded(path, lambda: train(model, 1), layers=layers)
    assert [call.layer for call in recording.manifest.calls] == [f"model.{name}" for name in names]


def test_a_layer_that_works_in_place_keeps_its_input_as_it_was(path):
    model = Tagger()
    recording = recorded(path, lambda: train(model, 1), layers=["head.1"])
    found = values(recording, recording.manifest.calls[0])
    assert found["input"].min() < 0
    assert torch.equal(found["output"], found["input"].relu())
    assert torch.equal(found["input.grad"], found["output.grad"] * (found["input"] > 0))


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, x, shift=0):
        return self.scale * x + shift


def test_a_users_rule_decides_what_is_stored_and_its_failure_is_only_a_note(path, monkeypatch):
    monkeypatch.setattr(RECORDERS, "rules", dict(RECORDERS.rules))
    gate, x = Gate(), torch.tensor([1.0, 2.0])

    @rp.register_rule(Gate, kind="record")
    def gate_rule(layer, inputs, output):
        return {"scale": layer.scale, "output": output, "shift": inputs[1]}

    recording = recorded(path, lambda: (gate(x), gate(x, shift=5).sum().backward()))
    (call,) = recording.manifest.calls
    assert {name: each.tolist() for name, each in values(recording, call).items()} == {
        "scale": 2,
        "scale.grad": 3,
        "output": [7, 9],
        "output.grad": [1, 1],
    }
    assert call.settings == {"shift": 5}
    assert "IndexError" in recording.manifest.notes[0]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_model_is_stored_whole(path):
    model = torch.jit.trace(nn.Sequential(nn.Linear(2, 2)), torch.ones(1, 2))
    (call,) = recorded(path, lambda: model(torch.ones(1, 2))).manifest.calls
    assert list(call.tensors) == ["input", "0.weight", "0.bias", "output"]


@pytest.mark.parametrize("max_bytes", [12_000, 60_000, 200_000])
def test_the_file_stays_under_its_cap_and_says_what_it_lacks(path, max_bytes):
    model = Tagger()
    recording = recorded(path, lambda: train(model, 10), max_bytes=max_bytes)
    assert path.stat().st_size <= max_bytes
    assert f"leaves out {40 - len(recording.manifest.calls)} of the calls" in recording.manifest.notes[0]
    assert_replays(recording)


def test_an_interrupt_leaves_no_hook_and_what_came_before_can_be_saved(path):
    layer, before, recorder = nn.Linear(2, 2), hooks(), Recorder(path)

    def interrupted():
        with recorder:
            outputs.append(layer(randn(1, 2)))
            raise KeyboardInterrupt

    outputs = []
    with pytest.raises(KeyboardInterrupt):
        interrupted()
    outputs[0].sum().backward()
    assert hooks() == before
    assert "Recorded 1 call of 1 layer" in recorder.save()
    assert_replays(open_recording(path), gradients=False)


def test_other_threads_transforms_and_meta_tensors_are_left_alone(path):
    layer, ghost = nn.Linear(2, 2), nn.Linear(2, 2, device="meta")
    with Recorder(path, layers=["layer", "ghost", "typo"]) as recorder:
        (thread := threading.Thread(target=layer, args=[torch.ones(2)])).start()
        thread.join()
        torch.vmap(layer)(torch.ones(3, 2))
        ghost(torch.ones(2, device="meta"))
    said = recorder.save()
    assert said.startswith("Nothing was recorded")
    assert "matches 'typo'" in said
    assert not path.exists()


def test_a_path_that_cannot_be_written_is_refused_before_the_run(tmp_path):
    with pytest.raises(InputError, match="cannot be written"):
        Recorder(tmp_path / "absent" / "layers.safetensors")
