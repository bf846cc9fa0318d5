"""The user's code around the model: the names and the few numbers that it takes to write code for their cell."""

import re
from dataclasses import dataclass, field
from typing import Literal

from .batch import Side

# A tensor counts as an array. Tables are those of pandas, and data sets those of Hugging Face.
SlicedKind = Literal["list", "tuple", "array", "table", "data set"]
CELL = ""  # As ``Variable.made_in``.


def root_of(path: str) -> str:
    """The name that a path such as "enc['input_ids']" begins with."""
    return re.split(r"[.\[]", path)[0]


@dataclass(frozen=True, slots=True)
class Variable:
    """How the user's code reaches an object."""

    path: str  # Such as "loader", "pipe.model" or "loaders['train']".
    made_in: str | None = None  # The function that it is local to, or ``CELL``. None if an earlier cell made it.


@dataclass(frozen=True, slots=True)
class LengthsSource:
    """A part of a batch that tells each row's length."""

    path: str  # A variable with any keys after it, or the keys alone: "enc['input_ids']", "[1]".
    # The last four are lists of rows: to measure by len, in words, or by the tokenizer, whole or split into words.
    kind: Literal["lengths", "mask", "padding", "packed sequence", "rows", "words", "text", "split text"]
    axes: tuple[int, int] = (0, 1)  # Rows, positions.
    dims: int = 2
    fill: float = 0.0  # What a mask or a padded tensor holds at padding.
    side: Side = "right"
    item: str = ""  # The keys that lead from a row to its sequence.
    is_tensor: bool = True


@dataclass(frozen=True, slots=True)
class PaddedGroup:
    """The parts of a batch that share one sequence's width."""

    lengths: LengthsSource
    tensors: dict[str, int]  # Each one's axis of positions, by its path.
    counts: tuple[str, ...] = ()  # The paths of those that hold the lengths.


@dataclass(frozen=True, slots=True)
class SeenLoader:
    """The DataLoader that fed the steps, whoever made it."""

    variable: Variable | None = None
    # Which rows a pass has: all of the data set's, some, this rank's share, or those of a sampler that is not known.
    draws: Literal["all", "subset", "share", "other"] = "other"
    batch_size: int | None = None  # None if it was given a batch sampler.
    drop_last: bool = False
    in_order: bool = False  # Every pass has the rows in the same order.
    has_workers: bool = False
    forks: bool = True  # Else its workers could not be given a function that a cell defines.
    is_plain: bool = True  # It is no subclass, so a DataLoader can take its place.
    accelerator: Variable | None = None  # The one that prepared it.
    tuple_kind: Literal["plain", "named"] | None = None  # If its batches are tuples.
    size_is_read: bool = False  # The user's code reads its ``batch_size``.
    lengths: LengthsSource | None = None  # In one of its batches.
    padded: tuple[PaddedGroup, ...] = ()  # Likewise. Empty unless its batches can be cut.


@dataclass(frozen=True, slots=True)
class SeenSlices:
    """A loop that takes each batch as a slice of some lists or tensors."""

    counter: str  # The loop's variable.
    variables: tuple[Variable, ...]
    kinds: tuple[SlicedKind, ...]  # Of those.
    lengths: LengthsSource
    through: str | None = None  # The sliced variable that holds indices into the source of the lengths.
    size: Variable | None = None  # Holds the batch size.
    results: str | None = None  # The list that the loop extends.
    function: str = CELL  # The one that the loop stands in.


@dataclass(frozen=True, slots=True)
class SeenBatchList:
    """A list of batches that were made beforehand: each a list of rows, or else padded."""

    variable: Variable
    lengths: LengthsSource
    padded: PaddedGroup | None = None
    fills: dict[str, float | None] = field(default_factory=dict)  # By each part's key. None if it has no positions.


@dataclass(frozen=True, slots=True)
class SeenTrainer:
    """Hugging Face's Trainer."""

    variable: Variable | None
    accumulation: int = 1
    has_strategy: bool = True  # Its arguments have ``train_sampling_strategy``, where version 4 has a flag.
    pads_rows: bool = False  # Its collator is a stock one that pads rows of ids.
    makes_loaders: bool = True  # No subclass does so in another way.


@dataclass(frozen=True, slots=True)
class SeenLightning:
    """Lightning's Trainer."""

    variable: Variable | None
    module: Variable | None
    hook: str | None = None  # Such as "train_dataloader". None if the loader was passed in.
    owner: Variable | None = None  # The module or the data module that has the hook, or else its class.
    owner_is_class: bool = False
    optimizes: bool = True  # The module leaves that to Lightning.


@dataclass(frozen=True, slots=True)
class SeenPipeline:
    """A Hugging Face pipeline."""

    variable: Variable | None
    inputs: Literal["text", "pair", "chat"] | None = None  # What it was given many of at once.
    from_dataset: bool = False
    can_pad: bool = True
    takes_tokenizer_options: bool = False


@dataclass(frozen=True, slots=True)
class RecurrentInput:
    """Where the lengths of a recurrent layer's dense input can be read before the layer runs."""

    lengths: LengthsSource  # Its path begins with an argument's name, or else with a variable of the notebook.
    module: str | None = None  # The layer that takes that argument.
    position: int | None = None  # The argument's, if it can be passed so.


@dataclass(frozen=True, slots=True)
class UserLoop:
    """What was seen of it, in the main mode. None is unknown."""

    dataset_rows: int | None = None  # In one pass of the loader that fed the main mode, on this rank.
    unstepped: tuple[str, ...] = ()  # The outermost layers whose weights got gradients that no optimiser uses.
    models: dict[str, Variable] = field(default_factory=dict)  # By the layer's name.
    optimizer: Variable | None = None
    can_fuse: bool = True  # False if the optimiser has sparse gradients, or other weights than real floats.
    tokenizer: Variable | None = None
    loader: SeenLoader | None = None
    slices: SeenSlices | None = None
    batch_list: SeenBatchList | None = None
    trainer: SeenTrainer | None = None
    lightning: SeenLightning | None = None
    pipeline: SeenPipeline | None = None
    padded: tuple[PaddedGroup, ...] = ()  # Among the variables at the call of the model. Empty unless they can be cut.
    caller: str = CELL  # The function that makes that call.
    recurrent: dict[str, RecurrentInput] = field(default_factory=dict)  # By the layer's name.
    fixed_rows: bool = False  # The loop builds something for just so many rows.
    fixed_width: bool = False
    keeps_batches: bool = False  # It carries a state from batch to batch, or pairs a loader's rows with something else.
    fixed_steps: bool = False  # A scheduler raises if it is stepped more often than it was made for.
    makes_graph: bool | None = None  # Some call returned a tensor that requires a gradient.
    validates_in_eval: bool = False  # The steps without a backward, and only those, had their model in eval mode.
