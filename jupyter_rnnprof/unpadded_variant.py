"""A session's model under ``unpad``: the one check, and the timed re-runs that follow its plan."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial

from .analysis.whole_model import WholeModel
from .benchmark.budget import Progress
from .benchmark.unpadded import calibrate_unpadded, check_unpadding, compare_unpadded
from .predict.epoch_cost import formulas_of, merged
from .predict.observed import observed_in, padded_variant, written_variant
from .predict.what_if import cost_on
from .rerun.child import Child
from .rerun.errors import CannotRerun
from .results.calibration import Calibration
from .results.comparison import Comparison
from .results.result import Result
from .results.unpadding import Unpadding
from .results.variant import Variant
from .unpadding.plan import UnpadPlan


def may_unpad(result: Result) -> bool:
    """Whether there is padding to try it on. Packed layers skip theirs already."""
    padded = any(batch.real_positions < batch.padded_positions for batch in result.main_batches)
    return padded and (result.unpadded or not any(layer.packed for layer in result.layers))


class UnpaddedVariant:
    """Methods that take a result need what ``noted`` adds to it. Only ``compare`` may raise ``CannotRerun``."""

    def __init__(self, model: WholeModel, child: Child) -> None:
        self._model, self._child = model, child

    @cached_property
    def _found(self) -> tuple[UnpadPlan, Unpadding] | str:
        try:
            return self._child.run(partial(check_unpadding, self._model))
        except CannotRerun as error:
            return f"it could not be checked in another process: {error}"

    @property
    def plan(self) -> UnpadPlan | None:
        """None if the model would run as before."""
        return None if isinstance(self._found, str) else self._found[0]

    def noted(self, result: Result) -> Result:
        """With what the check found."""
        if isinstance(self._found, str):
            return replace(result, why_not_unpadded=self._found)
        return replace(result, unpadding=self._found[1])

    def compare(self, result: Result, budget: float, progress: Progress) -> Comparison:
        if self.plan is None:
            return Comparison(f"Under rp.unpad this model would run as before, because {result.why_not_unpadded}.")
        padded, batches = padded_variant(result) or Variant.DENSE, result.main_batches
        written, macs = written_variant(result) or padded, _forward_macs(result, padded)
        seconds = (result.timing.wall - (result.timing.outside or 0)) / len(batches)
        seconds *= macs[padded] / macs[written] if macs.get(written) else 1
        seen = Comparison("", macs=macs, written=written.value)
        task = partial(compare_unpadded, self._model, self.plan, batches, padded, seen, seconds, budget)
        return self._child.run(task, progress, budget)

    def added_to(self, calibration: Calibration, result: Result, budget: float) -> Calibration:
        """``calibration`` is that of the model without ``unpad``."""
        fit, padded, written = None, padded_variant(result), written_variant(result)
        if self.plan is not None and calibration.fits:
            task = partial(calibrate_unpadded, self._model, self.plan, result.main_batches, budget)
            with suppress(CannotRerun):  # That costs this variant's times, and not the others'.
                fit = self._child.run(task, None, budget)
        if padded is None or written is None or not (self.plan or result.unpadded):
            return calibration
        return calibration.with_unpadded(fit, padded, written)


def _forward_macs(result: Result, padded: Variant) -> dict[str, int]:
    """Of both variants on the cell's own batches, or of neither."""
    observed, parts, macs = observed_in(result), merged(formulas_of(result)), {}
    for variant in (padded, Variant.UNPADDED):
        if observed is None or (cost := cost_on(result, parts, observed.epoch, variant).cost(parts)) is None:
            return {}
        counted = variant is written_variant(result) and result.other_phase is None
        macs[variant.value] = result.forward.macs if counted else cost.macs
    return macs
