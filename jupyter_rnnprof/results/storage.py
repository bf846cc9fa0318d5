"""Saved profiles: one object of strict JSON, with ``format``, ``version`` and the fields of ``Result``.

``null`` is unknown, never zero, and a field that has its default is left out. Batches, steps and spans are stored as
columns, an object of lists of equal length. Counts are exact integers, and can pass 2**53. A fraction is a string,
``"7/2"``, and so is an infinite figure, ``"inf"``. Times are seconds, and work is MACs.
``tests/formats/profile-v2.fields`` lists every field with its type and default.

A file may be indented anew, or saved as UTF-16 or with a BOM, so it has no checksum. Instead ``codec.py`` checks each
value's type and refuses unknown fields, and ``validation.py`` checks its sense. Nothing is guessed.

Every release opens the files of all earlier ones. To change a released field or its default, raise ``VERSION``, add a
function to ``MIGRATIONS``, and run ``python -m tests.formats.samples profile``. The tests fail until that is done.
"""

import json
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NoReturn

from ..support.errors import InputError, too_new
from ..support.file_kinds import NotJsonError, parse_json, stand_in
from ..support.files import write_text
from .batch import Batch
from .codec import Codecs, Mismatch
from .notes import Note, NoteKind
from .result import Result
from .timing import Span, Step
from .validation import check_for

FORMAT = "rnnprof.profile"
VERSION = 2
MAX_BYTES = 256 * 2**20


def _with_note_kinds(data: dict[str, Any]) -> dict[str, Any]:
    """Version 1 told a run that ended in its warm-up only by these words."""
    notes = data.get("notes")
    if not isinstance(notes, list):
        return data
    ended = ["warm-up steps, so nothing was counted" in str(note) for note in notes]
    return {**data, "note_kinds": [NoteKind.WARM_UP_ONLY if each else NoteKind.OTHER for each in ended]}


def _with_quotes(part: Any) -> Any:
    """Version 1 put the names of arguments between backticks."""
    return json.loads(json.dumps(part).replace("`", r"\""))


def _from_version_1(data: dict[str, Any]) -> dict[str, Any]:
    return _with_note_kinds(data | {name: _with_quotes(data[name]) for name in ("evidence", "notes") if name in data})


# By version, the function that turns a profile's JSON into that of the next version.
MIGRATIONS: dict[int, Callable[[dict[str, Any]], dict[str, Any]]] = {1: _from_version_1}

_CODECS = Codecs(check_for, tables=(Batch, Note, Step, Span))
_ENVELOPE = ("format", "version")


class ForeignFileError(InputError):
    """A file that was never a profile, as opposed to one that is damaged or too new."""


def save(result: Result, path: str | os.PathLike[str]) -> None:
    """Write the profile, all of it or none."""
    data = {"format": FORMAT, "version": VERSION, **_CODECS[Result].encode(result)}
    if notes := data.pop("notes", None):
        data |= {"notes": notes["text"], "note_kinds": notes["kind"]}
    text = json.dumps(data, separators=(",", ":"), allow_nan=False) + "\n"
    if len(text) > MAX_BYTES:
        raise InputError(f"{path} would be larger than the limit of {MAX_BYTES >> 20} MiB. Profile fewer steps.")
    write_text(path, text)


def read(path: str | os.PathLike[str], *, without: Collection[str] = ()) -> Result:
    """The saved profile, of this or any earlier format version. Fields named in ``without`` keep their defaults."""
    try:
        with Path(path).expanduser().open("rb") as file:
            # The second test is for pipes, which have no size.
            if os.fstat(file.fileno()).st_size > MAX_BYTES or len(content := file.read(MAX_BYTES + 1)) > MAX_BYTES:
                raise InputError(f"{path} is larger than a profile can be ({MAX_BYTES >> 20} MiB). Check the path.")
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    return decode(content, path, without=without)


def decode(content: bytes, path: str | os.PathLike[str], *, without: Collection[str] = ()) -> Result:
    """As ``read``, from the file's bytes. ``path`` only names it in errors."""
    data = _parse(content, path)
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        notebook = isinstance(data, dict) and "nbformat" in data
        raise _foreign(path, "It is a notebook, which rnnprof report takes." if notebook else "")
    version = data.get("version")
    if isinstance(version, bool) or not isinstance(version, int | float) or version < 1 or version % 1:
        raise _damaged(path, "it has no valid format version")
    if version > VERSION:
        raise too_new(path, version, VERSION)
    for older in range(int(version), VERSION):
        data = MIGRATIONS[older](data)
    if "notes" in data:
        data["notes"] = {"text": data["notes"], "kind": data.pop("note_kinds", [])}
    try:
        result: Result = _CODECS[Result].decode(
            {name: part for name, part in data.items() if name not in _ENVELOPE and name not in without}
        )
    except Mismatch as error:
        raise _damaged(path, str(error)) from None
    return result


def _parse(content: bytes, path: str | os.PathLike[str]) -> Any:
    try:
        return parse_json(content, parse_constant=_refuse_constant)
    except NotJsonError as error:
        cause = str(error)
    if other := stand_in(content):
        raise ForeignFileError(f"{path} is not an rnnprof profile: {other}.")
    # The name is further in if an editor has sorted the keys.
    text = content.replace(b"\0", b"").strip()
    if f'"{FORMAT}'.encode() in text or (text and f'{{"format":"{FORMAT}'.encode().startswith(text)):
        raise _damaged(path, cause)
    if b"__metadata__" in text[:256]:
        raise _foreign(path, "It is a recording, which rnnprof inspect takes.")
    message = f"{path} is damaged, or is not an rnnprof profile: {cause}. Mend it, or copy or save it again."
    # An empty file may be a profile that was lost, so a folder's reader must not pass over it.
    raise ForeignFileError(message) if text else InputError(message)


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(name)


def _damaged(path: str | os.PathLike[str], cause: str) -> InputError:
    return InputError(f"{path} is a damaged profile: {cause}. Copy or save it again.")


def _foreign(path: str | os.PathLike[str], hint: str) -> InputError:
    hint = hint or "Give a file from run.save() or rnnprof run."
    return ForeignFileError(f"{path} is not an rnnprof profile. {hint}")
