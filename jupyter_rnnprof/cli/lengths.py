"""``rnnprof lengths``: the padding of a length file under each batching policy."""

import argparse
import re
import warnings

from ..lengths.batching import POOL_BATCHES, POOLED, Epoch, plan_epoch
from ..lengths.distribution import Lengths
from ..lengths.presets import PRESETS
from ..lengths.readers.reading import note_on_zeros, read_lengths
from ..support.errors import ColumnError
from ..support.formatting import aligned, percent

_ORDER = ("fixed", "random", POOLED, "sorted", "bucketed", "token-budget")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help=f"a file of sequence lengths, or one of {', '.join(PRESETS)}")
    parser.add_argument("--column", help="the column that holds the lengths: a name, or a position from 0")
    parser.add_argument(
        "--rate", type=float, metavar="N", help="positions a second, for a file of durations: 100 for 10 ms frames"
    )
    parser.add_argument("--batch-size", type=int, default=32, metavar="ROWS", help="rows in a batch (default: 32)")
    parser.add_argument("--max-length", type=int, metavar="N", help="cut longer rows to this length")
    parser.add_argument(
        "--max-tokens", type=int, metavar="N", help="the token budget (default: batch size times mean length)"
    )


def execute(args: argparse.Namespace) -> int:
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # Rows of length zero are printed below.
            lengths = read_lengths(args.file, args.column, args.rate)
        epochs = [plan_epoch(lengths, name, args.batch_size, args.max_length, args.max_tokens) for name in _ORDER]
    except ColumnError as error:
        flag = re.sub(r"\b(column|rate)=", r"--\1 ", error.way_out).replace(" .", ".").replace(" ,", ",")
        raise ColumnError(error.cause, flag, error.place) from None
    print("\n".join([*_description(lengths, epochs[0]), "", *_table(epochs)]))
    return 0


def _description(lengths: Lengths, epoch: Epoch) -> list[str]:
    source = ", ".join(filter(None, (lengths.name, lengths.column)))
    lines = [
        f"{source}: {lengths.count:,} rows, {lengths.total:,} positions",
        f"Lengths: shortest {lengths.shortest:,}, median {lengths.quantile(0.5):,}, mean {lengths.mean:,.1f}, "
        f"99th percentile {lengths.quantile(0.99):,}, longest {lengths.longest:,}",
    ]
    if lengths.zeros:
        lines.append(f"Zero-length rows are counted: {note_on_zeros(lengths)}")
    if epoch.truncated_rows:
        lines.append(
            f"Cutting at {epoch.lengths.longest:,} shortens {epoch.truncated_rows:,} rows "
            f"({percent(epoch.truncated_rows / lengths.count, 2)}) and loses {epoch.lost_positions:,} positions "
            f"({percent(epoch.lost_positions / lengths.total, 2)})."
        )
    return lines


def _table(epochs: list[Epoch]) -> list[str]:
    rows = [("Policy", "Padding", "Positions run", "Batches", "Basis")]
    rows += [
        (
            epoch.policy,
            f"{percent(epoch.padding_share, 2)}",
            f"{round(epoch.padded_positions):,}",
            f"{epoch.batch_count:,}",
            _basis(epoch),
        )
        for epoch in epochs
    ]
    return [f"At batch size {epochs[0].batch_size:,}:", *aligned(rows, "<>>><")]


def _basis(epoch: Epoch) -> str:
    setting = {
        "fixed": f"padded to {epoch.widths[0]:,}",
        POOLED: f"sorted in pools of {POOL_BATCHES} batches, {epoch.method}",
        "sorted": "the whole set sorted first",
        "token-budget": f"as bucketed, with max_tokens={epoch.max_tokens}",
    }
    return f"{epoch.basis}: {setting.get(epoch.policy, epoch.method)}"
