import pytest

from jupyter_rnnprof.distributed.launcher import this_rank


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        ("RANK=1 WORLD_SIZE=4", (1, 4)),
        ("RANK=0 WORLD_SIZE=1", (0, 1)),
        ("RANK=4 WORLD_SIZE=4", None),
        ("RANK=gold WORLD_SIZE=4", None),
        ("SLURM_PROCID=2 SLURM_STEP_NUM_TASKS=3", (2, 3)),
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1", None),
        ("SLURM_PROCID=0 SLURM_NTASKS=8", None),  # A batch script itself.
        ("SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 RANK=9 WORLD_SIZE=16", (9, 16)),  # srun starts one torchrun a node.
        ("OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=6", (5, 6)),
        # mpirun in a Slurm job starts one daemon a node by srun, and a node's ranks all inherit that daemon's number.
        ("SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=6", (5, 6)),
        ("OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 RANK=9 WORLD_SIZE=16", (9, 16)),
    ],
)
def test_the_rank_comes_from_the_launchers_variables(monkeypatch, variables, place):
    monkeypatch.setattr("os.environ", dict(each.split("=") for each in variables.split()))
    ranks = this_rank()
    assert (ranks and (ranks.origin.rank, ranks.world_size)) == place
