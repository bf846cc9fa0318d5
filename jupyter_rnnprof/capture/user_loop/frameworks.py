"""Finds the framework that is running the model, among the running frames."""

import inspect
from dataclasses import replace
from typing import Any

from ...results.loop import SeenLightning, SeenPipeline, SeenTrainer, UserLoop
from ...support.frames import frame_variables
from ..naming.variables import attributes_of
from .scope import Scope, is_a

_LIGHTNING = ("lightning", "pytorch_lightning")
_STAGES = {"fit": "val", "validate": "val", "test": "test", "predict": "predict"}
_LOADER_METHODS = ("get_train_dataloader", "get_eval_dataloader", "_get_train_sampler", "_get_eval_sampler")


def with_framework(loop: UserLoop, scope: Scope, dataset: Any, training: bool) -> UserLoop:
    """``dataset`` is that of the loader that fed the step, if one did."""
    for frame in scope.frames:
        package, name = str(frame.f_globals.get("__name__")).partition(".")[0], frame.f_code.co_name
        if package not in ("transformers", *_LIGHTNING):
            continue
        variables = frame_variables(frame)
        owner = variables.get("self")
        if is_a(owner, "Pipeline", "transformers"):
            tokenizer = scope.name_of(attributes_of(owner).get("tokenizer"))
            return replace(loop, pipeline=_pipeline(owner, scope, dataset), tokenizer=tokenizer)
        if is_a(owner, "Trainer", "transformers"):
            return replace(loop, trainer=_trainer(owner, scope))
        if is_a(owner, "Trainer", *_LIGHTNING) and name in _STAGES:
            stage = "train" if name == "fit" and training else _STAGES[name]
            return replace(loop, lightning=_lightning(variables, stage, scope))
    return loop


def is_tokenizer(value: Any) -> bool:
    return is_a(value, "PreTrainedTokenizerBase", "transformers")


def _trainer(trainer: Any, scope: Scope) -> SeenTrainer:
    args, collator = attributes_of(attributes_of(trainer).get("args")), attributes_of(trainer).get("data_collator")
    homes = (getattr(inspect.getattr_static(type(trainer), name, None), "__module__", "") for name in _LOADER_METHODS)
    return SeenTrainer(
        scope.name_of(trainer),
        max(1, int(args.get("gradient_accumulation_steps", 1))),
        "train_sampling_strategy" in args,
        type(collator).__module__.startswith("transformers.")
        and is_tokenizer(attributes_of(collator).get("tokenizer")),
        all(home == "transformers.trainer" for home in homes),
    )


def _lightning(variables: dict[str, Any], stage: str, scope: Scope) -> SeenLightning:
    """``variables`` are those of ``fit`` or its like."""
    module = variables.get("model")
    optimizes = attributes_of(module).get("_automatic_optimization") is not False
    seen = SeenLightning(scope.name_of(variables["self"]), scope.name_of(module), optimizes=optimizes)
    given = [variables.get(name) for name in ("datamodule", "train_dataloaders", "dataloaders")]
    owner = next((one for one in given if is_a(one, "LightningDataModule")), module)
    passed = variables.get(f"{stage}_dataloaders", variables.get("dataloaders"))
    if owner is None or (passed is not None and passed is not owner):
        return seen
    instance, cls = scope.name_of(owner), scope.name_of(type(owner))
    # A cell that makes its module anew still finds the method on the class.
    by_class = cls is not None and (instance is None or (instance.made_in is not None and cls.made_in is None))
    return replace(seen, hook=f"{stage}_dataloader", owner=cls if by_class else instance, owner_is_class=by_class)


def _pipeline(pipeline: Any, scope: Scope, dataset: Any) -> SeenPipeline:
    tokenizer = attributes_of(pipeline).get("tokenizer")
    special = attributes_of(tokenizer).get("_special_tokens_map", {})
    inputs = attributes_of(dataset).get("dataset", attributes_of(dataset).get("loader"))
    first = inputs[0] if type(inputs) is list and inputs else None
    reads_text = is_tokenizer(tokenizer) and not any(
        attributes_of(pipeline).get(name) is not None for name in ("feature_extractor", "image_processor")
    )
    side_suits = not is_a(pipeline, "TextGenerationPipeline") or attributes_of(tokenizer).get("padding_side") == "left"
    seen = SeenPipeline(
        scope.name_of(pipeline),
        from_dataset=is_a(inputs, "KeyDataset"),
        can_pad=not reads_text or (special.get("pad_token") is not None and side_suits),
        takes_tokenizer_options=is_a(pipeline, "TextClassificationPipeline"),
    )
    if reads_text and (type(first) is str or is_a(inputs, "KeyDataset")):
        return replace(seen, inputs="text")
    if reads_text and type(first) is dict and first.keys() == {"text", "text_pair"}:
        return replace(seen, inputs="pair")
    return replace(seen, inputs="chat") if reads_text and is_a(first, "Chat") else seen
