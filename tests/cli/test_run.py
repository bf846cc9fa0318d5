"""``rnnprof run`` in real processes, with plain ``python`` as the oracle."""

import re
import sys

import pytest

from jupyter_rnnprof.cli.main import main
from jupyter_rnnprof.recording.file import open_recording
from jupyter_rnnprof.results import storage
from tests.cli.processes import MODEL, MODEL_MACS, execute

PROFILER = [sys.executable, "-m", "jupyter_rnnprof", "run"]
BARE_PROFILER = [
    sys.executable,
    "-c",
    "import sys; sys.modules.update(dict.fromkeys('IPython plotly ipywidgets anywidget pandas safetensors'.split()))\n"
    "from jupyter_rnnprof.cli.main import main; sys.exit(main())",
    "run",
]

EVERYTHING = """
import atexit, os, pickle, sys, threading

os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "2"
import jupyter_rnnprof as rp
rp.BucketBatchSampler
import torch
from beside import ROWS

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return ROWS
    def __getitem__(self, index):
        return torch.full((3,), float(index))

if __name__ == "__main__":
    print(__file__, __spec__, __package__, sys.argv, sys.path[0], sorted(globals()), input())
    print(torch.get_num_threads(), threading.active_count())
    atexit.register(lambda: print("at exit", type(pickle.loads(pickle.dumps(Rows())))))
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 5)
    for method in ("fork", "spawn"):
        for rows in torch.utils.data.DataLoader(Rows(), 2, shuffle=True, num_workers=1, multiprocessing_context=method):
            print(model(rows).tolist())
    os.chdir("/")
    print("last words", file=sys.stderr)
    sys.exit(7)
"""


def test_a_script_sees_and_does_what_it_would_under_python_with_no_jupyter_installed(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "train.py").write_text(EVERYTHING)
    (tmp_path / "code" / "beside.py").write_text("ROWS = 4")
    words = ["code/train.py", "-o", "mine", "--", "--help", "--steps", "-m", "a b"]
    plain = execute(tmp_path, sys.executable, *words, input="typed")
    profiled = execute(tmp_path, *BARE_PROFILER, "-o", "run.json", "--fail-on-leak", *words, input="typed")
    assert "at exit <class '__main__.Rows'>" in plain.stdout
    assert (profiled.returncode, profiled.stdout) == (7, plain.stdout)
    assert profiled.stderr.startswith(plain.stderr)
    assert "240 FLOP" in profiled.stderr
    assert "failed" not in profiled.stderr
    assert storage.read(tmp_path / "run.json").forward.macs == 4 * MODEL_MACS


def test_a_module_that_fails_gives_pythons_traceback_and_leaves_its_profile(tmp_path):
    (tmp_path / "package").mkdir()
    set_up = "import sys, time, torch; time.sleep(0.1); print(__name__, __package__, sys.argv, sys.path[0])"
    source = f"{set_up}{MODEL}model(torch.ones(7))"
    (tmp_path / "package" / "__main__.py").write_text(source)
    plain = execute(tmp_path, sys.executable, "-m", "package", "-o")
    profiled = execute(tmp_path, *PROFILER, "-orun.json", "-m", "package", "-o")
    assert "RuntimeError" in plain.stderr
    assert (profiled.returncode, profiled.stdout) == (1, plain.stdout)
    # Any global hook sends a call down another path of torch's own Module.__call__.
    ours, theirs = (re.sub(r'  File ".*module.py".*\n(    .*\n)+', "", done.stderr) for done in (profiled, plain))
    assert ours.startswith(theirs)
    result = storage.read(tmp_path / "run.json")
    assert (result.forward.macs, result.stopped_by) == (MODEL_MACS, "RuntimeError")
    assert result.steps[0].start < 0.1


LOOP = """
import os, threading, time, torch

def train():
    rnn = torch.nn.GRU(2, 3)
    for width in range(2, 9):
        sizes = [width, 1]
        rnn(torch.randn(width, 2, 2))[0].sum().backward()
    print("saved while running:", os.path.exists("run.json"), flush=True)

train()
if os.fork():
    os.wait()
    threading.Thread(target=lambda: (time.sleep(0.5), print("from a thread"))).start()
"""


def test_flags_choose_the_steps_the_lengths_and_the_recording(tmp_path):
    (tmp_path / "statistics.py").write_text(LOOP)  # A name that the profiler's own imports must not pick up.
    flags = "-o run.json --skip 2 --steps=3 --lengths sizes --budget 0.3 --record layers.st --record-steps 9"
    done = execute(tmp_path, *PROFILER, *flags.split(), "--record-layers", "rnn,GRU", "statistics.py")
    assert (done.returncode, done.stdout) == (0, "saved while running: True\nfrom a thread\n"), done.stderr
    assert done.stderr.count("rnnprof: saved") == 1
    result, per_step = storage.read(tmp_path / "run.json"), 3 * 3 * (2 + 3)
    assert (result.forward.macs, result.forward.useful_macs) == (2 * (4 + 5 + 6) * per_step, (5 + 6 + 7) * per_step)
    assert {"packed", "dense"} <= result.comparison.seconds.keys()
    recording = open_recording(tmp_path / "layers.st")
    assert [recording.tensors[call.tensors["input"].key].shape[0] for call in recording.manifest.calls] == [4, 5, 6]
    assert all("lengths" in call.tensors for call in recording.manifest.calls)


def test_a_script_that_ends_within_its_warm_up_keeps_the_earlier_profile(tmp_path):
    (tmp_path / "train.py").write_text(MODEL)
    (tmp_path / "run.json").write_text("earlier")
    done = execute(tmp_path, *PROFILER, "-o", "run.json", "--skip", "9", "train.py")
    assert (done.returncode, (tmp_path / "run.json").read_text()) == (0, "earlier")
    assert "within its 9 warm-up steps" in done.stderr
    assert "No PyTorch model ran" not in done.stderr


def test_a_script_that_fails_before_importing_torch_keeps_the_earlier_profile(tmp_path):
    (tmp_path / "train.py").write_text("def broken(:")
    (tmp_path / "run.json").write_text("earlier")
    plain, profiled = (
        execute(tmp_path, *start, "train.py") for start in ([sys.executable], [*PROFILER, "-o", "run.json"])
    )
    assert profiled.returncode == plain.returncode == 1
    assert profiled.stderr == plain.stderr
    assert (tmp_path / "run.json").read_text() == "earlier"


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("-o absent/run.json train.py", "absent/run.json cannot be written"),
        ("-o . train.py", "is a folder"),
        ("-o train.py train.py", "different files"),
        ("-o run.json --record absent/layers train.py", "absent/layers cannot be written"),
        ("--record-steps 2 train.py", "--record PATH"),
        ("-o run.json other.py", "other.py cannot be read"),
        ("-o run.json", "No script"),
    ],
)
def test_a_mistake_is_refused_before_the_script_starts(tmp_path, monkeypatch, capsys, words, named):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text("open('ran', 'w')")
    assert main(["run", *words.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert named in line
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]


@pytest.mark.parametrize("words", ["--step 3 train.py", "--steps none train.py", "-o"])
def test_a_mistyped_flag_gets_one_line(capsys, words):
    with pytest.raises(SystemExit, match="2"):
        main(["run", *words.split()])
    (line,) = capsys.readouterr().err.splitlines()
    assert words.split()[0] in line
    assert line.endswith("See rnnprof run --help.")


def test_without_reruns_the_forward_runs_once_and_a_pipe_gets_one_profile(tmp_path):
    hook = "torch.nn.Linear.forward = lambda self, x, lengths: open('calls', 'a').write('x') and x @ self.weight.T"
    (tmp_path / "train.py").write_text(f"import torch\n{hook}\ntorch.nn.Linear(3, 5)(torch.ones(2, 4, 3), [4, 2])")
    done = execute(tmp_path, *PROFILER, "--no-rerun", "--fail-on-leak", "-o", "/dev/stdout", "train.py")
    assert done.returncode == 4
    (tmp_path / "run.json").write_text(done.stdout)
    assert (storage.read(tmp_path / "run.json").forward.macs, (tmp_path / "calls").read_text()) == (120, "x")


def test_a_command_that_needs_a_missing_package_names_it(tmp_path):
    bare = BARE_PROFILER[2].replace("IPython", "nbformat")
    done = execute(tmp_path, sys.executable, "-c", bare, "report", "run.json")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "report needs nbformat" in done.stderr
