"""Gives each mask and each vector of lengths to the tensor that it describes, if the call bears it out."""

from . import arguments
from .candidates import CandidateBatch
from .claims import Axes, Claim, Leaf, Strength


def vector_readings(leaf: Leaf, candidates: list[CandidateBatch]) -> list[Claim]:
    fractions = arguments.fractions_of(leaf)
    if fractions is None:
        return list(filter(None, [arguments.lengths_claim(leaf)]))
    widths = [candidate.shape[axes[1]] for candidate in candidates for axes in candidate.orders(len(fractions))[:1]]
    return [arguments.fraction_claim(leaf, fractions, width) for width in dict.fromkeys(widths)]


def place(readings: list[Claim], candidates: list[CandidateBatch]) -> None:
    """Give the best of one argument's readings to the tensor that it most likely describes."""
    pairs = [(claim, one, axes) for claim in readings for one in candidates if (axes := one.axes_for(claim))]
    pairs = [pair for pair in pairs if pair[1].feeds_model or not any(_comes_first(*pair[:2], c) for c in candidates)]
    if not pairs:
        return
    # Most calls leave no choice, and their values need not be read.
    if pairs[0][0].certain and not any(claim.certain or min(claim.lengths) for claim, _, _ in pairs[1:]):
        pairs[0][1].claims.append(pairs[0][0])
        return
    best: tuple[tuple[int, ...], Claim, CandidateBatch] | None = None
    for claim, candidate, axes in pairs:
        packed = any(sorted(pack[1]) == sorted(claim.lengths) for pack in candidate.context.clues.packs)
        stands = claim.certain or packed or _is_believable(claim, candidate, axes)
        confirmed = (len(pairs) > 1 or not stands) and candidate.confirms(claim)
        if stands or confirmed:
            named = claim.leaf is not None and bool(claim.leaf.stem & candidate.leaf.stem)
            free = not any(other.strength is claim.strength for other in candidate.claims)
            reaches = max(claim.lengths) == candidate.shape[axes[1]]
            upright = claim.axes is None or claim.axes[0] < claim.axes[1]
            agreed = claim.leaf is None and any(other.agrees(claim) for other in candidate.claims)
            seen = candidate.support(axes) == 3
            score = (confirmed, named, agreed, seen, packed, free, min(claim.lengths) > 0, reaches, upright, stands)
            if best is None or score > best[0]:
                best = (score, claim, candidate)
    if best is None:
        _doubt(*pairs[0][:2])
    else:
        best[1].certain = bool(best[0][-1])
        best[2].claims.append(best[1])


def _comes_first(claim: Claim, labels: CandidateBatch, other: CandidateBatch) -> bool:
    """Whether the claim is rather about an input of the same size, which the labels would then follow."""
    if not other.feeds_model or other.shape[:2] != labels.shape[:2] or other.axes_for(claim) is None:
        return False
    if claim.leaf is not None and claim.leaf.stem & labels.leaf.stem - other.leaf.stem:
        return False
    return all(one.agrees(claim) for one in other.claims if one.strength is claim.strength)


def _is_believable(claim: Claim, candidate: CandidateBatch, axes: Axes) -> bool:
    """Of a vector that is not named as lengths, and that the model was not followed in using so."""
    leaf, uses, width = claim.leaf, candidate.context.uses, candidate.shape[axes[1]]
    if claim.strength is not Strength.ARGUMENT or leaf is None or claim.width is not None:
        return False
    if uses is not None and uses.cut_rows_at(claim.lengths):
        return True
    if min(claim.lengths) == width and leaf.is_nameless:
        return candidate.tail(axes) is None and not any(own.shows_padding for own in candidate.claims)
    return leaf.sounds_like_lengths and max(claim.lengths) == width and min(claim.lengths) > 0


def _doubt(claim: Claim, candidate: CandidateBatch) -> None:
    """Keep the reason why an argument that fits was not used, for the case that nothing else gives the lengths."""
    if claim.leaf is not None and claim.strength is Strength.MASK and claim.leaf.sounds_like_mask:
        candidate.doubt = f"nothing tells whether the ones in {claim.source} are real or padding"
    elif claim.leaf is not None and claim.shows_padding and not candidate.doubt:
        candidate.doubt = (
            f'"{claim.leaf.path}" would fit, but the rows do not end there and the model does not use it so'
        )
