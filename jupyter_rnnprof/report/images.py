"""Which of the image files that a notebook links to may go into its report.

The commands embed any image at a relative path. A server embeds only what it would show: nothing outside its root and
nothing hidden, even with ``allow_hidden``. Absolute paths and ``file:`` addresses are never read.
"""

import os
from dataclasses import dataclass
from pathlib import Path

from jupyter_core.paths import is_hidden

MAX_IMAGE_BYTES = 25_000_000


@dataclass(frozen=True)
class ImageFolder:
    """A notebook's folder. With a server's ``root``, nothing outside that is read, and nothing hidden."""

    path: Path
    root: Path | None = None

    def read(self, link: str) -> bytes | None:
        """The file at a relative path, or ``None`` if it is to be left out."""
        path = self.path / link
        if Path(link).anchor or not self._is_served(path):
            return None
        return path.read_bytes() if path.is_file() and path.stat().st_size <= MAX_IMAGE_BYTES else None

    def _is_served(self, path: Path) -> bool:
        """Both as the path is written, and where its symbolic links lead."""
        if self.root is None:
            return True
        forms = [(Path(form(path)), form(self.root)) for form in (os.path.abspath, os.path.realpath)]
        return all(file.is_relative_to(root) and not is_hidden(file, root) for file, root in forms)
