"""Waits for the script to import torch.

Importing it first would come before the script's own ``os.environ["OMP_NUM_THREADS"] = ...`` and the like, which
torch and numpy read only once.
"""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class TorchImport:
    """A finder that calls ``then`` once torch is fully imported, and removes itself."""

    def __init__(self, then: Callable[[], None]) -> None:
        self._then = then
        self._depth = 0

    def wait(self) -> None:
        if "torch" in sys.modules:
            self._then()
        else:
            sys.meta_path.insert(0, self)

    def cancel(self) -> None:
        # A new list, since an import further up the stack may be going through the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        # A script may reach torch through this package, which ``then`` cannot use while it is half imported.
        if name != "torch" and not name.startswith("jupyter_rnnprof."):
            return None
        for finder in sys.meta_path:
            if finder is not self and hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if spec.loader is not None:
                    self._follow(spec.loader)
                return spec
        return None

    def _follow(self, loader: Any) -> None:
        def exec_module(module: ModuleType) -> None:
            del loader.exec_module
            self._depth += 1
            try:
                loader.exec_module(module)
            finally:
                self._depth -= 1
            if not self._depth and "torch" in sys.modules and self in sys.meta_path:
                self.cancel()
                self._then()

        loader.exec_module = exec_module
