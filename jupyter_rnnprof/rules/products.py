"""Matrix products and linear layers."""

from itertools import zip_longest
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from ..support import torch_internals
from .registry import operators
from .work import Extent, Grid, Work, product

_SPARSE = {torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc}


def _are_dense(left: Tensor, right: Tensor) -> bool:
    """What a sparse product costs depends on its values and on the kernel."""
    return left.layout not in _SPARSE and right.layout not in _SPARSE


@operators("linear mkldnn_linear")
def linear(_: Any, inputs: tuple[Any, ...], output: Tensor) -> Work | None:
    x, weight = inputs[:2]
    if not _are_dense(x, weight):
        return None
    features = weight.size(-1)
    return product(output.numel() * features, x, weight, x.numel() // features if features else None)


@operators("mm bmm mv dot vdot matmul linalg_matmul _int_mm _scaled_mm _scaled_mm_v2")
@operators("matmul", "quantized")
def matmul(_: Any, inputs: tuple[Any, ...], output: Tensor) -> Work | None:
    return _matmul(inputs[0], inputs[1], output)


@operators("addmm addmm_ baddbmm baddbmm_ addmv addmv_ _addmm_activation")
def add_matmul(_: Any, inputs: tuple[Any, ...], output: Tensor) -> Work | None:
    left, right = _factors(inputs)
    return _matmul(left, right, output)


@operators("addbmm addbmm_")
def summed_products(_: Any, inputs: tuple[Any, ...], output: Tensor) -> Work:
    left, right = _factors(inputs)
    return product(left.numel() * right.size(-1), left, right)


@operators("addr addr_")
def rank_one_update(_: Any, inputs: tuple[Any, ...], output: Tensor) -> Work:
    return product(output.numel(), *_factors(inputs))


def _factors(inputs: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
    if len(inputs) == 3:
        return inputs[1], inputs[2]
    # The old signatures put the scalars beta and alpha among the tensors.
    *_, left, right = (value for value in inputs if isinstance(value, Tensor))
    return left, right


def _matmul(left: Tensor, right: Tensor, output: Tensor) -> Work | None:
    if not _are_dense(left, right):
        return None
    if right.is_nested:
        return _row_by_row(left, right)
    inner = right.size(-2 if right.dim() > 1 else 0)
    base = torch_internals.base_of(right)
    extent: Extent = None
    # An input of one row may be a leaf that needs a gradient too, but it has an axis for the rows.
    weight = isinstance(base, nn.Parameter) or (base.is_leaf and base.requires_grad and base.dim() < 3)
    if inner and (weight and prod(right.shape[:-2]) == 1):
        extent = left.numel() // inner
    elif left.dim() > 1 and right.dim() > 1 and output.numel() and not left.is_nested:
        extent = _grid(left.size(-2), inner, right.size(-1), output.numel())
    return product(output.numel() * inner, left, right, extent)


def _grid(height: int, inner: int, width: int, outputs: int) -> Grid:
    """Of a product of two activations, as in attention, where one size is a head's and a lone query is no size."""
    sizes = (height, inner, width) if (height == 1) == (width == 1) else (height * width, inner)
    return Grid(outputs // (height * width), sizes, 1)


def _row_by_row(left: Tensor, right: Tensor) -> Work | None:
    """A dense operand gives each row a matrix of its own, or shares one among them."""
    rights = torch_internals.row_shapes(right)
    if rights is None:
        return None
    if left.is_nested:
        lefts = torch_internals.row_shapes(left) or []
    else:
        lefts = [tuple(left.shape[1:] if left.dim() == right.dim() else left.shape)] * len(rights)
    macs = 0
    for a, b in zip(lefts, rights, strict=True):
        stacked = zip_longest(a[-3::-1], b[-3::-1], fillvalue=1)
        macs += prod(max(sizes) if all(sizes) else 0 for sizes in stacked) * prod(a[-2:]) * b[-1]
    return product(macs, left, right)


@operators("_grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2")
def grouped(_: Any, inputs: tuple[Any, ...], output: Tensor) -> Work:
    left, right = inputs[:2]
    # Two matrices are split along their shared axis; otherwise each output element takes a whole row.
    split = left.dim() == right.dim() == 2
    macs = left.numel() * right.size(-1) if split else output.numel() * left.size(-1)
    return product(macs, left, right, Grid(left.size(0), ()) if (left.dim(), right.dim()) == (2, 3) else None)


@operators(
    "_weight_int4pack_mm _weight_int4pack_mm_for_cpu _weight_int4pack_mm_with_scales_and_zeros _weight_int8pack_mm"
    " _dyn_quant_matmul_4bit _mixed_dtypes_linear fbgemm_linear_int8_weight fbgemm_linear_fp16_weight"
    " fbgemm_linear_int8_weight_fp32_activation fbgemm_linear_fp16_weight_fp32_activation"
)
@operators(
    "linear linear_relu linear_leaky_relu linear_tanh linear_dynamic linear_relu_dynamic linear_dynamic_fp16"
    " linear_relu_dynamic_fp16 linear_dynamic_fp16_unpacked_weight",
    "quantized",
)
@operators("linear linear_dynamic", "_quantized")
@operators("qlinear_pointwise linear_dynamic_fp16 linear_relu_dynamic_fp16", "onednn")
@operators("_linear_pointwise", "mkldnn")
@operators("_mkl_linear", "mkl")
def opaque_linear(_: Any, inputs: tuple[Any, ...], output: Tensor) -> Work:
    """The weight is packed in a form of its own, so the sizes come from the input and output."""
    features = inputs[0].size(-1)
    return Work(output.numel() * features, (), inputs[1:2], inputs[0].numel() // max(features, 1))


@operators("bilinear")
def bilinear(_: Any, inputs: tuple[Any, ...], output: Tensor) -> Work:
    """For each output feature, the first input meets the weight, and the result meets the second input."""
    first, second, weight = inputs[:3]
    return _bilinear(first, weight, second, prod(first.shape[:-1]))


@operators("_trilinear")
def trilinear(_: Any, inputs: tuple[Any, ...], output: Tensor) -> Work | None:
    first, weight, second = inputs[:3]
    is_bilinear = [list(axes) for axes in inputs[3:7]] == [[1, 3], [0], [1, 2], [2, 3]]
    return _bilinear(first, weight, second, first.size(0)) if is_bilinear else None


def _bilinear(first: Tensor, weight: Tensor, second: Tensor, positions: int) -> Work:
    wide, narrow = positions * weight.numel(), positions * weight.size(0) * weight.size(2)
    gradients = ((wide, (first,)), (wide, (weight,)), (narrow, (first, weight)), (narrow, (second,)))
    return Work(wide + narrow, gradients, (weight,), positions)


@operators("embedding embedding_bag _embedding_bag _embedding_bag_forward_only")
@operators("embedding_byte embedding_4bit", "quantized")
def embedding(_: Any, inputs: tuple[Any, ...], output: Any) -> Work:
    """A look-up counts nothing, whatever the shape of its indices."""
    return Work(0, None, inputs[:1])
