"""``unpad(model)``: the model skips its padding, with the same results at the real positions."""

from types import MethodType
from typing import Any, TypeVar

import torch
from torch import nn

from ..support import torch_internals
from ..support.errors import InputError
from .unpadder import Unpadder, tell
from .wrapping import BENEATH, UNPADDER, forward_for

ModelT = TypeVar("ModelT", bound=nn.Module)

_PICKLE_VERSION = 1


def unpad(model: ModelT, undo: bool = False) -> ModelT:
    """Make ``model`` skip the padding of its batches, and return it. ``undo=True`` reverses that.

    The change is in place, and leaves parameters and ``state_dict`` as they were. Outputs at real positions, losses and
    gradients stay the same to rounding. Where a check does not show that, the model runs as before and says why.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"unpad() takes a torch.nn.Module, not {type(model).__name__}. Pass the model itself.")
    if not isinstance(undo, bool):
        raise InputError(f"undo={undo!r} is neither True nor False. unpad() takes one model at a time.")
    inner = torch_internals.unwrapped(model)
    if undo:
        _remove(inner)
    elif reason := obstacle(inner):
        tell(inner, f"runs as before, because {reason}")
    elif type(inner).forward is nn.Module.forward or "lightning" in type(inner).forward.__module__.split(".")[0]:
        raise InputError(f"{type(inner).__name__} has no forward of its own. Pass unpad() the model inside it.")
    elif vars(inner).get(UNPADDER) is None:
        install(inner, Unpadder())
    return model


def obstacle(model: nn.Module) -> str:
    """Why no call of the model can be unpadded, or "" if some may be."""
    if isinstance(model, torch.jit.ScriptModule):
        return "it is compiled with TorchScript"
    return "a recurrent layer on its own is given no lengths" if isinstance(model, nn.RNNBase) else ""


def install(model: nn.Module, unpadder: Unpadder | None) -> None:
    own = vars(model)
    if BENEATH not in own:
        own[BENEATH] = own.get("forward")
        own.update({name: MethodType(method, model) for name, method in _methods(type(model)).items()})
    own[UNPADDER] = unpadder


def _remove(model: nn.Module) -> None:
    """If other code has wrapped ``forward`` since, its wrapper stays, and its calls pass through."""
    own = vars(model)
    own.pop(UNPADDER, None)
    if _is_ours(model, "forward"):
        for name in [name for name in own if _is_ours(model, name)]:
            del own[name]
        if (beneath := own.pop(BENEATH)) is not None:
            own["forward"] = beneath


def _replicate_for_data_parallel(model: nn.Module) -> nn.Module:
    """A replica lasts for one call, so it runs as before."""
    tell(model, "runs as before under DataParallel. Use DistributedDataParallel")
    replica: nn.Module = type(model)._replicate_for_data_parallel(model)
    _remove(replica)
    return replica


def _reduce_ex(model: nn.Module, protocol: int) -> tuple[Any, ...]:
    """Serves ``pickle``, ``copy.copy`` and ``copy.deepcopy``. A copy is checked anew."""
    state = {name: value for name, value in model.__getstate__().items() if not _is_ours(model, name)}
    return restore, (_PICKLE_VERSION, type(model), state.pop(UNPADDER, None) is not None), state


def restore(version: int, kind: type[nn.Module], unpadded: bool) -> nn.Module:
    """A model that has yet to be given its state. Pickles name this function: it must never move."""
    if version > _PICKLE_VERSION:
        raise InputError("This unpadded model was saved by a newer jupyter_rnnprof. Upgrade the package to load it.")
    model = kind.__new__(kind)
    install(model, Unpadder() if unpadded else None)
    return model


def _methods(kind: Any) -> dict[str, Any]:
    return {
        "forward": forward_for(kind),
        "_replicate_for_data_parallel": _replicate_for_data_parallel,
        "__reduce_ex__": _reduce_ex,
    }


def _is_ours(model: nn.Module, name: str) -> bool:
    return getattr(vars(model).get(name), "__func__", None) in _methods(type(model)).values()
