"""An independent count of MACs, which shares no code with the package and knows nothing of layers' arithmetic.

It switches every fused kernel off, so that torch spells out recurrent layers and attention as plain products, and adds
up the products that then run. Useful MACs come from really running each row alone.
"""

from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# Where each primitive takes its two factors.
FIRST_FACTOR = {"mm": 0, "bmm": 0, "mv": 0, "dot": 0, "vdot": 0, "addmm": 1, "baddbmm": 1, "addbmm": 1, "addmv": 1}
# A product with a vector has outer products for gradients, which autograd spells as multiplications.
VECTOR_NODES = ("MvBackward", "AddmvBackward", "DotBackward", "VdotBackward")
FUSED = ("rnn", "lstm", "gru", "attention", "transformer", "linear", "matmul", "conv", "einsum")


@dataclass
class Count:
    """MACs by the dotted path of the innermost module that was running, with "" for the model itself."""

    forward: Counter = field(default_factory=Counter)
    backward: Counter = field(default_factory=Counter)

    def __add__(self, other):
        return Count(self.forward + other.forward, self.backward + other.backward)


def primitive_macs(name, args, result):
    if name in FIRST_FACTOR:
        left, right = args[FIRST_FACTOR[name] :][:2]
        return left.numel() * (right.size(-1) if right.dim() > 1 else 1)
    if name == "_grouped_mm":  # Each row of the left meets one of the right's matrices, or part of its only one.
        return args[0].numel() * args[1].size(-1)
    if name in ("convolution", "_convolution"):
        source, kernel, transposed = args[0], args[1], args[6]
        return (source if transposed else result).numel() * kernel[0].numel()
    if name == "convolution_backward":
        gradient, source, kernel, transposed, wanted = *args[:3], args[7], args[10]
        return sum(wanted[:2]) * (source if transposed else gradient).numel() * kernel[0].numel()
    if any(word in name for word in FUSED) and not name.startswith(("upsample", "_convert")):
        raise AssertionError(f"The oracle cannot see inside {name}.")
    return 0


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.count = Count()
        self.running = [""]
        self.owners = {}  # The module that made each product's autograd node, by the node's number.

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        name = operator.overloadpacket.__name__.removesuffix("_")
        macs = primitive_macs(name, args, result)
        node = torch._C._current_autograd_node()
        if node is not None:
            if name == "mul" and node.name().startswith(VECTOR_NODES):
                macs = result.numel()
            if macs:
                self.count.backward[self.owners.get(node._sequence_nr(), "")] += macs
        elif macs:
            self.count.forward[self.running[-1]] += macs
            self.owners.setdefault(torch.autograd._get_sequence_nr() - 1, self.running[-1])
        return result


@contextmanager
def fused_kernels_off():
    onednn, fast_path = torch.backends.mkldnn.enabled, torch.backends.mha.get_fastpath_enabled()
    torch.backends.mkldnn.enabled = False
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with sdpa_kernel(SDPBackend.MATH), torch.jit.optimized_execution(False):
            yield
    finally:
        torch.backends.mkldnn.enabled = onednn
        torch.backends.mha.set_fastpath_enabled(fast_path)


def count(model, step):
    """The products of ``step()``, which calls ``model`` and may run backward."""
    paths = {id(module): path for path, module in model.named_modules()}
    products = Products()

    def enter(module, args):
        products.running.append(paths.get(id(module), products.running[-1]))

    def leave(module, args, result):
        products.running.pop()

    hooks = torch.nn.modules.module
    with (
        hooks.register_module_forward_pre_hook(enter),
        hooks.register_module_forward_hook(leave),
        fused_kernels_off(),
        products,
    ):
        step()
    return products.count


def count_alone(model, step, rows):
    """The sum over ``step(row)`` for each row, which is a batch of one with no padding."""
    return sum((count(model, lambda row=row: step(row)) for row in rows), Count())


def tensors_in(result):
    return [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]


def backward_from(result):
    """Send a gradient back from every tensor in a model's result that can take one, and return the result."""
    losses = [tensor.square().sum() for tensor in tensors_in(result) if tensor.requires_grad]
    if losses:
        sum(losses).backward()
    return result
