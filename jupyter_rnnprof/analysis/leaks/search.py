"""Walks back from the outputs that changed, through the tensors that changed, to where the change began.

The first tensor to differ would not do. Many differ harmlessly: a final state that nothing reads, rotated keys, or
weights that are masked and normalised again.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from .matching import Matcher, TensorChange
from .trace import Trace, TracedCall, TracedTensor

_JUMP = 10  # A leak is where the change grows at least so many times. Rounding errors grow little by little.
_HEALED = 100  # An input that changed so many times more than an output that only rounding moved did not reach it.


class Pair(NamedTuple):
    """One tensor in the run without padding and in a run with it."""

    plain: TracedTensor
    padded: TracedTensor

    @property
    def grew(self) -> bool:
        return self.plain.shape != self.padded.shape

    @property
    def is_real_valued(self) -> bool:
        values = self.plain.values
        return values is None or values.is_floating_point() or values.is_complex()


@dataclass(frozen=True)
class LeakOrigin:
    """A tensor that changed though its inputs did not, and the result that shows it."""

    pair: Pair
    result: Pair
    way: tuple[Pair, ...]  # All that changed on the way to the result.

    @property
    def is_unsure(self) -> bool:
        """Whether the change may come from the arguments that the check made, and not from the model."""
        call = self.pair.padded.call
        return call is not None and any(operand.unsure for operand in call.operands())


class Search:
    """Compares two traces."""

    def __init__(self, plain: Trace, padded: Trace, matcher: Matcher) -> None:
        self.plain, self.padded, self.matcher = plain, padded, matcher
        self.again: Trace | None = None  # The plain run repeated. What differs in it is noise, and is not compared.
        self._changes = cache(matcher.change)

    def change(self, pair: Pair) -> TensorChange | None:
        """None if the two cannot be compared."""
        noisy = self.again is not None and not self.matcher.repeats(pair.plain, self.again)
        return None if noisy else self._changes(*pair)

    def outputs(self) -> dict[int, Pair]:
        """By their places in the plain run's output. A list with a tensor for each position is longer when padded."""
        plain, padded = self.plain.outputs, self.padded.outputs
        if plain.keys() == padded.keys():
            return {index: Pair(plain[index], padded[index]) for index in plain}
        by_site: dict[Hashable, list[list[TracedTensor]]] = defaultdict(lambda: [[], []])
        for run, tensors in enumerate((plain, padded)):
            for one in tensors.values():
                by_site[one.call and one.call.site][run].append(one)
        pairs = {pair.plain: pair for lists in by_site.values() for pair in self._aligned(*lists)}
        return {index: pairs[one] for index, one in plain.items() if one in pairs}

    def results(self, output: Pair) -> list[Pair]:
        """The output, or the last tensors before it that can be compared, as the scores before a choice or a loss."""
        if output.is_real_valued and self.change(output) is not None:
            return [output]
        found = self._comparable([output], real_valued=True)
        return [pair for pair in found if (change := self.change(pair)) and change.of_rows]

    def size(self, pair: Pair) -> float:
        change = self.change(pair)
        return 0.0 if change is None else change.size

    def origins(self, result: Pair) -> list[LeakOrigin]:
        """Empty if the result moved by rounding alone."""
        tolerance, seen, starts = self.matcher.tolerance, {result: None}, []
        waiting = [result] if self.size(result) > tolerance else []
        while waiting:
            size = self.size(pair := waiting.pop())
            least, most = min(tolerance, size / _JUMP), float("inf") if size > tolerance else _HEALED * size
            moved = [one for one in self._comparable(self.inputs(pair)) if least < self.size(one) < most]
            moved = [one for one in moved if one.is_real_valued] or moved
            if not moved and size > tolerance and not self._is_total_of_lengths(pair):
                starts.append(pair)
            waiting += [one for one in dict.fromkeys(moved) if one not in seen]
            seen.update(dict.fromkeys(moved))
        return [LeakOrigin(pair, result, tuple(seen)) for pair in starts]

    def inputs(self, pair: Pair) -> list[Pair]:
        """A call that only one run made, as when a mask of ones is skipped, is stepped over."""
        before, after = pair.plain.call, pair.padded.call
        # Where a loop took more turns, the two are of different turns. The leak may be there before the extra ones.
        twin = self.padded.tensors.get(pair.plain.key, pair.padded)
        if (
            twin.number < pair.padded.number
            and self.matcher.side == "right"
            and self.size(same_turn := Pair(pair.plain, twin)) > self.matcher.tolerance
        ):
            return [same_turn]
        only_padded = after is not None and after.site not in self.plain.sites
        only_plain = before is not None and before.site not in self.padded.sites
        if (
            before
            and after
            and (before.site == after.site or (only_plain and only_padded and before.name == after.name))
        ):
            shared = (key for key in after.inputs if key in before.inputs)
            pairs = [one for key in shared for one in self._aligned(before.inputs[key], after.inputs[key])]
        elif only_padded:
            pairs = [Pair(pair.plain, one) for one in _first_operand(after)]
        else:
            pairs = [Pair(one, pair.padded) for one in _first_operand(before if only_plain else None)]
        return [one for one in pairs if not (one.plain.is_constant or one.padded.is_constant)]

    def looped(self, call: TracedCall | None) -> bool:
        """Whether a loop made the call more often for the padding."""
        return call is not None and self.padded.sites[call.site] > self.plain.sites[call.site] > 0

    def _aligned(self, plain: list[TracedTensor], padded: list[TracedTensor]) -> list[Pair]:
        skipped = max(0, len(padded) - len(plain)) if self.matcher.side == "left" else 0
        return list(map(Pair, plain, padded[skipped:]))

    def _comparable(self, pairs: Iterable[Pair], real_valued: bool = False) -> Iterator[Pair]:
        """Those that are not stand for their inputs."""
        waiting = list(dict.fromkeys(pairs))
        seen = set(waiting)
        while waiting:
            pair = waiting.pop()
            if (pair.is_real_valued or not real_valued) and self.change(pair) is not None:
                yield pair
            else:
                waiting += (new := [one for one in dict.fromkeys(self.inputs(pair)) if one not in seen])
                seen.update(new)

    def _is_total_of_lengths(self, pair: Pair) -> bool:
        """Such as the batch's count of tokens, which another row's length is meant to change. The longest is not."""
        change, call = self.change(pair), pair.padded.call
        return bool(change and not change.of_rows and change.padded.numel() == 1 and call and "max" not in call.name)


def _first_operand(call: TracedCall | None) -> list[TracedTensor]:
    operands = call.operands() if call else []
    return ([one for one in operands if one.values is not None and one.values.is_floating_point()] or operands)[:1]
