"""A notebook as a report: the ``rnnprof`` exporter of nbconvert."""

import re
from pathlib import Path
from typing import Any

import traitlets
from markupsafe import Markup
from nbconvert.exporters import Exporter, TemplateExporter
from nbconvert.preprocessors import CoalesceStreamsPreprocessor
from nbformat import NotebookNode
from traitlets.config import Application

from ..support.errors import InputError
from ..views.document import html
from ..views.document.stored import Heading
from . import markup, outputs
from .images import ImageFolder


class ReportExporter(TemplateExporter):
    """Exports one offline page that opens with the findings of every profiled cell.

    nbconvert's preprocessors and its options to exclude input, output and Markdown apply. Its templates do not.
    """

    export_from_notebook = "rnnprof report"
    output_mimetype = "text/html"

    @traitlets.default("file_extension")
    def _default_extension(self) -> str:
        return ".html"

    @traitlets.default("template_name")
    def _default_template(self) -> str:
        return "base"

    def from_notebook_node(  # type: ignore[override]
        self, nb: NotebookNode, resources: dict[str, Any] | None = None, **kw: Any
    ) -> tuple[str, dict[str, Any]]:
        """The page, and nbconvert's resources. A notebook without profiles is an ``InputError``."""
        notebook, resources = Exporter.from_notebook_node(self, nb, resources, **kw)
        notebook, resources = CoalesceStreamsPreprocessor().preprocess(notebook, resources)
        name, path = resources["metadata"]["name"], resources["metadata"].get("path")
        folder = None if path is None else ImageFolder(Path(path), resources.get("rnnprof_root") or _served_root())
        cells = list(notebook.cells)
        report = html.Report(str(notebook.metadata.get("title") or _take_title(cells) or name))
        body = Markup("\n").join(part for cell in cells for part in self._parts(cell, report, folder))
        if not report.headings:
            raise InputError(
                f"{name} holds no profiles. Run its %%rnnprof cells and save it, or export it with --execute."
            )
        report.has_maths = 'class="rp-maths' in body
        resources["rnnprof_headings"] = report.headings
        return report.render(body), resources

    def _parts(self, cell: NotebookNode, report: html.Report, folder: ImageFolder | None) -> list[Markup]:
        if cell.cell_type == "markdown" and not self.exclude_markdown:
            prose = markup.from_markdown(cell.source, folder, cell.get("attachments", {}))
            for heading in re.findall(r"(?s)<h[1-6]\b.*?</h[1-6]>", prose):
                report.topic = Markup(heading).striptags()
            return [Markup('<div class="prose">{}</div>').format(prose)]
        if cell.cell_type != "code" or self.exclude_code_cell:
            return []
        hidden = self.exclude_input or cell.metadata.get("transient", {}).get("remove_source")
        parts = [] if hidden or not cell.source.strip() else [outputs.code(cell.source)]
        return parts + [outputs.output(each, report, folder) for each in cell.outputs if not self.exclude_output]


def export(
    notebook: NotebookNode, name: str, folder: Path | None, root: Path | None = None, **options: Any
) -> tuple[str, list[Heading]]:
    """A notebook's report, and the findings that it opens with.

    Linked images are looked for from ``folder``, and with a server's ``root`` only among the files that it shows.
    """
    exporter = ReportExporter(**options)  # type: ignore[no-untyped-call]
    metadata = {"name": name} if folder is None else {"name": name, "path": str(folder)}
    page, resources = exporter.from_notebook_node(notebook, {"metadata": metadata, "rnnprof_root": root})
    return page, resources["rnnprof_headings"]


def _served_root() -> Path | None:
    """The root folder if this process is a Jupyter server, whose own ``/nbconvert`` route does not pass it on."""
    contents = getattr(Application.instance(), "contents_manager", None) if Application.initialized() else None
    return None if contents is None else Path(contents.root_dir)


def _take_title(cells: list[NotebookNode]) -> str:
    """The notebook's opening heading, if it is plain text. It moves above the findings."""
    if (
        cells
        and cells[0].cell_type == "markdown"
        and (found := re.match(r"\s*# +([^\n$<\[*]+)(\n|$)", cells[0].source))
    ):
        cells[0].source = cells[0].source[found.end() :]
        return found[1].replace("`", "").strip()
    return ""
