"""What a panel or a report shows: plain values that the one viewer draws, knowing no formula.

Every string is shown literally; there is no markup. The one exception is inside ``Chart.figure``, where plotly reads
markup, so users' text goes through ``literal``. ``grid.store`` precomputes control positions for use
without a kernel, and ``stored`` holds the stored form.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from enum import StrEnum
from typing import Any, Literal, Protocol

Basis = Literal["counted", "measured", "predicted", "unknown"]
Value = str | int | float | bool | None
Values = Mapping[str, Value]


class Color(StrEnum):
    """Colour-blind-safe colours by role. The viewer gives each its shade for the light or the dark theme.

    Use a member wherever plotly takes a colour (``color``, ``fillcolor``, ``colorscale`` and so on), and in ``Bar``.
    """

    REAL = "var(--rnnprof-real)"
    PADDING = "var(--rnnprof-padding)"
    OUTSIDE = "var(--rnnprof-outside)"
    BACKWARD = "var(--rnnprof-backward)"
    PACKED = "var(--rnnprof-packed)"
    DENSE = "var(--rnnprof-dense)"
    ACCELERATED = "var(--rnnprof-accelerated)"
    UNPADDED = "var(--rnnprof-unpadded)"
    UNKNOWN = "var(--rnnprof-unknown)"
    FIXED = "var(--rnnprof-fixed)"
    RANDOM = "var(--rnnprof-random)"
    SORTED = "var(--rnnprof-sorted)"
    BUCKETED = "var(--rnnprof-bucketed)"
    TOKENS = "var(--rnnprof-tokens)"
    TEXT = "var(--rnnprof-text)"
    MUTED = "var(--rnnprof-muted)"

    @classmethod
    def named(cls, role: str) -> "Color":
        """The colour of a variant, or grey if it has none of its own."""
        return cls.__members__.get(role.upper(), cls.UNKNOWN)

    @property
    def faint(self) -> str:
        """A translucent shade, for an interval's band or a shaded region of a chart."""
        return f"{self.value[:-1]}-faint)"


def literal(text: str) -> str:
    """``text`` escaped for a plotly label, name, hover text or hover template, so that it shows as typed."""
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;").replace("%{", "&#37;{")


@dataclass(frozen=True)
class Figure:
    """One number, already formatted: ``Figure("Forward", "1.24 GFLOP", "counted", "per batch")``."""

    label: str
    value: str
    basis: Basis
    detail: str = ""


@dataclass(frozen=True)
class Findings:
    """The answer in a sentence, and three to six headline figures. A report lines profiles up by figure label."""

    verdict: str
    figures: Sequence[Figure] = ()
    warning: str = ""  # A summary, which has no room for the document's opening, puts this above the verdict.


@dataclass(frozen=True)
class Choice:
    """One position of a slider or a select. Without a label it reads as ``str(value)``.

    Moving to it also gives other controls the values in ``sets``, unless the same move sets those itself.
    """

    value: Value
    label: str = ""
    sets: Values | None = None


@dataclass(frozen=True)
class Control:
    """A slider or a select over listed options, a toggle (a bool; no options), or a button (no value).

    Except for a button, ``name`` is also a trait of the panel, so it is an identifier that widgets do not already use
    (not ``layout``, ``keys``, ``comm`` or ``tooltip``). From Python a trait takes only the options' values, unless
    ``between`` lets it take any number of the same type from the smallest option to the largest.

    ``shown_when={"distribution": ("normal", "lognormal")}`` shows it only while each named control has one of those
    values. ``saved`` narrows the values stored for use without a kernel: ``None`` is all, ``()`` makes it live-only.
    ``disabled`` switches it off, and is the reason, in a few words, that stands in place of its value.
    """

    name: str
    label: str
    kind: Literal["slider", "select", "toggle", "button"]
    value: Value = None
    options: Sequence[Choice] = ()
    _: KW_ONLY
    help: str = ""
    disabled: str = ""
    between: bool = False
    shown_when: Mapping[str, Sequence[Value]] = field(default_factory=dict)
    saved: Sequence[Value] | None = None

    def choices(self) -> list[Value]:
        """The listed values."""
        return [False, True] if self.kind == "toggle" else [option.value for option in self.options]

    def sets(self, value: Value) -> Values:
        """What moving it to ``value`` does to other controls."""
        return next((option.sets for option in self.options if option.value == value), None) or {}

    def is_shown(self, values: Values) -> bool:
        """Whether it is visible while the controls have these values."""
        return all(values.get(name) in allowed for name, allowed in self.shown_when.items())


@dataclass(frozen=True)
class Block:
    """A piece of a section. It needs an ``id``, unique in the document, only if an explorer replaces it."""

    _: KW_ONLY
    id: str = ""


@dataclass(frozen=True)
class Text(Block):
    """A paragraph. Empty text takes no room, so it can hold the place of a block that an explorer fills."""

    text: str
    tone: Literal["plain", "heading", "lead", "muted", "note", "warning"] = "plain"


@dataclass(frozen=True)
class Tiles(Block):
    """A row of figures."""

    figures: Sequence[Figure]


@dataclass(frozen=True)
class Chart(Block):
    """A plotly figure: ``{"data": [...], "layout": {...}}`` (fastest; numpy arrays are fine) or a ``go.Figure``.

    The viewer has plotly's cartesian traces: scatter, bar, heatmap, histogram, box, violin, pie, contour and image.
    It supplies the theme, fonts, margins, width and a legend above the plot, so set only data, axis titles, shapes and
    annotations; ``layout.template`` is dropped. The title and the caption are drawn outside the plot, and the caption
    should say in words what the chart shows. Fractional numbers are kept to five significant digits, NaN is a gap, and
    every digit costs notebook space: round what needs less.
    """

    title: str
    figure: Any
    caption: str = ""
    basis: Basis | None = None
    height: int = 260


@dataclass(frozen=True)
class Bar:
    """One segment of a bar inside a table's field; ``share`` is its part of the full width, from 0 to 1."""

    share: float
    color: Color = Color.REAL


@dataclass(frozen=True)
class Field:
    """One value of a table. A numeric column sorts by ``key``, with ``None`` (unknown) always last; others by text."""

    text: str
    key: float | None = None
    bars: Sequence[Bar] = ()
    help: str = ""


@dataclass(frozen=True)
class Column:
    """A table heading. ``number`` is right-aligned and sorted by key; ``code`` is monospace, for names and shapes.

    With ``adds``, the viewer totals the keys of the rows that a filter leaves, and writes the total as such a figure:
    ``flops`` from keys in MACs, and ``weighted`` as a share of the keys in the column before.
    """

    label: str
    kind: Literal["text", "number", "code"] = "text"
    basis: Basis | None = None
    help: str = ""
    adds: Literal["flops", "seconds", "bytes", "share", "weighted"] | None = None


@dataclass(frozen=True)
class Branch:
    """A row that stands for some of a table's ``rows``, by their places, and for those of the branches inside it."""

    fields: Sequence[Field]
    rows: Sequence[int]
    branches: Sequence["Branch"] = ()
    open: bool = False


@dataclass(frozen=True)
class Grouping:
    """Another view of a table's rows, as a tree that folds."""

    title: str
    branches: Sequence[Branch]


@dataclass(frozen=True)
class Table(Block):
    """A sortable table, first shown in the order given. A long one scrolls and gains a filter box.

    One with ``groupings`` starts with the first of those, and its reader can choose another, or the rows themselves.
    """

    columns: Sequence[Column]
    rows: Sequence[Sequence[Field | str]]
    title: str = ""
    caption: str = ""
    total: Sequence[Field | str] = ()
    groupings: Sequence[Grouping] = ()

    def outline(self) -> "Table":
        """What it shows at first, as plain rows whose names are indented."""

        def shown(branches: Sequence[Branch], indent: str) -> Iterator[list[Field]]:
            for branch in branches:
                name, *figures = branch.fields
                yield [replace(name, text=indent + name.text), *figures]
                yield from shown(branch.branches if branch.open else (), f"{indent}  ")

        return replace(self, rows=list(shown(self.groupings[0].branches, "")), groupings=()) if self.groupings else self


@dataclass(frozen=True)
class Code(Block):
    """Lines of code, with a copy button."""

    code: str
    title: str = ""


@dataclass(frozen=True)
class Details(Block):
    """Blocks folded under a one-line summary."""

    summary: str
    blocks: Sequence[Block]
    open: bool = False


@dataclass(frozen=True)
class Row(Block):
    """Blocks side by side, two to a line at laptop width, and stacked when the panel is narrow."""

    blocks: Sequence[Block]


@dataclass(frozen=True)
class Stack(Block):
    """Blocks one above another: a column of a ``Row``, or a group that an explorer replaces as one."""

    blocks: Sequence[Block]


@dataclass(frozen=True)
class Controls(Block):
    """Where controls are drawn. An explorer changes them through ``Update.controls``, never by replacing this."""

    controls: Sequence[Control]
    title: str = ""


@dataclass(frozen=True)
class Section:
    """One tab of the panel. Print shows every section in turn, and the static summary shows the first."""

    title: str
    blocks: Sequence[Block]


@dataclass(frozen=True)
class Document:
    """One profile as shown. Its blocks are those for the controls' starting values.

    ``environment`` maps labels to text: ``{"Hardware": ..., "PyTorch": ..., "Threads": "4"}``. ``grid`` is filled by
    ``grid.store``; without it the controls need a kernel. ``opening`` stands above the verdict, and holds no controls.
    """

    title: str
    findings: Findings
    sections: Sequence[Section] = ()
    environment: Mapping[str, str] = field(default_factory=dict)
    grid: str = ""
    opening: Sequence[Block] = ()

    def blocks(self) -> Iterator[Block]:
        """Every block, nested ones included."""
        pending = [*self.opening, *(block for section in self.sections for block in section.blocks)][::-1]
        while pending:
            block = pending.pop()
            yield block
            if isinstance(block, Details | Row | Stack):
                pending.extend(reversed(block.blocks))

    def controls(self) -> dict[str, Control]:
        """Every control, by name."""
        return {each.name: each for block in self.blocks() if isinstance(block, Controls) for each in block.controls}


@dataclass(frozen=True)
class Update:
    """What differs from the document at one position of the controls.

    Each block takes the place of the document's block with its ``id``, whatever the two types are; ids nested inside a
    replaced block are not looked at. Each control takes the place of the one with its name, *value included*: when
    one control changes another's options, return that one with a value among them, and blocks that are true for it.
    Whatever is left out shows as it does in the document.
    """

    blocks: Sequence[Block]
    controls: Sequence[Control] = ()


class Explorer(Protocol):
    """Answers the controls. An ``InputError`` from either method is shown in the panel as a message."""

    def update(self, values: Values) -> Update:
        """The view for these values of all the controls (hidden ones included, buttons not).

        It should take well under 100 ms, and depend only on ``values`` and on what ``act`` has found. Return the same
        block object again where nothing changed (cache it by the controls it depends on): it is then encoded once.
        """

    def act(self, name: str, values: Values, progress: Callable[[float, str], None]) -> None:
        """Do the work of button ``name``, calling ``progress(share_done, text)``. ``update`` is called afterwards."""
