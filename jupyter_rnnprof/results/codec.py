"""Turns dataclasses into JSON values and back, going by their annotations alone."""

import dataclasses
import math
import operator
import re
import reprlib
import types
from collections.abc import Callable, Collection, Mapping
from enum import StrEnum
from fractions import Fraction
from itertools import repeat
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

MAX_INTEGER = 2**128
_NOT_FINITE = ("inf", "-inf", "nan")
_FRACTION = re.compile(r"-?[0-9]{1,60}/[1-9][0-9]{0,60}")


class Mismatch(ValueError):
    """A stored value that is not what its place calls for."""

    def __init__(self, problem: str, place: str = "") -> None:
        super().__init__(problem)
        self.problem, self.place = problem, place

    def within(self, place: str) -> "Mismatch":
        return Mismatch(self.problem, place + self.place)

    def __str__(self) -> str:
        return f"{self.place.removeprefix('.') or 'it'} {self.problem}"


class Codec(NamedTuple):
    """Both directions for one type. ``decode`` raises ``Mismatch``."""

    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


class Codecs:
    """Builds each type's codec once.

    ``check_for(cls)`` gives a function that raises ``Mismatch`` for a value that makes no sense. A tuple of one of
    the ``tables`` classes is stored as one list for each field, which halves its size and its reading time.
    """

    def __init__(
        self, check_for: Callable[[type], Callable[[Any], None]] | None = None, tables: Collection[type] = ()
    ) -> None:
        self._check_for, self._tables = check_for or (lambda cls: lambda value: None), tables
        self._built: dict[Any, Codec] = dict(_SCALARS)

    def __getitem__(self, kind: Any) -> Codec:
        if kind not in self._built:
            self._built[kind] = self._build(kind)
        return self._built[kind]

    def _build(self, kind: Any) -> Codec:
        origin, parts = get_origin(kind), get_args(kind)
        if isinstance(kind, type) and dataclasses.is_dataclass(kind):
            return self._object(kind)
        if origin is Literal:
            return _choice(parts)
        if isinstance(kind, type) and issubclass(kind, StrEnum):
            return Codec(str, lambda data: kind(_choice(tuple(map(str, kind))).decode(data)))
        if origin in (Union, types.UnionType) and len(parts) == 2 and types.NoneType in parts:
            return _optional(self[next(part for part in parts if part is not types.NoneType)])
        if origin is tuple and parts[-1] is Ellipsis:
            return self._table(parts[0]) if parts[0] in self._tables else _sequence(self[parts[0]])
        if origin is tuple:
            return _fixed([self[part] for part in parts])
        if origin is dict and self[parts[0]] is not self[int]:
            return _mapping(self[parts[0]], self[parts[1]])
        raise TypeError(f"There is no stored form for {kind}.")

    def _object(self, cls: type) -> Codec:
        codecs = {name: self[kind] for name, kind in stored_fields(cls).items()}
        defaults, check = field_defaults(cls), self._check_for(cls)

        def encode(value: Any) -> dict[str, Any]:
            pairs = ((name, getattr(value, name)) for name in codecs)
            return {name: codecs[name].encode(part) for name, part in pairs if defaults.get(name, ...) != part}

        def decode(data: Any) -> Any:
            try:
                value = cls(**_decode_fields(data, codecs, defaults))
            except Mismatch:
                raise
            except ValueError as error:
                raise Mismatch(f"is refused: {error}") from None
            check(value)
            return value

        return Codec(encode, decode)

    def _table(self, cls: type) -> Codec:
        codecs = {name: _sequence(self[kind]) for name, kind in stored_fields(cls).items()}
        check = self._check_for(cls)
        optional = [name for name, default in field_defaults(cls).items() if default == ()]  # Left out while empty.

        def encode(rows: Any) -> dict[str, Any]:
            columns = {name: [getattr(row, name) for row in rows] for name in codecs}
            return {name: codecs[name].encode(one) for name, one in columns.items() if name not in optional or any(one)}

        def decode(data: Any) -> tuple[Any, ...]:
            columns = _decode_fields(data, codecs, optional)
            if len(set(map(len, columns.values()))) > 1:
                raise Mismatch("has columns of different lengths")
            rows = tuple(map(cls, *(columns.get(name, repeat(())) for name in codecs)))
            _each(check, rows)
            return rows

        return Codec(encode, decode)


def stored_fields(cls: type) -> dict[str, Any]:
    """The annotation of each field that the dataclass's constructor takes."""
    hints = get_type_hints(cls)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls) if field.init}


def field_defaults(cls: type) -> dict[str, Any]:
    """The values that are left out of the stored form."""
    found = {}
    for field in dataclasses.fields(cls):
        if field.default_factory is not dataclasses.MISSING:
            found[field.name] = field.default_factory()
        elif field.default is not dataclasses.MISSING:
            found[field.name] = field.default
    return found


def _wrong(data: Any, wanted: str) -> Mismatch:
    return Mismatch(f"is {'null' if data is None else reprlib.repr(data)}, not {wanted}")


def _decode_fields(data: Any, codecs: Mapping[str, Codec], optional: Collection[str]) -> dict[str, Any]:
    if type(data) is not dict:
        raise _wrong(data, "an object")
    values = {}
    for name, part in data.items():
        if name not in codecs:
            raise Mismatch(f"has an unknown field {reprlib.repr(name)}")
        try:
            values[name] = codecs[name].decode(part)
        except Mismatch as error:
            raise error.within(f".{name}") from None
    for name in codecs:
        if name not in values and name not in optional:
            raise Mismatch("is missing", f".{name}")
    return values


def _each(function: Callable[[Any], Any], items: Collection[Any]) -> tuple[Any, ...]:
    results: list[Any] = []
    try:
        results.extend(map(function, items))
    except Mismatch as error:
        raise error.within(f"[{len(results)}]") from None
    return tuple(results)


def _sequence(item: Codec) -> Codec:
    integers = item.decode is _integer

    def decode(data: Any) -> tuple[Any, ...]:
        if type(data) is not list:
            raise _wrong(data, "a list")
        # Lengths are most of a profile, so they are checked without a Python call for each.
        if integers and set(map(type, data)) == {int} and min(data) > -MAX_INTEGER and max(data) < MAX_INTEGER:
            return tuple(data)
        return _each(item.decode, data)

    return Codec(lambda values: list(map(item.encode, values)), decode)


def _fixed(items: list[Codec]) -> Codec:
    def decode(data: Any) -> tuple[Any, ...]:
        if type(data) is not list or len(data) != len(items):
            raise _wrong(data, f"a list of {len(items)}")
        return _each(lambda index: items[index].decode(data[index]), range(len(items)))

    return Codec(lambda values: [item.encode(value) for item, value in zip(items, values, strict=True)], decode)


def _mapping(key: Codec, item: Codec) -> Codec:
    def decode(data: Any) -> dict[str, Any]:
        if type(data) is not dict:
            raise _wrong(data, "an object")
        values = {}
        for name, part in data.items():
            try:
                values[key.decode(name)] = item.decode(part)
            except Mismatch as error:
                raise error.within(f"[{reprlib.repr(name)}]") from None
        return values

    return Codec(lambda values: {key.encode(name): item.encode(part) for name, part in values.items()}, decode)


def _optional(item: Codec) -> Codec:
    def encode(value: Any) -> Any:
        return None if value is None or (isinstance(value, float) and math.isnan(value)) else item.encode(value)

    return Codec(encode, lambda data: None if data is None else item.decode(data))


def _choice(choices: tuple[Any, ...]) -> Codec:
    def decode(data: Any) -> Any:
        if data not in choices:
            raise _wrong(data, " or ".join(map(repr, choices)))
        return data

    return Codec(lambda value: value, decode)


def _exactly(kind: type, wanted: str) -> Codec:
    def decode(data: Any) -> Any:
        if type(data) is not kind:
            raise _wrong(data, wanted)
        return data

    return Codec(kind, decode)


def _integer(data: Any) -> int:
    if type(data) is int and abs(data) < MAX_INTEGER:
        return data
    # Some JSON tools write 12 as 12.0. Past 2**53 they have lost digits as well.
    if type(data) is float and data.is_integer() and abs(data) <= 2**53:
        return int(data)
    raise _wrong(data, "an exact whole number below 2**128")


def _real(data: Any) -> float:
    if type(data) is float:
        return data
    if data in _NOT_FINITE or (type(data) is int and abs(data) < MAX_INTEGER):
        return float(data)
    raise _wrong(data, "a number")


def _fraction(data: Any) -> Fraction:
    return Fraction(data if type(data) is str and _FRACTION.fullmatch(data) else _integer(data))


_SCALARS: dict[Any, Codec] = {
    Any: Codec(lambda value: value, lambda data: data),
    bool: _exactly(bool, "true or false"),
    str: _exactly(str, "text"),
    int: Codec(operator.index, _integer),
    float: Codec(lambda value: float(value) if math.isfinite(value) else str(float(value)), _real),
    Fraction: Codec(lambda value: int(value) if value.denominator == 1 else str(value), _fraction),
}
