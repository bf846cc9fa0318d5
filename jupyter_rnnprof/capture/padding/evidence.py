"""Weighs all the evidence in one call, and says which sequences it has and how long their rows are."""

from dataclasses import replace
from operator import mul

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ...rerun.axes import Axis
from ...support import torch_internals
from ...support.nesting import is_integers
from . import arguments, nested
from .batch_tensor import Carrier, Context
from .claims import GIVEN, UNBATCHED, Axes, Claim, Leaf, Reading, Strength, lengths_of

_MOST_CARRIERS = 16


def read(leaves: list[Leaf], context: Context) -> Reading:
    """Lengths stay None where nothing reveals them, or where two good sources disagree."""
    reading = Reading()
    carriers: list[Carrier] = []
    masks: list[list[Claim]] = []
    vectors: list[Leaf] = []
    for leaf in leaves:
        value = leaf.value
        if isinstance(value, PackedSequence):
            _add_packed(reading, leaf, context)
        elif _is_vector(leaf, context):
            vectors.append(leaf)
        elif _is_table(value) and len(carriers) < _MOST_CARRIERS and (not leaf.sounds_like_state or leaf is leaves[0]):
            carrier = Carrier(leaf, context)
            named = arguments.looks_like_mask(leaf)
            maybe = named or (len(carrier.shape) == 2 and carriers and carrier.pad_index is None)
            readings = arguments.mask_claims(leaf, named) if maybe and carrier.readable else []
            if readings:
                masks.append(readings)
            elif not named or leaf is leaves[0]:
                carriers.append(carrier)
    if (flat := nested.flattened(carriers, leaves)) is not None:
        return flat
    # A model's input comes before its labels, whatever their order in a dict.
    carriers.sort(key=lambda carrier: not carrier.feeds_model)
    for carrier in carriers:
        carrier.claims += carrier.own_claims()

    found = [claim for readings in masks if (claim := _place(readings, carriers, reading))]
    found += [claim for leaf in vectors if (claim := _place(_vector_readings(leaf, carriers), carriers, reading))]
    stated = [Claim(Strength.PACKING, *pack) for pack in context.clues.packs]
    if context.given is not None:
        stated.append(Claim(Strength.GIVEN, GIVEN, context.given))
    found += [claim for one in stated if (claim := _place([one], carriers, reading))]
    for carrier in carriers:
        _settle(carrier, reading, found)
    if not reading.known and context.clues.packs and not reading.notes:
        # The model pads or packs its input itself, as from a list of rows.
        source, lengths, width = context.clues.packs[0]
        return Reading([Axis(len(lengths), width, lengths, source)])
    if not reading.axes:
        _add_unbatched(reading, leaves, context)
    _drop_finished_rows(reading)
    if reading.known:
        reading.notes += nested.inner_padding(carriers, reading)
    return reading


def _drop_finished_rows(reading: Reading) -> None:
    """A decoder called for one step would not be called at all for a row that has ended, whatever else it reads."""
    first = reading.axes[0] if reading.axes else None
    if first is not None and first.width == 1 and first.lengths:
        for index, axis in enumerate(reading.axes):
            if axis.lengths and axis.rows == first.rows and not axis.packed:
                reading.axes[index] = replace(axis, lengths=tuple(map(mul, axis.lengths, first.lengths)))


def _add_unbatched(reading: Reading, leaves: list[Leaf], context: Context) -> None:
    """One sequence, with no axis for rows."""
    for leaf in leaves:
        if isinstance(leaf.value, Tensor) and not leaf.value.is_nested:
            for axis, size in enumerate(leaf.value.shape):
                looped = not axis and size > 1 and any(n in (1, None) and k % size == 0 for n, k in context.repeats)
                if looped or (1, size) in context.clues.shapes:
                    reading.axes.append(Axis(1, size))
                    reading.anchors.append((leaf, (UNBATCHED, axis)))
                    return


def _is_plain(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_quantized and tensor.numel() > 0


def _is_table(value: object) -> bool:
    return isinstance(value, Tensor) and _is_plain(value) and value.dim() >= 2


def _is_vector(leaf: Leaf, context: Context) -> bool:
    """Whether it could hold a length for each row."""
    value = leaf.value
    if not isinstance(value, Tensor):
        return is_integers(value) or (isinstance(value, np.ndarray) and value.ndim == 1 and value.size > 0)
    if not _is_plain(value) or value.is_complex() or not torch_internals.has_values(value):
        return False
    if value.dim() == 0 or value.shape[1:] not in ((), (1,)) or torch_internals.version_of(value) != leaf.version:
        return False
    if leaf.sounds_like_lengths:
        return True
    ids = any(one.size == value.numel() for one in context.clues.embeddings) and not value.is_floating_point()
    if value.dim() == 2:
        return not ids and not value.is_floating_point() and not arguments.looks_like_mask(leaf)
    return not any(one.storage == torch_internals.storage_of(value) for one in context.clues.embeddings)


def _add_packed(reading: Reading, leaf: Leaf, context: Context) -> None:
    lengths = lengths_of(leaf.value.batch_sizes)
    inherited = context.inherited.get(id(leaf.value.data))
    width = inherited.width if inherited and inherited.lengths == lengths else lengths[0]
    reading.axes.append(Axis(len(lengths), width, lengths, "a PackedSequence", packed=True))
    reading.anchors.append((leaf, None))


def _vector_readings(leaf: Leaf, carriers: list[Carrier]) -> list[Claim]:
    fractions = arguments.fractions_of(leaf)
    if fractions is None:
        return list(filter(None, [arguments.lengths_claim(leaf)]))
    widths = [carrier.shape[axes[1]] for carrier in carriers for axes in carrier.orders(len(fractions))[:1]]
    return [arguments.fraction_claim(leaf, fractions, width) for width in dict.fromkeys(widths)]


def _place(readings: list[Claim], carriers: list[Carrier], reading: Reading) -> Claim | None:
    """Give the best of one argument's readings to the tensor that it most likely describes."""
    pairs = [(claim, carrier, axes) for claim in readings for carrier in carriers if (axes := carrier.axes_for(claim))]
    best: tuple[tuple[int, ...], Claim, Carrier] | None = None
    for claim, carrier, axes in pairs:
        confirmed = (len(pairs) > 1 or not claim.certain) and carrier.confirms(claim)
        reaches = max(claim.lengths) == carrier.shape[axes[1]]
        # Class labels rarely top out at exactly the padded width with no zero among them.
        believable = (
            claim.strength is Strength.ARGUMENT and reaches and min(claim.lengths) > 0 and len(claim.lengths) > 1
        )
        believable = believable and claim.width is None
        packed = any(sorted(pack[1]) == sorted(claim.lengths) for pack in carrier.context.clues.packs)
        if claim.certain or confirmed or believable or (packed and claim.strength < Strength.PACKING):
            named = claim.leaf is not None and bool(claim.leaf.stem & carrier.leaf.stem)
            free = not any(other.strength is claim.strength for other in carrier.claims)
            upright = claim.axes is None or claim.axes[0] < claim.axes[1]
            score = (confirmed, named, carrier.support(axes) == 3, packed, free, reaches, upright, claim.certain)
            if best is None or score > best[0]:
                best = (score, claim, carrier)
    if best is None:
        if pairs and readings[0].strength is Strength.MASK and arguments.looks_like_mask(readings[0].leaf):  # type: ignore[arg-type]
            reading.notes.append(f"Nothing tells whether the ones in {readings[0].source} are real steps or padding.")
        return None
    best[2].claims.append(best[1])
    return best[1]


def _settle(carrier: Carrier, reading: Reading, placed: list[Claim]) -> None:
    """Decide one tensor's lengths, and whether it is a sequence of its own."""
    claims = [claim for claim in carrier.claims if not _is_packed_later(claim, carrier)]
    claims.sort(key=lambda claim: claim.strength, reverse=True)
    if not claims and (carrier.feeds_model or not reading.axes):
        claims = list(filter(None, [carrier.any_tail()]))
    elif claims and claims[0].strength is Strength.PADDING_IDX and min(claims[0].lengths) == claims[0].width:
        claims = [carrier.any_tail() or claims[0]]  # The data may be padded with another id than the table's.
    if not claims:
        _settle_unexplained(carrier, reading)
        return
    claims = _without_other_sequences(claims, carrier)
    top = claims[0]
    axes = top.axes if top.leaf is carrier.leaf else carrier.axes_for(top)
    assert axes is not None
    rows, width = carrier.shape[axes[0]], carrier.shape[axes[1]]
    agreeing = [claim for claim in claims if claim.agrees(top)]
    # Packing and inherited lengths may be in another order than the rows.
    ordered = next((claim for claim in agreeing if claim.leaf is not None), top)
    side = next((claim.side for claim in agreeing if claim.side), None)
    if side is None and top.strength is not Strength.PACKING and min(top.lengths) < width:
        tail = carrier.tail(axes)
        side = tail.side if tail is not None and tail.agrees(top) else None
    axis = Axis(rows, width, ordered.lengths, top.source, side or "right", from_tail=top.strength is Strength.TAIL)
    rival = next((claim for claim in claims if claim not in agreeing and _contradicts(claim, width)), None)
    if rival is not None:
        decisive = top.strength >= Strength.PACKING or rival.strength < Strength.ARGUMENT
        outcome = f"{top.source} is used" if decisive else "the waste is unknown. Pass the lengths to settle it"
        reading.notes.append(f"For `{carrier.leaf.path}`, {top.source} and {rival.source} disagree, so {outcome}.")
        if not decisive:
            axis = Axis(rows, width)
    index = _index_of(axis, reading)
    if index is None and reading.axes and not carrier.feeds_model and not any(claim in placed for claim in claims):
        _settle_unexplained(carrier, reading)
        return
    if index is None:
        index = len(reading.axes)
        reading.axes.append(axis)
        reading.anchors.append((carrier.leaf, axes))
    else:
        reading.followers.append((carrier.leaf, axes, index))
    reading.claims += [(claim, index) for claim in claims]


def _is_packed_later(claim: Claim, carrier: Carrier) -> bool:
    """Whether what the model packs is not this tensor, but one made from it by a stride or a shift."""
    if claim.strength is not Strength.PACKING:
        return False
    stated = [one for one in carrier.claims if one.strength in (Strength.ARGUMENT, Strength.MASK)]
    if any(one.agrees(claim) for one in stated):
        return False
    axes = carrier.axes_for(claim)
    if any(carrier.axes_for(one) != axes or carrier.confirms(one) for one in stated):
        return True
    if stated or axes is None or len(carrier.shape) < 3:
        return False
    others = (carrier.tail(order) for order in carrier.orders(len(claim.lengths)) if order[0] == axes[0])
    return not carrier.confirms(claim) and any(tail is not None and tail.axes != axes for tail in others)


def _without_other_sequences(claims: list[Claim], carrier: Carrier) -> list[Claim]:
    """Of two vectors of lengths, one named for something else, or short of the width, is not this tensor's."""
    vectors = [claim for claim in claims if claim.strength is Strength.ARGUMENT and claim.leaf is not None]

    def fit(claim: Claim) -> tuple[bool, bool, bool]:
        named = claim.leaf is not None and bool(claim.leaf.stem & carrier.leaf.stem)
        return named, claim.certain, max(claim.lengths) in carrier.shape

    best = max(map(fit, vectors), default=None)
    return [claim for claim in claims if claim not in vectors or fit(claim) == best]


def _contradicts(claim: Claim, width: int) -> bool:
    """A padding_idx that occurs nowhere is no evidence against padding with something else."""
    return claim.strength is not Strength.PADDING_IDX or min(claim.lengths) < width


def _index_of(axis: Axis, reading: Reading) -> int | None:
    """An earlier sequence that is the same as this one."""
    bare = replace(axis, source=None, from_tail=False)
    same = (replace(other, source=None, from_tail=False) == bare for other in reading.axes)
    return next((index for index, equal in enumerate(same) if equal), None)


def _settle_unexplained(carrier: Carrier, reading: Reading) -> None:
    """A tensor with no evidence shares an earlier sequence of its size, or else is one of unknown lengths."""
    for index, axis in enumerate(reading.axes):
        fitting = carrier.orders(axis.rows, axis.width)
        anchor: Axes | None = reading.anchors[index][1]
        if fitting and not axis.packed:
            reading.followers.append((carrier.leaf, anchor if anchor in fitting else fitting[0], index))
            return
    if not reading.axes:
        orders = carrier.orders()
        if not (carrier.feeds_model or carrier.support(orders[0]) == 3 or not carrier.floating):
            return
    else:
        orders = carrier.orders(reading.axes[0].rows) if carrier.feeds_model else []
        # An initial state has its rows on axis 1, and its other axes are no sequence's.
        orders = [axes for axes in orders if not carrier.floating or carrier.support(axes) >= 2]
    if orders:
        reading.axes.append(Axis(carrier.shape[orders[0][0]], carrier.shape[orders[0][1]]))
        reading.anchors.append((carrier.leaf, orders[0]))
