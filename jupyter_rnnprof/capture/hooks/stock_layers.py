"""Runs torch's simplest layers with both modes off. Each makes one call, and passing that through a mode is dear."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from ...rules import products
from ...support.torch_internals import (
    dispatch_at,
    dispatch_depth,
    function_at,
    function_depth,
    in_functorch,
    pop_dispatch,
    pop_function,
    push_dispatch,
    push_function,
)
from .handling import CallPlan, Handling, plan_function
from .modes import FunctionMode
from .state import Args

_FUNCTIONS = {
    nn.Linear: "linear",
    nn.Dropout: "dropout",
    nn.LayerNorm: "layer_norm",
    nn.RMSNorm: "rms_norm",
    nn.ReLU: "relu",
    nn.GELU: "gelu",
    nn.SiLU: "silu",
}
_FUNCTIONAL, _WEIGHTS = vars(functional), (nn.Parameter, type(None))


@dataclass(frozen=True, slots=True)
class StockLayer:
    """A class whose ``forward`` only calls the function of this name, for as long as neither is replaced."""

    forward: Callable[..., Any]
    name: str
    function: Callable[..., Any]
    product: CallPlan | None

    @staticmethod
    def of(cls: type[nn.Module]) -> "StockLayer | None":
        name = _FUNCTIONS.get(cls)
        if name is None or not (_is_written_in(cls.forward, cls.__module__) and _is_stock(_FUNCTIONAL[name])):
            return None
        plan = plan_function(_FUNCTIONAL[name])
        if plan.handling is not Handling.LIGHT and plan.rule is not products.linear:
            return None
        return StockLayer(cls.forward, name, _FUNCTIONAL[name], plan if plan.rule else None)

    def run(self, mode: FunctionMode, module: nn.Module, args: Args) -> Any:
        """The layer is on the call stack."""
        __tracebackhide__ = True
        state, operators, own = mode.state, mode.operators, module.__dict__
        if (
            "forward" in own
            or type(module).forward is not self.forward
            or _FUNCTIONAL[self.name] is not self.function
            or state.following
            or state.provenance is not None
            or state.unattached is not None
            or dispatch_depth() != 1
            or function_depth() != 1
            or dispatch_at(0) is not operators
            or function_at(0) is not mode
        ):
            return module.forward(*args)
        try:
            pop_function()
            if self.product is None or (operands := self._operands(mode, own["_parameters"], args)):
                try:
                    pop_dispatch()
                    output = self.forward(module, *args)
                    if self.product is not None:
                        mode.listener.count_linear(operands, output)
                    return output
                finally:
                    push_dispatch(operators)
        finally:
            push_function(mode)
        return module.forward(*args)

    def _operands(self, mode: FunctionMode, weights: dict[str, Any], args: Args) -> Args | None:
        """Those of a linear layer's call, if it is a plain one."""
        if len(args) != 1 or type(args[0]) is not Tensor or in_functorch() or self.product is None:
            return None
        operands = args[0], weights.get("weight"), weights.get("bias", False)
        return operands if type(operands[2]) in _WEIGHTS and mode.listener.is_plain(self.product, operands) else None


def _is_stock(function: Any) -> bool:
    return _is_written_in(function, functional.__name__) or type(function) is type(len)


def _is_written_in(function: Any, module: str) -> bool:
    """A wrapper can take on a function's name and module, but not its globals."""
    return bool(getattr(function, "__globals__", {}).get("__name__") == module)
