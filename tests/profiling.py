"""Small helpers for tests that profile a model."""

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import jupyter_rnnprof as rp

LENGTHS = (9, 4, 7, 2)
ROWS, WIDTH, POSITIONS = len(LENGTHS), max(LENGTHS), sum(LENGTHS)
FEATURES, HIDDEN, CLASSES, WORDS = 6, 10, 5, 40
LSTM_MACS = 4 * HIDDEN * (FEATURES + HIDDEN)
HEAD_MACS = HIDDEN * CLASSES


def profiled(model, *args, backward=False, options=None, **kwargs):
    """The profile of one call, which must have gone without any failure of the profiler."""
    with rp.profile(**(options or {})) as run:
        output = model(*args, **kwargs)
        if backward:
            (output[0] if isinstance(output, tuple) else output).sum().backward()
    assert run._result.failure is None
    return run


def by_name(run):
    return {layer.name: layer for layer in run.layers}


def is_real(lengths=LENGTHS, width=WIDTH, left=False):
    mask = torch.arange(width) < torch.tensor(lengths)[:, None]
    return mask.flip(1) if left else mask


def floats(lengths=LENGTHS, width=WIDTH, fill=0.0, left=False, features=FEATURES):
    """A batch-first batch. With ``fill=None`` the padding is noise."""
    x = torch.randn(len(lengths), width, features)
    return x if fill is None else x.masked_fill(~is_real(lengths, width, left)[..., None], fill)


def ids(lengths=LENGTHS, width=WIDTH, pad=0, left=False):
    return torch.randint(3, WORDS, (len(lengths), width)).masked_fill(~is_real(lengths, width, left), pad)


class Dense(nn.Module):
    """Ignores every argument but the first."""

    def __init__(self, batch_first=True, features=FEATURES):
        super().__init__()
        self.rnn = nn.LSTM(features, HIDDEN, batch_first=batch_first)

    def forward(self, x, *others, **named):
        return self.rnn(x)[0]


class Tagger(nn.Module):
    """Packs if it is given lengths."""

    def __init__(self, padding_idx=0, dropout=0.0):
        super().__init__()
        self.embed = nn.Embedding(WORDS, FEATURES, padding_idx=padding_idx)
        self.drop = nn.Dropout(dropout)
        self.rnn = nn.LSTM(FEATURES, HIDDEN, batch_first=True)
        self.head = nn.Linear(HIDDEN, CLASSES)

    def forward(self, tokens, lengths=None):
        x = self.drop(self.embed(tokens))
        if lengths is None:
            return self.head(self.rnn(x)[0])
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return self.head(pad_packed_sequence(self.rnn(packed)[0], batch_first=True)[0])
