"""``as_lengths``: the lengths of whatever holds a user's data.

Every item of a data set is loaded and measured, and of a loader those that its sampler draws, before collation. So a
cut made in ``collate_fn`` is not seen, and state that a data set keeps for itself, such as a generator, does advance.
torch and pandas objects are recognised by what they offer, since neither library may be imported here.
"""

import copy
import os
import random
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Number
from typing import Any

import numpy as np

from ..support.errors import ColumnError, InputError
from .distribution import Lengths, whole_numbers
from .readers.cells import DataColumn, meanings
from .readers.columns import lengths_in
from .readers.items import measure_items
from .readers.reading import read_lengths


def as_lengths(source: Any) -> Lengths:
    """The lengths in a list, array, tensor, pandas column or table, ``Dataset``, ``DataLoader``, file or preset.

    Random generators, and a loader's sampler, are left as they were.
    """
    if isinstance(source, Lengths):
        return source
    if isinstance(source, str | os.PathLike):
        return _of_name(source)
    if hasattr(source, "columns") and hasattr(source, "iloc"):
        return _of_table(source)
    if isinstance(source, Mapping):
        return _of_mapping(source)
    if hasattr(source, "batch_sizes") and hasattr(source, "unsorted_indices"):
        return _of_packed(source)
    if hasattr(source, "iloc") and _is_tally_of_lengths(source):
        return Lengths.from_histogram(source.index.to_numpy(), source.to_numpy())
    if (numbers := _numbers(source)) is not None:
        return Lengths.from_rows(numbers)
    with _random_state_kept():
        is_loader = hasattr(source, "dataset") and hasattr(source, "collate_fn")
        return Lengths.from_rows(measure_items(_loader_items(source) if is_loader else _items(source)))


def _of_name(source: str | os.PathLike[str]) -> Lengths:
    try:
        return read_lengths(source)
    except ColumnError as error:
        options = " and ".join(option for option in ("column=", "rate=") if option in error.way_out)
        advice = f" rp.read_lengths takes {options}; give its result in place of the path." if options else ""
        raise InputError(f"{error}{advice}") from None


def _of_table(table: Any) -> Lengths:
    columns = [DataColumn(str(name), cells.to_numpy) for name, cells in table.items()]
    if len(columns) == 1 and not columns[0].numbers:  # Texts or sequences, to be measured.
        return as_lengths(table.iloc[:, 0].rename(None))
    try:
        return lengths_in("the table", columns)
    except ColumnError as error:
        way_out = "Choose one with table[name]." if "column=" in error.way_out else error.way_out
        if "rate=" in error.way_out:
            way_out = "For seconds, give (table[name] * rate).round(), where rate is the positions in a second."
        raise ColumnError(error.cause, way_out, error.place).inside("The table") from None


def _is_tally_of_lengths(column: Any) -> bool:
    """``value_counts()`` of lengths is a histogram, but that of sentence ids gives one length for each sentence."""
    if column.index.nlevels > 1 and any("length" in meanings(str(level)) for level in column.index.names):
        raise InputError("This column may be a histogram by length and more. If so, add .groupby(level=...).sum().")
    name = str(column.index.name)
    means = meanings(name)
    if column.name != "count":  # As from groupby("length").size().
        return bool(means & {"length", "time"} - meanings(str(column.name))) and column.dtype.kind in "iu"
    if "length" in means:
        return True
    is_id = "id" in means and name != "text"  # df.text.str.len() keeps that name.
    if is_id or column.index.dtype.kind not in "iuf" or _is_a(column.index, "RangeIndex"):
        return False
    raise InputError(
        'This column named "count" may be a histogram. If so, add .rename_axis("length"); if not, add .to_numpy().'
    )


def _of_mapping(mapping: Mapping[Any, Any]) -> Lengths:
    if mapping and all(isinstance(name, Number) for name in mapping) and hasattr(mapping, "most_common"):
        return Lengths.from_histogram(list(mapping), list(mapping.values()))
    if all(isinstance(name, str) and not name.isdigit() and np.ndim(mapping[name]) == 0 for name in mapping):
        return as_lengths(list(mapping.values()))
    raise InputError(
        "This dict has several readings as lengths. "
        "Give its column of lengths, list(d.values()), or collections.Counter(d) for {length: count}."
    )


def _of_packed(packed: Any) -> Lengths:
    sizes = np.array(packed.batch_sizes.tolist())
    rows = np.searchsorted(-sizes, -np.arange(sizes[0]))
    return Lengths.from_rows(rows if packed.unsorted_indices is None else rows[packed.unsorted_indices.tolist()])


def _numbers(source: Any) -> Any:
    """``source`` as an array, if it holds the lengths themselves and not sequences to be measured."""
    if hasattr(source, "detach") and not getattr(source, "is_nested", False):
        tensor = source.detach().cpu()
        return (tensor.double() if tensor.is_floating_point() else tensor).numpy()
    if hasattr(source, "dtype") and hasattr(source, "__array__") and not hasattr(source, "detach"):
        if np.ma.is_masked(source):
            return source.astype(np.float64).filled(np.nan)
        array = np.asarray(source)
        return array if array.dtype.kind not in "OUS" else None
    if isinstance(source, range) or (isinstance(source, list | tuple) and set(map(type, source)) <= {int, float}):
        return whole_numbers(source, "lengths")
    return None


def _items(source: Any) -> Iterable[Any]:
    if hasattr(source, "iloc"):
        return list(source)
    if getattr(source, "is_nested", False):
        return list(source.unbind())
    if _is_a(source, "IterableDataset"):
        stream: Iterator[Any] = iter(source)
        if stream is source or any(stream is held for held in vars(source).values()):
            raise InputError("This data set can be read only once, and measuring would use it up. Give its lengths.")
        return stream
    if hasattr(source, "__getitem__") and hasattr(source, "__len__"):
        return (source[index] for index in range(len(source)))
    if isinstance(source, Iterable):
        return source
    raise InputError(
        f"A value of type {type(source).__name__} holds no lengths. "
        "Give a list, array, tensor, pandas column, Dataset, DataLoader, file or preset."
    )


def _loader_items(loader: Any) -> Iterator[Any]:
    """The rows that a loader would draw, before it pads them. No worker is started."""
    if loader.batch_sampler is None:
        raise InputError("This DataLoader has batch_size=None, so its items may be whole batches. Give their lengths.")
    dataset = loader.dataset
    items = _items(dataset) if _is_a(dataset, "IterableDataset") else (dataset[index] for index in _drawn(loader))
    collates_itself = getattr(loader.collate_fn, "__name__", "") not in ("default_collate", "default_convert")
    for item in items:
        # Text is counted in the loader's own tokens: a batch of one has no padding.
        yield loader.collate_fn([item]) if collates_itself and _is_raw_text(item) else item


def _drawn(loader: Any) -> list[Any]:
    """The indices of one pass, from a copy of the sampler, so that its generator and position do not move."""
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    if type(sampler).__name__ == "BatchSampler":  # Rows that drop_last leaves out of one pass come in another.
        sampler = sampler.sampler
    if isinstance(sampler, Iterator):
        raise InputError("This DataLoader's sampler can be read only once. Give loader.dataset instead.")
    try:
        twin = copy.deepcopy(sampler, {id(loader.dataset): loader.dataset})
    except (TypeError, RuntimeError) as error:
        raise InputError(f"This DataLoader's sampler cannot be copied ({error}). Give loader.dataset.") from None
    drawn = [index for batch in twin for index in batch] if sampler is loader.batch_sampler else list(twin)
    return sorted(drawn)


def _is_raw_text(item: Any) -> bool:
    fields = item.values() if isinstance(item, Mapping) else item if isinstance(item, tuple | list) else [item]
    kinds = {isinstance(field, str) for field in fields if not isinstance(field, Number)}
    return kinds == {True} and not (isinstance(item, list) and all(isinstance(field, str) for field in item))


def _is_a(value: Any, class_name: str) -> bool:
    return any(base.__name__ == class_name for base in type(value).__mro__)


@contextmanager
def _random_state_kept() -> Iterator[None]:
    """Data sets often augment at random, which would shift every later draw of the user's run."""
    torch = sys.modules.get("torch")
    python_state, numpy_state = random.getstate(), np.random.get_state()
    cpu_state = torch.get_rng_state() if torch else None
    cuda_states = torch.cuda.get_rng_state_all() if torch and torch.cuda.is_initialized() else None
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        if torch:
            torch.set_rng_state(cpu_state)
            if cuda_states is not None:
                torch.cuda.set_rng_state_all(cuda_states)
