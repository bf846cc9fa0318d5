"""A document with every kind of block, and an explorer whose answers are plain arithmetic."""

from dataclasses import replace

from jupyter_rnnprof.support.errors import InputError
from jupyter_rnnprof.views.document import blocks as d
from jupyter_rnnprof.views.document.grid import store

HOSTILE = '</script><img src=x onerror="window.ran=1"><b>$x$ %{y} =1+1 &amp;'
STEPS = {"short": (10, 20, 30), "long": (30, 300, 3000)}


def options(values):
    return [d.Choice(value) for value in values]


LENGTH = d.Control("length", "Length", "slider", 20, options(STEPS["short"]))
CONTROLS = [
    d.Control("corpus", "Corpus", "select", "short", options(STEPS)),
    LENGTH,
    d.Control("rows", "Rows", "slider", 4, options([1, 2, 4, 8, 16, 32]), between=True),
    d.Control("doubled", "Doubled", "toggle", False),
    d.Control("extra", "Extra", "slider", 0, options([0, 1, 2]), shown_when={"corpus": ["long"]}),
    d.Control("seed", "Seed", "slider", 0, options([0, 1, 13]), saved=()),
    d.Control("measure", "Measure", "button"),
]
START = {control.name: control.value for control in CONTROLS if control.kind != "button"}


class Product:
    """Shows rows × length, doubled if asked, plus extra. Seed 13 is refused."""

    def __init__(self):
        self.measured = "not measured"

    def update(self, values):
        if values["seed"] == 13:
            raise InputError("Seed 13 is unlucky.")
        steps = STEPS[values["corpus"]]
        length = values["length"] if values["length"] in steps else steps[0]
        total = values["rows"] * length * (2 if values["doubled"] else 1) + values["extra"]
        bar = {"type": "bar", "x": ["steps"], "y": [total], "marker": {"color": d.Color.REAL}}
        blocks = [
            d.Text(f"{total} steps", "lead", id="total"),
            d.Chart("Steps", {"data": [bar]}, "Rows times length.", "predicted", id="chart"),
            d.Text(self.measured, id="measured"),
        ]
        return d.Update(blocks, [replace(LENGTH, value=length, options=options(steps))])

    def act(self, name, values, progress):
        progress(0.5, "Halfway")
        self.measured = f"measured {values['rows']} rows"


def document(name="model.rnn", layers=3):
    rows = [[f"layer{index}", d.Field(f"{index} kFLOP", index, [d.Bar(index / layers)])] for index in range(layers)]
    rows.insert(1, [name, d.Field("unknown")])
    trace = {"type": "bar", "x": [d.literal(name)], "y": [1], "marker": {"color": d.Color.PADDING}}
    table = d.Table([d.Column("Layer", "code"), d.Column("FLOPs", "number", "counted")], rows, name, total=["All", "6"])
    first = [d.Text(name, "warning"), d.Row([d.Chart(name, {"data": [trace]}, name), table])]
    second = [d.Controls(CONTROLS), *Product().update(START).blocks, d.Details("Code", [d.Code(f"print({name!r})")])]
    figures = [d.Figure("Forward", "1.24 GFLOP", "counted", name), d.Figure("Waste", "unknown", "unknown")]
    made = d.Document(
        name,
        d.Findings(f"Packing is 9× slower in {name}.", figures),
        [d.Section("Layers", first), d.Section("Explore", second)],
        {"Hardware": name, "Threads": "2"},
    )
    return store(made, Product(), [("rows", "length")], max_seconds=60)
