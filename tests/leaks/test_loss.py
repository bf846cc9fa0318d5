"""Padded positions that reach a loss, or a pooling, in the cell."""

import gc
import operator
import weakref
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import jupyter_rnnprof as rp
from jupyter_rnnprof.analysis.leaks.loss import loss_leaks, pooling_leaks
from jupyter_rnnprof.results.leak import Cause
from tests.profiling import CLASSES, FEATURES, HIDDEN, LENGTHS, POSITIONS, ROWS, WIDTH, WORDS, floats, ids, is_real

SHARE = 1 - POSITIONS / (ROWS * WIDTH)
SHIFTED_SHARE = 1 - (POSITIONS - ROWS) / (ROWS * (WIDTH - 1))
OTHER = (3, 9, 5, 6)
REAL, N = is_real(), torch.tensor(LENGTHS)


class Net(nn.Module):
    """``last`` is applied to the recurrent layer's output."""

    def __init__(self, outputs=WORDS, last=None, batch_first=True):
        super().__init__()
        self.embed = nn.Embedding(WORDS, FEATURES, padding_idx=0)
        self.rnn = nn.GRU(FEATURES, HIDDEN, batch_first=batch_first)
        self.head, self.last = nn.Linear(HIDDEN, outputs), last or (lambda head, x: head(x))

    def forward(self, x):
        return self.last(self.head, self.rnn(x if x.is_floating_point() else self.embed(x))[0])


class Translator(Net):
    def forward(self, source, target):
        return self.head(self.rnn(self.embed(target), self.rnn(self.embed(source))[1])[0])


class Strided(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv1d(FEATURES, HIDDEN, 3, stride=2, padding=1), nn.Linear(HIDDEN, CLASSES + 2)

    def forward(self, x):
        return self.head(self.conv(x.mT).mT)


class Focal(nn.Module):
    def forward(self, scores, target):
        terms = F.cross_entropy(scores.transpose(1, 2), target, reduction="none")
        return ((1 - (-terms).exp()) ** 2 * terms).mean()


class Chain(nn.Module):
    """As a CRF, it has weights and takes the mask."""

    def __init__(self):
        super().__init__()
        self.moves = nn.Parameter(torch.zeros(WORDS, WORDS))

    def forward(self, scores, tags, mask):
        return ((scores.gather(2, tags[..., None])[..., 0] + self.moves[tags, tags]) * mask).sum()


def flat(scores, target, **settings):
    return F.cross_entropy(scores.reshape(-1, scores.size(-1)), target.reshape(-1), **settings)


def terms(scores, target):
    return flat(scores, target, reduction="none").view(target.shape)


def picked(scores, target):
    return -scores.log_softmax(-1).gather(-1, target[..., None]).squeeze(-1)


def ctc(scores, lengths):
    ones = torch.ones(ROWS).long()
    return F.ctc_loss(scores.log_softmax(2).transpose(0, 1), ones[:, None], torch.as_tensor(lengths), ones)


def unpacked(net, x, batch_first=True):
    packed = pack_padded_sequence(net.embed(x), N, batch_first=True, enforce_sorted=False)
    return pad_packed_sequence(net.rnn(packed)[0], batch_first=batch_first)[0]


def by_column(scores, target, **settings):
    return sum(F.cross_entropy(scores[:, t], target[:, t], **settings) for t in range(WIDTH))


def attended(x, masked=False):
    scores = x[..., 0].masked_fill(~REAL, -torch.inf) if masked else x[..., 0]
    return (scores.softmax(1)[..., None] * x).sum(1)


@pytest.fixture(scope="module")
def c():
    """What the cells use."""
    torch.manual_seed(0)
    return SimpleNamespace(
        net=Net(),
        frames=Net(FEATURES),
        pooled=Net(WIDTH, lambda head, x: head(x[torch.arange(ROWS), N - 1])),
        forecast=Net(WIDTH * FEATURES, lambda head, x: head(x[:, 0]).view(ROWS, WIDTH, FEATURES)),
        square=Net(WIDTH),
        flat=Net(last=lambda head, x: head(x.flatten(0, 1))),
        zeroed=Net(FEATURES, lambda head, x: head(x) * REAL[..., None]),
        major=Net(batch_first=False),
        translator=Translator(),
        strided=Strided(),
        chain=Chain(),
        x=ids(),
        y=ids(),
        left=ids(left=True),
        other=ids(OTHER),
        wide=ids((12, 3, 5, 8), 12),
        tags=torch.randint(3, (ROWS, WIDTH)) * REAL,
        noise=torch.randint(1, WIDTH, (ROWS, WIDTH)),
        signal=floats(),
        target=floats(),
    )


def watched(cell, *args, **options):
    with rp.profile(rerun=False, **options) as run:
        cell(*args)
    assert run._result.failure is None
    return run._session._watcher.ledger


LEAKING = {
    "flattened": (lambda c: flat(c.net(c.x), c.y).backward(), SHARE),
    "a module": (lambda c: nn.CrossEntropyLoss()(c.net(c.x).mT, c.y), SHARE),
    "a module of the user's": (lambda c: Focal()(c.net(c.x), c.y), SHARE),
    "nll": (lambda c: nn.NLLLoss()(nn.LogSoftmax(-1)(c.net(c.x)).flatten(0, 1), c.y.flatten()), SHARE),
    "zeroed scores": (lambda c: flat(c.net(c.x) * REAL[..., None], c.y), SHARE),
    "a wrong ignore_index": (lambda c: flat(c.net(c.x), c.y, ignore_index=1), SHARE),
    "a pad value that is a class": (lambda c: flat(c.net(c.x), c.tags), SHARE),
    "any target at the padding": (lambda c: flat(c.net(c.x), c.noise), SHARE),
    "as many classes as positions": (lambda c: flat(c.square(c.x), c.noise), SHARE),
    "a square batch": (lambda c: flat(c.net(c.x[:, :ROWS]), c.noise[:, :ROWS]), 2 / 16),
    "on the left": (lambda c: flat(c.net(c.left), c.left), SHARE),
    "time-major": (lambda c: flat(c.major(c.x.T), c.y.T), SHARE),
    "flattened by the model": (lambda c: flat(c.flat(c.x), c.y), SHARE),
    "a shifted output": (lambda c: flat(c.net(c.x)[:, :-1].contiguous(), c.x[:, 1:]), SHIFTED_SHARE),
    "a shifted input": (lambda c: flat(c.net(c.x[:, :-1]), c.x[:, 1:]), SHIFTED_SHARE),
    "shifted on the left": (lambda c: flat(c.net(c.left)[..., :-1, :], c.left[:, 1:]), (14 - 3) / 32),
    "only prompts ignored": (lambda c: flat(c.net(c.x), c.y.masked_fill(is_real((3, 1, 2, 1)), -100)), 14 / (36 - 7)),
    "reduced afterwards": (lambda c: terms(c.net(c.x), c.y).sum(1).mean(), SHARE),
    "gathered by hand": (lambda c: picked(c.net(c.x), c.y).mean(), SHARE),
    "one call's sum less another's": (
        lambda c: operator.sub(*(picked(c.net(c.x), y).sum(1) for y in (c.y, c.y))),
        SHARE,
    ),
    "an inverted mask": (lambda c: terms(c.net(c.x), c.y)[~REAL].mean(), 1.0),
    "one-hot": (lambda c: -(F.one_hot(c.y, WORDS) * c.net(c.x).log_softmax(-1)).sum(-1).mean(), SHARE),
    "the target's own lengths": (lambda c: flat(c.translator(c.x, c.other), c.other), 1 - sum(OTHER) / 36),
    "a target of another width": (lambda c: flat(c.translator(c.x, c.wide)[:, 1:], c.wide[:, 1:]), 20 / 44),
    "one by one": (lambda c: flat(c.net.head(c.net.rnn(c.net.embed(c.x))[0]), c.y), SHARE),
    "one by one, flattened": (lambda c: flat(c.net.head(c.net.rnn(c.net.embed(c.x))[0].flatten(0, 1)), c.y), SHARE),
    "one by one, packed": (lambda c: flat(c.net.head(unpacked(c.net, c.x)), c.y), SHARE),
    "a loop over columns": (lambda c: by_column(c.net(c.x), c.y), SHARE),
    "masked, then averaged": (lambda c: (terms(c.net(c.x), c.y) * REAL.float()).mean(), SHARE),
    "zeros in both, averaged": (lambda c: F.mse_loss(c.zeroed(c.signal), c.target), SHARE),
    "mse": (lambda c: F.mse_loss(c.frames(c.signal), c.target), SHARE),
    "l1": (lambda c: nn.L1Loss()(c.target, c.frames(c.signal)), SHARE),
    "bce": (lambda c: F.binary_cross_entropy(c.frames(c.signal).sigmoid(), (c.target > 0).float()), SHARE),
    "squares by hand": (lambda c: ((c.frames(c.signal) - c.target) ** 2).mean(), SHARE),
    "ctc": (lambda c: ctc(c.net(c.x), (WIDTH,) * ROWS), SHARE),
    "ctc after a stride": (lambda c: ctc(c.strided(c.signal), torch.full((ROWS,), 5)), 1 - (5 + 2 + 4 + 1) / 20),
}
CLEAN = {
    "ignore_index": lambda c: flat(c.net(c.x), c.y, ignore_index=0).backward(),
    "zeroed and ignored": lambda c: flat(c.net(c.x) * REAL[..., None], c.y, ignore_index=0),
    "-100": lambda c: nn.CrossEntropyLoss()(c.net(c.x).permute(0, 2, 1), c.y.masked_fill(~REAL, -100)),
    "a class weight": lambda c: nn.CrossEntropyLoss(torch.arange(WORDS).float())(c.net(c.x).transpose(1, 2), c.y),
    "multiplied": lambda c: (terms(c.net(c.x), c.y) * REAL).sum() / REAL.sum(),
    "filled in place": lambda c: picked(c.net(c.x), c.y).masked_fill_(~REAL, 0).sum(),
    "where": lambda c: torch.where(REAL, terms(c.net(c.x), c.y), 0).sum(),
    "indexed terms": lambda c: terms(c.net(c.x), c.y)[REAL].mean(),
    "selected terms": lambda c: terms(c.net(c.x), c.y).masked_select(REAL).mean(),
    "indexed scores": lambda c: F.cross_entropy(c.net(c.x)[REAL], c.y[REAL]),
    "row by row": lambda c: F.cross_entropy(c.net(c.x)[1, :4], c.y[1, :4]),
    "gathered": lambda c: F.cross_entropy(c.net(c.x)[torch.arange(ROWS), N - 1], N),
    "shifted": lambda c: flat(c.net(c.x)[:, :-1], c.x[:, 1:], ignore_index=0),
    "a real target after left padding": lambda c: flat(c.net(c.left)[:, :-1], c.left[:, 1:], ignore_index=0),
    "the target's own lengths": lambda c: flat(c.translator(c.x, c.other), c.other, ignore_index=0),
    "one by one, packed": lambda c: flat(c.net.head(unpacked(c.net, c.x)), c.y, ignore_index=0),
    "masked frames": lambda c: F.mse_loss(c.frames(c.signal) * REAL[..., None], c.target, reduction="sum"),
    "a loop over columns": lambda c: by_column(c.net(c.x), c.y, ignore_index=0),
    "the mean of each masked column": lambda c: [
        column.mean() for each in [terms(c.net(c.x), c.y) * REAL] for column in (each[:, t] for t in range(WIDTH))
    ],
    "a stop flag beside a masked loss": lambda c: [
        (
            F.binary_cross_entropy_with_logits(out[..., 0], (~is_real((N - 1).tolist())).float()),
            flat(out, c.y, ignore_index=0),
        )
        for out in [c.net(c.x)]
    ],
    "masked by the model": lambda c: ((c.zeroed(c.signal) - c.target) ** 2).sum() / POSITIONS,
    "weights": lambda c: F.binary_cross_entropy_with_logits(
        c.frames(c.signal), c.target, REAL[..., None].float(), reduction="sum"
    ),
    "ctc": lambda c: ctc(c.net(c.x), N),
    "ctc after a stride": lambda c: ctc(c.strided(c.signal), (N + 1) // 2),
}
UNCHECKED = {
    "no loss": lambda c: c.net(c.x).argmax(-1),
    "no target": lambda c: c.net(c.x).square().mean().backward(),
    "no padding": lambda c: flat(c.net(c.noise), c.noise),
    "pooled": lambda c: F.cross_entropy(c.pooled(c.x), N - 1),
    "as many labels as positions": lambda c: F.mse_loss(c.pooled(c.x), c.noise.float()),
    "a forecast as long as its input": lambda c: F.mse_loss(c.forecast(c.signal), floats(fill=None)),
    "a full target beside a padded source": lambda c: flat(c.translator(c.x, c.noise), c.noise),
    "packed": lambda c: F.cross_entropy(*(pack_padded_sequence(x, N, True, False).data for x in (c.net(c.x), c.y))),
    "a CRF": lambda c: c.chain(c.net(c.x), c.y, REAL).backward(),
    "one position more than the mask": lambda c: (terms(c.net(c.x), c.y) * is_real((9, 5, 8, 3))).sum(),
    "overwritten": lambda c: [(each := terms(c.net(c.x), c.y)).__setitem__(~REAL, 1.0), each.sum()],
    "a mean with weights that make up for it": lambda c: (terms(c.net(c.x), c.y) * (REAL / REAL.float().mean())).mean(),
    "a mean that is rescaled": lambda c: (terms(c.net(c.x), c.y) * REAL).mean() / REAL.float().mean(),
    "a mean of zeros, rescaled": lambda c: c.zeroed(c.signal).mean(1) * WIDTH / N[:, None],
    "a mean of zeros, rescaled by numbers": lambda c: [
        F.mse_loss(pooled[row] * (WIDTH / length), c.target[row, 0])
        for pooled in [c.zeroed(c.signal).mean(1)]
        for row, length in enumerate(LENGTHS)
    ],
    "a mean that is scaled and logged": lambda c: (c.net(c.x).mean(1) * 100).norm().item(),
    "a sum less its padding": lambda c: [x.sum(1) - (x * ~REAL[..., None]).sum(1) for x in [c.net(c.x)]],
    "a loss less its padding": lambda c: [
        (each.sum() - each[~REAL].sum()) / POSITIONS for each in [terms(c.net(c.x), c.y)]
    ],
    "a loss less its masked padding": lambda c: [
        each.sum(1).sub((each * ~REAL).sum(1)).mean() for each in [terms(c.net(c.x), c.y)]
    ],
    "a mean of zeros, normalised": lambda c: F.normalize(torch.cat([c.zeroed(c.signal).mean(1)])),
    "a mean of zeros, normalised by a layer": lambda c: nn.LayerNorm(FEATURES)(c.zeroed(c.signal).mean(1)),
    "a mean with the lengths in its mask": lambda c: (c.net(c.x) * (REAL * WIDTH / N[:, None])[..., None]).mean(1),
    "a mean that is logged": lambda c: c.net(c.x).mean(1).norm().item(),
    "the last column of full rows": lambda c: torch.where((N == WIDTH)[:, None], c.net(c.x)[:, -1], 0),
    "a masked softmax": lambda c: attended(c.net(c.x), masked=True),
    "pooled over features": lambda c: F.adaptive_avg_pool1d(c.net(c.x), 1),
    "unpacked and summed": lambda c: unpacked(c.net, c.x).sum(1),
    "masked mean": lambda c: (c.net(c.x) * REAL[..., None]).sum(1) / N[:, None],
    "masked max": lambda c: c.net(c.x).masked_fill(~REAL[..., None], -1e9).max(1),
    "a sum of zeros": lambda c: c.zeroed(c.signal).sum(1),
    "the first column": lambda c: c.net(c.x)[:, 0],
    "the last column on the left": lambda c: c.net(c.left)[:, -1],
    "an end token after the padding": lambda c: c.net(F.pad(c.x, (0, 1), value=2))[:, -1],
    "a loop over columns": lambda c: [scores[:, t] for scores in [c.net(c.left)] for t in range(WIDTH)],
    "the best of as many classes as positions": lambda c: (c.pooled(c.x).max(1), c.square(c.x).max(2)),
}


@pytest.mark.parametrize("name", LEAKING)
def test_a_loss_over_padding_is_found_with_its_share(c, name):
    cell, share = LEAKING[name]
    (leak,) = loss_leaks(watched(cell, c))
    assert (leak.kind, leak.layer, leak.cause) == ("loss", None, Cause.LOSS)
    assert leak.share == leak.difference == pytest.approx(share)
    assert leak.place.startswith("test_loss.py:")
    assert leak.place in leak.sentence


@pytest.mark.parametrize("name", [*(f"clean: {name}" for name in CLEAN), *(f"unchecked: {name}" for name in UNCHECKED)])
def test_no_false_alarm(c, name):
    kind, _, name = name.partition(": ")
    ledger = watched((CLEAN if kind == "clean" else UNCHECKED)[name], c)
    assert loss_leaks(ledger) == (() if kind == "clean" else None)
    assert pooling_leaks(ledger) == ()


FIXED = {
    "ignore_index": lambda c: (c.net, c.x, c.y, flat),
    "a pad value that is a class": lambda c: (c.net, c.x, c.tags, flat),
    "time-major": lambda c: (c.major, c.x.T, c.tags.T, flat),
    "on the left": lambda c: (c.frames, floats(left=True), floats(left=True), F.mse_loss),
    "zeros in both": lambda c: (c.zeroed, c.signal, c.target, F.mse_loss),
    "by hand": lambda c: (c.frames, c.signal, c.target, lambda output, target: (output - target).abs().mean()),
    "ctc": lambda c: (c.net, c.x, torch.ones(ROWS, 1).long(), lambda output, _: ctc(output, (WIDTH,) * ROWS)),
}


@pytest.mark.parametrize("name", FIXED)
def test_the_fix_that_is_shown_comes_out_clean(c, name):
    model, x, target, loss = FIXED[name](c)
    (leak,) = loss_leaks(watched(lambda: loss(model(x), target)))

    def fixed():
        output = model(x)
        names = {"torch": torch, "F": F, "output": output, "target": target, "lengths": N}
        names |= {"log_probs": output.log_softmax(2).transpose(0, 1), "target_lengths": torch.ones_like(N)}
        exec(leak.code, names | {"terms": (output - target).abs() if name == "by hand" else None})

    assert loss_leaks(watched(fixed)) == ()


POOLED = {
    "mean": (lambda x: x.mean(1), Cause.MEAN, False),
    "max": (lambda x: x.transpose(1, 2).max(dim=-1).values, Cause.MAX, False),
    "adaptive": (lambda x: nn.AdaptiveAvgPool1d(1)(x.mT), Cause.MEAN, False),
    "max_pool1d": (lambda x: F.max_pool1d(x.mT, x.size(1)), Cause.MAX, False),
    "last": (lambda x: x[:, -1, :], Cause.LAST_COLUMN, False),
    "first": (lambda x: x[:, 0], Cause.FIRST_COLUMN, True),
}


@pytest.mark.parametrize("name", POOLED)
def test_pooling_over_padding_is_a_leak_of_the_output(c, name):
    pool, cause, left = POOLED[name]
    x, model = c.left if left else c.x, c.net.embed if left else c.net
    alone = torch.cat([pool(model(row[row != 0][None])) for row in x])
    ledger = watched(lambda: pool(model(x)))
    (leak,) = pooling_leaks(ledger)
    assert (leak.kind, leak.layer, leak.cause, loss_leaks(ledger)) == ("output", None, cause, None)
    assert leak.difference == pytest.approx(((pool(model(x)) - alone).abs().max() / alone.abs().max()).item(), 1e-4)
    assert pooling_leaks(watched(lambda: exec(leak.code, {"torch": torch, "x": model(x), "lengths": N}))) == ()


def logged_and_used(c):
    pooled = c.net.embed(c.x).mean(1)
    return pooled.norm().item(), nn.Linear(FEATURES, 2)(pooled)


STILL_LEAKING = {
    "masked, over the width": (lambda c: (c.net(c.x) * REAL[..., None].float()).mean(1), Cause.MEAN),
    "masked, time-major": (lambda c: (c.major(c.x.T) * REAL.T.contiguous()[..., None]).mean(0), Cause.MEAN),
    "normalised": (lambda c: F.normalize(c.net(c.x).mean(1)), Cause.MEAN),
    "rescaled": (lambda c: c.net(c.x).sum(1) / N[:, None], Cause.MEAN),
    "scaled by a number": (lambda c: c.net(c.x).mean(1) * 2, Cause.MEAN),
    "less a target": (lambda c: c.frames(c.signal).mean(1) - c.target[:, 0], Cause.MEAN),
    "one sum less another": (lambda c: operator.sub(*(c.net(x).sum(1) for x in (c.x, c.other))), Cause.MEAN),
    "logged and used": (logged_and_used, Cause.MEAN),
    "trained on": (lambda c: c.net(c.x).mean(1).sum().backward(), Cause.MEAN),
    "reordered": (lambda c: c.net(c.x)[:, -1][N.argsort()], Cause.LAST_COLUMN),
    "unpacked": (lambda c: unpacked(c.net, c.x)[:, -1], Cause.LAST_COLUMN),
    "unpacked, time-major": (lambda c: unpacked(c.net, c.x, batch_first=False)[-1], Cause.LAST_COLUMN),
    "softmax": (lambda c: attended(c.net(c.x)), Cause.SOFTMAX),
}


@pytest.mark.parametrize("name", STILL_LEAKING)
def test_a_pooling_that_nothing_makes_up_for_is_found(c, name):
    cell, cause = STILL_LEAKING[name]
    assert [leak.cause for leak in pooling_leaks(watched(cell, c))] == [cause]


IN_DOUBT = {
    "a sum less its padding": UNCHECKED["a sum less its padding"],
    "a mean of zeros, doubled": lambda c: c.zeroed(c.signal).mean(1) * 2,
    "used beside a scaled copy": lambda c: [
        (F.mse_loss(pooled, c.target[:, 0]), pooled / N[:, None]) for pooled in [c.zeroed(c.signal).mean(1)]
    ],
}


def test_a_mean_of_zeros_that_is_rescaled_row_by_row_is_in_no_doubt(c):
    assert watched(UNCHECKED["a mean of zeros, rescaled"], c).losses.in_doubt() == set()


@pytest.mark.parametrize("name", IN_DOUBT)
def test_a_pooling_that_the_cell_may_have_made_up_for_is_not_called_clean(c, name):
    with rp.profile() as run:
        IN_DOUBT[name](c)
    assert run.leaks() is None
    assert "subtracts from a sum" in str(run)


def test_the_size_after_unpacking_is_that_of_each_row_alone(c):
    sums = unpacked(c.net, c.x).detach().sum(1)
    (leak,) = pooling_leaks(watched(lambda: unpacked(c.net, c.x).mean(1)))
    alone = sums / N[:, None]
    assert leak.difference == pytest.approx(((sums / WIDTH - alone).abs().max() / alone.abs().max()).item(), 1e-4)


def test_a_pooling_with_no_mask_is_noted_even_over_zeros(c):
    def cell():
        c.zeroed(c.signal)[:, 1:].sum(1), unpacked(c.net, c.x).sum(1)
        (c.frames(c.signal) * REAL[..., None]).sum(1), c.square(c.x).sum().backward()

    ledger = watched(cell)
    assert pooling_leaks(ledger) == ()
    assert sorted(name.rpartition(".")[2] for name in ledger.losses.pooled) == ["rnn", "zeroed"]


def test_the_share_is_that_of_all_profiled_steps(c):
    batches = [(2, 2, 9, 9), *[(5,) * 4] * 6, *[LENGTHS] * 6, (4, 3, 4, 4)]

    def loop():
        for lengths in batches:
            x = ids(lengths, max(lengths))
            flat(c.net(x), x).backward()

    (leak,) = loss_leaks(watched(loop, skip=1))
    assert leak.share == pytest.approx(1 - sum(map(sum, batches[1:])) / sum(4 * max(one) for one in batches[1:]))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_validation_is_followed_after_clean_training(c, mode):
    def loop():
        for _ in range(6):
            F.cross_entropy(c.net(c.x).flatten(0, 1), c.y.flatten(), ignore_index=0).backward()
        with mode():
            flat(c.net.eval()(c.x), c.y)
        c.net.train()

    assert [leak.share for leak in loss_leaks(watched(loop))] == [pytest.approx(SHARE)]


def test_the_run_is_unchanged_and_nothing_is_kept_alive(c):
    def step():
        output, target = c.frames(c.signal), c.target.clone()
        gradients = torch.autograd.grad(F.mse_loss(output, target), [c.frames.head.weight])
        return gradients[0], weakref.ref(output), weakref.ref(target)

    gc.disable()
    try:
        with rp.profile(rerun=False) as run:
            gradient, *tensors = step()
            assert [tensor() for tensor in tensors] == [None, None]
    finally:
        gc.enable()
    assert torch.equal(gradient, step()[0])
    assert [leak.kind for leak in run.leaks()] == ["loss"]
