"""Results whose figures are round numbers."""

from dataclasses import replace

from jupyter_rnnprof.results.batch import Batch, Evidence
from jupyter_rnnprof.results.comparison import Comparison
from jupyter_rnnprof.results.cost import Cost
from jupyter_rnnprof.results.layer import Layer
from jupyter_rnnprof.results.result import Environment, Result
from jupyter_rnnprof.results.timing import Step, Timing

NOTHING = Cost(0, 0)
BATCH = Batch((10, 5, 3, 2), 10)
EMPTY = Result(Environment("cpu", "Test CPU", 2, "2.13.0", "3.11.7", "0.1.0"), Timing("host", 0.5, 0.0, 0.0))
COMPARISON = Comparison(
    "Packing is 4.0× slower here.",
    seconds={"packed": 2.0, "dense": 0.5},
    spread={"packed": (1.6, 2.5), "dense": (0.4, 0.625)},
    real_steps=1000,
    macs={"packed": 3000, "dense": 6000},
    written="packed",
    winner="dense",
    output_difference=0.25,
    state_difference=0.5,
)


def layer(name, macs, useful, **fields):
    return Layer(name, "Linear", 2, 1234, Cost(macs, useful), NOTHING, total_macs=macs, **fields)


def tagger(**changes):
    """A packed layer of 3,000 MACs, then one of 1,000 of which half is padding, in 10 s."""
    rnn = layer("model.rnn", 3000, 3000, seconds=1.5, recurrent=True, packed=True, saved_macs=3000, formula="75*N")
    layers = (
        replace(layer("model", 0, 0, seconds=0.1), kind="Tagger", total_macs=4000),
        replace(rnn, kind="LSTM", backward=Cost(6000, 6000), activation_bytes=2048),
        layer("model.head", 1000, 500, seconds=0.4, input_shape=(4, 10, 5), shape="(B, T, 5)"),
    )
    result = replace(
        EMPTY,
        timing=Timing("host", 10.0, 2.0, 4.0, loading=2.5, optimizer=1.0),
        layers=layers,
        evidence=(Evidence("model", 'a call to "pack_padded_sequence"', 2),),
        batches=(BATCH, replace(BATCH, step=1)),
        picture=BATCH,
        steps=(Step(0.0, 1.0, 2.0, 2000), Step(5.0, 1.0, 2.0, 2000)),
        training=True,
        comparison=COMPARISON,
    )
    return replace(result, **changes)


def blind(**changes):
    """A run in which nothing revealed the lengths."""
    fields = {"layers": (layer("model", 1000, None),), "evidence": (Evidence("model", None, 2),), "comparison": None}
    return tagger(**{**fields, "batches": (), "picture": None, "training": False, **changes})


def transformer(**changes):
    """Twelve blocks. In each, attention does 1,000 MACs itself and 2,000 in ``out``, and ``mlp.up`` 8,000.

    A quarter of attention's own work is padding, and half of the rest. A MAC takes 1 µs forward and 2 µs backward.
    """

    def part(name, kind, macs=0, useful=0):
        times = {"seconds": macs / 1e6, "backward_seconds": macs / 5e5}
        return replace(layer(name, macs, useful, **times), kind=kind, parameters=macs * (kind == "Linear"))

    layers = [part("model", "Encoder")]
    for block in (f"model.blocks.{at}" for at in range(12)):
        layers += [part(block, "Block"), part(f"{block}.attention", "Attention", 1000, 750)]
        layers += [part(f"{block}.attention.out", "Linear", 2000, 1000), part(f"{block}.mlp", "MLP")]
        layers += [part(f"{block}.mlp.up", "Linear", 8000, 4000), part(f"{block}.mlp.act", "GELU")]
    layers += [part("model.head", "Sequential"), part("model.head.0", "Linear", 500, 250), part("model.head.1", "Tanh")]
    layers = tuple(replace(each, **changes.get(each.name, {})) for each in layers)
    return tagger(layers=layers, timing=Timing("host", 1.0, 0.1325, 0.265), comparison=None)


def huge():
    """500 layers and 10,000 batches."""
    layers = tuple(layer(f"model.blocks.{at}.linear", 1000 * at, 500 * at, seconds=0.004) for at in range(1, 501))
    batches = tuple(Batch((40, *(1 + (step * row) % 40 for row in range(31))), 40, step) for step in range(10_000))
    steps = tuple(Step(step / 1000, 0.0002, 0.0004, 100) for step in range(10_000))
    return tagger(layers=layers, batches=batches, steps=steps, picture=batches[7], comparison=None)
