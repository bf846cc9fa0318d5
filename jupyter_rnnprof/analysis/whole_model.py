"""The cell's model, ready to be run on batches of any lengths, for timing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Any, Protocol

import torch
from torch import nn

from ..capture.hooks.compiled import compiled_code_runs_eagerly
from ..capture.ledger.groups import CallGroup
from ..capture.naming.layers import LayerId, LayerNames
from ..rerun.errors import CannotRerun
from ..rerun.runner import ModelRunner, roots_of
from ..rerun.sample import Sample
from ..rerun.synthesis import BatchShape, arguments_at
from ..results.batch import Batch
from ..results.formula import Formula
from ..support.guards import UserCodeError
from .fidelity import ReferenceProbe
from .figures import GroupAnalysis
from .probe import observe
from .setups import ProbeSetup

ModelChange = Callable[[nn.Module], object]  # Is made to a re-run's own copy of the model.
_LEAST_COVERED = 0.95
_FURTHEST_WIDTH = 2048
_REACH_EFFORT = 5000


class Prepare(Protocol):
    """What it returns runs forward, and backward if the cell did, once a call, and gives the last output."""

    def __call__(self, batch: Batch, change: ModelChange | None = None) -> Callable[[], object]: ...


@dataclass
class _Stage:
    """One of the outermost calls that a batch goes through."""

    sample: Sample
    setup: ProbeSetup
    backward: bool
    repeats: int
    formulas: dict[LayerId, Formula]  # Forward.
    reference: ReferenceProbe


class WholeModel:
    """It is made in the user's process, and run only in a child."""

    def __init__(self, stages: list[_Stage], names: LayerNames, training: bool, ratios: tuple[float, ...]) -> None:
        self._stages, self.names, self._ratios = stages, names, ratios
        self.batches: list[Batch] = []  # For a run that revealed no lengths: its own, with every row full.
        self.training = training
        self.shortest = 1
        self.longest = 1
        self.position_bytes = 0.0
        self.device = torch.device("cpu")
        self._runners: list[ModelRunner] | None = None

    @classmethod
    def of(
        cls,
        main: list[GroupAnalysis],
        shares: dict[CallGroup, Fraction],
        names: LayerNames,
        training: bool,
        ratios: tuple[float, ...],
        device: torch.device,
    ) -> "WholeModel | None":
        """None unless the calls that can be run again did nearly all of the work."""
        stages, covered, total, longest = [], 0, 0, 1
        busiest: dict[Any, GroupAnalysis] = {}
        for analysis in main:
            work = sum(tally.forward for tally in analysis.group.tallies.values())
            total += work
            if analysis.reference is not None and analysis.shapes is not None:
                covered += work
                longest = max(longest, int(analysis.shapes.widths[:, 0].max()))
                best = busiest.setdefault(analysis.group.model, analysis)
                if len(analysis.group.entries) > len(best.group.entries):
                    busiest[analysis.group.model] = analysis
        for model_id, analysis in busiest.items():
            group, setup, reference = analysis.group, analysis.setup, analysis.reference
            assert group.sample is not None and setup is not None and reference is not None  # noqa: PT018
            repeats = max(1, round(sum(share for other, share in shares.items() if other.model is model_id)))
            formulas = {layer: one.forward for layer, one in analysis.layers.items() if one.forward is not None}
            backward = any(entry.passes for entry in group.entries)
            stages.append(_Stage(group.sample, setup, backward, repeats, formulas, reference))
        if not stages or covered < _LEAST_COVERED * total:
            return None
        model = cls(stages, names, training, ratios)
        model.shortest, model.longest = max(analysis.least_length for analysis in busiest.values()), longest
        model.position_bytes = max(analysis.position_bytes for analysis in busiest.values())
        model.device = device
        calls = max(busiest.values(), key=lambda analysis: sum(analysis.group.sample_work.values())).group.entries
        model.batches = [Batch((call.axes[0].width,) * call.axes[0].rows, call.axes[0].width) for call in calls]
        return None if model.device.type == "meta" else model

    @property
    def keeps_unused_graph(self) -> bool:
        """Whether it ran with gradients on, and no backward followed."""
        return not self.training and any(one.sample.modes.grad and one.sample.model.learns for one in self._stages)

    def reach(self) -> tuple[int, bool]:
        """The widest row at which the formulas still give the count, and whether they fail at the next one tried.

        A model may cut its input to a context size, or pad it to whole chunks, which short rows do not show.
        """
        runners = self._rehearsed()
        width, left, took = self.longest, _REACH_EFFORT, 0
        while width < _FURTHEST_WIDTH and 2 * took < left:
            wider, took = 2 * width + 1, 0
            for stage, runner in zip(self._stages, runners, strict=True):
                shape = self._shape(stage, Batch((wider,) * (stage.setup.rows or 1), wider))
                try:
                    seen = observe(runner, self.names, stage.setup, shape)
                except UserCodeError:
                    return width, False
                took += seen.effort
                if any(one.total(seen.table) != seen.forward.get(layer, 0) for layer, one in stage.formulas.items()):
                    return width, True
            width, left = wider, left - took
        return width, False

    def only_call(self) -> tuple[ModelRunner, dict[str, Any], LayerNames] | None:
        """A fresh copy of the model and its sample's arguments, unless a batch goes through several calls."""
        if len(self._stages) > 1:
            return None
        (stage,), (runner,) = self._stages, self._rehearsed()
        sample = stage.sample
        runner.reset(stage.setup.muted)
        made = (
            sample.arguments if sample.whole else arguments_at(sample, stage.setup.layout, BatchShape.of(sample.axes))
        )
        return runner, made, self.names

    @contextmanager
    def rerunning(self) -> Iterator[Prepare]:
        runners = self._rehearsed()
        with compiled_code_runs_eagerly():
            yield partial(self._prepare, runners, set())
        for stage, runner in zip(self._stages, runners, strict=True):
            self._rehearse(stage, runner, backward=False)

    def _rehearsed(self) -> list[ModelRunner]:
        if self._runners is None:
            runners = [ModelRunner(stage.sample) for stage in self._stages]
            for stage, runner in zip(self._stages, runners, strict=True):
                self._rehearse(stage, runner, backward=stage.backward)
            self._runners = runners
        return self._runners

    def _rehearse(self, stage: _Stage, runner: ModelRunner, *, backward: bool) -> None:
        """A watched run shows that the model still does its work, and that it talks to no other rank."""
        layout, shape = stage.setup.layout, stage.reference.shape
        try:
            stage.reference.check(partial(observe, runner, self.names, stage.setup, shape))
            if backward:
                runner.reset(stage.setup.muted)
                with compiled_code_runs_eagerly():
                    if roots := roots_of(runner.forward(arguments_at(stage.sample, layout, shape))):
                        runner.rehearse_backward(roots)
        except CannotRerun:
            raise
        except UserCodeError as error:
            raise CannotRerun(f"it no longer runs ({error})") from error

    def _prepare(
        self,
        runners: list[ModelRunner],
        checked: set[tuple[int, BatchShape]],
        batch: Batch,
        change: ModelChange | None = None,
    ) -> Callable[[], object]:
        runs = []
        for index, (stage, runner) in enumerate(zip(self._stages, runners, strict=True)):
            shape = self._shape(stage, batch)
            if self.device.type != "cpu" and (index, shape) not in checked:  # Only a watched run checks its indices.
                observe(runner, self.names, stage.setup, shape)
                checked.add((index, shape))
            runner.reset(stage.setup.muted)
            if change is not None:
                change(runner.model)
            runs += [(stage, runner, shape)] * stage.repeats
        made = [arguments_at(stage.sample, stage.setup.layout, shape) for stage, _, shape in runs]

        def step() -> object:
            output = None
            for (stage, runner, _), arguments in zip(runs, made, strict=True):
                runner.rewind()
                output = runner.forward(arguments)
                if stage.backward and (roots := roots_of(output)):
                    runner.backward(roots)
            return output

        return step

    def _shape(self, stage: _Stage, batch: Batch) -> BatchShape:
        """A further sequence that the batch does not list keeps the proportion to the first that it had in the cell."""
        axes, (widths, listed) = stage.sample.axes, batch.sequences
        if len(widths) == len(axes) > 1:
            rows = sorted(zip(*listed, strict=True), reverse=True)
            return stage.setup.shape(axes, widths, [[max(1, n) for n in one] for one in zip(*rows, strict=True)])
        lengths, width = sorted(batch.lengths, reverse=True), batch.width
        ratios = (*self._ratios, *[1.0] * len(axes))[: len(axes)]
        columns = [[max(1, round(length * ratio)) for length in lengths] for ratio in ratios]
        return stage.setup.shape(axes, [max(1, round(width * ratio)) for ratio in ratios], columns)
