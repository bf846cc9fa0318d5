"""The private torch APIs that the profiler relies on, so that a new torch release has one place to break.

Those of the compiler are in ``compiler_internals``.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn.modules import module as _module
from torch.utils import checkpoint as _checkpoint
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.hooks import RemovableHandle

from .frames import frame_variables, stack

_C: Any = torch._C
_PROXY = _C._TorchDispatchModeKey.PROXY

Uninitialized: Any = vars(torch.nn.parameter)["UninitializedTensorMixin"]
Operator: Any = torch._ops.OpOverloadPacket
Overload: Any = torch._ops.OpOverload
HigherOrderOperator: Any = torch._ops.HigherOrderOperator
LeafNode: Any = _C._functions.AccumulateGrad
# Raised through an operator once a checkpoint has recomputed the last tensor that it needs.
RecomputationDone: type[Exception] = _checkpoint._StopRecomputationError
# A checkpoint that is not reentrant runs its function again inside one of these.
Recomputation: type = _checkpoint._recomputation_hook
# It takes the top function mode off its stack, in Python, for as long as that mode handles a call.
LIFTS_MODE = torch.overrides.handle_torch_function.__code__
# Every ``Function.apply`` looks here next, even one that was bound to a name long ago.
FUNCTION_ENTRY = torch.autograd.function._SingleLevelFunction, "apply"
# Every backward pass that Python starts goes through this.
ENGINE_ENTRY = torch.autograd, "_engine_run_backward"
# Every call of a module looks here, unless ``Module.compile`` has bound it. It runs the hooks in these tables.
MODULE_CALL = nn.Module, "_call_impl"
STOCK_MODULE_CALL = getattr(*MODULE_CALL)
# A DataLoader's iterator runs this for each batch, and holds the batch in ``data``.
NEXT_BATCH = torch.utils.data.dataloader._BaseDataLoaderIter.__next__.__code__
GLOBAL_HOOKS: tuple[dict[int, Any], ...] = tuple(
    getattr(_module, f"_global_{kind}_hooks") for kind in ("forward_pre", "forward", "backward_pre", "backward")
)

functions_off: Callable[[], Any] = _C.DisableTorchFunction
in_functorch: Callable[[], bool] = _C._are_functorch_transforms_active
current_node: Callable[[], Any] = _C._current_autograd_node
next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr

# Modes go on and off their stacks directly. ``with mode:`` also sets global flags that change what torch does.
push_dispatch: Callable[[Any], None] = _C._push_on_torch_dispatch_stack
push_function: Callable[[Any], None] = _C._push_on_torch_function_stack
pop_dispatch: Callable[[], Any] = partial(_C._pop_torch_dispatch_stack, None)
pop_function: Callable[[], Any] = _C._pop_torch_function_stack
function_at: Callable[[int], Any] = _C._get_function_stack_at
dispatch_depth: Callable[[], int] = _C._len_torch_dispatch_stack
dispatch_at: Callable[[int], Any] = _C._get_dispatch_stack_at
function_depth: Callable[[], int] = _C._len_torch_function_stack
in_jit_trace: Callable[[], bool] = _C._is_tracing
_infra_mode = _C._get_dispatch_mode


class DispatchMode(TorchDispatchMode):
    """A mode under which nothing is compiled, so it does without the wrapper that would slow every operator."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def tracing() -> bool:
    """Whether calls are being recorded into a graph, by ``jit.trace``, ``export`` or ``make_fx``."""
    return in_jit_trace() or _infra_mode(_PROXY) is not None or torch.compiler._is_compiling_flag


def has_values(tensor: Tensor) -> bool:
    """Meta and fake tensors have only shapes."""
    return not tensor.is_meta and not isinstance(tensor, FakeTensor)


def has_own_operators(tensor: Tensor) -> bool:
    """Whether its class says in Python what each operator does, as jagged, fake and distributed tensors do."""
    return type(tensor) is not Tensor and _C._dispatch_keys(tensor).has(_C.DispatchKey.Python)


def is_readable(tensor: Tensor) -> bool:
    """Whether it is a dense array in memory, which can be read without running any code of a subclass's."""
    if has_own_operators(tensor):
        return False
    dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
    return dense and _C._has_storage(tensor) and not _C._functorch.is_functorch_wrapped_tensor(tensor)


def has_elements(tensor: Tensor) -> bool:
    """It asks nothing of a subclass, and takes one to have some."""
    return type(tensor) is not Tensor or tensor.numel() > 0


def is_sharded(tensor: Any) -> bool:
    """Whether it is a ``DTensor`` whose shape is that of all ranks' parts together."""
    return type(tensor).__name__ == "DTensor" and not all(part.is_replicate() for part in tensor.placements)


def row_shapes(tensor: Any) -> list[tuple[int, ...]] | None:
    """The shape of each row of a nested tensor, without touching its values. None if it has no real offsets."""
    if tensor.layout is not torch.jagged:
        return [tuple(shape) for shape in tensor._nested_tensor_size().tolist()] if tensor.size(0) else []
    if not has_values(tensor._offsets):
        return None
    lengths = tensor._offsets.cpu().diff() if tensor._lengths is None else tensor._lengths
    shape, ragged = tuple(tensor._values.shape), tensor._ragged_idx - 1
    return [(*shape[:ragged], length, *shape[ragged + 1 :]) for length in lengths.tolist()]


def is_top_dispatch(mode: object) -> bool:
    depth = dispatch_depth()
    return depth > 0 and dispatch_at(depth - 1) is mode


def dispatch_modes() -> list[Any]:
    return [dispatch_at(index) for index in range(dispatch_depth())]


def in_recomputation() -> bool:
    """Whether a checkpoint that is not reentrant is running its function again."""
    hooks = _C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and getattr(hooks[0], "__qualname__", "").startswith("_recomputation_hook.")


def in_selective_recomputation() -> bool:
    """Whether a selective checkpoint is answering some operators from what it saved, without running them."""
    return any(isinstance(mode, _checkpoint._CachedTorchDispatchMode) for mode in dispatch_modes())


def function_modes() -> list[Any]:
    return [function_at(index) for index in range(function_depth())]


def remove_mode(mode: object) -> bool:
    """Take a mode of either kind off its stack, leaving those above it, and say whether it was there."""
    if isinstance(mode, TorchDispatchMode):
        modes, pop, push = dispatch_modes(), pop_dispatch, push_dispatch
    else:
        modes, pop, push = function_modes(), pop_function, push_function
    for index, found in enumerate(modes):
        if found is mode:
            for _ in modes[index:]:
                pop()
            for other in modes[index + 1 :]:
                push(other)
            return True
    return False


def drop_stale_dispatch_keys() -> None:
    """For the end of a block that puts back the keys it found, if the last dispatch mode was removed inside it.

    torch would otherwise look for a mode at the next operator, and fail an assertion.
    """
    if not dispatch_depth():
        for key in (_C.DispatchKey.Python, _C.DispatchKey.PythonTLSSnapshot):
            _C._dispatch_tls_set_dispatch_key_included(key, False)


class unobserved:
    """A block for the profiler's own tensor work, which no mode may see, the user's included.

    Dispatch to subclasses stays on. One that wraps other tensors, as a jagged tensor does, has no memory of its own,
    and a kernel that was handed it would crash.
    """

    __slots__ = ("_functions", "_modes")

    def __enter__(self) -> None:
        self._modes = []
        while dispatch_depth():
            self._modes.append(pop_dispatch())
        self._functions = functions_off()
        self._functions.__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._functions.__exit__(None, None, None)
        while self._modes:
            push_dispatch(self._modes.pop())


@contextmanager
def taken_away(modes: Iterable[Any], hooks: Iterable[RemovableHandle]) -> Iterator[None]:
    """Do without these modes and hooks for a while, then put each back in its place among the others."""
    functions, dispatches = function_modes(), dispatch_modes()
    tables: list[tuple[Any, int]] = [(handle.hooks_dict_ref(), handle.id) for handle in hooks]
    before = [(table, dict(table)) for table, _ in tables]
    try:
        for mode in modes:
            remove_mode(mode)
        for table, key in tables:
            table.pop(key, None)
        yield
    finally:
        for table, entries in before:
            for key, hook in entries.items():
                table[key] = hook
                table.move_to_end(key)
        for mode in (*functions, *dispatches):
            remove_mode(mode)
            (push_dispatch if isinstance(mode, TorchDispatchMode) else push_function)(mode)


def drop_global_hooks() -> None:
    """For good, so only in a child process."""
    for name, table in vars(_module).items():
        if name.startswith("_global_") and isinstance(table, dict):
            table.clear()


def thread_state() -> tuple[object, ...]:
    """What torch keeps for each thread, as far as it changes what an operator does."""
    keys = _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()
    modes = dispatch_depth(), _C._len_torch_function_stack(), _C._is_torch_function_enabled()
    gradients = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), saved_tensors_hooked(), current_node()
    return *map(repr, keys), modes, gradients, tracing(), in_functorch(), _C._autograd._profiler_enabled()


def call_keywords(frame: FrameType) -> dict[str, Any]:
    """The keywords of the module call that runs its pre-hooks in ``frame``, which global hooks are not given."""
    keywords: dict[str, Any] = frame_variables(frame).get("kwargs", {})
    return keywords


def saved_tensors_hooked() -> bool:
    """Whether tensors saved for backward pass through hooks, as they do under a checkpoint."""
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


def in_function_forward() -> bool:
    """Whether an ``autograd.Function``'s forward is running. Apart from inference mode, nothing else turns this off."""
    return not _C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def mark_constant(function: Callable[..., Any]) -> None:
    """As ``torch.compiler.assume_constant_result`` does, which would import the compiler."""
    vars(function)["_dynamo_marked_constant"] = True


def apply_function(cls: Any) -> Callable[..., Any]:
    """What ``FUNCTION_ENTRY`` gives for this ``autograd.Function`` when nothing stands there."""
    apply: Callable[..., Any] = vars(_C._FunctionBase)["apply"].__get__(None, cls)
    return apply


def function_of(node: Any) -> type | None:
    """The ``autograd.Function`` that made the node, if one did."""
    return getattr(type(node), "_forward_cls", None)


def is_in_backward_of(node: Any) -> bool:
    """Whether the caller is in the ``backward`` of this node's ``autograd.Function``, and not in a hook around it."""
    frames = (frame for frame in stack() if frame.f_code.co_qualname.startswith("BackwardCFunction."))
    return function_of(node) is not None and any(frame_variables(frame).get("self") is node for frame in frames)


def saved_for_backward(node: Any) -> list[Any]:
    """What an ``autograd.Function`` has kept on its node, without unpacking it, which would start a recomputation."""
    saved: list[Any] = []
    with suppress(RuntimeError):  # An earlier backward has freed them.
        saved = [getattr(one, "data", None) for one in getattr(node, "_raw_saved_tensors", ())]
    return [*saved, *getattr(node, "__dict__", {}).values()]


def after_last_node(callback: Callable[[], None]) -> None:
    """For the pass that is running. Callbacks run in the order given."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or itself."""
    base = tensor._base
    return tensor if base is None else base


def version_of(tensor: Tensor) -> int:
    """A number that changes when the tensor is written to."""
    return 0 if tensor.is_inference() else int(tensor._version)


def storage_of(tensor: Tensor) -> int | None:
    """An identity for the tensor's memory, which views and detached copies share."""
    return int(_C._storage_id(tensor)) if _C._has_storage(tensor) else None


def operator_of(target: Any) -> Any:
    """The ``torch.ops`` operator behind an overload, a custom op or a built-in such as ``torch.mm``, or None."""
    target = getattr(target, "_opoverload", target)
    if isinstance(target, Overload):
        return target.overloadpacket
    if isinstance(target, Operator):
        return target
    owner = getattr(target, "__objclass__", None)
    home = str(getattr(owner or target, "__module__", ""))
    if type(target).__name__ in ("builtin_function_or_method", "method_descriptor") and home.startswith("torch"):
        return getattr(torch.ops.aten, target.__name__, None) if not target.__name__.startswith("__") else None
    return None


def operator_name(operator: Any) -> str:
    """Such as "aten.mm"."""
    return str(operator._qualified_op_name).replace("::", ".")


@cache
def argument_names(operator: Any) -> list[list[str]]:
    """The positional parameters of each of the operator's overloads."""
    schemas = (getattr(operator, overload)._schema for overload in operator.overloads())
    return [[argument.name for argument in schema.arguments if not argument.kwarg_only] for schema in schemas]


def parameters_of(overload: Any) -> list[str]:
    return [argument.name for argument in overload._schema.arguments]


def defaults_of(overload: Any) -> dict[str, Any]:
    return {one.name: one.default_value for one in overload._schema.arguments if one.has_default_value()}


def out_arguments(func: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that a function or an overload was given to put its results in."""
    names = [one.name for one in func._schema.arguments if one.is_out] if isinstance(func, Overload) else ["out"]
    return [kwargs[name] for name in names if name in kwargs]


def composite_kernel(overload: Any) -> Callable[..., Any] | None:
    """For an operator that is only ever a sequence of others, a function that runs that sequence."""
    key = _C.DispatchKey.CompositeImplicitAutograd
    if not _C._dispatch_has_kernel(overload.name()):
        return None
    has = _C._dispatch_has_kernel_for_dispatch_key
    if has(overload.name(), key) and not any(has(overload.name(), device) for device in ("CPU", "CUDA", "MPS")):
        return lambda *args, **kwargs: overload._op_dk(key, *args, **kwargs)
    return None


def packed_tensors(value: Any) -> list[Tensor]:
    """The tensors inside a quantised layer's opaque weights, each weight before its bias."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, _C.ScriptObject):
        methods = value._method_names()
        if "unpack" in methods:
            return packed_tensors(value.unpack())
        state = value.__getstate__()[0] if "__getstate__" in methods else ()
        # A recurrent layer's state lists its biases beside the packed products, which hold them again.
        return packed_tensors(state[-1] if state and state[-1] else state)
    return [tensor for item in value for tensor in packed_tensors(item)] if isinstance(value, list | tuple) else []


def packed_weights(module: nn.Module) -> list[Any]:
    """The opaque weights that a quantised module holds itself."""
    names = ("_packed_params", "_packed_weight", "param", "_packed_weight_ih", "_packed_weight_hh")
    if isinstance(module, torch.jit.ScriptModule):
        values = [module._c.getattr(name) for name in names if module._c.hasattr(name)]
    elif vars(module).keys().isdisjoint(names):
        return []
    else:
        values = [vars(module).get(name) for name in names]
    return [value for value in values if type(value) is _C.ScriptObject]


def frozen_nodes(module: torch.jit.ScriptModule, kinds: Iterable[str]) -> list[Any]:
    """The nodes of these kinds in the methods of a frozen module, which unlike any other has no ``training``."""
    if module._c.hasattr("training"):
        return []
    graphs = [module._c._get_method(name).graph for name in module._c._method_names()]
    return [node for graph in graphs for kind in kinds for node in graph.findAllNodes(kind)]


def may_have_weights(module: nn.Module) -> bool:
    """Of its own. A ``DataParallel`` replica holds them as plain tensors, and a quantised layer as opaque objects."""
    hidden = isinstance(module, torch.jit.ScriptModule) or vars(module).get("_is_replica") or packed_weights(module)
    return bool(hidden or module._parameters)


def compiled_target(module: nn.Module) -> nn.Module | None:
    """The model inside a ``torch.compile`` wrapper."""
    return module._modules.get("_orig_mod") if type(module).__name__ == "OptimizedModule" else None


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    """The tables of hooks that a call of this one module, or its backward, runs."""
    names = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
    return [vars(module)[name] for name in names if name in vars(module)]


@contextmanager
def cpu_kernels_replaced(kernels: dict[str, Callable[..., Any]]) -> Iterator[None]:
    """In the block, these functions are the CPU's kernels of the aten operators that they are listed under."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, kernel in kernels.items():
            with suppress(RuntimeError):  # The user has replaced it already.
                library.impl(name, kernel, "CPU")
        yield


def real_convolution(x: Tensor, *settings: Any) -> Tensor:
    """``aten.convolution``, whatever has replaced its kernel."""
    result: Tensor = torch.ops.aten._convolution(x, *settings, False, False, True, True)
    return result


def uncompile(module: nn.Module) -> None:
    """Undo ``module.compile()`` on a copy, whose compiled function would still call the original."""
    vars(module).pop("_compiled_call_impl", None)


def unwrapped(module: nn.Module) -> nn.Module:
    """The model inside wrappers that add no work of their own, and no name."""
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrapped(module.module)
    inner = compiled_target(module)
    return module if inner is None else unwrapped(inner)
