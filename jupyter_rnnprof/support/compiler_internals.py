"""The private APIs of ``torch.compile`` that the profiler relies on. Importing this does not import it."""

import importlib
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any

import torch

from .frames import frame_variables, stack

_EVAL_FRAME = "torch._dynamo.eval_frame"
_HIGHER_ORDER = ("torch._higher_order_ops.", "torch.nn.attention.flex_attention")

# torch.compile(module) asks this, to warn of global hooks.
GLOBAL_HOOK_CHECK = torch.nn.modules.module, "_has_any_global_hook"


def call_start() -> tuple[Any, str]:
    """A function that a compiled callable calls as it begins, before it fixes the dispatch keys for the whole call."""
    return importlib.import_module(_EVAL_FRAME), "_is_skip_guard_eval_unsafe_stance"


def compiler_switch() -> tuple[Any, str]:
    """The function that it calls next, with its compiler, and again with the one before however it ends."""
    return importlib.import_module(_EVAL_FRAME), "_maybe_set_eval_frame"


def is_forced_eager() -> bool:
    return bool(importlib.import_module(_EVAL_FRAME)._stance.stance == "force_eager")


def is_compiler(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == _EVAL_FRAME


def is_compiled_call(frame: FrameType) -> bool:
    return frame.f_code.co_name == "compile_wrapper"


@dataclass(frozen=True)
class CompiledCall:
    """What a call of a compiled callable is for."""

    required: bool  # torch compiles it for its own ends, and it is wrong or fails if it runs eagerly.
    torchs_own: bool  # It is nothing but one of torch's higher-order operators, or the making of a mask for one.
    operator: str | None  # That operator.
    attention: tuple[Any, ...] | None = None  # For flex_attention, the first five arguments of its operator.

    @classmethod
    def of(cls, frame: FrameType) -> "CompiledCall":
        variables = frame_variables(frame)
        if variables["self"].export:
            return cls(True, False, None)
        function = inspect.unwrap(variables["fn"])
        args, kwargs = variables["args"], variables["kwargs"]
        while isinstance(function, partial):
            args, kwargs = (*function.args, *args), {**function.keywords, **kwargs}
            function = function.func
        home, name = str(getattr(function, "__module__", "")), str(getattr(function, "__name__", ""))
        required = frame.f_back is not None and frame.f_back.f_globals.get("__name__", "").startswith(_HIGHER_ORDER)
        if not home.startswith(_HIGHER_ORDER):
            return cls(required, False, name if required else None)
        operator = None if name.endswith("_mask") else home.rpartition(".")[2]
        countable = name in ("flex_attention", "_flex_attention_hop_wrapper") and "result" in frame.f_code.co_varnames
        return cls(required, True, operator, _attention_inputs(args, kwargs) if countable else None)


def _attention_inputs(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    given = {**dict(zip(("query", "key", "value", "score_mod", "block_mask"), args, strict=False)), **kwargs}
    mask = given.get("block_mask")
    blocks = mask if isinstance(mask, tuple) else (getattr(mask, "kv_indices", None),)
    return given.get("query"), given.get("key"), given.get("value"), None, blocks


def result_of(frame: FrameType) -> Any:
    """What a compiled call that is ending will return; None if it failed."""
    return frame_variables(frame).get("result")


def recomputations() -> Iterator[tuple[Any, str]]:
    """For each checkpoint whose forward is running, the object and attribute that hold what backward will call."""
    for frame in _checkpoint_frames():
        variables = frame_variables(frame)
        if frame.f_code.co_name == "forward" and "run_function" in variables:
            yield variables["ctx"], "run_function"
        elif frame.f_code.co_name == "checkpoint" and (paused := getattr(variables.get("gen"), "gi_frame", None)):
            yield frame_variables(paused)["new_frame"], "recompute_fn"


def is_recomputing() -> bool:
    return any(frame.f_code.co_name in ("backward", "recompute_fn") for frame in _checkpoint_frames())


def _checkpoint_frames() -> Iterator[FrameType]:
    return (frame for frame in stack() if frame.f_globals.get("__name__") == "torch.utils.checkpoint")


def excuse_from_compiling() -> None:
    """From torch 2.13, a call with ``fullgraph=True`` raises if it compiled nothing, unless the count is off."""
    set_count = getattr(torch._C._dynamo.eval_frame, "set_fullgraph_compiled_frame_count", None)
    if set_count is not None:
        set_count(-1)


def compiled_work(function_class: type) -> str | None:
    """For the ``autograd.Function`` of a higher-order operator or a compiled graph, what to call its work."""
    home = function_class.__module__
    if home.startswith(_HIGHER_ORDER):
        return home.rpartition(".")[2]
    return "compiled code" if home.startswith("torch._functorch._aot_autograd") else None
