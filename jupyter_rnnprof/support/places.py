"""Names a line of the user's own code."""

import linecache
import sys
import sysconfig
from functools import lru_cache
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from .formatting import printable
from .frames import PACKAGE_FOLDER

_LIBRARIES = (f"{PACKAGE_FOLDER}/", *(f"{sysconfig.get_path(name)}/" for name in ("stdlib", "purelib", "platlib")))
_INSTALLED = {"site-packages", "dist-packages"}
_LONGEST_SOURCE = 100


class Place(NamedTuple):
    file: str
    line: int

    @classmethod
    def of(cls, frame: FrameType) -> "Place":
        return cls(frame.f_code.co_filename, frame.f_lineno)

    def label(self) -> str:
        """As "model.py:12", or "cell In[3], line 12". It has no folder, since profiles are shared."""
        shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
        if named := shell and getattr(shell.compile, "format_code_name", lambda _: None)(self.file):
            return f"cell {named[1]}, line {self.line}"
        return f"{printable(Path(self.file).name)}:{self.line}"

    def quoted(self) -> str:
        """For a sentence: in brackets after a space, with the line's text if the file can be read."""
        text = printable(linecache.getline(self.file, self.line).strip())
        text = text if len(text) <= _LONGEST_SOURCE else f"{text[: _LONGEST_SOURCE - 1]}…"
        return f" ({': '.join(filter(None, [self.label(), text]))})"


@lru_cache(maxsize=1024)
def is_users(file: str) -> bool:
    """Whether it is neither Python's, nor an installed package's, nor ours."""
    return not (Path(file).as_posix().startswith((*_LIBRARIES, "<frozen")) or _INSTALLED & set(Path(file).parts))
