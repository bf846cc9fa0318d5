"""Small Hugging Face models with random weights, alone and under their frameworks."""

import copy

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import jupyter_rnnprof as rp
from tests.profiling import WORDS, ids, is_real
from tests.unpadding.agreement import FIRST, compared, messages

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore")

_BERT = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 2}
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def bert(head="ForTokenClassification", **settings):
    config = transformers.BertConfig(vocab_size=WORDS, **_BERT, **(_NO_DROPOUT | {"num_labels": 3} | settings))
    return getattr(transformers, f"Bert{head}")(config)


def gpt2():
    drops = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(
            vocab_size=WORDS, n_embd=16, n_layer=2, n_head=2, bos_token_id=1, eos_token_id=1, **drops
        )
    )


def llama(**settings):
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=WORDS, num_key_value_heads=1, **_BERT, **settings)
    )


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=WORDS, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


def lora(model):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules="all-linear"))


def checkpointed(model, reentrant):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def batches(labels, extra=0, left=False, **more):
    def batch(lengths):
        width = max(lengths) + extra
        real, tokens = is_real(lengths, width, left), ids(lengths, width, left=left)
        rare = (
            (torch.rand(real.shape) < 0.2)
            .index_fill_(1, torch.tensor([0]), False)
            .index_put_((torch.tensor(0),) * 2, torch.tensor(True))
        )
        made = {
            None: None,
            "tags": (tokens % 3).masked_fill(~real, -100),
            "rows": tokens[:, 0] % 3,
            "tokens": tokens.masked_fill(~real, -100),
            "few": tokens.masked_fill(~(real & rare), -100),
            "target": ids(lengths[::-1], max(lengths) + 1, pad=-100),
        }[labels]

        def results(output):
            logits = (
                output.logits[real] if output.logits.shape[:2] == real.shape and labels != "rows" else output.logits
            )
            return [logits, *([] if made is None else [output.loss])]

        return {"input_ids": tokens, "attention_mask": real.long(), "labels": made, **more}, results

    return batch


MODELS = {
    "tagger": lambda: (bert(), batches("tags")),
    "classifier, fixed width": lambda: (bert("ForSequenceClassification"), batches("rows", extra=7)),
    "masked words": lambda: (bert("ForMaskedLM"), batches("few")),
    "checkpoints": lambda: (checkpointed(bert(), False), batches("tags")),
    "reentrant checkpoints": lambda: (checkpointed(bert(), True), batches("tags")),
    "GPT-2": lambda: (gpt2(), batches("tokens")),
    "Llama": lambda: (llama(), batches("tokens", extra=2)),
    "Llama, padded on the left": lambda: (llama(), batches(None, left=True, use_cache=False)),
    "Llama, the Trainer's count": lambda: (llama(), batches("tokens", num_items_in_batch=torch.tensor(50))),
    "LoRA": lambda: (lora(llama()), batches("tokens")),
    "T5": lambda: (t5(), batches("target", extra=9)),
}


@pytest.mark.parametrize("name", MODELS)
def test_results_losses_and_gradients_stay_and_the_work_falls(name):
    model, batch = MODELS[name]()
    said, work = compared(model.train(), batch)
    assert said == []
    assert work < 0.8


def test_linear_layers_do_no_work_on_padding():
    model, rows = rp.unpad(bert()), []
    model.bert.encoder.layer[0].intermediate.dense.register_forward_hook(
        lambda _, args, out: rows.append(out[..., 0].numel())
    )
    model(**batches("tags")((20, 20, 20, 9, 3, 2, 2))[0])
    assert sum(rows) < 1.05 * 76


@pytest.mark.parametrize(
    ("make", "batch", "reason"),
    [
        (gpt2, batches(None, left=True), "leak"),
        (llama, batches(None, left=True), "use_cache=False"),
        (lambda: bert("ForQuestionAnswering", num_labels=2), None, '"output.loss" changes'),
    ],
    ids=["absolute positions", "rotated keys", "a softmax over padding"],
)
def test_what_depends_on_the_width_runs_as_before(make, batch, reason):
    def spans(lengths):
        arguments, places = batches(None)(lengths)[0], torch.zeros(len(lengths), dtype=torch.long)
        return arguments | {"start_positions": places, "end_positions": places}, lambda output: [output.loss]

    said, work = compared(make(), batch or spans, tolerance=0)
    assert (len(said), work) == (1, 1)
    assert reason in said[0]


def test_hidden_states_attentions_and_the_cache_keep_the_batch_s_shape():
    model = llama().eval()
    model.set_attn_implementation("eager")
    arguments, real = (
        batches(None, output_hidden_states=True, output_attentions=True)(FIRST)[0],
        is_real(FIRST, max(FIRST)),
    )
    with torch.no_grad(), messages() as said:
        wanted, got = model(**arguments), rp.unpad(model)(**arguments)
    assert said == []
    assert_close(got.hidden_states[1][real], wanted.hidden_states[1][real])
    assert_close(got.attentions[1].transpose(1, 2)[real], wanted.attentions[1].transpose(1, 2)[real])
    keys = [each.past_key_values.layers[1].keys.transpose(1, 2) for each in (got, wanted)]
    assert_close(keys[0][real], keys[1][real])
    assert not keys[0][4, -1].any()


def test_an_empty_row_keeps_its_width():
    def batch(lengths):
        arguments = batches("rows")(lengths)[0]
        arguments["attention_mask"][1] *= lengths == FIRST
        return arguments, lambda output: [output.logits]

    assert compared(bert("ForSequenceClassification", attn_implementation="eager"), batch)[0] == []


def test_past_the_width_that_it_was_trained_on_it_runs_as_before():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    said, _ = compared(
        llama(max_position_embeddings=12, rope_parameters=rope), batches("tokens"), [FIRST, (40, 38, 5, 6)]
    )
    assert len(said) == 1
    assert "the 12 positions" in said[0]


def test_generation_is_as_before():
    model, arguments = llama().eval(), batches(None, left=True)(FIRST)[0]
    del arguments["labels"]
    wanted = model.generate(**arguments, max_new_tokens=3, pad_token_id=0)
    with messages() as said:
        assert torch.equal(rp.unpad(model).generate(**arguments, max_new_tokens=3, pad_token_id=0), wanted)
    assert len(said) == 1
    assert "generate()" in said[0]


def test_under_autocast_it_is_exact_to_half_precision_and_a_small_leak_is_still_seen():
    with torch.autocast("cpu", torch.bfloat16):
        said, work = compared(bert(), batches("tags"), tolerance=0.05)
        assert (said, work < 0.8) == ([], True)
        leaking = bert()
        leaking.classifier = _Leaking(leaking.classifier)
        assert "leak" in compared(leaking, batches("tags"), tolerance=0)[0][0]


class _Leaking(torch.nn.Module):
    def __init__(self, head):
        super().__init__()
        self.head = head

    def forward(self, states):
        return self.head(states + 0.01 * states.mean(1, keepdim=True))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_with_the_same_dropout(reentrant):
    """The gradient along one direction, against finite differences under the same seed."""
    model = rp.unpad(checkpointed(bert(hidden_dropout_prob=0.3), reentrant).double())
    arguments, weight = batches("tags")(FIRST)[0], model.bert.encoder.layer[0].intermediate.dense.weight
    direction = torch.randn_like(weight)

    def loss(step):
        weight.data += step * direction
        torch.manual_seed(1)
        return model(**arguments).loss

    loss(0).backward()
    assert ((loss(1e-5) - loss(-2e-5)) / 2e-5).item() == pytest.approx((weight.grad * direction).sum().item(), rel=1e-3)


@pytest.mark.parametrize("inner", [None, False, True], ids=["plain", "checkpoints", "reentrant checkpoints"])
def test_a_call_that_is_repeated_with_gradients_draws_the_same_masks(inner):
    model, arguments = bert(hidden_dropout_prob=0.3), batches(None)(FIRST)[0]
    rp.unpad(model if inner is None else checkpointed(model, inner))
    seen = []

    def scores(scale):
        seen.append(model(**arguments).logits)
        return scale * seen[-1]

    with messages() as said:
        checkpoint(scores, torch.ones((), requires_grad=True), use_reentrant=True).sum().backward()
    assert said == []
    assert torch.equal(*seen)
    assert not seen[0][4, -1].any()


def test_several_choices_for_each_row_are_not_taken_for_no_padding():
    real = is_real(FIRST, max(FIRST)).view(3, 2, -1)
    with messages() as said:
        rp.unpad(bert("ForMultipleChoice"))(input_ids=3 * real, attention_mask=real.long())
    assert "choices" in said[0]


@pytest.mark.parametrize("make", [bert, lambda: lora(llama())], ids=["BERT", "LoRA"])
@pytest.mark.parametrize("half", [False, True], ids=["float32", "bf16"])
def test_the_trainer_reaches_the_same_weights(tmp_path, make, half):
    model, widths = make(), []
    twin = rp.unpad(copy.deepcopy(model))
    twin.get_input_embeddings().register_forward_pre_hook(lambda _, args: widths.append(args[0].size(1)))
    arguments = batches("tags", extra=4)((*FIRST, *FIRST[::-1]) * 2)[0]
    rows = [{"unused": "text", **{name: value[row] for name, value in arguments.items()}} for row in range(24)]
    settings = {"per_device_train_batch_size": 6, "gradient_accumulation_steps": 2, "optim": "sgd", "bf16": half}
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True, "learning_rate": 0.1}
    with messages() as said:
        for each in (model, twin):
            options = transformers.TrainingArguments(tmp_path, num_train_epochs=1, **settings, **quiet)
            transformers.Trainer(each, options, train_dataset=rows).train()
    assert said == []
    assert max(widths) == max(FIRST)
    assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=2e-3 if half else 1e-6)
