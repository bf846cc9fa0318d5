"""Tells from shapes whether an argument can hold the tokens of a loop's next turn."""

from dataclasses import dataclass

Shape = tuple[int, ...]
Name = str | int  # A keyword, or a place among the positional arguments.


@dataclass(frozen=True, slots=True)
class Feedback:
    """The argument that takes one turn's tokens to the next, as it was in one turn."""

    name: Name | None  # None for frames, which come back in the first argument.
    rows: int
    width: int
    time_axis: int = 1

    def followed_by(self, shape: Shape) -> "Feedback | None":
        """With a cache it is one token wide. Without one it grows, until the loop crops it."""
        for rows, width in _readings(shape, self.time_axis, self.rows):
            if width in (1, self.width + 1) or width == self.width:
                return Feedback(self.name, rows, width, self.time_axis)
        return None


def first_two(name: Name, before: Shape, now: Shape) -> tuple[Feedback, Feedback] | None:
    """The first turn and the second, if an argument can have had these shapes in them."""
    pairs = [
        (Feedback(name, *first, axis), Feedback(name, *second, axis))
        for axis in (1, 0)
        for first in _readings(before, axis)
        for second in _readings(now, axis)
        if second[1] in (1, first[1] + 1)
    ]
    same_rows = (pair for pair in pairs if pair[0].rows == pair[1].rows)
    # A beam search may start from one row, and a loop may drop the rows that end.
    other_rows = (pair for pair in pairs if len(before) == len(now) == 2 and (pair[0].time_axis or pair[0].rows == 1))
    return next(same_rows, None) or next(other_rows, None)


def _readings(shape: Shape, time_axis: int, rows: int = 0) -> list[tuple[int, int]]:
    """As rows and width."""
    if len(shape) == 2:
        return [(shape[1 - time_axis], shape[time_axis])]
    size = shape[0] if shape else 1
    return [(1, size), (size, 1)] if rows == 1 else [(size, 1), (1, size)]
