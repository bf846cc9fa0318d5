"""``%%rnnprof`` in a real kernel. Where it should act as a plain cell does, the plain cell is the oracle."""

import re

import pytest
from safetensors.numpy import load_file

from jupyter_rnnprof.support.guards import STRICT
from tests.jupyter.kernel import OFTEN, SELDOM, started

SETUP = """
%load_ext jupyter_rnnprof
import asyncio, time, torch
from torch import nn
from unittest import mock
import jupyter_rnnprof as rp
from jupyter_rnnprof.support import progress
progress._DELAY, progress._INTERVAL = 0, 0.001
model, x = nn.Linear(3, 5), torch.randn(4, 6, 3)
rnn = nn.GRU(3, 8, batch_first=True)
packed = nn.utils.rnn.pack_padded_sequence(x, [6, 4, 2, 1], batch_first=True)
"""
LINEAR_MACS = 4 * 6 * 3 * 5
TIMED_PARTS = ("benchmark.compare._compare", "benchmark.calibrate.calibrate")
QUICK = "%%rnnprof -o run --no-compare\n"


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with started(tmp_path_factory.mktemp("kernel")) as kernel:
        assert kernel.run(SETUP).status == "ok"
        yield kernel


@pytest.fixture
def kernel(running):
    running.run(f"run = None\n{SELDOM}")
    return running


def test_the_cell_runs_once_and_shows_one_panel(kernel):
    kernel.run("turns = 0")
    reply = kernel.run(QUICK + "turns += 1\ny = model(x)")
    assert (reply.status, reply.stderr, reply.results) == ("ok", "", [])
    assert kernel.value("turns, y.shape, run.forward.macs") == f"(1, torch.Size([4, 6, 5]), {LINEAR_MACS})"
    assert kernel.value("[layer.name for layer in run.layers]") == "['model']"
    [panel] = reply.displays
    assert "application/vnd.jupyter.widget-view+json" in panel
    assert f"{2 * LINEAR_MACS} FLOP" in panel["text/plain"]


@pytest.mark.parametrize(
    "body",
    [
        "6 * 7",
        "6 * 7;",
        "6 * 7;  # quietly\n\n",
        "a = 6; a * 7",
        "a = 6",
        "'a string'",
        "# only a comment",
        "for a in range(2):\n    a",
        "\n\n  print('indented')\n  1",
        "'''two\n  lines'''",
        "print('$x {x} {{x}}')",
        "!echo from the shell",
        "out = !echo captured\nout",
        "%xmode Context\n1",
        "pwd",
        "%%capture hidden\nprint('hidden')",
        "await asyncio.sleep(0, 'awaited')",
        "async def numbers():\n    yield 1\nasync for n in numbers():\n    print(n)",
        "from math import *\nfloor(2.5)",
        "a = 1\nglobal a\na",
        "def f():\n    return b\nb = 2\nf(), [b for _ in 'x'], 'b' in locals()",
        "import inspect\ndef g():\n    return 1\ninspect.getsource(g)",
        "import sys\nsys.exit(3)",
    ],
)
def test_a_cell_gives_what_the_plain_cell_gives(kernel, body):
    plain, profiled = kernel.run(body), kernel.run(QUICK + body)
    assert (profiled.status, profiled.results, profiled.errors) == (plain.status, plain.results, plain.errors)
    assert profiled.stdout == plain.stdout
    assert len(profiled.panels) == 1


def test_the_last_value_reaches_underscore_and_out(kernel):
    kernel.run(QUICK + "model(x)\n'the value'")
    assert kernel.value("_, Out[len(In) - 1]") == "('the value', 'the value')"


def test_the_shells_choice_of_values_to_show_holds(kernel):
    for mode, results in [("all", ["1", "2"]), ("last_expr_or_assign", ["3"]), ("none", []), ("last_expr", [])]:
        kernel.run(f"get_ipython().ast_node_interactivity = {mode!r}")
        assert kernel.run(QUICK + "1\n2\nc = 3").results == results


def test_a_future_import_holds_in_the_cell_and_after_it(kernel):
    reply = kernel.run(QUICK + "a = 1\nfrom __future__ import annotations\ndef f(a: Missing): pass\nf.__annotations__")
    assert reply.results == ["{'a': 'Missing'}"]
    assert kernel.run("def f(a: Missing): pass").status == "ok"


def test_models_are_seen_across_await_and_under_other_magics(kernel):
    for cell in [
        QUICK + "await asyncio.sleep(0)\nmodel(x);",
        QUICK + "%%time\nmodel(x);",
        "%%time\n" + QUICK + "model(x);",
        "%%capture\n" + QUICK + "model(x);",
    ]:
        kernel.run("run = None")
        assert kernel.run(cell).status == "ok"
        assert kernel.value("run.forward.macs") == str(LINEAR_MACS), cell


def test_run_cell_magic_returns_the_value_and_raises_the_error(kernel):
    call = "get_ipython().run_cell_magic('rnnprof', '-o run --no-compare', {!r})"
    reply = kernel.run("got = " + call.format("model(x)\n6 * 7"))
    assert (len(reply.panels), kernel.value("got, run.forward.macs")) == (1, f"(42, {LINEAR_MACS})")
    assert kernel.run("print(" + call.format("6 * 7;") + ")").stdout == "None\n"
    assert kernel.run("got = " + call.format("1 / 0")).errors == ["ZeroDivisionError"]


def test_torchscript_can_read_a_function_defined_in_the_cell(kernel):
    reply = kernel.run(QUICK + "@torch.jit.script\ndef square(a):\n    return a @ a\nsquare(torch.ones(3, 3));")
    assert reply.status == "ok", reply.traceback
    assert kernel.value("run.forward.macs") == "27"


def frames(traceback):
    """Where each frame points, without the cell's number."""
    return re.findall(r"^(?:Cell In\[\d+\], line|File (\S+):) ?(\d+)", traceback, flags=re.M)


def test_an_error_stops_the_notebook_and_leaves_the_partial_profile(kernel):
    body = "\nrnn(packed)\n\ndef fail():\n    return 1 / 0\nfail()\nrnn(packed)"
    plain, profiled = kernel.run("# a first line\n" + body), kernel.run("%%rnnprof -o run\n" + body)
    assert (profiled.status, profiled.errors) == ("error", ["ZeroDivisionError"])
    assert frames(profiled.traceback) == frames(plain.traceback) == [("", "7"), ("", "6")]
    assert kernel.value("run.forward.macs") == str(13 * 3 * 8 * (3 + 8))
    [panel] = profiled.panels
    assert "ZeroDivisionError stopped the code early" in panel["text/plain"]
    assert "Not measured" in panel["text/plain"]


@pytest.mark.parametrize("body", ["model(torch.ones(2))", "nn.Embedding(2, 2)(torch.tensor([7]))", "x @ x"])
def test_an_error_inside_torch_shows_none_of_the_profilers_frames(kernel, body):
    plain, profiled = kernel.run("# a first line\n" + body), kernel.run(QUICK + body)
    assert profiled.errors == plain.errors != []
    # A watched call takes another way through torch's own module.py, which may be a frame shorter.
    ours, theirs = (
        [(file, line) for file, line in frames(reply.traceback) if not file.endswith("torch/nn/modules/module.py")]
        for reply in (profiled, plain)
    )
    assert ours == theirs


@pytest.mark.parametrize("body", ["print('ran')\n\nif True\n    pass", "print('ran')\n\n  1", "print('ran')\n\nf(1,"])
def test_a_syntax_error_names_its_line_and_runs_nothing(kernel, body):
    plain, profiled = kernel.run("# a first line\n" + body), kernel.run(QUICK + body)
    assert (profiled.errors, profiled.stdout, profiled.displays) == (plain.errors, "", [])
    assert re.findall(r"line (\d+)", profiled.traceback) == re.findall(r"line (\d+)", plain.traceback) == ["4"]


@pytest.mark.parametrize("wait", ["time.sleep(0.01)", "await asyncio.sleep(0.01)"])
def test_an_interrupt_leaves_the_partial_profile_and_no_hook(kernel, wait):
    reply = kernel.run(
        f"%%rnnprof -o run\nmodel(x)\nprint('waiting', flush=True)\nfor i in range(3000): {wait}",
        interrupt_on="waiting",
    )
    assert (reply.status, len(reply.panels)) == ("error", 1)
    kernel.run("model(x);")
    assert kernel.value("run.forward.macs") == str(LINEAR_MACS)
    assert (
        kernel.value("len(nn.modules.module._global_forward_hooks), torch._C._len_torch_function_stack()") == "(0, 0)"
    )


def test_by_default_it_measures_under_a_bar_that_ends_blank(kernel):
    reply = kernel.run("%%rnnprof -o run --budget 0.7\nrnn(packed)[0].data.sum().backward()")
    assert (reply.status, reply.stderr) == ("ok", "")
    assert kernel.value("sorted(run._result.comparison.seconds)[-2:]") == "['dense', 'packed']"
    assert kernel.value("run._result.calibration is None") == "False"
    assert "<progress" in reply.updates[0]["text/html"]
    assert (reply.blanks, reply.displays) == (1, reply.panels)


def test_a_figure_that_is_read_later_shows_its_wait_in_that_cell(kernel):
    assert kernel.run("with rp.profile() as run:\n    rnn(x * (torch.arange(6) < 4)[:, None])").blanks == 0
    reply = kernel.run("run.forward.useful_macs")
    assert "working out the waste" in reply.updates[0]["text/html"]
    assert (reply.blanks, reply.displays, reply.stdout, reply.stderr) == (1, [], "", "")


def test_skip_and_steps_watch_a_part_of_a_cell_that_runs_to_its_end(kernel):
    reply = kernel.run("%%rnnprof -o run --skip 1 --steps 2 --no-compare\nfor n in 1, 2, 3, 4:\n    model(x[:n])\nn")
    assert (reply.results, reply.stderr, len(reply.panels)) == (["4"], "", 1)
    assert kernel.value("run.forward.macs") == str((2 + 3) * 6 * 3 * 5)


def test_no_compare_times_nothing(kernel):
    kernel.run(QUICK + "rnn(packed);")
    assert kernel.value("run._result.comparison, run._result.calibration") == "(None, None)"


def test_an_interrupt_during_the_comparison_keeps_the_profile(kernel):
    kernel.run("wide = nn.GRU(3, 512, num_layers=4, batch_first=True)")
    reply = kernel.run("%%rnnprof -o run --budget 100\nwide(packed)[0].data.sum().backward()", interrupt_on="against")
    assert reply.errors == ["KeyboardInterrupt"]
    assert "interrupted" in reply.stderr
    assert (reply.blanks, reply.displays) == (1, reply.panels)
    assert kernel.value("run.forward.macs") == str(13 * 3 * 512 * (3 + 512 + 3 * 1024))


@pytest.mark.parametrize("part", ["watched_run.Watcher", *TIMED_PARTS, "api.Profile.panel"])
def test_a_failure_of_ours_is_reported_and_the_cell_succeeds(kernel, part):
    kernel.run(
        f"patches = [mock.patch('jupyter_rnnprof.{part}', side_effect=OSError('our fault')), "
        f"mock.patch.dict('os.environ', {STRICT}='')]\n[patch.start() for patch in patches];"
    )
    reply = kernel.run("%%rnnprof --budget 0.05\nrnn(packed)\n'done'")
    kernel.run("mock.patch.stopall()")
    assert (reply.status, reply.results) == ("ok", ["'done'"])
    assert len(reply.panels) == (part in TIMED_PARTS)
    report = " ".join((reply.panels[0]["text/plain"] if reply.panels else reply.stderr).split())
    assert re.search(r"(The profiler failed while timing [\w ]+: |rnnprof: [\w ]+ failed \()OSError: our fault", report)
    assert ("Forward" in reply.stdout) == (part == "api.Profile.panel")


LOOP = "for batch in ({'sizes': [6, 1, 1, 1]}, {'sizes': [6, 5, 4, 3]}):\n    model(x)"


@pytest.mark.parametrize(
    "body", [LOOP, "batch = {'sizes': [6] * 4}\ndef train():\n    " + LOOP.replace("\n", "\n    ") + "\ntrain()"]
)
def test_lengths_may_name_the_loops_variable(kernel, body):
    reply = kernel.run('%%rnnprof -o run --lengths batch["sizes"] --no-compare\n' + body)
    assert reply.stderr == ""
    assert kernel.value("run.forward.useful_macs") == str((9 + 18) * 3 * 5)


def test_lengths_that_never_exist_are_reported(kernel):
    reply = kernel.run("%%rnnprof -o run --no-compare --lengths lenghts\nmodel(x);")
    assert reply.status == "ok"
    assert "name 'lenghts' is not defined" in reply.stderr
    assert kernel.value("run.forward.useful_macs") == "None"


def test_pad_id_may_be_a_variable(kernel):
    kernel.run("PAD, tagger = 7, nn.Sequential(nn.Embedding(9, 3), model)")
    kernel.run("%%rnnprof -o run --no-compare --pad-id PAD\ntagger(torch.tensor([[1, 0, 3], [0, 2, 7]]));")
    assert kernel.value("run.forward.useful_macs") == str(5 * 3 * 5)


@pytest.mark.parametrize("ending", ["", "1 / 0"])
def test_record_stores_the_chosen_layers_even_after_an_error(kernel, tmp_path, ending):
    path = tmp_path / "a layer.safetensors"
    flags = f'--record "{path}" --record-layers GRU --record-steps 2 --no-compare'
    reply = kernel.run(f"%%rnnprof {flags}\nfor i in range(3):\n    rnn(packed), model(x)\n{ending}")
    assert reply.errors == ["ZeroDivisionError"] * bool(ending), reply.traceback
    assert (len(reply.panels), reply.stderr) == (1, "")
    assert "Recorded 2 calls of 1 layer" in reply.stdout
    assert "The times include copying tensors" in reply.panels[0]["text/plain"]
    assert any("weight_hh_l0" in name for name in load_file(path))


@pytest.mark.parametrize("flags", ["--frobnicate", "--pad-id missing", "--record no/such/folder/file"])
def test_a_wrong_flag_gives_the_usage_and_runs_nothing(kernel, flags):
    reply = kernel.run(f"%%rnnprof {flags}\nprint('ran')")
    assert (reply.status, reply.stdout, reply.displays, reply.traceback) == ("error", "", [], "")
    assert flags.split()[0] in reply.stderr
    assert "usage: %%rnnprof [-o NAME]" in reply.stderr


def test_the_help_explains_every_flag(kernel):
    text = kernel.value("get_ipython().object_inspect('%%rnnprof')['docstring']")
    assert all(
        flag in text for flag in ["-o NAME", "--lengths EXPR", "--pad-id ID", "--no-compare", "--budget SECONDS"]
    )


def test_a_cell_without_a_model_says_so(kernel):
    [panel] = kernel.run("%%rnnprof\nsum(range(10));").displays
    assert "No PyTorch model ran" in panel["text/plain"]
    assert "No PyTorch model ran" in panel["text/html"]


def test_unloading_leaves_nothing_and_reloading_doubles_nothing(kernel):
    registered = "len(get_ipython().input_transformers_post), len(get_ipython().ast_transformers)"
    kernel.run("%unload_ext jupyter_rnnprof")
    assert kernel.value(registered) == "(0, 0)"
    assert "not found" in kernel.run(QUICK + "model(x);").stderr
    kernel.run("%load_ext jupyter_rnnprof\n%reload_ext jupyter_rnnprof")
    assert kernel.value(registered) == "(1, 1)"
    assert len(kernel.run(QUICK + "model(x);").panels) == 1


NOISY = """
import logging, sys, ipywidgets
from IPython.display import display
log, stream, label = logging.Logger("model"), sys.stdout, ipywidgets.Label()
log.addHandler(logging.StreamHandler(sys.stderr))
class Noisy(nn.Linear):
    def forward(self, x, lengths):
        print("printed", file=stream, flush=True)
        log.error("logged")
        display("displayed")
        label.value += "x"
        return super().forward(x) @ x.mT
noisy = Noisy(3, 3)
"""


@pytest.mark.parametrize("flag", ["--budget 0.1", "--no-rerun"])
def test_a_rerun_shows_nothing_in_the_notebook(kernel, flag):
    kernel.run(NOISY)
    reply = kernel.run(f"%%rnnprof -o run {flag}\nnoisy(x, torch.tensor([6, 4, 2, 1]));")
    assert (reply.status, reply.stdout, reply.stderr) == ("ok", "printed\n", "logged\n")
    assert sum("displayed" in data["text/plain"] for data in reply.displays) == 1
    assert kernel.value("run.forward.useful_macs, label.value") == f"({9 * 13 + 3 * 57}, 'x')"


@pytest.mark.parametrize("flag", ["", "-o run"])
def test_running_a_cell_again_frees_the_old_model(kernel, flag):
    kernel.run("import gc, torch.multiprocessing.reductions as shared\nweights = []")
    for _ in range(3):
        reply = kernel.run(
            f"%%rnnprof {flag} --no-compare\nbuilt = nn.GRU(3, 8)\nbuilt(packed)\n"
            "weights.append(shared.StorageWeakRef(built.weight_hh_l0.untyped_storage()))"
        )
        assert len(reply.panels) == 1
    kernel.run("gc.collect();")
    assert kernel.value("[weight.expired() for weight in weights]") == "[True, True, False]"


def test_an_interrupt_during_the_probes_shows_the_counts_and_starts_no_other(kernel, tmp_path):
    kernel.run(
        "import os\nhome = os.getpid()\nclass Stuck(nn.Linear):\n    def forward(self, x, lengths):\n"
        f"        if os.getpid() != home:\n            open({str(tmp_path / 'probes')!r}, 'a').write('x')\n"
        "            os.kill(home, 2), time.sleep(3600)\n        return super().forward(x)"
    )
    reply = kernel.run("%%rnnprof -o run\nStuck(3, 5)(x, [6, 4, 2, 1]);")
    assert (reply.errors, (tmp_path / "probes").read_text()) == (["KeyboardInterrupt"], "x")
    assert f"{2 * LINEAR_MACS} FLOP" in reply.panels[0]["text/plain"]


def test_leaks_are_checked_without_timing_and_an_interrupt_there_keeps_the_waste(kernel):
    kernel.run("both = nn.GRU(3, 2, batch_first=True, bidirectional=True)")
    cell = "%%rnnprof -o run --no-compare --lengths [6, 4, 2, 1]\nboth(x);"
    with_interrupt = "patch = mock.patch('jupyter_rnnprof.watched_run.check_leaks', side_effect=KeyboardInterrupt)"
    kernel.run(f"{with_interrupt}\npatch.start();")
    reply = kernel.run(cell)
    kernel.run("patch.stop();")
    assert reply.errors == ["KeyboardInterrupt"]
    assert re.search(r"Padding waste +46%.*\nLeaks +unknown", reply.panels[0]["text/plain"])  # 11 of 24 positions.
    assert kernel.value("[leak.layer for leak in run.leaks()]") == "['both']"
    assert kernel.run(cell).panels[0]["text/plain"].startswith("Leak: ")


STEPS = "for n in range(4):\n    rnn(packed)\n"


@pytest.fixture
def live(kernel):
    """A kernel in which every cell is long, and no wait after it is."""
    kernel.run(f"{OFTEN}\nprogress._DELAY = 1e9\nfrom IPython.display import clear_output, display")
    yield kernel
    kernel.run("progress._DELAY = 0")


def kinds(reply):
    return [kind for kind, _ in reply.order]


def test_a_long_cell_shows_its_figures_so_far_and_keeps_only_the_panel(live):
    reply = live.run(QUICK + STEPS)
    # Each step has 13 real frames of 24, for 3 gates of 8 x (3 + 8) multiply-accumulates.
    assert re.search(r"Steps: 4; Throughput: [\d.]+k? frames/s; Forward: 27.5 kFLOP; Padding: 46%", reply.live[-1])
    assert (reply.blanks, reply.displays, reply.stdout, reply.stderr) == (1, reply.panels, "", "")
    assert live.value("'clear_output' in vars(get_ipython().display_pub)") == "False"


def test_the_figures_and_the_bar_after_them_share_one_output(live):
    reply = live.run(QUICK + "progress._DELAY = 0\n" + STEPS)
    assert reply.live
    assert "<progress" in reply.updates[-1]["text/html"]
    assert reply.blanks == 1


def test_a_short_cell_shows_only_its_own_output_and_the_panel(live):
    reply = live.run(SELDOM) and live.run(QUICK + STEPS + "print('done')")
    assert kinds(reply) == ["stream", "display_data"]


@pytest.mark.parametrize(("ending", "error"), [("1 / 0", "ZeroDivisionError"), ("while True: rnn(packed)", None)])
def test_an_error_or_an_interrupt_takes_the_figures_away(live, ending, error):
    reply = live.run(QUICK + STEPS + ending, interrupt_on=None if error else "Steps: 9;")
    assert (reply.errors, reply.blanks, reply.displays) == ([error or "KeyboardInterrupt"], 1, reply.panels)
    assert "jupyter_rnnprof" not in reply.traceback


@pytest.mark.parametrize(
    "loop",
    [
        "from tqdm import tqdm\nfor n in tqdm(range(4), mininterval=0):\n    rnn(packed)",
        "for n in range(4):\n    print(n, end='\\r', flush=True)\n    rnn(packed)",
    ],
)
def test_a_progress_bar_in_text_is_not_cut_in_two(live, loop):
    reply = live.run(QUICK + loop)
    assert re.fullmatch("display_data( stream)+ display_data", " ".join(kinds(reply)))
    assert "Steps: 4" in reply.live[-1]


def test_the_figures_wait_for_the_end_of_a_line(live):
    reply = live.run(QUICK + "print('a', end='', flush=True)\n" + STEPS + "print('b', flush=True)\n" + STEPS)
    assert reply.order[:2] == [("stream", "a"), ("stream", "b\n")]
    assert "Steps: 8" in reply.live[-1]


def test_after_clear_output_the_figures_come_back_but_never_set_off_a_clear_that_waits(live):
    reply = live.run(QUICK + STEPS + "clear_output(wait=True)\n" + STEPS + "display('plot')\n" + STEPS)
    assert kinds(reply) == ["display_data", "clear_output", "display_data", "display_data", "display_data"]
    assert reply.order[2][1] == "'plot'"
    assert "Steps: 12" in reply.live[-1]


def test_the_figures_stay_out_of_an_output_widget_and_of_a_capture(live):
    inside = "import ipywidgets\nwith ipywidgets.Output():\n    rnn(packed)\n    rnn(packed)"
    assert kinds(live.run(QUICK + inside)) == ["display_data"]
    assert live.run("%%capture caught\n" + QUICK + STEPS).order == []
    assert live.value("len(caught.outputs)") == "1"
    assert live.run(QUICK + "%%capture caught\n" + STEPS).live
    assert live.value("caught.outputs, caught.stdout") == "([], '')"


def test_a_loaders_workers_show_no_figures_of_their_own(live):
    loader = "torch.utils.data.DataLoader(range(9), num_workers=1, collate_fn=lambda _: model(x).detach())"
    alone, beside = (live.run(QUICK + "rnn(packed)\n" + rest) for rest in ("pass", f"for _ in {loader}: pass"))
    assert len(beside.live) == len(alone.live) > 0


def test_warm_up_and_the_end_of_the_watching_are_said(live):
    reply = live.run("%%rnnprof --skip 1 --steps 2 --no-compare\n" + STEPS)
    assert "Warming up, in step 1 of 1" in reply.live[0]
    assert "Watching stopped after 2 steps" in reply.live[-1]


def test_a_failure_of_the_live_figures_costs_only_those(live):
    patches = f"mock.patch.dict('os.environ', {STRICT}=''), mock.patch('jupyter_rnnprof.views.live.bundle', None)"
    reply = live.run(f"with {patches}:\n    get_ipython().run_cell_magic('rnnprof', '-o run --no-compare', {STEPS!r})")
    assert (reply.status, reply.stderr.count("showing the figures so far failed")) == ("ok", 1)
    assert live.value("run.forward.macs, run.notes") == f"({4 * 13 * 3 * 8 * 11}, ())"
