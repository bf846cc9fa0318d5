"""A recording on disk: one safetensors file with the manifest in its metadata. Reading needs no torch.

The metadata has ``format``, ``version``, ``manifest`` (JSON), ``checksum`` (the manifest's CRC-32) and ``layout`` (that
of the tensors' types and shapes, which the first release did not write). The manifest has each tensor's CRC-32, and its
calls map names to tensors' keys, such as ``0/model.rnn/input``. All are checked before any tensor is loaded.
"""

import json
import os
import struct
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from ..results.codec import Codecs, Mismatch
from ..support.errors import InputError, too_new
from ..support.file_kinds import stand_in
from .limits import MAX_CALLS, MAX_FILE_BYTES, MAX_HEADER_BYTES
from .manifest import Manifest

FORMAT = "rnnprof.recording"
VERSION = 1

# safetensors' name for each type that a recording may hold, and torch's.
DTYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "I64": "int64",
    "I32": "int32",
    "I16": "int16",
    "I8": "int8",
    "U8": "uint8",
    "BOOL": "bool",
    "C64": "complex64",
}
_CODEC = Codecs()[Manifest]
_CHUNK_BYTES = 4 * 2**20
_MAX_AXIS = 2**31
_MAX_AXES = 32


@dataclass(frozen=True)
class Stored:
    """Where one tensor lies in the file."""

    dtype: str  # As torch names it.
    shape: tuple[int, ...]
    start: int
    size: int  # Bytes.


@dataclass(frozen=True)
class Recording:
    """A recording that has been checked, with none of its tensors in memory."""

    path: Path
    manifest: Manifest
    tensors: dict[str, Stored]

    def chunks(self, key: str) -> Iterator[bytes]:
        """The tensor's bytes, a few MiB at a time."""
        stored = self.tensors[key]
        with self.path.open("rb") as file:
            file.seek(stored.start)
            for done in range(0, stored.size, _CHUNK_BYTES):
                yield file.read(min(_CHUNK_BYTES, stored.size - done))


def metadata_for(manifest: Manifest, layout: Mapping[str, tuple[str, Sequence[int]]]) -> dict[str, str]:
    """What goes in the file's metadata. ``layout`` has each tensor's type, as torch names it, and shape."""
    text = json.dumps(_CODEC.encode(manifest), separators=(",", ":"), allow_nan=False)
    checksums = {"checksum": str(zlib.crc32(text.encode())), "layout": _layout_checksum(layout)}
    return {"format": FORMAT, "version": str(VERSION), "manifest": text, **checksums}


def _layout_checksum(layout: Mapping[str, tuple[str, Sequence[int]]]) -> str:
    """The same bytes read as other numbers under another type or shape."""
    return str(zlib.crc32(json.dumps(layout, sort_keys=True).encode()))


def open_recording(name: str | os.PathLike[str]) -> Recording:
    """Check the header, the manifest and every checksum. Memory use does not depend on the sizes that it claims."""
    path = Path(name).expanduser()
    if path.is_dir():
        example = min(path.glob("rank-*.safetensors"), default=None)
        raise InputError(f"{path} is a folder. Give one recording{f', such as {example}' if example else ''}.")
    try:
        header, data_start = _header(path)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}. Check the path.") from None
    metadata = header.pop("__metadata__", None) or {}
    manifest = _manifest(path, metadata)
    recording = Recording(path, manifest, {key: _stored(path, key, each, data_start) for key, each in header.items()})
    _check_keys(recording)
    layout = _layout_checksum({key: (each.dtype, each.shape) for key, each in recording.tensors.items()})
    if metadata.get("layout", layout) != layout:
        raise damaged(path, "its tensors' types and shapes do not match their checksum")
    for key, expected in manifest.checksums.items():
        checksum = 0
        for chunk in recording.chunks(key):
            checksum = zlib.crc32(chunk, checksum)
        if checksum != expected:
            raise damaged(path, f"the values of {key!r} do not match their checksum")
    return recording


def damaged(path: Path, cause: str) -> InputError:
    """The error for a recording that cannot be trusted."""
    return InputError(f"{path} is a damaged recording: {cause}. Copy or record it again.")


def _foreign(path: Path, cause: str) -> InputError:
    return InputError(f"{path} is not an rnnprof recording: {cause}.")


def _header(path: Path) -> tuple[dict[str, Any], int]:
    with path.open("rb") as file:
        size, start = os.fstat(file.fileno()).st_size, file.read(256)
        if not start:
            raise damaged(path, "it is empty")
        if start[8:9] != b"{":
            raise _not_safetensors(path, start)
        if size > MAX_FILE_BYTES:
            raise InputError(f"{path} is larger than a recording can be ({MAX_FILE_BYTES >> 30} GiB). Check the path.")
        (length,) = struct.unpack("<Q", start[:8])
        if length > min(MAX_HEADER_BYTES, size - 8):
            limit = f"the limit is {MAX_HEADER_BYTES:,}" if length <= size else f"the file has {size:,}"
            raise damaged(path, f"it is cut short or changed (it claims a header of {length:,} bytes, and {limit})")
        try:
            # The library checks that shapes, types and offsets agree with each other and with the file's size.
            with safe_open(path, framework="numpy"):
                file.seek(8)
                return json.loads(file.read(length)), 8 + length
        except (SafetensorError, ValueError, RecursionError) as error:
            cause = " ".join(str(error).split())[:120]
            raise damaged(path, f"it is cut short, was copied as text, or its header is wrong ({cause})") from None


def _not_safetensors(path: Path, start: bytes) -> InputError:
    if other := stand_in(start):
        return _foreign(path, other)
    text = start.replace(b"\0", b"")
    if b'"rnnprof.profile"' in text:
        return _foreign(path, "it is a profile, which rnnprof report takes")
    if b"__metadata__" in text:
        return damaged(path, "its bytes have changed, as they do when it is copied or saved as text")
    return _foreign(path, "it is not a safetensors file. Give a file from --record")


def _manifest(path: Path, metadata: dict[str, str]) -> Manifest:
    if metadata.get("format") != FORMAT:
        raise _foreign(path, "it has no manifest, as when other code has saved it. Give a file from --record")
    version, text = metadata.get("version", ""), metadata.get("manifest", "")
    if not (version.isdecimal() and len(version) < 10 and int(version)):
        raise damaged(path, "it has no valid format version")
    if int(version) > VERSION:
        raise too_new(path, version, VERSION)
    if metadata.get("checksum") != str(zlib.crc32(text.encode())):
        raise damaged(path, "its manifest does not match its checksum")
    try:
        manifest: Manifest = _CODEC.decode(json.loads(text))
    except Mismatch as error:
        raise damaged(path, f"in its manifest, {error}") from None
    except (ValueError, RecursionError):
        raise damaged(path, "its manifest is not JSON") from None
    if len(manifest.calls) > MAX_CALLS:
        raise damaged(path, f"it claims more than {MAX_CALLS:,} calls")
    return manifest


def _stored(path: Path, key: str, entry: dict[str, Any], data_start: int) -> Stored:
    shape, (start, end) = tuple(entry["shape"]), entry["data_offsets"]
    if entry["dtype"] not in DTYPES:
        raise damaged(path, f"{key!r} has the type {entry['dtype']}, which no recording holds")
    # An empty tensor takes no room in the file, whatever its other axes claim.
    if len(shape) > _MAX_AXES or max(shape, default=0) > _MAX_AXIS:
        raise damaged(path, f"{key!r} claims an absurd shape")
    return Stored(DTYPES[entry["dtype"]], shape, data_start + start, end - start)


def _check_keys(recording: Recording) -> None:
    tensors, manifest = recording.tensors, recording.manifest
    if tensors.keys() != manifest.checksums.keys():
        odd = min(tensors.keys() ^ manifest.checksums.keys())
        raise damaged(recording.path, f"its manifest and its header disagree about {odd!r}")
    for call in manifest.calls:
        entries = call.tensors.values()
        for key in (call.random_state, *(key for entry in entries for key in (entry.key, entry.gradient))):
            if key is not None and key not in tensors:
                raise damaged(recording.path, f"the tensor {key!r} is missing")
        for entry in entries:
            if entry.gradient is not None and tensors[entry.gradient].shape != tensors[entry.key].shape:
                raise damaged(recording.path, f"the gradient of {entry.key!r} has another shape")
