"""Code that makes a fused layer for each RNN cell that runs in a loop."""

import re

from ...results.cell_fusion import LoopedCell
from ...results.result import Result
from ...support.formatting import listed
from .layer_paths import variable_of
from .pieces import TORCH, Snippet, call, comment, lines, require

_SHARING = """\
def with_weights_of(cell, layer):
    for name, weight in cell.named_parameters():
        setattr(layer, f"{name}_l0", weight)
    layer.flatten_parameters()
    return layer
"""


def fused_layers(result: Result) -> Snippet:
    """They are no part of the model, so its checkpoints and its optimiser stay as they are."""
    cells = result.cell_fusion.cells if result.cell_fusion else ()
    found = list(filter(None, (variable_of(result, cell.name) for cell in cells)))
    require(cells and len(found) == len(cells))
    names = [_name(cell.name, with_model=len({variable for _, variable in found}) > 1) for cell in cells]
    made = (
        f"{name} = {call('with_weights_of', path, _layer(cell))}"
        for name, (path, _), cell in zip(names, found, cells, strict=True)
    )
    first = cells[0]
    axes, state = "batch, time" if first.batch_first else "time, batch", "(h, c)" if first.mode == "LSTM" else "h"
    use = (
        f"In place of the loop over {listed([cell.name for cell in cells], len(cells))}, call "
        f"{'each' if cells[1:] else 'it'} once on the whole sequence x, as ({axes}, features). "
        "For a loop that runs backwards, flip x and the outputs. A first state goes after x, with a leading axis of 1."
    )
    code = lines(_SHARING, *made, comment(use), f"# outputs, {state} = {names[0]}(x)")
    return Snippet(code, tuple(variable for _, variable in found), (TORCH,))


def _name(layer: str, with_model: bool) -> str:
    return "fused_" + re.sub(r"\W", "_", layer if with_model else layer.split(".", 1)[-1], flags=re.ASCII)


def _layer(cell: LoopedCell) -> str:
    """On the meta device, it draws no random numbers."""
    settings = [
        str(cell.input_size),
        str(cell.hidden_size),
        *(['nonlinearity="relu"'] if cell.mode == "RNN_RELU" else []),
        *([] if cell.bias else ["bias=False"]),
        *(["batch_first=True"] if cell.batch_first else []),
        'device="meta"',
    ]
    return f"torch.nn.{cell.mode.partition('_')[0]}({', '.join(settings)})"
