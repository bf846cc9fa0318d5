"""Sentences that qualify a run's figures. Code decides on a note's kind, never on its words."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from enum import StrEnum, auto

from ..support.formatting import plural

MOST_OF_A_KIND = 20


class NoteKind(StrEnum):
    """The values are stored in profiles."""

    WARM_UP_ONLY = auto()
    EVIDENCE = auto()  # It is in conflict, or unclear.
    GIVEN_LENGTHS = auto()
    UNKNOWN_WASTE = auto()
    RERUN = auto()  # The child process failed, or could not be given the model.
    USERS_RULE = auto()  # It raised.
    OWN_FAILURE = auto()  # A bug of the profiler's, which cost one figure.
    COUNTING = auto()  # A kernel may do less than is counted.
    TIMING = auto()  # What the times include or leave out.
    UNTIMED = auto()  # Why the model's times are unknown.
    OTHER_THREADS = auto()  # Layers ran there, so the counts are partial and the model's times unknown.
    MEMORY = auto()
    RECORDING = auto()
    RANKS = auto()
    MISSING_RANKS = auto()
    OTHER = auto()  # From a profile of format version 1, which stored no kinds.


@dataclass(frozen=True, slots=True)
class Note:
    kind: NoteKind
    text: str


class NoteLog:
    """Keeps each note once. A kind that floods it is cut short, with a count, and crowds out no other."""

    def __init__(self) -> None:
        self._kinds: dict[NoteKind, dict[Hashable, str]] = {}

    def add(self, kind: NoteKind, text: str, about: Hashable = None) -> None:
        """Of the notes that are ``about`` one thing, only the first is kept."""
        self._kinds.setdefault(kind, {}).setdefault(about or text, text)

    def __iter__(self) -> Iterator[Note]:
        for kind, found in self._kinds.items():
            texts = list(found.values())
            yield from (Note(kind, text) for text in texts[:MOST_OF_A_KIND])
            if more := texts[MOST_OF_A_KIND:]:
                yield Note(kind, f"Left out: {plural(len(more), 'more note')} like the last.")
