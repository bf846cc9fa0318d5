"""Times a run's loops over RNN cells against fused layers, and says what the whole cell would gain.

The profiler slows a loop of many small calls. So the loops' time is taken out of the run's, and their time in the
child, with nothing watching, is put in its place.
"""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import median

import torch
from torch import Tensor

from ..capture.ledger.cell_loops import CallRole, CellLoops, Turn
from ..rerun.serving import require_backward
from ..results.cell_fusion import CellFusion
from ..results.timing import Timing
from ..support.clocks import HostClock
from ..support.guards import UserCodeError, user_code
from .budget import BudgetTimer, Progress, median_interval
from .turn_replay import TurnReplay, cells_in

_FIRST_TURNS = 8
_LEAST_ROUNDS, _MOST_ROUNDS = 3, 31
# Each is the least, the likely and the most, for the time outside the loops. The profiler slows that too, by a share of
# what it adds to the loops, and the machine's speed may have changed since the run. The likely share was chosen on the
# loops of benchmarks/fused_cells.py.
_SPILLS, _DRIFTS = (0.45, 0.25, 0.08), (0.85, 1.0, 1.15)
_LEAST_REAL = 0.15  # The share of that time, besides the optimiser's and the loader's, that is not the profiler's.
_REPLAY_ERROR = 0.05  # Relative, for made-up values and another heap.
_SHAPE_ERROR = 0.5  # For each unit of the logarithm by which the timed rows or turns miss the real ones.


@dataclass(frozen=True)
class LoopJob:
    """One loop to time, in place of all its runs in one mode."""

    turn: Turn
    grad: bool
    trained: bool
    turns: int  # Each run counts by its turns, which makes it exact for a cost that grows with their square too.
    all_turns: int
    rows_ratio: float  # The runs' mean rows over the traced turn's.


def jobs_of(found: Sequence[CellLoops]) -> list[LoopJob]:
    jobs = []
    for loops, trained in ((loops, trained) for loops in found for trained in (True, False)):
        sizes = [(size, count * size.turns) for size, count in loops.sizes.items() if count and size.trained == trained]
        if all_turns := sum(weight for _, weight in sizes):
            rows = sum(size.rows * weight for size, weight in sizes) / all_turns
            turns = round(sum(size.turns * weight for size, weight in sizes) / all_turns)
            traced = min(loops.turns, key=lambda each: abs(each - rows))
            jobs.append(LoopJob(loops.turns[traced], loops.grad, trained, turns, all_turns, rows / traced))
    return jobs


def untimed_fusion(jobs: Sequence[LoopJob]) -> CellFusion:
    cells = {cell.name: cell for job in reversed(jobs) for cell in cells_in(job.turn)}
    other_work = any(call.role in (CallRole.MAPS, CallRole.GATHERS) for job in jobs for call in job.turn)
    return CellFusion(tuple(sorted(cells.values(), key=lambda cell: cell.name)), other_work)


def time_fusion(
    jobs: Sequence[LoopJob], timing: Timing, watched_seconds: float, budget: float, progress: Progress = None
) -> CellFusion:
    """The child's part. ``watched_seconds`` is the loops' part of the run's ``timing``."""
    if any(job.grad for job in jobs):
        require_backward()
    fusion = untimed_fusion(jobs)
    try:
        with BudgetTimer(budget, progress) as timer, user_code(), torch.inference_mode(False):
            timed = [_TimedLoop(job, timer, budget / len(jobs)) for job in jobs]
            same = all(loop.agrees() for loop in timed)
            rounds: list[tuple[float, float]] = []
            while len(rounds) < _LEAST_ROUNDS or (
                len(rounds) < _MOST_ROUNDS and timer.left > timer.spent / len(rounds)
            ):
                pairs = [loop.seconds(fused_first=len(rounds) % 2 == 1) for loop in timed]
                rounds.append((sum(pair[0] for pair in pairs), sum(pair[1] for pair in pairs)))
                timer.report()
    except UserCodeError as error:
        return replace(fusion, why_not_timed=f"its turn could not be run on made-up values ({error})")
    gain, low, high = median_interval([looped / fused for looped, fused in rounds])
    doubt = math.exp(_REPLAY_ERROR + _SHAPE_ERROR * max(loop.miss for loop in timed))
    loop_gains = low / doubt, gain, high * doubt * max(loop.heap_doubt for loop in timed)
    cut = any(loop.is_cut for loop in timed)
    fusion = replace(fusion, loop_gains=loop_gains, same_results=same, extrapolated=cut, contention=timer.contention)
    if timing.clock != HostClock.name or timing.outside is None:  # A device's queue hides where a loop's work ends.
        return fusion
    looped, watched_rest = median(looped for looped, _ in rounds), max(0.0, timing.wall - watched_seconds)
    sure = min(watched_rest, timing.optimizer + timing.loading)
    floor = sure + _LEAST_REAL * (watched_rest - sure)

    def whole(loop_gain: float, case: int) -> float:
        rest = _DRIFTS[case] * max(floor, watched_rest - _SPILLS[case] * max(0.0, watched_seconds - looped))
        return (rest + looped) / (rest + looped / loop_gain)

    least, most = ([whole(each, case) for case in (0, 2)] for each in loop_gains[::2])
    return replace(fusion, gains=(min(least), whole(gain, 1), max(most)))


class _TimedLoop:
    """With as many of its turns as leave time for a few rounds in ``seconds``."""

    def __init__(self, job: LoopJob, timer: BudgetTimer, seconds: float) -> None:
        self._job, self._timer = job, timer
        self._user = self._system = 0.0  # The CPU seconds of the fused runs.
        self._use(min(job.turns, _FIRST_TURNS))
        while self._turns < job.turns:
            fitting = int(seconds / (2 * _LEAST_ROUNDS) / (sum(self.seconds()) / job.all_turns))
            if fitting < min(job.turns, 2 * self._turns):
                break
            self._use(min(job.turns, fitting, 8 * self._turns))

    @property
    def is_cut(self) -> bool:
        return self._turns < self._job.turns

    @property
    def miss(self) -> float:
        return abs(math.log(self._job.rows_ratio)) + math.log(self._job.turns / self._turns)

    @property
    def heap_doubt(self) -> float:
        """A fused layer's large buffers may be paged in anew at each call here, and be reused in the user's process.

        Besides the system's time, fresh pages cost about as much again in cold caches.
        """
        return 1 + min(1.0, 2 * self._system / self._user) if self._user else 1.0

    def agrees(self) -> bool:
        with torch.set_grad_enabled(self._job.grad):
            return self._replay.cells_agree()

    def seconds(self, fused_first: bool = False) -> tuple[float, float]:
        """Of all the runs that it stands for, as a loop and fused."""
        order = -1 if fused_first else 1
        runs = [each() for each in (partial(self._time, self._replay.looped), self._time_fused)[::order]]
        looped, fused = (each * self._job.all_turns / self._turns for each in runs[::order])
        return looped, fused

    def _time_fused(self) -> float:
        before, seconds, after = os.times(), self._time(self._replay.fused), os.times()
        self._user, self._system = self._user + after.user - before.user, self._system + after.system - before.system
        return seconds

    def _time(self, form: Callable[[], list[Tensor]]) -> float:
        return self._timer.time(partial(self._run, form), self._replay.device)

    def _use(self, turns: int) -> None:
        self._replay, self._turns = TurnReplay(self._job.turn, turns), turns
        self.seconds()  # The first run of a shape sets its kernels up.
        self._user = self._system = 0.0

    def _run(self, form: Callable[[], list[Tensor]]) -> None:
        self._replay.drop_gradients()
        with torch.set_grad_enabled(self._job.grad):
            results = form()
        if self._job.trained:
            self._replay.backward(results)
