"""What ``unpad`` tells a running profile: the groups of rows that it ran a call as, and the time of its check."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

from torch import Tensor

from ..lengths.grouping import RowGroup
from ..support import torch_internals
from ..support.arrays import Ints
from .hooks.call_log import BatchClues, RanGroup
from .hooks.installation import hooks_here
from .padding.model_call import ModelCall


@contextmanager
def left_out_of_times() -> Iterator[None]:
    with ExitStack() as stack:
        for hooks in hooks_here():
            stack.enter_context(hooks.observer.aside())
        yield


class GroupedCall:
    """The operators see only groups, so what they show of the first is restated for the batch, whose ``size`` it is."""

    def __init__(self, call: ModelCall, size: tuple[int, int], lengths: Ints) -> None:
        self._call, self._size, self._lengths = call, size, lengths
        self._logs = [(hooks.stack.call_log, hooks.stack.call_log.clues) for hooks in hooks_here()]
        self._first = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for call_log, clues in self._logs:
            call_log.clues = clues

    @contextmanager
    def group(self, group: RowGroup, values: list[Any]) -> Iterator[None]:
        """``values`` are the leaves of the group's arguments."""
        for call_log, _ in self._logs:
            call_log.clues = BatchClues()
        yield
        for call_log, clues in self._logs:
            rows, lengths = (tuple(each.tolist()) for each in (group.rows, self._lengths[group.rows]))
            call_log.row_groups.append(RanGroup(rows, lengths, group.width, group.skips))
            if self._first:
                with torch_internals.unobserved():
                    self._restate(call_log.clues, clues, group, values)
        self._first = False

    def _restate(self, seen: BatchClues, clues: BatchClues, group: RowGroup, values: list[Any]) -> None:
        (rows, width), few = self._size, len(group.rows)
        clues.shapes |= {(rows, width if size == group.width else size) for count, size in seen.shapes if count == few}
        clues.rows |= {rows for count in seen.rows if count == few}
        pairs = zip(values, (leaf.value for leaf in self._call.leaves), strict=True)
        tensors = [(part, whole) for part, whole in pairs if isinstance(part, Tensor)]
        storages = {torch_internals.storage_of(part): torch_internals.storage_of(whole) for part, whole in tensors}
        sizes = {part.numel(): whole.numel() for part, whole in tensors}
        clues.embeddings |= {
            one._replace(storage=storages.get(one.storage, one.storage), size=sizes.get(one.size, one.size))
            for one in seen.embeddings
        }
