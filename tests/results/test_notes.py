import json
from dataclasses import replace

import pytest

import jupyter_rnnprof as rp
from jupyter_rnnprof.results import storage
from jupyter_rnnprof.results.notes import MOST_OF_A_KIND, Note, NoteKind, NoteLog
from jupyter_rnnprof.session import Session
from tests.formats.samples import FOLDER
from tests.profiling import Dense, floats


def test_a_flood_of_one_kind_is_counted_and_hides_no_other():
    log = NoteLog()
    for number in 2 * list(range(MOST_OF_A_KIND + 5)):
        log.add(NoteKind.EVIDENCE, f"Note {number}.")
    log.add(NoteKind.MEMORY, "The last.")
    assert [note.text for note in log] == [
        *(f"Note {number}." for number in range(MOST_OF_A_KIND)),
        "Left out: 5 more notes like the last.",
        "The last.",
    ]


def test_every_kind_survives_a_file_whose_notes_are_still_plain_text(tmp_path):
    notes = tuple(Note(kind, f"About {kind}.") for kind in NoteKind)
    storage.save(replace(storage.read(FOLDER / "profile-v1.json"), notes=notes), path := tmp_path / "run.json")
    assert storage.read(path).notes == notes
    assert json.loads(path.read_text())["notes"] == list(rp.load(path).notes) == [note.text for note in notes]


def ended_in_warm_up():
    with rp.Profile(Session(skip=3)) as run:
        Dense()(floats())
    return run._result


@pytest.mark.parametrize("result", [ended_in_warm_up, lambda: storage.read(FOLDER / "warm-up-only-v1.json")])
def test_a_run_that_ended_in_its_warm_up_is_known_by_kind_and_not_by_words(result, tmp_path):
    (note,) = (result := result()).notes
    assert note.kind is NoteKind.WARM_UP_ONLY
    storage.save(replace(result, notes=(replace(note, text="Other words."),)), tmp_path / "run.json")
    assert "Other words." in str(rp.load(tmp_path / "run.json"))
    assert "No model ran" not in str(rp.load(tmp_path / "run.json"))
