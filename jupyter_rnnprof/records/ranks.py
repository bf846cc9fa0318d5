"""Which ranks of a distributed job a profile covers."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Ranks:
    """The ranks of a distributed job."""

    world_size: int
