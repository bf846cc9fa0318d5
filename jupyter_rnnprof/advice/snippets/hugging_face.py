"""Code that changes the batches of Hugging Face's Trainer and pipelines."""

from ...lengths.batching import is_grouped
from ...results.loop import SeenLoader, SeenPipeline, SeenTrainer, UserLoop, Variable
from .loaders import measuring_rows, trimming_collator
from .pieces import TORCH, Snippet, block, lines, require
from .rebatching import SORTED, Rebatching, in_order_of, keeping_places, restoring

# For each kind of input: its type, and what gives its ids.
_INPUTS = {
    "text": ("str", "self.tokenizer(row)"),
    "pair": ("dict", "self.tokenizer(**row)"),
    "chat": ("list", "self.tokenizer.apply_chat_template(row, tokenize=True, return_dict=True)"),
}


def named(variable: Variable | None, name: str, code: list[str], imports: tuple[str, ...] = ()) -> Snippet:
    """``code`` calls the object by its variable, or by this name if it has none."""
    place = None if variable else f"Assign the {name} to the name {name}, and put this before it is used:"
    return Snippet("\n\n".join(code), (variable,), imports, place)


def trainer_name(trainer: SeenTrainer) -> str:
    return trainer.variable.path if trainer.variable else "trainer"


def of_trainer(loop: UserLoop, wanted: Rebatching, training: bool, has_both_phases: bool) -> Snippet:
    trainer, loader = loop.trainer, loop.loader
    assert trainer is not None
    require(loader is not None)
    assert loader is not None
    name, code, imports = trainer_name(trainer), [], []
    if wanted.resizes:
        stage = "train" if training else "eval"
        kept = f"{name}._train_batch_size = {name}.args.train_batch_size  # read when it was made" if training else None
        code.append(lines(f"{name}.args.per_device_{stage}_batch_size = {wanted.batch_size}", kept))
    if training and wanted.cut is not None:
        code += _cutting_for_training(loader, wanted, name)
    elif wanted.narrows:
        header = f"def trimming_collator(examples, collate={name}.data_collator):"
        code += [trimming_collator(loader, wanted, header), f"{name}.data_collator = trimming_collator"]
    if wanted.policy is not None:
        require(trainer.makes_loaders and loader.draws == "all" and loader.lengths)
        require(is_grouped(wanted.policy) if training else wanted.policy == SORTED)
        has_mask = loader.lengths is not None and loader.lengths.kind == "mask"  # So its rows are dicts.
        # The flag measures rows with any padding that they have, and would regroup the evaluation too.
        if training and trainer.pads_rows and has_mask and not (wanted.is_wide or has_both_phases):
            flag = 'train_sampling_strategy = "group_by_length"' if trainer.has_strategy else "group_by_length = True"
            in_order = f"{name}._get_eval_sampler = lambda rows: None  # else it would shuffle predict()'s rows too"
            code.append(lines(f"{name}.args.{flag}", in_order))
        else:
            code += _sampler(loop, wanted, name, training)
            imports += ["from transformers.trainer_pt_utils import LengthGroupedSampler"] if training else []
    if loader.has_workers and not training:
        code.append(f'vars({name}).pop("_eval_dataloaders", None)  # kept for persistent workers')
    code += [restoring()] if wanted.policy and not training else []
    imports += [TORCH] if any("torch." in each for each in code) else []
    return named(trainer.variable, "trainer", code, tuple(imports))


def _cutting_for_training(loader: SeenLoader, wanted: Rebatching, name: str) -> list[str]:
    """The collator serves evaluation too, so it is replaced only while the training loader is made."""
    function = block(
        f"def cut_train_dataloader(trainer={name}, as_written={name}.get_train_dataloader):",
        "collate = trainer.data_collator",
        "",
        trimming_collator(loader, wanted),
        "",
        "trainer.data_collator = trimmed",
        block("try:", "return as_written()"),
        block("finally:", "trainer.data_collator = collate  # evaluation keeps its whole rows"),
    )
    return [function, f"{name}.get_train_dataloader = cut_train_dataloader"]


def _sampler(loop: UserLoop, wanted: Rebatching, name: str, training: bool) -> list[str]:
    size = "trainer.args.train_batch_size * trainer.args.gradient_accumulation_steps"
    function = block(
        f"def sampler_by_length(rows=None, trainer={name}):",
        "rows = trainer.train_dataset if rows is None else rows" if training else None,
        "collate = trainer._get_collator_with_removed_columns(trainer.data_collator)",
        *measuring_rows(loop, wanted),
        *([f"size = {size}", "return LengthGroupedSampler(size, lengths=lengths)"] if training else []),
        *([] if training else [*keeping_places(in_order_of("lengths")), "return order"]),
    )
    why = "# This is group_by_length, given the lengths that the model sees." if training else None
    return [lines(why, function), f"{name}._get_{'train' if training else 'eval'}_sampler = sampler_by_length"]


def of_pipeline(pipeline: SeenPipeline, wanted: Rebatching) -> Snippet:
    """A subclass leaves the cell's call as it is, and the pipeline with all its attributes."""
    require(pipeline.inputs is not None and wanted.policy in (None, SORTED))
    require(not wanted.narrows or pipeline.takes_tokenizer_options)
    assert pipeline.inputs is not None
    name, (kind, ids) = pipeline.variable.path if pipeline.variable else "pipeline", _INPUTS[pipeline.inputs]
    options = {"batch_size": "self.new_batch_size"} if wanted.resizes else {}
    options |= {"padding": "False"} if wanted.trims else {}
    options |= {"truncation": "True", "max_length": str(wanted.cut)} if wanted.cut else {}
    body = [f"options.update({', '.join(f'{key}={value}' for key, value in options.items())})"] if options else []
    as_written = "return super().__call__(*args, **options)"
    if wanted.policy is None:
        body.append(as_written)
    else:
        many = "list | KeyDataset" if pipeline.from_dataset else "list"
        body += [
            f"rows = list(args[0]) if args and isinstance(args[0], {many}) else []",
            block(f"if len(rows) < 2 or not all(isinstance(row, {kind}) for row in rows):", as_written),
            f'lengths = [len({ids}["input_ids"]) for row in rows]',
            f"order = {in_order_of('lengths')}",
            "results = super().__call__([rows[index] for index in order], *args[1:], **options)",
            "return [result for _, result in sorted(zip(order, results))]  # in the inputs' own order",
        ]
    subclass = block(
        f"class FasterPipeline(type({name})):",
        f"new_batch_size = {wanted.batch_size}\n" if wanted.resizes else None,
        block("def __call__(self, *args, **options):", *body),
    )
    imports = ("from transformers.pipelines.pt_utils import KeyDataset",) if "KeyDataset" in subclass else ()
    return named(pipeline.variable, "pipeline", [subclass, f"{name}.__class__ = FasterPipeline"], imports)
