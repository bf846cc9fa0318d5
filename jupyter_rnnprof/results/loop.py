"""The user's code around the model."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class UserLoop:
    """What was seen of it. None is unknown."""

    dataset_rows: int | None = None  # In one pass of the loader that fed the main mode.
