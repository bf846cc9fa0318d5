"""Tells batches that had no padding from those whose padding nothing revealed."""

from dataclasses import replace

from ..capture.ledger.groups import CallGroup
from ..capture.naming.layers import LayerId
from ..capture.padding.claims import Axes
from ..rerun.axes import SequenceAxis


def explain_unpadded(groups: list[CallGroup], fills: dict[LayerId, dict[str, tuple[int, Axes]]]) -> None:
    """Where a constant tail showed the padding of some batches, like batches with no such tail had no padding."""
    for group in groups:
        if group.model is None or group.sample is None or any(entry.edges is None for entry in group.entries):
            continue
        siblings = (other for other in groups if other.model is group.model and other is not group)
        like = next(
            (
                s.entries[0].axes[0]
                for s in siblings
                if s.signature[0] == group.signature[0] and s.entries[0].axes[0].from_tail
            ),
            None,
        )
        pad_ids = {fill for fill, _ in fills.get(group.model, {}).values()}
        if like is not None and not any(pad_ids & (entry.edges or set()) for entry in group.entries):
            group.entries = [replace(entry, axes=(_full(entry.axes[0], like),)) for entry in group.entries]
            group.sample.axes = (_full(group.sample.axes[0], like),)


def _full(axis: SequenceAxis, like: SequenceAxis) -> SequenceAxis:
    return replace(axis, lengths=(axis.width,) * axis.rows, source=like.source, side=like.side)
