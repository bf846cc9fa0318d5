"""Weighs all the evidence in one call, and says which sequences it has and how long their rows are."""

from dataclasses import replace
from operator import mul

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ...rerun.axes import SequenceAxis
from ...support import torch_internals
from ...support.nesting import is_integers
from . import arguments, nested, positions, prompts
from .candidates import CallContext, CandidateBatch
from .claims import GIVEN, UNBATCHED, Axes, Claim, Leaf, PaddingEvidence, Strength, lengths_of
from .runs import can_read

_MOST_CANDIDATES = 16


def read(leaves: list[Leaf], context: CallContext) -> PaddingEvidence:
    """Lengths stay None where nothing reveals them, or where two good sources disagree."""
    evidence = PaddingEvidence()
    candidates: list[CandidateBatch] = []
    masks: list[list[Claim]] = []
    vectors: list[Leaf] = []
    for leaf in leaves:
        value = leaf.value
        if leaf.in_cache:
            continue
        if isinstance(value, PackedSequence):
            _add_packed(evidence, leaf, context)
        elif _is_vector(leaf, context):
            vectors.append(leaf)
        elif (
            _is_table(value)
            and len(candidates) < _MOST_CANDIDATES
            and (not leaf.sounds_like_state or leaf is leaves[0])
        ):
            candidate = CandidateBatch(leaf, context)
            named = arguments.looks_like_mask(leaf)
            maybe = named or (len(candidate.shape) == 2 and candidates and candidate.pad_index is None)
            readings = arguments.mask_claims(leaf, named) if maybe and candidate.readable else []
            if readings:
                masks.append(readings)
            elif not named or leaf is leaves[0]:
                candidates.append(candidate)
    if (flat := nested.flattened(candidates, leaves)) is not None:
        return flat
    # A model's input comes before its labels, whatever their order in a dict.
    candidates.sort(key=lambda candidate: not candidate.feeds_model)
    numbering = [one for one in candidates[1:] if positions.numbers_positions(one)]
    candidates = [one for one in candidates if one not in numbering]
    for candidate in candidates:
        start = prompts.start_claim(candidate, candidates)
        candidate.claims += [start] if start else candidate.own_claims()

    found = [claim for readings in masks if (claim := _place(readings, candidates, evidence))]
    found += [claim for leaf in vectors if (claim := _place(_vector_readings(leaf, candidates), candidates, evidence))]
    stated = [Claim(Strength.PACKING, *pack) for pack in context.clues.packs]
    if context.given is not None:
        stated.append(Claim(Strength.GIVEN, GIVEN, context.given))
    found += [claim for one in stated if (claim := _place([one], candidates, evidence))]
    for candidate in candidates:
        _settle(candidate, evidence, found)
    for candidate in numbering:
        _follow(candidate, evidence)
    if not evidence.known and context.clues.packs and not evidence.notes:
        # The model pads or packs its input itself, as from a list of rows.
        source, lengths, width = context.clues.packs[0]
        return PaddingEvidence([SequenceAxis(len(lengths), width, lengths, source)])
    if not evidence.axes:
        _add_unbatched(evidence, leaves, context)
    _drop_finished_rows(evidence)
    for index, (leaf, _) in enumerate(evidence.anchors):
        evidence.axes[index] = replace(evidence.axes[index], name=leaf.path)
    if evidence.known:
        evidence.notes += nested.inner_padding(candidates, evidence)
    return evidence


def _drop_finished_rows(evidence: PaddingEvidence) -> None:
    """A decoder called for one position would not be called at all for a row that has ended, whatever else it reads."""
    first = evidence.axes[0] if evidence.axes else None
    if first is not None and first.width == 1 and first.lengths:
        for index, axis in enumerate(evidence.axes):
            if axis.lengths and axis.rows == first.rows and not axis.packed:
                evidence.axes[index] = replace(axis, lengths=tuple(map(mul, axis.lengths, first.lengths)))


def _add_unbatched(evidence: PaddingEvidence, leaves: list[Leaf], context: CallContext) -> None:
    """One sequence, with no axis for rows."""
    for leaf in leaves:
        if isinstance(leaf.value, Tensor) and not leaf.value.is_nested:
            for axis, size in enumerate(leaf.value.shape):
                looped = not axis and size > 1 and any(n in (1, None) and k % size == 0 for n, k in context.repeats)
                if looped or (1, size) in context.clues.shapes:
                    evidence.axes.append(SequenceAxis(1, size))
                    evidence.anchors.append((leaf, (UNBATCHED, axis)))
                    return


def _is_plain(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_quantized and tensor.numel() > 0


def _is_table(value: object) -> bool:
    return isinstance(value, Tensor) and _is_plain(value) and value.dim() >= 2


def _is_vector(leaf: Leaf, context: CallContext) -> bool:
    """Whether it could hold a length for each row."""
    value = leaf.value
    if not isinstance(value, Tensor):
        return is_integers(value) or (isinstance(value, np.ndarray) and value.ndim == 1 and value.size > 0)
    if not _is_plain(value) or value.is_complex() or not can_read(value):
        return False
    if value.dim() == 0 or value.shape[1:] not in ((), (1,)) or torch_internals.version_of(value) != leaf.version:
        return False
    if leaf.sounds_like_lengths:
        return True
    ids = any(one.size == value.numel() for one in context.clues.embeddings) and not value.is_floating_point()
    if value.dim() == 2:
        return not ids and not value.is_floating_point() and not arguments.looks_like_mask(leaf)
    return not any(one.storage == torch_internals.storage_of(value) for one in context.clues.embeddings)


def _add_packed(evidence: PaddingEvidence, leaf: Leaf, context: CallContext) -> None:
    lengths = lengths_of(leaf.value.batch_sizes)
    inherited = context.inherited.get(id(leaf.value.data))
    width = inherited.width if inherited and inherited.lengths == lengths else lengths[0]
    evidence.axes.append(SequenceAxis(len(lengths), width, lengths, "a PackedSequence", packed=True))
    evidence.anchors.append((leaf, None))


def _vector_readings(leaf: Leaf, candidates: list[CandidateBatch]) -> list[Claim]:
    fractions = arguments.fractions_of(leaf)
    if fractions is None:
        return list(filter(None, [arguments.lengths_claim(leaf)]))
    widths = [candidate.shape[axes[1]] for candidate in candidates for axes in candidate.orders(len(fractions))[:1]]
    return [arguments.fraction_claim(leaf, fractions, width) for width in dict.fromkeys(widths)]


def _place(readings: list[Claim], candidates: list[CandidateBatch], evidence: PaddingEvidence) -> Claim | None:
    """Give the best of one argument's readings to the tensor that it most likely describes."""
    pairs = [
        (claim, candidate, axes)
        for claim in readings
        for candidate in candidates
        if (axes := candidate.axes_for(claim))
    ]
    best: tuple[tuple[int, ...], Claim, CandidateBatch] | None = None
    for claim, candidate, axes in pairs:
        confirmed = (len(pairs) > 1 or not claim.certain) and candidate.confirms(claim)
        reaches = max(claim.lengths) == candidate.shape[axes[1]]
        # Class labels rarely top out at exactly the padded width with no zero among them.
        believable = (
            claim.strength is Strength.ARGUMENT and reaches and min(claim.lengths) > 0 and len(claim.lengths) > 1
        )
        believable = believable and claim.width is None
        packed = any(sorted(pack[1]) == sorted(claim.lengths) for pack in candidate.context.clues.packs)
        if claim.certain or confirmed or believable or (packed and claim.strength < Strength.PACKING):
            named = claim.leaf is not None and bool(claim.leaf.stem & candidate.leaf.stem)
            free = not any(other.strength is claim.strength for other in candidate.claims)
            upright = claim.axes is None or claim.axes[0] < claim.axes[1]
            score = (confirmed, named, candidate.support(axes) == 3, packed, free, reaches, upright, claim.certain)
            if best is None or score > best[0]:
                best = (score, claim, candidate)
    if best is None:
        if pairs and readings[0].strength is Strength.MASK and arguments.looks_like_mask(readings[0].leaf):  # type: ignore[arg-type]
            evidence.notes.append(f"Nothing tells whether the ones in {readings[0].source} are real steps or padding.")
        return None
    best[2].claims.append(best[1])
    return best[1]


def _settle(candidate: CandidateBatch, evidence: PaddingEvidence, placed: list[Claim]) -> None:
    """Decide one tensor's lengths, and whether it is a sequence of its own."""
    claims = [claim for claim in candidate.claims if not _is_packed_later(claim, candidate)]
    claims.sort(key=lambda claim: claim.strength, reverse=True)
    if not claims and (candidate.feeds_model or not evidence.axes):
        claims = list(filter(None, [candidate.any_tail()]))
    elif claims and claims[0].strength is Strength.PADDING_IDX and min(claims[0].lengths) == claims[0].width:
        claims = [candidate.any_tail() or claims[0]]  # The data may be padded with another id than the table's.
    if not claims:
        _settle_unexplained(candidate, evidence)
        return
    claims = _without_other_sequences(claims, candidate)
    top = claims[0]
    axes = top.axes if top.leaf is candidate.leaf else candidate.axes_for(top)
    assert axes is not None
    rows, width = candidate.shape[axes[0]], candidate.shape[axes[1]]
    agreeing = [claim for claim in claims if claim.agrees(top)]
    # Packing and inherited lengths may be in another order than the rows.
    ordered = next((claim for claim in agreeing if claim.leaf is not None), top)
    side = next((claim.side for claim in agreeing if claim.side), None)
    if side is None and top.strength is not Strength.PACKING and min(top.lengths) < width:
        tail = candidate.tail(axes)
        side = tail.side if tail is not None and tail.agrees(top) else None
    from_tail, computed = top.strength is Strength.TAIL, any(claim.computed for claim in claims)
    axis = SequenceAxis(rows, width, ordered.lengths, top.source, side or "right", False, from_tail, computed)
    rival = next((claim for claim in claims if claim not in agreeing and _contradicts(claim, width)), None)
    if rival is not None:
        decisive = top.strength >= Strength.PACKING or rival.strength < Strength.ARGUMENT
        outcome = f"{top.source} is used" if decisive else "the waste is unknown. Pass the lengths to settle it"
        evidence.notes.append(f"For `{candidate.leaf.path}`, {top.source} and {rival.source} disagree, so {outcome}.")
        if not decisive:
            axis = SequenceAxis(rows, width)
    index = _index_of(axis, evidence)
    if index is None and evidence.axes and not candidate.feeds_model and not any(claim in placed for claim in claims):
        _settle_unexplained(candidate, evidence)
        return
    if index is None:
        index = len(evidence.axes)
        evidence.axes.append(axis)
        evidence.anchors.append((candidate.leaf, axes))
    else:
        evidence.followers.append((candidate.leaf, axes, index))
    evidence.claims += [(claim, index) for claim in claims]


def _is_packed_later(claim: Claim, candidate: CandidateBatch) -> bool:
    """Whether what the model packs is not this tensor, but one made from it by a stride or a shift."""
    if claim.strength is not Strength.PACKING:
        return False
    stated = [one for one in candidate.claims if one.strength in (Strength.ARGUMENT, Strength.MASK)]
    if any(one.agrees(claim) for one in stated):
        return False
    axes = candidate.axes_for(claim)
    if any(candidate.axes_for(one) != axes or candidate.confirms(one) for one in stated):
        return True
    if stated or axes is None or len(candidate.shape) < 3:
        return False
    others = (candidate.tail(order) for order in candidate.orders(len(claim.lengths)) if order[0] == axes[0])
    return not candidate.confirms(claim) and any(tail is not None and tail.axes != axes for tail in others)


def _without_other_sequences(claims: list[Claim], candidate: CandidateBatch) -> list[Claim]:
    """Of two vectors of lengths, one named for something else, or short of the width, is not this tensor's."""
    vectors = [claim for claim in claims if claim.strength is Strength.ARGUMENT and claim.leaf is not None]

    def fit(claim: Claim) -> tuple[bool, bool, bool]:
        named = claim.leaf is not None and bool(claim.leaf.stem & candidate.leaf.stem)
        return named, claim.certain, max(claim.lengths) in candidate.shape

    best = max(map(fit, vectors), default=None)
    return [claim for claim in claims if claim not in vectors or fit(claim) == best]


def _contradicts(claim: Claim, width: int) -> bool:
    """A padding_idx that occurs nowhere is no evidence against padding with something else."""
    return claim.strength is not Strength.PADDING_IDX or min(claim.lengths) < width


def _index_of(axis: SequenceAxis, evidence: PaddingEvidence) -> int | None:
    """An earlier sequence that is the same as this one."""
    bare = replace(axis, source=None, from_tail=False)
    same = (replace(other, source=None, from_tail=False) == bare for other in evidence.axes)
    return next((index for index, equal in enumerate(same) if equal), None)


def _follow(candidate: CandidateBatch, evidence: PaddingEvidence) -> bool:
    """Let the tensor share the first sequence of its size, if there is one."""
    for index, axis in enumerate(evidence.axes):
        fitting = candidate.orders(axis.rows, axis.width)
        anchor: Axes | None = evidence.anchors[index][1]
        if fitting and not axis.packed:
            evidence.followers.append((candidate.leaf, anchor if anchor in fitting else fitting[0], index))
            return True
    return False


def _settle_unexplained(candidate: CandidateBatch, evidence: PaddingEvidence) -> None:
    """A tensor with no evidence shares an earlier sequence of its size, or else is one of unknown lengths."""
    if _follow(candidate, evidence):
        return
    if not evidence.axes:
        orders = candidate.orders()
        if not (candidate.feeds_model or candidate.support(orders[0]) == 3 or not candidate.floating):
            return
    else:
        orders = candidate.orders(evidence.axes[0].rows) if candidate.feeds_model else []
        # An initial state has its rows on axis 1, and its other axes are no sequence's.
        orders = [axes for axes in orders if not candidate.floating or candidate.is_sequence(axes)]
    if orders:
        evidence.axes.append(SequenceAxis(candidate.shape[orders[0][0]], candidate.shape[orders[0][1]]))
        evidence.anchors.append((candidate.leaf, orders[0]))
