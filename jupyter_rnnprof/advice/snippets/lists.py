"""Code for a loop with no DataLoader: one that slices lists of rows, or goes through a list of batches."""

from collections.abc import Iterator
from dataclasses import replace

from ...results.loop import CELL, PaddedGroup, SeenBatchList, SeenSlices, UserLoop
from .measuring import lengths_list, lengths_tensor, number, tokenizer_for
from .pieces import RP, TORCH, Snippet, block, call, inside, lines, require
from .rebatching import DRAWN_SEED, DRAWN_SEED_IMPORTS, SORTED, Rebatching, in_order_of, restoring

_LONGEST_FIRST = "groups = [sorted(group, key=lambda index: -lengths[index]) for group in groups]"


def of_slices(loop: UserLoop, wanted: Rebatching, training: bool) -> Iterator[Snippet]:
    """The rows are put in an order in which the loop's own slices are the batches that are wanted."""
    slices = loop.slices
    assert slices is not None
    require(not wanted.max_tokens and not (wanted.resizes and loop.pipeline))
    size = slices.size
    if wanted.resizes and size is not None and size.made_in is None:
        yield Snippet(f"{size.path} = {wanted.batch_size}")
    elif wanted.resizes:
        what = f"set {size.path} to" if size else f"make each slice of the loop over {slices.counter}"
        yield Snippet("", place=f"In {inside(slices.function)}, {what} {wanted.batch_size}{'' if size else ' rows'}.")
    if wanted.policy is None:
        return
    tokenizer = tokenizer_for(slices.lengths, loop.tokenizer)
    measuring = [f"real_lengths = {lengths_list(slices.lengths, tokenizer)}"]
    if slices.through is not None:
        measuring.append(f"real_lengths = [real_lengths[index] for index in {slices.through}]")
    imports = (TORCH,) if "torch." in measuring[0] else ()
    above = f"Put this in {inside(slices.function)}, just above the loop over {slices.counter}:"
    if wanted.policy != SORTED:
        order = [
            wanted.sampler("row_groups", "real_lengths", DRAWN_SEED),
            "new_order = [index for group in sorted(row_groups, key=len, reverse=True) for index in group]",
        ]
        yield Snippet(lines(*measuring, *order, *_reordering(slices, True)), (), DRAWN_SEED_IMPORTS, above)
        return
    # A loop that trains may shuffle first.
    in_cell = training or any(one and one.made_in is not None for one in (*slices.variables, tokenizer))
    code = lines(
        *measuring,
        f"new_order = {in_order_of('real_lengths')}",
        block(
            "if new_order != sorted(new_order):",
            *_reordering(slices, in_cell),
            f"old_places = {in_order_of('new_order')}",
        ),
        None if training else restoring(slices.results or "results"),
    )
    yield Snippet(code, (), imports, above if in_cell else None)


def _reordering(slices: SeenSlices, at_the_loop: bool) -> Iterator[str]:
    for variable, kind in zip(slices.variables, slices.kinds, strict=True):
        name = variable.path
        # Assigned in a function, a variable of the notebook would become a local one that has no value.
        in_place = at_the_loop and name.isidentifier() and slices.function not in (CELL, variable.made_in)
        require(not in_place or kind in ("list", "array"))
        indexed = {
            "array": f"{name}[new_order]",
            "table": f"{name}.iloc[new_order]",
            "data set": f"{name}.select(new_order)",
        }
        yield f"{name}{'[:]' if in_place else ''} = {indexed.get(kind, f'[{name}[index] for index in new_order]')}"


def of_row_lists(loop: UserLoop, seen: SeenBatchList, wanted: Rebatching) -> Snippet:
    """For batches that are lists of rows."""
    tokenizer, path = tokenizer_for(seen.lengths, loop.tokenizer), seen.variable.path
    function = block(
        "def regrouped(batches):",
        "rows = [row for batch in batches for row in batch]",
        f"lengths = {lengths_list(replace(seen.lengths, path='rows'), tokenizer)}" if wanted.policy else None,
        *_grouping(wanted),
        "return [[rows[index] for index in group] for group in groups]",
    )
    code = lines(function, "", *_regrouping(path, wanted))
    return Snippet(code, (seen.variable, tokenizer), (RP,) if "rp." in function else ())


def _grouping(wanted: Rebatching, longest_first: bool = False) -> list[str]:
    """Lines that give ``groups`` of indices into ``rows``."""
    if wanted.policy not in (None, SORTED):
        return [wanted.sampler("groups", "lengths"), *[_LONGEST_FIRST] * longest_first]
    order, size = in_order_of("lengths") if wanted.policy else "range(len(rows))", wanted.batch_size
    code = [f"order = {order}", f"groups = [order[start : start + {size}] for start in range(0, len(rows), {size})]"]
    if wanted.policy and longest_first:
        code.append(_LONGEST_FIRST)
    if wanted.policy and wanted.for_inference:
        places = block("if order != sorted(order):", f"old_places = {in_order_of('order')}")
        code += ["global old_places", "order = [index for group in groups for index in group]", places]
    return code


def _regrouping(path: str, wanted: Rebatching) -> list[str]:
    return [f"{path} = regrouped({path})", *([restoring()] if wanted.policy and wanted.for_inference else [])]


def of_padded_batches(seen: SeenBatchList, padded: PaddedGroup, wanted: Rebatching) -> Snippet:
    """The batches are taken apart, and their rows are padded again."""
    source, path = seen.lengths, seen.variable.path
    parts = {key: _joining(seen, padded, key) for key in seen.fills}
    if "" in parts:
        batch = f"return {parts['']}"
    elif all(key.startswith('["') for key in parts):
        batch = lines(
            block("parts = {", *(f"{key[1:-1]}: {part}," for key, part in parts.items())),
            "}",
            "return type(batches[0])(parts)",
        )
    else:
        batch = lines(block("return (", *(f"{part}," for part in parts.values())), ")")
    function = block(
        "def regrouped(batches):",
        block("def padded(group):", batch),
        "",
        block(
            "rows = [",
            f"(batch, row, {wanted.capped('int(length)')})",
            "for batch in batches",
            f"for row, length in enumerate({lengths_tensor(source, 'batch')})",
        ),
        "]",
        "lengths = [length for _, _, length in rows]" if wanted.policy else None,
        *_grouping(wanted, longest_first=True),
        "return [padded([rows[index] for index in group]) for group in groups]",
    )
    require(wanted.policy or not wanted.is_wide or wanted.trims)  # It would trim what was to stay as wide.
    imports = [line for line, use in ((RP, "rp."), (TORCH, "torch.")) if use in function]
    code = lines(function, "", *_regrouping(path, wanted))
    return Snippet(code, (seen.variable,), (*imports, "from torch.nn.utils.rnn import pad_sequence"))


def _joining(seen: SeenBatchList, padded: PaddedGroup, key: str) -> str:
    """The expression for one part of the batch of ``group``."""
    fill, is_left = seen.fills[key], padded.lengths.side == "left"
    if key in padded.counts:
        return f"batches[0]{key}.new_tensor([length for _, _, length in group])"
    if fill is None:
        return f"torch.stack([batch{key}[row] for batch, row, _ in group])"
    kept, batch_first = "-length:" if is_left else ":length", padded.tensors[key] == 1
    rows = f"[batch{key}[{f'row, {kept}' if batch_first else f'{kept}, row'}] for batch, row, length in group]"
    return call("pad_sequence", rows, str(batch_first), number(fill), '"left"' if is_left else None)
