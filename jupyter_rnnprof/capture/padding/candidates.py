"""A tensor that may hold a batch of sequences, and what it says about its own lengths."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import permutations

import torch

from ...rerun.axes import Rows, SequenceAxis
from ...results.batch import Side
from ...support import torch_internals
from ..hooks.call_log import BatchClues
from .arguments import pad_id_claim
from .claims import Axes, Claim, Leaf, Strength
from .crossing import Crossing
from .history import ModelHistory, StrideHistory
from .runs import array_of, can_read
from .tails import ends_at, has_inner_zero, tail_claim
from .uses import ArgumentUses

_CHANCE_ZEROS = 4


@dataclass(slots=True)
class CallContext:
    """Everything besides the arguments that bears on one call's lengths."""

    clues: BatchClues
    positions: set[int]  # How many positions the layers inside worked on.
    repeats: set[tuple[int | None, int]]  # For layers that were called more than once: their positions, and how often.
    squares: set[int]  # The widths at which each position met every other, as under dense attention.
    history: ModelHistory
    strides: StrideHistory
    uses: ArgumentUses | None = None
    has_cache: bool = False
    given: tuple[int, ...] | None = None
    pad_id: int | None = None
    inherited: dict[int, SequenceAxis] = field(default_factory=dict)  # By the id of the leaf's tensor.
    fills: dict[str, tuple[int, Axes]] = field(default_factory=dict)  # Pad ids found in earlier calls, by path.
    storages: set[int | None] = field(default_factory=set)  # Of all the arguments.
    sizes: list[int] = field(default_factory=list)  # Likewise, their numbers of elements.
    outputs: set[int] = field(default_factory=set)  # The ids of those that were computed from a model's outputs.


class CandidateBatch:
    """Its evidence is read when first asked for, since a constant tail costs a pass over the values."""

    def __init__(self, leaf: Leaf, context: CallContext) -> None:
        self.leaf, self.context = leaf, context
        self.shape = tuple(leaf.value.shape)
        self.floating: bool = leaf.value.is_floating_point() or leaf.value.is_complex()
        self.readable = can_read(leaf.value) and torch_internals.version_of(leaf.value) == leaf.version
        self.claims: list[Claim] = []
        self.doubt = ""  # Why an argument that fits it was not taken for its lengths.
        self._tails: dict[Axes, Claim | None] = {}
        self._orders: dict[tuple[int | None, int | None, int], list[Axes]] = {}
        self._supports: dict[Axes, int] = {}

    @cached_property
    def pad_index(self) -> int | None:
        """The padding_idx of the embedding that reads it, -1 if it has none, and None if none reads it."""
        if self.floating:
            return None
        storage, size = torch_internals.storage_of(self.leaf.value), self.leaf.value.numel()
        seen = self.context.clues.embeddings
        indices = [one.pad_index for one in seen if one.storage == storage]
        if not indices and not self.leaf.sounds_like_labels:  # It was copied on its way there.
            indices = [one.pad_index for one in seen if one.size == size and one.storage not in self.context.storages]
        elif not indices and self.readable:
            # A decoder reads its labels shifted by a position, with its own padding in place of theirs.
            copies = [one.words for one in seen if one.size == size and one.storage not in self.context.storages]
            indices = [-1] if copies and max(copies) > max(2, array_of(self.leaf).max()) else []
        indices = indices or self._reshaped_look_ups()
        real = set(indices) - {-1}
        return None if not indices else real.pop() if len(real) == 1 else -1

    def _reshaped_look_ups(self) -> list[int]:
        """The padding_idx of embeddings that read ids made from these: with a start token, joined, or repeated."""
        context, size = self.context, self.leaf.value.numel()
        seen = context.clues.embeddings
        copies = [one for one in seen if one.storage not in context.storages]
        looped = {
            n for n, other in permutations(self.shape[:2]) if any(calls >= other - 1 for _, calls in context.repeats)
        }
        by_turn = [one for one in copies if one.size in looped]  # A loop read one position of a copy each turn.
        made = [one for one in copies if one.size not in context.sizes]
        if not (made or by_turn) or len(self.shape) != 2 or not self.readable or array_of(self.leaf).max() <= 1:
            return []
        if by_turn:
            return [one.pad_index for one in by_turn]
        if context.sizes.count(size) == 1:
            return [one.pad_index for one in made if any(one.size % rows == 0 for rows in self.shape)]
        # Beside a tensor of its own size, it is more likely to hold a label for each position.
        if self.leaf.sounds_like_labels and not any(one.size == size for one in seen):
            return []
        return [one.pad_index for one in made if any(abs(one.size - size) in (n, 2 * n) for n in self.shape)]

    @property
    def feeds_model(self) -> bool:
        return self.pad_index is not None or (self.floating and len(self.shape) > 2)

    def support(self, axes: Axes) -> int:
        """How well these axes match what the operators saw."""
        if axes not in self._supports:
            self._supports[axes] = self._support(axes)
        return self._supports[axes]

    def _support(self, axes: Axes) -> int:
        rows, width = self.shape[axes[0]], self.shape[axes[1]]
        clues, positions = self.context.clues, self.context.positions
        if (rows, width) in clues.shapes:
            return 3
        looped = any(size == rows and calls % width == 0 for size, calls in self.context.repeats)
        return (rows in clues.rows or looped) + (rows * width in positions or looped)

    def is_sequence(self, axes: Axes) -> bool:
        """Whether layers worked on each of these positions. Attention made of plain products shows only that."""
        batch_first = axes == (0, 1) and len(self.shape) == 3 and self.shape[1] > 1
        return self.support(axes) >= 2 or (batch_first and self.shape[0] * self.shape[1] in self.context.positions)

    def orders(self, rows: int | None = None, width: int | None = None, longest: int = 0) -> list[Axes]:
        """The batch and time axes that fit, likeliest first."""
        if (key := (rows, width, longest)) not in self._orders:
            self._orders[key] = self._ranked(*key)
        return self._orders[key]

    def _ranked(self, rows: int | None, width: int | None, longest: int) -> list[Axes]:
        shape, last = self.shape, len(self.shape) - 1
        fitting = [
            (batch, time)
            for batch, time in permutations(range(len(shape)), 2)
            if rows in (None, shape[batch]) and width in (None, shape[time]) and shape[time] >= longest
            if batch < 2 or rows is not None
        ]
        if len(fitting) < 2:
            return fitting
        usual = (1, 0) if self.context.history.time_major else (0, 1)

        def rank(axes: Axes) -> tuple[int, ...]:
            features_last = last not in axes or last == 1
            return self.support(axes), shape[axes[1]] == longest, axes == usual, features_last, -axes[0]

        return sorted(fitting, key=rank, reverse=True)

    def best_orders(self) -> list[Axes]:
        """With nothing known of the lengths: the orders that the operators support equally well."""
        orders = self.orders()
        return [axes for axes in orders if self.support(axes) == self.support(orders[0])]

    def tail(self, axes: Axes) -> Claim | None:
        if axes not in self._tails:
            self._tails[axes] = tail_claim(self.leaf, axes) if self.readable else None
        return self._tails[axes]

    def any_tail(self) -> Claim | None:
        """A constant tail along axes that the model was seen to treat as batch and time."""
        orders = [axes for axes in self.best_orders() if self.support(axes)]
        origin = self.context.inherited.get(id(self.leaf.value))
        if origin is not None and origin.computed:
            # A convolution's last real positions may read padding, and its first padded ones real positions.
            return None
        if not self.context.positions and not self.context.clues.rows:  # The operators told nothing either way.
            orders = [(0, 1), (1, 0)]
        if self.floating and len(self.shape) == 2:  # Raw audio, unless no layer read it as a sequence.
            orders = [axes for axes in orders if self.support(axes) == 3]
        clean = (tail for tail in map(self.tail, orders[:4]) if tail is not None and tail.certain)
        found = next(clean, None) or next(filter(None, map(self.tail, orders[:4])), None)
        found = self._tail_across(orders[0], found) if orders in ([(0, 1)], [(1, 0)]) else found
        if found is not None and found.fill and self.floating and id(self.leaf.value) in self.context.outputs:
            return None  # A model's own outputs may settle at a constant, as a forecast that is fed back does.
        known = self.context.fills.get(self.leaf.path)
        if found is None and known is not None and self.readable:
            source = f'a constant tail in "{self.leaf.path}"'
            return pad_id_claim(self.leaf, [known[1]], known[0], Strength.TAIL, source)
        is_ids = known is None and orders and self.readable and not self.floating and len(self.shape) == 2
        return self._beyond_chance(found, orders[0]) if is_ids else found

    def _beyond_chance(self, tail: Claim | None, axes: Axes) -> Claim | None:
        """Among many batches in which 0 is an ordinary id, some row ends in a few of them."""
        ordinary, path = self.context.history.zero_is_data, self.leaf.path
        if tail is None and path not in ordinary and has_inner_zero(self.leaf, axes):
            ordinary.add(path)
        by_chance = tail is not None and tail.fill == 0 and path in ordinary and tail.padding().sum() <= _CHANCE_ZEROS
        return None if by_chance else tail

    def _tail_across(self, axes: Axes, along: Claim | None) -> Claim | None:
        """The tail along the other of the first two axes, if the padding lies there. Else ``along``."""
        crossing, other = self._crossing, (axes[1], axes[0])
        if crossing.is_crossed or not (crossing.is_settled or (along and along.certain)):
            tail = self.tail(other)
            if tail is not None and tail.certain:
                crossing.see(tail.padding().T)
            if crossing.is_crossed:
                return tail
        if along is not None and not crossing.is_settled:
            crossing.see(along.padding())
        return along

    @property
    def _crossing(self) -> Crossing:
        return self.context.history.crossings[self.leaf.path]

    def own_claims(self) -> Iterator[Claim]:
        """From a pad id, and from where the tensor came from."""
        context = self.context
        hinted = self.by_pad_id()
        if hinted is not None and hinted.shows_padding:
            yield hinted
        elif self.readable and self.pad_index is not None and self.pad_index >= 0:
            yield self._padded_with(self.pad_index, Strength.PADDING_IDX, f"padding_idx={self.pad_index}")
        origin = context.inherited.get(id(self.leaf.value))
        if origin is not None and origin.lengths and (claim := self._inherited(origin)):
            yield claim

    def by_pad_id(self) -> Claim | None:
        """The reading by the user's pad id, if that can be this tensor's."""
        pad_id, embeddings = self.context.pad_id, self.context.clues.embeddings
        if pad_id is None or self.floating or not self.readable or (self.pad_index is None and embeddings):
            return None
        claim = self._padded_with(pad_id, Strength.PAD_ID, f"the pad id {pad_id}")
        if self.pad_index is not None and self.pad_index not in (-1, pad_id) and claim.shows_padding:
            # With two vocabularies, the pad id of one may be a start or an end token in the other.
            own = self._padded_with(self.pad_index, Strength.PADDING_IDX, "")
            if sum(own.lengths) < sum(claim.lengths) or set(claim.lengths) == {(claim.width or 0) - 1}:
                return None
        return claim

    def _padded_with(self, pad_id: int, strength: Strength, source: str) -> Claim:
        orders = [axes for axes in self.best_orders() if set(axes) == {0, 1}] or [(0, 1)]
        if len(orders) == 1 and len(self.shape) == 2:
            if not self._crossing.is_settled:
                self._crossing.see((array_of(self.leaf).T if orders[0][0] else array_of(self.leaf)) == pad_id)
            orders = [(orders[0][1], orders[0][0])] if self._crossing.is_crossed else orders
        return pad_id_claim(self.leaf, orders, pad_id, strength, source)

    def _inherited(self, origin: SequenceAxis) -> Claim | None:
        for width, lengths in self.context.strides.widths_of(origin).items():
            lengths = lengths if self.orders(len(lengths), width) else self._for_each_beam(lengths, width)
            if lengths and (fitting := self.orders(len(lengths), width)):
                # A last axis that happens to be as long as the rows is a state's features, unless an operator says not.
                features = self.floating and len(self.shape) - 1 in fitting[0]
                if not features or self.support(fitting[0]) == 3:
                    source = str(origin.source)
                    return Claim(Strength.INHERITED, source, lengths, width, origin.side, computed=origin.computed)
        return None

    def _for_each_beam(self, lengths: Rows, width: int) -> Rows:
        """The lengths if the rows were repeated, one by one or all together; else none."""
        times, tensor = self.shape[0] // len(lengths), self.leaf.value
        if times < 2 or self.shape[:2] != (times * len(lengths), width) or not self.readable:
            return ()
        middle = tensor.detach()[:, width // 2]
        if torch.equal(middle[::times], middle[1::times]):
            return tuple(length for length in lengths for _ in range(times))
        return lengths * times if torch.equal(middle[: len(lengths)], middle[-len(lengths) :]) else ()

    def axes_for(self, claim: Claim) -> Axes | None:
        """Where the claim's rows and positions lie in this tensor."""
        fitting = self.orders(len(claim.lengths), claim.width, max(claim.lengths))
        if len(fitting) > 1 and (self.support(fitting[0]) == self.support(fitting[1])):
            for own in self.claims:
                padded = own.leaf is self.leaf and min(own.lengths) < (own.width or 0)
                if padded and own.axes in fitting and own.agrees(claim):
                    return own.axes
            for axes in fitting[:4]:
                if (tail := self.tail(axes)) is not None and tail.agrees(claim):
                    return axes
        return fitting[0] if fitting else None

    def confirms(self, claim: Claim) -> bool:
        """Whether the tensor's own values, or its history, show the same lengths."""
        shown = (own for own in self.claims if own is not claim and own.strength < Strength.ARGUMENT)
        if any(own.agrees(claim) for own in shown):
            return True
        axes = self.axes_for(claim)
        if axes is None or not self.readable:
            return False
        if (tail := self.tail(axes)) is not None:
            return tail.agrees(claim)
        sides: tuple[Side, ...] = (claim.side,) if claim.side else ("right", "left")
        return any(ends_at(self.leaf, axes, claim.lengths, side) for side in sides)
