"""The what-if tab: sliders over lengths and batching, answered from formulas and a calibration, never the model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import lru_cache, partial
from typing import Any

from ...advice import consequences
from ...advice.snippets import bucketing_policy
from ...advice.verdict import judge, planned, verdict
from ...lengths.batching import POLICIES, Epoch, default_budget
from ...lengths.distribution import Lengths
from ...lengths.presets import PRESETS
from ...predict.epoch_cost import LayerFormulas, formulas_of, merged
from ...predict.forecast import Forecast
from ...predict.observed import Setting, has_layer_variants, observed_in, padded_variant, written_variant
from ...predict.what_if import cost_on, count_notes, lengths_for, why_no_time
from ...results.calibration import Prediction
from ...results.cost import Cost
from ...results.result import Result
from ...results.variant import STOCK_VARIANTS, Variant
from ...support import formatting
from .. import option_table as verdict_view
from ..document.blocks import Block, Choice, Control, Controls, Figure, Row, Section, Stack, Text, Tiles, Update, Values
from ..layer_groups import LayerGroup, by_role, heaviest, short_titles
from . import charts, controls
from . import throughput as speed

Measure = Callable[[Epoch, Variant | None, Callable[[float], None]], Prediction]

# For ``grid.store``: the combinations worth keeping for use without a kernel, most useful first.
SWEEPS = (("batching", "way"), ("batching", "batch_size"))
_CHARTED_LAYERS = 8


@dataclass(frozen=True)
class Exploration:
    """The tab at the controls' starting values, and what answers the controls."""

    section: Section
    explorer: "WhatIfExplorer"
    sweeps: Sequence[Sequence[str]]


def explore(result: Result, measure: Measure | None = None, lengths: Any = None) -> Exploration:
    """The what-if tab, starting from what the cell did.

    ``measure(epoch, variant, progress)`` runs a setting for real, or raises ``InputError``; without it there is no
    Measure button. ``lengths`` is the user's own, as anything that ``what_if`` takes, and the tab starts from them.
    """
    explorer = WhatIfExplorer(result, measure, None if lengths is None else lengths_for(result, lengths))
    starting = explorer.controls()
    values = {control.name: control.value for control in starting}
    shown = {block.id.removeprefix("whatif-"): block for block in explorer.update(values).blocks}
    blocks = [
        Controls(starting),
        *(shown[name] for name in ("figures", "measured", "notes")),
        Row([shown["lengths"], shown["speed"]]),
        Row([shown["padding"], shown["layers"]]),
        Row([shown["memory"], shown["truncation"]]),
        shown["verdict"],
    ]
    sweeps = [[name for name in names if name in values] for names in SWEEPS]
    return Exploration(Section("What if", blocks), explorer, sweeps)


class WhatIfExplorer:
    """Answers the controls. Each block is cached by the values that it depends on."""

    def __init__(self, result: Result, measure: Measure | None, given: Lengths | None) -> None:
        self._result, self._measure, self._given = result, measure, given
        self._observed, self._written = observed_in(result), written_variant(result)
        self._forecast = Forecast(result, self._observed)
        self._sources = controls.Distributions(given, self._observed.dataset if self._observed else None)
        self._start = self._observed.setting if self._observed else Setting()
        if given is not None:  # The cell's width or budget may not hold these rows.
            epoch = planned(self._start, given)
            width = int(epoch.widths[0]) if epoch.policy == "fixed" else None
            self._start = replace(self._start, max_length=width, max_tokens=epoch.max_tokens)
        self._policies = tuple(dict.fromkeys((*POLICIES, bucketing_policy(result), self._start.batching)))
        self._every_part = formulas_of(result)
        self._parts, self._groups = merged(self._every_part), _charted(result, self._every_part)
        self._measured: dict[tuple[Lengths, Setting], Prediction] = {}
        cached = lru_cache(maxsize=32)
        self._batch_size, self._budget = cached(controls.batch_size_control), cached(controls.budget_control)
        self._max_length = cached(controls.max_length_control)
        self._of_cut, self._of_size = cached(self._blocks_of_cut), cached(self._blocks_of_size)
        self._verdict = cached(self._verdict_block)
        self._rates = lru_cache(maxsize=1024)(partial(speed.rates_at, self._forecast))

    def controls(self) -> list[Control]:
        """Every control, at its starting value."""
        calibration, written = self._result.calibration, self._written
        possible = {written, padded_variant(self._result), *self._forecast.variants}
        possible |= {*STOCK_VARIANTS} if has_layer_variants(self._result) else set()
        possible |= {Variant.UNPADDED} if self._result.unpadding else set()
        start, lengths = self._start, self._sources.lengths({"distribution": self._sources.start})
        values = {"batching": start.batching, "batch_size": start.batch_size, **controls.limits(start)}
        found = [controls.batching_control(start, self._policies), *self._sliders(lengths, values)]
        if written:
            found.append(controls.variant_control(written, [each for each in Variant if each in possible]))
        seen = {"seen": self._observed.setting} if self._observed else {}
        distribution, *parameters = self._sources.controls({**seen, self._sources.start: start})
        if calibration:
            options = [Choice("max_length", "Maximum length"), Choice("batch_size", "Batch size")]
            found.append(Control("across", "Throughput across", "select", "max_length", options))
        if self._measure:
            found.append(
                Control("measure", "Measure", "button", help="Run the model at this setting for a few seconds")
            )
        return [distribution, *found, *parameters]

    def update(self, values: Values) -> Update:
        lengths = self._sources.lengths(values)
        setting = controls.setting_of(values, lengths, self._written)
        epoch, cut = setting.plan(lengths), setting.max_length
        preset = PRESETS.get(str(values["distribution"]))
        blocks = [
            *self._figures(lengths, setting, epoch),
            *self._of_cut(lengths, cut, preset.unit.partition(",")[0] if preset else self._result.unit),
            charts.padding(lengths, epoch, cut, self._policies),
            *self._of_size(lengths, setting.batch_size, cut, setting.max_tokens),
            self._speed(lengths, setting, epoch, str(values.get("across"))),
            self._verdict(lengths, values["batch_size"], values["distribution"] == self._sources.start),
        ]
        return Update(blocks, self._sliders(lengths, values))

    def act(self, name: str, values: Values, progress: Callable[[float, str], None]) -> None:
        """The Measure button."""
        assert self._measure is not None
        lengths = self._sources.lengths(values)
        setting = controls.setting_of(values, lengths, self._written)
        time = self._measure(setting.plan(lengths), setting.variant, lambda share: progress(share, "Running…"))
        self._measured[lengths, setting] = time

    def _sliders(self, lengths: Lengths, values: Mapping[str, Any]) -> list[Control]:
        """Those that follow the lengths or the policy."""
        start, size, cut = self._start, values["batch_size"], values["max_length"]
        automatic = default_budget(lengths.truncated(cut or None), size)
        return [
            self._batch_size(start.batch_size, size, values["batching"] == "token-budget"),
            self._budget(start.max_tokens, values["max_tokens"], automatic, self._result.unit),
            self._max_length(lengths.longest, start.max_length, cut),
        ]

    def _figures(self, lengths: Lengths, setting: Setting, epoch: Epoch) -> list[Block]:
        result = self._result
        work = cost_on(result, self._parts, epoch, setting.variant)
        cost, time = work.cost(self._parts), self._forecast.predict(epoch, setting.variant)
        notes = count_notes(result, self._parts if cost else self._every_part, work, epoch, setting.variant)
        if time is None:
            notes.append(why_no_time(result, setting.variant))
        elif time.extrapolated:
            notes.append("The time is extrapolated: these batches are unlike those that were timed.")
        if (
            self._written
            and setting.variant
            and (setting.variant is Variant.UNPADDED or setting.variant.skips_padding != self._written.skips_padding)
        ):
            notes.append(consequences.of_variant(result, self._written, setting.variant).sentence)
        if self._observed is None:
            notes.append("The cell revealed no lengths, so the controls do not start from it.")
        elif (lengths, setting) == (self._observed.dataset, self._observed.setting):
            seen, expected = (formatting.percent(each.padding_share) for each in (self._observed.epoch, epoch))
            notes += [f"The cell's own batches had {seen} padding; these are the policy's."] * (seen != expected)
        measured = self._measured.get((lengths, setting))
        return [
            Tiles(_tiles(result, epoch, cost, time), id="whatif-figures"),
            Text(" ".join(notes), "muted", id="whatif-notes"),
            charts.layers({name: work.cost(parts) for name, parts in self._groups.items()}),
            Text(_measurement(measured, time) if measured else "", "note", id="whatif-measured"),
        ]

    def _blocks_of_cut(self, lengths: Lengths, cut: int | None, unit: str) -> list[Block]:
        epoch = Setting("fixed", max_length=cut).plan(lengths)
        return [charts.histogram(lengths, cut, unit), charts.truncation(lengths, epoch, cut, self._result.unit)]

    def _blocks_of_size(self, lengths: Lengths, batch_size: int, cut: int | None, budget: int | None) -> list[Block]:
        epochs = {policy: Setting(policy, batch_size, cut, budget).plan(lengths) for policy in self._policies}
        memory = {policy: cost_on(self._result, self._parts, epoch, None).memory() for policy, epoch in epochs.items()}
        note = "Activation memory is unknown for this model."
        if not self._result.training:
            note = "The cell ran no backward, so there is no activation memory to chart."
        return [charts.memory(memory, note)]

    def _speed(self, lengths: Lengths, setting: Setting, epoch: Epoch, across: str) -> Block:
        if self._forecast.predict(epoch) is None:
            return Text("Throughput is unknown without a calibration of the model's speed.", "muted", id="whatif-speed")
        times = self._forecast.predict(epoch, setting.variant), self._measured.get((lengths, setting))
        curves, at = speed.curves(self._rates, lengths, setting, across), speed.position(lengths, setting, across)
        return speed.throughput(curves, at, epoch, *times, self._result.unit)

    def _verdict_block(self, lengths: Lengths, batch_size: int, are_starting_lengths: bool) -> Block:
        """Where the controls start, it is the headline's."""
        result, observed, start = self._result, self._observed, self._start
        heading = "The verdict on these lengths"
        if are_starting_lengths and batch_size == start.batch_size:
            found = verdict(result, self._given)
            heading = "The verdict on the cell" if self._given is None else heading
        elif observed and lengths == observed.dataset and batch_size == observed.setting.batch_size:
            found = verdict(result)
        else:
            budget = start.max_tokens if batch_size == start.batch_size else None
            found = judge(result, observed, planned(replace(start, batch_size=batch_size, max_tokens=budget), lengths))
            heading += f", starting from {controls.policy_label(start.batching).lower()} batches of {batch_size:,}"
        table = [verdict_view.table(found)] if len(found.options) > 1 else []
        return Stack([Text(heading, "heading"), Text(found.sentence), *table], id="whatif-verdict")


def _charted(result: Result, parts: Sequence[LayerFormulas]) -> dict[str, list[LayerFormulas]]:
    """The overview's groups with the most work in the cell, in the order that they ran, and then the others as one."""
    working = {part.name: part for part in parts if part.forward is None or part.forward.terms}
    # Experts have a formula only together, under their name with a star.
    found = [
        (group, [working.pop(layer.name) for layer in group.own if layer.name in working])
        for group in by_role(result.layers)
    ]
    found += [(LayerGroup(name, name, ()), [part]) for name, part in working.items()]
    macs = {
        name: sum(layer.forward.macs for layer in result.layers if fnmatchcase(layer.name, name)) for name in working
    }
    named, rest = heaviest(
        [pair for pair in found if pair[1]], _CHARTED_LAYERS, lambda pair: macs.get(pair[0].name, pair[0].macs)
    )
    titles = short_titles([group for group, _ in named])
    groups = {title: merged(some) for title, (_, some) in zip(titles, named, strict=True)}
    if others := [part for _, some in rest for part in some]:
        groups[f"{len(others):,} other layers"] = merged(others)
    return groups


def _tiles(result: Result, epoch: Epoch, cost: Cost | None, time: Prediction | None) -> list[Figure]:
    batches = formatting.plural(epoch.batch_count, "batch", "batches")
    least = "at least " if result.uncounted and cost else ""
    span = f"{formatting.seconds(time.low)} to {formatting.seconds(time.high)}" if time else ""
    lost = epoch.lost_positions / (epoch.lost_positions + epoch.real_positions)
    return [
        Figure("Padding share", formatting.percent(epoch.padding_share), "predicted", f"in {batches}"),
        Figure(
            "Forward, one pass",
            least + formatting.flops(cost.flops if cost else None),
            "predicted" if cost else "unknown",
            f"{formatting.percent(cost.waste)} of it on padding" if cost and cost.macs else "",
        ),
        Figure(
            "Time, one pass",
            formatting.seconds(time.seconds if time else None),
            "predicted" if time else "unknown",
            span + (", extrapolated" if time and time.extrapolated else ""),
        ),
        Figure(
            "Throughput",
            formatting.rate(epoch.real_positions / time.seconds if time else None, result.unit),
            "predicted" if time else "unknown",
            f"real {result.unit}, {'with backward' if result.training else 'forward only'}",
        ),
        Figure(
            f"{result.unit.capitalize()} lost",
            formatting.percent(lost),
            "counted",
            f"from {formatting.plural(epoch.truncated_rows, 'row')}",
        ),
    ]


def _measurement(measured: Prediction, predicted: Prediction | None) -> str:
    text = (
        f"Measured: {formatting.seconds(measured.seconds)} a pass ({formatting.seconds(measured.low)} to "
        f"{formatting.seconds(measured.high)}), from {formatting.plural(measured.timed_batches, 'batch', 'batches')}."
    )
    text += " They had to be made smaller to fit the time allowed." if measured.extrapolated else ""
    return text + (f" The prediction was {formatting.seconds(predicted.seconds)}." if predicted else "")
