"""The leak check of a whole job: a leak on any rank is the job's, and the job is clean only if every rank is."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..results.leak import Leak, LeakCheck, VariantEffect
from ..results.ranks import name_ranks


def merge_checks(by_rank: Mapping[int, LeakCheck | None], missing: Sequence[int]) -> LeakCheck | None:
    """``missing`` are the ranks that left no profile. None if no rank made a check."""
    checks = [check for check in by_rank.values() if check is not None]
    if not checks:
        return None
    largest: dict[object, Leak] = {}
    for leak in (leak for check in checks for leak in check.leaks):
        key = leak.kind, leak.model, leak.layer, leak.cause, leak.place
        largest[key] = max(largest.get(key, leak), leak, key=lambda each: each.difference)
    checked = tuple(dict.fromkeys(model for check in checks for model in check.checked))
    unchecked = _reasons(by_rank)
    silent = [rank for rank, check in by_rank.items() if check is None or not (check.checked or check.unchecked)]
    if lacking := sorted([*silent, *missing]):
        for model in checked:
            unchecked.setdefault(model, f"there is no check from {name_ranks(lacking)}")
    complete = len(checks) == len(by_rank)
    return LeakCheck(
        leaks=tuple(sorted(largest.values(), key=lambda leak: leak.kind != "output")),
        checked=checked,
        unchecked=unchecked,
        tolerance=max(check.tolerance for check in checks),
        reruns=sum(check.reruns for check in checks),
        loss_checked=not missing and complete and all(check.loss_checked for check in checks),
        effect=_effect(checks) if complete else None,
    )


def _reasons(by_rank: Mapping[int, LeakCheck | None]) -> dict[str, str]:
    """For each model, the lowest rank's reason, with the ranks that share it unless all do."""
    ranks: dict[tuple[str, str], list[int]] = {}
    for rank, check in by_rank.items():
        for pair in check.unchecked.items() if check else ():
            ranks.setdefault(pair, []).append(rank)
    reasons: dict[str, str] = {}
    for (model, reason), sharing in ranks.items():
        reasons.setdefault(model, reason if len(sharing) == len(by_rank) else f"on {name_ranks(sharing)}, {reason}")
    return reasons


def _effect(checks: Sequence[LeakCheck]) -> VariantEffect | None:
    """The worst of the ranks', if each has one."""
    effects = [check.effect for check in checks if check.effect]
    if len(effects) < len(checks) or len({effect.variant for effect in effects}) > 1:
        return None
    changing = [effect for effect in effects if effect.difference or effect.mends]
    worst = max(effects, key=lambda effect: effect.difference)
    return replace(worst, mends=bool(changing) and all(effect.mends for effect in changing))
