"""The lengths of five public data sets. ``data/SOURCES.md`` credits the people who made them."""

from dataclasses import dataclass
from functools import cache
from importlib.resources import files

import numpy as np

from ..support.errors import InputError
from .distribution import Lengths


@dataclass(frozen=True)
class Preset:
    title: str
    unit: str
    file: str


PRESETS = {
    "wikipedia": Preset("Wikipedia", "BERT tokens, cut at 512", "wikipedia_bert512.csv"),
    "squad": Preset("SQuAD 1.1", "BERT tokens, cut at 384", "squad11_bert384.csv"),
    "ud-ewt": Preset("UD English EWT", "words", "ud_ewt_train_words.csv"),
    "librispeech": Preset("LibriSpeech train-clean-100", "10 ms frames", "librispeech_train100_frames.csv"),
    "ljspeech": Preset("LJSpeech", "characters", "ljspeech_train_chars.csv"),
}


def preset_key(name: str) -> str | None:
    """The key in ``PRESETS`` that a name stands for, whatever its case and separators."""
    for key, entry in PRESETS.items():
        if _squeezed(name) in map(_squeezed, (key, entry.title, entry.file.removesuffix(".csv"))):
            return key
    return None


@cache
def preset(name: str) -> Lengths:
    """The histogram of one of ``PRESETS``."""
    key = preset_key(name)
    if key is None:
        raise InputError(f"{name!r} is not a preset. Choose one of {', '.join(PRESETS)}.")
    lines = (files(__package__) / "data" / PRESETS[key].file).read_text(encoding="utf-8").splitlines()
    table = np.loadtxt(lines, delimiter=",", skiprows=1, dtype=np.int64)
    return Lengths.from_histogram(table[:, 0], table[:, 1], PRESETS[key].title)


def _squeezed(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))
