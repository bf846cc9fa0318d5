"""A generating loop whose turns are outermost calls, as those of ``generate()`` are."""

from dataclasses import dataclass, field, replace

from ...rerun.axes import SequenceAxis
from ...results.notes import NoteKind
from ..hooks.call_log import CallLog
from ..ledger.generations import NO_END, Generation, Moment
from ..ledger.groups import Operations
from ..ledger.ledger import Ledger
from ..naming.layers import LayerId
from . import turn_axes
from .feedback import Feedback
from .row_ends import RowEnds, row_ends
from .stop_tests import Sign

_UNSEEN_ENDS = (
    "The loop around {} decides in Python which rows have ended, so the work on those is unknown. "
    "Keep a flag for each row in a tensor, as in done |= token == eos, and it is counted."
)
_NO_TEST = (
    "The loop around {} tests for no end, so every row counts to the last turn. If you cut the rows at an end token "
    "afterwards, keep flags in the loop, as in done |= token == eos, and the work past their ends counts as waste."
)
_DROPPED_ROWS = (
    "The loop around {} drops rows as it goes, and nothing shows which, so the padding that the others attend over is "
    "unknown. It is counted for inputs of one length."
)


@dataclass(slots=True)
class _Turn:
    feedback: Feedback
    call_log: CallLog
    signs: list[Sign] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class FirstTurn:
    """What the calls that turned out to be a loop's first turn had shown."""

    layers: set[LayerId]
    call: int  # The number of the first.
    prompt: SequenceAxis
    memory: list[SequenceAxis]  # The other sequences that they read, such as an encoder's output.
    began: Moment  # With the calls that led up to them.


class OuterLoop:
    """Each turn is in the ledger as soon as it ends. Its lengths follow when the loop has."""

    def __init__(self, ledger: Ledger, layer: LayerId, first: FirstTurn) -> None:
        self.layer, self.first, self.turn_call = layer, first, first.call
        self._ledger, self._step = ledger, ledger.steps[-1]
        self._turns: list[_Turn] = []
        self._decoding_began = self.ended = first.began
        self.failed = False  # The last turn raised, and so gave no token.

    @property
    def call_log(self) -> CallLog:
        return self._turns[-1].call_log

    @property
    def feedback(self) -> Feedback:
        return self._turns[-1].feedback

    @property
    def signs(self) -> list[Sign]:
        return self._turns[-1].signs

    def begin_turn(self, feedback: Feedback, call: int, call_log: CallLog | None = None) -> None:
        if self._turns:
            self._enter(self._turns[-1])
        if len(self._turns) == 1:
            self._decoding_began = self._ledger.moment()
        self.turn_call = call
        self._turns.append(_Turn(feedback, call_log or CallLog(step=self._step)))

    def close(self) -> SequenceAxis:
        """Gives the generated sequence."""
        turns, rows = self._turns, self.feedback.rows
        self._return_later_work()
        self._enter(turns[-1])
        regrouped = any(turn.feedback.rows != rows for turn in turns[1:])  # So it drops the rows that end.
        signs = [turn.signs for turn in turns]
        ends = RowEnds(None, NO_END) if regrouped else row_ends(signs, rows, self.first.call)
        if ends.source is None:
            self._ledger.notes.add(NoteKind.EVIDENCE, _UNSEEN_ENDS.format(self.layer.name))
        elif ends.source == NO_END and rows > 1 and not regrouped:
            self._ledger.notes.add(NoteKind.EVIDENCE, _NO_TEST.format(self.layer.name))
        prompt, memory = self.first.prompt, self.first.memory
        if regrouped and any(len(set(axis.lengths or ())) > 1 for axis in (prompt, *memory)):
            self._ledger.notes.add(NoteKind.EVIDENCE, _DROPPED_ROWS.format(self.layer.name))
        keys = [] if memory else turn_axes.windows(list(map(_operations, turns)), prompt.width + len(turns) - 1)
        axes = []
        for number, turn in enumerate(turns):
            count, width = turn.feedback.rows, turn.feedback.width
            own = RowEnds((len(turns),) * count, ends.source) if regrouped or count != rows else ends
            fed = replace(turn_axes.fed(own, number, count), computed=not number and width > 1)
            others = [turn_axes.context(prompt, number, width if width > 1 else None), *memory]
            others += [replace(turn_axes.context(prompt, number, size), computed=True) for size in keys]
            axes.append(turn_axes.axes_of(fed, others, not number))
            turn.call_log.group.change(turn.call_log.entry, axes=axes[-1])
        moments = (self.first.began, self._decoding_began, self.ended)
        self._ledger.generations.append(Generation.of(self.layer, axes, moments, ends.beams, self.failed))
        return turn_axes.generated(ends, len(turns), rows)

    def _enter(self, turn: _Turn) -> None:
        self._ledger.file_turn(self.layer, turn.call_log, (), prefill=turn is self._turns[0])

    def _return_later_work(self) -> None:
        """No call marks the end of the last turn, so it has gathered the operators that ran after the loop."""
        known = self.first.layers | {layer for (layer, _, _), _ in _operations(self._turns[-2])}
        operations = self.call_log.operations
        for operation in [one for one in operations if one[0] not in known and one[0].kind == "operator"]:
            self._ledger.loose(None).add(operation, operations.pop(operation))


def _operations(turn: _Turn) -> Operations:
    operations: Operations = turn.call_log.group.entries[turn.call_log.entry].operations
    return operations
