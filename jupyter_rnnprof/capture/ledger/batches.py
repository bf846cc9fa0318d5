"""Finds the batch that each outermost call works on, and files the call in the ledger with its lengths."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from ...rerun.axes import SequenceAxis
from ...results.notes import NoteKind
from ...rules.work import Grid
from ...support import torch_internals
from ...support.frames import call_site
from ...support.nesting import tensors_in
from ..hooks.call_log import CallLog
from ..naming.layers import LayerId
from ..padding.claims import GIVEN, PaddingEvidence
from ..padding.given_lengths import GivenLengths
from ..padding.lineage import NO_CALL, Lineage, through_strides
from ..padding.model_call import ModelCall
from ..padding.reader import LengthsReader
from ..padding.units import unit_of
from . import listed_lengths
from .ledger import Ledger
from .options import WatchOptions
from .steps import StepLog
from .window import StepWindow


class BatchTracker:
    """The only part that reads the user's tensors and the lengths that they gave."""

    def __init__(self, window: StepWindow, options: WatchOptions) -> None:
        self._window, self._options = window, options
        self.lineage = Lineage()
        self._given = GivenLengths(options.lengths, self._note_on_given)
        self._reader = LengthsReader(options.pad_id)
        # A scripted function's operators share its one call site, and so the batch that it packed.
        self._script_pack: tuple[object, SequenceAxis] | None = None
        self._named: StepLog | None = None  # The latest step whose unit is known.

    @property
    def has_given_lengths(self) -> bool:
        return bool(self._given)

    @property
    def given_lengths_may_move(self) -> bool:
        """Whether they are a list that only the end of the run can match to the calls."""
        steps = self._window.steps
        return bool(self._given.listed and (steps.joins or steps.unlogged or len(steps.training_sites) > 1))

    def read(self, layer: LayerId, call: ModelCall, call_log: CallLog) -> PaddingEvidence:
        """The lengths of a call that has ended."""
        ledger, batches = self._window.ledger, list(map(self.lineage.of, call.tensors()))
        # If the given lengths went to an earlier layer, its strides may have changed them.
        used = any(batch is not None and batch.source == GIVEN for batch in batches[:1])
        offers = [self._given.at(place) for place in self._places()] if self._given and not used else [None]
        outputs = {id(tensor) for tensor in call.tensors() if self.lineage.call_of(tensor) != NO_CALL}
        evidence = self._reader.read(layer, call, call_log, batches, offers, ledger.fills.get(layer, {}), outputs)
        self._given.note_use(evidence.axes)
        step = ledger.steps[-1]
        if step is not self._named and (unit := unit_of(call, evidence, bool(call_log.clues.embeddings), outputs)):
            self._named, ledger.units = step, ledger.units | {unit}
        for sources, sentence in evidence.notes.items():
            ledger.notes.add(NoteKind.EVIDENCE, sentence, about=sources)
        return evidence

    def file(self, layer: LayerId, call: ModelCall, call_log: CallLog, evidence: PaddingEvidence, output: Any) -> None:
        ledger, call.returned = self._window.ledger, output is not None
        batch = next(map(self.lineage.of, call.tensors()), None)
        strides = [extent for _, extent, _ in call_log.operations if isinstance(extent, Grid) and extent.strides]
        if batch is not None and not evidence.known and not call_log.clues.shapes:
            ledger.loose(batch).merge(call_log)
        else:
            ledger.file(layer, call, call_log, evidence)
            batch = replace(evidence.axes[0], computed=True) if len(evidence.axes) == 1 and evidence.known else None
        if batch is not None:
            for tensor in tensors_in(output):
                self.lineage.note(tensor, through_strides(batch, strides, tensor) if strides else batch)

    def call_log_for(self, tensors: list[Tensor], operator: bool = False) -> CallLog:
        """For work on these that is no call of its own: an operator outside any module, or an RNN cell."""
        batch = next(filter(None, map(self.lineage.of, tensors)), None)
        if batch is None and operator and self._script_pack is not None and self._script_pack[0] == call_site():
            batch = self._script_pack[1]
        if batch is None and tensors and self._given:
            base = torch_internals.base_of(tensors[0])
            shapes = [tuple(each.shape) for each in (tensors[0], base) if not each.is_nested]
            given = (self._given.axis_in(shapes, place) for place in self._places())
            batch = self.lineage.of(base) or next(filter(None, given), None)
            if batch is not None:
                self.lineage.note(base, batch)
        return self._window.ledger.loose(batch)

    def note_padded(self, tensor: Tensor, batch: SequenceAxis) -> None:
        """It was padded or packed outside any module."""
        self.lineage.note(tensor, batch)
        self._script_pack = (call_site(), batch)

    def settle_snapshot(self, ledger: Ledger) -> None:
        step = self._window.steps.current
        if self._given.listed and step is not None and step.index > step.earliest and not step.whole.backward:
            listed_lengths.forget(ledger)
        listed_lengths.settle(ledger, self._given.listed, self._window.steps, ran_to_end=False)

    def close(self, ran_to_end: bool) -> None:
        """File what is still open."""
        self._window.ledger.file_loose()
        self._given.finish()
        listed_lengths.settle(self._window.ledger, self._given.listed, self._window.steps, ran_to_end)
        self.lineage.clear()

    def _places(self) -> list[int]:
        """Those in the lengths given to try for the running step."""
        places = listed_lengths.guesses(self._window.ledger.steps[-1], self._options.skip)
        return places if self._given.listed else places[:1]

    def _note_on_given(self, sentence: str) -> None:
        self._window.ledger.notes.add(NoteKind.GIVEN_LENGTHS, sentence)
