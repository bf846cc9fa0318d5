"""The weakest evidence: rows that end, or begin, in a run of one constant value that chance does not explain.

A signal that really stays at one value until its end, as a saturated sensor's does, reads as padding unless the rest of
the batch has such runs too. An end token that equals the pad id reads so too, and its row counts one position short.
"""

from math import lgamma, log
from typing import Any

import numpy as np
from torch import Tensor

from ...rerun.axes import Rows
from ...results.batch import Side
from .claims import Axes, Claim, Leaf, Strength
from .runs import Booleans, Counts, array_of, trailing

_IGNORE_INDEX = -100  # What torch's losses take for no label.
_LONG = 8  # Positions. A shorter run of a row's own constant, or of one sample, may be a pause in the signal.
_UNLIKELY = log(1e-3)
_LEAST_REPEATS = 0.05  # How often a token is taken to follow itself, however rarely the batch shows it.
_SAMPLES = 4  # Quiet audio repeats fewer samples than this by chance.
_STICKY = 0.2  # Where values repeat more often than this, even a run of zeros must be too long for chance.
_FEW_NUMBERS = 256
_SIDES: tuple[Side, ...] = ("right", "left")

Tail = tuple[Counts, Any, bool]  # Each row's padded positions, their value, and whether it stands nowhere else.


def tail_claim(leaf: Leaf, axes: Axes) -> Claim | None:
    """None unless a constant stands at one end of some rows in a way that real data would not."""
    tensor: Tensor = leaf.value if leaf.host is None else leaf.host
    width = tensor.size(axes[1])
    if width < 2:
        return None
    if tensor.dim() == 2 and not tensor.is_floating_point():
        ids = array_of(leaf).T if axes[0] else array_of(leaf)
        found = [(side, tail) for side in _SIDES for tail in _id_tails(_towards(ids, side))]
    else:
        found = _vector_tails(tensor.detach().movedim(axes, (0, 1)))
        if [side for side, _ in found] == list(_SIDES) and found[0][1][0].sum() > _LONG * found[1][1][0].sum():
            found = found[:1]  # Some clips open with a moment of silence.
    if len(found) != 1:  # Constant runs at both ends, or two constants, are a picture's border or silence.
        return None
    side, (runs, fill, clean) = found[0]
    lengths = tuple((width - runs).tolist())
    return Claim(Strength.TAIL, f'a constant tail in "{leaf.path}"', lengths, width, side, leaf, axes, fill, clean)


def ends_at(leaf: Leaf, axes: Axes, lengths: Rows, side: Side) -> bool:
    """Whether one value stands at just the positions that these lengths call padding, however few those are."""
    positions = (leaf.value if leaf.host is None else leaf.host).detach().movedim(axes, (0, 1))
    expected = np.arange(positions.size(1)) >= np.array(lengths)[:, None]
    if not expected.any():
        return False
    value = positions[int(np.argmin(lengths)), -1 if side == "right" else 0]
    found = _without_start(_towards(_same(positions, value), side))
    return bool((found == expected).all()) and (expected.sum() > 1 or not value.any())


def has_inner_zero(leaf: Leaf, axes: Axes) -> bool:
    """Whether these ids have a 0 between two others."""
    zero = np.moveaxis(array_of(leaf), axes, (0, 1)) == 0
    return bool((zero[:, 1:-1] & ~zero[:, :-2] & ~zero[:, 2:]).any())


def _towards(table: Any, side: Side) -> Any:
    """With that side's end last."""
    return table if side == "right" else table[:, ::-1]


def _id_tails(ids: Any) -> list[Tail]:
    found = _tails_at_end(ids)
    if not found and ids.shape[1] > 3 and (ids[:, -1] == ids[0, -1]).all() and (ids[:, -2] != ids[0, -1]).all():
        return _tails_at_end(ids[:, :-1])  # An end token was put after the padding.
    return found


def _tails_at_end(ids: Any) -> list[Tail]:
    last = ids[:, -1]
    values = last[(last == ids[:, -2]) | (last == _IGNORE_INDEX)]
    found = []
    for value in list(dict.fromkeys(values.tolist()))[:8]:
        is_pad = _without_start(ids == value)
        runs = trailing(is_pad)
        outside, conventional = int(is_pad.sum() - runs.sum()), value in (0, _IGNORE_INDEX)
        if runs.max() == ids.shape[1] or outside > (0 if value == _IGNORE_INDEX else runs.sum() // 8):
            continue
        rate = 0.0 if value == _IGNORE_INDEX else _repeat_rate(ids[:, 1:] == ids[:, :-1], runs)
        plain = conventional and not outside and rate < _STICKY
        if plain or (_too_long(runs, max(rate, _LEAST_REPEATS)) and _is_unlikely(is_pad, runs)):
            # One position that all rows share is their end token, with which they are also padded.
            found.append((runs - int(runs.min() == 1 and not conventional), value, not outside))
    return found


def _repeat_rate(same: Booleans, runs: Counts) -> float:
    """How often the positions before the runs repeat the one before. A few of them show little."""
    pairs = np.arange(same.shape[1]) < (same.shape[1] - runs)[:, None]
    return int(np.count_nonzero(same & pairs)) / max(_LONG, int(np.count_nonzero(pairs)))


def _too_long(runs: Counts, rate: float) -> bool:
    """For repeats at that rate. Many rows may end in the same token, so only its repeats count."""
    rows, total = int(np.count_nonzero(runs)), int(runs.sum())
    return _log_ways(total - 1, rows - 1) + (total - rows) * log(rate) < _UNLIKELY


def _is_unlikely(is_pad: Booleans, runs: Counts) -> bool:
    """Whether the value is too rare among the other positions, and too brief there, to have made these runs."""
    body = is_pad & (np.arange(is_pad.shape[1]) < (is_pad.shape[1] - runs)[:, None])
    if not (count := int(body.sum())):
        return True
    rows, total = int(np.count_nonzero(runs)), int(runs.sum())
    share = count / (is_pad.size - total)
    stays = max(share, (body[:, 1:] & body[:, :-1]).sum() / count)
    return _log_ways(len(runs), rows) + rows * log(share) + (total - rows) * log(stays) < _UNLIKELY


def _log_ways(among: int, chosen: int) -> float:
    return lgamma(among + 1) - lgamma(chosen + 1) - lgamma(among - chosen + 1)


def _without_start(is_pad: Booleans) -> Booleans:
    """The pad value may also open every row, as a start token or a decoder's first frame."""
    if is_pad[:, 0].all() and not is_pad[:, 1].all():
        is_pad[:, 0] = False
    return is_pad


def _vector_tails(positions: Tensor) -> list[tuple[Side, Tail]]:
    found: list[tuple[Side, Tail]] = []
    for side, ends in zip(_SIDES, ([-1, -2], [0, 1]), strict=True):
        edge, flat, repeats = _edges(positions, ends)
        rows = list({edge[row].tobytes(): row for row in np.flatnonzero(flat | repeats).tolist()}.values())
        own = _own_tails(positions, side, flat) if len(rows) > 1 and repeats.any() else None
        tails = [own] if own else [_shared_tail(positions, positions[row, ends[0]], side) for row in rows[:4]]
        if edge.shape[1] == 1 and any(tails):
            last = positions[:, -_SAMPLES:] if side == "right" else positions[:, :_SAMPLES]
            repeats = trailing(_same(last, last[:, :1])) == last.size(1)
        # If other rows end in a repeat of something else, either that is padding too or this is not.
        found += [(side, tail) for tail in tails if tail is not None and not (repeats & (tail[0] == 0)).any()]
    return found


def _edges(positions: Tensor, ends: list[int]) -> tuple[Any, Booleans, Booleans]:
    """Each row's outermost position, whether that is one number throughout, and whether the next repeats it."""
    edges = positions[:, ends].reshape(len(positions), 2, -1).cpu().double().nan_to_num(3e4).numpy()
    edge = edges[:, 0] + 0.0  # A product with a mask leaves zeros of either sign.
    flat = (edge == edge[:, :1]).all(axis=1) if edge.shape[1] > 1 else np.isin(edge[:, 0], (0, _IGNORE_INDEX))
    return edge, flat, (edge == edges[:, 1]).all(axis=1)


def _shared_tail(positions: Tensor, value: Tensor, side: Side) -> Tail | None:
    is_pad = _towards(_same(positions, value), side)
    opposite = trailing(is_pad[:, ::-1])
    runs, numbers = trailing(_without_start(is_pad)), value.flatten()
    if opposite.min() > 0 and opposite.max() > 1 and _LONG * opposite.sum() > runs.sum():
        return None  # A border, as a picture has.
    others = opposite[(opposite > 1) & (runs == 0)]
    if len(others) > 1 and _LONG * others.sum() > runs[runs < is_pad.shape[1]].sum():
        return None  # Other rows have it at their other end, as windows of a series have its nights.
    if runs.max() == runs.min() == 1 or not ((runs > 0) & (runs < is_pad.shape[1])).any():
        return None  # One position that all rows share, or only rows of nothing else.
    outside = int(is_pad.sum() - runs.sum())
    uniform = bool(((numbers == numbers[0]) | numbers.isnan()).all())
    if uniform and (len(numbers) > 1 or runs.max() >= _LONG):
        # One number throughout also occurs among real positions: a silent sample, an unknown word's empty vector.
        rare = min(runs.sum() // 2, (is_pad.size - runs.sum()) // 4)  # In a sparse series it is most of them.
        stands = outside <= max(rare, is_pad.size // 100) and _is_unlikely(is_pad, runs)
    else:
        stands = not outside and (uniform or (runs.max() >= 2 and _is_continuous(positions, runs, side)))
    stands = stands and not (uniform and _is_common(positions, numbers, runs, side))
    return (runs, numbers[0].item(), not outside) if stands else None


def _is_common(positions: Tensor, numbers: Tensor, runs: Counts, side: Side) -> bool:
    """Whether data of few features explains the runs by its own habits, as rounded or rectified numbers do."""
    if len(numbers) == 1:
        rate = _repeat_rate(_towards(_same(positions[:, 1:], positions[:, :-1]), side), runs)
        return rate >= _STICKY and not _too_long(runs, rate)
    padded = int(runs.sum()) * len(numbers)
    if padded > _FEW_NUMBERS:
        return False
    share = (int((positions == numbers[0]).sum()) - padded) / (positions.numel() - padded)
    return share > 0 and _log_ways(len(runs), int(np.count_nonzero(runs))) + padded * log(share) > _UNLIKELY


def _own_tails(positions: Tensor, side: Side, flat: Booleans) -> Tail | None:
    """Each row has a constant of its own when it was scaled, or floored, after it was padded."""
    ends = positions[:, -1:] if side == "right" else positions[:, :1]
    is_pad = _towards(_same(positions, ends), side)
    runs = trailing(is_pad)
    samples = positions[0, 0].numel() == 1
    runs = np.where((runs > 1) | (flat & (not samples)), runs, 0)
    if samples and (short := (runs > 0) & (runs < _SAMPLES)).any():
        rate = _repeat_rate(_towards(_same(positions[:, 1:], positions[:, :-1]), side), runs)
        runs = np.where(short, 0, runs) if rate and log(rate) > _UNLIKELY else runs
    is_pad &= (runs > 0)[:, None]
    if not positions.is_floating_point() or not _LONG <= runs.max() < is_pad.shape[1]:
        return None
    if not _is_unlikely(is_pad, runs) or not _is_continuous(positions, runs, side):
        return None
    return runs, ends[int(runs.argmax())].flatten()[0].item(), True


def _is_continuous(positions: Tensor, runs: Counts, side: Side) -> bool:
    """Whether the other positions repeat too rarely to explain the runs, as steps or one-hot vectors would."""
    same = _towards(_same(positions[:, 1:], positions[:, :-1]), side)
    pairs = np.arange(1, positions.size(1)) < (positions.size(1) - runs)[:, None]
    repeats = int((same & pairs).sum())
    if not repeats:
        return True
    rows, total = int(np.count_nonzero(runs)), int(runs.sum())
    rate = repeats / pairs.sum()
    stays = max(rate, (same[:, 1:] & same[:, :-1] & pairs[:, 1:]).sum() / repeats)
    chance = _log_ways(len(runs), rows) + _log_ways(total - 1, rows - 1) + (total - rows) * log(stays)
    return rate < 0.5 and chance < _UNLIKELY


def _same(positions: Tensor, value: Tensor) -> Booleans:
    """For each row and position, whether it holds ``value``."""
    if value.is_floating_point() and 0 < value.dim() < positions.dim() and value.min() == value.max():
        # Two reductions are several times faster than a comparison of every number.
        number, features = value.flatten()[0], tuple(range(2, positions.dim()))
        uniform: Booleans = ((positions.amin(features) == number) & (positions.amax(features) == number)).cpu().numpy()
        return uniform
    same = positions == value
    if value.is_floating_point() and value.isnan().any():
        same |= positions.isnan() & value.isnan()
    table: Booleans = same.reshape(*positions.shape[:2], -1).all(dim=2).cpu().numpy()
    return table


def edge_values(leaf: Leaf, axes: Axes) -> frozenset[int] | None:
    """The ids at either end of the rows. If the pad id is none of them, nothing was padded. None if that is unclear."""
    tensor = leaf.value if leaf.host is None else leaf.host
    if tensor.is_floating_point():
        if tensor.size(axes[1]) < 2:
            return frozenset()
        positions = tensor.detach().movedim(axes, (0, 1))
        _, flat, repeats = _edges(positions, [-1, -2])
        _, flat_starts, repeated_starts = _edges(positions, [0, 1])
        return None if (flat | repeats | (flat_starts & repeated_starts)).any() else frozenset()
    ids = np.moveaxis(array_of(leaf), axes, (0, 1))
    start = int(len(ids) > 1 < ids.shape[1] and (ids[:, 0] == ids[0, 0]).all())  # A start token may be the pad id.
    return frozenset(np.unique(ids[:, [start, -1]]).tolist())
