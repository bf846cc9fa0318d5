"""Puts another ``forward`` on one model, above whichever it has.

It goes on the instance and the class stays as it was, since frameworks look models up by their class.
"""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from torch import nn

BENEATH = "_rnnprof_forward"  # The instance's own earlier ``forward``, such as a framework's wrapper, or None.
UNPADDER = "_rnnprof_unpadder"  # What is called in its place. With None, calls pass through.


def forward_beneath(model: nn.Module) -> Callable[..., Any]:
    """The ``forward`` that a model would have without ``unpad``."""
    if BENEATH not in vars(model):
        return model.forward
    return vars(model)[BENEATH] or partial(type(model).forward, model)


@cache
def forward_for(kind: Any) -> Callable[..., Any]:
    """``Trainer`` and ``generate`` read the signature, to choose the arguments that they pass."""

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if (unpadder := vars(self).get(UNPADDER)) is None:
            return forward_beneath(self)(*args, **kwargs)
        return unpadder.call(self, args, kwargs)

    # With ``__wrapped__``, code that takes its own wrapper off again would take this one too.
    vars(forward)["__signature__"], forward.__doc__ = inspect.signature(kind.forward), kind.forward.__doc__
    return forward
