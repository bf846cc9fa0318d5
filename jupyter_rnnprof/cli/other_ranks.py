"""What rank 0 says of the whole job, from the files that the ranks have saved. It talks to none of them."""

import time
from contextlib import suppress
from pathlib import Path

from ..distributed.folder import read_folder
from ..distributed.launcher import rank_file
from ..views import rank_words
from ..views.panel import ranks as view
from ..views.text import wrapped

_WAIT_SECONDS = 5.0  # The others save their counts as soon as their scripts end.
_POLL_SECONDS = 0.05


def job_summary(folder: Path, world_size: int, since: float, *, wait: bool) -> str:
    """``since`` is when this process began, before which any file is an earlier job's."""
    deadline, awaited = time.monotonic() + _WAIT_SECONDS * wait, list(range(world_size))
    while awaited and time.monotonic() < deadline:
        if _is_new(folder / rank_file(awaited[-1], ".json"), since):
            awaited.pop()
        else:
            time.sleep(_POLL_SECONDS)
    merged = read_folder(folder)
    if not (missing := rank_words.missing(merged.ranks)):
        return f"All {world_size:,} ranks:\n{view.text(merged)}"
    found = view.text(merged) if merged.ranks and len(merged.ranks.members) > 1 else f"Warning: {missing}"
    hint = (
        f"A rank saves its profile when its script ends. One that is missing from {folder} is still running, was "
        "killed, or has another file system, from which its file can be copied in."
    )
    return f"{found}\n{wrapped(hint)}"


def _is_new(file: Path, since: float) -> bool:
    with suppress(OSError):
        return file.stat().st_mtime >= since
    return False
