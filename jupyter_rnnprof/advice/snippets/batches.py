"""Chooses the code that forms other batches, by what feeds the cell's loop."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from ...lengths.batching import is_grouped
from ...predict.observed import Setting
from ...results.change import Change
from ...results.loop import UserLoop
from ...results.result import Result
from . import hugging_face, lists, loaders
from .measuring import cutting
from .pieces import TORCH, Snippet, block, inside, lines, require
from .rebatching import BUCKETED, DRAWN_SEED, DRAWN_SEED_IMPORTS, SORTED, TOKEN_BUDGET, Rebatching, is_left_padded


def pieces(result: Result, now: Setting, change: Change) -> Iterator[Snippet]:
    loop, wanted = result.loop, Rebatching.of(result, now, change)
    if result.one_width or loop.fixed_width:
        require(wanted.cut is None and not (wanted.trims and now.batching == "fixed"))
        wanted = replace(wanted, trims=False)
    if not (wanted.regroups or wanted.narrows):
        return
    require(wanted.policy in (None, SORTED, BUCKETED, TOKEN_BUDGET) or (is_grouped(wanted.policy) and loop.trainer))
    require(wanted.policy != TOKEN_BUDGET or wanted.max_tokens)
    require(not (wanted.regroups and loop.keeps_batches) and not (wanted.policy and _is_presorted(result)))
    if loop.fixed_steps:
        require(not wanted.max_tokens and wanted.batch_size >= _rows_now(result))
    if wanted.resizes or wanted.max_tokens:
        require(not loop.fixed_rows and _can_pad(loop, result))
    if loop.pipeline is not None and loop.slices is None:
        yield hugging_face.of_pipeline(loop.pipeline, wanted)
        return
    if wanted.for_inference and (loop.slices or loop.batch_list):  # Only sorting twice keeps the same order.
        require(wanted.policy in (None, SORTED))
    if loop.batch_list is not None and loop.batch_list.padded is not None:
        yield lists.of_padded_batches(loop.batch_list, loop.batch_list.padded, wanted)
        return
    loader = loop.loader if loop.pipeline is None else None
    if wanted.narrows and not (loader and loader.padded and loader.forks):
        if loop.padded:
            yield _cut_at_the_call(loop, wanted)
        elif wanted.cut is not None or now.batching == "fixed":
            require(not (loop.trainer or loop.pipeline))
            yield _cut_in_words(result, wanted)
        wanted = replace(wanted, trims=False, cut=None)
    if not (wanted.regroups or wanted.narrows):
        return
    if loop.trainer is not None:
        yield hugging_face.of_trainer(loop, wanted, result.training, result.other_phase is not None)
    elif loop.slices is not None:
        yield from lists.of_slices(loop, wanted, result.training)
    elif loop.batch_list is not None:
        yield lists.of_row_lists(loop, loop.batch_list, wanted)
    elif loader is not None and loader.is_plain and (loader.lengths or wanted.policy is None):
        yield loaders.of_loader(loop, wanted, now)
    else:
        require(loader is None or loader.draws != "other")
        yield _of_unknown_loop(wanted)


def _rows_now(result: Result) -> int:
    return max((len(batch.lengths) for batch in result.main_batches), default=0)


def _is_presorted(result: Result) -> bool:
    """Whether packing may rely on the data's own order. Batches that each sort their rows overlap in length."""
    rows = [batch.lengths for batch in result.main_batches]
    if not any(layer.packed for layer in result.layers) or any(a < b for one in rows for a, b in pairwise(one)):
        return False
    is_apart = [one[-1] >= other[0] or other[-1] >= one[0] for one, other in pairwise(rows)]
    return any(one[0] > one[-1] for one in rows) and 2 * sum(is_apart) >= len(is_apart)


def _can_pad(loop: UserLoop, result: Result) -> bool:
    """Code that has only met single rows may have no way to join several."""
    if loop.pipeline is not None:
        return loop.pipeline.can_pad
    is_single = all(len(batch.lengths) == 1 for batch in result.main_batches) and bool(result.main_batches)
    is_single |= loop.loader is not None and loop.loader.batch_size == 1
    return not is_single or (loop.trainer is not None and loop.trainer.pads_rows)


def _cut_at_the_call(loop: UserLoop, wanted: Rebatching) -> Snippet:
    code = lines(*cutting(loop.padded, "", wanted.trims, wanted.cut, "longest_row"))
    place = f"Put this in {inside(loop.caller)}, just above the line that calls the model:"
    return Snippet(code, imports=(TORCH,) if "torch." in code else (), place=place)


def _cut_in_words(result: Result, wanted: Rebatching) -> Snippet:
    """No part of the batch is known by name, and made-up names would not run."""
    end = "last" if is_left_padded(result) else "first"
    cut = f"keep only the {end} {wanted.cut:,} {result.unit} of each row" if wanted.cut else None
    trim = "pad each one only to its own longest row" if wanted.trims else None
    return Snippet("", place=f"Where the batches are made, {', and '.join(filter(None, [cut, trim]))}.")


def _of_unknown_loop(wanted: Rebatching) -> Snippet:
    """A function for the user to call, since nothing shows where their rows are."""
    size = wanted.batch_size
    if wanted.policy is None:
        return Snippet("", place=f"Where the batches are made, put {size:,} rows in each.")
    if wanted.policy == SORTED:
        body = [
            "rows = sorted(rows, key=length)",
            f"return [rows[start : start + {size}] for start in range(0, len(rows), {size})]",
        ]
    else:
        body = [
            "lengths = [length(row) for row in rows]",
            wanted.sampler("batches", "lengths", DRAWN_SEED),
            "return [[rows[index] for index in batch] for batch in batches]",
        ]
    place = "Where the batches are made, let this function choose the rows of each, and pad them as before:"
    if wanted.for_inference:
        place = f"{place[:-1]}. The results will come in that order, so put each label or index in its row:"
    else:
        place = f"{place[:-1]}. Each row must hold its own label:"
    imports = () if wanted.policy == SORTED else DRAWN_SEED_IMPORTS
    return Snippet(block("def grouped_by_length(rows, length=len):", *body), imports=imports, place=place)
