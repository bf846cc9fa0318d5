"""A model's layers as a tree, in which the copies of a repeated block are one, for every view of many layers."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import TypeVar

from ..results.layer import Layer

FEW_LAYERS = 12  # So many are easier to read one by one.
_NUMBERED = re.compile(r"(|.*[_\[])([0-9]{1,9})(\]?)")
_MOST_DEPTH = 24
_SHORT_NAME = 25
_Item = TypeVar("_Item")


@dataclass(frozen=True, eq=False)
class LayerGroup:
    """One place in a model, in every copy of the blocks around it."""

    label: str  # Its name inside the group around it: "attention", or "layer.0–11".
    name: str  # In full.
    own: Sequence[Layer]  # One for each copy. A ModuleList, which is never called, has none.
    inner: Sequence["LayerGroup"] = ()
    copies: int = 1  # Of itself, in one copy of the group around it.

    @property
    def layers(self) -> list[Layer]:
        """Its own, and all inside them."""
        return [layer for group in self.walk() for layer in group.own]

    @property
    def macs(self) -> int:
        """Forward, with the layers inside it."""
        return sum(layer.forward.macs for layer in self.layers)

    @property
    def title(self) -> str:
        """``model.layer.0–11.attention ×12``."""
        return counted(self.name, len(self.own))

    def walk(self) -> Iterator["LayerGroup"]:
        yield self
        for group in self.inner:
            yield from group.walk()


@dataclass(eq=False)
class _Module:
    """A part of a name."""

    key: str
    layers: list[Layer] = field(default_factory=list)
    parts: dict[str, "_Module"] = field(default_factory=dict)


def counted(name: str, count: int) -> str:
    return f"{name} ×{count:,}" if count > 1 else name


def tree(layers: Sequence[Layer]) -> list[LayerGroup]:
    """The outermost groups. At each level they are in the order in which they first ran."""
    top = _Module("")
    for layer in layers:
        module = top
        for key in layer.name.split(".", _MOST_DEPTH):
            module = module.parts.get(key) or module.parts.setdefault(key, _Module(key))
        module.layers.append(layer)
    return _inner([top], "")


def by_role(layers: Sequence[Layer]) -> list[LayerGroup]:
    """The tree's groups, each without those inside it. A few layers stay apart."""
    if len(layers) <= FEW_LAYERS:
        return [alone(layer) for layer in layers]
    groups = (group for top in tree(layers) for group in top.walk())
    return [LayerGroup(group.label, group.name, group.own) for group in groups if group.own]


def by_kind(layers: Sequence[Layer]) -> list[LayerGroup]:
    """A group for each class, without the layers inside its members."""
    kinds: dict[str, list[Layer]] = {}
    for layer in layers:
        kinds.setdefault(layer.kind, []).append(layer)
    return [LayerGroup(kind, kind, own, copies=len(own)) for kind, own in kinds.items()]


def alone(layer: Layer) -> LayerGroup:
    return LayerGroup(layer.name, layer.name, [layer])


def short_titles(groups: Sequence[LayerGroup]) -> list[str]:
    """For an axis, and all different. Long names lose the start that they share, and then their middles."""
    long = {group: group.name.split(".") for group in groups if len(group.name) > _SHORT_NAME}
    starts = zip(*(keys[:-1] for keys in long.values()), strict=False)
    shared = len(list(takewhile(lambda keys: len(set(keys)) == 1, starts))) if len(long) > 1 else 0
    titles = [counted(_short(long[one], shared), len(one.own)) if one in long else one.title for one in groups]
    return [title if titles.count(title) == 1 else group.title for title, group in zip(titles, groups, strict=True)]


def _short(keys: list[str], shared: int) -> str:
    first, *rest = keys[shared:]
    if len(whole := ".".join(keys[shared:])) <= _SHORT_NAME or len(rest) < 2:
        return "…" * bool(shared) + whole
    ends = (".".join(rest[at:]) for at in range(1, len(rest)))
    return f"{first}…{next((end for end in ends if len(first + end) < _SHORT_NAME), rest[-1])}"


def heaviest(items: Sequence[_Item], limit: int, weight: Callable[[_Item], float]) -> tuple[list[_Item], list[_Item]]:
    """Those to name, in their order, and the rest, for which one of the ``limit`` rows is left."""
    if len(items) <= limit:
        return list(items), []
    ranked = sorted(range(len(items)), key=lambda at: -weight(items[at]))
    return [items[at] for at in sorted(ranked[: limit - 1])], [items[at] for at in ranked[limit - 1 :]]


def _inner(copies: Sequence[_Module], prefix: str) -> list[LayerGroup]:
    places: dict[str, list[_Module]] = {}
    for module in copies:
        for key, part in module.parts.items():
            places.setdefault(key, []).append(part)
    groups = []
    for keys in _repeats(places):
        label, modules = _label(keys), [module for key in keys for module in places[key]]
        own, inner = [layer for module in modules for layer in module.layers], _inner(modules, f"{prefix}{label}.")
        if own or (len(inner) > 1 and (len(places) > 1 or len(keys) > 1 or not prefix)):
            groups.append(LayerGroup(label, prefix + label, own, inner, len(keys)))
        else:  # A list needs no row if that would repeat the one above or below it.
            groups += [replace(part, label=f"{label}.{part.label}", copies=len(keys) * part.copies) for part in inner]
    return groups


def _repeats(places: dict[str, list[_Module]]) -> list[list[str]]:
    """The keys, with those of one block's copies together. Two plain layers, as ``ln_1`` and ``ln_2``, stay apart."""
    families: dict[tuple[str, str], list[list[str]]] = {}
    family_of: dict[str, list[str]] = {}
    for key, (module, *_) in places.items():
        match = _NUMBERED.fullmatch(key)
        known = families.setdefault((match[1], match[3]), []) if match else []
        family = next((keys for keys in known if _is_copy(places[keys[0]][0], module)), None)
        if family is None:
            known.append(family := [])
        family.append(key)
        family_of[key] = family
    found = []
    for key, family in family_of.items():
        if len(family) < (2 if places[key][0].parts else 3):
            found.append([key])
        elif key == family[0]:
            found.append(family)
    return found


def _is_copy(one: _Module, other: _Module) -> bool:
    """A copy may have a part more or less, as T5's first block has, or a block whose experts did not all run."""
    shared = one.parts.keys() & other.parts.keys()
    return (
        [(layer.kind, layer.parameters) for layer in one.layers] == [(it.kind, it.parameters) for it in other.layers]
        and 2 * len(shared) >= max(len(one.parts), len(other.parts))
        and all(_is_copy(one.parts[key], other.parts[key]) for key in shared)
    )


def _label(keys: Sequence[str]) -> str:
    """``0–11``; or, with gaps, ``0,2,4`` or ``0,2,…,10``."""
    matches = [match for match in map(_NUMBERED.fullmatch, keys) if match]
    if len(matches) < 2:
        return keys[0]
    numbers = sorted(int(match[2]) for match in matches)
    if numbers[-1] - numbers[0] == len(numbers) - 1:
        indices = f"{numbers[0]}–{numbers[-1]}"
    else:
        indices = ",".join(map(str, numbers if len(numbers) <= 4 else [*numbers[:2], "…", numbers[-1]]))
    return matches[0][1] + indices + matches[0][3]
