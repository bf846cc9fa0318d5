"""Results of runs whose work and time follow a closed form."""

from jupyter_rnnprof.results.batch import Batch, Evidence
from jupyter_rnnprof.results.cost import Cost
from jupyter_rnnprof.results.layer import Layer
from jupyter_rnnprof.results.ranks import Origin, Ranks
from jupyter_rnnprof.results.result import Environment, Result
from jupyter_rnnprof.results.timing import Span, Step, Timing

MACS_PER_POSITION = 1000
SECONDS_PER_POSITION = 1e-4
SECONDS_PER_CALL = 2e-3
ENVIRONMENT = Environment("cpu", "Test CPU", 1, "2.13.0", "3.11.7", "0.1.0")


def forward_seconds(lengths):
    return SECONDS_PER_CALL + SECONDS_PER_POSITION * len(lengths) * max(lengths)


def run(batches, backward_seconds=None, ranks=None):
    """A dense layer on these batches, one a step. Backward takes twice the forward, unless its times are given."""
    forward = [forward_seconds(lengths) for lengths in batches]
    backward = backward_seconds or [2 * seconds for seconds in forward]
    steps, spans, now = [], [], 0.0
    for lengths, ahead, back in zip(batches, forward, backward, strict=True):
        steps.append(Step(now, ahead, back, MACS_PER_POSITION * len(lengths) * max(lengths)))
        spans += [Span("model.rnn", now, ahead), Span("backward", now + ahead, back)]
        now += ahead + back
    cost = Cost(sum(step.macs for step in steps), MACS_PER_POSITION * sum(map(sum, batches)))
    back_cost = Cost(2 * cost.macs, 2 * cost.useful_macs)
    layer = Layer("model.rnn", "LSTM", len(batches), 500, cost, back_cost, sum(forward), 1e-5, recurrent=True)
    seen = tuple(Batch(tuple(lengths), max(lengths), index) for index, lengths in enumerate(batches))
    return Result(
        ENVIRONMENT,
        Timing("host", now, sum(forward), sum(backward)),
        (layer,),
        evidence=(Evidence("model", "the lengths given", len(batches)),),
        batches=seen,
        picture=seen[0],
        steps=tuple(steps),
        spans=tuple(spans),
        training=True,
        ranks=ranks,
    )


def job(batches_by_rank, name="job", started=100.0):
    """A result for each rank. All end each backward together, when the one with the longest batch does."""
    ends = [3 * max(map(forward_seconds, step)) for step in zip(*batches_by_rank, strict=False)]
    return [
        run(
            batches,
            [end - forward_seconds(lengths) for end, lengths in zip(ends, batches, strict=True)],
            Ranks(len(batches_by_rank), Origin(rank, name, f"node{rank // 8}", started, started + 10)),
        )
        for rank, batches in enumerate(batches_by_rank)
    ]
