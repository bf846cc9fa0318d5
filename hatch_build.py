"""What hatchling builds besides the Python: the front end, and for a wheel the native time loop."""

import runpy
from pathlib import Path
from typing import Any

from packaging.tags import platform_tags

ROOT = Path(__file__).resolve().parent
FRONT_END = runpy.run_path(str(ROOT / "labextension" / "hatch_build.py"))["get_build_hook"]()
NATIVE = runpy.run_path(str(ROOT / "jupyter_rnnprof" / "speedup" / "build.py"))


class Everything(FRONT_END):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        super().initialize(version, build_data)
        if self.target_name != "wheel":
            return
        try:
            library = NATIVE["build"]()
        except NATIVE["BuildError"] as error:
            self.app.display_warning(f"rp.accelerate will fall back on torch. Its time loop was not compiled: {error}")
            return
        if version != "editable":
            # The library is called through ctypes, so it suits every Python on its platform.
            platform = next(tag for tag in platform_tags() if not tag.startswith(("manylinux", "musllinux")))
            build_data.update(pure_python=False, tag=f"py3-none-{platform}")
            build_data["force_include"][str(library)] = library.relative_to(ROOT).as_posix()


def get_build_hook() -> type:
    return Everything
