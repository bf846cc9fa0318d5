"""The expression by which the user's code reaches a layer."""

import keyword

from ...results.loop import Variable
from ...results.result import Result


def is_within(layer: str, holder: str) -> bool:
    return layer == holder or layer.startswith(f"{holder}.")


def path_from(start: str, holder: str, layer: str) -> str:
    """``start`` is an expression for ``holder``, which the layer is within."""
    inner = layer.removeprefix(holder).removeprefix(".")
    if all(part.isidentifier() and not keyword.iskeyword(part) for part in inner.split(".")):
        return f"{start}.{inner}"
    return f'{start}.get_submodule("{inner}")' if inner else start


def holder_of(result: Result, layer: str) -> tuple[str, Variable] | None:
    """The outermost model with a variable that the layer is within, by its own name as a layer."""
    models = result.loop.models or _guessed(result)
    holders = [(name, variable) for name, variable in models.items() if is_within(layer, name)]
    return min(holders, key=lambda holder: (holder[1].made_in is not None, len(holder[0])), default=None)


def variable_of(result: Result, layer: str) -> tuple[str, Variable] | None:
    """The layer's expression, and the variable that it begins with."""
    found = holder_of(result, layer)
    return found and (path_from(found[1].path, found[0], layer), found[1])


def _guessed(result: Result) -> dict[str, Variable]:
    """A profile of format version 1 has only the layers' names, which begin with a variable or else with a class."""
    roots = {layer.name.partition(".")[0] for layer in result.layers}
    return {root: Variable(root) for root in roots if root.isidentifier() and root[0].islower()}
