"""A report while it is being written, and the one way to leave something out of it.

Whatever a notebook shows is in its report, or ``Draft.omit`` puts a line in its place. The same call makes the
warning, so that neither can be forgotten. What fails only in the browser goes through ``report/failures.ts``.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from markupsafe import Markup

from ..views.document import html
from .images import ImageFolder

_WRONG_SHAPE = (AttributeError, LookupError, TypeError, ValueError, RecursionError)


class CannotShow(Exception):
    """One form of an output cannot go into a report. It becomes a line, unless the output has another form."""

    def __init__(self, what: str, why: str) -> None:
        self.what, self.why = what, why


@dataclass(frozen=True)
class Omission:
    """Something that a cell shows and its report does not. Cells count from 1; 0 is a report of no notebook."""

    cell: int
    sentence: str
    only_in_print: bool = False


@dataclass
class Draft:
    """The page so far, where its images come from, and what it lacks."""

    report: html.Report
    folder: ImageFolder | None = None
    cell: int = 0
    omissions: list[Omission] = field(default_factory=list)

    def omit(self, what: str, why: str, *, link: str = "", label: str = "", only_in_print: bool = False) -> Markup:
        """The line that stands for ``what``. A ``link`` or ``label`` tells it from its like, and is in no warning."""
        sentence = f"{what} is not included: {why}."
        self.omissions.append(Omission(self.cell, sentence, only_in_print))
        name = Markup(' <a href="{}">{}</a>').format(link, label or link) if link else label and f" {label}"
        return Markup('<span class="omitted{}">{}{}</span>').format(" rp-print" * only_in_print, sentence, name)

    @contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """A block that reads a notebook's data. If that fails, it raises ``CannotShow`` and leaves no trace."""
        omitted, profiles = len(self.omissions), len(self.report.headings)
        try:
            yield
        except (CannotShow, *_WRONG_SHAPE) as error:
            del self.omissions[omitted:], self.report.headings[profiles:]
            raise error if isinstance(error, CannotShow) else CannotShow(what, "its saved data is damaged") from None

    def or_line(self, what: str, show: Callable[..., Markup], *arguments: object) -> Markup:
        """What ``show`` makes of the arguments, or else a line."""
        try:
            with self.attempt(what):
                return show(*arguments)
        except CannotShow as refusal:
            return self.omit(refusal.what, refusal.why)


def warnings(omissions: Iterable[Omission], *, printed: bool) -> list[str]:
    """One line for each kind of omission, with its cells. It is safe to print, whatever the notebook holds."""
    cells: dict[str, dict[int, None]] = {}
    for each in omissions:
        if printed or not each.only_in_print:
            cells.setdefault(each.sentence, {})[each.cell] = None
    lines = [f"{_places(sorted(filter(None, numbers)))}{sentence}" for sentence, numbers in cells.items()]
    return ["".join(letter if letter.isprintable() else " " for letter in line) for line in lines]


def _places(cells: list[int]) -> str:
    return f"Cell{'s' * (len(cells) > 1)} {', '.join(map(str, cells))}: " if cells else ""
