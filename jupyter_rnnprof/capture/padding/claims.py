"""The terms in which evidence about lengths is put."""

import re
from dataclasses import dataclass, field
from enum import IntEnum
from functools import lru_cache
from typing import Any

import numpy as np

from ...rerun.axes import Rows, SequenceAxis
from ...results.batch import Side

Axes = tuple[int, int]  # Batch, time.
GIVEN = "the lengths given"
UNBATCHED = -1  # As a batch axis.

_LENGTH_WORDS = re.compile(r"^([a-z]*(len|length)s?|sizes?|frames|durations?|nframes)$")
_PLAIN_LENGTH_WORDS = re.compile(r"^([a-z]*(lens|lengths?)|([a-z]|seq|src|tgt|text|wav)?len)$")  # Not "pollen".
_MASK_WORDS = re.compile(r"mask|^(non)?pad(s|ded|ding|dings)?$|^(valid|real)$")
_LABEL_WORDS = {
    "y",
    "ys",
    "label",
    "labels",
    "class",
    "classes",
    "tags",
    "speaker",
    "speakers",
    "index",
    "indices",
    "idx",
}
_STATE_WORDS = {"h", "c", "hx", "cx", "hc", "h0", "c0", "hidden", "state", "states", "cell", "past", "cache"}
_GENERIC_WORDS = {"mask", "masks", "padding", "pad", "key", "ids", "is", "attention", "attn", "batch", "seq", "tokens"}
_SYNONYMS = {"source": "src", "target": "tgt", "targets": "tgt", "trg": "tgt", "inputs": "input"}


@lru_cache(maxsize=1024)
def words_of(path: str) -> frozenset[str]:
    found = re.findall(r"[a-z]+\d*", path.rpartition(".")[2].lower())
    return frozenset(_SYNONYMS.get(word, word) for word in found)


@lru_cache(maxsize=1024)
def _length_words(path: str) -> frozenset[str]:
    return frozenset(filter(_LENGTH_WORDS.match, words_of(path)))


@lru_cache(maxsize=1024)
def _has_word(path: str, pattern: re.Pattern[str]) -> bool:
    return any(map(pattern.search, words_of(path)))


class Strength(IntEnum):
    TAIL = 1
    PADDING_IDX = 2
    PAD_ID = 3  # The user's. It may also be the end token, which a mask or lengths would count as real.
    INHERITED = 4
    ARGUMENT = 5
    MASK = 6
    PACKING = 7
    GIVEN = 8


@dataclass(eq=False, slots=True)
class Leaf:
    """One value among a call's arguments."""

    path: str
    value: Any
    version: int = 0
    host: Any = None  # For a small tensor on CUDA, a copy on its way to the CPU.
    in_cache: bool = False  # With no value, it stands for the whole of a cache that holds earlier positions.
    array: Any = None  # Its values, once they have been read.
    used: bool = False  # The model was seen to use it as lengths, or as a padding mask.

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    @property
    def words(self) -> frozenset[str]:
        return words_of(self.path)

    @property
    def stem(self) -> frozenset[str]:
        """What the name says about which sequence this is, such as "src"."""
        return self.words - _GENERIC_WORDS - _length_words(self.path)

    @property
    def sounds_like_lengths(self) -> bool:
        return bool(_length_words(self.path))

    @property
    def named_as_lengths(self) -> bool:
        """Sizes and durations only sound like them, and may be features."""
        return _has_word(self.path, _PLAIN_LENGTH_WORDS)

    @property
    def sounds_like_mask(self) -> bool:
        return _has_word(self.path, _MASK_WORDS)

    @property
    def names_documents(self) -> bool:
        words = self.words
        return bool(words & {"doc", "document", "seq", "sequence"} and words & {"id", "ids", "idx", "index"})

    @property
    def is_nameless(self) -> bool:
        return self.path.endswith("]") or len(self.name) <= 2

    @property
    def sounds_like_labels(self) -> bool:
        return bool(self.words & _LABEL_WORDS)

    @property
    def sounds_like_state(self) -> bool:
        """A Transformer's "hidden states" have one for each position."""
        words = self.words
        return bool(words & _STATE_WORDS) and not (words >= {"hidden", "states"} or self.name == "last_hidden_state")


@dataclass(eq=False, slots=True)
class Claim:
    """One piece of evidence: these rows have these lengths."""

    strength: Strength
    source: str
    lengths: Rows
    width: int | None = None  # None if the evidence does not show it.
    side: Side | None = None
    leaf: Leaf | None = None  # Where it was read, and so that ``lengths`` is in the order of the rows.
    axes: Axes | None = None
    fill: Any = None  # The value that ``leaf`` holds at padding.
    certain: bool = True  # Else it might be something other than lengths, and needs support.
    computed: bool = False  # It came with the tensor, out of an earlier layer.

    @property
    def shows_padding(self) -> bool:
        return min(self.lengths) < (self.width or max(self.lengths))

    def padding(self) -> Any:
        """For each row and position, whether it is padding."""
        table = np.arange(self.width or max(self.lengths)) >= np.array(self.lengths)[:, None]
        return table[:, ::-1] if self.side == "left" else table

    def agrees(self, other: "Claim") -> bool:
        if (
            self.leaf is not None
            and other.leaf is not None
            and Strength.INHERITED not in (self.strength, other.strength)
        ):
            return self.lengths == other.lengths
        return sorted(self.lengths) == sorted(other.lengths)


@dataclass(slots=True)
class PaddingEvidence:
    """What the evidence says about one call."""

    axes: list[SequenceAxis] = field(default_factory=list)
    anchors: list[tuple[Leaf, Axes | None]] = field(
        default_factory=list
    )  # For each axis, the leaf that it was read on.
    claims: list[tuple[Claim, int]] = field(default_factory=list)  # Those that were accepted, each with its axis.
    followers: list[tuple[Leaf, Axes, int]] = field(default_factory=list)  # Other leaves that share an axis.
    notes: dict[tuple[str, str], str] = field(default_factory=dict)  # By the two sources that disagree.

    @property
    def placed(self) -> list[tuple[Leaf, Axes | None, int]]:
        """Every leaf that has one of the sequences, with that one's index."""
        return [*((*anchor, index) for index, anchor in enumerate(self.anchors)), *self.followers]

    @property
    def known(self) -> bool:
        return any(axis.lengths is not None for axis in self.axes)


def lengths_of(batch_sizes: Any) -> Rows:
    """A packed sequence's lengths, longest first."""
    sizes = batch_sizes.numpy()
    return tuple((-sizes).searchsorted(np.arange(0, -sizes[0], -1)).tolist())
