"""The registry with the built-in rules loaded, and the way to apply a rule."""

import operator as _operator
from functools import cache
from typing import Any

from ..support import torch_internals
from . import attention, convolution, losses, products, recurrent  # noqa: F401 (importing them registers their rules)
from .registry import COSTS, Rule, is_built_in, register_rule
from .work import Work

__all__ = ["COSTS", "as_work", "in_order", "register_rule", "users_changed_torch_operators"]


def as_work(answer: Any, operands: list[Any]) -> Work | None:
    """A rule's answer in full form. ``operands`` are the tensors that its backward cost is for."""
    if answer is None or isinstance(answer, Work):
        return answer
    counts = [_whole(part) for part in (answer if isinstance(answer, tuple) else (answer,))]
    if len(counts) not in (1, 2):
        raise TypeError(f"it returned {len(counts)} values, not MACs or a pair of forward and backward MACs")
    return Work(counts[0], ((counts[1], operands),) if len(counts) == 2 else None, operands)


def _whole(count: Any) -> int:
    macs = int(count) if isinstance(count, float) and count.is_integer() else _operator.index(count)
    if macs < 0:
        raise ValueError(f"it returned {macs} MACs")
    return macs


def in_order(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """An operator's arguments with keywords in their positions, and None for any that is skipped."""
    rest = [kwargs.get(name) for name in _keywords_in_order(operator, len(args), *kwargs)]
    while rest and rest[-1] is None:
        rest.pop()
    return (*args, *rest)


@cache
def _keywords_in_order(operator: Any, positional: int, *keywords: str) -> tuple[str, ...]:
    # Python spells an operator's first argument "input" where its schema says "self".
    spelt = {"self": "input"} if "input" in keywords and "self" not in keywords else {}
    overloads = [
        tuple(spelt.get(n, n) for n in names[positional:]) for names in torch_internals.argument_names(operator)
    ]
    return max(overloads, key=lambda names: sum(name in keywords for name in names))


def users_changed_torch_operators() -> bool:
    """Whether a user's rule covers one of torch's own operators, which may then run inside any function."""
    rules: dict[Any, Rule] = COSTS.rules
    return any(
        not isinstance(key, type) and not is_built_in(rule) and torch_internals.operator_name(key).startswith("aten.")
        for key, rule in rules.items()
    )
