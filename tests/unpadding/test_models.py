"""Hand-written models give the padded run's results with less work, or run as before and say why."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import jupyter_rnnprof as rp
from tests.profiling import CLASSES, FEATURES, HIDDEN, WORDS, floats, ids, is_real
from tests.unpadding.agreement import FIRST, compared, messages


class Model(nn.Module):
    """An embedding, a causal layer and a head. ``forward`` is given to each."""

    def __init__(self, padding_idx=0):
        super().__init__()
        self.embed = nn.Embedding(WORDS, HIDDEN, padding_idx=padding_idx)
        self.rnn = nn.GRU(HIDDEN, HIDDEN, batch_first=True)
        self.head = nn.Linear(HIDDEN, CLASSES)

    def states(self, tokens):
        return self.rnn(self.embed(tokens))[0]


def model(forward, **parts):
    made = type("Model", (Model,), {"forward": forward})()
    for name, part in parts.items():
        setattr(made, name, part)
    return made


def tokens(*names, extra=0, left=False, pick=None):
    """Batches of ids, with the other arguments named."""

    def batch(lengths):
        width = max(lengths) + extra
        real = is_real(lengths, width, left)
        every = {
            "tokens": ids(lengths, width, left=left),
            "mask": real,
            "lengths": torch.tensor(lengths),
            "tags": torch.randint(CLASSES, real.shape).masked_fill(~real | (torch.rand(real.shape) < 0.3), -100),
            "labels": torch.randint(CLASSES, (len(lengths),)),
        }
        every["tags"][0, -1 if left else 0] = 1

        def results(output):
            outputs = output if isinstance(output, tuple) else (output,)
            return [one[real] if one.dim() == 3 else one for one in outputs]

        return {name: every[name] for name in ("tokens", *names)}, pick(real) if pick else results

    return batch


def masked_mean(states, mask):
    return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def tag_loss(self, tokens, tags, **options):
    return functional.cross_entropy(self.head(self.states(tokens)).flatten(0, 1), tags.flatten(), **options)


def masked_loss(self, tokens, mask):
    return (self.head(self.states(tokens)).square().sum(-1) * mask).sum() / mask.sum()


def packs(self, tokens, lengths):
    packed = pack_padded_sequence(self.embed(tokens), lengths, batch_first=True, enforce_sorted=False)
    return self.head(pad_packed_sequence(self.rnn(packed)[0], batch_first=True)[0])


def convolves(self, tokens, mask):
    x = self.embed(tokens).mT
    for layer in self.convolutions:
        x = layer(x * mask[:, None]).relu()
    return self.head(x.mT)


def encodes(self, tokens, mask):
    return self.head(self.encoder(self.embed(tokens), src_key_padding_mask=~mask))


def encodes_time_major(self, tokens, mask):
    return self.head(self.encoder(self.embed(tokens.T), src_key_padding_mask=~mask)).transpose(0, 1)


def encoder(batch_first=True):
    layer = nn.TransformerEncoderLayer(HIDDEN, 2, 24, dropout=0.0, batch_first=batch_first)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=batch_first)


def convolutions():
    return nn.ModuleList(nn.Conv1d(HIDDEN, HIDDEN, 3, padding=1) for _ in range(2))


def adds_in_place(self, tokens):
    states = self.first(self.states(tokens))
    states += states.cumsum(1)
    return self.head(states)


EXACT = {
    "an output that is written to": lambda: (model(adds_in_place, first=nn.Linear(HIDDEN, HIDDEN)), tokens()),
    "ids alone": lambda: (model(lambda self, tokens: self.head(self.states(tokens))), tokens()),
    "fixed width": lambda: (model(lambda self, tokens: self.head(self.states(tokens))), tokens(extra=5)),
    "flattened output": lambda: (
        model(lambda self, tokens: self.head(self.states(tokens)).flatten(0, 1)),
        tokens(pick=lambda real: lambda output: [output[real.flatten()]]),
    ),
    "pooled": lambda: (
        model(lambda self, tokens, mask: self.head(masked_mean(self.states(tokens), mask))),
        tokens("mask"),
    ),
    "last real state": lambda: (
        model(lambda self, tokens, lengths: self.states(tokens)[torch.arange(len(tokens)), lengths - 1].squeeze()),
        tokens("lengths"),
    ),
    "mean over labels": lambda: (model(tag_loss), tokens("tags")),
    "sum over labels": lambda: (
        model(lambda self, tokens, tags: tag_loss(self, tokens, tags, reduction="sum")),
        tokens("tags"),
    ),
    "mean over a mask": lambda: (model(masked_loss), tokens("mask")),
    "mean over rows": lambda: (
        model(
            lambda self, tokens, mask, labels: functional.cross_entropy(
                self.head(masked_mean(self.states(tokens), mask)), labels
            )
        ),
        tokens("mask", "labels"),
    ),
    "convolutions": lambda: (model(convolves, convolutions=convolutions()), tokens("mask")),
    "convolutions, padded on the left": lambda: (
        model(convolves, convolutions=convolutions()),
        tokens("mask", left=True, extra=2),
    ),
    "encoder": lambda: (model(encodes, encoder=encoder()), tokens("mask")),
    "encoder, time first": lambda: (model(encodes_time_major, encoder=encoder(False)), tokens("mask", extra=3)),
}


@pytest.mark.parametrize("training", [True, False], ids=["training", "inference"])
@pytest.mark.parametrize("name", EXACT)
def test_results_and_gradients_stay_and_the_work_falls(name, training):
    made, batch = EXACT[name]()
    with torch.set_grad_enabled(training):
        said, work = compared(made.train(training), batch)
    assert said == []
    assert work < 0.8


@pytest.mark.parametrize("name", ["ids alone", "pooled", "last real state"])
def test_padding_is_found_after_batches_that_had_none(name):
    said, work = compared(*EXACT[name](), [(3, 3), (4, 4, 4), (20, 3, 2, 19, 4, 2)])
    assert (said, work < 0.7) == ([], True)


def test_an_output_that_ends_at_the_longest_row_keeps_its_shape():
    batch = tokens("lengths", extra=4, pick=lambda real: lambda output: [output[real[:, :-4]]])
    assert compared(model(packs), batch)[0] == []


def test_a_plan_from_a_tight_batch_is_not_trusted_on_a_wider_one():
    def batch(lengths):
        extra = 3 * (len(lengths) == 7)
        return tokens("lengths", extra=extra, pick=lambda real: lambda out: [out[real[:, : max(lengths)]]])(lengths)

    assert compared(model(packs), batch)[0] == []


class Strided(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.head = nn.Conv1d(FEATURES, HIDDEN, 3, stride=2), nn.Linear(HIDDEN, CLASSES)

    def forward(self, x, lengths):
        return self.head(self.convolution(x.mT).mT), (lengths - 3) // 2 + 1


def test_a_stride_s_output_keeps_its_shape():
    def batch(lengths):
        lengths = [3 * length + 2 for length in lengths]
        arguments = {"x": floats(lengths, max(lengths) + 4), "lengths": torch.tensor(lengths)}
        return arguments, lambda out: [out[0][torch.arange(out[0].size(1)) < out[1][:, None]], out[1].float()]

    said, work = compared(Strided(), batch)
    assert (said, work < 0.8) == ([], True)


def test_a_second_sequence_of_the_same_width_is_not_cut():
    def translates(self, tokens, mask, other):
        return self.head(self.states(other) + masked_mean(self.embed(tokens), mask)[:, None])

    def batch(lengths):
        arguments, _ = tokens("mask")(lengths)
        return arguments | {"other": torch.randint(1, WORDS, arguments["mask"].shape)}, lambda output: [output]

    assert compared(model(translates), batch)[0] == []


def test_labels_that_later_reach_into_the_padding_are_kept():
    def batch(lengths):
        arguments, results = tokens("mask", "tags")(lengths)
        if len(lengths) == 7:
            arguments["tags"][2, 9] = 1
        return arguments, results

    assert compared(model(lambda self, tokens, mask, tags: tag_loss(self, tokens, tags)), batch)[0] == []


def test_a_masked_score_stays_masked_where_it_was_trimmed():
    points = model(lambda self, tokens, mask: self.head(self.states(tokens))[..., 0].masked_fill(~mask, -torch.inf))
    assert compared(points, tokens("mask", pick=lambda _: lambda scores: [scores.softmax(1)]))[0] == []


def test_scores_for_pairs_stay_masked_when_the_mask_is_added():
    def parses(self, tokens, mask):
        states = self.head(self.states(tokens))
        return states @ states.mT - 1e4 * ~mask[:, None]

    batch = tokens("mask", pick=lambda real: lambda scores: [scores.softmax(2)[real]])
    said, work = compared(model(parses), batch)
    assert (said, work < 0.8) == ([], True)


@pytest.mark.parametrize("missing", [False, True], ids=["weights", "missing labels"])
def test_a_weighting_that_the_first_batch_does_not_show_is_not_guessed(missing):
    def regresses(self, tokens, mask, values):
        errors = (masked_mean(self.states(tokens), mask)[:, 0] - (values if missing else 1)).nan_to_num().square()
        return errors.sum() / (~values.isnan()).sum() if missing else (errors * values).sum() / values.sum()

    def batch(lengths):
        (arguments, results), values = tokens("mask")(lengths), torch.ones(len(lengths))
        values[0] = 1 if lengths == FIRST else torch.nan if missing else 5
        return arguments | {"values": values}, results

    assert compared(model(regresses), batch)[0] == []


@pytest.mark.parametrize("switches", [(2, 3, 2, 3), (0.0, 0.5, 0.7, 0.0)], ids=["a task", "a factor"])
def test_a_number_that_switches_the_loss_gets_a_check_of_its_own(switches):
    def either(self, tokens, mask, switch):
        pooled = masked_mean(self.states(tokens), mask).square().mean()
        return pooled if switch in (2, 0.0) else masked_loss(self, tokens, mask)

    remaining = iter(switches)

    def batch(lengths):
        arguments, results = tokens("mask")(lengths)
        return arguments | {"switch": next(remaining)}, results

    assert compared(model(either), batch)[0] == []


def test_a_first_batch_with_no_label_that_counts_is_not_held_against_the_model():
    made = rp.unpad(model(tag_loss))
    arguments = tokens("tags")(FIRST)[0]
    with messages() as said:
        assert made(arguments["tokens"], torch.full_like(arguments["tags"], -100)).isnan()
        calls = []
        made.embed.register_forward_hook(lambda *_: calls.append(1))
        made(**arguments)
    assert (len(said), len(calls) > 1) == (1, True)


def test_a_result_that_only_looked_constant_is_learnt_from_a_later_batch():
    def counts(self, tokens, mask):
        return self.head(self.states(tokens)), (mask.sum(1) > 12).sum().float()

    lengths = (20, 3, 14, 2, 19, 4, 2, 1)
    said, work = compared(model(counts), tokens("mask"), [FIRST, *[lengths] * 8])
    assert (len(said), work < 0.7) == (1, True)


def test_rows_that_are_paired_at_random_stay_in_one_batch():
    def mixes(self, tokens, mask):
        pooled = masked_mean(self.states(tokens), mask)
        return pooled + pooled[torch.randperm(len(pooled))]

    made, arguments = model(mixes), tokens("mask", extra=3)(FIRST)[0]
    with messages() as said:
        outputs = [(torch.manual_seed(1), each(**arguments))[1] for each in (made, rp.unpad(copy.deepcopy(made)))]
    torch.testing.assert_close(*outputs)
    assert "mixup" in said[0]


def contrastive(self, tokens, mask):
    pooled = masked_mean(self.head(self.states(tokens)), mask)
    return functional.cross_entropy(pooled @ pooled.T, torch.arange(len(tokens)))


def counts_calls(self, tokens):
    self.calls += 1
    return self.head(self.states(tokens)) * self.calls


def keeps_states(self, tokens, mask):
    self.pooled = masked_mean(self.states(tokens), mask).detach()
    return self.head(self.states(tokens))


def keeps_a_penalty(self, tokens, mask):
    self._extra["penalty"] = (masked_mean(self.states(tokens), mask).square().mean().detach(),)
    return self.head(self.states(tokens))


WHOLE = {
    "a result kept in a dict": lambda: (model(keeps_a_penalty, _extra={}), tokens("mask", extra=6)),
    "a loss across rows": lambda: (model(contrastive), tokens("mask", extra=6)),
    "weighted classes": lambda: (
        model(lambda self, tokens, tags: tag_loss(self, tokens, tags, weight=torch.tensor([1.0, 1, 1, 1, 1.001]))),
        tokens("tags", extra=6),
    ),
    "a norm over rows": lambda: (
        model(
            lambda self, tokens, mask: self.norm(masked_mean(self.states(tokens), mask)), norm=nn.BatchNorm1d(HIDDEN)
        ),
        tokens("mask", extra=6),
    ),
    "a counter": lambda: (model(counts_calls, calls=0), tokens(extra=6)),
    "a kept tensor": lambda: (model(keeps_states), tokens("mask", extra=6)),
}


@pytest.mark.parametrize("name", WHOLE)
def test_a_model_that_needs_its_whole_batch_is_only_trimmed_and_says_so(name):
    said, work = compared(*WHOLE[name]())
    assert len(said) == 1
    assert "skips only part of its padding" in said[0]
    assert work < 0.8


def bidirectional():
    return nn.GRU(HIDDEN, HIDDEN // 2, batch_first=True, bidirectional=True)


def zero_branch(self, tokens):
    states = self.states(tokens)
    return self.head(states + self.gate * states.mean(1, keepdim=True))


def writes(self, tokens):
    return self.head(self.states(tokens.clamp_(max=WORDS - 2)))


AS_BEFORE = {
    "a reverse direction": (lambda: model(lambda self, tokens: self.states(tokens), rnn=bidirectional()), "leak"),
    "a mean over the width": (lambda: model(lambda self, tokens: self.states(tokens).mean(1)), "leak"),
    "a loss on padding": (lambda: model(lambda self, tokens: tag_loss(self, tokens, tokens % CLASSES)), "leak"),
    "a leak that starts near zero": (
        lambda: model(zero_branch, gate=nn.Parameter(torch.full((HIDDEN,), 1e-6))),
        "leak",
    ),
    "batch statistics": (
        lambda: model(lambda self, tokens: self.norm(self.states(tokens).mT).mT, norm=nn.BatchNorm1d(HIDDEN)),
        "batch statistics",
    ),
    "an argument that it writes to": (lambda: model(writes), 'changes its argument "tokens"'),
    "a list for each row": (
        lambda: model(lambda self, tokens: (self.states(tokens), *[torch.ones(1) for _ in tokens])),
        "for each row",
    ),
}


@pytest.mark.parametrize("name", AS_BEFORE)
def test_what_cannot_be_exact_runs_as_before_and_says_why_once(name):
    make, reason = AS_BEFORE[name]
    whole = tokens(pick=lambda _: lambda output: [output[0] if isinstance(output, tuple) else output])
    said, work = compared(make(), whole, tolerance=0)
    assert len(said) == 1
    assert "runs as before" in said[0]
    assert reason in said[0]
    assert work == 1


def test_without_evidence_of_lengths_it_runs_as_before_and_says_so_once():
    def batch(lengths):
        return {"input": torch.randn(len(lengths), max(lengths), FEATURES)}, lambda output: [output]

    said, work = compared(nn.Sequential(nn.Linear(FEATURES, HIDDEN)), batch, tolerance=0)
    assert (len(said), work) == (1, 1)
    assert "no lengths" in said[0]


def test_a_group_that_is_too_short_for_the_model_sends_its_batch_back_whole():
    def valid(self, tokens, mask):
        return (self.convolution(self.embed(tokens).mT) * mask[:, None, 2:]).sum(2)

    batches = [(9, 5, 7, 4), (9, 9, 2, 1), (9, 8, 2, 2), (8, 8, 3, 3)]
    said, work = compared(model(valid, convolution=nn.Conv1d(HIDDEN, 4, 3)), tokens("mask"), batches)
    assert len(said) == 1
    assert "ran a batch as before" in said[0]
    assert work > 0
