"""Outside the steps asked for, nothing watches the model; and the steps are the same ones as if something did."""

import pytest
import torch
import transformers
from torch import nn
from torch.nn.modules import module as module_hooks
from torch.utils.checkpoint import checkpoint

import jupyter_rnnprof as rp
from jupyter_rnnprof.support import torch_internals

WIDTHS = (3, 5, 7, 9, 11, 13)


def modes():
    return torch_internals.function_depth() + torch_internals.dispatch_depth()


class Spy(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.watched = nn.Linear(4, 6), nn.Linear(6, 4), []

    def forward(self, x):
        self.watched.append(modes() > 0)
        return self.second(self.first(x))


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_only_the_steps_asked_for_run_under_the_modes(training, hooked):
    model = Spy()
    if hooked:
        model.register_forward_hook(lambda *_: None)
    with rp.profile(skip=2, steps=2) as run, torch.set_grad_enabled(training):
        for width in WIDTHS:
            loss = model(torch.randn(2, width, 4)).sum()
            if training:
                loss.backward()
        assert (modes(), nn.Module._call_impl) == (0, torch_internals.STOCK_MODULE_CALL)
    assert model.watched == [False, False, True, True, False, False]
    assert (run.forward.macs, run.backward.macs) == (2 * (7 + 9) * 48, training * 2 * (7 + 9) * 72)
    assert [layer.calls for layer in run.layers] == [2, 2, 2]


def test_nothing_stays_behind_when_an_operator_begins_the_first_step_past_the_limit():
    model = Spy()
    with rp.profile(steps=1) as run:
        for width in WIDTHS[:3]:
            model(torch.randn(2, width, 4) @ torch.eye(4)).sum().backward()
        assert not module_hooks._has_any_global_hook()
    assert (model.watched, run.forward.macs) == ([True, False, False], 2 * 3 * (48 + 16))


def test_an_error_in_a_skipped_step_does_not_end_the_watching():
    model = Spy()
    with rp.profile(skip=1) as run, torch.no_grad():
        with pytest.raises(RuntimeError, match="shapes"):
            model(torch.randn(2, 3, 5))
        model(torch.randn(2, 3, 4))
    assert run.forward.macs == 2 * 3 * 48


def test_calls_that_are_joined_only_by_a_models_own_state_are_skipped_as_one_step():
    class Stateful(Spy):
        def forward(self, x):
            self.state = super().forward(x + self.state)
            return self.state

    model = Stateful()
    with rp.profile(skip=2, steps=1) as run:
        for rows in WIDTHS:
            model.state = 0
            [model(x) for x in torch.randn(3, rows, 4)][-1].sum().backward()
    assert (run.forward.macs, run.backward.macs) == (3 * 7 * 48, 7 * (3 * 96 - 24))


def test_a_checkpoint_from_a_skipped_call_is_recomputed_as_it_first_ran():
    class Checkpointed(Spy):
        def forward(self, x):
            return checkpoint(
                lambda x: torch.einsum("bif,bjf->bij", self.first(x), self.first(x).flip(1)), x, use_reentrant=False
            )

    def gradient(model):
        for width in WIDTHS[:2]:
            x = torch.linspace(0, 1, 8 * width).view(2, width, 4)
            (model(x) - model(x * 2)).square().sum().backward()
        found, model.first.weight.grad = model.first.weight.grad, None
        return found

    model = Checkpointed()
    with rp.profile(skip=1) as run:
        watched = gradient(model)
    assert torch.equal(watched, gradient(model))
    assert run.forward.macs == 2 * 2 * 5 * (48 + 30)


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("encoder", [False, True])
def test_a_whole_generate_is_one_step_to_skip(encoder, beams):
    if encoder:
        sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
        model = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=20, **sizes)).eval()
    else:
        sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "bos_token_id": 1, "eos_token_id": 1}
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=20, **sizes)).eval()

    def generated(widths, **window):
        with rp.profile(rerun=False, **window) as run:
            for width in widths:
                ids, tokens = torch.arange(2, 2 + width)[None], {"min_new_tokens": 3, "max_new_tokens": 3}
                model.generate(ids, attention_mask=torch.ones_like(ids), num_beams=beams, pad_token_id=0, **tokens)
        return run.forward.macs, run.decoding.tokens, len(run._result.steps)

    assert generated(WIDTHS[:4], skip=2, steps=1) == generated(WIDTHS[2:3])
