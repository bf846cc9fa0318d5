"""Tells from the call at which a change began how the padding got in."""

import re
from collections.abc import Iterator

from torch import Tensor

from ...results.leak import Cause
from .matching import HIDDEN
from .search import LeakOrigin, Pair, Search
from .trace import TracedCall, TracedTensor

RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_MULTI_HEAD = "multi_head_attention_forward"
_BY_NAME = {
    Cause.LOSS: r".*_loss|.*cross_entropy.*|kl_div",
    Cause.MISSING_MASK: r".*attention.*",
    Cause.SOFTMAX: r"(log_)?softmax|logsumexp",
    Cause.BATCH_NORM: r"batch_norm",
    Cause.GROUP_NORM: r"group_norm",
    Cause.INSTANCE_NORM: r"instance_norm",
    Cause.CONVOLUTION: r"conv(_transpose)?\dd|convolution",
    Cause.MEAN: r"(nan)?(mean|sum)|(adaptive_)?avg_pool\dd",
    Cause.MAX: r"a?max|(adaptive_)?max_pool\dd.*",
    Cause.LAST_COLUMN: r"getitem|select|narrow|index_select|gather|take_along_dim|unbind",
    Cause.LEFT_PACKED: r"pack_padded_sequence",
}
_POOLS = (Cause.MEAN, Cause.MAX, Cause.LAST_COLUMN)
_MASKABLE = (Cause.MISSING_MASK, Cause.SOFTMAX, Cause.MEAN, Cause.MAX)


def cause_of(origin: LeakOrigin, search: Search) -> tuple[Cause, Pair]:
    """With the tensor to blame."""
    pair, left = origin.pair, search.matcher.side == "left"
    before, call = pair.plain.call, pair.padded.call
    if call is None:
        return Cause.OTHER, pair
    if left and _reads_positions(pair):
        # Rotary positions cancel in the scores, so they reach a result only if the attention itself leaks.
        later = [one for one in origin.way if call.name == "mul" and _named(one) in (Cause.MISSING_MASK, Cause.SOFTMAX)]
        if not later:
            return Cause.LEFT_POSITIONS, pair
        return Cause.MISSING_MASK, min(later, key=lambda one: one.padded.number)
    if call.name in RECURRENT and before is not None:
        at_positions = search.size(Pair(before.outputs[0], call.outputs[0])) > search.matcher.tolerance
        if left or not at_positions:
            return Cause.LEFT_RECURRENT if left else Cause.FINAL_STATE, pair
        return Cause.REVERSE_DIRECTION if call.flags[-2] else Cause.OTHER, pair
    if _named(pair) in (Cause.OTHER, Cause.LAST_COLUMN) and (search.looped(call) or search.looped(before)):
        return Cause.LOOP, pair
    return _refined(_named(pair), pair, search), pair


def _refined(cause: Cause, pair: Pair, search: Search) -> Cause:
    left, name = search.matcher.side == "left", pair.padded.call.name if pair.padded.call else ""
    grown = sum(old != new for old, new in zip(pair.plain.shape, pair.padded.shape, strict=False))
    if cause in _MASKABLE and _hides_real_positions(pair.plain, cause in _POOLS):
        return Cause.INVERTED_MASK
    if cause is Cause.SOFTMAX and grown > 1:
        return Cause.MISSING_MASK
    if name in ("div", "truediv", "itruediv") and not grown and len(search.inputs(pair)) == 1:
        cause = Cause.MEAN  # A sum over the width.
    if (cause in _POOLS and grown) or (cause is Cause.LEFT_PACKED and not left):
        return Cause.OTHER
    if cause is Cause.MEAN and not pair.plain.shape and search.matcher.rows > 1:
        return Cause.LOSS
    return Cause.FIRST_COLUMN if cause is Cause.LAST_COLUMN and left else cause


def across_rows(search: Search) -> Iterator[Pair]:
    """The outputs of recurrent and attention layers whose time axis is as long as the rows are many, however wide."""
    for call in search.padded.calls:
        twin = search.plain.tensors.get(call.outputs[0].key)
        if (call.name in RECURRENT or call.name == _MULTI_HEAD) and twin is not None and len(twin.shape) == 3:
            time = 1 if call.name in RECURRENT and call.flags[-1] else 0
            plain, padded = twin.shape, call.outputs[0].shape
            if plain[time] == padded[time] == search.matcher.rows > 1 and plain[1 - time] < padded[1 - time]:
                yield Pair(twin, call.outputs[0])


def is_state(output: Pair, search: Search) -> bool:
    """Whether it is a recurrent layer's final state as that left it."""
    source = output.padded.last_weighted
    if output.grew or source is None or (call := source.call) is None:
        return False
    return source is not call.outputs[0] if call.name in RECURRENT else search.looped(call)


def _named(pair: Pair) -> Cause:
    name = pair.padded.call.name if pair.padded.call else ""
    return next((cause for cause, names in _BY_NAME.items() if re.fullmatch(names, name)), Cause.OTHER)


def _reads_positions(pair: Pair) -> bool:
    """Whether the call meets the rows with something that follows from their width alone."""
    before, after = (_operands(one.call) for one in pair)
    tables = [one for one in map(Pair, before, after) if one.grew and not one.padded.from_arguments]
    return bool(tables) and _named(pair) is Cause.OTHER


def hides_all(mask: Tensor) -> bool:
    """Whether it is a mask, or scores after one, that leaves no position."""
    return not mask.is_complex() and bool((mask < HIDDEN).all() if mask.is_floating_point() else not mask.any())


def _hides_real_positions(tensor: TracedTensor, pools: bool = False) -> bool:
    """Of the call that made it. In the run without padding, a mask that is the right way round hides nothing."""
    operands = [one.values for one in _operands(tensor.call) if one.values is not None]
    return any(map(hides_all, operands)) or (pools and bool(operands) and not operands[0].any())


def attends_to_padding_only(search: Search) -> Pair | None:
    """The first such layer's output. While the padded values are zeros, as in a new model, no result shows it."""
    pairs = (
        Pair(search.plain.tensors.get(call.outputs[0].key, call.outputs[0]), call.outputs[0])
        for call in search.padded.calls
    )
    attended = (pair for pair in pairs if _named(pair) is Cause.MISSING_MASK)
    return next(
        (one for one in attended if _hides_real_positions(one.plain) and not _hides_real_positions(one.padded)), None
    )


def _operands(call: TracedCall | None) -> list[TracedTensor]:
    return call.operands() if call else []
