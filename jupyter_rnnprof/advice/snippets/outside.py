"""Code for the options that save time outside the model."""

from collections.abc import Callable

from ...results.loop import UserLoop
from .hugging_face import named, trainer_name
from .loaders import replaced
from .pieces import Snippet, block, lines, require

_ACCUMULATED = 4  # Batches for each update.
_TRACE = """\
with cProfile.Profile() as trace:
    ...  # the loop goes here
pstats.Stats(trace).sort_stats("tottime").print_stats(10)"""


def _preloaded(loop: UserLoop) -> Snippet:
    loader = loop.loader
    if loader is None:
        return Snippet("", place="Before the loop, read the data set's rows into a list, and load from that.")
    require(loader.draws != "other" and loader.is_plain and loop.pipeline is None)
    if loop.trainer is not None:
        rows = f"{trainer_name(loop.trainer)}.train_dataset"
        loading = block(f"if {rows} is not None:", f"{rows} = [{rows}[index] for index in range(len({rows}))]")
        return named(loop.trainer.variable, "trainer", [loading])
    batching = ["batch_sampler=loader.batch_sampler"]
    if loader.batch_size is not None:
        batching = [
            f"batch_size={loader.batch_size}",
            "sampler=loader.batch_sampler.sampler",
            f"drop_last={loader.drop_last}",
        ]
    body = ["rows = [loader.dataset[index] for index in range(len(loader.dataset))]"]
    return replaced(loop, body, [*batching, "collate_fn=loader.collate_fn"])


def _fusing(optimizer: str) -> str:
    """In place, so that it keeps its state and its scheduler."""
    return lines(
        block(f"for param_group in {optimizer}.param_groups:", "param_group.update(fused=True, foreach=None)"),
        f"{optimizer}.load_state_dict({optimizer}.state_dict())  # moves its step counts to the weights' device",
    )


def _fused(loop: UserLoop) -> Snippet:
    require(loop.can_fuse)
    if loop.trainer is not None:
        name = trainer_name(loop.trainer)
        made = block(f"if {name}.optimizer is not None:", _fusing(f"{name}.optimizer"))
        setting = block(f'if {name}.args.optim == "adamw_torch":', f'{name}.args.optim = "adamw_torch_fused"')
        return named(loop.trainer.variable, "trainer", [lines(setting, made)])
    if loop.lightning is not None and (module := loop.lightning.module) is not None:
        hook = block(
            f"def fuse_optimizers(module={module.path}, as_written={module.path}.on_train_start):",
            block("for optimizer in module.trainer.optimizers:", _fusing("optimizer")),
            "as_written()",
        )
        return Snippet(lines(hook, "", f"{module.path}.on_train_start = fuse_optimizers"), (module,))
    if loop.optimizer is None or loop.lightning is not None:
        return Snippet("", place="Where each optimiser is made, pass fused=True.")
    return Snippet(_fusing(loop.optimizer.path), (loop.optimizer,))


def _accumulated(loop: UserLoop) -> Snippet:
    if loop.trainer is not None:
        steps = f"gradient_accumulation_steps = {_ACCUMULATED * loop.trainer.accumulation}"
        return named(loop.trainer.variable, "trainer", [f"{trainer_name(loop.trainer)}.args.{steps}"])
    if loop.lightning is not None:
        require(loop.lightning.optimizes)
        trainer = loop.lightning.variable
        return named(
            trainer, "trainer", [f"{trainer.path if trainer else 'trainer'}.accumulate_grad_batches = {_ACCUMULATED}"]
        )
    if loop.optimizer is None:
        return Snippet("", place=f"In the loop, step and zero each optimiser only once in {_ACCUMULATED} batches.")
    name = loop.optimizer.path
    code = lines(
        f'{name}.batches = getattr({name}, "batches", 0) + 1',
        block(f"if {name}.batches % {_ACCUMULATED} == 0:", f"{name}.step()", f"{name}.zero_grad()"),
    )
    return Snippet(code, place=f"Put this in the place of {name}.step(), and remove the loop's own zero_grad():")


def _traced(loop: UserLoop) -> Snippet:
    return Snippet(_TRACE, imports=("import cProfile", "import pstats"))


WRITERS: dict[str, Callable[[UserLoop], Snippet]] = {
    "loader": _preloaded,
    "optimizer": _fused,
    "accumulate": _accumulated,
    "outside": _traced,
}
