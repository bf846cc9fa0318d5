"""Leak checks with round figures."""

from dataclasses import replace

from jupyter_rnnprof.results.leak import Cause, Leak, LeakCheck, RowChange, VariantEffect
from jupyter_rnnprof.results.variant import Variant

REVERSE = Leak(
    "output",
    "model.rnn",
    0.4,
    "model.rnn reads the padding first, which changes the results by 40%. Pack the sequences.",
    "packed = pack_padded_sequence(x, lengths)\nout, _ = rnn(packed)",
    Cause.REVERSE_DIRECTION,
    "model",
    row=RowChange(4, 10, "right", (0.0, 0.1, 0.2, 0.4)),
)
POOLED = Leak(
    "output", "model", 0.25, "The mean at model.py:12 covers padding.", model="model", row=RowChange(4, 10, "left")
)
LOSS = Leak("loss", None, 0.5, "Half of the loss's terms are padding.", "ignore_index=0", Cause.LOSS, share=0.5)
CLEAN = LeakCheck(checked=("model",), tolerance=1e-4, reruns=3, loss_checked=True)
UNCHECKED = LeakCheck(unchecked={"model": "re-runs are off"})


def leaking(*leaks):
    return replace(CLEAN, leaks=leaks)


def with_effect(check, variant, difference, mends=False):
    return replace(check, effect=VariantEffect(Variant(variant), difference, mends))
