"""Finds the generating loops of a run.

A loop shows itself in its second turn, when a layer is called again on tokens that came from the outputs since its last
call. The calls since then were the first turn, and are taken back from where they were filed.
"""

from collections import deque
from collections.abc import Iterator
from itertools import chain
from typing import Any

from torch import Tensor

from ...rerun.axes import SequenceAxis
from ...results.notes import NoteKind
from ...support import torch_internals
from ...support.nesting import tensors_in
from ..hooks.call_log import CallLog
from ..hooks.state import Args
from ..ledger.ledger import Ledger
from ..naming.layers import LayerId
from ..padding.claims import PaddingEvidence
from ..padding.lineage import Lineage
from .feedback import Feedback, first_two
from .inner_loop import InnerLoop
from .outer_loop import FirstTurn, OuterLoop
from .past_calls import CallInputs, PastCall, prompt_and_memory
from .stop_tests import ReadOut, SignReader, StopTest

_MOST_REMEMBERED = 256
_MOST_READ_BACK = 4096
_EARLIER_CACHE = (
    "{} generated from a cache that was filled earlier, so the padding that it attended over is unknown. "
    "It is counted when one call of the model takes the whole prompts."
)


class LoopFinder:
    """Ask ``turn_of`` before each outermost call. Of a call that is no turn, tell ``begin_call`` and ``file_inner``."""

    def __init__(self, lineage: Lineage) -> None:
        self._lineage, self.signs = lineage, SignReader(lineage)
        self._ledger: Ledger | None = None
        self._past: deque[PastCall] = deque(maxlen=_MOST_REMEMBERED)
        self._latest: dict[LayerId, PastCall] = {}
        self._number = 0
        self._given_drafts = False  # The running call goes on from a cache with several tokens that a model chose.
        self._read: ReadOut | None = None
        self._inner: InnerLoop | None = None
        self.loop: OuterLoop | None = None

    def turn_of(self, layer: LayerId, inputs: CallInputs) -> CallLog | None:
        """The log of the turn that the call belongs to, if any."""
        self._number += 1
        several = (one for one in inputs.tokens.values() if one.dim() == 2 and one.size(1) > 1)
        self._given_drafts = any(self._descends(one, 0) for one in several) and inputs.has_cache()
        if (loop := self.loop) is None:
            self._start(layer, inputs)
        elif layer is loop.layer and (feedback := self._next(loop.feedback, inputs, loop.turn_call)):
            loop.begin_turn(feedback, self._number)
        elif layer not in loop.first.layers or (
            layer is loop.layer and not self._next(loop.feedback, inputs, loop.first.call)
        ):
            self._hand_on(self.close(), loop, inputs)
        return None if self.loop is None else self.loop.call_log

    def begin_call(self, ledger: Ledger, layer: LayerId, inputs: CallInputs, call_log: CallLog) -> None:
        if ledger is not self._ledger:
            self._forget()
        self._ledger, self._inner, lineage = ledger, None, self._lineage
        tokens = {name: tuple(tensor.shape) for name, tensor in inputs.tokens.items()}
        origins = [(lineage.call_of(tensor), lineage.of(tensor)) for tensor in inputs.tensors]
        embedded = next((one.shape[:2] for one in inputs.tensors if one.dim() == 3 and one.is_floating_point()), None)
        call = PastCall(self._number, layer, call_log, ledger.moment(), tokens, embedded, origins, ledger.loose_work())
        self._past.append(call)
        self._latest[layer] = call

    def loose_operator(self, operands: list[Tensor]) -> None:
        """What it reads counts as read by the call before it, as in attention that is written outside any layer."""
        if self.loop is None and self._past and len(origins := self._past[-1].origins) < _MOST_REMEMBERED:
            origins += [(self._lineage.call_of(tensor), self._lineage.of(tensor)) for tensor in operands]

    def rejoin(self) -> None:
        """The running call has ended, and its log is about to be read."""
        if self._inner is not None:
            self._inner.rejoin()

    def file_inner(self, evidence: PaddingEvidence, has_cache: bool) -> bool:
        """Says whether the call held a loop, and so has been filed."""
        call, inner, self._inner = self._past[-1], self._inner, None
        call.evidence, call.in_doubt, call.has_cache = evidence.axes, bool(evidence.notes), has_cache
        if inner is None or not inner.file(call.layer, evidence.axes):
            return False
        self._forget()
        return True

    def end_call(self, output: Any) -> None:
        outputs = list(tensors_in(output, depth=2))
        for tensor in outputs:
            self._lineage.note(tensor, call=self._number)
        if self._given_drafts and self._ledger is not None and outputs and _scores_several(outputs[0]):
            self._ledger.checks_drafts = True
        if self.loop is not None and self._ledger is not None:
            self.loop.ended, self.loop.failed = self._ledger.moment(), output is None

    def see(self, func: Any, args: Args, output: Any, inside: CallLog | None) -> None:
        """A light call has ended. ``inside`` is the log of the model that made it, if one did."""
        if not self._past and self.loop is None:
            return
        sign = self.signs.see(func, args, output, inside is not None)
        if sign is None or self._ledger is None:
            return
        if inside is not None:
            if self.loop is None and isinstance(sign, StopTest) and inside is self._past[-1].call_log:
                self._inner = self._inner or InnerLoop(self._ledger, inside, self._past[-1].began)
                self._inner.cut(sign)
            return
        if isinstance(sign, ReadOut):
            self._read = ReadOut(_whole_numbers(sign.value), sign.call)
            sign = ReadOut(None, sign.call)
        signs = self._past[-1].signs if self.loop is None else self.loop.signs
        if len(signs) < _MOST_REMEMBERED:
            signs.append(sign)

    def close(self) -> SequenceAxis | None:
        """No later call can be a turn of the loop that is open, or of one that has only begun."""
        loop, self.loop = self.loop, None
        self._forget()
        with torch_internals.unobserved():
            return None if loop is None else loop.close()

    def _forget(self) -> None:
        self._past.clear()
        self._latest.clear()

    def _hand_on(self, generated: SequenceAxis | None, loop: OuterLoop, inputs: CallInputs) -> None:
        """To a layer that works on all that the loop gave, as a post-net does."""
        for tensor in inputs.tensors:
            fits = generated and generated.rows in tensor.shape[:2] and generated.width in tensor.shape
            if fits and tensor.is_floating_point() and self._lineage.call_of(tensor) >= loop.first.call:
                self._lineage.note(tensor, generated)

    def _start(self, layer: LayerId, inputs: CallInputs) -> None:
        earlier, ledger = self._latest.get(layer), self._ledger
        if earlier is None or ledger is None or earlier.number < self._past[0].number:
            return
        pair = self._tokens_come_back(earlier, inputs) or self._frames_come_back(earlier, inputs)
        if pair is None:
            return
        turn = [call for call in self._past if call.number >= earlier.number]
        # A mask that is wider than all that the first turn saw is for another call's cache, as under guidance.
        seen = max(
            size for call in turn for shape in (*call.tokens.values(), call.embedded, (1,)) for size in shape or ()
        )
        earlier.has_cache |= (
            any(max(one.shape, default=0) > seen + 1 for one in inputs.tokens.values()) and inputs.has_cache()
        )
        call_log = ledger.withdraw([call.call_log for call in turn], earlier.loose)
        ledger.file_loose()
        leading = list(self._leading_to(turn))
        for call in leading:
            if (filed := call.call_log.current).group is not None:
                filed.group.change(filed.entry, prefill=True)
        prompt, memory = prompt_and_memory(turn, pair[0])
        if earlier.has_cache and prompt.rows > 1:
            memory.append(SequenceAxis(prompt.rows, 0, name="the cache"))
            ledger.notes.add(NoteKind.EVIDENCE, _EARLIER_CACHE.format(layer.name))
        first = FirstTurn({call.layer for call in turn}, earlier.number, prompt, memory, [earlier, *leading][-1].began)
        self.loop = OuterLoop(ledger, layer, first)
        self.loop.begin_turn(pair[0], earlier.number, call_log)
        self.loop.signs.extend(chain.from_iterable(call.signs for call in turn))
        self.loop.begin_turn(pair[1], self._number)
        self._forget()

    def _leading_to(self, turn: list[PastCall]) -> Iterator[PastCall]:
        """The earlier calls whose outputs or cache the turn read, and its model's in its step. The latest first."""
        wanted, root = {number for call in turn for number, _ in call.origins}, _root(turn[0].layer)
        step, cached = turn[0].call_log.step, turn[0].has_cache
        for call in reversed(self._past):
            related = _root(call.layer) is root and step is not None and call.call_log.step is step
            filled = cached and call.layer is turn[0].layer
            if call.number < turn[0].number and (call.number in wanted or related or filled):
                cached = call.has_cache if filled else cached
                wanted.update(number for number, _ in call.origins)
                yield call

    def _tokens_come_back(self, earlier: PastCall, inputs: CallInputs) -> tuple[Feedback, Feedback] | None:
        pairs = (
            first_two(name, before, tuple(tensor.shape))
            for name, tensor in inputs.tokens.items()
            if (before := earlier.tokens.get(name, earlier.embedded)) is not None
            and self._descends(tensor, earlier.number)
        )
        return min(filter(None, pairs), key=lambda pair: pair[1].width, default=None)  # A mask grows beside the tokens.

    def _frames_come_back(self, earlier: PastCall, inputs: CallInputs) -> tuple[Feedback, Feedback] | None:
        """A stateful model is also given its own outputs, so frames are generated only under a stop test."""
        if not inputs.tensors or self._lineage.call_of(first := inputs.tensors[0]) < earlier.number:
            return None
        for call in reversed(self._past):
            if call.number < earlier.number:
                break
            for sign in call.signs:
                if isinstance(sign, StopTest) and sign.replay.call >= earlier.number:
                    rows = sign.replay.rows
                    if first.dim() >= 2 and first.numel() == rows * first.size(-1) and rows in first.shape[:2]:
                        return Feedback(None, rows, 1), Feedback(None, rows, 1)
        return None

    def _next(self, last: Feedback, inputs: CallInputs, since: int) -> Feedback | None:
        if last.name is None:
            return last if inputs.tensors and self._lineage.call_of(inputs.tensors[0]) >= since else None
        tensor = inputs.tokens.get(last.name)
        return last.followed_by(tuple(tensor.shape)) if tensor is not None and self._descends(tensor, since) else None

    def _descends(self, tokens: Tensor, since: int) -> bool:
        """From the outputs of that call or a later one, if need be by way of Python's numbers."""
        if self._lineage.call_of(tokens) >= since:
            return True
        read = self._read
        if read is None or read.call < since or not read.value or not torch_internals.is_readable(tokens):
            return False
        last = (tokens.flatten()[-len(read.value) :], *((tokens[:, -1],) if tokens.dim() == 2 else ()))
        return any(each.tolist() == read.value for each in last)


def _whole_numbers(value: Any) -> list[int]:
    """Those that were read into Python, if they may be tokens."""
    items = value if isinstance(value, list) else [value]
    items = [item[0] if isinstance(item, list) and len(item) == 1 else item for item in items[:_MOST_READ_BACK]]
    return items if all(type(item) is int for item in items) else []


def _scores_several(output: Tensor) -> bool:
    with torch_internals.functions_off():
        return output.dim() == 3 and not output.is_nested and output.size(1) > 1


def _root(layer: LayerId) -> LayerId:
    return layer if layer.parent is None else _root(layer.parent)
