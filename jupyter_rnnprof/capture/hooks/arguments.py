"""Reads the arguments of a call, in whichever form the call was made."""

import inspect
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from ...rules import catalog
from ...rules.work import Work
from ...support import torch_internals
from .call_log import BatchClues, LookUp
from .handling import RECURRENT, CallPlan, Handling
from .state import Args, Kwargs

_aten = torch.ops.aten
_BY_MODE = {mode: operator for operator, mode in RECURRENT.items()}


def as_operator(plan: CallPlan, args: Args, kwargs: Kwargs) -> tuple[Any, Args]:
    """The operator that a counted call amounts to, and that operator's arguments."""
    if plan.handling is Handling.ACCELERATED:
        return _BY_MODE[args[0]], args[1:]
    if plan.handling is Handling.EMBEDDING:
        ids, table = args[:2]
        index = kwargs.get("padding_idx")
        return _aten.embedding, (table, ids, -1 if index is None else index % max(len(table), 1))
    return plan.operator, catalog.in_order(plan.operator, args, kwargs) if kwargs else args


def operands(inputs: Args) -> list[Tensor]:
    found = []
    for value in inputs:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += [item for item in value if isinstance(item, Tensor)]
    return found


@cache
def name_of(operator: Any) -> str:
    return (
        torch_internals.operator_name(operator)
        if isinstance(operator, torch_internals.Operator)
        else str(operator.name())
    )


@cache
def is_look_up(operator: Any) -> bool:
    return "embedding" in name_of(operator)


def ran_before_saving(operator: Any) -> bool:
    """Whether the operator saves its results for backward, so that a checkpoint stops it only after its work."""
    endings = ("_cell", "scaled_dot_product_attention", "flex_attention", "_batch_chunked", "_varlen_attn")
    return operator in RECURRENT or name_of(operator).endswith(endings)


def note_clues(clues: BatchClues, operator: Any, inputs: Args, work: Work) -> None:
    if work.rows is not None:
        clues.rows.add(work.rows)
        for width in work.widths:
            clues.shapes.add((work.rows, width))
    elif operator is _aten.embedding and not inputs[1].is_nested:
        index = inputs[2] if len(inputs) > 2 and inputs[2] is not None else -1
        words = len(inputs[0]) if isinstance(inputs[0], Tensor) else 0
        clues.embeddings.add(LookUp(torch_internals.storage_of(inputs[1]), inputs[1].numel(), index, words))


def note_attention(clues: BatchClues, args: Args) -> None:
    """``multi_head_attention_forward`` is always given time-major queries and keys."""
    for tensor in args[:2]:
        if tensor.dim() == 3 and not tensor.is_nested:
            clues.rows.add(tensor.size(1))
            clues.shapes.add((tensor.size(1), tensor.size(0)))


def parameter_names(module: nn.Module) -> tuple[str, ...]:
    """The names of the positional parameters of its ``forward``."""
    if isinstance(module, torch.jit.ScriptModule):
        schema = getattr(module.forward, "schema", None)
        return tuple(argument.name for argument in schema.arguments[1:]) if schema else ()
    return _signature(type(module).forward)[0]


@cache
def _signature(forward: Any) -> tuple[tuple[str, ...], Kwargs]:
    try:
        parameters = list(inspect.signature(forward).parameters.values())[1:]
    except (TypeError, ValueError):
        return (), {}
    named = [one for one in parameters if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)]
    return tuple(one.name for one in named), {one.name: one.default for one in named if one.default is not one.empty}


def positional(module: nn.Module, args: Args, kwargs: Kwargs) -> Args:
    """A module's arguments with keywords in their positions, then any other keywords in the order given."""
    names, defaults = _signature(type(module).forward)
    last = max((index + 1 for index, name in enumerate(names) if name in kwargs), default=0)
    filled = (kwargs.get(name, defaults.get(name)) for name in names[len(args) : last])
    return (*args, *filled, *(value for name, value in kwargs.items() if name not in names))
