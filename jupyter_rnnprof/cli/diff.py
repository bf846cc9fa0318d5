"""``rnnprof diff``: what changed between two saved profiles, with limits for CI."""

import argparse
from pathlib import Path

from ..diff.changes import diff
from ..diff.limits import LimitedFigure, rulings
from ..distributed.folder import read_profile
from ..support import formatting
from ..support.errors import InputError
from ..support.files import write_text
from ..support.flag_types import percentage
from ..views import diff as view
from ..views import diff_words


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("before", metavar="BEFORE", help="a saved profile, or a folder of ranks")
    add("after", metavar="AFTER", help="another")
    add("-o", "--output", metavar="PAGE.html", help="also write the diff as a page")
    about = "Exit with 1 if a figure grows by more, or is unknown: in all if the rows are the same, or else per step."
    limit = parser.add_argument_group("limits", about).add_argument
    limit("--max-flops", type=percentage, metavar="PERCENT", help="growth in FLOPs, forward and backward")
    limit("--max-waste", type=percentage, metavar="POINTS", help="growth in padding waste, in percentage points")
    limit("--max-time", type=percentage, metavar="PERCENT", help="growth in the model's time, unless it is noise")
    limit("--per-layer", action="store_true", help="hold each layer to the limits, as well as the total")


def execute(args: argparse.Namespace) -> int:
    given: dict[LimitedFigure, float | None] = {"FLOPs": args.max_flops, "waste": args.max_waste, "time": args.max_time}
    limits = {figure: limit for figure, limit in given.items() if limit is not None}
    if args.per_layer and not limits:
        raise InputError("--per-layer has no limit to apply. Add --max-flops, --max-waste or --max-time.")
    if args.output and Path(args.output).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{args.output} is not the name of a page. End it with .html.")
    changes = diff(read_profile(args.before), read_profile(args.after), (args.before, args.after))
    if args.output:
        from ..views.document.html import page

        write_text(args.output, page(view.document(changes)))
    print(view.text(changes))
    ruled = list(rulings(changes, limits, per_layer=args.per_layer))
    if shown := [each for each in ruled if each.layer is None or not each.passed]:
        print("", *(formatting.printable(diff_words.ruling(each, changes.per_step)) for each in shown), sep="\n")
    return int(not all(each.passed for each in ruled))
