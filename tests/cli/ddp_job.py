"""A DDP job with uneven work, whose time is set by sleeping. At exit each rank prints its collectives since the end."""

import atexit
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

SECONDS_PER_POSITION = 0.004
WIDTHS = [[30, 4, 30, 4, 30, 30], [4, 30, 4, 30, 4, 4, 4, 4]]  # By rank. The first runs out of batches early.
LOADING_SECONDS = 0.15  # For each batch, on rank 1 alone.
ACCUMULATED_WIDTH = 4  # Of a step before those, in which the ranks do not meet.


class Slow(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn = nn.Embedding(9, 2, padding_idx=0), nn.GRU(2, 3, batch_first=True)
        self.register_buffer("scale", torch.ones(1))  # DDP broadcasts buffers in every forward.

    def forward(self, ids):
        pause = SECONDS_PER_POSITION * min(ids.size(1), 30)  # Re-runs try rows of thousands.
        time.sleep(pause)
        output = self.rnn(self.embed(ids))[0] * self.scale
        output.register_hook(lambda _: time.sleep(pause))
        return output


def batch(width):
    ids = torch.ones(2, width, dtype=torch.long)
    ids[1, width // 2 :] = 0
    return ids


def load(widths):
    time.sleep(LOADING_SECONDS * dist.get_rank())
    return batch(*widths)


def main():
    dist.init_process_group("gloo")
    rank, group = dist.get_rank(), dist.group.WORLD
    model = nn.parallel.DistributedDataParallel(Slow())
    with model.no_sync():
        model(batch(ACCUMULATED_WIDTH)).sum().backward()
    with model.join():
        for ids in torch.utils.data.DataLoader(WIDTHS[rank], collate_fn=load):
            model(ids).sum().backward()
    during = group._get_sequence_number_for_group()
    atexit.register(
        lambda: sys.stdout.write(f"{rank}: {during} then {group._get_sequence_number_for_group() - during}\n")
    )
    return model


if __name__ == "__main__":
    model = main()
