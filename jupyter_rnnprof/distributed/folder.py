"""Reads a folder of ranks, and tells the newest job's files from stale ones.

A file is from an earlier job if its world size or its launcher's job id differs from the newest file's, or if it was
finished before that rank started. Ranks started by hand have no job id: they are merged, with a note if they did not
run at the same time.
"""

import os
from dataclasses import replace
from pathlib import Path

from ..results import storage
from ..results.notes import Note, NoteKind
from ..results.ranks import name_ranks
from ..results.result import Result
from ..support.errors import InputError
from ..support.formatting import listed
from ..support.garbage import gc_paused
from .merge import merge, origin_of, ranks_of

_CLOCK_SKEW_SECONDS = 60.0


def read_profile(path: str | os.PathLike[str]) -> Result:
    """A saved profile, or the merge of a folder of ranks."""
    return read_folder(path) if Path(path).expanduser().is_dir() else storage.read(path)


def read_folder(path: str | os.PathLike[str]) -> Result:
    """The merge of the newest job whose ranks' files are in the folder. Its notes name what is missing or left out."""
    folder = Path(path).expanduser()
    with gc_paused():  # Results hold no cycles, and looking for some would take a quarter of the time.
        found = _read_all(folder)
    ranked = {file: result for file, result in found.items() if result.ranks and result.ranks.origin}
    if not ranked:
        if len(found) == 1:
            return storage.read(next(iter(found)))
        what = f"{len(found):,} profiles that are not ranks of a job" if found else "no profiles"
        raise InputError(f"{folder} holds {what}. Give one file, or the folder from rnnprof run under torchrun.")
    newest = max(ranked.values(), key=lambda result: origin_of(result).started)
    files: dict[int, Path] = {}
    for file in sorted(ranked, key=lambda file: origin_of(ranked[file]).started):
        if _same_job(ranked[file], newest):
            files[origin_of(ranked[file]).rank] = file
    results: list[Result] = []
    names: set[str] = set()
    for _, file in sorted(files.items()):
        # Only a rank with layers of its own, as in a pipeline, has formulas to add to the first one's.
        own = {layer.name for layer in ranked[file].layers}
        results.append(ranked[file] if results and own <= names else storage.read(file))
        names |= own

    notes = []
    if stale := sorted(file.name for file in ranked.keys() - files.values()):
        notes.append(f"Left out, as stale or from another job: {listed(stale, 4)}.")
    if apart := [origin_of(result).rank for result in results if _ended_before(result, newest)]:
        notes.append(f"The files may be from different jobs: {name_ranks(apart)} had ended before the last one began.")
    merged = merge(results)
    return replace(merged, notes=(*(Note(NoteKind.RANKS, text) for text in notes), *merged.notes))


def _read_all(folder: Path) -> dict[Path, Result]:
    """Without the bulky parts that a merge takes from one rank only."""
    try:
        files = sorted(file for file in folder.iterdir() if file.suffix == ".json" and not file.name.startswith("."))
    except OSError as error:
        raise InputError(f"{folder} cannot be read: {error.strerror}. Check the path.") from None
    named = [file for file in files if file.name.startswith("rank-")]
    found = {}
    for file in named or files:
        try:
            found[file] = storage.read(file, without=("spans", "scaling"))
        except storage.ForeignFileError:
            if named:
                raise
    return found


def _same_job(result: Result, newest: Result) -> bool:
    job = origin_of(newest).job
    if (origin_of(result).job, ranks_of(result).world_size) != (job, ranks_of(newest).world_size):
        return False
    # With a fixed port, torchrun calls every job "none". But it starts all of a job's ranks at once.
    return not (job and _ended_before(result, newest))


def _ended_before(result: Result, other: Result) -> bool:
    first, second = origin_of(result), origin_of(other)
    return first.finished < second.started - (0 if first.host == second.host else _CLOCK_SKEW_SECONDS)
