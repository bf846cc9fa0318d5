"""Which leaks are new in a second run, which are mended, and which are still there.

Leaks are matched by model and layer. One is new or mended only if the other run ruled it out: it was checked there, and
no other leak in that model could hide it. They do not affect the exit status.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from ..results.leak import Leak, LeakCheck


@dataclass(frozen=True)
class LeakChange:
    """A leak that the other run did not rule out is "found" in the second, or "unknown" if it was in the first."""

    status: Literal["new", "found", "remains", "unknown", "mended"]
    leak: Leak  # As the second run has it, if it does.


def leak_changes(
    before: LeakCheck | None, after: LeakCheck | None, current: Callable[[str], str]
) -> tuple[LeakChange, ...]:
    """``current`` gives the second run's name for a model or a layer of the first."""
    old, new = _renamed(before or LeakCheck(), current), after or LeakCheck()
    changes = [
        LeakChange("remains" if _has(old, leak) else "new" if _rules_out(old, leak) else "found", leak)
        for leak in new.leaks
    ]
    changes += [
        LeakChange("mended" if _rules_out(new, leak) else "unknown", leak) for leak in old.leaks if not _has(new, leak)
    ]
    return tuple(changes)


def _renamed(check: LeakCheck, current: Callable[[str], str]) -> LeakCheck:
    return replace(
        check,
        leaks=tuple(
            replace(leak, model=current(leak.model), layer=leak.layer and current(leak.layer)) for leak in check.leaks
        ),
        checked=tuple(map(current, check.checked)),
        unchecked={current(model): reason for model, reason in check.unchecked.items()},
    )


def _has(check: LeakCheck, leak: Leak) -> bool:
    """Lines are not compared, since any edit moves them."""
    return any((each.kind, each.model, each.layer) == (leak.kind, leak.model, leak.layer) for each in check.leaks)


def _rules_out(check: LeakCheck, leak: Leak) -> bool:
    """Only the first place at which padding gets into a model is named, so one leak can hide another."""
    if leak.kind == "loss" and leak.share is not None:
        return check.loss_checked and not any(each.kind == "loss" for each in check.leaks)
    hidden = any(each.model == leak.model and each.kind in ("output", leak.kind) for each in check.leaks)
    return leak.model in check.checked and leak.model not in check.unchecked and not hidden
