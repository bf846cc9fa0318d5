"""Compiles the native time loop with more checks than an install uses.

python -m tests.speedup.checked_builds warnings      # fails on any warning of the compiler's
python -m tests.speedup.checked_builds sanitizers    # runs the loop's tests under GCC's sanitizers
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from jupyter_rnnprof.speedup.build import compile_library

FLAGS = {
    "warnings": ["-Wall", "-Wextra", "-Wshadow", "-Werror"],
    "sanitizers": ["-O1", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"],
}
TESTS = [str(Path(__file__).with_name(f"test_{name}.py")) for name in ("native", "threads", "kernel", "planning")]
RUN_TESTS = """
import pathlib, sys, pytest
from jupyter_rnnprof.speedup import library
library.LOADED = library.Library(pathlib.Path(sys.argv[1]))
sys.exit(pytest.main(["--capture=sys", *sys.argv[2:]]))
"""


def run_sanitized(path):
    # The sanitizer must be loaded first, and needs the C++ runtime there to let torch's exceptions through.
    found = [subprocess.getoutput(f"cc -print-file-name={name}") for name in ("libasan.so", "libstdc++.so")]
    env = {**os.environ, "LD_PRELOAD": " ".join(found), "ASAN_OPTIONS": "detect_leaks=0"}
    return subprocess.call([sys.executable, "-c", RUN_TESTS, path, *TESTS], env=env)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder, "loop.so")
        compile_library(target, FLAGS[sys.argv[1]])
        sys.exit(run_sanitized(target) if sys.argv[1] == "sanitizers" else 0)
