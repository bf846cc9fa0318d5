"""Decides each tensor's lengths from the claims on it, and whether it is a sequence of its own."""

from dataclasses import replace

from ...rerun.axes import SequenceAxis
from .arguments import names_padding
from .candidates import CandidateBatch
from .claims import Axes, Claim, PaddingEvidence, Strength
from .features import is_covariate
from .tails import edge_values

_STATED = (Strength.ARGUMENT, Strength.MASK)
_SHOWN_ROWS = 4
_NO_EVIDENCE = "no mask or lengths come with it, and no row clearly ends in padding"
_UNREADABLE = "no mask or lengths come with it, and its values cannot be read, or were overwritten during the call"


def settle(candidate: CandidateBatch, candidates: list[CandidateBatch], evidence: PaddingEvidence) -> None:
    claims = _claims_on(candidate, candidates, first=not evidence.axes)
    if not claims:
        _settle_unexplained(candidate, evidence)
        return
    top = claims[0]
    axes = top.axes if top.leaf is candidate.leaf else candidate.axes_for(top)
    assert axes is not None
    axis = _axis(candidate, axes, claims)
    if top.strength is Strength.GIVEN:
        own = claims[1] if claims[1:] and claims[1].shows_padding else None
        own = own or candidate.tail(axes) or next(iter(claims[1:]), None)
        axis = axis if own is None else replace(axis, own=_axis(candidate, axes, [own]))
    elif rival := next((claim for claim in claims[1:] if _contradicts(claim, top)), None):
        if _overrules(top, rival):
            both, outcome = f"{top.source} and {rival.source}", f"{top.source} is used"
        else:
            axis = SequenceAxis(axis.rows, axis.width)
            both, outcome = f"{_shown(top, rival)} and {_shown(rival, top)}", "the waste is unknown. Pass lengths="
            outcome += " to settle it"
        evidence.notes[top.source, rival.source] = f'For "{candidate.leaf.path}", {both} disagree, so {outcome}.'
    index = _index_of(axis, evidence)
    if index is None and evidence.axes and not candidate.feeds_model and top.strength < Strength.ARGUMENT:
        _settle_unexplained(candidate, evidence)
        return
    if index is None:
        index = _add(axis, candidate, axes, evidence)
    else:
        evidence.followers.append((candidate.leaf, axes, index))
    evidence.claims += [(claim, index) for claim in claims]


def follow(candidate: CandidateBatch, evidence: PaddingEvidence) -> bool:
    """Let the tensor share the first sequence of its size, if there is one."""
    for index, axis in enumerate(evidence.axes):
        fitting = candidate.orders(axis.rows, axis.width)
        anchor: Axes | None = evidence.anchors[index][1]
        if fitting and not axis.packed and not axis.jagged:
            evidence.followers.append((candidate.leaf, anchor if anchor in fitting else fitting[0], index))
            return True
    return False


def _add(axis: SequenceAxis, candidate: CandidateBatch, axes: Axes, evidence: PaddingEvidence) -> int:
    evidence.axes.append(axis)
    evidence.anchors.append((candidate.leaf, axes))
    return len(evidence.axes) - 1


def _claims_on(candidate: CandidateBatch, candidates: list[CandidateBatch], first: bool) -> list[Claim]:
    """Those that are about this tensor, the strongest first."""
    claims = [claim for claim in candidate.claims if not _is_packed_later(claim, candidate)]
    claims.sort(key=lambda claim: claim.strength, reverse=True)
    if not claims:
        tail = candidate.any_tail() if candidate.feeds_model or first else None
        return [] if tail is None or is_covariate(candidate, tail, candidates) else [tail]
    top = claims[0]
    claims = [claim for claim in claims if not _is_read_across(claim, top)]
    if top.strength is Strength.PADDING_IDX and not top.shows_padding:
        return [candidate.any_tail() or top]  # The data may be padded with another id than the table's.
    if top.strength in _STATED and len(claims) == 1 and not _is_beyond_doubt(top, candidate):
        claims += filter(None, [candidate.any_tail()])
    return _without_other_sequences(claims, candidate) if len(claims) > 1 else claims


def _is_read_across(claim: Claim, top: Claim) -> bool:
    """Whether it is the same padding with rows for positions, as which a sorted batch can be read too."""
    swapped = claim.width == len(top.lengths) != len(claim.lengths)
    return swapped and claim.strength < Strength.INHERITED and sum(claim.lengths) == sum(top.lengths)


def _is_beyond_doubt(claim: Claim, candidate: CandidateBatch) -> bool:
    """Enough so to spare a pass over the tensor's values."""
    assert claim.leaf is not None
    if claim.strength is Strength.MASK:
        return names_padding(claim.leaf) or not claim.leaf.stem - candidate.leaf.stem
    return max(claim.lengths) in candidate.shape


def _axis(candidate: CandidateBatch, axes: Axes, claims: list[Claim]) -> SequenceAxis:
    top, rows, width = claims[0], candidate.shape[axes[0]], candidate.shape[axes[1]]
    agreeing = [top, *(claim for claim in claims[1:] if claim.agrees(top))]
    # Packing and inherited lengths may be in another order than the rows.
    ordered = next((claim for claim in agreeing if claim.leaf is not None), top)
    side = next((claim.side for claim in agreeing if claim.side), None)
    if side is None and top.strength is not Strength.PACKING and min(top.lengths) < width:
        tail = candidate.tail(axes)
        side = tail.side if tail is not None and tail.agrees(top) else None
    from_tail = top.strength is Strength.TAIL or (top.strength in _STATED and not top.certain)
    computed = any(claim.computed for claim in claims)
    return SequenceAxis(rows, width, ordered.lengths, top.source, side or "right", False, from_tail, computed)


def _is_packed_later(claim: Claim, candidate: CandidateBatch) -> bool:
    """Whether what the model packs is not this tensor, but one made from it by a stride or a shift."""
    if claim.strength is not Strength.PACKING:
        return False
    stated = [one for one in candidate.claims if one.strength in (*_STATED, Strength.GIVEN)]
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
    """Of masks or vectors that differ, those that fit the tensor less well describe something else."""
    stated = [claim for claim in claims if claim.strength in _STATED]
    if not stated or all(claim.agrees(claims[0]) for claim in claims[1:]):
        return claims
    shown = [claim for claim in claims if claim.strength < Strength.INHERITED and claim.shows_padding]

    def fit(claim: Claim) -> tuple[bool, ...]:
        assert claim.leaf is not None
        named = bool(claim.leaf.stem & candidate.leaf.stem) or names_padding(claim.leaf)
        return claim.certain, candidate.confirms(claim), named, max(claim.lengths) in candidate.shape

    def is_foreign(claim: Claim) -> bool:
        assert claim.leaf is not None
        if claim.strength is Strength.MASK and not claim.shows_padding:  # It was made without knowing the pad id.
            return any(one.strength is Strength.PAD_ID and min(one.lengths) + 1 < max(claim.lengths) for one in shown)
        named_otherwise = claim.leaf.stem - candidate.leaf.stem and not names_padding(claim.leaf)
        return bool(named_otherwise) and any(max(claim.lengths) < max(one.lengths) for one in shown)

    fits = {claim: fit(claim) for claim in stated} if len(stated) > 1 else {}
    worse = [
        claim
        for claim, own in fits.items()
        if any(fits[other] > own if other.strength is claim.strength else fits[other][:2] > own[:2] for other in fits)
    ]
    kept = [claim for claim in claims if claim not in worse and not (claim in stated and is_foreign(claim))]
    hinted = next((claim for claim in shown if claim.strength is Strength.PAD_ID), None)
    if hinted is not None and kept[0].strength in _STATED and not _overrules(kept[0], hinted):
        return [hinted, *(claim for claim in kept if claim is not hinted)]
    return kept


def _contradicts(claim: Claim, top: Claim) -> bool:
    """Real positions may hold the pad value too, and one that occurs nowhere is no evidence against other padding."""
    if claim.agrees(top):
        return False
    if claim.strength >= Strength.INHERITED:
        return True
    return claim.shows_padding and (_cuts_into(top, claim) or sum(top.lengths) - sum(claim.lengths) > len(top.lengths))


def _cuts_into(top: Claim, shown: Claim) -> bool:
    """Whether it calls positions padding that the tensor's own values show to be real."""
    pair = (top.lengths, shown.lengths) if top.leaf is not None else (sorted(top.lengths), sorted(shown.lengths))
    return len(pair[0]) == len(pair[1]) and any(stated < real for stated, real in zip(*pair, strict=True))


def _overrules(top: Claim, rival: Claim) -> bool:
    if top.strength not in _STATED:
        return True
    assert top.leaf is not None
    if rival.strength in _STATED:
        return False
    trusted = top.leaf.used or (top.strength is Strength.MASK and names_padding(top.leaf))
    return trusted or rival.strength is Strength.INHERITED or not rival.certain or not _cuts_into(top, rival)


def _shown(claim: Claim, other: Claim) -> str:
    """With its lengths, from the first row where the two differ."""
    first = next(
        (row for row, pair in enumerate(zip(claim.lengths, other.lengths, strict=False)) if len(set(pair)) > 1), 0
    )
    start = first if first >= _SHOWN_ROWS else 0
    lengths = [*["…"] * (start > 0), *map(str, claim.lengths[start : start + _SHOWN_ROWS])]
    return f"{claim.source} ({', '.join(lengths + ['…'] * (start + _SHOWN_ROWS < len(claim.lengths)))})"


def _index_of(axis: SequenceAxis, evidence: PaddingEvidence) -> int | None:
    """An earlier sequence that is the same as this one."""
    for index, other in enumerate(evidence.axes):
        if replace(other, source=axis.source, from_tail=axis.from_tail) == axis:
            return index
    return None


def _settle_unexplained(candidate: CandidateBatch, evidence: PaddingEvidence) -> None:
    """A tensor with no evidence shares an earlier sequence of its size, or else is one of unknown lengths."""
    if follow(candidate, evidence):
        return
    if not evidence.axes:
        orders = candidate.orders()
        if not (candidate.feeds_model or candidate.support(orders[0]) == 3 or not candidate.floating):
            return
    else:
        orders = candidate.orders(evidence.axes[0].rows) if candidate.feeds_model else []
        # An initial state has its rows on axis 1, and its other axes are no sequence's.
        orders = [axes for axes in orders if not candidate.floating or candidate.is_sequence(axes)]
    if not orders:
        return
    if (hinted := candidate.by_pad_id()) is not None and hinted.axes is not None:  # The pad id occurs nowhere.
        index = _add(_axis(candidate, hinted.axes, [hinted]), candidate, hinted.axes, evidence)
        evidence.claims.append((hinted, index))
    else:
        rows, width = (candidate.shape[axis] for axis in orders[0])
        edges = edge_values(candidate.leaf, orders[0]) if candidate.readable else None
        doubt = candidate.doubt or (_NO_EVIDENCE if candidate.readable else _UNREADABLE)
        _add(SequenceAxis(rows, width, doubt=doubt, edges=edges), candidate, orders[0], evidence)
