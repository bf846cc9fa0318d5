"""Small models that leak, and models that look as if they might. A leaking line ends in "# leaks".

Each body takes the model, the embedded batch, the lengths and the mask of real positions. One that leaks has a
second branch, which runs the code that the profiler offered.
"""

import random
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from jupyter_rnnprof.results.leak import Cause

LENGTHS = torch.tensor([5, 14, 8, 11, 3])
WORDS, SIZE = 50, 8


def batch(left=False, lengths=LENGTHS, width=None):
    width = width or int(lengths.max())
    ids = torch.randint(1, WORDS, (len(lengths), width), generator=torch.Generator().manual_seed(1))
    ids = ids * (torch.arange(width) < lengths[:, None])
    return ids.flip(1) if left else ids


class Sinusoids(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", (torch.arange(64.0)[:, None] / torch.arange(1, SIZE + 1)).sin())

    def forward(self, x):
        return x + self.table[: x.size(1)]  # leaks


class Net(nn.Module):
    def __init__(self, body, code=None):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.code = body, code
        self.embed, self.places = nn.Embedding(WORDS, SIZE, padding_idx=0), nn.Embedding(64, SIZE)
        self.rnn = nn.LSTM(SIZE, SIZE, 2, batch_first=True, dropout=0.5)
        self.both, self.cell = nn.GRU(SIZE, SIZE // 2, batch_first=True, bidirectional=True), nn.GRUCell(SIZE, SIZE)
        self.time_major, self.across = nn.LSTM(SIZE, SIZE), nn.MultiheadAttention(SIZE, 2)
        self.batch_norm, self.group_norm = nn.BatchNorm1d(SIZE), nn.GroupNorm(2, SIZE)
        self.instance_norm, self.layer_norm = nn.InstanceNorm1d(SIZE), nn.LayerNorm(SIZE)
        self.conv, self.second = nn.Conv1d(SIZE, SIZE, 3, padding=1), nn.Conv1d(SIZE, SIZE, 3, padding=1)
        self.strided = nn.Conv1d(SIZE, SIZE, 3, stride=2)
        self.attention = nn.MultiheadAttention(SIZE, 2, dropout=0.3, batch_first=True)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(SIZE, 2, 16, batch_first=True), 2)
        self.linear, self.score, self.head = nn.Linear(SIZE, SIZE), nn.Linear(SIZE, 1), nn.Linear(SIZE, WORDS)
        self.drop, self.sinusoids = nn.Dropout(0.7), Sinusoids()

    def forward(self, ids, lengths):
        self.ids, self.lengths = ids, lengths
        return self.body(self, self.drop(self.embed(ids)), lengths, ids != 0)

    def mended(self, x, gives="out", **layers):
        names = {"torch": torch, "x": x, "lengths": self.lengths, **layers}
        exec(self.code, names)
        return names[gives]


@dataclass
class Case:
    body: object
    cause: Cause | None = None
    layer: str | None = "model"
    left: bool = False
    training: bool = True


LEAKING, CLEAN = {}, {}


def leaking(cause, layer="model", **options):
    return lambda body: LEAKING.setdefault(body.__name__, Case(body, cause, layer, **options)).body


def clean(**options):
    return lambda body: CLEAN.setdefault(body.__name__, Case(body, **options)).body


def packed(rnn, x, n):
    out, state = rnn(pack_padded_sequence(x, n, True, False))
    return pad_packed_sequence(out, True)[0], state


def mean(x, real):
    return (x * real[..., None]).sum(1) / real.sum(1, keepdim=True)


def rotated(x):
    angles = torch.arange(x.size(1))[:, None] / torch.arange(1.0, SIZE // 2 + 1)
    one, other = x.chunk(2, -1)
    return torch.cat([one * angles.cos() - other * angles.sin(), one * angles.sin() + other * angles.cos()], -1)


@leaking(Cause.LAST_COLUMN)
def last_column(m, x, n, real):
    out = m.rnn(x)[0]
    return m.head(m.mended(out) if m.code else out[:, -1])  # leaks


@leaking(Cause.LAST_COLUMN)
def last_column_after_unpacking(m, x, n, real):
    out = packed(m.rnn, x, n)[0]
    return m.head(m.mended(out) if m.code else out[:, -1])  # leaks


@leaking(Cause.FIRST_COLUMN, left=True)
def first_column_of_left_padded_rows(m, x, n, real):
    out = m.encoder(x, src_key_padding_mask=~real)
    return m.head(m.mended(out) if m.code else out[:, 0])  # leaks


@leaking(Cause.FINAL_STATE, "model.rnn")
def dense_final_state(m, x, n, real):
    state = m.mended(x, "state", rnn=m.rnn) if m.code else m.rnn(x)[1]  # leaks
    return m.head(state[0][-1])


@leaking(Cause.LOOP)
def final_state_of_a_cell_loop(m, x, n, real):
    state = x.new_zeros(len(x), SIZE)
    if m.code:
        return m.head(m.mended(x, "state", cell=m.cell, state=state))
    for position in range(x.size(1)):
        state = m.cell(x[:, position], state)  # leaks
    return m.head(state)


@leaking(Cause.REVERSE_DIRECTION, "model.both")
def dense_bidirectional(m, x, n, real):
    return m.head(m.mended(x, rnn=m.both) if m.code else m.both(x)[0])  # leaks


@leaking(Cause.MEAN)
def mean_over_the_width(m, x, n, real):
    return m.head(m.mended(x) if m.code else x.mean(1))  # leaks


@leaking(Cause.MEAN)
def mean_over_the_unpacked_width_before_batch_norm(m, x, n, real):
    out = packed(m.rnn, x, n)[0]
    return m.batch_norm(m.mended(out) if m.code else out.mean(1))  # leaks


@leaking(Cause.MEAN)
def masked_sum_divided_by_the_width(m, x, n, real):
    out = m.linear(x) * real[..., None]
    return m.mended(out) if m.code else out.sum(1) / out.size(1)  # leaks


@leaking(Cause.MEAN)
def mean_of_rows_that_it_pads_itself(m, x, n, real):
    out = nn.utils.rnn.pad_sequence([m.linear(row[:length]) for row, length in zip(x, n, strict=True)], True)
    return m.mended(out) if m.code else out.mean(1)  # leaks


@leaking(Cause.MAX)
def max_pooling(m, x, n, real):
    out = m.rnn(x)[0]
    return m.head(m.mended(out) if m.code else out.max(1).values)  # leaks


@leaking(Cause.SOFTMAX)
def attention_pooling(m, x, n, real):
    scores = m.score(x)[..., 0]
    weights = m.mended(scores) if m.code else scores.softmax(1)  # leaks
    return m.head((weights[..., None] * x).sum(1))


@leaking(Cause.BATCH_NORM, "model.batch_norm")
def batch_norm_over_positions(m, x, n, real):
    return m.head((m.mended(x.mT, norm=m.batch_norm) if m.code else m.batch_norm(x.mT)).mT)  # leaks


@leaking(Cause.BATCH_NORM, "model.batch_norm")
def batch_norm_after_unpacking(m, x, n, real):
    out = packed(m.rnn, x, n)[0].mT
    return (m.mended(out, norm=m.batch_norm) if m.code else m.batch_norm(out)).mT  # leaks


@leaking(Cause.GROUP_NORM, "model.group_norm")
def group_norm(m, x, n, real):
    return m.head((m.mended(x.mT, norm=m.group_norm) if m.code else m.group_norm(x.mT)).mT)  # leaks


@leaking(Cause.INSTANCE_NORM, "model.instance_norm", training=False)
def instance_norm(m, x, n, real):
    return m.head((m.mended(x.mT, norm=m.instance_norm) if m.code else m.instance_norm(x.mT)).mT)  # leaks


@leaking(Cause.CONVOLUTION, "model.second")
def stacked_convolutions(m, x, n, real):
    out = m.conv(x.mT).tanh()
    return m.mended(out, conv=m.second) if m.code else m.second(out)  # leaks


@leaking(Cause.MISSING_MASK, "model.attention")
def attention_without_a_mask(m, x, n, real):
    return m.mended(x, attention=m.attention) if m.code else m.attention(x, x, x)[0]  # leaks


@leaking(Cause.MISSING_MASK, "model.encoder.layers.0.self_attn", training=False)
def encoder_without_a_mask(m, x, n, real):
    return mean(m.mended(x, attention=m.attention) if m.code else m.encoder(x), real)  # leaks


@leaking(Cause.MISSING_MASK, left=True)
def rotary_attention_without_a_mask(m, x, n, real):
    if m.code:
        return m.mended(x, attention=m.attention)
    weights = (rotated(m.linear(x)) @ rotated(x).mT).softmax(-1)  # leaks
    return weights @ x


@leaking(Cause.INVERTED_MASK, "model.attention")
def inverted_mask(m, x, n, real):
    return m.mended(x, attention=m.attention) if m.code else m.attention(x, x, x, real)[0]  # leaks


@leaking(Cause.INVERTED_MASK, "model.encoder.layers.0.self_attn")
def inverted_mask_over_values_that_are_still_zero(m, x, n, real):
    return mean(m.mended(x, attention=m.attention) if m.code else m.encoder.layers[0](x, None, real), real)  # leaks


@leaking(Cause.LEFT_POSITIONS, left=True)
def learnt_positions_of_left_padded_rows(m, x, n, real):
    places = m.mended(x, "position_ids") if m.code else torch.arange(x.size(1))
    return m.head(x + m.places(places))  # leaks


@leaking(Cause.LEFT_POSITIONS, "model.sinusoids", left=True)
def sinusoids_on_left_padded_rows(m, x, n, real):
    return m.head(x + m.sinusoids.table[m.mended(x, "position_ids")] if m.code else m.sinusoids(x))


@leaking(Cause.LEFT_PACKED, left=True)
def packs_left_padded_rows(m, x, n, real):
    if m.code:
        return m.mended(x, rnn=m.rnn).sum(1)
    return m.rnn(pack_padded_sequence(x, n, True, False))[1][0][-1]  # leaks


@leaking(Cause.LEFT_RECURRENT, "model.rnn", left=True)
def state_reads_left_padding(m, x, n, real):
    return (m.mended(x, rnn=m.rnn) if m.code else m.rnn(x)[0])[:, -1]  # leaks


@leaking(Cause.BATCH_FIRST, "model.time_major")
def lstm_without_batch_first(m, x, n, real):
    if m.code and not m.time_major.batch_first:
        m.mended(x, "layer", layer=m.time_major)
    return m.head(m.time_major(x)[0])  # leaks


@leaking(Cause.BATCH_FIRST, "model.across")
def attention_without_batch_first(m, x, n, real):
    if m.code and not m.across.batch_first:
        m.mended(x, "layer", layer=m.across)
    return m.head(m.across(x, x, x, ~real if m.code else None)[0])  # leaks


@leaking(Cause.LOSS, None)
def own_loss_without_ignore_index(m, x, n, real):
    labels = m.mended(m.ids, "labels") if m.code else m.ids
    return functional.cross_entropy(m.head(packed(m.rnn, x, n)[0]).flatten(0, 1), labels.flatten())  # leaks


@leaking(Cause.LAST_COLUMN)
def leak_behind_its_own_loss(m, x, n, real):
    out = m.rnn(x)[0]
    return functional.cross_entropy(m.head(m.mended(out) if m.code else out[:, -1]), m.ids[:, 0])  # leaks


@leaking(Cause.MEAN)
def leak_after_sampling(m, x, n, real):
    z = m.linear(x) + x.exp() * torch.randn_like(x)
    return m.head(m.mended(z) if m.code else z.mean(1)).argmax(-1)  # leaks


@leaking(Cause.CONVOLUTION, "model.strided")
def stride_that_reads_padding_only_after_a_row_of_even_length(m, x, n, real):
    out = functional.pad(m.linear(x).mT, (0, 1))
    return m.mended(out, conv=m.strided) if m.code else m.strided(out)  # leaks


@leaking(Cause.SOFTMAX)
def attention_in_a_loop_over_positions(m, x, n, real):
    out, state = torch.zeros_like(x), mean(x, real)
    for position in range(x.size(1)):
        scores = (x @ state[..., None])[..., 0]
        weights = m.mended(scores) if m.code else scores.softmax(1)  # leaks
        out[:, position] = state = m.cell((weights[:, None] @ x)[:, 0], state)
    return out


@leaking(Cause.OTHER)
def fourier_transform_over_the_width(m, x, n, real):
    return m.head(torch.fft.fft(x, dim=1).real)  # leaks


@clean()
def last_real_position(m, x, n, real):
    return m.head(m.rnn(x)[0][torch.arange(len(n)), n - 1])


@clean()
def packed_bidirectional_tagger(m, x, n, real):
    return m.head(packed(m.both, x, n)[0])


@clean()
def packed_final_state(m, x, n, real):
    return m.head(packed(m.rnn, x, n)[1][0][-1])


@clean()
def language_model_that_returns_a_state_nobody_reads(m, x, n, real):
    out, state = m.rnn(x)
    return m.head(out), state


@clean()
def sum_of_unpacked_outputs(m, x, n, real):
    return packed(m.rnn, x, n)[0].sum(1) / n[:, None]


@clean()
def mask_that_fits_only_the_longest_row(m, x, n, real):
    return mean(packed(m.both, x, n)[0], real)


@clean()
def mask_made_from_the_longest_length(m, x, n, real):
    return mean(m.linear(x), torch.arange(max(n.tolist())) < n[:, None])


@clean()
def time_major_inside(m, x, n, real):
    return m.head(m.time_major(x.transpose(0, 1))[0].flatten(0, 1))


@clean()
def cell_loop_that_keeps_ended_states(m, x, n, real):
    state = x.new_zeros(len(x), SIZE)
    for position in range(x.size(1)):
        state = torch.where(real[:, position, None], m.cell(x[:, position], state), state)
    return m.head(state)


@clean(left=True)
def list_with_a_tensor_for_each_position(m, x, n, real):
    return [m.head(x[:, position]) for position in range(x.size(1))]


@clean()
def one_convolution_over_zeros(m, x, n, real):
    return m.conv(x.mT)


@clean()
def causal_convolutions(m, x, n, real):
    out = functional.conv1d(functional.pad(x.mT, (2, 0)), m.conv.weight, m.conv.bias).relu()
    return m.strided(functional.pad(out, (2, 0)))


@clean()
def masked_encoder(m, x, n, real):
    return m.head(m.encoder(x, src_key_padding_mask=~real)[:, 0])


@clean(training=False)
def sum_after_the_encoders_fast_path(m, x, n, real):
    return m.encoder(x, src_key_padding_mask=~real).sum(1)


@clean()
def causal_attention_without_a_padding_mask(m, x, n, real):
    return m.head(functional.scaled_dot_product_attention(x, x, m.linear(x), dropout_p=0.5, is_causal=True))


@clean(left=True)
def masked_rotary_attention_on_left_padded_rows(m, x, n, real):
    scores = rotated(m.linear(x)) @ rotated(x).mT
    return scores.masked_fill(~real[:, None], -1e9).softmax(-1) @ x


@clean(left=True)
def token_put_before_left_padding(m, x, n, real):
    joined = torch.cat([m.places.weight[:1].expand(len(x), 1, -1), x], 1)
    return m.attention(joined, joined, joined, functional.pad(~real, (1, 0)))[0]


@clean()
def softmax_that_is_masked_afterwards(m, x, n, real):
    weights = m.score(x)[..., 0].softmax(1) * real
    return ((weights / weights.sum(1, keepdim=True))[..., None] * x).sum(1)


@clean()
def mean_that_is_scaled_back(m, x, n, real):
    return m.head(x.mean(1) * x.size(1) / n[:, None])


@clean()
def batch_norm_over_pooled_rows(m, x, n, real):
    return m.head(m.batch_norm(mean(m.linear(x), real)).relu())


@clean()
def batch_norm_over_real_positions(m, x, n, real):
    return m.head(m.batch_norm(m.linear(x)[real]))


@clean(training=False)
def batch_norm_with_running_statistics(m, x, n, real):
    return m.head(m.batch_norm(x.mT).mT)


@clean()
def contrastive_loss_over_the_rows(m, x, n, real):
    rows = functional.normalize(mean(m.layer_norm(m.linear(x)), real))
    return functional.cross_entropy(rows @ rows.T, torch.arange(len(rows)))


@clean()
def rows_shares_of_the_loss(m, x, n, real):
    return (functional.cross_entropy(m.head(x).mT, m.ids, reduction="none") * real).sum(1) / real.sum()


@clean()
def own_loss_with_ignore_index(m, x, n, real):
    return functional.cross_entropy(m.head(m.rnn(x)[0])[:, :-1].mT, m.ids[:, 1:], ignore_index=0)


@clean(left=True)
def samples_noise_masks_and_tokens(m, x, n, real):
    z = m.linear(x) + torch.randn_like(x) * (torch.rand(x.shape) > 0.2) * torch.bernoulli(torch.full_like(x, 0.8))
    tokens = torch.distributions.Categorical(logits=m.head(functional.gumbel_softmax(z))).sample()
    return m.embed(tokens) + torch.distributions.Normal(z, 1.0).rsample()


@clean()
def masks_at_random_with_numpy_in_training(m, x, n, real):
    if m.training:
        x = x * torch.from_numpy(np.random.rand(*x.shape) > random.uniform(0.1, 0.3))
    return m.head(x)


@clean()
def returns_its_share_of_padding(m, x, n, real):
    return m.head(x), (~real).float().mean()


@clean(training=False)
def float_mask_on_the_fast_path(m, x, n, real):
    return m.encoder.layers[0](x, src_key_padding_mask=(~real).float())


@clean()
def half_precision_inside(m, x, n, real):
    with torch.autocast("cpu", torch.bfloat16):
        return m.head(mean(m.encoder(x, src_key_padding_mask=~real), real))
