"""Reads each row's length from a call's arguments, and cuts the arguments down to a group of rows."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..capture.hooks.call_log import BatchClues, LookUp
from ..capture.padding.arguments import looks_like_mask, names_padding
from ..capture.padding.candidates import CallContext
from ..capture.padding.claims import Claim, Leaf, PaddingEvidence, Strength
from ..capture.padding.evidence import read
from ..capture.padding.history import ModelHistory, StrideHistory
from ..capture.padding.model_call import ModelCall, is_time_major
from ..capture.padding.roles import layouts
from ..capture.padding.runs import array_of, can_read, real_positions, trailing
from ..lengths.grouping import RowGroup
from ..rerun.axes import ArgumentRole, Roles, SequenceAxis
from ..results.batch import Side
from ..support import torch_internals
from ..support.arrays import Ints
from ..support.nesting import rebuild
from .errors import Inconclusive, NotExact

_MOST_LAYOUTS = 3


@dataclass(frozen=True)
class ArgumentLayout:
    """How the leaves of one kind of call follow its first sequence. Any other sequence keeps its padding."""

    roles: Roles  # A role has a ``fill`` if its leaf held that one value at all of the padding.
    anchor: int  # The leaf that has the batch's rows and width.
    side: Side

    def size(self, values: list[Any]) -> tuple[int, int]:
        """The batch's rows and width."""
        role, shape = self.roles[self.anchor], values[self.anchor].shape
        return shape[role.batch], shape[role.times[0][0]]

    def fits(self, values: list[Any]) -> bool:
        rows, width = self.size(values)
        return all(
            (role.batch is None or np.shape(value)[role.batch] == rows)
            and all(value.shape[axis] == width for axis, _ in role.times)
            and (role.holds not in ("rows", "width") or value == {"rows": rows, "width": width}[role.holds])
            for role, value in zip(self.roles, values, strict=True)
        )

    def lengths(self, leaves: list[Leaf]) -> Ints:
        """A position is padding only if every argument that can tell says so, and lies beyond all real ones."""
        rows, width = self.size([leaf.value for leaf in leaves])
        lengths = np.ones(rows, np.int64)
        for role, leaf in zip(self.roles, leaves, strict=True):
            if role.holds == "lengths":
                found = _values(leaf).reshape(-1).astype(np.int64)
            elif role.fill is not None:
                values = array_of(leaf) if leaf.value.dim() == 2 else leaf.value.detach()
                padding = by_position(values == role.fill, role).all(-1)
                padding = padding.numpy(force=True) if isinstance(padding, Tensor) else padding
                found = width - trailing(padding[:, ::-1] if self.side == "left" else padding)
            else:
                continue
            if role.holds == "lengths" or names_padding(leaf) or leaf.name == "mask":
                found = np.where(found > 0, found, width)  # What attention makes of an empty row depends on the width.
            lengths = np.maximum(lengths, found)
            if lengths.min() >= width:
                break
        return np.minimum(lengths, width)

    def cut(self, values: list[Any], group: RowGroup, index: Tensor | None) -> list[Any]:
        """``index`` holds the group's rows, and is None if they are all of the batch's, in order."""
        made: dict[int, Any] = {}  # Attention takes another path when its query, key and value are one tensor.
        for role, value in zip(self.roles, values, strict=True):
            if (key := id(value)) not in made and not isinstance(value, int):
                made[key] = self._cut(value, role, group, index)
        sizes = {"rows": len(group.rows), "width": group.width}
        return [
            sizes.get(role.holds, made.get(id(value), value)) for role, value in zip(self.roles, values, strict=True)
        ]

    def _cut(self, value: Any, role: ArgumentRole, group: RowGroup, index: Tensor | None) -> Any:
        if not isinstance(value, Tensor):
            if role.batch is None:
                return value
            return value[group.rows] if isinstance(value, np.ndarray) else type(value)(value[n] for n in group.rows)
        for axis, _ in role.times:
            value = trimmed(value, axis, group.width, self.side)
        if role.batch is None or index is None:
            return value.contiguous() if role.times else value
        return value.index_select(role.batch, torch.from_numpy(group.rows) if value.is_cpu else index.to(value.device))


def trimmed(tensor: Tensor, axis: int, width: int, side: Side) -> Tensor:
    """A view without the padded end."""
    return tensor.narrow(axis, tensor.size(axis) - width if side == "left" else 0, width)


def by_position(values: Any, role: ArgumentRole) -> Any:
    """A tensor or an array as (rows, width, the rest)."""
    moved = (torch if isinstance(values, Tensor) else np).moveaxis(values, (role.batch, role.times[-1][0]), (0, 1))
    return moved.reshape(*moved.shape[:2], -1)


def with_leaves(arguments: dict[str, Any], values: list[Any]) -> dict[str, Any]:
    """The same arguments in fresh containers, around other leaves."""
    remaining = iter(values)
    return rebuild(arguments, lambda *_: next(remaining))


class NoPadding(NamedTuple):
    """A batch had none, and this tells at a glance that a later one has none either."""

    claim: Claim  # It does not hold the batch.
    leaf: int | None
    value: Any  # What a mask held throughout.
    anchor: tuple[int, int]  # The leaf that has the width, and its axis.

    def holds(self, leaves: list[Leaf]) -> bool:
        if self.leaf is None:
            return False
        values, (anchor, axis) = _values(leaves[self.leaf]), self.anchor
        if self.claim.strength is Strength.ARGUMENT:
            return bool(values.min() >= leaves[anchor].value.size(axis))
        return bool((values == self.value if self.claim.strength is Strength.MASK else values != self.claim.fill).all())


def _values(leaf: Leaf) -> Any:
    return array_of(leaf) if isinstance(leaf.value, Tensor) else np.asarray(leaf.value)


def _no_padding(leaves: list[Leaf], evidence: PaddingEvidence) -> NoPadding:
    anchor, axes = evidence.anchors[0]
    claim = next((claim for claim, index in evidence.claims if not index), Claim(Strength.TAIL, "", ()))
    leaf = None if claim.leaf is None else leaves.index(claim.leaf)
    value = None if claim.leaf is None else _values(claim.leaf).flat[0]
    return NoPadding(replace(claim, leaf=None), leaf, value, (leaves.index(anchor), axes[1] if axes else 0))


def layouts_of(call: ModelCall) -> list[ArgumentLayout] | NoPadding:
    """The readings of this call, likeliest first, unless its rows fill their width. It may raise ``NotExact``."""
    call.wait_for_copies()
    evidence = _evidence(call)
    axis = evidence.axes[0] if evidence.axes else None
    if axis is not None and (axis.packed or axis.jagged):
        raise NotExact("its input is packed already")
    if axis is None or axis.lengths is None:
        raise Inconclusive("its arguments show no lengths. Pass a mask or lengths, or set its embedding's padding_idx")
    anchor_leaf, axes = evidence.anchors[0]
    if axes is None or [anchor_leaf.value.size(each) for each in axes] != [axis.rows, axis.width]:
        raise Inconclusive("it is not given a batch of rows")
    is_stated = any(claim.strength >= Strength.ARGUMENT for claim, index in evidence.claims if not index)
    if anchor_leaf.value.dim() > 2 and not (anchor_leaf.value.is_floating_point() or is_stated):
        raise NotExact("its rows hold several sequences each, as with choices, and no mask or lengths are for the rows")
    if min(axis.lengths) == axis.width:
        return _no_padding(call.leaves, evidence)
    anchor = call.leaves.index(anchor_leaf)
    found = [
        ArgumentLayout(each, anchor, axis.side)
        for roles in layouts(call.leaves, evidence, ())[:_MOST_LAYOUTS]
        if roles[anchor].batch is not None
        for each in _on_first_sequence(roles, call.leaves, axis, anchor)
    ]
    least = np.maximum(axis.lengths, 1)
    found = [one for one in dict.fromkeys(found) if _can_read(one) and (one.lengths(call.leaves) >= least).all()]
    if not found:
        raise NotExact(f"its rows cannot be trimmed by {axis.source}: the padding must lie at one end of each")
    return found


def _can_read(layout: ArgumentLayout) -> bool:
    return any(role.fill is not None or role.holds == "lengths" for role in layout.roles)


def _on_first_sequence(roles: Roles, leaves: list[Leaf], axis: SequenceAxis, anchor: int) -> Iterator[Roles]:
    """A tensor that is as wide as the batch but does not end where its rows do may be another sequence.

    Trimming that would cut real positions off, so it is trimmed only if the model does not run otherwise.
    """
    if any(role.holds == "fractions" for role in roles):
        raise NotExact("its lengths are fractions of the width, which would round otherwise at another")
    own = [
        replace(role, times=tuple(pair for pair in role.times if not pair[1]), fill=None)
        if not role.sequence
        else ArgumentRole(role.batch)
        for role in roles
    ]
    tables = [index for index, role in enumerate(own) if role.times and role.batch is not None]
    # Features are read only if nothing smaller tells the lengths.
    for index in sorted(tables, key=lambda index: leaves[index].value.dim()):
        value = leaves[index].value
        fill = _fill(value, own[index], axis) if can_read(value) else None
        is_needed = value.dim() == 2 or not _can_read(ArgumentLayout(tuple(own), anchor, axis.side))
        own[index] = replace(own[index], fill=fill if is_needed else None)
        if fill is not None or index == anchor:
            tables.remove(index)
    yield tuple(replace(role, times=()) if index in tables else role for index, role in enumerate(own))
    yield tuple(own)


def _fill(tensor: Tensor, role: ArgumentRole, axis: SequenceAxis) -> Any:
    """The one value that it holds at all of the padding, if it does."""
    padded = by_position(tensor.detach(), role)[torch.from_numpy(~real_positions(axis)).to(tensor.device)]
    return padded.flatten()[0].item() if padded.numel() and (padded == padded.flatten()[0]).all() else None


def _evidence(call: ModelCall) -> PaddingEvidence:
    """As a profile reads it, but before the call. The first ids are taken to go to the first table that has them."""
    clues = BatchClues()
    ids = next(filter(_may_be_ids, call.leaves), None)
    for table in call.module.modules() if ids else ():
        if ids and isinstance(table, nn.Embedding) and table.num_embeddings > array_of(ids).max():
            pad = -1 if table.padding_idx is None else table.padding_idx
            clues.embeddings.add(
                LookUp(torch_internals.storage_of(ids.value), ids.value.numel(), pad, table.num_embeddings)
            )
            break
    history = ModelHistory(is_time_major(call.module) and not any(map(_is_batch_first_mask, call.leaves)))
    storages = {torch_internals.storage_of(tensor) for tensor in call.tensors()}
    return read(call.leaves, CallContext(clues, set(), set(), set(), history, StrideHistory(), storages=storages))


def _may_be_ids(leaf: Leaf) -> bool:
    value = leaf.value
    is_table = isinstance(value, Tensor) and can_read(value) and value.dim() >= 2 and value.numel() > 0
    return is_table and not (value.is_floating_point() or looks_like_mask(leaf) or leaf.sounds_like_labels)


def _is_batch_first_mask(leaf: Leaf) -> bool:
    return leaf.name == "attention_mask"
