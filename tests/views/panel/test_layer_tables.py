from dataclasses import replace

from jupyter_rnnprof.results.cost import Cost
from jupyter_rnnprof.results.timing import Timing
from jupyter_rnnprof.views.document import html
from jupyter_rnnprof.views.panel import layer_chart, layer_tables
from jupyter_rnnprof.views.panel.sections import build
from jupyter_rnnprof.views.text import summary
from tests.views.handmade import transformer

OPEN_AT_FIRST = [
    "model",
    "  blocks.0–11 ×12",
    "    attention",
    "      (its own code)",
    "      out",
    "    mlp",
    "      up",
    "      act",
    "  head",
]


def figures(table, rows, *labels):
    places = [[column.label for column in table.columns].index(label) for label in labels]
    return {row[0].text.strip(): tuple(row[at].text for at in places) for row in rows}


def test_the_tree_opens_along_its_costly_parts_and_each_row_covers_all_inside_it():
    table = layer_tables.costs(transformer()).outline()
    assert [row[0].text for row in table.rows] == OPEN_AT_FIRST
    found = figures(table, table.rows, "Forward", "Waste", "Share of time", "Forward time", "Backward time", "Params")
    assert found["attention"] == ("72.0 kFLOP", "42%", "27%", "36.0 ms", "72.0 ms", "")
    assert found["(its own code)"] == ("24.0 kFLOP", "25%", "9.1%", "12.0 ms", "24.0 ms", "0")
    assert found["up"] == ("192 kFLOP", "50%", "72%", "96.0 ms", "192 ms", "8.00k")


def test_types_are_totalled_with_the_costliest_first():
    table = layer_tables.costs(transformer())
    found = figures(table, [branch.fields for branch in table.groupings[1].branches], "Forward", "Params")
    assert list(found.items())[:2] == [("Linear ×25", ("241 kFLOP", "varies")), ("Attention ×12", ("24.0 kFLOP", "0"))]


def test_a_sum_with_an_unknown_part_is_a_bound():
    unknown = {"forward": Cost(8000, None), "backward_seconds": None}
    table = layer_tables.costs(transformer(**{"model.blocks.3.mlp.up": unknown})).outline()
    found = figures(table, table.rows, "Waste", "Share of time", "Forward time", "Backward time")
    assert found["up"] == ("45–55%", "≥ 66%", "96.0 ms", "≥ 176 ms")
    assert found["out"] == ("50%", "18%", "24.0 ms", "48.0 ms")


def test_memory_that_is_unknown_for_a_layer_makes_the_total_a_bound():
    kept = {"model.head.0": {"activation_bytes": 2048}, "model.blocks.0.mlp.up": {"backward": Cost(1, 1)}}
    assert layer_tables.memory(transformer(**kept)).total[1].text == "≥ 2.00 KiB"


def test_the_caption_accounts_for_backward_outside_the_layers_and_for_sampling():
    result = transformer()
    assert "backward" not in layer_tables.costs(result).caption
    sampled = replace(result, timing=Timing("host", 1.0, 0.1325, 0.3), estimated_backward=0.27)
    caption = layer_tables.costs(sampled).caption
    assert "35.0 ms of backward was in no layer" in caption
    assert "estimated from the 10% of backward" in caption
    assert "estimated from the 10% of backward" in " ".join(summary(sampled).split())
    assert "estimated from the 10% of backward" in html.summary(build(sampled)[0])


def test_the_text_the_static_summary_and_the_chart_group_the_layers_alike():
    result = transformer()
    lines = summary(result).splitlines()
    start = next(at for at, line in enumerate(lines) if line.startswith("model "))
    assert [line[:20].rstrip() for line in lines[start : start + len(OPEN_AT_FIRST)]] == OPEN_AT_FIRST
    assert max(map(len, lines)) <= 100
    static = html.summary(build(result)[0])
    assert all(f">{name}</td>" in static for name in OPEN_AT_FIRST)
    assert layer_chart.chart(result).figure["layout"]["yaxis"]["ticktext"] == [
        "…attention ×12",
        "…attention.out ×12",
        "model.blocks.0–11.mlp.up ×12",
        "model.head.0",
    ]
