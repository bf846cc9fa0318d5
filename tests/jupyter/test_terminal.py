"""``%%rnnprof`` typed into terminal IPython."""

import os
import sys

import pytest

pexpect = pytest.importorskip("pexpect")

TYPED = """\
%load_ext jupyter_rnnprof
from jupyter_rnnprof.support import progress; progress._DELAY, progress._INTERVAL = 0, 0.01
import asyncio, sys, torch; rnn = torch.nn.LSTM(8, 16); x = torch.randn(5, 4, 8)
%%rnnprof -o run --lengths [5, 3, 2, 1] --budget 0.7
rnn(x)[0].sum().backward()
await asyncio.sleep(0, 6 * 7)


print("widgets:", "ipywidgets" in sys.modules, "MACs:", run.forward.macs)
exit
"""


def screen(output):
    """What is left to see once carriage returns have done their work."""
    lines = []
    for written in output.split("\n"):
        line = ""
        for part in written.split("\r"):
            line = part + line[len(part) :]
        lines.append(line.rstrip())
    return "\n".join(lines)


def test_a_terminal_gets_a_progress_line_and_then_a_text_table(tmp_path):
    arguments = ["-m", "IPython", "--simple-prompt", "--no-banner", "--colors=nocolor"]
    env = os.environ | {"IPYTHONDIR": str(tmp_path), "OMP_NUM_THREADS": "1"}
    with pexpect.spawn(sys.executable, arguments, env=env, encoding="utf-8", timeout=90, echo=False) as terminal:
        terminal.send(TYPED)
        output = terminal.read()
    shown = screen(output)
    assert "timing packed against dense" in output
    assert "rnnprof: timing" not in shown
    [row] = [line.split() for line in shown.splitlines() if line.startswith("rnn ") and "LSTM" in line]
    macs = 5 * 4 * 4 * 16 * (8 + 16)
    assert [*row[:4], *row[-3:]] == ["rnn", f"{2 * macs / 1000:.1f}", "kFLOP", "45%", "LSTM", "1", "1.66k"]
    assert "Out[4]: 42" in shown
    assert f"widgets: False MACs: {macs}" in shown
