"""The cell's model, ready to be run on batches of any lengths, for timing."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from time import perf_counter
from typing import Any

import torch

from ..capture.ledger.groups import Account
from ..capture.naming.layers import Identity, Names
from ..rerun.replica import NotReplayable
from ..rerun.runner import Player, roots_of
from ..rerun.sample import Sample
from ..rerun.sandbox import sandbox
from ..rerun.synthesis import Shape, arguments_at
from ..results.formula import Formula
from .probe import observe
from .prober import Footing
from .waste import Analysis

Prepare = Callable[[Sequence[int], int], Callable[[], object]]
_LEAST_COVERED = 0.95
_FURTHEST_WIDTH = 2048
_REACH_SECONDS = 0.5


@dataclass
class _Part:
    """One of the outermost calls that a batch goes through."""

    sample: Sample
    footing: Footing
    backward: bool
    repeats: int
    formulas: dict[Identity, Formula]  # Forward.


class WholeModel:
    """Private copies that share no gradient, buffer or hook with the user's."""

    def __init__(self, parts: list[_Part], names: Names, training: bool, ratios: tuple[float, ...]) -> None:
        self._parts, self._names, self._ratios = parts, names, ratios
        self.training = training
        self.shortest = 1
        self.longest = 1
        self.device = torch.device("cpu")

    @classmethod
    def of(
        cls,
        main: list[Analysis],
        shares: dict[Account, Fraction],
        names: Names,
        training: bool,
        ratios: tuple[float, ...],
    ) -> "WholeModel | None":
        """None unless the calls that can be run again did nearly all of the work."""
        parts, covered, total, longest = [], 0, 0, 1
        busiest: dict[Any, Analysis] = {}
        for analysis in main:
            work = sum(tally.forward for tally in analysis.account.tallies.values())
            total += work
            if analysis.footing is not None and analysis.shapes is not None:
                covered += work
                longest = max(longest, int(analysis.shapes.widths[:, 0].max()))
                best = busiest.setdefault(analysis.account.root, analysis)
                if len(analysis.account.entries) > len(best.account.entries):
                    busiest[analysis.account.root] = analysis
        for root, analysis in busiest.items():
            account, footing = analysis.account, analysis.footing
            assert account.sample is not None and footing is not None  # noqa: PT018
            repeats = max(1, round(sum(share for other, share in shares.items() if other.root is root)))
            formulas = {layer: one.forward for layer, one in analysis.findings.items() if one.forward is not None}
            backward = any(entry.passes for entry in account.entries)
            parts.append(_Part(account.sample, footing, backward, repeats, formulas))
        if not parts or covered < _LEAST_COVERED * total:
            return None
        model = cls(parts, names, training, ratios)
        model.shortest, model.longest = max(analysis.least_length for analysis in busiest.values()), longest
        model.device = next((root.device for root in busiest if root.device is not None), model.device)
        return None if model.device.type == "meta" else model

    def reach(self) -> tuple[int, bool]:
        """The widest row at which the formulas still give the count, and whether they fail at the next one tried.

        A model may cut its input to a context size, or pad it to whole chunks, which short rows do not show.
        """
        width, deadline = self.longest, perf_counter() + _REACH_SECONDS
        # On a GPU, a position past the end of an embedding would end the process's use of CUDA.
        if self.device.type != "cpu":
            return width, False
        with sandbox():
            players = [Player(part.sample) for part in self._parts]
            took = 0.0
            while width < _FURTHEST_WIDTH and (began := perf_counter()) + 2 * took < deadline:
                wider = 2 * width + 1
                for part, player in zip(self._parts, players, strict=True):
                    shape = self._shape(part, [wider] * (part.footing.rows or 1), wider)
                    try:
                        seen = observe(player, self._names, part.footing.layout, shape, False, False)
                    except Exception:
                        return width, False
                    if any(one.total(seen.table) != seen.forward.get(layer, 0) for layer, one in part.formulas.items()):
                        return width, True
                width, took = wider, perf_counter() - began
        return width, False

    @contextmanager
    def replaying(self) -> Iterator[Prepare]:
        """Gives ``prepare(lengths, width)``, whose result runs forward, and backward if the cell did, once a call."""
        with sandbox(), torch.compiler.set_stance("force_eager"):
            players = [Player(part.sample) for part in self._parts]
            try:
                for part, player in zip(self._parts, players, strict=True):
                    self._rehearse(part, player)
                yield lambda lengths, width: self._prepare(players, lengths, width)
            finally:
                for player in players:
                    player.reset()

    def _rehearse(self, part: _Part, player: Player) -> None:
        """A watched run shows what the model writes to, so that it is restored after the timed ones."""
        shape = Shape.even(tuple(least + 2 for least in part.footing.shortest), part.footing.rows or 2)
        try:
            observe(player, self._names, part.footing.layout, shape, part.backward, True)
            if part.backward:
                output = player.forward(arguments_at(part.sample, part.footing.layout, shape))
                if roots := roots_of(output):
                    player.rehearse_backward(roots)
        except Exception as error:
            raise NotReplayable(f"it no longer runs ({error})") from error

    def _prepare(self, players: list[Player], lengths: Sequence[int], width: int) -> Callable[[], None]:
        runs = []
        for part, player in zip(self._parts, players, strict=True):
            player.reset()
            runs += [(part, player, self._shape(part, sorted(lengths, reverse=True), width))] * part.repeats
        made = [arguments_at(part.sample, part.footing.layout, shape) for part, _, shape in runs]

        def step() -> None:
            for (part, player, _), arguments in zip(runs, made, strict=True):
                player.rewind()
                output = player.forward(arguments)
                if part.backward and (roots := roots_of(output)):
                    player.backward(roots)

        return step

    def _shape(self, part: _Part, lengths: list[int], width: int) -> Shape:
        """Any further sequence keeps the proportion to the first that it had in the cell."""
        axes = part.sample.axes
        ratios = (*self._ratios, *[1.0] * len(axes))[: len(axes)]
        columns = [[max(1, round(length * ratio)) for length in lengths] for ratio in ratios]
        return part.footing.shape(axes, [max(1, round(width * ratio)) for ratio in ratios], columns)
