"""This process's place in a distributed job, as its launcher tells it."""

import os
import platform
import sys
import time
from collections.abc import Iterator

from ..results.ranks import MAX_RANKS, Origin, Ranks

_STARTED = time.time()  # A job's processes overlap in time, even if their profiles do not.
# The variables with a process's rank and the number of ranks, under torchrun, Open MPI's mpirun and srun.
# A launcher inherits the variables of the one that started it, so the innermost comes first.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
_JOB_NAMES = ("SLURM_JOB_ID", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT")


def this_rank() -> Ranks | None:
    """This process's place in a job; None outside one. It talks to no peer."""
    place = next(((rank, size) for rank, size in _places() if 0 <= rank < size <= MAX_RANKS), None)
    if place is None:
        return None
    job = "/".join(os.environ[name] for name in _JOB_NAMES if name in os.environ)
    return Ranks(place[1], Origin(place[0], job, platform.node(), _STARTED, time.time()))


def rank_file(rank: int, suffix: str) -> str:
    """The name of what a rank writes in the job's folder."""
    return f"rank-{rank:05d}{suffix}"


def _places() -> Iterator[tuple[int, int]]:
    """Each rank and world size that something claims for this process, the most reliable first."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        yield distributed.get_rank(), distributed.get_world_size()
    for names in _LAUNCHERS:
        try:
            rank, size = (int(os.environ[name]) for name in names)
        except (KeyError, ValueError):
            continue
        if size > 1 or names == _LAUNCHERS[0]:  # srun also starts plain scripts and shells.
            yield rank, size
