"""Tells operators that count nothing on purpose from those that only lack a rule."""

import re

# Words that mark a matrix product, a convolution or other heavy algebra, in the name of an operator or of a function
# that is built from such operators.
_HEAVY = re.compile(
    r"(^|_)(\w*mm|r?matmul|(add)?mv|addr|v?dot|tensordot|inner|einsum|q?(bi|tri)?linear|q?conv(\dd|olution)?"
    r"|rnn|lstm|gru|attention|transformer|linalg|[ihr]*fft[n2]?|i?stft|[cp]dist|euclidean|cov|corrcoef"
    r"|cholesky|solve|inverse|pinverse|s?logdet|det|lu|qr|geqrf|or[gm]qr|svd|lowrank|lobpcg|matrix_(exp|power)"
    r"|nuclear|affine_grid)(_|$)"
)
_LIGHT = re.compile(
    r"prepack|unpack|reorder|flatten_weight|fbgemm_pack|quantize_weight|upsample|_search$|slice_inverse"
    r"|_thnn_(fused|differentiable)|^_?linalg_+(vector_norm|powsum|cross|diagonal|check_errors)$"
    r"|^(quantized::)?conv(_transpose)?\dd_(stride|padding|output_padding|dilation|groups|transpose)$"
)
# The rest of torch's own operators move or transform values one by one. Of anyone else's, nothing is known.
_TORCH = {"aten", "prim", "prims", "quantized", "_quantized", "profiler", "c10d", "_c10d_functional", "fsdp"}


def sounds_heavy(name: str) -> bool:
    """Whether a function or operator of torch's with this name may do products."""
    return bool(_HEAVY.search(name)) and not _LIGHT.search(name)


def may_be_heavy(qualified_name: str) -> bool:
    """For a name such as "aten.mm"."""
    namespace, _, name = qualified_name.partition(".")
    return namespace not in _TORCH or sounds_heavy(name)
