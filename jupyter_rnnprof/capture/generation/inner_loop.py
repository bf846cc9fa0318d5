"""A generating loop inside one outermost call. Its stop tests cut the call's work into turns."""

from dataclasses import dataclass, replace

from ...rerun.axes import SequenceAxis
from ..hooks.call_log import CallLog, Operation
from ..ledger.generations import Generation, Moment
from ..ledger.ledger import Ledger
from ..naming.layers import LayerId
from . import turn_axes
from .row_ends import by_stop_test
from .stop_tests import Sign, StopTest

Operations = dict[Operation, int]


@dataclass(slots=True)
class _Stretch:
    """The work up to a test."""

    operations: Operations
    signs: list[Sign]
    ended: Moment


class InnerLoop:
    """It is made at a call's first test of a value for each row, long before that is known to be a loop's."""

    def __init__(self, ledger: Ledger, call_log: CallLog, began: Moment) -> None:
        self._ledger, self._call_log, self._began = ledger, call_log, began
        self._stretches: list[_Stretch] = []
        self._rest: Operations = {}

    def cut(self, test: StopTest) -> None:
        call_log = self._call_log
        if call_log.operations or not self._stretches:
            self._stretches.append(_Stretch(call_log.operations, [], self._ledger.moment()))
            call_log.operations = {}
        self._stretches[-1].signs.append(test)

    def rejoin(self) -> None:
        """Make the call's log whole again."""
        self._rest, self._call_log.operations = self._call_log.operations, {}
        for operations in (*(stretch.operations for stretch in self._stretches), self._rest):
            for operation, times in operations.items():
                self._call_log.add(operation, times)

    def file(self, layer: LayerId, inputs: list[SequenceAxis]) -> bool:
        """Says whether it was a loop in which some rows ended before others. If not, nothing is filed."""
        turns, rest = self._turns()
        rows = next((sign.replay.rows for sign in turns[-1].signs or turns[0].signs if isinstance(sign, StopTest)), 0)
        ends = by_stop_test([turn.signs for turn in turns], rows, None) if len(turns) > 1 and rows else None
        if ends is None or any(axis.rows != rows for axis in inputs):
            return False
        ledger, step = self._ledger, self._call_log.step
        # Nothing shows whether the loop went on from a start token or from one of the call's sequences.
        prompts = [replace(axis, computed=True) for axis in (turn_axes.fed(ends, 0, rows), *inputs)]
        axes = []
        for number, turn in enumerate(turns):
            contexts = [turn_axes.context(prompt, number) for prompt in prompts]
            axes.append(turn_axes.axes_of(turn_axes.fed(ends, number, rows), [*inputs, *contexts], counted=not number))
            ledger.file_turn(layer, CallLog(turn.operations, step=step), axes[-1], prefill=not number)
        # The call's own log keeps what ran after the loop. Backward will add to it, and its waste stay unknown.
        self._call_log.operations = {}
        whole = turn_axes.generated(ends, len(turns), rows)
        ledger.file_unsampled(layer, CallLog(rest, step=step), (whole, *prompts[1:]))
        ledger.file_unsampled(layer, self._call_log, ())
        ledger.generations.append(Generation.of(layer, axes, (self._began, turns[0].ended, turns[-1].ended)))
        return True

    def _turns(self) -> tuple[list[_Stretch], Operations]:
        """With what ran after them. A test may stand before each turn, and the last turn may have none."""
        turns, rest = list(self._stretches), self._rest
        repeated = _layers(turns[-1].operations)
        while len(turns) > 1 and not _is_turn(turns[0].operations, repeated):
            early = CallLog(dict(turns.pop(0).operations))
            early.merge(CallLog(turns[0].operations))
            turns[0] = replace(turns[0], operations=early.operations)
        if _is_turn(rest, repeated):
            turns, rest = [*turns, _Stretch(rest, [], self._ledger.moment())], {}
        return turns, rest


def _layers(operations: Operations) -> set[LayerId]:
    return {layer for layer, _, macs in operations if macs}


def _is_turn(operations: Operations, repeated: set[LayerId]) -> bool:
    """Experts may differ from turn to turn."""
    return 2 * len(_layers(operations) & repeated) > len(repeated)
