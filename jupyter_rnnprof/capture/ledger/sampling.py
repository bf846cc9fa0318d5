"""Chooses one call of each group to keep, so that the model can be run again at other lengths."""

from ...rerun.axes import SequenceAxis, is_padded
from ...rerun.errors import CannotRerun
from ...rerun.sample import Allowance, KeptModel, Sample, copy_arguments, source_row
from ...support.guards import UserCodeError, user_code
from ..hooks.call_log import CallLog
from ..naming.layers import LayerId, LayerNames
from ..padding.claims import PaddingEvidence
from ..padding.model_call import ModelCall
from ..padding.roles import layouts
from .groups import CallGroup

_MOST_SAMPLES = 64
_MOST_SEQUENCES = 3


class SampleKeeper:
    def __init__(self, names: LayerNames, allowance: Allowance) -> None:
        self._names, self._allowance = names, allowance
        self._count = 0
        self.first_turns: dict[LayerId | None, CallGroup] = {}  # Of each model's generating loops, one with padding.
        self._spare: tuple[CallGroup, KeptModel] | None = None  # Of the group that was discarded last.

    def offer(self, group: CallGroup, call: ModelCall, call_log: CallLog, evidence: PaddingEvidence) -> None:
        """Make this call the group's sample if it is a better one, or note why the group can have none."""
        if group.note_numbers(call.leaves) and group.sample is not None:
            group.sample.stale = True
        if group.obstacle is None and _is_better_sample(tuple(evidence.axes), group.sample):
            try:
                _check_can_rerun(call_log, evidence, call.returned)
                group.sample, group.sample_work = self._sample(call, evidence, group), call_log.forward()
            except CannotRerun as error:
                group.obstacle = str(error)
            except UserCodeError as error:
                group.obstacle = f"it could not be copied ({error})"

    def discard(self, group: CallGroup) -> None:
        """Every generating loop opens such a group again, so a small model's copy is kept for the next."""
        if group.sample is None:
            return
        self._spare = (group, group.sample.model) if group.sample.model.small else None
        if group.model not in self.first_turns and any(map(is_padded, group.sample.axes)):
            self.first_turns[group.model] = group
        else:
            self._allowance.left += group.sample.size
            self._count, group.sample = self._count - 1, None

    def close(self) -> None:
        self._spare = None

    def _kept_model(self, call: ModelCall, group: CallGroup) -> KeptModel:
        if self._spare is not None:
            (earlier, model), self._spare = self._spare, None
            if earlier.signature == group.signature and model.is_of(call.module):
                return model
        return KeptModel(call.module, self._names)

    def _sample(self, call: ModelCall, evidence: PaddingEvidence, group: CallGroup) -> Sample:
        old = group.sample
        if old is None:
            self._count += 1
            if self._count > _MOST_SAMPLES:
                raise CannotRerun(f"only {_MOST_SAMPLES} kinds of call are sampled")
        else:
            self._allowance.left += old.size
        axes, values = tuple(evidence.axes), [leaf.value for leaf in call.leaves]
        options, row = layouts(call.leaves, evidence, group.varying), source_row(axes)
        with user_code():  # Copying runs the user's own __copy__ and the like.
            arguments, whole, size = copy_arguments(call.arguments, values, options[0], row, self._allowance)
            model = old.model if old else self._kept_model(call, group)
        return Sample(
            model, call.modes, arguments, call.positional, axes, options if whole else options[:1], row, whole, size
        )


def _is_better_sample(axes: tuple[SequenceAxis, ...], sample: Sample | None) -> bool:
    """A batch with padding shows what padding looks like, and one of several rows which axis has the rows."""

    def worth(axes: tuple[SequenceAxis, ...]) -> tuple[int, bool, bool]:
        padded = sum(axis.lengths is not None and min(axis.lengths) < axis.width for axis in axes)
        return padded, axes[0].rows > 1, axes[0].width > 3

    return sample is None or (worth(axes), sample.stale) > (worth(sample.axes), False)


def _check_can_rerun(call_log: CallLog, evidence: PaddingEvidence, whole: bool) -> None:
    if not whole:
        raise CannotRerun("it failed or returned nothing")
    if call_log.holds_backward:
        raise CannotRerun("it runs a backward pass itself")
    if not evidence.anchors:
        raise CannotRerun("its arguments hold no padded batch")
    if len(evidence.axes) > _MOST_SEQUENCES or len({axis.rows for axis in evidence.axes}) > 1:
        raise CannotRerun(f"it takes more than {_MOST_SEQUENCES} sequences, or batches of different sizes")
