"""What one argument says on its own: a mask, a vector of lengths, or token ids with a known pad id."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .claims import Axes, Claim, Leaf, Strength
from .crossing import Crossing
from .runs import Booleans, array_of, inner_runs, one_sided, outer_runs

_NOT_MASKS = {
    "type",
    "types",
    "segment",
    "segments",
    "label",
    "labels",
    "loss",
    "causal",
    "position",
    "tags",
    "y",
    "tgt",
}
# These mark a part of each row for another purpose, so they are padding masks only if the data says so.
_PARTS = {"action", "answer", "assistant", "completion", "global", "mlm", "prefix", "prompt", "response", "special"}
_NOT_LENGTHS = {"tgt", "w", "weight", "weights", "score", "scores", "rating", "ratings", "reward", "rewards", "probs"}
_TRUE_IS_PADDING = {"padding", "pad", "padded", "ignore"}
_TRUE_IS_REAL = {"attention", "valid", "real", "keep", "non", "nonpad", "not"}


def looks_like_mask(leaf: Leaf) -> bool:
    """By its type and name alone."""
    return leaf.value.dtype == torch.bool or leaf.sounds_like_mask


def names_padding(leaf: Leaf) -> bool:
    """Whether a mask's name leaves no doubt of what it is for."""
    return bool(leaf.words & {"attention", "padding", "pad"}) and "global" not in leaf.words


def mask_claims(leaf: Leaf, named: bool, seen: set[tuple[int, int]]) -> list[Claim]:
    """Every reading of the leaf as a padding mask, likeliest first.

    ``named`` says that it looks like a mask. ``seen`` has the rows and widths that the operators worked on.
    """
    shape, words = leaf.value.shape, leaf.words
    if words & _NOT_MASKS - ({"tgt"} if named else set()):
        return []
    values = array_of(leaf)
    keeps = _two_valued(values, named)
    if keeps is None:
        return []
    flags, additive = keeps
    if flags.ndim > 2 and shape[-1] == shape[-2] > 1 and shape[0] > 1:
        return _square_claims(leaf, flags, additive)
    wide = [axis for axis, size in enumerate(shape) if size > 1]
    if len(wide) > 2 or not (wide or named):
        return []
    first, second = wide if len(wide) == 2 else (0, wide[0]) if any(wide) else (0, len(shape) - 1)
    table = flags.reshape(shape[first], shape[second])
    if _is_causal(table) and not words & _TRUE_IS_PADDING and leaf.name != "attention_mask":
        return []
    claims = list(_polarities(leaf, table, (first, second), additive, named))
    if table.shape not in seen or table.T.shape in seen:
        claims += _polarities(leaf, table.T, (second, first), additive, named)
    elif named and not claims:
        across = _polarities(leaf, table.T, (second, first), additive, named)
        claims += [claim for claim in across if Crossing().see(claim.padding().T).is_crossed]
    if names_padding(leaf) and table.shape[0] != table.shape[1] and not any(claim.certain for claim in claims):
        claims += _with_gaps(leaf, table, (first, second), additive)
    return claims


def _with_gaps(leaf: Leaf, table: Booleans, axes: Axes, additive: bool) -> list[Claim]:
    """As when a prompt is padded on the left, and its answer on the right."""
    set_is_real = additive or bool(leaf.words & _TRUE_IS_REAL)
    lengths = tuple((table == set_is_real).sum(axis=1).tolist())
    fill = -1e9 if additive else int(not set_is_real)
    claim = Claim(Strength.MASK, f'the mask "{leaf.path}"', lengths, table.shape[1], "right", leaf, axes, fill)
    return [claim] if min(lengths) > 0 else []


def _two_valued(values: Any, named: bool) -> tuple[Booleans, bool] | None:
    """Where the mask is set, and whether it is additive: 0 where attention is allowed, and very negative elsewhere."""
    if values.dtype == np.bool_:
        return values, False
    if values.dtype.kind == "f" and values.min() <= -1e4:
        return (values == 0, True) if ((values == 0) | (values <= -1e4)).all() else None
    ones = values == 1
    return (ones, False) if (ones | (values == 0)).all() and (named or ones.any()) else None


def _is_causal(table: Booleans) -> bool:
    if table.shape[0] != table.shape[1] or len(table) < 2:
        return False
    lower = np.tri(len(table), dtype=bool)
    return bool((table == lower).all() or (table != lower).all())


def _square_claims(leaf: Leaf, flags: Booleans, additive: bool) -> list[Claim]:
    """A mask over pairs of positions: a position is real if any query may look at it."""
    pairs = flags.reshape(len(flags), -1, flags.shape[-1])
    allowed = pairs if additive or flags[..., 0, 0].all() or flags[..., -1, -1].all() else ~pairs
    found = one_sided(np.asarray(~allowed.any(axis=1)))
    if found is None or min(found[0]) == 0:
        return []
    source = f'the mask "{leaf.path}"'
    return [Claim(Strength.MASK, source, found[0], flags.shape[-1], found[1], leaf, (0, flags.ndim - 1))]


def _polarities(leaf: Leaf, table: Booleans, axes: Axes, additive: bool, named: bool) -> Iterator[Claim]:
    """Each mask has two readings: right padding, read with the other polarity, is left padding."""
    words = leaf.words
    says_real = additive or bool(words & _TRUE_IS_REAL)
    says_padding = not says_real and bool(words & _TRUE_IS_PADDING)
    found = []
    for set_is_real in (True,) if additive else (True, False):
        reading = one_sided(~table if set_is_real else table)
        if reading is not None and max(reading[0]) > 0:
            lengths, side = reading
            fill = -1e9 if additive else int(not set_is_real)
            claim = Claim(Strength.MASK, f'the mask "{leaf.path}"', lengths, table.shape[1], side, leaf, axes, fill)
            by_name = says_real if set_is_real else says_padding
            # Empty rows are rare, and so is left padding marked by ones.
            found.append(((min(lengths) > 0, by_name, set_is_real and side == "right"), claim))
    found.sort(key=lambda pair: pair[0], reverse=True)
    for index, (score, claim) in enumerate(found):
        claim.certain = index == 0 and (len(found) == 1 or score > found[1][0]) and (named or score[0])
        claim.certain = claim.certain and _is_meant_as_mask(leaf, claim)
        yield claim


def _is_meant_as_mask(leaf: Leaf, claim: Claim) -> bool:
    """A flag, such as the end of an episode, may also be set at one end of each row."""
    if names_padding(leaf):
        return True
    lengths, width = claim.lengths, claim.width or 0
    one_position = len(lengths) > 1 and set(lengths) in ({1}, {width - 1}, {0, width}) and width > 1
    if leaf.words & _PARTS or one_position:
        return False
    return leaf.sounds_like_mask or leaf.used or (leaf.is_nameless and min(lengths) > 0 and max(lengths) == width)


def lengths_claim(leaf: Leaf) -> Claim | None:
    """A vector of whole numbers, which may turn out to be labels or a covariate."""
    values = array_of(leaf) if isinstance(leaf.value, Tensor) else np.asarray(leaf.value)
    values = values.reshape(-1)
    if values.dtype.kind not in "iuf" or _is_named_otherwise(leaf):
        return None
    if values.dtype.kind == "f" and not (np.isfinite(values) & (values == values.round()) & (values < 2**31)).all():
        return None
    lengths = tuple(values.astype(np.int64, copy=False).tolist())
    if min(lengths) < 0 or not max(lengths):
        return None
    source = f'the argument "{leaf.path}"'
    return Claim(Strength.ARGUMENT, source, lengths, leaf=leaf, certain=leaf.named_as_lengths or leaf.used)


def _is_named_otherwise(leaf: Leaf) -> bool:
    return (leaf.sounds_like_labels or bool(leaf.words & _NOT_LENGTHS)) and not leaf.sounds_like_lengths


def fractions_of(leaf: Leaf) -> Any:
    """The leaf's values, if they could be lengths as fractions of the padded width."""
    if not (isinstance(leaf.value, Tensor) and leaf.value.is_floating_point()) or _is_named_otherwise(leaf):
        return None
    values = array_of(leaf).reshape(-1).astype(np.float64)
    return values if values.min() > 0 and values.max() <= 1 else None


def fraction_claim(leaf: Leaf, fractions: Any, width: int) -> Claim:
    positions = fractions * width
    whole = bool(np.abs(positions - positions.round()).max() < 0.01) and fractions.min() < 1 == fractions.max()
    whole = whole and (leaf.is_nameless or leaf.sounds_like_lengths)
    lengths = tuple(positions.round().astype(np.int64).tolist())
    source = f'the fractions in "{leaf.path}"'
    return Claim(Strength.ARGUMENT, source, lengths, width, leaf=leaf, certain=leaf.named_as_lengths or whole)


def pad_id_claim(leaf: Leaf, orders: list[Axes], pad_id: int, strength: Strength, source: str) -> Claim:
    """``orders`` are the possible ways in which the first two axes are batch and time, likeliest first."""
    ids = array_of(leaf)
    is_pad = ids == pad_id
    if is_pad.ndim > 2:
        is_pad = is_pad.reshape(*is_pad.shape[:2], -1).all(axis=2)
    tables = [is_pad.T if batch else is_pad for batch, _ in orders]
    for axes, table in zip(orders, tables, strict=True):
        clean = one_sided(table)
        if clean is None or min(clean[0]) == 0:
            continue
        stated = strength is Strength.PAD_ID and set(clean[0]) != {table.shape[1] - 1}  # Else it is the start token.
        if clean[1] == "right" or (axes == orders[0] and (stated or clean == outer_runs(table))):
            return Claim(strength, source, clean[0], table.shape[1], clean[1], leaf, axes, pad_id)
    lengths, side = outer_runs(tables[0])
    if ids.ndim == 2:
        rows = ids.T if orders[0][0] else ids
        lengths = tuple((lengths - inner_runs(tables[0], (rows == rows[0]).all(axis=0))).tolist())
    return Claim(strength, source, lengths, tables[0].shape[1], side, leaf, orders[0], pad_id)
