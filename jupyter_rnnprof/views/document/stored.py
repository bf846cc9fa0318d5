"""A document's stored form, which notebooks keep under ``MIME_TYPE``.

Every release reads every earlier version. A later one gives a message, and so does a block of an unknown type.

``findings`` (the verdict, the figures and any warning) and ``environment`` are plain, for a report's summary.
``opening`` (the blocks above the verdict), ``sections`` and ``grid`` are packed: JSON, compressed with zlib, as base64.
The viewer verifies the checksum, and refuses more than 32 MB unpacked. ``panel`` is the widget's id, if there was one.

A block has its class's fields, and its lower-case name as ``type``. Empty text and ``None`` are left out. A table's
``rows`` are always its plain rows, and its ``groupings`` are trees over them, which a viewer may ignore.
"""

import base64
import dataclasses
import json
import math
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from .blocks import Block, Chart, Control, Document, Figure, Findings

MIME_TYPE = "application/vnd.rnnprof+json"
FORMAT = "rnnprof.document"
VERSION = 1


def to_json(document: Document) -> dict[str, Any]:
    """The stored form. The findings stay readable; the bulk is packed, since notebooks pretty-print nested lists."""
    return {
        "format": FORMAT,
        "version": VERSION,
        "title": plain(document.title),
        "findings": plain(document.findings),
        "environment": [[plain(label), plain(str(text))] for label, text in document.environment.items()],
        "sections": pack(plain(document.sections)),
        "grid": document.grid,
        **({"opening": pack(plain(document.opening))} if document.opening else {}),
    }


@dataclasses.dataclass(frozen=True)
class Heading:
    """The part of a stored document that a report's overview shows."""

    title: str
    findings: Findings
    environment: tuple[tuple[str, str], ...] = ()
    readable: bool = True


def read_heading(stored: Any) -> Heading:
    """The heading of a stored document. If that cannot be read, its verdict says why."""
    try:
        if stored["format"] != FORMAT:
            raise ValueError
        if stored["version"] > VERSION:
            return _unreadable("This profile was saved by a newer jupyter_rnnprof. Upgrade to see it.")
        figures = [
            Figure(_text(each.get("label")), _text(each["value"]), _text(each["basis"]), _text(each.get("detail")))
            for each in stored["findings"]["figures"]
        ]
        return Heading(
            _text(stored["title"]),
            Findings(_text(stored["findings"].get("verdict")), figures, _text(stored["findings"].get("warning"))),
            tuple((_text(label), _text(text)) for label, text in stored["environment"]),
        )
    except (AttributeError, KeyError, TypeError, ValueError):
        return _unreadable("This profile cannot be shown: its saved data is damaged.")


def _unreadable(why: str) -> Heading:
    return Heading("Profile", Findings(why), readable=False)


def _text(item: Any) -> Any:
    if not isinstance(item, str | None):
        raise TypeError
    return item or ""


def pack(data: Any) -> str:
    """JSON, deflated, as base64."""
    text = json.dumps(data, separators=(",", ":"), allow_nan=False)
    return base64.b64encode(zlib.compress(text.encode(), 7)).decode()


def plain(item: Any, *, rounded: bool = False) -> Any:
    """Any part of a document as JSON values. Empty optional fields are left out."""
    if item is None or type(item) in (int, bool):
        return item
    if isinstance(item, str):
        # File names can hold lone surrogates, which neither a kernel message nor a UTF-8 page can carry.
        return str(item) if item.isascii() else item.encode(errors="replace").decode()
    if isinstance(item, float):
        if not math.isfinite(item):
            return None
        if not rounded:
            return float(item)
        return int(item) if item.is_integer() and abs(item) < 2**53 else float(f"{item:.5g}")
    if isinstance(item, list | tuple | range):
        return [plain(each, rounded=rounded) for each in item]
    if isinstance(item, Mapping):
        return {str(key): plain(each, rounded=rounded) for key, each in item.items()}
    if isinstance(item, np.ndarray | np.generic):
        return plain(item.tolist(), rounded=rounded)
    if dataclasses.is_dataclass(item):
        return _fields(item)
    raise TypeError(f"A document cannot hold a {type(item).__name__}.")


def _fields(item: Any) -> dict[str, Any]:
    found: dict[str, Any] = {"type": type(item).__name__.lower()} if isinstance(item, Block) else {}
    for name, value in vars(item).items():
        if isinstance(item, Chart) and name == "figure":
            found[name] = _figure(value)
        elif isinstance(item, Control) and name in ("value", "saved"):
            found[name] = plain(value)
        elif name in ("bars", "groupings", "branches") and not value:
            continue
        elif name == "share":
            found[name] = plain(round(float(value), 3))
        elif name == "value" or not (value is None or (isinstance(value, str) and not value)):
            found[name] = plain(value)
    return found


def _figure(figure: Any) -> dict[str, Any]:
    parts = figure if isinstance(figure, Mapping) else figure.to_plotly_json()
    layout = {key: value for key, value in parts.get("layout", {}).items() if key != "template"}
    return {"data": plain(parts.get("data", []), rounded=True), "layout": plain(layout, rounded=True)}
