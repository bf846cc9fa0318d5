"""Precomputes positions of a document's controls, so that they work without a kernel.

The stored grid holds each thing once. ``names`` are the controls. ``leaves`` are the distinct scalars and lists of
scalars, and ``shapes`` the distinct blocks and controls, with 0 in place of each leaf. Each of ``parts`` is the index
of a shape, and then those of the leaves that fill it in order. Each of ``positions`` has a leaf for each name, the
parts that replace the document's blocks by ``id``, and those that replace its controls by ``name``.
"""

import dataclasses
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ...support.errors import InputError
from .blocks import Block, Control, Document, Explorer, Update, Value, Values
from .stored import pack, plain

Position = tuple[dict[str, Value], Mapping[str, Control]]


def store(
    document: Document,
    explorer: Explorer,
    sweeps: Sequence[Sequence[str]] = (),
    *,
    max_bytes: int = 80_000,
    max_seconds: float = 1.5,
) -> Document:
    """The document with a grid of stored positions.

    First each control moves alone from the start, and so does any control which that move reveals. Then each sweep,
    such as ``("batching", "batch_size")``, stores every combination of the controls it names, with the rest at
    their start. Name first a control that changes another's options, and put the most useful sweeps first: they stop
    at ``max_bytes`` or ``max_seconds``. The lone moves stop only at ``max_bytes``, so a slow machine keeps them.

    Parts that positions share are stored once. Without a kernel, the viewer offers only stored values; when a move has
    no stored position it goes to the nearest that has the new value, and says which other controls it moved.
    """
    grid = _GridBuilder(document, explorer)
    start = grid.visit({name: control.value for name, control in grid.controls.items()})
    if start is None or not grid.controls:
        return document
    deadline = time.monotonic() + max_seconds
    for _ in grid.lone_moves(start):
        if grid.exceeds(max_bytes):
            break
    for _ in (position for names in sweeps for position in grid.sweep(start, names)):
        if grid.exceeds(max_bytes) or time.monotonic() > deadline:
            break
    return dataclasses.replace(document, grid=grid.packed())


class _Pool:
    """Distinct JSON values, each known by its index."""

    def __init__(self) -> None:
        self.items: list[Any] = []
        self._indexes: dict[str, int] = {}

    def index(self, item: Any) -> int:
        index = self._indexes.setdefault(repr(item), len(self.items))
        if index == len(self.items):
            self.items.append(item)
        return index


class _GridBuilder:
    """Visits positions and keeps what each shows: parts, each a shared shape filled with shared leaves."""

    def __init__(self, document: Document, explorer: Explorer) -> None:
        self.controls = {name: each for name, each in document.controls().items() if each.kind != "button"}
        self._explorer = explorer
        self._shapes, self._leaves, self._parts = _Pool(), _Pool(), _Pool()
        self._encoded: dict[int, tuple[object, int]] = {}
        self._visited: dict[str, Position | None] = {}
        self._positions: dict[str, list[list[int]]] = {}
        self._next_weighing, self._full = 8, False

    def visit(self, asked: Values) -> Position | None:
        """Store one position, and return the values and controls it settles on; ``None`` if the explorer refuses it."""
        key = self._key(asked)
        if key not in self._visited:
            try:
                self._visited[key] = self._keep(asked, self._explorer.update(asked))
            except InputError:
                self._visited[key] = None
        return self._visited[key]

    def sweep(self, position: Position, names: Sequence[str]) -> Iterator[Position]:
        """Visit every combination of these controls' saved values."""
        if not names:
            yield position
            return
        values, controls = position
        control = controls[names[0]]
        saved = [each for each in control.choices() if control.saved is None or each in control.saved]
        can_move = control.is_shown(values) and not control.disabled
        others = [each for each in saved if each != values[control.name]] if can_move else []
        yield from self.sweep(position, names[1:])
        for value in others:
            if moved := self.visit({**values, **control.sets(value), control.name: value}):
                yield from self.sweep(moved, names[1:])

    def lone_moves(self, start: Position) -> Iterator[Position]:
        """Visit each control's values alone, and then those of the controls that these moves reveal."""
        moves = []
        for name in self.controls:
            for position in self.sweep(start, [name]):
                moves.append(position)
                yield position
        hidden = [name for name, control in start[1].items() if control.disabled or not control.is_shown(start[0])]
        for position in moves:
            for name in hidden:
                yield from self.sweep(position, [name])

    def exceeds(self, max_bytes: int) -> bool:
        """Whether the grid is full. Packing is slow, so it is weighed again halfway to where it should fill."""
        count = len(self._positions)
        if not self._full and count >= self._next_weighing:
            size = len(self.packed())
            self._full = size > 0.97 * max_bytes
            self._next_weighing = count + max(1, min(2 * count, int(count * (max_bytes - size) / size / 2)))
        return self._full

    def packed(self) -> str:
        """The grid's stored form."""
        return pack(
            {
                "names": list(self.controls),
                "shapes": self._shapes.items,
                "leaves": self._leaves.items,
                "parts": self._parts.items,
                "positions": list(self._positions.values()),
            }
        )

    def _key(self, values: Values) -> str:
        return json.dumps(plain([values[name] for name in self.controls]))

    def _keep(self, asked: Values, update: Update) -> Position:
        changed = {each.name: each for each in update.controls if each.name in self.controls}
        values = {**asked, **{name: each.value for name, each in changed.items()}}
        self._positions[self._key(values)] = [
            [self._leaves.index(plain(values[name])) for name in self.controls],
            [self._part(block) for block in update.blocks],
            [self._part(control) for control in update.controls],
        ]
        return values, {**self.controls, **changed}

    def _part(self, item: Block | Control) -> int:
        if id(item) not in self._encoded:
            leaves: list[int] = []
            shape = self._shapes.index(self._shape(plain(item), leaves))
            # Holding the item keeps its id from being reused.
            self._encoded[id(item)] = item, self._parts.index([shape, *leaves])
        return self._encoded[id(item)][1]

    def _shape(self, item: Any, leaves: list[int]) -> Any:
        """``item`` with 0 in place of each leaf: a scalar, or a list of scalars."""
        if isinstance(item, dict):
            return {key: self._shape(each, leaves) for key, each in item.items()}
        if isinstance(item, list) and item and isinstance(item[0], dict | list):
            return [self._shape(each, leaves) for each in item]
        leaves.append(self._leaves.index(item))
        return 0
