"""Measures each part of a batch in every way that might give its rows' lengths."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ...rerun.axes import Rows, SequenceAxis
from ...results.loop import LengthsSource
from ...support import torch_internals
from ...support.nesting import MOST_ITEMS
from ..padding.claims import lengths_of
from .scope import attributed, is_a, keyed

_MOST_ELEMENTS = 1 << 24
_MOST_FIELDS = 16
_MOST_ADDED = 2  # Tokens that may be added to a row, or left off it, on its way to the model.
_TEXTS = ("text", "split text")

Measurement = tuple[LengthsSource, Rows]


@dataclass(slots=True)
class BatchField:
    """One part of a batch, without its values."""

    path: str
    shape: tuple[int, ...] = ()  # Of a tensor.
    is_float: bool = False
    can_assign: bool = True
    measurements: list[Measurement] = field(default_factory=list)


def fields_of(values: Iterable[tuple[str, Any]], can_assign: bool = True, depth: int = 0) -> list[BatchField]:
    """Of these values, each under its path, and of what they hold."""
    fields = []
    for path, value in values:
        if type(value) is np.ndarray and value.dtype.kind in "biuf" and value.size <= _MOST_ELEMENTS:
            found = _of_tensor(path, torch.from_numpy(value.astype(value.dtype.newbyteorder("="))))
            fields.append(BatchField(path, measurements=[(replace(one, is_tensor=False), n) for one, n in found]))
        elif type(value) is Tensor and has_rows(value):
            found = _of_tensor(path, value.detach())
            fields.append(BatchField(path, tuple(value.shape), value.is_floating_point(), can_assign, list(found)))
        elif type(value) is PackedSequence:
            fields.append(
                BatchField(path, measurements=[(LengthsSource(path, "packed sequence"), lengths_of(value[1]))])
            )
        else:
            if type(value) in (list, tuple) and 0 < len(value) <= MOST_ITEMS:
                fields.append(BatchField(path, measurements=list(_of_rows(path, value))))
            parts = [] if depth > 1 or is_a(value, "Module", "torch") else list(keyed(value)) or attributed(value)
            if len(parts) <= _MOST_FIELDS:
                is_mutable = _is_mutable(value) or (not path and tuple_kind(value) is not None)
                fields += fields_of([(path + key, part) for key, part in parts], is_mutable, depth + 1)
    return fields


def tuple_kind(batch: Any) -> Literal["plain", "named"] | None:
    """A batch of either kind can be made a list, and be put together again."""
    is_named = issubclass(type(batch), tuple) and any("_make" in vars(base) for base in type(batch).__mro__)
    return "plain" if type(batch) is tuple else "named" if is_named else None


def _is_mutable(holder: Any) -> bool:
    is_frozen = getattr(vars(type(holder)).get("__dataclass_params__"), "frozen", False)
    return not (is_frozen or issubclass(type(holder), tuple))


def has_rows(value: Any) -> bool:
    """Whether it can be measured and sliced without any code of the user's."""
    if type(value) is Tensor:
        return value.layout == torch.strided and not value.is_nested and value.dim() > 0
    return type(value) in (list, tuple) or (type(value) is np.ndarray and value.ndim > 0)


def best_source(
    fields: Iterable[BatchField], axis: SequenceAxis, *, exact: bool = False
) -> tuple[LengthsSource, Rows] | None:
    """The measurement that gave this sequence's lengths: ``exact`` and in their order, or near enough to group by."""
    found = []
    for each in fields:
        for source, lengths in each.measurements:
            if exact and source.kind not in ("lengths", "mask", "padding"):
                continue
            error = (0 if lengths == axis.lengths else None) if exact else error_of(lengths, axis)
            if error is not None and source.kind not in _TEXTS:
                found.append(((error, source.kind != "lengths", source.kind != "mask", each.is_float), source, lengths))
    return min(found, key=lambda one: one[0])[1:] if found else None


def grouping_source(fields: list[BatchField], axis: SequenceAxis, has_tokenizer: bool) -> LengthsSource | None:
    """What to group the rows by. For text that is its tokens, though its words may match in this one batch."""
    found = best_source(fields, axis)
    texts = [
        (one, n) for each in fields for one, n in each.measurements if one.kind in _TEXTS and not axis.rows % len(n)
    ]
    if found is not None:
        texts = [
            (one, n) for one, n in texts if (one.path, one.item, one.kind) == (found[0].path, found[0].item, "text")
        ]
    if texts and has_tokenizer:
        return max(texts, key=lambda pair: sum(pair[1]))[0]  # The longest, since the others may be labels.
    return found[0] if found else None


def error_of(lengths: Rows, axis: SequenceAxis) -> int | None:
    """How far these are from the sequence's lengths, if a shift, a cut or repeated rows can explain that."""
    if not axis.lengths or axis.rows % len(lengths):
        return None
    seen, measured = np.sort(axis.lengths), np.sort(lengths).repeat(axis.rows // len(lengths))
    shifts = range(-_MOST_ADDED, _MOST_ADDED + 1)
    if any(np.array_equal(np.minimum(measured + shift, axis.width), seen) for shift in shifts):
        return int(np.abs(measured - seen).sum())
    return None


def _of_rows(path: str, rows: Any, item: str = "") -> Iterator[Measurement]:
    kinds = set(map(type, rows))
    if kinds == {int} and not item:
        yield LengthsSource(path, "lengths", is_tensor=False), tuple(rows)
    elif kinds == {str} or all(map(has_rows, rows)):
        yield LengthsSource(path, "rows", item=item), tuple(map(len, rows))
    if kinds == {str}:
        yield LengthsSource(path, "words", item=item), tuple(len(row.split()) for row in rows)
        yield LengthsSource(path, "text", item=item), tuple(map(len, rows))
    elif kinds == {list} and all(type(word) is str for row in rows for word in row):
        yield LengthsSource(path, "split text", item=item), tuple(len("".join(row)) for row in rows)
    elif not item and 0 < len(first := dict(keyed(rows[0]))) <= _MOST_FIELDS:
        parts = [dict(keyed(row)) for row in rows]
        for key in first if all(part.keys() == first.keys() for part in parts) else ():
            yield from _of_rows(path, [part.get(key) for part in parts], key)


def _of_tensor(path: str, tensor: Tensor) -> Iterator[Measurement]:
    if not 0 < tensor.numel() <= _MOST_ELEMENTS or tensor.dim() > 3 or not torch_internals.is_readable(tensor):
        return
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        return
    if tensor.is_complex() or tensor.is_quantized or (tensor.is_floating_point() and tensor.element_size() == 1):
        return
    if tensor.dim() == 1 and not tensor.is_floating_point() and tensor.dtype is not torch.bool:
        yield LengthsSource(path, "lengths"), tuple(tensor.tolist())
    if tensor.dim() < 2:
        return
    values = (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy(force=True)
    is_mask = values.ndim == 2 and bool(((values == 0) | (values == 1)).all())
    for axes in ((0, 1), (1, 0), (0, 2))[: values.ndim]:
        table = np.moveaxis(np.atleast_3d(values), axes, (0, 1))
        for side in ("right", "left"):
            for fill, lengths in _tails(table if side == "right" else table[:, ::-1], is_mask):
                yield LengthsSource(path, "mask" if is_mask else "padding", axes, values.ndim, fill, side), lengths


def _tails(table: Any, is_mask: bool) -> Iterator[tuple[float, Rows]]:
    """For each value that the rows may be padded with, where they end. Its axes are rows, positions and features."""
    last = table[:, -1]
    values, counts = np.unique(last[(last == last[:, :1]).all(1), 0], return_counts=True)
    for fill in values[np.argsort(-counts, kind="stable")[:3]]:
        real = (table != fill).any(2)
        lengths = np.where(real.any(1), real.shape[1] - real[:, ::-1].argmax(1), 0)
        if np.isfinite(fill) and (not is_mask or np.array_equal(real.sum(1), lengths)):
            yield float(fill), tuple(lengths.tolist())
