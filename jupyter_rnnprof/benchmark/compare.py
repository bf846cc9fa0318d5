"""Packed against dense and accelerated, by running the captured recurrent layers in each variant.

Packed and accelerated runs start from a padded batch with its rows in any order, so they pay for sorting, packing and
unpacking, as the user's code would. Inputs are random and every output gets a gradient. A real dense run can therefore
be slower on a processor that is slow with denormals, into which its states and gradients decay over long padding.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

from ..capture.ledger.recurrent_calls import RecurrentCall, RecurrentLayer
from ..rerun.serving import require_backward
from ..results.batch import Batch
from ..results.comparison import Comparison
from ..results.variant import LAYER_VARIANTS, STOCK_VARIANTS, Variant
from ..support.formatting import listed
from ..support.guards import UserCodeError
from . import scheduler, sentences
from .budget import BudgetTimer, Progress
from .difference import OutputGap, difference
from .layer_workload import LayerCopy, LayerWorkload, macs_a_position, signature
from .packed_backward import GradientCost
from .workload import is_ragged

_CLIMBING_SHARE = 0.5  # Of the budget. Layers that have not been reached by then are left out.
_DIFFERENCE_SHARE = 0.06


def compare(layers: Sequence[RecurrentLayer], budget: float = 3.0, progress: Progress = None) -> Comparison:
    """Time the layers in each variant in about ``budget`` seconds. If nothing can be timed, the verdict says why."""
    if any(layer.backward for layer in layers):
        require_backward()
    with BudgetTimer(budget, progress) as timer:
        return _compare(layers, timer)


class _AlikeLayers:
    """Layers that take the same time on the same batch, and so are timed once."""

    def __init__(self, layers: list[RecurrentLayer]) -> None:
        self.layers = layers
        self.copy = LayerCopy(layers[0])
        self.weights: dict[Batch, float] = defaultdict(float)
        for layer in layers:
            for call in _known(layer):
                self.weights[_batch(call)] += _stands_for(layer)
        each = macs_a_position(layers[0])
        self.macs = {
            Variant.PACKED: each * sum(n * batch.real_positions for batch, n in self.weights.items()),
            Variant.DENSE: each * sum(n * batch.padded_positions for batch, n in self.weights.items()),
        }
        self.tasks: dict[Variant, scheduler.Task] = {}

    def climb(self, timer: BudgetTimer, gradient_cost: GradientCost, groups: int) -> None:
        try:
            accelerates = any(self.copy.accelerates(batch) for batch in list(self.weights)[:64])
        except UserCodeError:  # If the layer cannot run at all, the stock variants will say why.
            accelerates = False
        for variant in LAYER_VARIANTS if accelerates else STOCK_VARIANTS:
            self.tasks[variant] = scheduler.Task(LayerWorkload(self.copy, variant, timer, gradient_cost), self.weights)
        scheduler.climb(list(self.tasks.values()), timer, groups * len(self.tasks))

    @property
    def stock(self) -> list[scheduler.Task]:
        return [task for variant, task in self.tasks.items() if variant in STOCK_VARIANTS]

    @property
    def ready(self) -> bool:
        return bool(self.tasks) and all(task.ready for task in self.stock)

    @property
    def failure(self) -> str | None:
        failed = [
            (variant, task.failure)
            for variant, task in self.tasks.items()
            if task.failure and variant in STOCK_VARIANTS
        ]
        return "could not be run {} ({})".format(*failed[0]) if failed else None

    def difference(self, seconds: float) -> OutputGap:
        """On the first layer's most padded call, among those whose values were kept if there are any."""
        call = max(_known(self.layers[0]), key=lambda call: (call.values is not None, _padding(call)))
        if not _padding(call):
            padded = max(_known(self.layers[0]), key=_padding)
            if not _padding(padded):
                return OutputGap(0.0, 0.0, captured=True)
            call = padded
        batch = _batch(call)
        cost = sum(max(task.cost(batch) - task.workload.gradient_seconds(batch), 1e-9) for task in self.stock)
        cost /= 2 if self.copy.backward else 1
        return difference(self.copy, call, seconds / cost)


def _compare(layers: Sequence[RecurrentLayer], timer: BudgetTimer) -> Comparison:
    if not layers:
        return Comparison("No RNN, GRU or LSTM layer ran, so there is nothing to pack.")
    written = _written(layers)
    real = [layer for layer in layers if layer.weights[0].device.type != "meta"]
    if not real:
        return Comparison(
            "The recurrent layers are on the meta device, where nothing can be timed.", written=written.value
        )
    known = [layer for layer in real if _known(layer)]
    if not known:
        return Comparison(
            "The rows' lengths are unknown, so the batches cannot be packed: give them with lengths= or pad_id= "
            "(--lengths or --pad-id in the magic).",
            written=written.value,
        )
    notes = _left_out(
        [layer for layer in layers if not any(layer is kept for kept in known)], "the lengths are unknown"
    )

    alike: dict[Hashable, list[RecurrentLayer]] = defaultdict(list)
    for layer in sorted(known, key=lambda layer: not _runs_like(layer, written)):
        alike[signature(layer)].append(layer)
    groups = sorted(map(_AlikeLayers, alike.values()), key=lambda group: -group.macs[Variant.DENSE])
    gradient_cost = GradientCost(timer)
    for group in groups:
        if group is groups[0] or timer.spent < _CLIMBING_SHARE * timer.budget:
            group.climb(timer, gradient_cost, len(groups))
    ready = [group for group in groups if group.ready]
    differences = []
    for group in ready:
        if not _runs_like(group.layers[0], written):
            continue  # A packed encoder's results say nothing of what packing the dense decoder would change.
        try:
            differences.append(group.difference(_DIFFERENCE_SHARE * timer.budget / len(ready)))
        except UserCodeError as error:
            notes.append(f"The results of {group.layers[0].name} could not be compared ({error}).")
    scheduler.run([task for group in ready for task in group.tasks.values()], timer)

    ready = [group for group in ready if group.ready]
    too_slow = f"could not be timed in a budget of {timer.budget:g} s, even on a shortened batch"
    if not ready:
        reason = groups[0].failure or f"{too_slow}: raise it with compare(budget=...)"
        return Comparison(f"{groups[0].layers[0].name} {reason}.", written=written.value, notes=tuple(notes))
    notes += _left_out([x for g in groups if not g.ready and not g.failure for x in g.layers], "the budget ran out")
    notes += [note for g in groups if g.failure for note in _left_out(g.layers, f"it {g.failure}")]
    return replace(_comparison(ready, differences, notes), contention=timer.contention)


def _comparison(groups: list[_AlikeLayers], differences: list[OutputGap], notes: list[str]) -> Comparison:
    totals = _totals(groups, notes)
    layers = [layer for group in groups for layer in group.layers]
    macs = {variant: round(sum(group.macs[variant] for group in groups)) for variant in STOCK_VARIANTS}
    largest = groups[0]
    unfused = any(map(is_ragged, largest.weights)) and largest.copy.loses_fused_kernel
    outputs, states = _largest([gap.outputs for gap in differences]), _largest([gap.states for gap in differences])
    speed = sentences.speed(totals, 1 - macs[Variant.PACKED] / macs[Variant.DENSE], unfused)
    backward = any(group.copy.backward for group in groups)
    calls = round(sum(sum(group.weights.values()) for group in groups))
    winner = sentences.winner(totals[Variant.PACKED], totals[Variant.DENSE])
    return Comparison(
        verdict=f"{speed}{sentences.results(outputs, states)}.",
        seconds={variant.value: total.seconds for variant, total in totals.items()},
        spread={variant.value: (total.low, total.high) for variant, total in totals.items()},
        real_steps=_real_positions(layers),
        macs={variant.value: each for variant, each in macs.items()},
        written=_written(layers).value,
        winner=winner and winner.value,
        output_difference=outputs,
        state_difference=states,
        notes=(*sentences.caveats(totals), *notes, *_about_inputs(layers, differences)),
        backward=backward,
        extrapolated=tuple(variant.value for variant, total in totals.items() if total.extrapolated),
        method=sentences.method("The recurrent layers with packing and unpacking", totals, calls, backward),
    )


def _totals(groups: list[_AlikeLayers], notes: list[str]) -> dict[Variant, sentences.VariantTime]:
    totals = {}
    for variant in LAYER_VARIANTS:
        if any(variant in group.tasks for group in groups):
            # A layer that ``accelerate`` leaves alone takes its packed time.
            tasks = [group.tasks.get(variant, group.tasks[Variant.PACKED]) for group in groups]
            estimates = [estimate for task in tasks if (estimate := task.estimate())]
            if len(estimates) == len(tasks):
                totals[variant] = sentences.VariantTime(tuple(estimates))
            else:
                reason = next((task.failure for task in tasks if task.failure), "the budget ran out")
                notes.append(f"The {variant} layers were not timed: {reason}.")
        elif any(layer.written == variant for group in groups for layer in group.layers):
            totals[variant] = totals[Variant.PACKED]
            notes.append("The accelerated layers run the stock packed kernel on these batches, so they take its time.")
    return totals


def _about_inputs(layers: list[RecurrentLayer], differences: list[OutputGap]) -> list[str]:
    calls = [call for layer in layers for call in layer.calls]
    written = _written(layers)
    facts = {
        f"Some layers ran packed and some dense. Each time is for all of them run alike; only the {written} ones' "
        "results are compared.": not all(_runs_like(layer, written) for layer in layers),
        "Calls whose lengths are unknown are left out.": any(call.lengths is None for call in calls),
        "Empty rows cannot be packed, so each was given one position.": any(
            0 in (call.lengths or ()) for call in calls
        ),
        "The padding is on the left. Packing needs it on the right, and moving it is not in the time.": any(
            call.side == "left" for call in calls
        ),
        "The results were compared on random inputs, as the run's own were too large to keep.": any(
            not gap.captured for gap in differences
        ),
        "The results hold NaN or infinity, so their difference is unknown.": any(
            gap.outputs is None or gap.states is None for gap in differences
        ),
    }
    return [note for note, holds in facts.items() if holds]


def _left_out(layers: list[RecurrentLayer], reason: str) -> list[str]:
    names = list(dict.fromkeys(layer.name for layer in layers))
    return [f"Left out, as {reason}: {listed(names)}."] if names else []


def _largest(gaps: list[float | None]) -> float | None:
    known = [gap for gap in gaps if gap is not None]
    return max(known) if known and (any(known) or len(known) == len(gaps)) else None


def _real_positions(layers: list[RecurrentLayer]) -> int:
    """Those of the layer that saw the most, so that a position counts once however many layers it goes through."""
    positions: dict[str, float] = defaultdict(float)
    for layer in layers:
        positions[layer.name] += sum(sum(call.lengths or ()) for call in layer.calls) * _stands_for(layer)
    return round(max(positions.values()))


def _written(layers: Sequence[RecurrentLayer]) -> Variant:
    """The variant in which most of the work was done."""
    work: dict[Variant, float] = defaultdict(float)
    for layer in layers:
        positions = sum(call.rows * call.width for call in layer.calls)
        work[layer.written] += macs_a_position(layer) * positions * _stands_for(layer)
    return max(work, key=work.__getitem__)


def _runs_like(layer: RecurrentLayer, variant: Variant) -> bool:
    """Whether it gives the results of that variant."""
    return layer.written.skips_padding == variant.skips_padding


def _stands_for(layer: RecurrentLayer) -> float:
    """How many of the layer's calls each sampled one represents."""
    return max(1.0, layer.count / max(1, len(layer.calls)))


def _known(layer: RecurrentLayer) -> list[RecurrentCall]:
    return [call for call in layer.calls if call.lengths and any(call.lengths)]


def _batch(call: RecurrentCall) -> Batch:
    """An empty row cannot be packed, so it takes one position."""
    lengths = tuple(max(1, length) for length in call.lengths or ())
    return Batch(lengths, max(call.width, *lengths))


def _padding(call: RecurrentCall) -> int:
    return sum(call.width - length for length in call.lengths or () if length)
