"""Models that others wrote, taken from their own packages, against the oracle."""

import importlib
import importlib.metadata
import sys
from types import ModuleType

import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torchcrf import CRF

from tests import oracle
from tests.models.agreement import assert_agrees, by_path, cut, profile_unchanged
from tests.profiling import CLASSES, FEATURES, HIDDEN, LENGTHS, ROWS, WIDTH, WORDS, floats, ids, is_real

TARGET_LENGTHS = (3, 6, 1, 5)


def installed(package, path):
    """A file of a package whose ``__init__`` needs dependencies that are left out."""
    return importlib.metadata.distribution(package).locate_file(path)


@pytest.mark.parametrize(("attention", "training"), [("sdpa", True), ("sdpa", False), ("eager", True)])
def test_distilbert(attention, training):
    config = transformers.DistilBertConfig(
        vocab_size=WORDS, dim=24, n_layers=2, n_heads=2, hidden_dim=20, num_labels=3, attn_implementation=attention
    )
    model = transformers.DistilBertForSequenceClassification(config).train(training)

    def step(tokens, mask):
        with torch.set_grad_enabled(training):
            output = model(input_ids=tokens, attention_mask=mask, labels=tokens[:, 0] % 3)
        return oracle.backward_from(output.loss), output.logits

    batch = ids(), is_real().long()
    assert_agrees(model, step, batch, zip(*(cut(tensor, LENGTHS) for tensor in batch), strict=True))


@pytest.mark.parametrize("targets", ["labels", "decoder_input_ids"])
def test_t5_has_two_lengths(targets):
    config = transformers.T5Config(
        vocab_size=WORDS, d_model=16, d_kv=5, d_ff=20, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    model = transformers.T5ForConditionalGeneration(config).train()

    def step(source, mask, target):
        if targets == "labels":
            return oracle.backward_from(model(input_ids=source, attention_mask=mask, labels=target).loss)
        output = model(source, mask, decoder_input_ids=target, decoder_attention_mask=target != 0)
        return oracle.backward_from(output.logits)

    source, mask = ids(), is_real().long()
    target = ids(TARGET_LENGTHS, max(TARGET_LENGTHS), pad=-100 if targets == "labels" else 0)
    rows = zip(cut(source, LENGTHS), cut(mask, LENGTHS), cut(target, TARGET_LENGTHS), strict=True)
    assert_agrees(model, step, (source, mask, target), rows)


@pytest.fixture
def highway_lstm():
    for name in ("stanza", "stanza.models", "stanza.models.common"):
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [str(installed("stanza", name.replace(".", "/")))]
    yield importlib.import_module("stanza.models.common.hlstm").HighwayLSTM
    for name in [name for name in sys.modules if name.partition(".")[0] == "stanza"]:
        del sys.modules[name]


@pytest.mark.parametrize(("recurrent_dropout", "packed_outside"), [(0, False), (0, True), (0.3, True)])
def test_stanza_highway_lstm(highway_lstm, recurrent_dropout, packed_outside):
    options = {"batch_first": True, "bidirectional": True, "highway_func": torch.tanh, "pad": True}
    model = highway_lstm(FEATURES, HIDDEN, 2, dropout=0.2, rec_dropout=recurrent_dropout, **options)

    def step(x, lengths):
        source = pack_padded_sequence(x, lengths, batch_first=True) if packed_outside else x
        return oracle.backward_from(model(source, lengths))

    lengths = sorted(LENGTHS, reverse=True)
    x = floats(lengths)
    rows = [(row, [row.size(1)]) for row in cut(x, lengths)]
    run = assert_agrees(model, step, (x, lengths), rows, packed=True)
    assert run.forward.waste == 0


@pytest.fixture
def silero():
    return torch.jit.load(installed("silero-vad", "silero_vad/data/silero_vad.jit"))


@pytest.mark.filterwarnings("ignore:`torch.jit.:DeprecationWarning")
@pytest.mark.parametrize(("rate", "chunk"), [(16000, 512), (8000, 256)])
@pytest.mark.parametrize("training", [True, False], ids=["training", "inference"])
def test_silero_vad_streams_chunks_through_torchscript(silero, rate, chunk, training):
    audio = torch.randn(3, 4 * chunk)

    def step():
        silero.reset_states()
        with torch.set_grad_enabled(training):
            return oracle.backward_from([silero(part, rate) for part in audio.split(chunk, dim=1)])

    expected = oracle.count(silero, step)
    for _ in range(3):  # TorchScript optimises a graph after its first runs.
        step()
    run = profile_unchanged(silero, step)

    assert (run.forward.macs, run.backward.macs) == (expected.forward.total(), expected.backward.total())
    layers = by_path(run, "forward", "macs")
    network = "_model" if rate == 16000 else "_model_8k"
    assert layers[f"{network}.decoder.rnn"] == 3 * 4 * 4 * 128 * (128 + 128)
    assert all(path.startswith(f"{network}.") for path in layers)


@pytest.mark.filterwarnings("ignore:`torch.jit.:DeprecationWarning")
def test_silero_vad_keeps_its_state_when_the_results_are_read_midway(silero):
    first, second = torch.randn(2, 1, 512)
    silero(first, 16000)
    expected = silero(second, 16000)

    def step():
        silero.reset_states()
        return silero(first, 16000)

    assert profile_unchanged(silero, step).forward.macs > 0
    assert torch.equal(silero(second, 16000), expected)


class CrfTagger(nn.Module):
    def __init__(self, packs):
        super().__init__()
        self.packs = packs
        self.embed = nn.Embedding(WORDS, FEATURES)
        self.rnn = nn.LSTM(FEATURES, HIDDEN, batch_first=True, bidirectional=True)
        self.emit = nn.Linear(2 * HIDDEN, CLASSES)
        self.crf = CRF(CLASSES, batch_first=True)

    def forward(self, tokens, mask, tags=None):
        x = self.embed(tokens)
        if self.packs:
            packed = pack_padded_sequence(x, mask.sum(1), batch_first=True, enforce_sorted=False)
            x = pad_packed_sequence(self.rnn(packed)[0], batch_first=True, total_length=x.size(1))[0]
        else:
            x = self.rnn(x)[0]
        if tags is None:
            return [torch.tensor(path) for path in self.crf.decode(self.emit(x), mask)]
        return -self.crf(self.emit(x), tags, mask)


@pytest.mark.parametrize("packs", [False, True], ids=["dense", "packed"])
@pytest.mark.parametrize("decodes", [False, True], ids=["likelihood", "viterbi"])
def test_bilstm_under_a_crf(packs, decodes):
    model = CrfTagger(packs)
    batch = (ids(), is_real(), torch.randint(CLASSES, (ROWS, WIDTH)))[: 3 - decodes]
    rows = zip(*(cut(tensor, LENGTHS) for tensor in batch), strict=True)
    assert_agrees(model, lambda *args: oracle.backward_from(model(*args)), batch, rows, packed=packs)
