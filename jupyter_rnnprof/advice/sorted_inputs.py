"""The option for a cell that mostly generates: to sort its inputs by length."""

from ..predict.observed import ObservedBatches, Setting
from ..results.change import Change
from ..results.cost import Cost
from ..results.result import Result
from . import consequences, snippets
from .option import Option, name_and_title
from .other_waste import mostly_generates, saved_by_sorting

_SORTED = Change("sorted")
_ASSUMED = (
    "The figures take each answer to stay as long as it was. That is so in greedy and beam search, "
    "and in sampling on average."
)


def sorting_options(result: Result, now: ObservedBatches | None) -> list[Option]:
    """None or one."""
    decoding, forward = result.decoding, result.forward
    if decoding is None or decoding.if_sorted is None or not mostly_generates(result) or not saved_by_sorting(result):
        return []
    if (code := snippets.code_for(result, now.setting if now else Setting(), _SORTED)) is None:
        return []
    after, backward = Cost(forward.macs - decoding.if_sorted.saved_macs, forward.useful_macs), result.backward.macs
    gains = _gains(result.timing.wall, decoding.seconds, decoding.if_sorted.time_ratios)
    option = Option(
        *name_and_title(result, _SORTED),
        gain=gains[1] if gains else None,
        interval=(gains[2], gains[0]) if gains else None,
        basis="predicted" if gains else "unknown",
        flop_ceiling=(forward.macs + backward) / (after.macs + backward),
        cost=f"{consequences.of_change(result, _SORTED, now, now).sentence} {_ASSUMED}",
        code=code,
        waste=after.waste,
        change=_SORTED,
    )
    return [option]


def _gains(wall: float, seconds: float | None, ratios: tuple[float, ...] | None) -> tuple[float, ...] | None:
    if not seconds or not wall or ratios is None or not all(ratios):
        return None
    share = min(1.0, seconds / wall)
    return tuple(1 / (1 - share + share * ratio) for ratio in ratios)
