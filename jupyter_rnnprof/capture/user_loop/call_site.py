"""Reads the loop in which the user's code calls the model: its variables, and the sizes that it has written in."""

import ast
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from ...rerun.axes import SequenceAxis
from ...results.loop import PaddedGroup, root_of
from . import source
from .cutting import padded_groups
from .fields import fields_of, has_rows
from .scope import Scope, is_a, keyed


class CallSite:
    """The innermost of the user's frames, as the model has just returned to it."""

    def __init__(self, scope: Scope) -> None:
        self.frame = scope.users[0]
        nodes, variables = source.around(self.frame), scope.visible_in(self.frame)
        region = next((node for node in reversed(nodes) if isinstance(node, ast.For | ast.While)), nodes[0])
        statements = [node for node in nodes if isinstance(node, ast.stmt)]
        line = statements[-1].lineno if statements else 0
        names = source.names_in(region)
        stores = [name for name in names if isinstance(name.ctx, ast.Store)]
        # What is assigned only from the call on holds the last step's value, or the last run's.
        stale = {name.id for name in stores} - {name.id for name in stores if name.lineno < line}
        current = [name for name in dict.fromkeys(name.id for name in names) if name in variables.keys() - stale]
        self._read_later = {name.id for name in names if name.lineno >= line}
        # Cutting a variable that the loop does not set anew would cut the next step's batch too.
        self._lasting = set() if region is nodes[0] else set(current) - {name.id for name in stores}
        self.fields = fields_of((name, variables[name]) for name in current if name not in self._lasting)
        held = (variables[name] for name in self._lasting & self._read_later)
        parts = (part for value in held for part in (value, *dict(keyed(value)).values()))
        self._lasting_sizes = {size for part in parts if type(part) is Tensor and has_rows(part) for size in part.shape}

    def padded(self, axes: Sequence[SequenceAxis]) -> tuple[PaddedGroup, ...]:
        """The variables to cut just before the call."""
        if axes[0].width in self._lasting_sizes:
            return ()
        groups = padded_groups(
            [replace(one, can_assign=one.can_assign or not self._is_read(one.path)) for one in self.fields], axes
        )
        if not all(any(self._is_read(path) for path in group.tensors) for group in groups):
            return ()
        return tuple(
            replace(group, tensors={path: axis for path, axis in group.tensors.items() if self._is_read(path)})
            for group in groups
        )

    def _is_read(self, path: str) -> bool:
        return root_of(path) in self._read_later


def sizes_written(scope: Scope) -> set[int]:
    """The numbers by which the loop's own lines make or reshape tensors."""
    sizes = set()
    for frame in scope.users:
        loops, variables = source.loops_around(frame), scope.visible_in(frame)
        if loops or frame.f_code.co_name != "<module>":
            body = getattr(loops[0], "body", loops[:1]) if loops else source.around(frame)[:1]
            values = (scope.value_of(node, variables) for node in source.sizes_in(body))
            sizes |= {value for value in values if type(value) is int and value > 1}
        if loops:
            break
    return sizes


def reads_batch_size(scope: Scope) -> bool:
    """Whether the running code asks some loader for it."""
    for frame in scope.users:
        variables = scope.visible_in(frame)
        nodes = (one for one in ast.walk(source.around(frame)[0]) if isinstance(one, ast.Attribute))
        if any(one.attr == "batch_size" and is_a(scope.value_of(one.value, variables), "DataLoader") for one in nodes):
            return True
    return False
