import copy
import dataclasses
import gzip
import json
import math
from fractions import Fraction

import numpy as np
import pytest

from jupyter_rnnprof.distributed.merge import merge
from jupyter_rnnprof.results import storage
from jupyter_rnnprof.results.calibration import Calibration, Fit, Reach
from jupyter_rnnprof.results.comparison import Comparison
from jupyter_rnnprof.results.cost import Cost
from jupyter_rnnprof.results.formula import Factor, Formula, Term
from jupyter_rnnprof.results.layer import Scaling
from jupyter_rnnprof.results.notes import Note, NoteKind
from jupyter_rnnprof.support.errors import InputError
from jupyter_rnnprof.views.text import summary
from tests.results.leaks import LOSS, REVERSE, leaking, with_effect
from tests.results.simulated import job

FORMULA = Formula(((Fraction(7, 2), Term(1, (Factor("T", 0, -1, 2),))), (Fraction(-3), Term(0))))
RECORD = dataclasses.replace(
    merge(job([[[5, 3], [9, 2]], [[4, 4], [1, 2]]])),
    scaling=(Scaling("model.rnn", FORMULA, Formula()),),
    uncounted={"aten.fft": 2},
    leak_check=with_effect(leaking(REVERSE, LOSS), "packed", 0.4, mends=True),
    notes=(Note(NoteKind.TIMING, "</script> ünïcode \udc80"),),
    comparison=Comparison("Packing wins.", {"packed": 0.1, "dense": 0.3}, {"packed": (0.09, 0.11)}, 30),
    calibration=Calibration("dense", {"written": Fit({"call": 1e-3}, 0.2, Reach(1, 2, 3, 9, 18), ((1.0, 2.0, 3.0),))}),
)


@pytest.fixture
def path(tmp_path):
    storage.save(RECORD, tmp_path / "run.json")
    return tmp_path / "run.json"


def refusal(path):
    with pytest.raises(InputError) as error:
        storage.read(path)
    assert path.name in str(error.value)
    assert "\n" not in str(error.value)
    return str(error.value)


def put(data, place, value):
    *parents, last = place
    for part in parents:
        data = data[part]
    data[last] = value


def test_a_loaded_result_equals_the_saved_one(path):
    assert storage.read(path) == RECORD


def test_counts_beyond_64_bits_and_numpy_numbers_are_kept_exactly(path):
    layer = dataclasses.replace(RECORD.layers[0], forward=Cost(2**70 + 1, None), calls=np.int64(3))
    storage.save(dataclasses.replace(RECORD, layers=(layer,)), path)
    assert storage.read(path).layers == (layer,)


def test_figures_that_are_not_finite_leave_the_json_strict(path):
    comparison = Comparison("", output_difference=math.nan, state_difference=math.inf)
    storage.save(dataclasses.replace(RECORD, comparison=comparison), path)
    json.loads(path.read_text(), parse_constant=pytest.fail)
    assert storage.read(path).comparison == Comparison("", output_difference=None, state_difference=math.inf)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_file_that_an_editor_has_rewritten_reads_the_same(path, encoding):
    data = json.loads(path.read_text(), parse_int=float)
    path.write_text(json.dumps(data, indent=2, sort_keys=True), encoding=encoding, newline="\r\n")
    assert storage.read(path) == RECORD


def test_a_file_cut_anywhere_is_refused_as_damaged(path):
    content = path.read_bytes().rstrip()
    for size in (*range(40), *range(40, len(content), 37), len(content) - 1):
        path.write_bytes(content[:size])
        assert "damaged" in refusal(path)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b'{"traceEvents": []}', "not an rnnprof profile"),
        (b'{"cells": [], "nbformat": 4}', "notebook"),
        (b"[1, 2]", "not an rnnprof profile"),
        (b"\x80\x04\x95pickle", "not an rnnprof profile"),
        (b"version https://git-lfs.github.com/spec/v1\nsize 5353\n", "git lfs pull"),
        (gzip.compress(b'{"format":"rnnprof.profile"}'), "gzip"),
        (b"\n<!DOCTYPE html><p>&quot;rnnprof.profile", "web page"),
        (b'{\n<<<<<<< HEAD\n"format": "rnnprof.profile"}', "merge conflict at line 2"),
        ('{"format":"rnnprof.profile","failure":"café"}'.encode("cp1252"), "damaged profile: it is not text in UTF-8"),
        (b'{"batches":[' + b"0," * 200 + b'0],"format":"rnnprof.profile","la', "damaged profile: it is cut short"),
        (b"[" * 100_000, "not an rnnprof profile"),
        (b'{"format":"rnnprof.profile","version":1,"notes":' + b"[" * 100_000, "nested"),
        (b'{"format":"rnnprof.profile","version":1,"peak_bytes":NaN}', "number"),
        (b'{"format":"rnnprof.profile","version":1,"peak_bytes":' + b"9" * 5000 + b"}", "number"),
        (b'{"format":"rnnprof.profile","version":true}', "version"),
        (b'{"format":"rnnprof.profile","version":99,"other":1}', "newer release"),
        (b'{"format":"rnnprof.profile","version":1}', "environment is missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_foreign_or_newer_file_is_named_with_the_cause(path, content, words):
    path.write_bytes(content)
    assert words in refusal(path)


@pytest.mark.parametrize(
    ("place", "value", "named"),
    [
        (("layers", 0, "forward", "macs"), -1, "layers[0].forward.macs"),
        (("layers", 0, "forward", "macs"), 1e30, "layers[0].forward.macs"),
        (("layers", 0, "calls"), True, "layers[0].calls"),
        (("layers", 0, "seconds"), "inf", "layers[0].seconds"),
        (("layers", 0, "secnods"), 1.0, "unknown field 'secnods'"),
        (("batches", "lengths", 1, 0), 10, "batches[1].lengths"),
        (("batches", "lengths", 1, 0), 2.5, "batches.lengths[1][0]"),
        (("batches", "width"), [5], "columns of different lengths"),
        (("batches", "side", 0), "top", "batches.side[0]"),
        (("scaling", 0, "forward", "terms", 0, 1, "factors", 0, "stride"), 0, "stride"),
        (("scaling", 0, "forward", "terms", 0, 1, "factors"), [{"size": "T"}] * 9, "more than 8"),
        (("scaling", 0, "forward", "terms", 0, 0), "1/0", "terms[0][0]"),
        (("comparison", "seconds", "packed"), 0, "comparison.seconds"),
        (("trials",), [{"change": {}, "before": 1.0, "after": 0.0, "error": 0.1}], "trials[0].after"),
        (("trials",), [{"change": {}, "before": 1.0, "after": 1.0, "error": 1e9}], "trials[0].error"),
        (("leak_check", "leaks", 0, "difference"), -1.0, "leaks[0].difference"),
        (("leak_check", "leaks", 0, "cause"), "gremlins", "leaks[0].cause"),
        (("leak_check", "leaks", 0, "row", "width"), 3, "row.length"),
        (("leak_check", "leaks", 0, "row", "changes"), [0.5] * 5, "row.changes"),
        (("leak_check", "leaks", 1, "share"), 1.5, "leaks[1].share"),
        (("leak_check", "tolerance"), "inf", "tolerance"),
        (("leak_check", "effect", "difference"), -1.0, "effect.difference"),
        (("ranks", "world_size"), 10**9, "world_size"),
        (("ranks", "members", 1, "rank"), 0, "twice"),
    ],
)
def test_a_value_that_cannot_be_is_refused_with_its_place(path, place, value, named):
    data = json.loads(path.read_text())
    put(data, place, value)
    path.write_text(json.dumps(data))
    assert named in refusal(path)


def places(data, above=()):
    for key, value in data.items() if isinstance(data, dict) else enumerate(data[:1]):
        yield (*above, key)
        if isinstance(value, dict | list):
            yield from places(value, (*above, key))


def test_whatever_one_value_becomes_the_file_is_refused_or_can_be_shown(path):
    original, outcomes = json.loads(path.read_text()), set()
    for place in places(original):
        for value in (None, 0, -1, "x", [], {}):
            put(data := copy.deepcopy(original), place, value)
            path.write_text(json.dumps(data))
            try:
                result = storage.read(path)
            except InputError:
                outcomes.add("refused")
            else:
                outcomes.add("shown" if summary(result) else "blank")
    assert outcomes == {"refused", "shown"}


def test_the_size_limit_holds_both_ways_and_keeps_the_earlier_file(path, monkeypatch):
    before = path.read_bytes()
    monkeypatch.setattr(storage, "MAX_BYTES", len(before) - 1)
    assert "larger" in refusal(path)
    with pytest.raises(InputError, match="larger"):
        storage.save(RECORD, path)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [before]


def test_a_missing_file_is_named(tmp_path):
    assert "cannot be read" in refusal(tmp_path / "absent.json")


def test_an_older_file_goes_through_each_migration_in_turn(path, monkeypatch):
    version = storage.VERSION
    monkeypatch.setattr(storage, "VERSION", version + 2)
    monkeypatch.setitem(storage.MIGRATIONS, version, lambda data: {**data, "failure": "a"})
    monkeypatch.setitem(storage.MIGRATIONS, version + 1, lambda data: {**data, "failure": data["failure"] + "b"})
    assert storage.read(path).failure == "ab"
