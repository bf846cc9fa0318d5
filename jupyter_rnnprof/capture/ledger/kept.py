"""What a closed ledger keeps for re-runs alone: the models, their batches, and the recurrent layers' tensors."""

from collections.abc import Iterator

from .ledger import Ledger


def kept_for_reruns(ledger: Ledger) -> Iterator[object]:
    """All that a forked child must take from its own memory, as a copy of it would be too large, or another thing."""
    yield ledger.names
    yield from ledger.names.layer_ids()
    for group in (*ledger.groups.values(), *ledger.first_turns):
        yield from filter(None, (group, group.sample))
    for logged in ledger.recurrent.layers.values():
        yield from logged.layer.weights
        for call in logged.layer.calls:
            if call.values is not None:
                yield from (call.values, *(call.state or ()))


def drop_kept(ledger: Ledger) -> None:
    """The counts stay."""
    for group in ledger.sampled():
        group.sample = None
    ledger.recurrent.layers.clear()
