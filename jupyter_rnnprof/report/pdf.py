"""A report as a PDF, printed by an installed Chromium.

The page is opened at ``#print``, where it draws everything and lays itself out for paper. Chromium also hands back the
page as it then stands, which says what could not be drawn.
"""

import html
import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from ..support.errors import InputError
from .draft import Omission

TIMEOUT_SECONDS = 300
BROWSERS = (
    "chromium",
    "chromium-browser",
    "google-chrome",
    "google-chrome-stable",
    "chrome",
    "microsoft-edge",
    "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome",
    "/Applications/Chromium.app/Contents/MacOS/Chromium",
    r"C:\Program Files\Google\Chrome\Application\chrome.exe",
    r"C:\Program Files (x86)\Microsoft\Edge\Application\msedge.exe",
)
FLAGS = (
    "--headless",
    "--no-first-run",
    "--disable-gpu",
    "--enable-unsafe-swiftshader",  # WebGL, for 3D figures, without a GPU.
    "--dump-dom",
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--no-pdf-header-footer",
    "--generate-pdf-document-outline",
    "--window-size=1280,1000",
    "--virtual-time-budget=60000",
)


def find_browser(given: str | None = None) -> str:
    """The path of ``given``, or of the first Chromium, Chrome or Edge that is installed."""
    for name in [given] if given else BROWSERS:
        if found := shutil.which(name):
            return found
    if given:
        raise InputError(f"--chromium {given} is not a program. Give the path of Chromium, Chrome or Edge.")
    raise InputError("A PDF needs Chromium, Chrome or Edge, and none was found. Give --chromium PATH, or write .html.")


def print_page(page: str, browser: str) -> tuple[bytes, list[Omission]]:
    """The PDF of a report's HTML, and what the browser could not draw in it."""
    with tempfile.TemporaryDirectory(prefix="rnnprof-", ignore_cleanup_errors=True) as folder:
        source, target = Path(folder, "report.html"), Path(folder, "report.pdf")
        source.write_text(page, encoding="utf-8")
        command = [browser, *FLAGS, f"--user-data-dir={folder}/browser", f"--print-to-pdf={target}"]
        command.append(f"{source.as_uri()}#print")
        # Chromium's sandbox cannot start as root or in most containers. The page runs only our own scripts.
        as_root = hasattr(os, "geteuid") and os.geteuid() == 0
        drawn, messages = ("", "") if as_root else _run(command)
        if as_root or (not target.exists() and "sandbox" in messages.lower()):
            drawn, messages = _run([*command, "--no-sandbox"])
        content = target.read_bytes() if target.exists() else b""
    if not content.rstrip().endswith(b"%%EOF"):
        cause = messages.strip().rpartition("\n")[2][-200:] or "it gave no reason"
        raise InputError(
            f"{browser} did not print the report ({cause}). Write .html and print that, or try --chromium."
        )
    if not (found := re.search(r'<meta name="rnnprof-failures" content="([^"]*)"', drawn)):
        return content, [Omission(0, "The browser did not say that it had finished drawing. Check the PDF's figures.")]
    return content, [Omission(cell, sentence) for cell, sentence in json.loads(html.unescape(found[1]))]


def _run(command: list[str]) -> tuple[str, str]:
    try:
        done = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace", timeout=TIMEOUT_SECONDS)
        return done.stdout, done.stderr
    except subprocess.TimeoutExpired:
        return "", f"it took over {TIMEOUT_SECONDS} s"
    except OSError as error:
        return "", str(error.strerror)
