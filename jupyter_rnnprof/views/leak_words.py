"""A leak check in words, the same in the panel, the text, a diff and the command line."""

from decimal import Decimal

from ..results.leak import Leak, LeakCheck
from ..support.formatting import listed

_NO_CHECK = "Not checked for leaks: the profile holds no check."


def sentence(leak: Leak) -> str:
    return f"Leak: {leak.sentence}"


def place(leak: Leak) -> str:
    """It completes "the leak"."""
    return f"at {leak.layer}" if leak.layer else "into the loss" if leak.kind == "loss" else "into the outputs"


def covered(check: LeakCheck | None) -> str:
    """What the check looked at, and how closely; empty if it looked at nothing."""
    if check is None or not (check.checked or check.loss_checked):
        return ""
    if not check.checked:
        return "Only the loss was checked for leaks."
    loss = "A loss outside the model was followed too." if check.loss_checked else "No loss outside it was followed."
    return f"Checked for leaks: {listed(check.checked)}, {tolerance(check)}. {loss}"


def tolerance(check: LeakCheck) -> str:
    return f"to {Decimal(f'{100 * check.tolerance:.2g}'):f}%" if check.tolerance else "exactly"


def gaps(check: LeakCheck | None) -> str:
    """What was not checked, and why; empty if everything was."""
    if check is None:
        return _NO_CHECK
    if not check.unchecked:
        return "" if check.checked else "No model was checked for leaks."
    models: dict[tuple[bool, str], list[str]] = {}
    for model, reason in check.unchecked.items():
        models.setdefault((model in check.checked, reason), []).append(model)
    return " ".join(
        f"{'Only partly' if partly else 'Not'} checked for leaks: {listed(names)}, because {reason}."
        for (partly, reason), names in models.items()
    )
