"""The conditions under which anything is run again."""

import io
import logging
import random
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stderr, redirect_stdout

import numpy as np
import torch

from ..support import torch_internals


class _Discard(io.StringIO):
    def write(self, text: str) -> int:
        return len(text)


@contextmanager
def sandbox() -> Iterator[None]:
    """No profiler, mode or global hook sees what runs inside, it gives no warnings, and every RNG is put back."""
    with ExitStack() as stack:
        stack.enter_context(torch_internals.modes_and_hooks_suspended())
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        if torch.cuda.is_initialized():
            stack.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        if torch.backends.mps.is_available():
            stack.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for device in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        yield


@contextmanager
def silence() -> Iterator[None]:
    """For the user's own code, which may print, log or display. Progress bars have to be drawn outside it."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    ipython = sys.modules.get("IPython.utils.capture")
    displays = nullcontext() if ipython is None else ipython.capture_output(stdout=False, stderr=False)
    try:
        with redirect_stdout(_Discard()), redirect_stderr(_Discard()), displays:
            yield
    finally:
        logging.disable(level)
