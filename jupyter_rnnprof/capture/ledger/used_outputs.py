"""Sees which of a model's outputs the cell goes on to compute with."""

import weakref
from collections.abc import Iterable
from functools import partial

from torch import Tensor

from ...support import torch_internals
from .groups import CallGroup

_FIRST_CALLS = 4


class OutputUses:
    """It fills ``CallGroup.used_outputs``, and keeps no tensor alive."""

    def __init__(self) -> None:
        # The outputs that have not been used yet, by their ids: each with its storage, its group and its place.
        self.waiting: dict[int, tuple[weakref.ref[Tensor], int | None, CallGroup, list[int]]] = {}

    def watch(self, group: CallGroup, outputs: list[Tensor]) -> None:
        if len(group.entries) > _FIRST_CALLS:
            return
        storages, waiting = list(map(torch_internals.storage_of, outputs)), self.waiting
        for tensor, storage in zip(outputs, storages, strict=True):
            places = [place for place, other in enumerate(outputs) if other is tensor]
            if not group.used_outputs.issuperset(places):
                alive = weakref.ref(tensor, partial(waiting.pop, id(tensor)))
                waiting[id(tensor)] = (alive, storage if storages.count(storage) == 1 else None, group, places)

    def see(self, tensors: Iterable[Tensor]) -> None:
        """These are the arguments of a call. No mode sees a property such as ``.data``, so the storage counts too."""
        with torch_internals.functions_off():
            used = {id(tensor): torch_internals.storage_of(tensor) for tensor in tensors}
        for key, (_, storage, group, places) in list(self.waiting.items()):
            if key in used or (storage is not None and storage in used.values()):
                group.used_outputs.update(places)
                self.waiting.pop(key, None)
