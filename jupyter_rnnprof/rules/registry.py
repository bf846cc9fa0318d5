"""The tables of rules, built-in and users' alike."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar

import torch
from torch import nn

from ..support import torch_internals
from ..support.errors import InputError

_BUILT_IN = f"{__package__}."

Rule = Callable[..., Any]
RuleT = TypeVar("RuleT", bound=Rule)


class RuleTable:
    """Rules by layer class or operator."""

    def __init__(self) -> None:
        self.rules: dict[Any, Rule] = {}
        self.derived: dict[Any, Any] = {}  # A cache for whatever is worked out from the rules; any change empties it.
        self.late: dict[str, Rule] = {}  # By name, for operators that torch defines only once they are imported.

    def for_operator(self, operator: Any) -> Rule | None:
        if operator not in self.rules and (rule := self.late.get(torch_internals.operator_name(operator))):
            self.rules[operator] = rule
        return self.rules.get(operator)

    def for_class(self, cls: type) -> Rule | None:
        """The rule of the class, or of its nearest base class that has one."""
        return next((self.rules[base] for base in cls.__mro__ if base in self.rules), None)


COSTS = RuleTable()
RECORDERS = RuleTable()


def register_rule(
    target: Any, *, replace: bool = False, kind: Literal["cost", "record"] = "cost"
) -> Callable[[RuleT], RuleT]:
    """Decorate a function that gives the cost of a layer class, a tuple of classes, or an operator.

    The rule is called as ``rule(layer_or_operator, inputs, output)`` after each call, with keyword arguments put in
    their places in ``inputs``. It returns the forward MACs, a pair of forward and backward MACs, or None if it cannot
    tell. A layer's rule covers everything inside the layer, and its subclasses.

    A second rule for a target needs ``replace=True``, unless it is the same function defined again.
    With ``kind="record"`` the function says what a recording stores for the layer instead.
    """
    if kind not in ("cost", "record"):
        raise InputError(f'kind={kind!r} is not a kind of rule. Choose "cost" or "record".')
    table = COSTS if kind == "cost" else RECORDERS
    keys = [_key(one) for one in (target if isinstance(target, tuple) and target else (target,))]

    def register(rule: RuleT) -> RuleT:
        if not callable(rule):
            raise InputError(f"A rule is a function, and {rule!r} is not one.")
        for key in keys:
            if key in table.rules and not replace and not _defined_again(table.rules[key], rule):
                name = key.__name__ if isinstance(key, type) else torch_internals.operator_name(key)
                raise InputError(f"{name} already has a rule. Pass replace=True to use this one instead.")
        table.rules.update(dict.fromkeys(keys, rule))
        table.derived.clear()
        return rule

    return register


def operators(names: str, namespace: str = "aten") -> Callable[[RuleT], RuleT]:
    """Register a built-in rule for those of the named operators that this build of torch has."""
    space = getattr(torch.ops, namespace)
    found = tuple(getattr(space, name) for name in names.split() if hasattr(space, name))
    return register_rule(found) if found else lambda rule: rule


def late_operators(names: str, namespace: str) -> Callable[[RuleT], RuleT]:
    """Likewise for operators that do not exist yet, and whose module is slow to import."""

    def register(rule: RuleT) -> RuleT:
        COSTS.late.update({f"{namespace}.{name}": rule for name in names.split()})
        return rule

    return register


def is_built_in(rule: Rule) -> bool:
    return str(getattr(rule, "__module__", "")).startswith(_BUILT_IN)


def _key(target: Any) -> Any:
    if isinstance(target, type) and issubclass(target, nn.Module):
        return target
    if isinstance(target, nn.Module):
        raise InputError(f"A rule is for a class, not one layer. Pass {type(target).__name__} itself.")
    operator = torch_internals.operator_of(target)
    if operator is None:
        raise InputError(f"{target!r} cannot have a rule. Pass an nn.Module class or an operator from torch.ops.")
    return operator


def _defined_again(old: Any, new: Any) -> bool:
    """Whether ``new`` is what running the definition of ``old`` again gives, as when a cell is rerun."""
    if old is new:
        return True
    if not (hasattr(old, "__code__") and hasattr(new, "__code__")):
        return False
    if (old.__module__, old.__qualname__) != (new.__module__, new.__qualname__):
        return False
    if "<" not in new.__qualname__ and old.__code__.co_filename != new.__code__.co_filename:
        return True  # An edited cell is a new file.
    cells = zip(old.__closure__ or (), new.__closure__ or (), strict=False)
    return old.__code__ == new.__code__ and all(a.cell_contents is b.cell_contents for a, b in cells)
