"""Jobs as users write them, each with its truth: what its rows cost alone, as tests/oracle.py counts it.

A job is built on a public checkpoint where there is one. With ``tiny`` it has the same architecture at a small size,
with random weights, and downloads nothing. No job tells the profiler anything, and no truth uses it.

The oracle counts a job once as it is written, and then each row as a batch of one with no padding. Under greedy and
beam search a prompt alone must give the tokens that it gave in the batch, and under sampling it is forced to. A packed
document is a row, and so is a word that is spelt. The audio is synthetic and Whisper answers it with next to nothing,
so that job mostly tests the encoder and the attention over its output.

To add a job, write a function under ``@job("name")`` that takes ``tiny`` and returns a ``Job``. ``benchmarks.models``
and tests/models/test_jobs.py pick it up.
"""

import importlib.metadata
import importlib.util
import math
import re
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import peft
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
import transformers as hf
from sentence_transformers import SentenceTransformer
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader
from transformers.modeling_outputs import BaseModelOutput

from benchmarks.model_inputs import PHRASES, PROMPTS, RATE, SENTENCES, clip, paragraphs, sentence_lengths
from tests import oracle

TAGS = 17
IGNORED = -100  # The label of padding.


@dataclass(frozen=True)
class Truth:
    executed: oracle.Count  # The job as it is written.
    useful: oracle.Count  # Its rows, each alone.
    decoding: tuple[int, int] | None = None  # Tokens generated, and positions computed for rows that had ended.


@dataclass(frozen=True)
class Job:
    code: Callable[[], Any]  # What the user would profile. It can be run any number of times.
    batches: int
    truth: Callable[[], Truth]
    variable: str  # The user's name for the model, or for the object that holds it.
    row_cost: Callable[[int], oracle.Count] | None = None  # Of one row of any length, to check predictions.

    def run(self) -> Any:
        return seeded(self.code)


JOBS: dict[str, Callable[..., Job]] = {}


def job(name: str, **options: Any) -> Callable[[Callable[..., Job]], Callable[..., Job]]:
    def register(build: Callable[..., Job]) -> Callable[..., Job]:
        JOBS[name] = lambda tiny: seeded(partial(build, tiny, **options))
        return build

    return register


def seeded(code: Callable[[], Any]) -> Any:
    torch.manual_seed(0)
    return code()


class SpeltOut(TorchDispatchMode):
    """Inference mode hands on whole operators, such as ``linear``. This gives the oracle the products inside them."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self:
            result = operator.decompose(*args, **(kwargs or {}))
        return operator(*args, **(kwargs or {})) if result is NotImplemented else result


def spelt_out(code: Callable[..., Any], *args: Any) -> Any:
    with SpeltOut():
        return code(*args)


def truth_of(model: nn.Module, code: Callable[[], Any], alone: Callable[[Any], Any], rows: Iterable[Any]) -> Truth:
    return Truth(oracle.count(model, partial(seeded, code)), oracle.count_alone(model, alone, rows))


def cost_by_length(model: nn.Module, step: Callable[[Tensor], Any]) -> Callable[[int], oracle.Count]:
    return lambda length: oracle.count(model, lambda: step(torch.full((1, length), 7)))


def in_batches(rows: Sequence[Any], size: int) -> list[list[Any]]:
    return [list(rows[start : start + size]) for start in range(0, len(rows), size)]


def words_of(text: str) -> list[str]:
    return re.findall(r"\w+|\S", text.lower())


def numbered(items: Iterable[str], first: Sequence[str]) -> dict[str, int]:
    return {item: number for number, item in enumerate([*first, *sorted(set(items))])}


# Checkpoints, and their tiny stand-ins.

WORDS = numbered(words_of(" ".join(SENTENCES + PROMPTS)), ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"])
TINY_ENDS = list(range(6, len(WORDS), 5))  # A random model ends a row early only if many tokens end it.
TINY_BERT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
TINY_DISTILBERT = {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 24}
TINY_GPT2 = {"n_embd": 16, "n_layer": 1, "n_head": 2, "initializer_range": 0.5, "bos_token_id": 2, "eos_token_id": 3}
TINY_T5 = {"d_model": 16, "d_kv": 5, "d_ff": 24, "num_layers": 1, "num_heads": 2, "initializer_factor": 3.0}


def pretrained(kind: Any, name: str, tiny: bool, **sizes: Any) -> tuple[Any, Any]:
    """A text model of class ``kind`` and its tokenizer."""
    if not tiny:
        return kind.from_pretrained(name), hf.AutoTokenizer.from_pretrained(name)
    tokenizer = hf.BertTokenizer(WORDS)
    if kind is not hf.BertModel:
        tokenizer.model_input_names = ["input_ids", "attention_mask"]
    return kind(kind.config_class(vocab_size=len(WORDS), **sizes)).eval(), tokenizer


# Frameworks.


@job("trainer-lora")
def trainer_with_lora(tiny: bool) -> Job:
    kind, name = hf.DistilBertForSequenceClassification, "distilbert/distilbert-base-uncased"
    base, tokenizer = pretrained(kind, name, tiny, **TINY_DISTILBERT)
    classifier = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", r=4, target_modules=["q_lin", "v_lin"]))
    rows = [{**tokenizer(text), "label": number % 2} for number, text in enumerate(SENTENCES)]
    collator = hf.DataCollatorWithPadding(tokenizer)
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True}

    def code() -> None:
        with tempfile.TemporaryDirectory() as folder:
            args = hf.TrainingArguments(
                folder, per_device_train_batch_size=8, num_train_epochs=1, use_cpu=True, **quiet
            )
            trainer = hf.Trainer(classifier, args, train_dataset=rows, data_collator=collator)
            trainer.remove_callback(hf.PrinterCallback)
            trainer.train()

    def alone(ids: Tensor) -> None:
        classifier.train()(input_ids=ids, labels=torch.tensor([0])).loss.backward()

    truth = partial(truth_of, classifier, code, alone, [torch.tensor([row["input_ids"]]) for row in rows])
    return Job(code, 3, truth, "classifier", cost_by_length(classifier, alone))


@job("pipeline")
def sentiment_pipeline(tiny: bool) -> Job:
    kind, name = hf.DistilBertForSequenceClassification, "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model, tokenizer = pretrained(kind, name, tiny, **TINY_DISTILBERT)
    classify = hf.pipeline("text-classification", model, tokenizer=tokenizer, device="cpu")

    def code() -> Any:
        return classify(list(SENTENCES), batch_size=8)

    return Job(code, 3, partial(truth_of, model, code, classify, SENTENCES), "classify", cost_by_length(model, model))


@job("sentence-transformers")
def sentence_embeddings(tiny: bool) -> Job:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    with tempfile.TemporaryDirectory() as folder:
        if tiny:
            for part in pretrained(hf.BertModel, name, tiny, **TINY_BERT):
                part.save_pretrained(folder)
        embedder = SentenceTransformer(folder if tiny else name, device="cpu", local_files_only=tiny)
    texts = [*SENTENCES, *paragraphs((2, 4, 3, 2, 5, 2, 3, 2))]

    def code() -> Any:
        return embedder.encode(texts, batch_size=12, convert_to_tensor=True)

    truth = partial(truth_of, embedder, partial(spelt_out, code), partial(spelt_out, embedder.encode), texts)
    return Job(code, 3, truth, "embedder", cost_by_length(embedder, embedder[0].auto_model))


class LightningTagger(pl.LightningModule):
    def __init__(self, words: int, hidden: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(words, hidden // 2, padding_idx=0)
        self.rnn = nn.LSTM(hidden // 2, hidden, batch_first=True, bidirectional=True)
        self.head = nn.Linear(2 * hidden, TAGS)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.rnn(self.embed(ids))[0])

    def loss(self, ids: Tensor, tags: Tensor) -> Tensor:
        return F.cross_entropy(self(ids).flatten(0, 1), tags.flatten())

    def training_step(self, batch: tuple[Tensor, Tensor], index: int) -> Tensor:
        loss = self.loss(*batch)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch: tuple[Tensor, Tensor], index: int) -> None:
        self.log("val_loss", self.loss(*batch))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


@job("lightning")
def lightning_tagger(tiny: bool) -> Job:
    words, hidden, size = (50, 12, 4) if tiny else (5000, 256, 32)
    tagger = LightningTagger(words, hidden)
    rows = [torch.randint(1, words, (length,)) for length in sentence_lengths(7 * size)]
    training, validation = rows[: 4 * size], rows[4 * size :]
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)

    def collate(some: list[Tensor]) -> tuple[Tensor, Tensor]:
        return pad_sequence(some, True), pad_sequence([ids % TAGS for ids in some], True, IGNORED)

    def code() -> None:
        trainer = pl.Trainer(max_epochs=1, accelerator="cpu", **quiet)
        loader = partial(DataLoader, batch_size=size, collate_fn=collate)
        trainer.fit(tagger, loader(training, shuffle=True), loader(validation))

    def learn(ids: Tensor) -> None:
        tagger.loss(ids, ids % TAGS).backward()

    def truth() -> Truth:
        trained = truth_of(tagger, code, learn, [ids[None] for ids in training])
        checked = validation[: 2 * size] + validation  # Lightning tries two validation batches before it trains.
        return replace(trained, useful=trained.useful + oracle.count_alone(tagger, tagger, [r[None] for r in checked]))

    return Job(code, 9, truth, "tagger", cost_by_length(tagger, learn))


# Generation.


def until_end(tokens: Tensor, ends: Sequence[int]) -> list[list[int]]:
    """Each row up to its first end token, which is included."""
    rows = tokens.tolist()
    return [row[: next((at + 1 for at, token in enumerate(row) if token in ends), None)] for row in rows]


def decoding_of(batches: Sequence[Sequence[list[int]]]) -> tuple[int, int]:
    tokens = sum(len(row) for batch in batches for row in batch)
    return tokens, sum(len(batch) * max(map(len, batch)) for batch in batches) - tokens


def forcing(tokens: list[int]) -> hf.LogitsProcessorList:
    """Leaves one call of ``generate`` no choice but these tokens."""
    remaining = iter(tokens)

    def force(so_far: Tensor, scores: Tensor) -> Tensor:
        return torch.full_like(scores, -torch.inf).index_fill(1, torch.tensor(next(remaining)), 0)

    return hf.LogitsProcessorList([force])


def generation(writer: Any, tokenizer: Any, texts: Sequence[str], ends: list[int], **options: Any) -> Job:
    batches = in_batches(texts, 4)
    options |= {"eos_token_id": ends, "pad_token_id": tokenizer.pad_token_id}

    def code() -> list[Tensor]:
        return [writer.generate(**tokenizer(batch, padding=True, return_tensors="pt"), **options) for batch in batches]

    def generated(batch: list[str], output: Tensor) -> list[list[int]]:
        given = 1 if writer.config.is_encoder_decoder else max(map(len, tokenizer(batch).input_ids))
        return until_end(output[:, given:], ends)

    def alone(row: tuple[str, list[int]]) -> None:
        text, tokens = row
        forced = forcing(tokens) if options.get("do_sample") else None
        output = writer.generate(**tokenizer(text, return_tensors="pt"), **options, logits_processor=forced)
        assert generated([text], output) == [tokens], f"{text!r} is continued differently alone."

    def truth() -> Truth:
        drawn = list(map(generated, batches, seeded(code)))
        found = truth_of(writer, code, alone, zip(texts, (row for batch in drawn for row in batch), strict=True))
        return found if "num_beams" in options else replace(found, decoding=decoding_of(drawn))

    return Job(code, len(batches), truth, "writer")


@job("gpt2-sampled", do_sample=True, top_p=0.9)
@job("gpt2-greedy", do_sample=False)
def continuation(tiny: bool, **options: Any) -> Job:
    model, tokenizer = pretrained(hf.GPT2LMHeadModel, "distilbert/distilgpt2", tiny, **TINY_GPT2)
    tokenizer.padding_side = "left"
    if not tiny:
        tokenizer.pad_token = tokenizer.eos_token
    ends = TINY_ENDS if tiny else [*tokenizer.encode("."), tokenizer.eos_token_id]
    return generation(model, tokenizer, PROMPTS, ends, max_new_tokens=6 if tiny else 16, **options)


@job("t5-beams", num_beams=3)
@job("t5-greedy")
def translation(tiny: bool, **options: Any) -> Job:
    sizes = TINY_T5 | {"decoder_start_token_id": 0}
    model, tokenizer = pretrained(hf.T5ForConditionalGeneration, "google-t5/t5-small", tiny, **sizes)
    texts = [f"translate English to German: {text}" for text in SENTENCES[4 : 8 if options else 12]]
    ends = TINY_ENDS if tiny else [tokenizer.eos_token_id]
    return generation(model, tokenizer, texts, ends, max_new_tokens=8 if tiny else 24, **options)


# Speech.


def tiny_whisper() -> tuple[Any, Any]:
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 24}
    config = hf.WhisperConfig(
        **{f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()},
        **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0),
        decoder_start_token_id=1,
        vocab_size=9,
        d_model=16,
        max_source_positions=400,
        begin_suppress_tokens=None,
        init_std=0.5,
    )
    whisper = hf.WhisperForConditionalGeneration(config).eval()
    whisper.generation_config.eos_token_id = 3  # With these weights, one row draws it early.
    return whisper, hf.WhisperFeatureExtractor(chunk_length=8)


@job("whisper")
def transcription(tiny: bool) -> Job:
    if tiny:
        (whisper, extractor), options, prompt = tiny_whisper(), {"max_new_tokens": 6}, 1
    else:
        whisper = hf.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
        extractor = hf.AutoFeatureExtractor.from_pretrained("openai/whisper-tiny")
        options, prompt = {"max_new_tokens": 12, "language": "en", "task": "transcribe"}, 4
    # The extractor's own product is no layer of the model and has no cost "alone", so it runs before the profile.
    clips = [clip(seconds) for seconds in (3, 7.51, 5.2, 1.77)]
    batches = extractor(clips, sampling_rate=RATE, return_tensors="pt").input_features.split(2)

    def code() -> list[Tensor]:
        return [whisper.generate(features, **options) for features in batches]

    def generated(**inputs: Any) -> list[list[int]]:
        output = whisper.generate(**inputs, **options, return_dict_in_generate=True)
        return until_end(output.sequences[:, prompt:], [whisper.generation_config.eos_token_id])

    @torch.no_grad()
    def alone(row: tuple[Any, Tensor, list[int]]) -> None:
        # The encoder refuses any other width, so its layers are called here. They hear less, so the tokens are forced.
        (sound, features, tokens), encoder = row, whisper.get_encoder()
        real = math.ceil((len(sound) + extractor.n_fft // 2) / extractor.hop_length)  # Frames that hear any of it.
        x = F.gelu(encoder.conv2(F.gelu(encoder.conv1(features[None, :, :real])))).mT
        x = x + encoder.embed_positions.weight[: x.size(1)]
        for layer in encoder.layers:
            x = layer(x, None)
        heard = BaseModelOutput(encoder.layer_norm(x))
        assert generated(encoder_outputs=heard, logits_processor=forcing(tokens)) == [tokens]

    def truth() -> Truth:
        drawn = [generated(input_features=features) for features in batches]
        rows = zip(clips, torch.cat(batches), (row for batch in drawn for row in batch), strict=True)
        return replace(truth_of(whisper, code, alone, rows), decoding=decoding_of(drawn))

    return Job(code, len(batches), truth, "whisper")


@job("wav2vec2")
def speech_recognition(tiny: bool) -> Job:
    if tiny:
        config = hf.Wav2Vec2Config(**TINY_BERT, conv_dim=[6] * 7, num_conv_pos_embedding_groups=2)
        recogniser, extractor = hf.Wav2Vec2ForCTC(config).eval(), hf.Wav2Vec2FeatureExtractor()
    else:
        recogniser = hf.Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h")
        extractor = hf.AutoFeatureExtractor.from_pretrained("facebook/wav2vec2-base-960h")
    clips = [clip(seconds / (4 if tiny else 1)) for seconds in (1.31, 4, 2.9, 2.05)]

    @torch.no_grad()
    def recognise(some: list[Any]) -> Tensor:
        # This checkpoint takes no mask, and the padding is normalised with the rest of its row.
        return recogniser(**extractor(some, sampling_rate=RATE, padding=True, return_tensors="pt")).logits.argmax(-1)

    def code() -> list[Tensor]:
        return [recognise(some) for some in in_batches(clips, 2)]

    return Job(code, 2, partial(truth_of, recogniser, code, recognise, in_batches(clips, 1)), "recogniser")


def tacotron2_class() -> Any:
    """From its own file: importing torchaudio loads a library that needs a CUDA build of torch."""
    path = importlib.metadata.distribution("torchaudio").locate_file("torchaudio/models/tacotron2.py")
    spec = importlib.util.spec_from_file_location("tacotron2", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.Tacotron2


@job("tacotron2")
def speech_synthesis(tiny: bool) -> Job:
    sizes = {"symbol_embedding_dim": 12, "encoder_embedding_dim": 12, "decoder_rnn_dim": 10, "attention_rnn_dim": 14}
    sizes |= {"attention_hidden_dim": 6, "prenet_dim": 8, "postnet_embedding_dim": 8, "postnet_n_convolution": 2}
    tacotron = tacotron2_class()(**sizes if tiny else {})
    optimizer = torch.optim.Adam(tacotron.parameters())
    letters = numbered("".join(PHRASES), ["_"])
    frames = (11, 6, 9, 5, 8, 12) if tiny else (40, 24, 37, 29, 21, 44)
    rows = [
        (torch.tensor([letters[letter] for letter in text]), torch.randn(length, 80) - 4)
        for text, length in zip(PHRASES, frames, strict=True)
    ]

    def learn(some: list[tuple[Tensor, Tensor]]) -> None:
        texts, mels = zip(*sorted(some, key=lambda row: -len(row[0])), strict=True)
        text_lengths, mel_lengths = (torch.tensor([len(row) for row in part]) for part in (texts, mels))
        target = pad_sequence(mels, True).mT.contiguous()
        before, after, gate, _ = tacotron(pad_sequence(texts, True), text_lengths, target, mel_lengths)
        ended = torch.arange(target.size(2)) >= mel_lengths[:, None] - 1
        loss = F.mse_loss(before, target) + F.mse_loss(after, target)
        (loss + F.binary_cross_entropy_with_logits(gate, ended.float())).backward()

    def code() -> None:
        for some in in_batches(rows, 3):
            optimizer.zero_grad()
            learn(some)
            optimizer.step()

    def truth() -> Truth:
        found = truth_of(tacotron, code, learn, in_batches(rows, 1))
        # torch's packed reverse direction forms gradients for constant states and drops them. The profiler leaves
        # those out, so a packed layer's backward is that of its rows alone.
        found.executed.backward["encoder.lstm"] = found.useful.backward["encoder.lstm"]
        return found

    return Job(code, 2, truth, "tacotron")


# Other shapes.


@job("bert")
def bert_features(tiny: bool) -> Job:
    bert, tokenizer = pretrained(hf.BertModel, "google-bert/bert-base-uncased", tiny, **TINY_BERT)
    texts = paragraphs((9, 2, 5, 3, 1, 7, 4, 2))

    @torch.no_grad()
    def encode(some: list[str]) -> Tensor:
        return bert(**tokenizer(some, padding=True, return_tensors="pt")).pooler_output

    def code() -> list[Tensor]:
        return [encode(some) for some in in_batches(texts, 4)]

    return Job(code, 2, partial(truth_of, bert, code, encode, in_batches(texts, 1)), "bert")


@job("experts")
def mixture_of_experts(tiny: bool) -> Job:
    sizes = TINY_BERT if tiny else {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 4}
    sizes = sizes | {"num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 4 if tiny else 8}
    mixtral, tokenizer = pretrained(hf.MixtralForCausalLM, "", tiny=True, **sizes)  # No checkpoint is small enough.
    optimizer = torch.optim.AdamW(mixtral.train().parameters())

    def learn(some: list[str]) -> None:
        batch = tokenizer(some, padding=True, return_tensors="pt")
        mixtral(**batch, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, IGNORED)).loss.backward()

    def code() -> None:
        for some in in_batches(SENTENCES, 8):
            optimizer.zero_grad()
            learn(some)
            optimizer.step()

    def truth() -> Truth:
        # The oracle cannot see inside the grouped product that runs the experts, so here each is called in turn.
        grouped = mixtral.config._experts_implementation
        mixtral.set_experts_implementation("eager")
        try:
            return truth_of(mixtral, code, learn, in_batches(SENTENCES, 1))
        finally:
            mixtral.set_experts_implementation(grouped)

    return Job(code, 3, truth, "mixtral")


@job("packed-documents")
def packed_documents(tiny: bool) -> Job:
    gpt2, tokenizer = pretrained(hf.GPT2LMHeadModel, "distilbert/distilgpt2", tiny, **TINY_GPT2)
    optimizer = torch.optim.SGD(gpt2.train().parameters(), lr=1e-4)
    documents = [{"input_ids": tokenizer.encode(text)} for text in SENTENCES[:10]]
    pack = hf.DataCollatorWithFlattening()

    def learn(some: list[dict[str, list[int]]]) -> None:
        gpt2(**pack(some), use_cache=False).loss.backward()

    def code() -> None:
        for some in in_batches(documents, 5):
            optimizer.zero_grad()
            learn(some)
            optimizer.step()

    return Job(code, 2, partial(truth_of, gpt2, code, learn, in_batches(documents, 1)), "gpt2")


class SpellingTagger(nn.Module):
    """Reads each word's letters, and then the sentence."""

    def __init__(self, letters: int, hidden: int) -> None:
        super().__init__()
        self.words = nn.Embedding(len(WORDS), hidden, padding_idx=0)
        self.letters = nn.Embedding(letters, hidden // 4, padding_idx=0)
        self.speller = nn.LSTM(hidden // 4, hidden // 2, batch_first=True, bidirectional=True)
        self.rnn = nn.LSTM(2 * hidden, hidden, batch_first=True, bidirectional=True)
        self.head = nn.Linear(2 * hidden, TAGS)

    def spell(self, letters: Tensor) -> Tensor:
        return self.speller(self.letters(letters))[0].amax(1)

    def tag(self, words: Tensor, spelt: Tensor) -> Tensor:
        return self.head(self.rnn(torch.cat([self.words(words), spelt.view(*words.shape, -1)], -1))[0])

    def forward(self, words: Tensor, letters: Tensor) -> Tensor:
        return self.tag(words, self.spell(letters.flatten(0, 1)))


@job("letters-in-words")
def letters_in_words(tiny: bool) -> Job:
    sentences = [words_of(text) for text in SENTENCES[: 6 if tiny else None]]
    alphabet = numbered("".join(word for sentence in sentences for word in sentence), ["_"])
    tagger = SpellingTagger(len(alphabet), 12 if tiny else 256)
    optimizer = torch.optim.Adam(tagger.parameters())
    batches = in_batches(sentences, 3 if tiny else 8)

    def ids_of(items: Iterable[str], numbers: dict[str, int]) -> Tensor:
        return torch.tensor([numbers[item] for item in items])

    def learn(scores: Tensor, words: Tensor) -> None:
        F.cross_entropy(scores.flatten(0, 1), (words % TAGS).masked_fill(words == 0, IGNORED).flatten()).backward()

    def code() -> None:
        for some in batches:
            words = pad_sequence([ids_of(sentence, WORDS) for sentence in some], True)
            spelt = pad_sequence([ids_of(word, alphabet) for sentence in some for word in sentence], True)
            letters = pad_sequence(spelt.split([len(sentence) for sentence in some]), True)
            optimizer.zero_grad()
            learn(tagger(words, letters), words)
            optimizer.step()

    def alone(sentence: list[str]) -> None:
        words = ids_of(sentence, WORDS)[None]
        learn(tagger.tag(words, torch.cat([tagger.spell(ids_of(word, alphabet)[None]) for word in sentence])), words)

    return Job(code, len(batches), partial(truth_of, tagger, code, alone, sentences), "tagger")
