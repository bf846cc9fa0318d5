"""What some of the user's code can reach: by its names, through their parts, and through the user's own functions."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from ..naming.variables import attributes_of, is_users_file
from .scope import keyed

_MOST_VALUES = 2000
_MOST_PARTS = 16  # A longer list holds rows or batches.


class ReachedValues:
    """``words`` are the names and attributes in the code. Nothing is looked for inside what is ``left_out``."""

    def __init__(self, named: Iterable[Any], words: Iterable[str], left_out: Iterable[Any] = ()) -> None:
        self.words, self.values = set(words), list[Any]()
        self._seen, self._waiting = set(map(id, left_out)), deque(named)
        holders: list[dict[str, Any]] = []
        while self._waiting and len(self.values) < _MOST_VALUES:
            value = self._waiting.popleft()
            if id(value) not in self._seen:
                self._seen.add(id(value))
                self.values.append(value)
                self._waiting += self._held_by(value)
                holders += filter(None, [_attributes(value)])
            if not self._waiting:  # The functions that were found may name more attributes.
                parts = (holder[word] for holder in holders for word in self.words & holder.keys())
                self._waiting += (part for part in parts if id(part) not in self._seen)

    def _held_by(self, value: Any) -> Iterator[Any]:
        cls = type(value)
        if cls is MethodType:
            yield from (value.__self__, value.__func__)
        elif cls is FunctionType:
            yield vars(value).get("__wrapped__")
            if is_users_file(value.__code__.co_filename):
                self.words.update(words := set(words_in(value.__code__)))
                yield from (value.__globals__.get(word) for word in words)
                yield from value.__defaults__ or ()
                for cell in value.__closure__ or ():
                    with suppress(ValueError):  # It has no value yet.
                        yield cell.cell_contents
        elif cls not in (list, tuple) or len(value) <= _MOST_PARTS:
            yield from (part for _, part in keyed(value))
            for base in (value if issubclass(cls, type) else cls).__mro__:
                if str(vars(base).get("__module__")).partition(".")[0] not in ("builtins", "torch"):
                    methods = (one for one in vars(base).values() if type(one) is FunctionType)
                    yield from (one for one in methods if is_users_file(one.__code__.co_filename))


def words_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from words_in(constant)


def _attributes(value: Any) -> dict[str, Any]:
    if type(value) is ModuleType:
        path = vars(value).get("__file__")
        return vars(value) if type(path) is str and is_users_file(path) else {}
    return attributes_of(value)
