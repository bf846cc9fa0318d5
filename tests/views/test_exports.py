import csv
import json
from dataclasses import replace

import pandas as pd
import pytest

from jupyter_rnnprof.results.cost import Cost
from jupyter_rnnprof.results.timing import Span
from jupyter_rnnprof.views.dataframe import to_dataframe, write_csv
from jupyter_rnnprof.views.trace import write_trace
from tests.results.simulated import run

RECORD = run([[10, 5], [4, 4]])


def with_layers(*changes):
    return replace(RECORD, layers=tuple(replace(RECORD.layers[0], **each) for each in changes))


def rows_of(result, path):
    write_csv(result, path)
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_the_frame_keeps_integers_exact_beside_unknowns():
    frame = to_dataframe(with_layers({"forward": Cost(2**63, 2**53 + 1)}, {"forward": Cost(6, None), "seconds": None}))
    assert frame["forward_useful_macs"].tolist() == [2**53 + 1, pd.NA]
    assert frame["forward_flops"].tolist() == [2**64, 12]
    assert frame["forward_waste"].isna().tolist() == frame["seconds"].isna().tolist() == [False, True]


def test_a_run_with_no_model_has_the_same_columns():
    assert list(to_dataframe(with_layers()).columns) == list(to_dataframe(RECORD).columns)


def test_csv_leaves_unknown_empty_and_zero_as_zero(tmp_path):
    (row,) = rows_of(with_layers({"forward": Cost(2**70, None), "backward": Cost(0, 0)}), tmp_path / "run.csv")
    assert list(row) == list(to_dataframe(RECORD).columns)
    assert (row["forward_macs"], row["forward_useful_macs"], row["backward_macs"]) == (str(2**70), "", "0")


@pytest.mark.parametrize("name", ['=HYPERLINK("x")', "+1", "-1+2", "@SUM(A1)", "\t=1", " =1", "\r=1", "＝1"])
def test_csv_keeps_a_spreadsheet_formula_as_text(tmp_path, name):
    (row,) = rows_of(with_layers({"name": name, "formula": "- 3*B", "kind": 'a,"b"\nü'}), tmp_path / "run.csv")
    assert (row["name"], row["formula"], row["kind"]) == (f"'{name}", "'- 3*B", 'a,"b"\nü')


def events_of(result, path):
    write_trace(result, path)
    return json.loads(path.read_text(), parse_constant=pytest.fail)["traceEvents"]


def test_the_trace_has_each_step_and_call_in_microseconds(tmp_path):
    events = events_of(RECORD, tmp_path / "trace.json")
    slices = [(event["name"], event["ts"], event["dur"]) for event in events if event["ph"] == "X"]
    assert slices[:2] == [("step 0", 0, 12_000), ("step 1", 12_000, 8400)]
    assert slices[2:4] == [("model.rnn", 0, 4000), ("backward", 4000, 8000)]
    counters = [event["args"] for event in events if event["ph"] == "C"]
    assert counters[:2] == [{"FLOPs": 40_000}, {"real": 15, "padding": 5}]


def test_calls_nest_in_the_trace_even_where_their_clocks_overlap(tmp_path):
    spans = (Span("inner", 1e-6, 2e-6), Span("late", 4e-6, 9e-6), Span("outer", 1.2e-6, 9e-6))
    events = events_of(replace(RECORD, spans=spans, steps=()), tmp_path / "trace.json")
    ends = [(event["name"], event["ts"], event["ts"] + event["dur"]) for event in events if event["ph"] == "X"]
    assert ends == [("outer", 1, 10), ("inner", 1, 3), ("late", 4, 10)]
