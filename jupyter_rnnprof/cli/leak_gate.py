"""``--fail-on-leak``: the exit status that a run has earned. Nothing imported here may import torch or numpy.

A rank that fails waits for the others on its node only, and only under torchrun.
"""

import atexit
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..results.result import Result

LEAK, UNCHECKED = 3, 4
_WAIT_SECONDS = 300.0  # As long as torchrun waits for its other nodes.
_POLL_SECONDS = 0.05
_ENDED = "rnnprof-ended"


class LeakGate:
    """Make it before the script starts. A run fails until it has been shown to be clean."""

    def __init__(self) -> None:
        self.status, self._ruled, self._process = UNCHECKED, False, os.getpid()
        # torchrun gives each rank of a node a folder, beside those of the others.
        error_file, ranks = os.environ.get("TORCHELASTIC_ERROR_FILE"), os.environ.get("LOCAL_WORLD_SIZE", "")
        if error_file and ranks.isdecimal():
            atexit.register(self._leave, Path(error_file).parent, int(ranks))  # It runs after the script's handlers.

    def rule(self, result: "Result | None") -> list[str]:
        """Set the status of a script that succeeded, and return the lines that explain it."""
        from ..views import leak_words

        self._ruled = True
        check = result.leak_check if result else None
        if check and check.leaks:
            self.status = LEAK
            return [f"FAIL  {leak_words.sentence(leak)}" for leak in check.leaks]
        if doubt := _doubt(result) or leak_words.gaps(check):
            return [f"FAIL  {doubt}"]
        self.status = 0
        return [f"ok    No leak was found. {leak_words.covered(check)}"]

    def _leave(self, folder: Path, ranks: int) -> None:
        """torchrun kills every rank when one fails, and another may still be writing the script's checkpoint."""
        if os.getpid() != self._process:
            return
        with suppress(OSError, KeyboardInterrupt):
            (folder / _ENDED).touch()
            deadline = time.monotonic() + _WAIT_SECONDS * (self._ruled and self.status != 0)
            while time.monotonic() < deadline and len(list(folder.parent.glob(f"*/{_ENDED}"))) < ranks:
                time.sleep(_POLL_SECONDS)


def _doubt(result: "Result | None") -> str:
    """A check covers only the calls that were watched."""
    if result is None or result.failure:
        return "Not checked for leaks in full, because the profiler failed."
    if result.used_other_threads:
        return "Not checked for leaks in full, because layers ran in other threads."
    return "" if result.layers else "Not checked for leaks, because no model was profiled."
