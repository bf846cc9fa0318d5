"""Sharing one budget among several workloads, each of which is to be timed on its own batches.

Each workload first climbs from a tiny batch towards a real one, which tells what a real one will cost. Then each gets
real batches if they fit and a shortened one if not, and their runs are interleaved, so that drift hits all alike.

A packed training step on a CPU can take minutes, so no batch is started before its cost has been predicted. Only a
packed backward can be cut short, so the budget can be overrun by a part of one run.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..rerun.memory import ran_out
from ..results.batch import Batch
from ..support.guards import UserCodeError
from .budget import BudgetTimer, median_interval
from .workload import TimedRun, Workload, is_ragged, resized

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
class _TimedBatch:
    """One batch that is timed, and the batches that it stands for."""

    kind: "_BatchKind"
    real: Batch
    covers: Mapping[Batch, float]
    batch: Batch  # ``real``, or a shortened form of it.
    planned: int = 1
    limit: float = math.inf
    runs: list[TimedRun] = field(default_factory=list)

    @property
    def cost(self) -> float:
        return min(self.limit, min(run.seconds for run in self.runs) if self.runs else self.kind.cost(self.batch))

    def run(self, timer: BudgetTimer) -> None:
        task = self.kind.task
        if task.failure is None:
            try:
                self.runs.append(task.workload.time(self.batch, min(self.limit, max(self.cost, timer.left))))
            except UserCodeError as error:
                assert self.kind.rung is not None
                fitted = self.kind.rung[0].width
                if ran_out(error) and self.batch.width > fitted:
                    width = max(fitted, self.batch.width // 2)
                    self.batch, self.runs = resized(self.real, width, task.workload.shortest), []
                else:
                    task.failure = str(error)
            timer.report()


class _BatchKind:
    """A task's ragged batches, or its others. One kind says nothing of the other, as they can take other kernels."""

    def __init__(self, task: "Task", weights: Mapping[Batch, float]) -> None:
        self.task, self.workload, self.weights = task, task.workload, weights
        self.typical = _strata(weights, 1)[0][0]
        self.rung: tuple[Batch, float] | None = None  # The largest batch of the climb, and its seconds.
        self.steepness = 0.0  # From 0 if time grows with the width, to 1 if with its square.
        self.jobs: list[_TimedBatch] = []

    def project(self, timed: Batch, seconds: float, target: Batch) -> float:
        return self.workload.project(timed, seconds, target) * math.pow(target.width / timed.width, self.steepness)

    def cost(self, batch: Batch) -> float:
        assert self.rung is not None
        return self.project(*self.rung, batch)

    def least_cost(self) -> float:
        """Of learning the time of a full-size batch."""
        cost, gradients = self.cost(self.typical), self.workload.gradient_seconds(self.typical)
        if self.workload.stoppable and gradients:
            cost = min(cost, max(cost - gradients, 0.0) + 20 * gradients / self.typical.width)
        return _MARGIN * cost

    def climb(self, timer: BudgetTimer, share: float) -> None:
        """Time ever larger batches, while the next is predicted to take no longer than ``share``."""
        workload, real = self.workload, self.typical
        narrow = resized(real, min(real.width, _FIRST_WIDTH + workload.shortest - 1), workload.shortest)
        ordered, rows, seconds = sorted(narrow.lengths), 2, 0.0
        while rows < len(ordered):
            few = Batch((*ordered[: rows - 1], ordered[-1]), narrow.width)
            try:
                seconds = self._warm_time(few, timer, share)
            except UserCodeError:  # A model may insist on its batch size.
                break
            grown = min(len(ordered), 8 * rows)
            # Few rows mostly cost the time to read the weights, so more rows cost less than in proportion.
            if seconds * math.sqrt(grown / rows) > timer.left / 2:
                return
            rows = grown
        batch = narrow
        while True:
            try:
                seconds = self._warm_time(batch, timer, share)
            except UserCodeError as error:
                if ran_out(error) and self.rung:
                    return
                if ran_out(error) or batch.width >= real.width:
                    raise
                # A model may refuse a short batch. Try a longer one, unless it might take all the time.
                batch = resized(real, min(real.width, 2 * batch.width), workload.shortest)
                if (self.cost(batch) if self.rung else 0.0) > timer.left:
                    return
                continue
            if self.rung and not workload.linear:
                excess = seconds / workload.project(*self.rung, batch)
                self.steepness = min(1.0, max(0.0, math.log(excess, batch.width / self.rung[0].width)))
            self.rung = batch, seconds
            wider = self.widest(share, most=(8 if workload.linear else 3) * batch.width)
            if batch.width >= real.width or wider.width < min(real.width, 1.5 * batch.width) or timer.left <= 0:
                return
            batch = wider

    def widest(self, seconds: float, most: int | None = None) -> Batch:
        """The widest form of the typical batch that is predicted to fit, or else the last of the climb."""
        assert self.rung is not None
        width = min(self.typical.width, most or self.typical.width)
        while width > self.rung[0].width:
            batch = resized(self.typical, width, self.workload.shortest)
            if self.cost(batch) <= seconds:
                return batch
            width = int(width * 0.8)
        return self.rung[0]

    def _warm_time(self, batch: Batch, timer: BudgetTimer, share: float) -> float:
        """The first run of all also loads kernels, and that of each new shape sets them up."""
        seconds = self.workload.time(batch).seconds
        if seconds < timer.left / 3 and (self.rung is None or seconds < share / 2):
            seconds = min(seconds, self.workload.time(batch).seconds)
        timer.report()
        return seconds


class Task:
    """A workload, and how many times each batch counts."""

    def __init__(self, workload: Workload, weights: Mapping[Batch, float]) -> None:
        self.workload = workload
        self.failure: str | None = None  # What it raised, if it did.
        split = [{batch: n for batch, n in weights.items() if is_ragged(batch) == ragged} for ragged in (True, False)]
        self.kinds = [_BatchKind(self, each) for each in split if each]

    @property
    def ready(self) -> bool:
        return self.failure is None and all(kind.rung for kind in self.kinds)

    def cost(self, batch: Batch) -> float:
        """A rough figure for one batch, once the task is ready."""
        return self.kinds[0].cost(batch)

    def estimate(self) -> Estimate | None:
        """None if the workload failed, or the budget could not hold even a shortened batch."""
        jobs = [job for kind in self.kinds for job in kind.jobs]
        if not self.ready or not jobs:
            return None
        seconds = gradients = extra = below = above = systematic = 0.0
        shortened = None
        for job in jobs:
            assert job.kind.rung is not None
            timed, runs = (job.batch, job.runs) if job.runs else (job.kind.rung[0], [TimedRun(job.kind.rung[1])])
            warm = [run.seconds for run in runs[1:]] if len(runs) > 2 else [min(runs).seconds]
            median, low, high = median_interval(warm)
            total = sum(n * job.kind.project(timed, median, batch) for batch, n in job.covers.items())
            seconds += total
            gradients += sum(n * self.workload.gradient_seconds(batch) for batch, n in job.covers.items())
            extra += (runs[0].seconds / median - 1) * total
            below += (total * (1 - low / median)) ** 2
            above += (total * (high / median - 1)) ** 2
            systematic += total * (_doubt(self.workload, job, timed) + 0.15 * (not runs[-1].finished))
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


def _doubt(workload: Workload, job: _TimedBatch, timed: Batch) -> float:
    """The relative error to allow for timing one batch in place of others."""
    doubt = 0.05 * (len(job.covers) > 1)
    if timed.width < job.real.width:
        halvings = math.log2(job.real.width / timed.width)
        rough = not workload.linear or workload.gradient_seconds(job.real)
        doubt += (0.5 + 0.25 * halvings) if rough else (0.1 + 0.13 * halvings)
    return doubt


def climb(tasks: Sequence[Task], timer: BudgetTimer, among: int) -> None:
    """Find out what each task's batches cost. ``among`` tasks share the budget."""
    for task in tasks:
        share = timer.budget * (0.04 if task.workload.linear else 0.2) / (among * len(task.kinds))
        try:
            for kind in task.kinds:
                if timer.left > 0:
                    kind.climb(timer, share)
        except UserCodeError as error:
            task.failure = str(error)


def run(tasks: Sequence[Task], timer: BudgetTimer) -> None:
    """Spend what is left of the budget on the tasks that are ready."""
    kinds = [kind for task in tasks if task.ready for kind in task.kinds]
    if not kinds:
        return
    _plan(kinds, 0.95 * max(timer.left, 1e-9))
    # The same batch comes up in each variant in turn, and a job that runs once has its turn in the middle.
    turns = [
        ((turn + 0.5) / job.planned, place, -order if turn % 2 else order, job)
        for order, kind in enumerate(kinds)
        for place, job in enumerate(kind.jobs)
        for turn in range(job.planned)
    ]
    owed = {job: job.cost for kind in kinds for job in kind.jobs}
    for *_, job in sorted(turns, key=lambda turn: turn[:3]):
        owed.pop(job, None)
        if job.cost <= (timer.left - sum(owed.values()) if job.runs else 1.5 * timer.left):
            job.run(timer)
    # The plan erred on the safe side, so there is often time for more.
    jobs = sorted((job for kind in kinds for job in kind.jobs), key=lambda job: job.real.padded_positions)
    for _ in range(_MOST_RUNS):
        for job in jobs:
            if 0 < len(job.runs) < _MOST_RUNS and job.runs[-1].finished and _MARGIN * job.cost <= timer.left:
                job.run(timer)


def _plan(kinds: list[_BatchKind], seconds: float) -> None:
    """Give each kind its jobs."""
    costs = {kind: kind.cost(kind.typical) for kind in kinds}
    rounds = seconds / sum(costs.values())
    if rounds >= _RUNS_WANTED:
        for kind in kinds:
            strata = _strata(kind.weights, int(rounds / _RUNS_WANTED))
            kind.jobs = [_TimedBatch(kind, batch, covers, batch, _MOST_RUNS) for batch, covers in strata]
        return
    # A single look at a real batch is worth more than many at a shortened one.
    granted: dict[_BatchKind, float] = {}
    for kind in sorted(kinds, key=_BatchKind.least_cost):
        kept_for_others = seconds * (len(kinds) - len(granted) - 1) / len(kinds) / 2
        if sum(granted.values()) + kind.least_cost() + kept_for_others <= seconds:
            granted[kind] = kind.least_cost()
    if len(granted) == len(kinds):
        # Next come a second run, as the first has to grow the heap, a finished backward, and a third run.
        stopped = [kind for kind in granted if granted[kind] < costs[kind]]
        whole = [kind for kind in granted if kind not in stopped]
        for chosen, runs in ((whole, 2.0), (stopped, _MARGIN), (whole, 3.0)):
            for kind in chosen:
                if sum(granted.values()) - granted[kind] + runs * costs[kind] <= seconds:
                    granted[kind] = runs * costs[kind]
    spare = seconds - sum(granted.values())
    # What is spare goes mostly to those that are cut short, whose error is the larger.
    shares = Counter({kind: 1 if granted.get(kind, 0.0) >= costs[kind] else 4 for kind in kinds})
    for kind in kinds:
        allowance = granted.get(kind, 0.0) + spare * shares[kind] / shares.total()
        batch = kind.typical if kind in granted else kind.widest(allowance / 2 / _MARGIN)
        planned = max(1, min(_MOST_RUNS, int(allowance / kind.cost(batch))))
        kind.jobs = [_TimedBatch(kind, kind.typical, kind.weights, batch, planned, allowance)]


def _strata(weights: Mapping[Batch, float], count: int) -> list[tuple[Batch, dict[Batch, float]]]:
    """At most ``count`` runs of similar batches with equal shares of the positions, each with its middle batch."""
    ordered = sorted(weights, key=lambda batch: (batch.padded_positions, batch.real_positions))
    if count >= len(ordered):
        return [(batch, {batch: weights[batch]}) for batch in ordered]
    total = sum(n * batch.padded_positions for batch, n in weights.items())
    strata: dict[int, dict[Batch, float]] = {}
    before = 0.0
    for batch in ordered:
        positions = weights[batch] * batch.padded_positions
        strata.setdefault(int(count * (before + positions / 2) / total), {})[batch] = weights[batch]
        before += positions
    return [(_middle(stratum), stratum) for stratum in strata.values()]


def _middle(weights: Mapping[Batch, float]) -> Batch:
    """The batch nearest to the mean, in padded and in real positions."""
    count = sum(weights.values())
    padded = sum(n * batch.padded_positions for batch, n in weights.items()) / count
    real = sum(n * batch.real_positions for batch, n in weights.items()) / count
    return min(
        weights, key=lambda batch: abs(batch.padded_positions / padded - 1) + abs(batch.real_positions / real - 1)
    )
