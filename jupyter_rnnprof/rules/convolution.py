"""Convolutions: any number of axes, grouped, dilated, transposed and quantised."""

from math import prod
from typing import Any

from torch import Tensor

from ..support import torch_internals
from .registry import operators
from .work import Grid, Stride, Work, product


def _work(
    x: Tensor, weight: Tensor, output: Tensor, transposed: bool, biased: bool, settings: tuple[Any, ...] = ()
) -> Work:
    """``settings`` are the stride, padding and dilation, as far as they were given."""
    # Each output element takes one slice of the weight; when transposed, each input element gives one.
    source = x if transposed else output
    work = product(source.numel() * prod(weight.shape[1:]), x, weight)
    axes = weight.dim() - 2
    work.rows = x.size(0) if x.dim() > axes + 1 else 1
    work.widths = tuple(x.shape[-axes:])
    sizes = tuple(source.shape[-axes:])
    strides = () if transposed else tuple(_stride(x, weight, settings, axis) for axis in range(-axes, 0))
    if [(width + offset) // stride for width, offset, stride in strides] != list(sizes):
        strides = ()
    work.extent = Grid(work.rows, sizes, axes - 1, strides)
    work.extra_flops = output.numel() if biased else 0
    return work


def _stride(x: Tensor, weight: Tensor, settings: tuple[Any, ...], axis: int) -> Stride:
    values = []
    for place, default in enumerate((1, 0, 1)):
        value = settings[place] if place < len(settings) else None
        value = value[axis % len(value)] if isinstance(value, list | tuple) and value else value
        values.append(value if isinstance(value, int) else default)
    stride, padding, dilation = values
    if "same" in [value for value in settings if isinstance(value, str)]:
        return Stride(x.size(axis), 0, 1)
    return Stride(x.size(axis), 2 * padding - dilation * (weight.size(axis) - 1) - 1 + stride, max(stride, 1))


def _has_bias(inputs: tuple[Any, ...]) -> bool:
    return any(isinstance(value, Tensor) for value in inputs[2:])


@operators("convolution _convolution convolution_overrideable")
def convolution(_: Any, inputs: tuple[Any, ...], output: Tensor) -> Work:
    return _work(inputs[0], inputs[1], output, inputs[6], _has_bias(inputs), inputs[3:6])


@operators(
    "conv1d conv2d conv3d _convolution_mode cudnn_convolution cudnn_convolution_relu cudnn_convolution_add_relu"
    " miopen_convolution miopen_convolution_relu miopen_convolution_add_relu miopen_depthwise_convolution"
    " mkldnn_convolution _mps_convolution _nnpack_spatial_convolution _conv_depthwise2d conv_depthwise3d thnn_conv2d"
    " _slow_conv2d_forward slow_conv3d slow_conv3d_forward slow_conv_dilated2d slow_conv_dilated3d"
)
def plain(_: Any, inputs: tuple[Any, ...], output: Tensor) -> Work:
    return _work(inputs[0], inputs[1], output, False, _has_bias(inputs), inputs[3:6])


@operators(
    "conv_transpose1d conv_transpose2d conv_transpose3d cudnn_convolution_transpose miopen_convolution_transpose"
    " _mps_convolution_transpose slow_conv_transpose2d slow_conv_transpose3d"
)
def transposed(_: Any, inputs: tuple[Any, ...], output: Tensor) -> Work:
    return _work(inputs[0], inputs[1], output, True, _has_bias(inputs))


@operators("conv_tbc")
def time_major(_: Any, inputs: tuple[Any, ...], output: Tensor) -> Work:
    x, weight = inputs[:2]
    work = product(output.numel() * weight.size(0) * weight.size(1), x, weight)
    work.rows, work.widths, work.extra_flops = x.size(1), (x.size(0),), output.numel()
    return work


@operators("convolution_backward")
def convolution_backward(_: Any, inputs: tuple[Any, ...], output: Any) -> Work:
    """Seen only where the forward was not, as inside a custom autograd function."""
    gradient, x, weight = inputs[:3]
    return Work(_work(x, weight, gradient, inputs[7], False).macs * sum(inputs[10][:2]), None, (weight,))


_QUANTISED = "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d".split()  # noqa: SIM905


@operators(
    " ".join(name + end for name in _QUANTISED for end in ("", "_relu", "_dynamic", "_add", "_add_relu")), "quantized"
)
def quantised(operator: Any, inputs: tuple[Any, ...], output: Tensor) -> Work:
    packed = next(value for value in inputs if not isinstance(value, Tensor))
    weight, *bias = torch_internals.packed_tensors(packed)
    if weight.dim() > inputs[0].dim():  # A 1-D weight is stored as a 2-D one of height 1.
        weight = weight.squeeze(2)
    work = _work(inputs[0], weight, output, "transpose" in operator.__name__, bool(bias))
    work.gradients, work.weights = (), (packed,)
    return work
