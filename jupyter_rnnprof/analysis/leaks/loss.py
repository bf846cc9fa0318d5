"""Padded positions that reached a loss in the cell, outside any model."""

from ...capture.ledger.ledger import Ledger
from ...results.leak import Leak


def loss_leaks(ledger: Ledger) -> tuple[Leak, ...] | None:
    """None if no loss was followed."""
    return None
