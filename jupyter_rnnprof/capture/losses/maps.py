"""Carries the numbers of a tensor's positions through an operator. One that is not understood ends the trail."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..hooks.state import Args, Kwargs
from .outputs import OutputPositions

_MOST_PLACES = 1 << 20
_COPIES = "to type type_as float double half bfloat16 contiguous clone detach cpu dropout log_sigmoid softplus gelu"
_RESHAPES = "view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze"
_TRANSPOSES = "transpose t T mT permute movedim moveaxis swapaxes swapdims narrow"
_INDEXING = ("getitem", "masked_select")
_SYNONYMS = {"rsub": "sub", "subtract": "sub", "multiply": "mul", "truediv": "div", "rdiv": "div", "rpow": "pow"}
_LOGARITHMS = ("log", "log2", "log1p", "log_softmax", "log_sigmoid")


class Target(NamedTuple):
    places: Tensor
    values: Tensor  # A copy of its first feature at each.
    one_feature: bool


class PositionMap(NamedTuple):
    """``places`` broadcasts to the tensor. A position that has been masked holds the complement of its number."""

    output: OutputPositions
    places: Tensor
    whole: bool = True  # Every position is there, on the axes that it began on, and nothing was added to mask it.
    logarithm: bool = False
    target: Target | None = None  # What it has been compared with, which makes its elements the terms of a loss.
    mask: Tensor | bool | None = None  # Once it has been masked or weighted: whether by 0 and 1 only.

    def masked(self, kept: Tensor) -> "PositionMap":
        """A position stays if any of its features does."""
        places, flags = self.places, kept.bool()
        mask = (kept.dtype is torch.bool or (kept == flags).all()) & (self.mask is None or self.mask)
        return self._replace(mask=mask).at(torch.where(any_feature(flags, places) | (places < 0), places, ~places))

    def at(self, places: Tensor) -> "PositionMap":
        """The strides are kept, since they tell the positions from the rows."""
        return self._replace(places=torch.empty_like(self.places).copy_(places))

    def compared(self, target: Tensor) -> "PositionMap":
        if self.target is not None:
            return self
        target = _aligned(target.detach(), self.places.dim())
        values = target.as_strided(self.places.shape, target.stride())
        return self._replace(target=Target(self.places, values.clone(), values.shape == target.shape), whole=False)

    def without(self, axes: list[int]) -> "PositionMap | None":
        """After a reduction over features."""
        only_features = all(self.places.size(axis) == 1 for axis in axes)
        return self._replace(places=self.places.squeeze(axes)) if only_features else None


Lookup = Callable[[Any], PositionMap | None]


@cache
def name_of(func: Any) -> str:
    """One name for an operator's spellings."""
    name = str(getattr(func, "__name__", ""))
    name = str(getattr(func.__self__, "__name__", "")) if name == "__get__" else name
    if name.startswith("__") and name[3:-2] in ("add", "sub", "mul", "truediv", "pow"):
        name = name[3:]
    return _SYNONYMS.get(name.strip("_"), name.strip("_"))


def argument(args: Args, kwargs: Kwargs, place: int, name: str) -> Any:
    return args[place] if len(args) > place else kwargs.get(name, kwargs.get("axis") if name == "dim" else None)


def any_feature(flags: Tensor, places: Tensor) -> Tensor:
    flags = _aligned(flags.detach(), places.dim()).bool()
    for axis, size in enumerate(places.shape):
        flags = flags.any(axis, keepdim=True) if size == 1 < flags.size(axis) else flags
    return flags


def carried(
    found: PositionMap, func: Any, args: Args, kwargs: Kwargs, output: Tensor, of: Lookup
) -> PositionMap | None:
    """The output's map. ``found`` is that of the first argument that has one."""
    name, first, places = name_of(func), args[0], found.places
    found = found._replace(logarithm=True) if name in _LOGARITHMS else found
    if name in ("masked_fill", "where") or _is_pointwise(name):
        return _combined(found, name, [*args, *kwargs.values()], output, of)
    if of(first) is None:
        return None
    if name in _COPIES.split():
        waited = output.is_cpu and not kwargs.get("non_blocking")
        return found._replace(places=places.to(output.device)) if waited or places.device == output.device else None
    if name in ("softmax", "log_softmax", "normalize", "gather", "take_along_dim"):
        axis = argument(args, kwargs, 2 if name in ("normalize", "take_along_dim") else 1, "dim")
        if not isinstance(axis, int) or places.size(axis) > 1 or not _covers(output, places):
            return None
        index = None if output.shape == first.shape else argument(args, kwargs, 1 + (name == "gather"), "index")
        return found.compared(index) if isinstance(index, Tensor) else found
    if name in _RESHAPES.split():
        spread = places.contiguous().expand(first.shape)
        spread = spread.reshape(output.shape) if first.numel() <= _MOST_PLACES else spread.view(output.shape)
        return _moved(found._replace(whole=found.whole and places.is_contiguous()), spread)
    if name == "index_select" and output.shape == first.shape:  # As unpacking puts the rows back in their order.
        return found.at(func(places, *args[1:])) if places.stride(int(args[1])) == found.output.width else None
    if name in _TRANSPOSES.split():
        return _moved(found, func(places.expand(first.shape), *args[1:], **kwargs))
    return _indexed(found, name, first, argument(args, kwargs, 1, "mask"), output) if name in _INDEXING else None


@cache
def _is_pointwise(name: str) -> bool:
    operator = getattr(torch.ops.aten, name, None) if name.isidentifier() and name not in _COPIES.split() else None
    overloads: list[str] = getattr(operator, "overloads", list)()
    return any(torch.Tag.pointwise in getattr(operator, overload).tags for overload in overloads)


def _combined(found: PositionMap, name: str, values: list[Any], output: Tensor, of: Lookup) -> PositionMap | None:
    found = found._replace(places=_aligned(found.places, output.dim()))
    if not _covers(output, found.places):
        return None
    if name == "masked_fill":
        return None if of(values[0]) is None else found.masked(~_flags_among(values))
    maps = [of(value) for value in values]
    own = [one for one in maps if one is not None and one.output is found.output]
    if len(own) > 1:  # A product is masked where either factor is, and a sum where both are.
        if any(_aligned(one.places, output.dim()).shape != found.places.shape for one in own):
            return None
        places = (torch.minimum if name == "mul" else torch.maximum)(found.places, own[1].places)
        target = next((one.target for one in own if one.target is not None), None)
        return PositionMap(found.output, places, False, any(one.logarithm for one in own), target, False)
    if name == "where":  # As a method, it takes the condition second.
        return found.masked(~_flags_among(values) if maps[-1] is own[0] else _flags_among(values))
    for value, its in zip(values, maps, strict=True):
        if its is own[0] or not isinstance(value, Tensor):
            continue
        if found.mask is not None and (name == "div" or not value.dim()):
            found = found._replace(mask=False)
        if value.dim():
            covers = _covers(_aligned(value, output.dim()), found.places)
            if covers and value.dtype is not torch.bool and (name == "sub" or (name == "mul" and found.logarithm)):
                found = found.compared(value)
            found = found.masked(value) if name == "mul" else found._replace(whole=found.whole and not covers)
    return found


def _flags_among(values: list[Any]) -> Tensor:
    tensors = [value for value in values if isinstance(value, Tensor)]
    return min(tensors, key=lambda tensor: tensor.dtype not in (torch.bool, torch.uint8)).bool()


def _indexed(found: PositionMap, name: str, tensor: Tensor, index: Any, output: Tensor) -> PositionMap | None:
    places, parts = found.places, list(index) if isinstance(index, tuple) else [index]
    if name == "masked_select":
        parts = [index.expand(tensor.shape)]
    if not any(isinstance(part, Tensor | list | range) for part in parts):
        return _moved(found, places.expand(tensor.shape)[index])
    while isinstance(parts[-1], slice) and parts[-1] == slice(None):
        parts.pop()
    # Features that the index leaves alone are not spread out, as they may be a whole vocabulary.
    used = sum(part.dim() if isinstance(part, Tensor) and part.dtype is torch.bool else 1 for part in parts)
    used = tensor.dim() if any(part is ... or part is None for part in parts) else used
    if output.numel() * places.shape[used:].numel() > _MOST_PLACES * tensor.shape[used:].numel():
        return None
    picked = places.expand(*tensor.shape[:used], *places.shape[used:])[tuple(parts)]
    found, last = found._replace(places=picked, whole=False), parts[-1]
    picks_class = used == tensor.dim() and places.size(-1) == 1 and isinstance(last, Tensor)
    return (
        found.compared(last) if picks_class and last.dtype is not torch.bool and last.shape == picked.shape else found
    )


def _moved(found: PositionMap, spread: Tensor) -> PositionMap:
    strides = spread.stride()
    places = spread.as_strided([n if stride else 1 for n, stride in zip(spread.shape, strides, strict=True)], strides)
    return found._replace(places=places, whole=found.whole and places.numel() == found.places.numel())


def _aligned(tensor: Tensor, dims: int) -> Tensor:
    return tensor if tensor.dim() == dims else tensor[(None,) * (dims - tensor.dim())]


def _covers(tensor: Tensor, places: Tensor) -> bool:
    """Whether it has an element for every position."""
    return tensor.dim() == places.dim() and all(n in (1, m) for n, m in zip(places.shape, tensor.shape, strict=True))
