"""Remembers the inner layers that have run before, whose later calls need only be counted and timed."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from ...rules.catalog import COSTS
from ..naming.layers import LayerId
from .state import ModuleCall
from .stock_layers import StockLayer

# Gives the time from now on to a layer, and returns the host's time. A call that ends names its layer and its start.
HandOver = Callable[[LayerId, LayerId | None, float], float]


class CallCount(Protocol):
    calls: int


@dataclass(slots=True, kw_only=True)
class FamiliarCall(ModuleCall):
    """Goes on the stack for every call of its module. It has no arguments, and does not keep the module alive."""

    cls: type
    stock: StockLayer | None
    count: CallCount
    hand_over: HandOver


class FamiliarLayers:
    """The observer adds those whose calls it need not be told of. ``calls`` is by the module's id."""

    def __init__(self) -> None:
        self.calls: dict[int, FamiliarCall] = {}
        self._stock: dict[type, StockLayer | None] = {}
        self._valid_for: tuple[object, object] = (None, None)

    def add(self, call: ModuleCall, count: CallCount, hand_over: HandOver) -> None:
        calls, key = self.calls, id(call.module)
        if call.plain and not call.layer.lazy and key not in calls:
            if (cls := type(call.module)) not in self._stock:
                self._stock[cls] = StockLayer.of(cls)
            module: Any = weakref.proxy(call.module, lambda _: calls.pop(key, None))
            calls[key] = FamiliarCall(
                module,
                call.layer,
                None,
                (),
                {},
                None,
                False,
                True,
                cls=cls,
                stock=self._stock[cls],
                count=count,
                hand_over=hand_over,
            )

    def keep_for(self, books: object) -> None:
        """Forget them all if these are not the books that they were added for, or if the rules have changed."""
        rules = COSTS.derived.get(FamiliarLayers) or COSTS.derived.setdefault(FamiliarLayers, object())
        if self._valid_for[0] is not books or self._valid_for[1] is not rules:
            self._valid_for = books, rules
            self.clear()

    def clear(self) -> None:
        self.calls.clear()
        self._stock.clear()
