"""``rnnprof report``: a notebook or a saved profile as one HTML page, or as a PDF."""

import argparse
import sys
from pathlib import Path

from ..distributed.folder import read_profile
from ..report import draft, execution, pdf, sources
from ..report.exporter import Exported, export
from ..support.errors import InputError
from ..support.files import replacing
from ..views import text
from ..views.document import html
from ..views.document.stored import Heading
from ..views.panel import sections


def configure(parser: argparse.ArgumentParser) -> None:
    """Add this command's arguments."""
    parser.add_argument("source", type=Path, help="a notebook, a saved profile, or a folder of ranks' profiles")
    parser.add_argument("-o", "--output", type=Path, help="an .html or .pdf file (default: SOURCE as .html)")
    parser.add_argument("--execute", action="store_true", help="run the notebook first; its file is not changed")
    parser.add_argument("--hide-code", "--no-input", action="store_true", help="leave out the notebook's code")
    parser.add_argument("--chromium", metavar="PATH", help="the browser that prints a PDF (default: one installed)")


def execute(args: argparse.Namespace) -> int:
    """Write the report, whole or not at all, and print its findings and what it lacks."""
    source: Path = args.source.expanduser()
    notebook = sources.read_notebook(source)
    if notebook is None and args.execute:
        raise InputError(f"{source} is not a notebook, so it cannot be run. Leave out --execute.")
    target: Path = args.output or _beside(source)
    if target.suffix.lower() not in (".html", ".htm", ".pdf"):
        raise InputError(f"{target} is not a report's name. End it with .html or .pdf.")
    if target.exists() and target.samefile(source):
        raise InputError(f"{target} is the file being exported. Choose another name with -o.")
    # Both the browser and the folder are checked before a notebook spends minutes running.
    browser = pdf.find_browser(args.chromium) if target.suffix.lower() == ".pdf" else None
    with replacing(target) as scratch:
        if notebook is None:
            document = sections.build(read_profile(source))[0]
            page, headings, omissions = Exported(html.page(document), [Heading(document.title, document.findings)], [])
        else:
            if args.execute:
                execution.execute(notebook, source)
            page, headings, omissions = export(
                notebook, sources.bare_name(source), source.parent, exclude_input=args.hide_code
            )
        content, failures = pdf.print_page(page, browser) if browser else (page.encode(), [])
        scratch.write_bytes(content)
    for heading in headings:
        print(text.headline(heading.title, heading.findings), end="\n\n")
    for line in draft.warnings([*omissions, *failures], printed=browser is not None):
        print(f"rnnprof: warning: {line}", file=sys.stderr)
    print(f"Wrote {target}")
    return 0


def _beside(source: Path) -> Path:
    if source.name in ("", ".."):
        return source.resolve() / "report.html"
    return source.with_name(f"{sources.bare_name(source)}.html")
