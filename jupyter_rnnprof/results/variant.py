"""The variants in which a model can run."""

from enum import StrEnum
from typing import Any

from ..support.errors import InputError


class Variant(StrEnum):
    """A member's value is the name that users give as ``way=``, and that results store and hand out as plain text.

    Checks, sliders, charts and the verdict follow this list. mypy names the two places that say what a new member does:
    ``LayerCopy.run``, and ``snippets.models``. All but the last are those of the recurrent layers.
    """

    option: str  # The name of the verdict's option that changes to it.
    advice: str  # That option's part of a title.

    PACKED = "packed", "pack", "pack the sequences"
    DENSE = "dense", "unpack", "run dense, without packing"
    ACCELERATED = "accelerated", "accelerate", "use rp.accelerate"
    UNPADDED = "unpadded", "unpad", "use rp.unpad"

    def __new__(cls, value: str, option: str = "", advice: str = "") -> "Variant":
        member = str.__new__(cls, value)
        member._value_, member.option, member.advice = value, option, advice
        return member

    @classmethod
    def named(cls, name: Any) -> "Variant":
        if name not in list(cls):
            raise InputError(f"way is {name!r}. Choose one of {', '.join(cls)}, or None for the model as written.")
        return cls(name)

    @classmethod
    def of(cls, packed: bool, accelerated: bool) -> "Variant":
        """That of a layer, by its input and its kernel."""
        return cls.DENSE if not packed else cls.ACCELERATED if accelerated else cls.PACKED

    @property
    def skips_padding(self) -> bool:
        """Whether the recurrent layers are packed. Those variants give the same results as each other."""
        return self in (Variant.PACKED, Variant.ACCELERATED)


STOCK_VARIANTS = (Variant.PACKED, Variant.DENSE)  # torch's own, which every comparison of layers has.
LAYER_VARIANTS = (*STOCK_VARIANTS, Variant.ACCELERATED)
