"""Works out one account's useful MACs, formulas and memory.

A formula is trusted only if it gives exactly what was counted over all of the account's real calls. Failing that,
each distinct row is run alone; failing that, the count for layers that spend the same on each step stands.
"""

from collections import Counter
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import partial

from ..capture.ledger.groups import Account, Tally
from ..capture.naming.layers import Identity, Names
from ..capture.padding.claims import Axes
from ..rerun.axes import Axis
from ..rerun.replica import NotReplayable
from ..results.formula import Formula, Shapes
from .formulas import Fitter
from .probe import Observation
from .prober import Footing, Survey

_MOST_ROWS_ALONE = 2000
_MOST_CALLS_AGAIN = 16


@dataclass
class Finding:
    """One layer in one account. None is unknown."""

    useful: int | None = None
    useful_backward: int | None = None
    forward: Formula | None = None
    backward: Formula | None = None
    dimensions: list[Formula | None] | None = None
    kept: Formula | None = None
    kept_bytes: int | None = None
    kept_padding_bytes: int | None = None


@dataclass(eq=False)
class Analysis:
    account: Account
    findings: dict[Identity, Finding] = field(default_factory=dict)
    shapes: Shapes | None = None
    obstacle: str | None = None  # Why the model could not be probed.
    footing: Footing | None = None  # Set if it could.
    least_length: int = 1  # The shortest first sequence that it was seen to accept.


def shapes_of(calls: list[tuple[Axis, ...]]) -> Shapes | None:
    """Rows of unknown length fill their width."""
    if not calls or any(not axes or len({axis.rows for axis in axes}) > 1 for axes in calls):
        return None
    return Shapes.of([([a.width for a in axes], [a.lengths or (a.width,) * a.rows for a in axes]) for axes in calls])


def analyse(account: Account, names: Names) -> Analysis:
    """Call it inside a sandbox."""
    analysis = Analysis(account, shapes=shapes_of([entry.axes for entry in account.entries]))
    for layer, tally in account.tallies.items():
        analysis.findings[layer] = _stepwise(tally, analysis)
    analysis.obstacle = account.obstacle
    if account.sample is not None and analysis.shapes is not None:
        try:
            _Prober(analysis, analysis.shapes, names).run()
        except NotReplayable as error:
            analysis.obstacle = str(error)
    return analysis


def _stepwise(tally: Tally, analysis: Analysis) -> Finding:
    finding = Finding(tally.useful if tally.forward else 0)
    if tally.useful is not None and tally.visits and analysis.shapes is not None:
        formula = Formula(tuple((Fraction(weight) / tally.visits, term) for term, weight in tally.terms.items()))
        whole = all(weight.denominator == 1 for weight, _ in formula.terms)
        every_call = tally.visits == len(analysis.account.entries)
        if whole and (tally.packed or not every_call or formula.total(analysis.shapes) == tally.forward):
            finding.forward = formula
    _backward_from_forward(tally, finding, analysis.account)
    return finding


def _backward_from_forward(tally: Tally, finding: Finding, account: Account) -> None:
    if not tally.backward:
        finding.useful_backward, finding.backward = 0, Formula()
    elif tally.forward and tally.backward % tally.forward == 0 and all(e.passes == 1 for e in account.entries):
        times = tally.backward // tally.forward
        finding.useful_backward = None if finding.useful is None else times * finding.useful
        finding.backward = finding.forward and finding.forward.scaled(Fraction(times))
    elif finding.useful == tally.forward > 0:
        finding.useful_backward = tally.backward


class _Prober:
    def __init__(self, analysis: Analysis, shapes: Shapes, names: Names) -> None:
        self.analysis, self.shapes, self.account = analysis, shapes, analysis.account
        entries = self.account.entries
        self.alone = shapes.alone()
        self.trained = shapes_of([entry.axes for entry in entries for _ in range(entry.passes)])
        self.unknown = {index for index, axis in enumerate(entries[0].axes) if axis.lengths is None}
        self.known = len(self.unknown) < len(entries[0].axes)
        assert self.account.sample is not None
        widest = tuple(int(width) for width in shapes.widths.max(axis=0))
        self.survey = Survey(self.account.sample, names, self.trained is not None, widest)
        analysis.footing = self.survey.footing
        self._rows: list[tuple[Observation, int]] | None = None

    def run(self) -> None:
        self.whole = self.survey.like(self.survey.sample.axes)
        # Small probes say nothing of a model that cuts or chunks long rows, so some real lengths are probed too.
        rows = sorted(map(tuple, self.alone.lengths.tolist()))
        for row in rows[:: max(1, len(rows) - 1)] + rows[len(rows) // 2 :][:1]:
            self.survey.alone(row)
        self.fitter = Fitter(self.survey)
        self.analysis.least_length = min((seen.shape.widths[0] for seen in self.survey.observations), default=1)
        for layer, tally in self.account.tallies.items():
            finding = self.analysis.findings[layer]
            self._forward(layer, tally, finding)
            _backward_from_forward(tally, finding, self.account)
            if tally.backward and self.trained is not None:
                self._backward(layer, tally, finding, self.trained)
        if self.whole is not None:
            for layer in self.whole.outputs:
                self._shape_and_memory(layer, self.analysis.findings.setdefault(layer, _idle()), self.whole)

    def _knows(self, formula: Formula) -> bool:
        return self.known and not any(factor.sequence in self.unknown for factor in formula.factors)

    def _forward(self, layer: Identity, tally: Tally, finding: Finding) -> None:
        if not tally.forward:
            finding.forward = Formula()
            return
        formula = self.fitter.cost(lambda seen: seen.forward.get(layer, 0))
        if formula is not None and formula.total(self.shapes) == tally.forward:
            finding.forward = formula
            if not tally.packed:
                finding.useful = max(0, formula.total(self.alone)) if self._knows(formula) else None
        elif not tally.packed and not self.unknown and self._is_faithful(layer):
            rows = self._rows_alone()
            if rows:
                total = sum(seen.forward.get(layer, 0) * count for seen, count in rows)
                finding.useful = total // self.survey.rows_alone

    def _backward(self, layer: Identity, tally: Tally, finding: Finding, trained: Shapes) -> None:
        formula = self.fitter.cost(lambda seen: None if seen.backward is None else seen.backward.get(layer, 0))
        if formula is None:
            if not tally.packed and finding.useful is not None and self._replays_backward(layer, tally):
                rows = self._rows_alone()
                if rows and all(seen.backward is not None for seen, _ in rows):
                    total = sum((seen.backward or {}).get(layer, 0) * count for seen, count in rows)
                    finding.useful_backward = total // self.survey.rows_alone
            return
        if formula.total(trained) == tally.backward:
            finding.backward = formula
            useful = tally.backward if tally.packed and finding.useful == tally.forward else None
            finding.useful_backward = max(0, formula.total(trained.alone())) if self._knows(formula) else useful
        elif tally.packed and finding.useful != tally.forward and self._knows(formula):  # Accelerated.
            finding.backward, finding.useful_backward = formula, formula.total(trained.alone())

    def _replays_backward(self, layer: Identity, tally: Tally) -> bool:
        """Whether probes at the real calls' shapes need the gradients that those did."""
        entries = self.account.entries
        if self.unknown or len(entries) > _MOST_CALLS_AGAIN or any(entry.passes != 1 for entry in entries):
            return False
        calls = [self.survey.like(entry.axes) for entry in entries]
        return sum((seen.backward or {}).get(layer, 0) for seen in calls if seen) == tally.backward

    def _is_faithful(self, layer: Identity) -> bool:
        """Whether the layer's cost follows from the lengths alone, not from the values or from chance."""
        if self.whole is None or self.whole.forward.get(layer) != self.account.sample_work.get(layer):
            return False
        repeats = ((seen, self.survey.again(seen.shape)) for seen in self.survey.observations[1:5])
        return all(again is not None and again.forward.get(layer) == seen.forward.get(layer) for seen, again in repeats)

    def _rows_alone(self) -> list[tuple[Observation, int]]:
        """Every distinct row's probe with how often the row occurs; empty if any could not be made."""
        if self._rows is None:
            counts = Counter(map(tuple, self.alone.lengths.tolist()))
            self._rows = []
            for row, count in counts.items() if len(counts) <= _MOST_ROWS_ALONE else ():
                seen = self.survey.alone(row)
                if seen is None:
                    self._rows = []
                    break
                self._rows.append((seen, count))
        return self._rows

    def _shape_and_memory(self, layer: Identity, finding: Finding, whole: Observation) -> None:
        output = whole.outputs[layer]
        if output is not None:

            def size(seen: Observation, axis: int) -> int | None:
                shape = seen.outputs.get(layer)
                return shape[axis] if shape is not None and len(shape) == len(output) else None

            finding.dimensions = [self.fitter.size(partial(size, axis=axis)) for axis in range(len(output))]
        assert self.account.sample is not None
        if not self.account.sample.modes.grad:
            return
        finding.kept_bytes = whole.kept_bytes.get(layer, 0)
        finding.kept = self.fitter.approximate(lambda seen: seen.kept_bytes.get(layer, 0), finding.forward)
        if finding.kept is not None and self._knows(finding.kept):
            varying = Formula(tuple((weight, term) for weight, term in finding.kept.terms if term.rows))
            padding = varying.total(whole.table) - varying.total(whole.table.alone())
            finding.kept_padding_bytes = min(max(padding, 0), finding.kept_bytes)


def _idle() -> Finding:
    return Finding(0, 0, Formula(), Formula())


def explain_unpadded(accounts: list[Account], fills: dict[Identity, dict[str, tuple[int, Axes]]]) -> None:
    """Where a constant tail showed the padding of some batches, like batches with no such tail had no padding."""
    for account in accounts:
        if account.root is None or account.sample is None or any(entry.edges is None for entry in account.entries):
            continue
        siblings = (other for other in accounts if other.root is account.root and other is not account)
        like = next(
            (
                s.entries[0].axes[0]
                for s in siblings
                if s.signature[0] == account.signature[0] and s.entries[0].axes[0].from_tail
            ),
            None,
        )
        pad_ids = {fill for fill, _ in fills.get(account.root, {}).values()}
        if like is not None and not any(pad_ids & (entry.edges or set()) for entry in account.entries):
            for entry in account.entries:
                entry.axes = (_full(entry.axes[0], like),)
            account.sample.axes = (_full(account.sample.axes[0], like),)


def _full(axis: Axis, like: Axis) -> Axis:
    return replace(axis, lengths=(axis.width,) * axis.rows, source=like.source, side=like.side)
