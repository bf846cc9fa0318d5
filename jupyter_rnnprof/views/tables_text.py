"""Columns of text for a terminal."""

from collections.abc import Sequence

from .numbers import printable


def aligned(rows: Sequence[Sequence[str]], sides: str) -> list[str]:
    """A line for each row. ``sides`` has "<" or ">" for each column."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, sides, widths, strict=True)).rstrip()
        for row in cells
    ]
