"""Padded positions that reached a loss or a pooling in the cell, outside any model."""

from ...capture.ledger.ledger import Ledger
from ...capture.ledger.loss_log import CellSite
from ...capture.losses.terms import TermCount
from ...results.leak import Cause, Leak
from ...support.formatting import count, percent, plural
from .fixes import fix_for

_BY_CLASS = ("cross_entropy", "nll_loss")
_BY_HAND = ("sum", "mean")


def loss_leaks(ledger: Ledger) -> tuple[Leak, ...] | None:
    """None if no loss was followed on a padded batch, or one was that could not be judged."""
    log = ledger.losses
    log.read(wait=True)
    leaks = tuple(_loss_leak(site, terms) for site, terms in log.losses.items() if log.leaks(site))
    counts = log.losses.values()
    return leaks if leaks or (any(one.clean for one in counts) and not any(one.unclear for one in counts)) else None


def pooling_leaks(ledger: Ledger) -> tuple[Leak, ...]:
    log, leaks = ledger.losses, []
    log.read(wait=True)
    for site, (change, row, _) in log.poolings.items():
        if log.leaks(site):
            fix, place = fix_for(site.cause, row.side), site.place and site.place.label()
            what, line = (
                "weights" if site.cause is Cause.SOFTMAX else "results",
                site.place.quoted() if site.place else "",
            )
            start = f"Padding rows to {plural(row.width, 'position')} changes their {what} by {percent(change)}"
            sentence = f"{start}, where the output of {site.model} is pooled{line}. {fix.words}"
            leaks.append(Leak("output", None, change, sentence, fix.code, site.cause, site.model, place, row=row))
    return tuple(leaks)


def _loss_leak(site: CellSite, terms: TermCount) -> Leak:
    share, (words, code) = terms.padded / terms.terms, _fix(site, terms)
    place, line = (site.place.label(), site.place.quoted()) if site.place else (None, "")
    words = words if terms.adds else "They are zeros, but the mean still divides by their number. Leave them out."
    sentence = (
        f"{percent(share)} of the terms of the loss on the output of {site.model}{line} are at padded "
        f"positions: {count(terms.padded)} of {plural(terms.terms, 'position')}. {words}"
    )
    return Leak("loss", None, share, sentence, code, Cause.LOSS, site.model, place, share, terms.row)


def _fix(site: CellSite, terms: TermCount) -> tuple[str, str]:
    name = site.operator
    layout = "positions, rows" if site.time_major else "rows, positions"
    if name == "ctc_loss":
        return (
            "Its input lengths are the padded width. Pass each row's own length, after any stride.",
            "# log_probs: (positions, rows, classes); lengths: the real positions of each row in it\n"
            "loss = F.ctc_loss(log_probs, target, lengths, target_lengths)",
        )
    if name in _BY_CLASS and terms.fill is not None:
        return (
            f"The target is padded with {terms.fill}, which the loss does not ignore. Pass ignore_index={terms.fill}.",
            f"# output: ({layout}, classes)\n"
            f"loss = F.{name}(output.flatten(0, 1), target.flatten(), ignore_index={terms.fill})",
        )
    time = int(not site.time_major)
    counted = f"output.size({time}), 0, -1" if terms.row and terms.row.side == "left" else f"1, output.size({time}) + 1"
    mask = (
        f"# output: ({layout}, ...); lengths: the real positions of each row of the target\n"
        f"real = torch.arange({counted}, device=output.device) <= lengths.to(output.device)[:, None]\n"
        + "real = real.T\n"
        * site.time_major
    )
    if name in _BY_HAND:
        code = f"loss = terms[real].{name}()  # terms: what is reduced now, such as (output - target) ** 2"
        return f"The {name} runs over the padded width. Keep the real positions only.", mask + code
    return (
        "Nothing masks them. Give the loss the real positions only.",
        f"{mask}loss = F.{name}(output[real], target[real])",
    )
