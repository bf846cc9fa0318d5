"""Takes the chance out of a re-run. A seed would not do: under one, a wider batch gives each position other draws."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..support import torch_internals
from .runner import guard

_UNIFORM = 0.6  # Past the usual rates, so that a comparison with one keeps the value.
_NORMAL = 0.25  # Not 0, which would hide the spread that it multiplies.
_NO_DROPOUT = {"dropout": 0.0, "dropout_p": 0.0}

# What each sampler gives instead, from its arguments by name.
_FIXED: dict[str, Callable[[dict[str, Any]], Any]] = {
    "rand": lambda _: _UNIFORM,
    "uniform": lambda given: given["from"] + _UNIFORM * (given["to"] - given["from"]),
    "randn": lambda _: _NORMAL,
    "normal": lambda given: given["mean"] + _NORMAL * given["std"],
    "exponential": lambda given: 1 / given["lambd"],
    "bernoulli": lambda given: given.get("p", given["self"] > 0.5),  # With its rate as the mask, dropout does nothing.
    "multinomial": lambda given: given["self"].topk(1 if given["replacement"] else given["num_samples"]).indices,
    "randint": lambda given: given.get("low", 0),
    "randperm": lambda given: torch.arange(given["n"]),
}


def random_states() -> object:
    """Of Python's and numpy's generators, whose draws cannot be fixed."""
    _, keys, place, *_ = np.random.get_state()
    return random.getstate(), bytes(keys), place  # type: ignore[arg-type]


class FixedDraws(torch_internals.DispatchMode):
    """Every draw of torch's gives one typical value. A sampler that is not listed stays random."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        guard(func, args, kwargs := kwargs or {})
        if torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
            return func(*args, **kwargs)
        name, names = func.overloadpacket.__name__, torch_internals.parameters_of(func)
        calm = _NO_DROPOUT | ({"train": False, "training": False} if "dropout" in name or "rrelu" in name else {})
        args = [calm.get(key, value) for key, value in zip(names, args, strict=False)]
        kwargs = {key: calm.get(key, value) for key, value in kwargs.items()}
        output = func(*args, **kwargs)
        if fixed := _FIXED.get(name.removesuffix("_").removesuffix("_like")):
            given = torch_internals.defaults_of(func) | dict(zip(names, args, strict=False)) | kwargs
            output.copy_(torch.as_tensor(fixed(given)))
        return output
