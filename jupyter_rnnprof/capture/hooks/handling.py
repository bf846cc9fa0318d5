"""Decides, once for each function and operator, how closely a call of it has to be watched."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from torch.nn import functional

from ...rules import catalog, heavy, losses
from ...rules.catalog import COSTS
from ...rules.registry import Rule, is_built_in
from ...speedup.kernel import packed_rnn
from ...support import torch_internals

_aten = torch.ops.aten
RECURRENT = {_aten.lstm: "LSTM", _aten.gru: "GRU", _aten.rnn_tanh: "RNN_TANH", _aten.rnn_relu: "RNN_RELU"}
PADDING = (_aten._pack_padded_sequence, _aten._pad_packed_sequence, _aten.pad_sequence)
_BACKWARD = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_METADATA = ("__get__", "size", "numel", "stride", "is_floating_point", "__len__")


class Handling(Enum):
    METADATA = auto()  # Reads a property.
    LIGHT = auto()  # Holds no product, and runs unwatched.
    CLAIMED = auto()  # Has a rule, and runs unwatched.
    WATCHED = auto()  # May hold products: its operators are counted one by one.
    UNCOUNTED = auto()
    BACKWARD = auto()
    PADDING = auto()  # Packs, unpacks or pads.
    EMBEDDING = auto()
    ACCELERATED = auto()
    ATTENTION = auto()
    RANGE = auto()  # Opens or closes a named range, as a DataLoader does around each batch.
    DIM = auto()  # The first thing that torch's attention layers ask of their input.


@dataclass(frozen=True, slots=True)
class CallPlan:
    handling: Handling
    operator: Any = None
    rule: Rule | None = None


_SPECIAL = {
    torch.Tensor.dim: Handling.DIM,
    functional.embedding: Handling.EMBEDDING,
    functional.multi_head_attention_forward: Handling.ATTENTION,
    packed_rnn: Handling.ACCELERATED,
    **{getattr(torch.Tensor, name).__get__: Handling.LIGHT for name in ("T", "mT")},  # They give a new tensor.
    **dict.fromkeys(_BACKWARD, Handling.BACKWARD),
}


def plan_function(func: Any) -> CallPlan:
    """For a call from Python. Cached in ``COSTS.derived``."""
    plan = COSTS.derived[func] = _plan_function(func)
    return plan


def _plan_function(func: Any) -> CallPlan:
    name = str(getattr(func, "__name__", ""))
    if func in _SPECIAL:
        return CallPlan(_SPECIAL[func])
    if name in _METADATA:
        return CallPlan(Handling.METADATA)
    if isinstance(func, torch_internals.HigherOrderOperator):
        return CallPlan(Handling.CLAIMED if func in COSTS.rules else Handling.UNCOUNTED, func, COSTS.rules.get(func))
    if (fused := losses.FUNCTIONS.get(func)) is not None:
        return CallPlan(Handling.CLAIMED, fused, COSTS.rules[fused])
    operator = torch_internals.operator_of(func)
    if operator in PADDING:
        return CallPlan(Handling.PADDING, operator)
    if name.startswith("_record_function_"):
        return CallPlan(Handling.RANGE)
    rule, customised = (
        None if operator is None else COSTS.for_operator(operator),
        catalog.users_changed_torch_operators(),
    )
    # An in-place call is counted below autograd, before its operand's history is replaced.
    if rule and not name.endswith("_") and not (customised and is_built_in(rule) and operator not in RECURRENT):
        return CallPlan(Handling.CLAIMED, operator, rule)
    if operator is not None:
        risky = heavy.may_be_heavy(torch_internals.operator_name(operator))
    else:
        home = str(getattr(getattr(func, "__objclass__", func), "__module__", None) or "torch")
        risky = home.partition(".")[0] != "torch" or heavy.sounds_heavy(name)
    return CallPlan(Handling.WATCHED if risky or customised else Handling.LIGHT)


def plan_operator(overload: Any) -> CallPlan:
    """For an operator that reaches the dispatcher; WATCHED means that it is to be taken apart."""
    plan = COSTS.derived[overload, "operator"] = _plan_operator(overload)
    return plan


def _plan_operator(overload: Any) -> CallPlan:
    operator = torch_internals.operator_of(overload)
    if operator is None:
        return CallPlan(Handling.UNCOUNTED, overload)
    if rule := COSTS.for_operator(operator):
        return CallPlan(Handling.CLAIMED, operator, rule)
    if operator in PADDING:
        return CallPlan(Handling.PADDING, operator)
    if not heavy.may_be_heavy(torch_internals.operator_name(operator)):
        return CallPlan(Handling.LIGHT)
    # Under inference_mode, composites such as einsum arrive whole.
    kernel = torch_internals.composite_kernel(overload)
    return CallPlan(Handling.UNCOUNTED, operator) if kernel is None else CallPlan(Handling.WATCHED, operator, kernel)


def class_rule(cls: type) -> Rule | None:
    if cls not in COSTS.derived:
        COSTS.derived[cls] = COSTS.for_class(cls)
    rule: Rule | None = COSTS.derived[cls]
    return rule
