"""Models that talk to other ranks themselves, in a real gloo group of one."""

import pickle
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

import jupyter_rnnprof as rp
from jupyter_rnnprof.distributed.launcher import this_rank

TALK = {
    "in forward": lambda x: dist.all_reduce(x.detach().clone()),
    "in backward": lambda x: x.register_hook(lambda gradient: dist.all_reduce(gradient.clone())),
    "by a barrier": lambda x: dist.barrier(),
    "in objects": lambda x: dist.all_gather_object([None], len(x)),
}


@pytest.fixture
def group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # init_process_group replaces it.
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


class Talker(nn.Module):
    def __init__(self, talk):
        super().__init__()
        self.rnn, self.talk = nn.GRU(2, 3, batch_first=True), talk

    def forward(self, x, lengths):
        output = self.rnn(x)[0]
        self.talk(output)
        return output


@pytest.mark.parametrize("where", TALK)
def test_no_rerun_repeats_a_models_own_collective(group, where):
    model = nn.parallel.DistributedDataParallel(Talker(TALK[where]))
    with rp.profile() as run:
        for width in (5, 8):
            model(torch.randn(2, width, 2), torch.tensor([width, 3])).sum().backward()
        collectives = group._get_sequence_number_for_group()
    run.compare(budget=0.1)
    run._session.calibrate(budget=0.1)
    assert group._get_sequence_number_for_group() == collectives
    assert run.forward.macs == 2 * (5 + 8) * 3 * 3 * (2 + 3)


def test_a_process_group_gives_the_rank_where_no_launcher_does(group):
    assert (this_rank().origin.rank, this_rank().world_size) == (0, 1)


def test_the_collectives_are_torchs_own_again_afterwards(group):
    before = dist.all_reduce, vars(nn.parallel.DistributedDataParallel).copy()
    with rp.profile(rerun=False) as run:
        nn.parallel.DistributedDataParallel(Talker(TALK["in forward"]))(torch.ones(2, 5, 2), torch.tensor([5, 3]))
    assert run.timing.collectives > 0
    assert before[0] is dist.all_reduce
    assert before[1] == vars(nn.parallel.DistributedDataParallel)


def test_a_collective_that_a_script_took_while_profiled_can_be_saved_and_looked_up(group):
    own = dist.all_reduce
    with rp.profile(rerun=False):
        kept = dist.all_reduce
        assert pickle.loads(pickle.dumps(kept)) is own
    assert pickle.loads(pickle.dumps(kept)) is own
    assert own in {kept}
    assert kept in {own}
