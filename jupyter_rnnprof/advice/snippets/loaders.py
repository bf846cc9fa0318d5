"""Code that gives a loop another DataLoader, be it the user's own loop or Lightning's.

Rows are measured by collating each alone, which suits any kind of row and takes one pass over the data set.
"""

from collections.abc import Iterable
from dataclasses import replace

from ...predict.observed import Setting
from ...results.loop import SeenLoader, UserLoop, Variable
from .measuring import cutting, length_alone, tokenizer_for
from .pieces import RP, TORCH, Snippet, block, call, lines, require
from .rebatching import BUCKETED, DRAWN_SEED, SORTED, Rebatching, in_order_of, keeping_places, restoring

_SETTINGS = ("num_workers", "pin_memory")
_WORKER_SETTINGS = ("worker_init_fn", "prefetch_factor", "persistent_workers", "timeout", "multiprocessing_context")
_TAKING_APART = {
    None: ("batch = collate(examples)", "return batch"),
    "plain": ("batch = list(collate(examples))", "return tuple(batch)"),
    "named": ("whole = collate(examples)\nbatch = list(whole)", "return whole._make(batch)"),
}
_RANK = ("rank=torch.distributed.get_rank()", "world_size=torch.distributed.get_world_size()")


def of_loader(loop: UserLoop, wanted: Rebatching, now: Setting) -> Snippet:
    loader = loop.loader
    assert loader is not None
    if wanted.policy is None and wanted.resizes and loader.batch_size is None:  # Only ours can be made again.
        require(loader.draws != "other" and loader.lengths)
        wanted = replace(wanted, policy=BUCKETED)
    trimming = [trimming_collator(loader, wanted), ""] if wanted.narrows else []
    rows = (
        "Subset(loader.dataset, sorted(map(int, loader.sampler)))"
        if _takes_subset(loader, wanted)
        else "loader.dataset"
    )
    body, batching = _regrouping(loop, loader, wanted)
    start = [f"rows, collate = {rows}, loader.collate_fn", *([""] if trimming else []), *trimming]
    piece = replaced(
        loop, [*start, *body], [*batching, f"collate_fn={'trimmed' if trimming else 'collate'}"], wanted.batch_size
    )
    tokenizer = loader.lengths and wanted.policy and tokenizer_for(loader.lengths, loop.tokenizer)
    imports = [line for line, use in ((RP, "rp."), (TORCH, "torch.")) if use in lines(*start, *body)]
    imports += ["from torch.utils.data import Subset"] if _takes_subset(loader, wanted) else []
    code = lines(piece.code, restoring() if wanted.policy and wanted.for_inference else None)
    return replace(piece, code=code, uses=(*piece.uses, tokenizer or None), imports=(*piece.imports, *imports))


def trimming_collator(loader: SeenLoader, wanted: Rebatching, header: str = "def trimmed(examples):") -> str:
    """It wraps ``collate``."""
    start, end = _TAKING_APART[loader.tuple_kind]
    return block(
        header,
        start,
        *cutting(loader.padded, "batch", wanted.trims, wanted.cut, "width"),
        end,
    )


def measuring_rows(loop: UserLoop, wanted: Rebatching) -> list[str]:
    """Lines that give ``lengths`` from ``rows`` and ``collate``, whatever kind of thing a row is."""
    source = loop.loader.lengths if loop.loader else None
    assert source is not None
    length = wanted.capped(length_alone(source, loop.tokenizer, wanted.is_wide))
    return [
        "alone = (collate([rows[index]]) for index in range(len(rows)))",
        f"lengths = [{length} for batch in alone]",
    ]


def replaced(loop: UserLoop, body: Iterable[str], arguments: Iterable[str], batch_size: int | None = None) -> Snippet:
    """Code that puts a loader of ``rows`` in the place of the one that ``body`` knows as ``loader``."""
    loader, lightning = loop.loader, loop.lightning
    assert loader is not None
    names = (*_SETTINGS, *(_WORKER_SETTINGS if loader.has_workers else ()))
    arguments = ["rows", *arguments, *(f"{name}=loader.{name}" for name in names)]
    if loader.size_is_read and arguments[1].startswith("batch_sampler"):
        kept = f'vars(new)["batch_size"] = {batch_size or "loader.batch_size"}  # the loop reads it'
        body = [*body, call("new = DataLoader", *arguments), kept, "return new"]
    else:
        body = [*body, call("return DataLoader", *arguments)]
    imports = ("from torch.utils.data import DataLoader",)
    if lightning is not None and lightning.hook is not None and lightning.owner is not None:
        hook, instance = f"{lightning.owner.path}.{lightning.hook}", "self" if lightning.owner_is_class else ""
        header = call(f"def new_{lightning.hook}", instance, f"as_written={hook}") + ":"
        code = lines(block(header, f"loader = as_written({instance})", *body), "", f"{hook} = new_{lightning.hook}")
        return Snippet(code, (lightning.owner,), imports)
    function = block("def rebuilt_loader(loader):", *body)
    if loader.variable is None:
        return Snippet(function, (), imports, "Run this, and wrap the loop's DataLoader(...) in rebuilt_loader(...):")
    return Snippet(
        lines(function, "", _assignment(loader.variable, loader.accelerator)),
        (loader.variable, loader.accelerator),
        imports,
    )


def _assignment(loader: Variable, accelerator: Variable | None) -> str:
    new = f"rebuilt_loader({loader.path})"
    return f"{loader.path} = {f'{accelerator.path}.prepare({new})' if accelerator else new}"


def _takes_subset(loader: SeenLoader, wanted: Rebatching) -> bool:
    return loader.draws == "subset" and wanted.policy is not None


def _regrouping(loop: UserLoop, loader: SeenLoader, wanted: Rebatching) -> tuple[list[str], list[str]]:
    """Lines, and then the new loader's arguments that say how to batch."""
    by_size = [f"batch_size={wanted.batch_size}", "drop_last=True" if loader.drop_last else ""]
    if wanted.policy is None:
        # accelerate keeps the sampler in the batch sampler, and gives its loader no batch size.
        sampler = "sampler=loader.batch_sampler.sampler"
        return [], [*by_size, sampler] if loader.batch_size else ["batch_sampler=loader.batch_sampler"]
    is_shared = loader.draws == "share"
    require(loader.draws != "other" and not (is_shared and (wanted.policy == SORTED or loop.lightning)))
    body = measuring_rows(loop, wanted)
    if wanted.for_inference:
        require(not (loader.drop_last or is_shared))
        if wanted.policy == SORTED:
            return [*body, *keeping_places(in_order_of("lengths"))], [*by_size, "sampler=order"]
        require(not loop.lightning)  # Its predict() makes the batch sampler anew.
        order = keeping_places("[index for batch in batches for index in batch]")
        return [*body, wanted.sampler("batches", "lengths"), *order], ["batch_sampler=list(batches)"]
    if wanted.policy == SORTED:
        require(not loader.drop_last)  # It would always be the longest rows that were left out.
        return body, [*by_size, f"sampler={in_order_of('lengths')}"]
    # Lightning counts an epoch's batches once, and a loader that drops its short batch may need all of one size.
    require(not wanted.max_tokens or not (loop.lightning or loader.drop_last))
    is_remade = loader.variable is None or loader.variable.made_in is not None
    seed = _RANK if is_shared else [DRAWN_SEED] if is_remade and not loop.lightning else []
    body.append(wanted.sampler("batches", "lengths", "reshuffle=True", by_size[1], *seed))
    if is_shared:
        body.append("# It counts the epochs itself, so drop any call of the old sampler's set_epoch.")
    return body, ["batch_sampler=batches"]
