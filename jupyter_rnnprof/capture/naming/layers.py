"""Which layer a module or a weight is."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from ...rules.recurrent import gate_flops
from ...rules.work import Work
from ...support import torch_internals
from ...support.torch_internals import unwrapped
from . import frozen
from .variables import ModelsInScope

_HOLDERS = ("ParameterList", "ParameterDict")
_STORAGE_FOR_WEIGHTS = ("_packed_params", "_all_weight_values")
_TABLES = ("Embedding", "EmbeddingBag")


@dataclass(eq=False, slots=True)
class LayerId:
    """What stays the same about a layer. It holds neither the module nor its weights."""

    name: str
    kind: str
    parent: "LayerId | None" = None
    parameters: int = 0
    leaf: bool = True
    cell: bool = False
    scripted: bool = False
    lazy: bool = False  # Its weights do not exist until its first call.
    device: torch.device | None = None  # Of its first weight, or of the first inside it.
    learnt_widths: frozenset[int] = frozenset()  # Of its parameters that may be sequences, as learnt queries are.
    gates: tuple[int, int] | None = None  # For a recurrent layer: one position's MACs and DeepSpeed extras.


class LayerNames:
    """Names each module on first sight, from the variable that holds it or the model that it is part of."""

    def __init__(self, namespace: Mapping[str, Any] | None = None, home: int | None = None) -> None:
        self.namespace, self._home = namespace, home
        self._modules: dict[int, tuple[weakref.ref[nn.Module], LayerId]] = {}
        self._taken: dict[str, tuple[weakref.ref[nn.Module] | None, LayerId]] = {}
        # A weak reference to each storage keeps its address from being used for another.
        self._weights: dict[Any, tuple[Any, list[LayerId]]] = {}
        self._frozen: dict[Any, tuple[Any, int, int]] = {}  # Likewise, with a position's MACs and DeepSpeed extras.
        self._frozen_types: set[torch.dtype] = set()
        self._sought_frozen = False

    def known(self, module: nn.Module) -> LayerId | None:
        entry = self._modules.get(id(module))
        return entry[1] if entry is not None and entry[0]() is module else None

    def layer_ids(self) -> list[LayerId]:
        return [layer_id for _, layer_id in self._taken.values()]

    def modules(self) -> dict[LayerId, nn.Module]:
        """The user's own, and not their copies, if they are still alive."""
        alive = ((layer_id, reference()) for reference, layer_id in self._taken.values() if reference is not None)
        return {layer_id: module for layer_id, module in alive if module is not None}

    def meet(self, module: nn.Module, caller: LayerId | None) -> LayerId:
        """Name a module that ``known`` does not know, with the whole model around it."""
        kind = _kind(module)
        fallback = f"{caller.name}.{kind}" if caller else kind
        trivial = not module._modules and not module._parameters
        if trivial and caller is not None and caller.kind == kind and self._taken[caller.name][0] is None:
            fallback = caller.name  # Wrappers of one class around each other, as stacked decorators make.
        # Such as nn.ReLU()(x), a new object at every call.
        if trivial and self._taken.get(fallback, (True,))[0] is None:
            return self._taken[fallback][1]
        scope = ModelsInScope(self.namespace, self._home)
        if not self._adopt(scope, lambda part: part is module, but=module):
            if trivial:
                return self.stand_in(fallback, kind, caller)
            self._add(module, fallback, caller, set(), _part_names(scope))
        layer_id = self.known(module)
        assert layer_id is not None
        return layer_id

    def stand_in(self, name: str, kind: str, parent: LayerId | None = None) -> LayerId:
        """A layer with no lasting module behind it."""
        if name not in self._taken:
            self._taken[name] = (None, LayerId(name, kind, parent))
        return self._taken[name][1]

    def label(self, module: nn.Module, layer_id: LayerId) -> None:
        """Give a copy of a module, and its weights, the original's identity."""
        self._modules[id(module)] = (weakref.ref(module), layer_id)
        self._index_weights(module, layer_id)

    def __getstate__(self) -> list[tuple[bool, LayerId]]:
        """Another process gets the layers alone, and labels the modules that reach it."""
        return [(holder is None, layer_id) for holder, layer_id in self._taken.values()]

    def __setstate__(self, layers: list[tuple[bool, LayerId]]) -> None:
        LayerNames.__init__(self)
        dead = weakref.ref(nn.Module())
        self._taken = {layer_id.name: (None if stand_in else dead, layer_id) for stand_in, layer_id in layers}

    def refresh(self, module: nn.Module, layer_id: LayerId) -> None:
        """Read a lazy module's weights, now that they exist."""
        layer_id.kind = _kind(module)
        self._describe(module, layer_id)

    def owner(self, weights: Sequence[Any], current: LayerId | None, look_up: bool) -> LayerId | None:
        """The layer that holds the first of these operands to be a weight, preferring the one that is running."""
        for weight in weights:
            if isinstance(weight, tuple):
                return common_layer([self.owner((part,), current, look_up) for part in weight])
            key = _key(weight)
            if key not in self._weights and current is None and _may_be_weight(weight):
                self._adopt(ModelsInScope(self.namespace, self._home), partial(_holds, key))
                self._weights.setdefault(key, (_pin(weight), []))
            # A product that reads an embedding's table is a tied head, not the embedding.
            owners = [one for one in self._weights.get(key, (None, ()))[1] if look_up or one.kind not in _TABLES]
            owners = [one.parent or one if one.kind in _HOLDERS else one for one in owners]
            if owners:
                return current if current in owners else owners[0]
        return None

    def frozen_gate_flops(self, work: Work, current: LayerId | None) -> int:
        """What the DeepSpeed convention adds to a product, if it is the recurrent one of a frozen layer."""
        if current is None and not self._sought_frozen:  # No hook announces a method that is called directly.
            self._sought_frozen = True
            for _, model in ModelsInScope(self.namespace, self._home).named:
                for part in model.modules() if hasattr(model, "_modules") else ():
                    self._index_frozen(part)
        found = self._frozen.get(_key(work.weights[0])) if self._frozen and work.weights else None
        return 0 if found is None else work.macs // found[1] * found[2]

    def hides_frozen(self, work: Work) -> bool:
        """Whether the product may read a frozen weight's copy in another type, as autocast makes."""
        return (
            bool(self._frozen_types and work.weights)
            and getattr(work.weights[0], "dtype", None) not in self._frozen_types
        )

    def _index_frozen(self, module: nn.Module) -> None:
        for weight, flops in frozen.recurrent_weights(module) if isinstance(module, torch.jit.ScriptModule) else ():
            self._frozen[_key(weight)] = (_pin(weight), weight.numel(), flops)
            self._frozen_types.add(weight.dtype)

    def _adopt(self, scope: ModelsInScope, wanted: Callable[[nn.Module], bool], but: nn.Module | None = None) -> bool:
        """Name the largest model in scope that has a wanted part. ``but`` is passed over unless the user names it."""
        models: dict[int, tuple[str | None, nn.Module]] = {}
        for name, model in (*scope.named, *((None, model) for model in scope.all)):
            if hasattr(model, "_modules") and (name is not None or unwrapped(model) is not but):
                models.setdefault(id(model), (name, unwrapped(model)))
        holders = [(name, model) for name, model in models.values() if any(map(wanted, model.modules()))]
        if holders:
            name, model = max(holders, key=lambda holder: sum(1 for _ in holder[1].modules()))
            self._add(model, name or _kind(model), None, set(), {} if name else _part_names(scope))
        return bool(holders)

    def _add(
        self, module: nn.Module, name: str, parent: LayerId | None, again: set[int], part_names: Mapping[int, str]
    ) -> LayerId:
        """``again`` collects the modules visited, so that a known model is searched once for parts added since."""
        module = unwrapped(module)
        if id(module) in part_names:
            name, part_names = part_names[id(module)], {}
        layer_id = self.known(module)
        if layer_id is None:
            layer_id = self._claim(name, module, parent)
            self._modules[id(module)] = (weakref.ref(module), layer_id)
            self._describe(module, layer_id)
        if id(module) not in again:
            again.add(id(module))
            for key, child in _children(module):
                inner = self._add(child, f"{layer_id.name}.{key}", layer_id, again, part_names)
                layer_id.leaf, layer_id.device = False, layer_id.device or inner.device
        return layer_id

    def _claim(self, name: str, module: nn.Module, parent: LayerId | None) -> LayerId:
        """A model that is built again under the same name, after the last one died, continues its line."""
        kind, unique, number = _kind(module), name, 1
        while unique in self._taken:
            holder, layer_id = self._taken[unique]
            if holder is not None and holder() is None and layer_id.kind == kind:
                break
            number += 1
            unique = f"{name}#{number}"
        else:
            layer_id = LayerId(unique, kind, parent)
        self._taken[unique] = (weakref.ref(module), layer_id)
        return layer_id

    def _describe(self, module: nn.Module, layer_id: LayerId) -> None:
        own = dict(module.named_parameters(recurse=False))
        layer_id.lazy = any(isinstance(weight, torch_internals.Uninitialized) for weight in own.values())
        layer_id.scripted = isinstance(module, torch.jit.ScriptModule)
        layer_id.cell = layer_id.kind in ("RNNCell", "GRUCell", "LSTMCell") or isinstance(module, nn.RNNCellBase)
        if layer_id.lazy:
            return
        unpacked = [tensor for packed in _packed(module) for tensor in torch_internals.packed_tensors(packed)]
        tensors = [*own.values(), *unpacked]
        layer_id.parameters = sum(tensor.numel() for tensor in tensors)
        layer_id.device = tensors[0].device if tensors else None
        free = (tensor for name, tensor in own.items() if "weight" not in name)
        layer_id.learnt_widths = frozenset(size for tensor in free for size in tensor.shape[:-1] if size > 1)
        layer_id.gates = _gates(own) if layer_id.scripted or isinstance(module, nn.RNNBase) else None
        self._index_weights(module, layer_id)
        self._index_frozen(module)

    def _index_weights(self, module: nn.Module, layer_id: LayerId) -> None:
        for weight in _own_weights(module):
            key = _key(weight)
            if key is not None:
                owners = (self._weights.get(key) or self._weights.setdefault(key, (_pin(weight), [])))[1]
                if layer_id not in owners:
                    owners.append(layer_id)


def _part_names(scope: ModelsInScope) -> dict[int, str]:
    """In a model that no variable holds, as a library's wrapper, the parts that the user has names for keep them."""
    return {id(unwrapped(part)): name for name, part in reversed(scope.named_outside) if hasattr(part, "_modules")}


def _holds(key: Any, module: nn.Module) -> bool:
    return any(_key(weight) == key for weight in _own_weights(module))


def _kind(module: nn.Module) -> str:
    return str(module.original_name) if isinstance(module, torch.jit.ScriptModule) else type(module).__name__


def _children(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    return ((key, child) for key, child in module.named_children() if key not in _STORAGE_FOR_WEIGHTS)


def _packed(module: nn.Module) -> list[Any]:
    """A quantised layer keeps its weights in private submodules, which are not layers."""
    found = torch_internals.packed_weights(module)
    for key in _STORAGE_FOR_WEIGHTS:
        if key in module._modules and (storage := module._modules[key]) is not None:
            found += [packed for part in storage.modules() for packed in torch_internals.packed_weights(part)]
    return found


def _own_weights(module: nn.Module) -> list[Any]:
    tensors = [one for _, one in (*module._parameters.items(), *module._buffers.items()) if one is not None]
    return [tensor for tensor in tensors if not isinstance(tensor, torch_internals.Uninitialized)] + _packed(module)


def _key(weight: Any) -> Any:
    if isinstance(weight, Tensor):
        storage = None if weight.is_nested else torch_internals.storage_of(weight)
        return None if storage is None else (storage, weight.storage_offset())
    return hash(weight) if isinstance(weight, torch.ScriptObject) else None


def _pin(weight: Any) -> Any:
    return StorageWeakRef(weight.untyped_storage()) if isinstance(weight, Tensor) else None


def _may_be_weight(operand: Any) -> bool:
    if not isinstance(operand, Tensor):
        return isinstance(operand, torch.ScriptObject)
    base = torch_internals.base_of(operand)
    return _key(operand) is not None and (isinstance(base, nn.Parameter) or (base.is_leaf and base.requires_grad))


def common_layer(layers: list[LayerId | None]) -> LayerId | None:
    """The innermost layer that is, or holds, all of these."""
    lines = []
    for layer in layers:
        line = []
        while layer is not None:
            line.append(layer)
            layer = layer.parent
        lines.append(line)
    return next((layer for layer in lines[0] if all(layer in line for line in lines)), None)


def _gates(weights: dict[str, nn.Parameter]) -> tuple[int, int] | None:
    macs = extra = 0
    for name, weight in weights.items():
        if name.startswith(("weight_ih", "weight_hh", "weight_hr")) and weight.dim() == 2:
            macs += weight.numel()
        if name.startswith("weight_hh") and weight.dim() == 2:
            hidden = weights.get(name.replace("hh", "hr"), weight).size(1)
            if weight.size(0) in (hidden, 3 * hidden, 4 * hidden):
                extra += gate_flops(weight.size(0), hidden, name.replace("weight", "bias") in weights)
    return (macs, extra) if macs and extra else None
