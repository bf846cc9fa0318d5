"""Under a library's own loop, layers still go by the user's variable, and never by one of the library's."""

import peft
import pytest
import pytorch_lightning as pl
import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from torch.utils.data import DataLoader

import jupyter_rnnprof as rp
from tests.profiling import CLASSES, WORDS, Tagger, by_name, ids

pytestmark = pytest.mark.filterwarnings("ignore")


def bert():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    return hf.BertForSequenceClassification(hf.BertConfig(vocab_size=WORDS, **sizes))


def t5():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    return hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=WORDS, decoder_start_token_id=0, **sizes))


def classifier():
    words = Tokenizer(models.WordLevel({"[PAD]": 0, "a": 1, "b": 2}, unk_token="a"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")
    return hf.pipeline("text-classification", model=bert(), tokenizer=tokenizer, device="cpu")


def roots(run):
    return {layer.name.partition(".")[0] for layer in run.layers if layer.parameters}


def test_trainer_with_lora(tmp_path):
    tuned = peft.get_peft_model(bert(), peft.LoraConfig(r=2, target_modules=["query"]))
    rows = [{"input_ids": row, "labels": 0} for row in ids()]
    arguments = hf.TrainingArguments(tmp_path, max_steps=1, use_cpu=True, save_strategy="no", disable_tqdm=True)
    trainer = hf.Trainer(tuned, arguments, train_dataset=rows)
    with rp.profile(rerun=False) as run:
        trainer.train()
    assert roots(run) == {"tuned"}


def test_a_pipeline_in_a_variable_and_in_an_attribute():
    sentiment = classifier()
    with rp.profile(rerun=False) as run:
        sentiment(["a b", "b"], batch_size=2)
    assert "sentiment.model.classifier" in by_name(run)

    class Service:
        def __init__(self):
            self.moods = classifier()

        def answer(self):
            return self.moods("a b")

    with rp.profile(rerun=False) as run:
        Service().answer()
    assert "moods.model.classifier" in by_name(run)


def test_an_encoder_that_generate_calls_on_its_own():
    translator = t5()
    with rp.profile(rerun=False) as run:
        translator.generate(ids(), max_new_tokens=2)
    assert roots(run) == {"translator"}
    assert "translator.encoder" in by_name(run)


def test_a_model_in_no_variable_goes_by_its_class():
    with rp.profile(rerun=False) as run:
        t5().generate(ids(), max_new_tokens=2)
    assert roots(run) == {"T5ForConditionalGeneration"}


class Task(pl.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net, self.heads = net, nn.ModuleList([nn.Linear(CLASSES, CLASSES)])

    def training_step(self, batch):
        head = self.heads[0]
        return head(self.net(batch)).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def test_lightning_with_and_without_a_variable_for_the_module():
    def trainer():
        return pl.Trainer(max_steps=1, accelerator="cpu", barebones=True)

    task = Task(Tagger())
    with rp.profile(rerun=False) as run:
        trainer().fit(task, DataLoader(ids(), batch_size=4))
    assert roots(run) == {"task"}

    tagger = Tagger()
    with rp.profile(rerun=False) as run:
        trainer().fit(Task(tagger), DataLoader(ids(), batch_size=4))
    assert roots(run) == {"tagger", "Task"}
    assert {"tagger.rnn", "Task.heads.0"} <= set(by_name(run))


def test_a_wrapper_in_no_variable_holds_the_users_model_under_the_users_name():
    tagger = Tagger()
    with rp.profile(rerun=False) as run:
        nn.Sequential(tagger, nn.Linear(CLASSES, 2))(ids())
    assert {"tagger.rnn", "Sequential.1"} <= set(by_name(run))
    assert by_name(run)["Sequential"].total_macs == run.forward.macs
