"""What a trial found, for its user."""

from dataclasses import dataclass

from ..predict.observed import observed_in
from ..results.change import Change
from ..results.result import Result
from ..support.errors import InputError
from ..support.formatting import listed, percent, ratio
from . import consequences, noise
from .option import Option
from .verdict import verdict

_RESULTS = {
    True: "The results stayed the same.",
    False: "The results changed.",
    None: "The results could not be compared.",
}


@dataclass(frozen=True, repr=False)
class Trial:
    """``gain`` is the cell's time before over its time after, from timing its own rows both ways. None is unknown."""

    gain: float
    interval: tuple[float, float]
    waste: float | None  # The forward waste that would remain.
    same_results: bool | None
    sentence: str

    def __repr__(self) -> str:
        return self.sentence


def option_named(result: Result, wanted: object) -> Option:
    """The verdict's option, if ``wanted`` is one that a trial can make, or its name."""
    options = verdict(result).options
    triable = [option for option in options if can_try(option)]
    name = wanted.name if isinstance(wanted, Option) else wanted
    if not isinstance(name, str):
        raise InputError(f"trial needs an option or its name, not a {type(name).__name__}. {_choices(triable)}")
    if isinstance(wanted, Option) and can_try(wanted):
        return wanted
    if found := next((option for option in triable if option.name == name.strip().lower()), None):
        return found
    if any(option.name == name for option in options):
        raise InputError(
            f"{name!r} changes neither the model nor its batches, so it cannot be tried. {_choices(triable)}"
        )
    raise InputError(f"{name!r} is not an option for this run. {_choices(triable)}")


def can_try(option: Option) -> bool:
    return option.change != Change()


def trial_of(result: Result, promised: Option) -> Trial:
    """``result`` holds the trial of the option, which ``promised`` is as it stood before."""
    option = next((one for one in verdict(result).options if one.change == promised.change), None)
    if option is not None and option.gain is None and option.change.fused_cells:
        raise InputError(f"The whole cell's gain could not be measured. {option.cost}")
    if option is None or option.gain is None or option.interval is None:
        raise InputError(f"{promised.name!r} does not apply to this run.")
    now, (low, high) = observed_in(result), option.interval
    if promised.change.fused_cells and result.cell_fusion is not None:
        same, contention = result.cell_fusion.same_results, result.cell_fusion.contention
    else:
        tried = next(each for each in result.trials if each.change == promised.change)
        same = consequences.keeps_results(result, tried, padded=now is not None and now.epoch.padding_share > 0)
        contention = tried.contention
    sentences = [
        f"{option.title}: measured at {ratio(option.gain)} as fast ({ratio(low)} to {ratio(high)})"
        + ("." if promised.gain is None else f", against {ratio(promised.gain)} before this trial."),
        _RESULTS[same] + f" {option.cost}" * (same is False),
        "" if option.waste is None else f"The padding waste would be {percent(option.waste)}.",
        f"{doubt}, so try it again when it is quiet." if (doubt := noise.of_trial(contention)) else "",
    ]
    return Trial(option.gain, option.interval, option.waste, same, " ".join(filter(None, sentences)))


def _choices(options: list[Option]) -> str:
    names = [repr(option.name) for option in options]
    return f"Those that can be tried are {listed(names, len(names))}." if names else "It has none that can be tried."
