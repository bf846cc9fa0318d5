"""Follows the guide from top to bottom. Its checkpoints are tiny ones, in folders that have their names on the hub."""

import gzip
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import nbformat
import pytest
import transformers as hf
from nbclient import NotebookClient

from benchmarks.model_jobs import TINY_BERT, TINY_DISTILBERT, TINY_GPT2
from jupyter_rnnprof.views.document.stored import MIME_TYPE
from tests.docs.pages import examples


def write_checkpoints(folder):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(re.findall("[a-z]+", topics["types"])))]
    tokenizer = hf.BertTokenizer({word: number for number, word in enumerate(words)}, model_max_length=48)
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    size = len(words) + 1  # The guide gives GPT-2 a pad token.
    audio = hf.Wav2Vec2Config(**TINY_BERT, conv_dim=[6] * 7, num_conv_pos_embedding_groups=2)
    models = {
        "distilbert/distilbert-base-uncased": hf.DistilBertModel(
            hf.DistilBertConfig(vocab_size=size, **TINY_DISTILBERT)
        ),
        "distilbert/distilgpt2": hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=size, **TINY_GPT2)),
        "facebook/wav2vec2-base-960h": hf.Wav2Vec2ForCTC(audio),
    }
    for name, model in models.items():
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)


def follow_guide(folder):
    """Runs every example in ``folder``. Gives the text that each one showed, by its source."""
    shutil.copy(Path(__file__).with_name("train.py"), folder)
    with gzip.open(folder / "cuts.jsonl.gz", "wt") as cuts:
        for row in range(200):
            print(json.dumps({"id": f"cut-{row}", "start": 0, "duration": 1 + row / 50, "channel": 0}), file=cuts)
    notebook, shown = nbformat.v4.new_notebook(), {}
    client = NotebookClient(notebook, timeout=600, resources={"metadata": {"path": str(folder)}})
    with client.setup_kernel():
        for language, source in examples():
            if language == "python":
                notebook.cells.append(nbformat.v4.new_code_cell(source))
                outputs = client.execute_cell(notebook.cells[-1], len(notebook.cells) - 1).outputs
                shown[source] = "".join(each.get("text") or each.data.get("text/plain", "") for each in outputs)
                nbformat.write(notebook, folder / "study.ipynb")
            else:
                done = subprocess.run(["sh", "-ec", source], cwd=folder, capture_output=True, text=True)
                shown[source] = done.stdout + done.stderr
                assert done.returncode == 0, shown[source]
    return shown


@pytest.mark.timeout(900)
def test_every_example_runs_and_shows_what_the_guide_says(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    write_checkpoints(tmp_path)
    shown = follow_guide(tmp_path)

    def after(code):
        [text] = [text for source, text in shown.items() if code in source]
        return text

    assert [text for text in shown.values() if "The profiler failed" in text or "Not counted" in text] == []
    assert "4 steps" in after("trainer.train()")
    assert "last" in after("leak.sentence")
    for code in "generating.decoding", "listening.what_if":
        assert 0 < float(after(code).splitlines()[-1].split()[0]) < 1
    assert "Whole runs are compared" in after("rnnprof diff")
    assert "'padding_waste_fraction': 0." in after("metrics()")
    assert 'column "duration"' in after("rnnprof lengths")
    assert after("run.trial").rstrip().endswith("True")
    cells = nbformat.read(tmp_path / "study.ipynb", as_version=4).cells
    assert sum(MIME_TYPE in each.get("data", {}) for cell in cells for each in cell.outputs) == 3
    assert (tmp_path / "monday.pdf").read_bytes().startswith(b"%PDF")
    assert "DistilBert" in (tmp_path / "study.html").read_text("utf-8")
