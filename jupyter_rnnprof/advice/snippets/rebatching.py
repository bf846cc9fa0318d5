"""What a change asks of the batches, in the terms that each kind of loop writes its code from."""

from dataclasses import dataclass

from ...predict.observed import Setting
from ...results.change import Change
from ...results.result import Result
from .pieces import RP, TORCH, call, comment, lines

SORTED, BUCKETED, TOKEN_BUDGET = "sorted", "bucketed", "token-budget"


@dataclass(frozen=True)
class Rebatching:
    policy: str | None  # None keeps the rows' order.
    batch_size: int
    resizes: bool
    max_tokens: int | None
    is_wide: bool  # The batches are now padded beyond their longest rows.
    trims: bool
    cut: int | None
    for_inference: bool  # The results matter, so the new order must be fixed and known.

    @classmethod
    def of(cls, result: Result, now: Setting, change: Change) -> "Rebatching":
        loader, policy = result.loop.loader, None if change.batching == "random" else change.batching
        size = (loader and loader.batch_size) or now.batch_size
        if change.batching is None and change.max_tokens:
            policy = TOKEN_BUDGET
        is_wide = now.batching == "fixed" or any(one.width > max(one.lengths) for one in result.main_batches)
        return cls(
            policy,
            change.batch_size or size,
            change.batch_size not in (None, loader and loader.batch_size),  # ``now`` may only have a default.
            (change.max_tokens or now.max_tokens) if policy == TOKEN_BUDGET else None,
            is_wide,
            is_wide and change.batching is not None,
            change.max_length,
            not result.training,
        )

    @property
    def regroups(self) -> bool:
        return self.policy is not None or self.resizes

    @property
    def narrows(self) -> bool:
        return self.trims or self.cut is not None

    def capped(self, length: str) -> str:
        """The expression for a row's length, once it is cut."""
        return length if self.cut is None else f"min({length}, {self.cut})"

    def sampler(self, target: str, lengths: str, *settings: str | None) -> str:
        # A row that the cell did not reach may be longer than the budget.
        size = f"max_tokens=max({self.max_tokens}, *{lengths})" if self.max_tokens else f"batch_size={self.batch_size}"
        return call(f"{target} = rp.BucketBatchSampler", lengths, size, *settings)


# For a sampler that may be made again each epoch. It follows the user's own seed.
DRAWN_SEED, DRAWN_SEED_IMPORTS = "seed=int(torch.randint(2**31, ()))", (RP, TORCH)


def in_order_of(lengths: str) -> str:
    return f"sorted(range(len({lengths})), key={lengths}.__getitem__)"


def restoring(results: str = "results") -> str:
    """The comment that ends code which sets ``old_places``."""
    return lines(
        comment("The results will come in a new order. With one for each row, this gives the data's own order again:"),
        f"# [{results}[place] for place in old_places]",
    )


def keeping_places(order: str) -> list[str]:
    """Lines for a function, in which ``order`` gives the rows' indices in their new order."""
    return ["global old_places", f"order = {order}", f"old_places = {in_order_of('order')}"]


def is_left_padded(result: Result) -> bool:
    return any(batch.side == "left" for batch in result.batches)
