"""Work that no mode can see is listed, and ordinary custom functions are not."""

import ctypes
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import jupyter_rnnprof as rp
from jupyter_rnnprof.support import torch_internals


def native_copy(source, target):
    """Like an extension's kernel, it is given tensors and calls nothing that a mode sees."""
    with torch_internals.unobserved():
        ctypes.memmove(target.data_ptr(), source.contiguous().data_ptr(), target.nbytes)
    return target


def native_result(x):
    with torch_internals.unobserved():
        return x * 2


def filled_by_rows(x):
    output = torch.empty_like(x)
    for row in range(len(x)):
        output[row] = x[row]
    return output


KERNELS = {
    "numpy": lambda x: torch.from_numpy(x.detach().numpy() * 2) + 1,
    "integers": lambda x: torch.from_numpy(x.int().numpy() * 2).float(),
    "fills a buffer": lambda x: native_copy(x, torch.empty(x.shape)),
    "fills a buffer that is read": lambda x: native_copy(x, x.new_empty(x.shape)).view(x.shape).tanh(),
    "fills a buffer that is scaled": lambda x: native_copy(x, torch.empty(x.shape)).mul_(2),
    "adds into zeros": lambda x: native_copy(x, torch.zeros(x.shape)),
    "allocates its result": native_result,
}
ORDINARY = {
    "identity": lambda x: x.view_as(x),
    "reversal": lambda x: -0.5 * x,
    "zeros": torch.zeros_like,
    "out": lambda x: torch.mul(x, 2, out=torch.empty_like(x)),
    "rows": filled_by_rows,
    "noise": lambda x: x * torch.empty_like(x).bernoulli_(),
    "initialised": lambda x: x * nn.init.uniform_(torch.empty_like(x)),
    "converted": lambda x: torch.empty(x.shape).double().copy_(x).type_as(torch.empty(1)),
    "product": lambda x: torch.einsum("ij,jk->ik", x, torch.eye(3)) @ torch.eye(3),
    "lengths": lambda x: x * sum((x > 0).sum(1).numpy()),
    "scripted": torch.jit.CompilationUnit("def f(x):\n  return torch.empty_like(x).copy_(x) + 1\n").f,
}


def function_of(forward, backward):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return forward(x)

        @staticmethod
        def backward(ctx, gradient):
            return backward(gradient)

    return Custom.apply  # Bound before the profile begins, as libraries do.


def uncounted(function):
    layer = nn.Linear(3, 3)
    with rp.profile() as run:
        function(layer(torch.randn(2, 3))).tanh().sum().backward()
    return run.uncounted


@pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)
def test_a_functions_own_kernel_is_listed_in_whichever_direction_it_runs(kernel):
    assert uncounted(function_of(kernel, torch.neg)) == {"Custom": 1}
    assert uncounted(function_of(torch.neg, kernel)) == {"CustomBackward": 1}


@pytest.mark.parametrize("operators", ORDINARY.values(), ids=ORDINARY)
def test_a_function_made_of_operators_is_not_listed(operators):
    assert uncounted(function_of(operators, operators)) == {}


def test_a_backward_that_returns_what_its_forward_saved_is_not_listed():
    class Precomputed(torch.autograd.Function):
        forward = staticmethod(lambda context, x: context.save_for_backward(2 * x) or x * x)
        backward = staticmethod(lambda context, gradient: context.saved_tensors[0])

    assert uncounted(Precomputed.apply) == {}


@pytest.mark.parametrize("reentrant", [False, True])
def test_only_the_innermost_function_is_listed(reentrant):
    outer = function_of(function_of(native_result, torch.neg), torch.neg)
    assert uncounted(outer) == {"Custom": 1}
    assert uncounted(lambda x: checkpoint(torch.sin, x, use_reentrant=reentrant)) == {}


def test_a_function_that_runs_backward_itself_is_not_listed():
    def backward(gradient):
        x = torch.ones_like(gradient, requires_grad=True)
        with torch.enable_grad():
            x.sin().backward(gradient)
        return x.grad

    assert uncounted(function_of(torch.sin, backward)) == {}


@pytest.mark.usefixtures("own_rules")
def test_a_layers_rule_covers_its_kernel():
    class Fused(nn.Module):
        def forward(self, x):
            return function_of(native_result, native_result)(x)

    rp.register_rule(Fused)(lambda *call: (5, 10))
    assert uncounted(Fused()) == {}


def test_a_triton_launch_is_listed(monkeypatch):
    class JITFunction:
        __name__ = "fused_scan"

        def __getitem__(self, grid):
            return lambda *args, **kwargs: self.run(*args, grid=grid, warmup=False, **kwargs)

        def run(self, *args, grid, warmup, **kwargs):
            return args, grid, kwargs

    monkeypatch.setitem(sys.modules, "triton.runtime.jit", SimpleNamespace(JITFunction=JITFunction))
    kernel, original = JITFunction(), JITFunction.run
    with rp.profile() as run:
        kernel.run(grid=(1,), warmup=True)
        assert kernel[(2,)](3, kernel=4) == ((3,), (2,), {"kernel": 4})
    assert run.uncounted == {"fused_scan (Triton)": 1}
    assert JITFunction.run is original


def test_a_replayed_cuda_graph_is_listed(monkeypatch):
    class CUDAGraph:
        replays = 0

        def replay(self):
            self.replays += 1

    monkeypatch.setattr(torch.cuda, "CUDAGraph", CUDAGraph)
    graph = CUDAGraph()
    with rp.profile() as run:
        graph.replay()
        graph.replay()
    assert (run.uncounted, graph.replays) == ({"CUDAGraph.replay": 2}, 2)
