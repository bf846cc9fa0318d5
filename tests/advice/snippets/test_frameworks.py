"""Under Trainer, Lightning, a pipeline and generate(), the pasted code keeps its promise by their own means."""

import pytest
import torch

from jupyter_rnnprof.advice.snippets import bucketing_policy, outside_code
from jupyter_rnnprof.lengths.batching import grouped_policy, plan_epoch
from jupyter_rnnprof.lengths.distribution import Lengths
from jupyter_rnnprof.predict.observed import Setting
from jupyter_rnnprof.results.change import Change
from jupyter_rnnprof.results.variant import Variant
from tests.advice.snippets.notebook import lengths_of
from tests.advice.snippets.test_own_loop import TAGGER

pytest.importorskip("transformers")
pytest.importorskip("pytorch_lightning")

TEXTS = """
import torch
import transformers as hf

words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijklmnop"]
tok = hf.BertTokenizer({word: index for index, word in enumerate(words)})
tok.model_input_names = ["input_ids", "attention_mask"]
sizes = torch.distributions.LogNormal(2.3, 0.6).sample((160,)).round().clamp(2, 36).long().tolist()
texts = [" ".join(words[index] for index in torch.randint(5, 21, (size,))) for size in sizes]
"""
CLASSIFIER = """
config = hf.DistilBertConfig(vocab_size=21, dim=8, n_layers=1, n_heads=1, hidden_dim=12, initializer_range=1.0)
bert = hf.DistilBertForSequenceClassification(config)
"""
TRAINER = """
rows = [{{**tok(text, {padding}), "label": len(text) % 2, "text": text}} for text in texts]
settings = hf.TrainingArguments(
    num_train_epochs=1, per_device_train_batch_size=8, per_device_eval_batch_size=8, gradient_accumulation_steps=2,
    save_strategy="no", report_to=[], disable_tqdm=True, use_cpu=True,
)
job = hf.Trainer(bert, settings, train_dataset=rows, {collator})
"""
PADDING_LATE = TRAINER.format(padding="", collator="processing_class=tok")
PADDED = TRAINER.format(padding='padding="max_length", max_length=40', collator="")


@pytest.mark.parametrize(
    ("setup", "cell", "option", "means"),
    [
        (PADDING_LATE, "job.train()", "bucket", '"group_by_length"'),
        ("", f"{PADDED}\n# HERE\njob.train()", "bucket", "LengthGroupedSampler"),
        (PADDING_LATE, "job.evaluate(rows)", "sort", "job._get_eval_sampler"),
    ],
    ids=["padded by the collator", "padded by the tokenizer", "evaluation"],
)
def test_trainer(notebook, setup, cell, option, means):
    notebook.run(TEXTS, CLASSIFIER, setup)
    before = notebook.profile(cell)
    assert (before.loop.dataset_rows, notebook.code(Change("token-budget", max_tokens=99))) == (160, None)
    code = notebook.follow(option)
    assert lengths_of(notebook.result) == lengths_of(before)
    assert means in code
    assert "DataLoader" not in code


def test_trainer_takes_a_batch_size_and_unpad_and_steps_less_often(notebook):
    notebook.run(TEXTS, CLASSIFIER, "texts = texts[:32]", PADDED)
    before = notebook.profile("job.train()")
    assert bucketing_policy(before) == "length-grouped-2"
    notebook.run(*(outside_code(before, Setting(), name) for name in ("loader", "optimizer", "accumulate")))
    after = notebook.apply(batching="random", batch_size=16)
    assert [(len(batch.lengths), batch.width - max(batch.lengths)) for batch in after.batches] == [(16, 0)] * 2
    assert notebook.names["settings"].gradient_accumulation_steps == 8
    assert notebook.code(Change(variant=Variant.UNPADDED)).endswith("\nrp.unpad(bert);")


LIGHTNING = """
import pytorch_lightning as pl

def loader(rows, shuffle):
    return data.DataLoader(rows, 12, shuffle, collate_fn=pad)

class Lit(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Tagger()

    def training_step(self, batch, index):
        return nn.functional.cross_entropy(self.net(batch[0]).transpose(1, 2), batch[1])

    def validation_step(self, batch, index):
        self.net(batch[0])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

    def train_dataloader(self):
        return loader(pairs, True)

class Sentences(pl.LightningDataModule):
    def train_dataloader(self):
        return loader(pairs, True)

    def val_dataloader(self):
        return loader(pairs[:2], False)

def fit(*args, **kwargs):
    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
    pl.Trainer(max_epochs=2, accelerator="cpu", **quiet).fit(*args, **kwargs)

lit, sentences, train = Lit(), Sentences(), loader(pairs, True)
"""


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("cell", "option", "means"),
    [
        ("fit(Lit())", "bucket", "\nLit.train_dataloader = "),
        ("fit(lit, datamodule=sentences)", "bucket+pack", "\nsentences.train_dataloader = "),
        ("fit(lit, train)", "bucket", "\ntrain = "),
    ],
    ids=["a new module", "a data module", "a loader"],
)
def test_lightning(notebook, cell, option, means):
    notebook.run(TAGGER, LIGHTNING)
    before = notebook.profile(cell)
    assert before.loop.dataset_rows == 154
    assert means in notebook.follow(option)
    assert lengths_of(notebook.result) == lengths_of(before)
    batches = [batch.lengths for batch in notebook.result.main_batches]
    assert batches[:13] != batches[13:]


def test_a_pipeline_gives_its_results_in_the_inputs_order(notebook):
    notebook.run(TEXTS, CLASSIFIER, 'classify = hf.pipeline("text-classification", bert.eval(), tokenizer=tok)')
    notebook.profile("answers = classify(texts, batch_size=16)")
    before = [answer["score"] for answer in notebook.names["answers"]]
    assert "DataLoader" not in notebook.follow("sort")
    assert [answer["score"] for answer in notebook.names["answers"]] == pytest.approx(before, abs=1e-4)
    assert len({round(score, 3) for score in before}) > 20
    assert len(notebook.names["classify"]("a b c")) == 1


WRITER = """
tok.padding_side, prompts, topics = "left", texts[:32], list(range(32))
config = hf.GPT2Config(vocab_size=21, n_embd=8, n_layer=1, n_head=1, initializer_range=0.5)
config.bos_token_id, config.eos_token_id, config.pad_token_id = 2, None, 0
gpt = hf.GPT2LMHeadModel(config).eval()
"""
GENERATING = """
answers = []
for first in range(0, len(prompts), 4):
    given = tok(prompts[first : first + 4], padding=True, return_tensors="pt")
    answers += zip(topics[first : first + 4], gpt.generate(**given, max_new_tokens=2)[:, -2:].tolist())
"""


def test_generate_is_given_sorted_prompts_and_the_answers_can_be_put_back(notebook):
    notebook.run(TEXTS, WRITER)
    rows, answers = lengths_of(notebook.profile(GENERATING)), notebook.names["answers"]
    code = notebook.code(Change("sorted"))
    after = notebook.paste(code)
    assert [length for batch in after.batches for length in batch.lengths] == rows
    notebook.run(f"restored = {code.splitlines()[-1].removeprefix('# ')}")
    assert notebook.names["restored"] == answers != notebook.names["answers"]


@pytest.mark.parametrize(("rows", "accumulation"), [(100, 1), (700, 4), (3000, 1)])
def test_the_grouped_policy_pads_as_trainer_s_own_sampler_does(rows, accumulation):
    from transformers.trainer_pt_utils import LengthGroupedSampler

    lengths = torch.distributions.LogNormal(3, 0.7).sample((rows,)).ceil().long()
    sampler = LengthGroupedSampler(8 * accumulation, lengths=lengths.tolist())
    passes = [sum(len(one) * int(one.max()) for one in lengths[list(sampler)].split(8)) for _ in range(20)]
    planned = plan_epoch(Lengths.from_rows(lengths.numpy()), grouped_policy(accumulation), 8)
    assert planned.padded_positions == pytest.approx(sum(passes) / 20, rel=0.02)


def test_trainer_cuts_only_training_batches_and_its_predictions_can_be_put_back(notebook):
    notebook.run(TEXTS, CLASSIFIER, "texts = texts[:16]", PADDING_LATE)
    job, rows = notebook.names["job"], notebook.names["rows"]
    notebook.profile("job.train()")
    notebook.run(*[notebook.code(Change(bucketing_policy(notebook.result), max_length=5))] * 2)
    assert {batch["input_ids"].size(1) for batch in job.get_train_dataloader()} <= {4, 5}
    masks = [batch["attention_mask"] for batch in job.get_test_dataloader(rows)]
    assert [int(row.sum()) for mask in masks for row in mask] == [len(row["input_ids"]) for row in rows]
    notebook.profile("results = job.predict(rows).predictions")
    before, code = notebook.names["results"], notebook.code(Change("sorted"))
    notebook.run(code, notebook.cell, f"restored = {code.splitlines()[-1].removeprefix('# ')}")
    assert notebook.names["results"] != pytest.approx(before, abs=1e-4)
    assert [row[0] for row in notebook.names["restored"]] == pytest.approx(before[:, 0], abs=1e-4)
