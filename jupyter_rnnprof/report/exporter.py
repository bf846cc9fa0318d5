"""A notebook as a report: the ``rnnprof`` exporter of nbconvert."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import traitlets
from markupsafe import Markup
from nbconvert.exporters import Exporter, TemplateExporter
from nbformat import NotebookNode
from traitlets.config import Application

from ..support.errors import InputError
from ..views.document import html
from ..views.document.stored import Heading
from . import markup, outputs
from .draft import Draft, Omission, warnings
from .execution import WidgetExecutePreprocessor
from .images import ImageFolder


class Exported(NamedTuple):
    """A report's page, the findings that it opens with, and what it lacks."""

    page: str
    headings: list[Heading]
    omissions: list[Omission]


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

    @traitlets.default("default_preprocessors")
    def _with_our_execution(self) -> list[Any]:
        usual = TemplateExporter.default_preprocessors.default()
        return [WidgetExecutePreprocessor if each.endswith(".ExecutePreprocessor") else each for each in usual]

    def from_notebook_node(  # type: ignore[override]
        self, nb: NotebookNode, resources: dict[str, Any] | None = None, **kw: Any
    ) -> tuple[str, dict[str, Any]]:
        """The page, and nbconvert's resources. What the page lacks is logged as warnings."""
        notebook, resources = Exporter.from_notebook_node(self, nb, resources, **kw)
        name, path = resources["metadata"]["name"], resources["metadata"].get("path")
        folder = None if path is None else ImageFolder(Path(path), resources.get("rnnprof_root") or _served_root())
        cells = list(notebook.cells)
        draft = Draft(html.Report(str(notebook.metadata.get("title") or _take_title(cells) or name)), folder)
        shown = outputs.Outputs(notebook, draft)
        body = Markup("\n").join(self._cell(cell, number, draft, shown) for number, cell in enumerate(cells, 1))
        # A widget whose state is missing may have held one.
        if not (draft.report.headings or shown.widgets.any_unsaved):
            raise InputError(
                f"{name} holds no profiles. Run its %%rnnprof cells and save it, or export it with --execute."
            )
        draft.report.has_maths = 'class="rp-maths' in body
        missing = warnings(draft.omissions, printed=False)
        page = draft.report.render(body, missing=missing)
        if "rnnprof_root" not in resources:  # Callers of ``export`` show them in their own way.
            for line in missing:
                self.log.warning("%s", line)
        resources["rnnprof"] = Exported(page, draft.report.headings, draft.omissions)
        return page, resources

    def _cell(self, cell: NotebookNode, number: int, draft: Draft, shown: outputs.Outputs) -> Markup:
        draft.cell = number
        inside = Markup()
        if cell.cell_type == "markdown":
            if not self.exclude_markdown:
                prose = draft.or_line("Some text", markup.from_markdown, cell.source, draft, cell.get("attachments"))
                for heading in re.findall(r"(?s)<h[1-6]\b.*?</h[1-6]>", prose):
                    draft.report.topic = Markup(heading).striptags()
                inside = Markup('<div class="prose">{}</div>').format(prose)
        elif cell.cell_type != "code":
            if not self.exclude_raw and cell.get("source", "").strip():
                inside = Markup('<pre class="output">{}</pre>').format(cell.source)
        elif not self.exclude_code_cell:
            hidden = self.exclude_input or cell.metadata.get("transient", {}).get("remove_source")
            inside = Markup() if hidden or not cell.source.strip() else outputs.code(cell.source)
            inside += "" if self.exclude_output else shown.show(cell.outputs)
        return inside and Markup('<div data-rnnprof-cell="{}">{}</div>').format(number, inside)


def export(
    notebook: NotebookNode, name: str, folder: Path | None, root: Path | None = None, **options: Any
) -> Exported:
    """A notebook's report. One that holds no profiles is an ``InputError``, since it was likely not run or not saved.

    Linked images are looked for from ``folder``, and with a server's ``root`` only among the files that it shows.
    """
    exporter = ReportExporter(**options)  # type: ignore[no-untyped-call]
    metadata = {"name": name} if folder is None else {"name": name, "path": str(folder)}
    exported: Exported = exporter.from_notebook_node(notebook, {"metadata": metadata, "rnnprof_root": root})[1][
        "rnnprof"
    ]
    return exported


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
