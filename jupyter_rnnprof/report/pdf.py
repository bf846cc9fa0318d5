"""A report as a PDF, printed by an installed Chromium."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from ..support.errors import InputError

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
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--no-pdf-header-footer",
    "--generate-pdf-document-outline",
    "--window-size=1280,1000",
    "--virtual-time-budget=10000",
)


def find_browser(given: str | None = None) -> str:
    """The path of ``given``, or of the first Chromium, Chrome or Edge that is installed."""
    for name in [given] if given else BROWSERS:
        if found := shutil.which(name):
            return found
    if given:
        raise InputError(f"--chromium {given} is not a program. Give the path of Chromium, Chrome or Edge.")
    raise InputError("A PDF needs Chromium, Chrome or Edge, and none was found. Give --chromium PATH, or write .html.")


def print_page(page: str, browser: str) -> bytes:
    """The PDF of a report's HTML."""
    with tempfile.TemporaryDirectory(prefix="rnnprof-", ignore_cleanup_errors=True) as folder:
        source, target = Path(folder, "report.html"), Path(folder, "report.pdf")
        source.write_text(page, encoding="utf-8")
        command = [browser, *FLAGS, f"--user-data-dir={folder}/browser", f"--print-to-pdf={target}"]
        command.append(f"{source.as_uri()}#print")
        # Chromium's sandbox cannot start as root or in most containers. The page runs only our own scripts.
        as_root = hasattr(os, "geteuid") and os.geteuid() == 0
        messages = "" if as_root else _run(command)
        if as_root or (not target.exists() and "sandbox" in messages.lower()):
            messages = _run([*command, "--no-sandbox"])
        content = target.read_bytes() if target.exists() else b""
    if not content.rstrip().endswith(b"%%EOF"):
        cause = messages.strip().rpartition("\n")[2][-200:] or "it gave no reason"
        raise InputError(
            f"{browser} did not print the report ({cause}). Write .html and print that, or try --chromium."
        )
    return content


def _run(command: list[str]) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=TIMEOUT_SECONDS).stderr
    except subprocess.TimeoutExpired:
        return f"it took over {TIMEOUT_SECONDS} s"
    except OSError as error:
        return str(error.strerror)
