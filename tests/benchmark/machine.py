"""A machine whose speed is a formula, so that timing logic is tested without timing anything."""

import contextlib
import math
import random

import torch

from jupyter_rnnprof.benchmark import budget
from jupyter_rnnprof.benchmark.layer_workload import LayerCopy
from jupyter_rnnprof.benchmark.workload import TimedRun, Workload
from jupyter_rnnprof.capture.ledger.recurrent_calls import RecurrentCall, RecurrentLayer
from jupyter_rnnprof.results.batch import Batch
from jupyter_rnnprof.results.variant import Variant
from jupyter_rnnprof.support.guards import user_code


class Clock:
    """Stands still except when told to pass. With ``noise``, each passage takes up to that share longer."""

    def __init__(self, monkeypatch, noise=0.0):
        self.now, self.noise, self._random = 0.0, noise, random.Random(0)
        self._monkeypatch = monkeypatch
        monkeypatch.setattr(budget, "perf_counter", lambda: self.now)

    def advance(self, seconds):
        seconds *= 1 + self.noise * self._random.random()
        self.now += seconds
        return seconds

    def price_layers(self, really_run=True, **costs):
        """Each variant of a layer takes ``cost(lengths, width)``. With no price for it, nothing is accelerated."""
        run = LayerCopy.run

        def priced(copy, variant, inputs, lengths, state=None):
            self.advance(costs[variant](lengths.tolist(), inputs.shape[copy.layer.batch_first]))
            return run(copy, variant, inputs, lengths, state) if really_run else (inputs[:1] * 1, ())

        self._monkeypatch.setattr(LayerCopy, "run", priced)
        self._monkeypatch.setattr(LayerCopy, "accelerates", lambda copy, batch: "accelerated" in costs)


class Priced(Workload):
    def __init__(self, clock, cost):
        self.clock, self.cost, self.timed = clock, cost, []

    @user_code()
    def time(self, batch, limit=math.inf):
        self.timed.append(batch)
        return TimedRun(self.clock.advance(self.cost(batch.lengths, batch.width)))


class PricedModel:
    """In place of a ``WholeModel``."""

    def __init__(self, clock, cost, device="cpu", shortest=1, longest=40, training=False):
        self.clock, self.cost, self.asked, self.position_bytes = clock, cost, [], 0.0
        self.device, self.shortest, self.longest, self.training = torch.device(device), shortest, longest, training
        self.batches = [Batch((longest,) * 32, longest)]

    @contextlib.contextmanager
    def rerunning(self):
        def prepare(batch, change=None):
            """A change is another cost."""
            lengths, width = batch.lengths, batch.width
            self.asked.append((tuple(lengths), width))
            return user_code()(lambda: self.clock.advance((change or self.cost)(lengths, width)))

        yield prepare


def call_of(lengths, width=None, **more):
    return RecurrentCall(len(lengths), width or max(lengths), tuple(lengths), **more)


def layer_of(module, *calls, name="rnn", written="dense", backward=False, count=None):
    """As the capture would describe ``module``. A call may be given as its lengths."""
    calls = [call if isinstance(call, RecurrentCall) else call_of(call) for call in calls]
    return RecurrentLayer(
        name=name,
        mode=module.mode,
        weights=[weight.detach() for weight in module.parameters()],
        weights_need_grad=[weight.requires_grad for weight in module.parameters()],
        has_biases=module.bias,
        num_layers=module.num_layers,
        dropout=module.dropout,
        train=module.training,
        bidirectional=module.bidirectional,
        batch_first=module.batch_first,
        written=Variant(written),
        input_needs_grad=False,
        grad_enabled=backward,
        autocast=None,
        backward=backward,
        count=count or len(calls),
        calls=calls,
    )
