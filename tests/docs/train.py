"""The script that the guide's commands profile: one epoch of a packed GRU, alone or as a rank of a job."""

import sys

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.rnn = nn.Linear(4, 8), nn.GRU(8, 8, batch_first=True)

    def forward(self, frames, lengths):
        return self.rnn(pack_padded_sequence(self.project(frames), lengths, True, enforce_sorted=False))[1][0]


torch.manual_seed(0)
model = Encoder()
if torch.distributed.is_torchelastic_launched():
    torch.distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)
lengths = torch.randint(3, 30, (32,))
if "--bucket" in sys.argv:
    lengths = lengths.sort().values
for batch in lengths.split(4):
    model(pad_sequence([torch.randn(length, 4) for length in batch], batch_first=True), batch).sum().backward()
if torch.distributed.is_initialized():
    torch.distributed.destroy_process_group()
