"""Re-runs in a fresh process, as on macOS, Windows and CUDA. Starting one is slow, so each test has many models."""

import functools
import importlib.util
import subprocess
import sys
import tempfile
from multiprocessing.shared_memory import SharedMemory

import pytest
import torch
import transformers
from torch import nn

import jupyter_rnnprof as rp
from jupyter_rnnprof.rerun import memory
from tests.profiling import FEATURES, LENGTHS, POSITIONS, by_name, floats, ids, is_real, profiled
from tests.rerun.models import PER_POSITION, Scores, needs_fork, never_fork

PLUG_IN = """
from torch import nn
class Model(nn.Module):
    def forward(self, x):
        return x @ x.mT
"""


def models(folder, log):
    """Each is of a kind that plain pickling does not take."""
    ramp = functools.lru_cache(lambda width: torch.linspace(1, 2, width)[:, None])
    outside = nn.Linear(FEATURES, FEATURES)

    class Square(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, x):
            return nn.ReLU()(self.inner(x)) @ x.mT

    class Unsaveable:
        def __call__(self, x):
            return x

        def __getstate__(self):
            raise TypeError("unwrap it first")

    class Forgetful:
        def __init__(self):
            self.classes = 1  # cloudpickle takes torch.classes along for a method that names both.

        def __call__(self, x):
            with torch.backends.cudnn.flags(enabled=False):
                assert torch.is_deterministic_algorithms_warn_only_enabled()
                return x * self.classes

        def __getstate__(self):
            vars(self)["edited"] = True
            return vars(self)

    class Cleaning:
        def __call__(self, x):
            return x

        def __del__(self):
            (folder / "cleaned").touch()

    class Ruled(nn.Module):
        def forward(self, x):
            return x

    rp.register_rule(Ruled)(lambda layer, inputs, output: len(output) * output.size(1) ** 2)
    unused = torch.library.custom_op(
        "notebook::unused", lambda x: x + 1, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    rp.register_rule(unused)(lambda operator, inputs, output: 1)
    (folder / "plug_in.py").write_text(PLUG_IN)
    spec = importlib.util.spec_from_file_location("plug_in", folder / "plug_in.py")
    plug_in = sys.modules["plug_in"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(plug_in)
    return {
        "cached": Square(lambda x: x * ramp(x.size(1))),
        "logging": Square(lambda x: print("step", file=log, flush=True) or x),
        "parametrised": Square(nn.utils.parametrizations.weight_norm(nn.Linear(FEATURES, FEATURES))),
        "scripted": Square(torch.jit.script(nn.Sequential(nn.Linear(FEATURES, FEATURES)))),
        "traced": Square(torch.jit.trace(lambda x: x * 2, torch.ones(1))),
        "compiled": torch.compile(Square(nn.Linear(FEATURES, FEATURES)), backend="eager"),
        "outside": Square(lambda x: outside(x)),
        "unsaveable": Square(Unsaveable()),
        "forgetful": Square(Forgetful()),
        "cleaning": Square(Cleaning()),
        "ruled": Square(Ruled()),
        "by path": plug_in.Model(),
    }


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("own_rules")
def test_a_fresh_process_finds_the_waste_that_running_each_row_alone_does(tmp_path, monkeypatch, request):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.use_deterministic_algorithms(True, warn_only=True)
    request.addfinalizer(functools.partial(torch.use_deterministic_algorithms, False))
    never_fork(monkeypatch)
    monkeypatch.setitem(sys.modules, "plug_in", None)
    monkeypatch.setattr(tempfile, "tempdir", str(scratch := tmp_path / "scratch"))
    scratch.mkdir()
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    bert = transformers.BertModel(transformers.BertConfig(vocab_size=99, **sizes))
    with open(tmp_path / "log", "w") as log:
        zoo, x, tokens, mask = models(tmp_path, log), floats().requires_grad_(), ids(), is_real()

        def train(x, tokens, mask):
            for name in zoo:
                zoo[name](x).sum().backward()
            bert(tokens, mask).pooler_output.sum().backward()

        with rp.profile() as run:
            train(x, tokens, mask)
        found = {layer.name: (layer.forward.useful_macs, layer.backward.useful_macs) for layer in run.layers}
        assert (tmp_path / "log").read_text() == "step\n"
        with rp.profile(rerun=False) as alone:
            for row, length in enumerate(LENGTHS):
                train(*(batch[row : row + 1, :length] for batch in (x, tokens, mask)))
    assert found == {layer.name: (layer.forward.macs, layer.backward.macs) for layer in alone.layers}
    assert vars(zoo["forgetful"].inner) == {"classes": 1}
    assert not any("run again" in note for note in run.notes)
    assert (list(scratch.glob("rnnprof*")), (tmp_path / "cleaned").exists()) == ([], False)


def test_a_model_that_cannot_be_carried_keeps_what_needs_none_of_its_code(monkeypatch):
    never_fork(monkeypatch)
    numbers = (number for number in range(99))
    run = profiled(Scores(lambda: next(numbers)), floats(), backward=True)
    assert (run.forward.useful_macs, by_name(run)["model.rnn"].forward.useful_macs) == (None, POSITIONS * PER_POSITION)
    assert "cannot be carried to another process (TypeError: cannot pickle 'generator'" in run.notes[0]
    assert {"packed", "dense"} <= set(run.compare(budget=1).seconds)
    assert (run.what_if().seconds, run.timing.forward > 0, next(numbers)) == (None, True, 1)


AT_IMPORT = """
import os, sys
from torch import nn
SEEN = sys.argv[1:], os.environ.get("RANK")
log = open(__file__ + ".log", "MODE")
class Model(nn.Module):
    def forward(self, x):
        print(SEEN, file=log, flush=True)
        return x @ x.mT
"""


def test_a_module_imported_anew_gets_the_arguments_but_cannot_join_the_job_or_wipe_a_file(tmp_path, monkeypatch):
    never_fork(monkeypatch)
    monkeypatch.setattr(sys, "argv", ["train.py", "--big"])
    monkeypatch.setenv("RANK", "0")
    monkeypatch.syspath_prepend(tmp_path)
    for name, mode in (("appends", "a"), ("wipes", "w")):
        (tmp_path / f"{name}.py").write_text(AT_IMPORT.replace("MODE", mode))
        monkeypatch.setitem(sys.modules, name, importlib.import_module(name))
    appending, wiping = (sys.modules[name].Model() for name in ("appends", "wipes"))
    with rp.profile() as run:
        appending(floats())
        wiping(floats())
    assert "would wipe" in run.notes[0]
    logs = [set((tmp_path / f"{name}.py.log").read_text().splitlines()) for name in ("appends", "wipes")]
    assert logs == [{"(['--big'], '0')", "(['--big'], None)"}, {"(['--big'], '0')"}]
    for name in ("appends", "wipes"):
        sys.modules[name].log.close()


def test_what_other_processes_share_is_not_carried(monkeypatch):
    never_fork(monkeypatch)
    shared = SharedMemory(create=True, size=1)
    try:
        assert "can reach a SharedMemory" in profiled(Scores(lambda: shared.buf[0]), floats()).notes[0]
    finally:
        shared.close()
        shared.unlink()


def test_a_model_whose_copy_would_not_fit_is_not_carried(monkeypatch):
    never_fork(monkeypatch)
    monkeypatch.setattr(memory, "room_on", lambda device: 1024)
    run = profiled(Scores(), floats())
    assert "a copy of it does not fit in the 1.00 KiB that cpu has to spare" in run.notes[0]


WITH_ACCELERATOR = """
import torch, jupyter_rnnprof as rp
from torch import nn
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend
from jupyter_rnnprof.rerun import child

_setup_privateuseone_for_python_backend()  # Starts autograd's device threads, as a GPU does.

class Square(torch.autograd.Function):
    forward = staticmethod(lambda context, x: context.save_for_backward(x) or x @ x.mT)
    backward = staticmethod(lambda context, gradient: (gradient + gradient.mT) @ context.saved_tensors[0])

class Model(nn.Linear):
    def forward(self, x, lengths, square):
        return square(super().forward(x))

for square in (lambda x: x @ x.mT, lambda x: Square.apply(x)):
    with rp.profile() as run:
        Model(2, 3)(torch.ones(2, 9, 2), torch.tensor([9, 4]), square).sum().backward()
    print(run.backward.useful_macs, child._idle[0][1].forked)
run._session.calibrate(budget=1)
print(run.what_if().seconds > 0)
"""


@needs_fork
def test_with_an_accelerator_present_only_a_real_backward_needs_a_fresh_process():
    done = subprocess.run([sys.executable, "-c", WITH_ACCELERATOR], capture_output=True, text=True, check=True)
    weights, pairs = 13 * 2 * 3, 3 * (9**2 + 4**2)
    assert done.stdout.split() == [str(weights + 2 * pairs), "True", str(weights + pairs), "False", "True"]
