"""Says why a file is not what it was taken for, in words that every reader of profiles and notebooks shares."""

import json
import re
from typing import Any

# What downloads, archives and version control leave under a file's name, by its first bytes.
_STAND_INS = {
    rb"version https://git-lfs": "it is a Git LFS pointer. Fetch the file itself with git lfs pull",
    rb"\x1f\x8b\x08": "it is compressed with gzip. Unpack it first",
    rb"PK\x03\x04": "it is a zip archive, or from torch.save. Unpack it, or check the path",
    rb"(?i)\s*<(!doctype html|html)": "it is a web page. Download the raw file, not the page that shows it",
}


class NotJsonError(ValueError):
    """Its text is the cause, as a clause such as "it is cut short"."""


def stand_in(content: bytes) -> str | None:
    """What these bytes are instead of the file, and the way out, if that is known. No full stop ends it."""
    return next((words for start, words in _STAND_INS.items() if re.match(start, content)), None)


def parse_json(content: bytes, **options: Any) -> Any:
    """``json.loads``, which takes UTF-8, UTF-16 and UTF-32 with or without a mark, or a ``NotJsonError``."""
    try:
        return json.loads(content, **options)
    except RecursionError:
        cause = "it is nested too deeply"
    except json.JSONDecodeError as error:
        cause = _fault(error)
    except UnicodeDecodeError as error:
        cause = "it is cut short" if error.end == len(error.object) else "it is not text in UTF-8 or UTF-16"
    except ValueError:
        cause = "it holds a number that JSON does not allow"
    raise NotJsonError(cause)


def _fault(error: json.JSONDecodeError) -> str:
    rest = error.doc[error.pos :]
    if not error.doc.strip():
        return "it is empty"
    if rest.startswith("<<<<<<<"):
        return f"it has a merge conflict at line {error.lineno}"
    if error.msg.startswith("Unterminated") or (error.pos and error.msg != "Extra data" and "}" not in rest):
        return "it is cut short"
    return f"it is not valid JSON at line {error.lineno}, column {error.colno}"
