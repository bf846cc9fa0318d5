"""Checks one kind of call of one model, in the child.

The row is run without padding, and then padded, which shows any leak, also through a loss or a norm over the batch.
Beside a longer row it gets the padding that only such a row brings, and beside others of its own length it shows which
tensors mix rows by design. If anything differed, the first run is repeated, to tell noise from a leak.
"""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from math import prod

from ...capture.naming.layers import LayerId
from ...rerun.errors import CannotRerun
from ...rerun.precision import COARSE_TOLERANCE, TOLERANCE
from ...results.leak import Cause, RowChange, VariantEffect
from ...results.variant import Variant
from ...support.guards import UserCodeError
from .causes import RECURRENT, across_rows, attends_to_padding_only, cause_of, is_state
from .describing import FoundLeak, picture_of
from .matching import Matcher, largest_gap
from .reruns import TracedReruns
from .rewrites import FullWidth, RunPacked, unchanged, unmasked
from .rows import CheckedBatch, CheckedRow
from .search import LeakOrigin, Pair, Search
from .trace import Rewrite, Trace

_MENDED_BY_PACKING = (Cause.FINAL_STATE, Cause.REVERSE_DIRECTION, Cause.LEFT_RECURRENT)


@dataclass
class SampleFindings:
    leaks: list[FoundLeak] = field(default_factory=list)
    doubt: str | None = None  # Why it cannot be called clean.
    tolerance: float = 0.0
    effect: VariantEffect | None = None
    by_position: bool = False
    reruns: int = 0


class SampleCheck:
    """``plain`` is the run without padding, and ``used`` has the places of the outputs that the cell computed with.

    ``prompts`` says that the model generates from rows that are padded on the right.
    """

    def __init__(
        self, model: LayerId, row: CheckedRow, reruns: TracedReruns, plain: Trace, used: set[int], prompts: bool
    ) -> None:
        self._model, self._row, self._reruns, self._plain = model, row, reruns, plain
        self._used, self._prompts = used, prompts
        self.found = SampleFindings(tolerance=COARSE_TOLERANCE if plain.coarse else TOLERANCE)
        self._matcher = Matcher(row.rows, row.side, self.found.tolerance)
        self._wider: Search | None = None
        self._beside_others: Trace | None = None
        self._again: Trace | None = None

    def run(self, thorough: bool) -> None:
        """It may raise ``UserCodeError``. Unless ``thorough``, it stops once a wider batch has run and is clean."""
        row = self._row
        if self._plain.partial:
            self.found.doubt = "it returns no tensor"
        refusal = None
        try:
            self._wider = self._judge(self._run_wider(), row.wider()) if row.takes_wider else None
        except CannotRerun:
            raise
        except UserCodeError as error:
            refusal = error
        if self.found.leaks or (self._wider and not (thorough and row.is_ragged)):
            return
        if row.rows == 1:
            raise refusal or CannotRerun("its one row has no padding to take away")
        self._beside_longer()

    @property
    def by_position(self) -> bool:
        """Whether the model returns something for padded positions too."""
        return self._wider is not None and any(pair.grew for pair in self._outputs(self._wider))

    def other_variant(self) -> VariantEffect | None:
        """Only after ``run``. None if it has no recurrent layer, or the other variant cannot be made."""
        plain, search, row = self._plain, self._wider, self._row
        packed = {len(call.outputs[0].shape) == 2 for call in plain.calls if call.name in (*RECURRENT, "packed_rnn")}
        if search is None or not packed:
            return None
        variant, dense = Variant.DENSE if all(packed) else Variant.PACKED, self._full_width(run_dense=True)
        rewrite: Rewrite = dense if all(packed) else RunPacked(plain, row.rows, row.side, self._full_width())
        with suppress(UserCodeError):
            other = Search(plain, self._reruns.run(row.wider(), rewrite), search.matcher)
            if variant is Variant.DENSE and not any(call.name == "pack_padded_sequence" for call in plain.calls):
                return None
            return self._effect(variant, search, other)
        return None

    def _effect(self, variant: Variant, written: Search, other: Search) -> VariantEffect | None:
        before, after = ({pair.plain: one.change(pair) for pair in self._results(one)} for one in (written, other))
        pairs = [(old, after.get(key)) for key, old in before.items()]
        gaps = [largest_gap(old.padded, new.padded) for old, new in pairs if old and new]
        if not gaps or len(gaps) < len(pairs):
            return None
        remaining = [cause_of(origin, other)[0] for origin in self._origins(other)]
        mends = variant is Variant.PACKED and any(leak.cause in _MENDED_BY_PACKING for leak in self.found.leaks)
        # After packing, the last column of a short row holds zeros, which is worse than a state that read padding.
        mends &= not {Cause.LAST_COLUMN, Cause.FIRST_COLUMN, *_MENDED_BY_PACKING} & set(remaining)
        return VariantEffect(variant, max(gaps) if max(gaps) > self.found.tolerance else 0.0, mends)

    def _full_width(self, run_dense: bool = False) -> FullWidth:
        row = self._row
        return FullWidth(row.rows, {row.lengths[index]: row.widths[index] for index in row.varied}, run_dense)

    def _run_wider(self) -> Search:
        row, full = self._row, self._full_width()
        try:
            padded = self._reruns.run(row.wider(), full if row.is_ragged else unchanged)
        except UserCodeError:
            if not full.changed:
                raise
            padded = self._reruns.run(row.wider())
        return Search(self._plain, padded, self._matcher)

    def _beside_longer(self) -> None:
        """For padding that only a longer row brings. What mixes rows is compared up to the point where it does."""
        batch, matcher = self._row.beside_longer(), replace(self._matcher, beside_others=self._others())
        search = self._judge(Search(self._plain, self._reruns.run(batch), matcher), batch)
        wider = self._wider.padded.tensors if self._wider else {}
        row = self._row_in(batch)
        # A tensor that grew by less than this holds real positions only.
        padded = (row.width - (row.width - row.length) / self._row.rows / 2) / row.length
        for output in self._outputs(search):
            for pair in search.results(output) if output.is_real_valued and search.change(output) is None else ():
                before, after, widened = (prod(one.shape) for one in (*pair, wider.get(pair.plain.key, pair.plain)))
                if after > padded * before and widened == before:
                    self.found.doubt = "it mixes its rows, and its padding changes only with the longest of them"

    def _others(self) -> Trace:
        self._beside_others = self._beside_others or self._reruns.run(self._row.beside_others())
        return self._beside_others

    def _judge(self, search: Search, batch: CheckedBatch) -> Search:
        if self._runs_across_rows(search, batch):
            return search
        origins = self._origins(search)
        if origins:
            search.again = self._again = self._again or self._reruns.run(self._row.plain(), seed=1)
            if not (origins := self._origins(search)):
                self.found.doubt = "its results differ from one call to the next, whatever the seed"
        elif not self._results(search) and self._wider is None and not self.found.doubt:
            self.found.doubt = "none of its results could be compared"
        if origins and not (origins := [origin for origin in origins if not origin.is_unsure]):
            self.found.doubt = "one of its arguments could not be made to suit another width"
        first: dict[bool, FoundLeak] = {}  # Of the outputs, and of the loss.
        for origin in sorted(origins, key=lambda origin: origin.pair.padded.number):
            cause, blamed = cause_of(origin, search)
            cause = Cause.RIGHT_PROMPTS if self._prompts and cause is Cause.LAST_COLUMN else cause
            results = (one.result for one in origins if one.pair == origin.pair)
            result = max(results, key=lambda pair: (bool(pair.plain.shape), search.size(pair)))
            picture = picture_of(self._row.side, search.change(result), search.change(blamed))
            leak = FoundLeak.at(blamed, self._model, cause, search.size(result), self._row_in(batch))
            first.setdefault(cause is Cause.LOSS, replace(leak, picture=picture, thinned=self._row.thinned))
        self.found.leaks = list(first.values()) or self._hidden_inversion(search, batch)
        return search

    def _hidden_inversion(self, search: Search, batch: CheckedBatch) -> list[FoundLeak]:
        if self.found.doubt or (pair := attends_to_padding_only(search)) is None:
            return []
        right = Search(self._reruns.run(self._row.plain(), unmasked), self._plain, self._matcher)
        size = max(map(right.size, self._results(right)), default=0.0)
        leak = FoundLeak.at(pair, self._model, Cause.INVERTED_MASK, size, self._row_in(batch))
        return [replace(leak, thinned=self._row.thinned, by_mask=True)] if size > self.found.tolerance else []

    def _runs_across_rows(self, search: Search, batch: CheckedBatch) -> bool:
        """No amount of padding shows this, so the row is put beside others instead."""
        for pair in across_rows(search):
            mixing = Search(self._plain, self._others(), replace(self._matcher, beside_others=self._others()))
            twin = Pair(pair.plain, mixing.padded.tensors.get(pair.plain.key, pair.plain))
            if mixing.change(twin) is None and any(map(mixing.change, mixing.inputs(twin))):
                candidates = [one for one in (*self._outputs(mixing), twin) if one.is_real_valued]
                size = next(filter(None, (_last_rows_gap(one, self._row.rows) for one in candidates)), 0.0)
                self.found.leaks = [FoundLeak.at(pair, self._model, Cause.BATCH_FIRST, size, self._row_in(batch))]
                return True
        return False

    def _row_in(self, batch: CheckedBatch) -> RowChange:
        sequence = self._row.varied[0]
        return RowChange(batch.shape.lengths[sequence][-1], batch.shape.widths[sequence], self._row.side)

    def _outputs(self, search: Search) -> list[Pair]:
        """Those that the cell read, unless it read none or only a loss. Then all that are the model's results."""
        outputs = search.outputs()
        read = [pair for index, pair in outputs.items() if index in self._used]
        if any(pair.plain.shape and pair.plain.last_weighted for pair in read):
            return [pair for pair in read if pair.plain.last_weighted]
        learnt = [pair for pair in outputs.values() if pair.plain.last_weighted] or list(outputs.values())
        learnt = [pair for pair in learnt if pair in read or not read or pair.plain.shape] or learnt  # Not a metric.
        return [pair for pair in learnt if pair in read or not is_state(pair, search)] or learnt

    def _results(self, search: Search) -> list[Pair]:
        return list(dict.fromkeys(pair for output in self._outputs(search) for pair in search.results(output)))

    def _origins(self, search: Search) -> list[LeakOrigin]:
        return [origin for result in self._results(search) for origin in search.origins(result)]


def _last_rows_gap(pair: Pair, rows: int) -> float | None:
    one, other = pair.plain.values, pair.padded.values
    if one is None or other is None or one.shape != other.shape or rows not in one.shape[:2]:
        return None
    axis = one.shape.index(rows)
    return largest_gap(one.select(axis, -1), other.select(axis, -1))
