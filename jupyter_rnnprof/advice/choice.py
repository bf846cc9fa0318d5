"""Which option to advise, and why another was passed over."""

from collections.abc import Callable, Sequence

from ..results.variant import STOCK_VARIANTS, Variant
from ..support.formatting import ratio
from .option import LEAST_GAIN, Option, is_clear

_BEYOND_NOISE = 1.5
_WORTH_FINDING_OUT = 1.3


def is_unsure(option: Option) -> bool:
    """Whether it is likely to gain, and may gain much, but its interval is too wide to show that."""
    return not is_clear(option) and _gain(option) >= LEAST_GAIN and _high(option) >= _WORTH_FINDING_OUT


def fastest(options: Sequence[Option]) -> Option | None:
    """Of those whose gain is clear."""
    clear = [option for option in options if is_clear(option)]
    # Running dense is safe only for the model as it is now, and accelerating for any, so dense must be surely faster.
    exact = max((_high(option) for option in clear if option.change.variant is Variant.ACCELERATED), default=0)
    return _least_trouble([one for one in clear if one.change.variant is not Variant.DENSE or _low(one) > exact], _gain)


def by_counts(options: Sequence[Option]) -> Option | None:
    """For when the times are in doubt. Stock packing and a token budget can save FLOPs and yet cost time."""
    steady = [
        option
        for option in options
        if option.change.is_about_padding
        and option.change.variant not in STOCK_VARIANTS
        and not option.change.max_tokens
    ]
    near = _near_the_best([option for option in steady if _fewer_flops(option) >= LEAST_GAIN], _fewer_flops)
    # Grouping also shortens a packed layer's loop over positions, which its FLOPs do not show.
    grouping = [option for option in near if option.change.batching]
    return _least_trouble(grouping or near, _fewer_flops)


def beyond_noise(options: Sequence[Option]) -> Option | None:
    """The fastest, if its gain is more than a busy machine could feign. The best thread count follows the load."""
    return fastest([one for one in options if _low(one) >= _BEYOND_NOISE and not one.change.threads])


def _least_trouble(options: Sequence[Option], worth: Callable[[Option], float]) -> Option | None:
    """More trouble has to be worth ``LEAST_GAIN`` more."""
    return min(_near_the_best(options, worth), key=lambda option: (*_trouble(option), -worth(option)), default=None)


def _near_the_best(options: Sequence[Option], worth: Callable[[Option], float]) -> list[Option]:
    top = max(map(worth, options), default=0)
    return [option for option in options if worth(option) * LEAST_GAIN >= top]


def _trouble(option: Option) -> tuple[int, bool, bool]:
    change = option.change
    disruptive = bool(change.variant is Variant.DENSE or change.max_tokens or change.batch_size)
    return option.name.count("+"), disruptive, change.variant is not Variant.UNPADDED


def reason_against(option: Option, advised: Option) -> str:
    """For an option whose gain is above that of the one advised."""
    start = f'"{option.title}" would be {ratio(option.gain)} as fast'
    if option.harmful:
        return f"{start}, at a cost. {option.cost}"
    if option.basis == "upper bound":
        return f'"{option.title}" could gain {ratio(option.gain)} only if that time vanished altogether.'
    if not is_clear(option):
        return f"{start}, but that is within the noise: its interval goes down to {ratio(_low(option))}."
    if advised.mends and not option.mends:
        return f"{start}, but would leave the leak."
    if option.change.variant is Variant.DENSE:
        return f"{start}, but is right only while the model ignores its padding, and is not surely faster."
    return f"{start}, which is too little more to be worth the further change."


def _gain(option: Option) -> float:
    return option.gain or 0


def _fewer_flops(option: Option) -> float:
    return option.flop_ceiling or 0


def _low(option: Option) -> float:
    return option.interval[0] if option.interval else 0


def _high(option: Option) -> float:
    return option.interval[1] if option.interval else 0
