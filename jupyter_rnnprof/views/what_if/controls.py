"""The what-if controls, and the lengths and setting that their values stand for."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from ...lengths import families
from ...lengths.batching import is_grouped
from ...lengths.distribution import Lengths
from ...lengths.presets import PRESETS, preset
from ...predict.observed import Setting
from ...results.variant import Variant
from ..document.blocks import Choice, Control, Values

_FAMILY_LABELS = {"uniform": "Uniform", "normal": "Normal", "lognormal": "Log-normal", "bimodal": "Bimodal"}
_PARAMETERS = {
    "uniform": {"low": "Shortest", "high": "Longest"},
    "normal": {"mean": "Mean", "std": "Standard deviation"},
    "lognormal": {"median": "Median", "sigma": "Sigma"},
    "bimodal": {
        "short_mean": "Short rows' mean",
        "short_std": "Short rows' spread",
        "long_mean": "Long rows' mean",
        "long_std": "Long rows' spread",
        "long_share": "Share of long rows",
    },
}
_BATCH_SIZES = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 2048, 4096)
# Without a kernel a slider offers this many positions; each costs notebook space, and time to build.
_SAVED_BATCH_SIZES = (8, 16, 32, 64, 128)
_SAVED_CUTS = 6
_MAIN_PARAMETERS = ("high", "mean", "median", "long_share")
NO_LIMIT = 0


class Distributions:
    """The distributions on offer: the user's own, those seen, the presets, and families fitted to the first."""

    def __init__(self, given: Lengths | None, seen: Lengths | None) -> None:
        self._own = {name: each for name, each in (("given", given), ("seen", seen)) if each is not None}
        self.start = next(iter(self._own), "ud-ewt")

    def lengths(self, values: Values) -> Lengths:
        name = str(values["distribution"])
        if name in _PARAMETERS:
            return _family(name, tuple(values[parameter] for parameter in _PARAMETERS[name]))
        return self._own[name] if name in self._own else preset(name)

    def controls(self, settings: Mapping[str, Setting]) -> list[Control]:
        """A choice of lengths resets the limits that were for other rows: to those in ``settings``, or else to none."""
        labels = {"given": "Your lengths", "seen": "Seen in the cell"}
        labels = {name: labels[name] for name in self._own} | {name: each.title for name, each in PRESETS.items()}
        options = [
            Choice(name, label, limits(settings.get(name, Setting())))
            for name, label in (labels | _FAMILY_LABELS).items()
        ]
        found = [Control("distribution", "Lengths", "select", self.start, options)]
        start = self.lengths({"distribution": self.start})
        for family, parameters in _PARAMETERS.items():
            fitted = families.fit(family, start)
            found += [_parameter(family, name, label, fitted[name], start) for name, label in parameters.items()]
        return found


def limits(setting: Setting) -> Values:
    return {"max_length": setting.max_length or NO_LIMIT, "max_tokens": setting.max_tokens or NO_LIMIT}


@lru_cache(maxsize=64)
def _family(name: str, parameters: tuple[Any, ...]) -> Lengths:
    # Either end of the uniform range may be dragged past the other.
    return families.FAMILIES[name](*(sorted(parameters) if name == "uniform" else parameters))


def _parameter(family: str, name: str, label: str, fitted: float, lengths: Lengths) -> Control:
    ladder: Sequence[float]
    if name in ("sigma", "long_share"):
        value, ladder = round(float(fitted), 2), [count / 20 for count in range(31 if name == "sigma" else 21)]
    else:
        least = 0 if name.endswith("std") else 1
        value, ladder = max(least, round(fitted)), [least, *_geometric(max(2048, 4 * lengths.longest))]
    ladder = sorted({*ladder, value})
    saved = [
        min(ladder, key=lambda each: abs(each - value * times))
        for times in ((0.5, 2) if name in _MAIN_PARAMETERS else (2,))
    ]
    return Control(
        name,
        label,
        "slider",
        value,
        _options(ladder),
        between=True,
        shown_when={"distribution": (family,)},
        saved=saved,
    )


def _geometric(top: int) -> list[int]:
    """Round numbers from 1 to about ``top``, ten to a decade."""
    mantissas = (10, 12, 15, 20, 25, 30, 40, 50, 60, 80)
    every = sorted({each * 10**power // 10 for power in range(len(str(top)) + 1) for each in mantissas})
    return every[: 1 + next(index for index, each in enumerate(every) if each >= top)]


def cuts(longest: int, most: int) -> list[int]:
    """At most ``most`` evenly spaced round lengths below ``longest``."""
    gap = next(
        each for each in (unit * 10**power for power in range(10) for unit in (1, 2, 5)) if each * most >= longest
    )
    return list(range(gap, longest, gap))


def _options(values: Iterable[float]) -> list[Choice]:
    return [Choice(value, f"{value:,}") for value in values]


def max_length_control(longest: int, start: int | None, value: int) -> Control:
    """Its range follows the distribution, and goes past the longest row, since the fixed policy pads to it."""
    beyond = {2 ** math.ceil(math.log2(max(longest, 1))), max(longest, 512)}
    ladder = sorted({*cuts(longest, 32), longest, *beyond, start or longest, value or longest})
    return Control(
        "max_length",
        "Maximum length",
        "slider",
        value,
        [*_options(ladder), Choice(NO_LIMIT, "none")],
        help="Longer rows are cut to this, and fixed batches are padded to it",
        between=True,
        saved=[*cuts(longest, _SAVED_CUTS), NO_LIMIT],
    )


def batch_size_control(start: int, value: int, under_budget: bool) -> Control:
    return Control(
        "batch_size",
        "Batch size",
        "slider",
        value,
        _options(sorted({*_BATCH_SIZES, start})),
        disabled="set by the budget" if under_budget else "",
        between=True,
        saved=_SAVED_BATCH_SIZES,
    )


def budget_control(start: int | None, value: int, automatic: int, unit: str) -> Control:
    """Without a kernel it offers the budgets just above the automatic one."""
    budgets = sorted({*(2**power for power in range(7, 23)), start or 128})
    return Control(
        "max_tokens",
        "Token budget",
        "slider",
        value,
        [Choice(NO_LIMIT, f"auto: {automatic:,}"), *_options(budgets)],
        help=f"The most {unit} in a batch, padding included. Auto is what a batch of rows of the mean length holds",
        between=True,
        shown_when={"batching": ("token-budget",)},
        saved=[NO_LIMIT, *[each for each in budgets if each > automatic][:2]],
    )


def policy_label(policy: str) -> str:
    return "Length-grouped" if is_grouped(policy) else policy.replace("-", " ").capitalize()


def batching_control(start: Setting, policies: Sequence[str]) -> Control:
    options = [Choice(policy, policy_label(policy)) for policy in policies]
    grouping = "Length-grouped is Trainer's own grouping by length" if any(map(is_grouped, policies)) else ""
    return Control("batching", "Batching", "select", start.batching, options, help=grouping)


def variant_control(written: Variant, variants: Sequence[Variant]) -> Control:
    return Control("way", "Run it", "select", written.value, [Choice(each.value, each.title()) for each in variants])


def setting_of(values: Values, lengths: Lengths, written: Variant | None) -> Setting:
    """The setting that the controls show."""
    asked: Any = values
    cut, size = asked["max_length"] or None, asked["batch_size"]
    budget = (asked["max_tokens"] or None) if asked["batching"] == "token-budget" else None
    if budget:  # It stands on the charts, and beside the other policies, at the batch size that it amounts to.
        size = max(1, round(budget / lengths.truncated(cut).mean))
    variant = None if asked.get("way") in (None, written) else Variant(asked["way"])
    return Setting(asked["batching"], size, cut, budget, variant)
