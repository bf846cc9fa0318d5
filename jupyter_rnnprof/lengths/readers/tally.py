"""What the readers of length files collect, and the limits that they share."""

from array import array

import numpy as np

from ...support.errors import InputError
from ..distribution import Lengths

MAX_FILE_BYTES = 2 * 2**30
MAX_FILE_ROWS = 50_000_000
MAX_LINE_CHARS = 16 * 2**20
# Layouts and columns are chosen from this many rows, and then every row is checked.
SAMPLE_ROWS = 1000


class LengthTally:
    """Lengths at four bytes each, and their counts if the file is a histogram."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.lengths = array("i")
        self.counts = array("q")

    def check_size(self) -> None:
        check_rows(self.label, len(self.lengths))

    def ends_in_its_sum(self) -> bool:
        lengths = np.frombuffer(self.lengths, dtype=np.intc)
        return bool(lengths[:-1].sum(dtype=np.int64) == lengths[-1])

    def result(self) -> Lengths:
        self.check_size()
        lengths = np.frombuffer(self.lengths, dtype=np.intc)
        if self.counts:
            return Lengths.from_histogram(lengths, np.frombuffer(self.counts, dtype=np.int64), self.label)
        return Lengths.from_rows(lengths, self.label)


def check_rows(label: str, rows: int) -> None:
    if rows > MAX_FILE_ROWS:
        raise InputError(f"{label} has more than the limit of {MAX_FILE_ROWS:,} rows. Save a length,count histogram.")


def check_bytes(label: str, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(f"{label} is over the limit of {MAX_FILE_BYTES >> 30} GiB. Save a length,count histogram.")
