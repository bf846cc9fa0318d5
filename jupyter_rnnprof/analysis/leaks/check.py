"""Checks every model of a run for leaks."""

from collections.abc import Callable

from ...capture.ledger.ledger import Ledger
from ...rerun.child import Child
from ...results.leak import LeakCheck
from ..figures import GroupAnalysis
from .loss import loss_leaks


def check_leaks(
    ledger: Ledger, analyses: list[GroupAnalysis], child: Child, progress: Callable[[float], None] | None
) -> LeakCheck:
    in_cell = loss_leaks(ledger)
    return LeakCheck(in_cell or (), loss_checked=in_cell is not None)
