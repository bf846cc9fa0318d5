"""Compiles the time loop in `native/`. Installing does this; to do it by hand, run this file. `CC` names the compiler.

It imports nothing from the package, since an install runs it before torch is there.
"""

import hashlib
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).resolve().parent / "native"
_FLAGS = ("-std=gnu11", "-O2", "-ffp-contract=fast", "-fPIC", "-fvisibility=hidden", "-pthread")
_PORTABLE = (("layer.c",), ("threads.c",), ("loops.c", "-DLOOPS=portable_loops", "-DLANES=4"))
_X86 = (
    ("loops.c", "-DLOOPS=avx2_loops", "-DLANES=8", "-mavx2", "-mfma"),
    ("loops.c", "-DLOOPS=avx512_loops", "-DLANES=16", "-mavx512f", "-mfma"),
)


class BuildError(Exception):
    """The message says why there is no library."""


def library_path() -> Path:
    """The name holds a hash of the sources, so a library made from other sources is never found."""
    digest = hashlib.sha256(repr((_FLAGS, _PORTABLE, _X86)).encode())
    for path in sorted(SOURCES.glob("*.[ch]")):
        digest.update(path.read_bytes())
    return SOURCES / f"loop-{sys.platform}-{platform.machine()}-{digest.hexdigest()[:16]}.so"


def compile_library(target: Path, extra_flags: Sequence[str] = ()) -> None:
    compiler = [*shlex.split(os.environ.get("CC") or "cc"), *_FLAGS, *extra_flags]
    macros = _run([*compiler, "-dM", "-E", "-x", "c", os.devnull])
    units = _X86 + _PORTABLE if "__x86_64__" in macros else _PORTABLE
    if "__clang__" not in macros:
        # For Arm, GCC would hoist a tile's loads until its sums no longer fit in the registers.
        compiler.append("-fno-schedule-insns")
    with tempfile.TemporaryDirectory(dir=target.parent) as folder, ThreadPoolExecutor() as pool:
        objects = [f"{folder}/{index}.o" for index in range(len(units))]
        list(pool.map(lambda unit, to: _run([*compiler, "-c", *unit, "-o", to]), units, objects))
        _run([*compiler, "-shared", *objects, "-o", f"{folder}/whole"])
        # In one move, so that no process can load half of it.
        os.replace(f"{folder}/whole", target)


def build() -> Path:
    """The library for the sources as they are now, compiled unless it is there."""
    target = library_path()
    if not target.exists():
        if os.name != "posix":
            raise BuildError("it needs Linux or macOS")
        try:
            compile_library(target)
            for stale in set(SOURCES.glob(f"{target.name.rpartition('-')[0]}-*.so")) - {target}:
                stale.unlink()
        except OSError as error:
            raise BuildError(error) from error
    return target


def _run(command: list[str]) -> str:
    try:
        done = subprocess.run(command, cwd=SOURCES, capture_output=True, text=True, errors="replace", check=False)
    except OSError as error:
        raise BuildError(f"{command[0]} cannot be run. Install GCC or Clang, or name one in CC") from error
    if done.returncode:
        raise BuildError(f"{command[0]} failed\n{done.stderr}".strip())
    return done.stdout


if __name__ == "__main__":
    try:
        print(build())
    except BuildError as error:
        sys.exit(f"The native time loop was not compiled: {error}")
