"""Sharing one budget among several subjects, each of which is to be timed on its own batches.

Each subject first climbs from a tiny batch towards a real one, which tells what a real one will cost. Then each gets
real batches if they fit and a shortened one if not, and their runs are interleaved, so that drift hits all alike.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..results.batch import Batch
from .budget import Stopwatch, median_interval
from .workload import Run, Subject, is_ragged, one_line, resized

_MOST_RUNS = 21
_RUNS_WANTED = 8  # Of each batch, before the budget goes on further batches.
_FIRST_WIDTH = 3
_MARGIN = 1.15  # On a predicted cost.


@dataclass(frozen=True)
class Estimate:
    """The time of all of a task's batches."""

    seconds: float
    low: float
    high: float
    gradient_seconds: float  # The part that goes on full-size gradients.
    first_run_extra: float  # How much longer the first run of each batch took than the later ones, in all.
    batches: int  # How many were timed.
    runs: int  # The fewest that any of them had.
    stopped: bool  # Whether backward was stopped early and projected.
    shortened: tuple[int, int] | None  # The width that was timed and the real one, if they differ.

    @property
    def extrapolated(self) -> bool:
        return self.stopped or self.shortened is not None


@dataclass(eq=False)
class _Job:
    """One batch that is timed, and the batches that it stands for."""

    part: "_Part"
    real: Batch
    covers: Mapping[Batch, float]
    batch: Batch  # ``real``, or a shortened form of it.
    planned: int = 1
    limit: float = math.inf
    runs: list[Run] = field(default_factory=list)

    @property
    def cost(self) -> float:
        return min(self.limit, min(run.seconds for run in self.runs) if self.runs else self.part.cost(self.batch))

    def run(self, watch: Stopwatch) -> None:
        task = self.part.task
        if task.failure is None:
            try:
                self.runs.append(task.subject.time(self.batch, min(self.limit, max(self.cost, watch.left))))
            except Exception as error:
                task.failure = one_line(error)
            watch.report()


class _Part:
    """A task's ragged batches, or its others. One kind says nothing of the other, as they can take other kernels."""

    def __init__(self, task: "Task", weights: Mapping[Batch, float]) -> None:
        self.task, self.subject, self.weights = task, task.subject, weights
        self.typical = _strata(weights, 1)[0][0]
        self.rung: tuple[Batch, float] | None = None  # The largest batch of the climb, and its seconds.
        self.steepness = 0.0  # From 0 if time grows with the width, to 1 if with its square.
        self.jobs: list[_Job] = []

    def project(self, timed: Batch, seconds: float, target: Batch) -> float:
        return self.subject.project(timed, seconds, target) * math.pow(target.width / timed.width, self.steepness)

    def cost(self, batch: Batch) -> float:
        assert self.rung is not None
        return self.project(*self.rung, batch)

    def least_cost(self) -> float:
        """Of learning the time of a full-size batch."""
        cost, gradients = self.cost(self.typical), self.subject.gradient_seconds(self.typical)
        if self.subject.stoppable and gradients:
            cost = min(cost, max(cost - gradients, 0.0) + 20 * gradients / self.typical.width)
        return _MARGIN * cost

    def climb(self, watch: Stopwatch, share: float) -> None:
        """Time ever larger batches, while the next is predicted to take no longer than ``share``."""
        subject, real = self.subject, self.typical
        narrow = resized(real, min(real.width, _FIRST_WIDTH + subject.shortest - 1), subject.shortest)
        ordered, rows, seconds = sorted(narrow.lengths), 2, 0.0
        while rows < len(ordered):
            few = Batch((*ordered[: rows - 1], ordered[-1]), narrow.width)
            try:
                seconds = self._warm_time(few, watch, share)
            except Exception:  # A model may insist on its batch size.
                break
            grown = min(len(ordered), 8 * rows)
            # Few rows mostly cost the time to read the weights, so more rows cost less than in proportion.
            if seconds * math.sqrt(grown / rows) > watch.left / 2:
                return
            rows = grown
        batch = narrow
        while True:
            try:
                seconds = self._warm_time(batch, watch, share)
            except Exception:
                if batch.width >= real.width:
                    raise
                # A model may refuse a short batch. Try a longer one, unless it might take all the time.
                batch = resized(real, min(real.width, 2 * batch.width), subject.shortest)
                if (self.cost(batch) if self.rung else 0.0) > watch.left:
                    return
                continue
            if self.rung and not subject.linear:
                excess = seconds / subject.project(*self.rung, batch)
                self.steepness = min(1.0, max(0.0, math.log(excess, batch.width / self.rung[0].width)))
            self.rung = batch, seconds
            wider = self.widest(share, most=(8 if subject.linear else 3) * batch.width)
            if batch.width >= real.width or wider.width < min(real.width, 1.5 * batch.width) or watch.left <= 0:
                return
            batch = wider

    def widest(self, seconds: float, most: int | None = None) -> Batch:
        """The widest form of the typical batch that is predicted to fit, or else the last of the climb."""
        assert self.rung is not None
        width = min(self.typical.width, most or self.typical.width)
        while width > self.rung[0].width:
            batch = resized(self.typical, width, self.subject.shortest)
            if self.cost(batch) <= seconds:
                return batch
            width = int(width * 0.8)
        return self.rung[0]

    def _warm_time(self, batch: Batch, watch: Stopwatch, share: float) -> float:
        """The first run of all also loads kernels, and that of each new shape sets them up."""
        seconds = self.subject.time(batch).seconds
        if seconds < watch.left / 3 and (self.rung is None or seconds < share / 2):
            seconds = min(seconds, self.subject.time(batch).seconds)
        watch.report()
        return seconds


class Task:
    """A subject, and how many times each batch counts."""

    def __init__(self, subject: Subject, weights: Mapping[Batch, float]) -> None:
        self.subject = subject
        self.failure: str | None = None  # What it raised, if it did.
        kinds = [{batch: n for batch, n in weights.items() if is_ragged(batch) == kind} for kind in (True, False)]
        self.parts = [_Part(self, kind) for kind in kinds if kind]

    @property
    def ready(self) -> bool:
        return self.failure is None and all(part.rung for part in self.parts)

    def cost(self, batch: Batch) -> float:
        """A rough figure for one batch, once the task is ready."""
        return self.parts[0].cost(batch)

    def estimate(self) -> Estimate | None:
        """None if the subject failed, or the budget could not hold even a shortened batch."""
        jobs = [job for part in self.parts for job in part.jobs]
        if not self.ready or not jobs:
            return None
        seconds = gradients = extra = below = above = systematic = 0.0
        shortened = None
        for job in jobs:
            assert job.part.rung is not None
            timed, runs = (job.batch, job.runs) if job.runs else (job.part.rung[0], [Run(job.part.rung[1])])
            warm = [run.seconds for run in runs[1:]] if len(runs) > 2 else [min(runs).seconds]
            median, low, high = median_interval(warm)
            total = sum(n * job.part.project(timed, median, batch) for batch, n in job.covers.items())
            seconds += total
            gradients += sum(n * self.subject.gradient_seconds(batch) for batch, n in job.covers.items())
            extra += (runs[0].seconds / median - 1) * total
            below += (total * (1 - low / median)) ** 2
            above += (total * (high / median - 1)) ** 2
            systematic += total * (_doubt(self.subject, job, timed) + 0.15 * (not runs[-1].finished))
            if timed.width < job.real.width:
                shortened = timed.width, job.real.width
        doubt = systematic / seconds
        return Estimate(
            seconds,
            low=seconds * (1 - max(math.sqrt(below) / seconds, 0.03)) / (1 + doubt),
            high=seconds * (1 + max(math.sqrt(above) / seconds, 0.03)) * (1 + doubt),
            gradient_seconds=min(gradients, seconds),
            first_run_extra=max(0.0, extra),
            batches=len(jobs),
            runs=max(1, min(len(job.runs) for job in jobs)),
            stopped=any(not run.finished for job in jobs for run in job.runs),
            shortened=shortened,
        )


def _doubt(subject: Subject, job: _Job, timed: Batch) -> float:
    """The relative error to allow for timing one batch in place of others."""
    doubt = 0.05 * (len(job.covers) > 1)
    if timed.width < job.real.width:
        halvings = math.log2(job.real.width / timed.width)
        rough = not subject.linear or subject.gradient_seconds(job.real)
        doubt += (0.5 + 0.25 * halvings) if rough else (0.1 + 0.13 * halvings)
    return doubt


def climb(tasks: Sequence[Task], watch: Stopwatch, among: int) -> None:
    """Find out what each task's batches cost. ``among`` tasks share the budget."""
    for task in tasks:
        share = watch.budget * (0.04 if task.subject.linear else 0.2) / (among * len(task.parts))
        try:
            for part in task.parts:
                if watch.left > 0:
                    part.climb(watch, share)
        except Exception as error:
            task.failure = one_line(error)


def run(tasks: Sequence[Task], watch: Stopwatch) -> None:
    """Spend what is left of the budget on the tasks that are ready."""
    parts = [part for task in tasks if task.ready for part in task.parts]
    if not parts:
        return
    _plan(parts, 0.95 * max(watch.left, 1e-9))
    # The same batch comes up in each way in turn, and a job that runs once has its turn in the middle.
    turns = [
        ((turn + 0.5) / job.planned, place, -order if turn % 2 else order, job)
        for order, part in enumerate(parts)
        for place, job in enumerate(part.jobs)
        for turn in range(job.planned)
    ]
    owed = {job: job.cost for part in parts for job in part.jobs}
    for *_, job in sorted(turns, key=lambda turn: turn[:3]):
        owed.pop(job, None)
        if job.cost <= (watch.left - sum(owed.values()) if job.runs else 1.5 * watch.left):
            job.run(watch)
    # The plan erred on the safe side, so there is often time for more.
    jobs = sorted((job for part in parts for job in part.jobs), key=lambda job: job.real.padded_steps)
    for _ in range(_MOST_RUNS):
        for job in jobs:
            if 0 < len(job.runs) < _MOST_RUNS and job.runs[-1].finished and _MARGIN * job.cost <= watch.left:
                job.run(watch)


def _plan(parts: list[_Part], seconds: float) -> None:
    """Give each part its jobs."""
    costs = {part: part.cost(part.typical) for part in parts}
    rounds = seconds / sum(costs.values())
    if rounds >= _RUNS_WANTED:
        for part in parts:
            strata = _strata(part.weights, int(rounds / _RUNS_WANTED))
            part.jobs = [_Job(part, batch, covers, batch, _MOST_RUNS) for batch, covers in strata]
        return
    # A single look at a real batch is worth more than many at a shortened one.
    granted: dict[_Part, float] = {}
    for part in sorted(parts, key=_Part.least_cost):
        kept_for_others = seconds * (len(parts) - len(granted) - 1) / len(parts) / 2
        if sum(granted.values()) + part.least_cost() + kept_for_others <= seconds:
            granted[part] = part.least_cost()
    if len(granted) == len(parts):
        # Next come a second run, as the first has to grow the heap, a finished backward, and a third run.
        stopped = [part for part in granted if granted[part] < costs[part]]
        whole = [part for part in granted if part not in stopped]
        for chosen, runs in ((whole, 2.0), (stopped, _MARGIN), (whole, 3.0)):
            for part in chosen:
                if sum(granted.values()) - granted[part] + runs * costs[part] <= seconds:
                    granted[part] = runs * costs[part]
    spare = seconds - sum(granted.values())
    # What is spare goes mostly to those that are cut short, whose error is the larger.
    shares = Counter({part: 1 if granted.get(part, 0.0) >= costs[part] else 4 for part in parts})
    for part in parts:
        allowance = granted.get(part, 0.0) + spare * shares[part] / shares.total()
        batch = part.typical if part in granted else part.widest(allowance / 2 / _MARGIN)
        planned = max(1, min(_MOST_RUNS, int(allowance / part.cost(batch))))
        part.jobs = [_Job(part, part.typical, part.weights, batch, planned, allowance)]


def _strata(weights: Mapping[Batch, float], count: int) -> list[tuple[Batch, dict[Batch, float]]]:
    """At most ``count`` runs of batches of similar size with equal shares of the steps, each with its middle batch."""
    ordered = sorted(weights, key=lambda batch: (batch.padded_steps, batch.real_steps))
    if count >= len(ordered):
        return [(batch, {batch: weights[batch]}) for batch in ordered]
    total = sum(n * batch.padded_steps for batch, n in weights.items())
    strata: dict[int, dict[Batch, float]] = {}
    before = 0.0
    for batch in ordered:
        steps = weights[batch] * batch.padded_steps
        strata.setdefault(int(count * (before + steps / 2) / total), {})[batch] = weights[batch]
        before += steps
    return [(_middle(stratum), stratum) for stratum in strata.values()]


def _middle(weights: Mapping[Batch, float]) -> Batch:
    """The batch nearest to the mean, in padded and in real steps."""
    count = sum(weights.values())
    padded = sum(n * batch.padded_steps for batch, n in weights.items()) / count
    real = sum(n * batch.real_steps for batch, n in weights.items()) / count
    return min(weights, key=lambda batch: abs(batch.padded_steps / padded - 1) + abs(batch.real_steps / real - 1))
