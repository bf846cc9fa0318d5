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
from . import arguments, documents, features, jagged, nested, prompts
from .candidates import CallContext, CandidateBatch
from .claims import GIVEN, UNBATCHED, Claim, Leaf, PaddingEvidence, Strength, lengths_of
from .placing import place, vector_readings
from .runs import can_read
from .settling import follow, settle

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
        elif isinstance(value, Tensor) and value.is_nested:
            jagged.add_nested(evidence, leaf, context)
        elif _is_vector(leaf, context):
            vectors.append(leaf)
        elif (
            _is_table(value)
            and len(candidates) < _MOST_CANDIDATES
            and (not (leaf.sounds_like_state and value.is_floating_point()) or leaf is leaves[0])
        ):
            candidate = CandidateBatch(leaf, context)
            named = arguments.looks_like_mask(leaf)
            maybe = named or (len(candidate.shape) == 2 and candidates and candidate.pad_index is None)
            readings = arguments.mask_claims(leaf, named, context.clues.shapes) if maybe and candidate.readable else []
            if readings:
                masks.append(readings)
            elif not named or leaf is leaves[0]:
                candidates.append(candidate)
    if (flat := nested.flattened(candidates, leaves) or jagged.by_offsets(vectors, leaves, context)) is not None:
        return flat
    _weigh(candidates, masks, vectors, context, evidence)
    if not evidence.known and context.clues.packs and not evidence.notes:
        # The model pads or packs its input itself, as from a list of rows.
        source, lengths, width = context.clues.packs[0]
        return PaddingEvidence([SequenceAxis(len(lengths), width, lengths, source)])
    if not evidence.axes:
        _add_unbatched(evidence, leaves, context)
    _drop_finished_rows(evidence)
    documents.add_documents(evidence, leaves, context)
    nested.add_inner(evidence, candidates, leaves)
    for index, (leaf, _) in enumerate(evidence.anchors):
        evidence.axes[index] = replace(evidence.axes[index], name=leaf.path)
    return evidence


def _weigh(
    candidates: list[CandidateBatch],
    masks: list[list[Claim]],
    vectors: list[Leaf],
    context: CallContext,
    evidence: PaddingEvidence,
) -> None:
    # A model's input comes before its labels, whatever their order in a dict.
    candidates.sort(key=lambda candidate: not candidate.feeds_model)
    fixed = (features.is_initial_state, features.is_picture)
    candidates = [one for one in candidates if not any(test(one, candidates) for test in fixed)]
    followers = features.features_among(candidates) if len(candidates) > 1 else []
    shifted = {one: labels for one in candidates if (labels := prompts.labels_of(one, candidates))}
    candidates = [one for one in candidates if one not in followers and one not in shifted.values()]
    for candidate in candidates:
        own = prompts.labels_claim(candidate, shifted[candidate]) if candidate in shifted else None
        own = own or prompts.start_claim(candidate, candidates)
        candidate.claims += [own] if own else candidate.own_claims()
    stated = [*masks, *(vector_readings(leaf, candidates) for leaf in vectors)]
    stated += [[Claim(Strength.PACKING, *pack)] for pack in context.clues.packs]
    if context.given is not None:
        stated.append([Claim(Strength.GIVEN, GIVEN, context.given)])
    for readings in stated:
        place(readings, candidates)
    for candidate in candidates:
        settle(candidate, candidates, evidence)
    for candidate in followers:
        follow(candidate, evidence)
    for candidate, labels in shifted.items():
        evidence.followers += [
            (labels.leaf, axes, index) for leaf, axes, index in evidence.placed if leaf is candidate.leaf and axes
        ]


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
                    evidence.axes.append(
                        SequenceAxis(1, size, doubt="it is one row, and nothing shows if it is padded")
                    )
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
