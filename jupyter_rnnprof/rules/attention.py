"""Fused attention. A masked or causal product counts in full, like any product with zeros."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from ..support import torch_internals
from .registry import COSTS, late_operators, operators
from .work import Extent, Grid, Work

FLEX = torch.ops.higher_order.flex_attention
_SKIPS_BLOCKS = (
    "flex_attention counts in full, like all masked attention. Once compiled it skips the blocks that its mask leaves "
    "empty, so its kernel may do less work, and less on padding, than is shown."
)


def _work(query: Tensor, key: Tensor, value: Tensor, scores: int) -> Work:
    matching, mixing = scores * query.size(-1), scores * value.size(-1)
    gradients = ((matching, (query,)), (matching, (key,)), (mixing, (query, key)), (mixing, (value,)))
    return Work(matching + mixing, gradients)


@operators(
    "scaled_dot_product_attention _scaled_dot_product_attention_math _scaled_dot_product_attention_math_for_mps"
    " _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu"
    " _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention"
    " _scaled_dot_product_fused_attention_overrideable"
)
def scaled_dot_product(_: Any, inputs: tuple[Any, ...], output: Any) -> Work | None:
    query, key, value = inputs[:3]
    if query.is_nested:
        rows, key_rows = torch_internals.row_shapes(query), torch_internals.row_shapes(key)
        if rows is None or key_rows is None:
            return None
        return _work(query, key, value, sum(prod(q[:-1]) * k[-2] for q, k in zip(rows, key_rows, strict=True)))
    queries, keys = query.shape, key.shape
    matrices = prod(stacked := queries[:-2])
    if stacked != keys[:-2]:  # With grouped queries the key has fewer heads; any other difference is a broadcast.
        axes = zip((1,) * len(keys) + stacked, (1,) * len(queries) + keys[:-2], strict=True)
        matrices = prod(max(pair) if all(pair) else 0 for pair in axes)
    widths = queries[-2], keys[-2]
    work = _work(query, key, value, matrices * widths[0] * widths[1])
    work.extent = Grid(stacked[0] if stacked else 1, widths)
    if len(queries) == 4:
        work.rows, work.widths = queries[0], widths
    return _with_biases(work, inputs[3:4] if len(inputs) > 3 and isinstance(inputs[3], Tensor) else ())


def _with_biases(work: Work, biases: Sequence[Tensor]) -> Work:
    """What is added to the scores, if it is learnt, needs their gradient too."""
    if work.gradients and any(bias.requires_grad for bias in biases):
        work.gradients = [(macs, (*needs, *biases) if len(needs) == 2 else needs) for macs, needs in work.gradients]
    return work


def flex(operator: Any, inputs: tuple[Any, ...], output: Any) -> Work | None:
    work = scaled_dot_product(operator, inputs[:3], output)
    if work is None:
        return None
    # A block mask lists the blocks of each row of blocks.
    if any(isinstance(part, Tensor) and part.dim() == 4 and prod(part.shape[2:]) > 1 for part in inputs[4] or ()):
        work.caveat = _SKIPS_BLOCKS
    return _with_biases(work, inputs[7] if len(inputs) > 7 else ())


COSTS.rules[FLEX] = flex


@operators("_flash_attention_forward _efficient_attention_forward _cudnn_attention_forward")
def fused_kernel(operator: Any, inputs: tuple[Any, ...], output: Any) -> Work | None:
    """The kernels' own layouts: heads after time, except for cuDNN's dense form; rows end to end with offsets."""
    query, key, value = inputs[:3]
    first = 3 if "flash" in operator.__name__ else 4
    query_offsets, key_offsets = inputs[first : first + 2]
    if query_offsets is None:
        time = 2 if "cudnn" in operator.__name__ else 1
        return _work(query, key, value, prod(query.shape[:-1]) * key.size(time))
    return _end_to_end(query, key, value, query_offsets, key_offsets)


@late_operators("_varlen_attn _varlen_attn_out", "torch_attn")
def variable_length(operator: Any, inputs: tuple[Any, ...], output: Any) -> Work | None:
    """The offsets of a cache give its capacity, not what is read of it."""
    query, key, value, query_offsets, key_offsets, *options = inputs[operator.__name__.endswith("_out") :]
    if key_offsets is None or any(isinstance(option, Tensor) for option in options):
        return None
    return _end_to_end(query, key, value, query_offsets, key_offsets)


def _end_to_end(query: Tensor, key: Tensor, value: Tensor, query_offsets: Tensor, key_offsets: Tensor) -> Work | None:
    if not (torch_internals.is_readable(query_offsets) and torch_internals.is_readable(key_offsets)):
        return None
    pairs = int(torch.dot(query_offsets.diff().cpu().long(), key_offsets.diff().cpu().long()))
    return _work(query, key, value, pairs * query.size(-2))


def _sizes(x: Tensor, features: int) -> tuple[int, int, int]:
    """Rows, the longest row, and the positions in all rows."""
    longest = max((row[0] for row in torch_internals.row_shapes(x) or ()), default=0) if x.is_nested else x.size(1)
    return x.size(0), longest, x.numel() // features


def _multi_head(query: Tensor, key: Tensor, features: int) -> Work:
    rows, query_width, query_positions = _sizes(query, features)
    _, key_width, key_positions = _sizes(key, features)
    # Nested input is projected as it is, and padded again to its longest row for the scores.
    parts: list[tuple[Extent, int]] = [(count, 2 * count * features**2) for count in (query_positions, key_positions)]
    parts.append((Grid(rows, (query_width, key_width)), 2 * rows * query_width * key_width * features))
    return Work(sum(macs for _, macs in parts), (), rows=rows, widths=(query_width, key_width), parts=parts)


@operators("_native_multi_head_attention _triton_multi_head_attention")
def multi_head(_: Any, inputs: tuple[Any, ...], output: Any) -> Work:
    work = _multi_head(inputs[0], inputs[1], inputs[3])
    work.weights = inputs[5:6]
    return work


@operators("_transformer_encoder_layer_fwd")
def encoder_layer(_: Any, inputs: tuple[Any, ...], output: Any) -> Work:
    x, features = inputs[:2]
    work = _multi_head(x, x, features)
    positions = x.numel() // features
    feed_forward = positions * (inputs[14].numel() + inputs[16].numel())
    work.macs, work.parts = work.macs + feed_forward, [*work.parts, (positions, feed_forward)]
    # Its weights belong to several sublayers, so the first and the last together name the layer that holds them all.
    work.weights = ((inputs[3], inputs[16]),)
    return work
