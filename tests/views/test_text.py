import subprocess
import sys

from jupyter_rnnprof.advice.verdict import verdict
from jupyter_rnnprof.results.batch import Evidence
from jupyter_rnnprof.results.notes import Note, NoteKind
from jupyter_rnnprof.views.text import summary
from tests.views.handmade import EMPTY, blind, huge, layer, tagger


def row(text, start):
    return next(" ".join(line.split()) for line in text.splitlines() if line.startswith(start))


def test_the_verdict_comes_first_and_the_evidence_follows():
    text = summary(tagger())
    assert " ".join(text.split()).startswith(verdict(tagger()).sentence)
    assert row(text, "Forward") == "Forward 8.00 kFLOP counted 2 steps"
    assert row(text, "model.head") == "model.head 2.00 kFLOP 50% 400 ms unknown 0 – Linear"
    assert row(text, "packed (as") == "packed (as written) 500 400 to 625 2.00 s measured 6.00 kFLOP"
    assert "loading data 2.50 s (25%)" in text
    assert max(map(len, text.splitlines())) <= 100


def test_unknown_waste_comes_with_the_way_to_find_it():
    text = summary(blind())
    assert row(text, "Padding waste").startswith("Padding waste unknown")
    assert "--lengths" in text


def test_without_a_model_it_says_so_and_shows_no_flops():
    assert summary(EMPTY).startswith("No PyTorch model ran")
    assert "FLOP" not in summary(EMPTY)


def test_the_copies_of_a_repeated_layer_share_a_row():
    assert row(summary(huge()), "model.") == "model.blocks.1–500.linear ×500 250 MFLOP 50% unknown 2.00 s unknown"


def test_the_lightest_of_many_layers_share_a_row():
    text = summary(tagger(layers=tuple(layer(f"part{at}", at, at) for at in range(1, 41))))
    assert row(text, "part").startswith("part17 ")
    assert row(text, "(all the others)") == f"(all the others) {2 * sum(range(17))} FLOP 0% unknown unknown unknown"


def test_no_name_can_steer_the_terminal():
    name = "a\x1b[2J\r\n\x07\u202e\ud800"
    result = blind(
        layers=(layer(name, 5, None),),
        uncounted={name: 1},
        notes=(Note(NoteKind.TIMING, name),),
        failure=name,
        stopped_by=name,
        evidence=(Evidence(name, name, 1), Evidence(name, None, 1)),
    )
    assert all(line.isprintable() for line in summary(result).split("\n"))
    assert "a\\x1b[2J" in summary(result)


def test_wide_characters_keep_the_columns_straight():
    lines = summary(blind(layers=(layer("編碼器", 5, 5), layer("encode", 5, 5)))).splitlines()
    wide, narrow = (next(line for line in lines if line.startswith(name)) for name in ("編碼器", "encode"))
    assert wide.replace("編碼器", "encode") == narrow


def test_the_summary_needs_no_notebook_package():
    code = "import sys, jupyter_rnnprof.views.text; print({'IPython', 'plotly', 'torch', 'pandas'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
