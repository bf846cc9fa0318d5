"""Code that changes how the model runs: its variant, its gradients and its threads."""

from collections.abc import Iterator, Sequence
from typing import assert_never

from ...predict.observed import padded_variant, written_variant
from ...results.change import Change
from ...results.loop import Variable
from ...results.result import Result
from ...results.variant import Variant
from . import packing
from .fused_cells import fused_layers
from .layer_paths import holder_of, variable_of
from .pieces import ONCE, RP, TORCH, Snippet, block, in_reruns, lines, require

_GRADIENT_HOOKS = """\
def stop_gradients(module, args):
    module.had_gradients = torch.is_grad_enabled()
    torch.set_grad_enabled(module.had_gradients and module.training)

def restore_gradients(module, args, output):
    torch.set_grad_enabled(module.had_gradients)"""


def pieces(result: Result, change: Change) -> Iterator[Snippet]:
    if change.variant is not None:
        yield from _variant(result, change.variant)
    if change.fused_cells:
        yield fused_layers(result)
    if change.no_grad:
        yield _without_gradients(result)
    if change.frozen:
        found = [variable_of(result, layer) for layer in change.frozen]
        require(all(found))
        code = (f"{one[0]}.requires_grad_(False).zero_grad()" for one in found if one)
        yield Snippet(lines(*code), tuple(one[1] for one in found if one))
    if change.threads is not None:
        yield Snippet(f"torch.set_num_threads({change.threads})", imports=(TORCH,))


def _variant(result: Result, wanted: Variant) -> Iterator[Snippet]:
    """From the one that the cell ran."""
    written = padded_variant(result) or Variant.DENSE
    if written_variant(result) is wanted:
        return
    if result.unpadded or wanted is Variant.UNPADDED:
        undo = ", undo=True" if result.unpadded else ""
        yield _passed_to("rp.unpad", undo, [variable_of(result, model) for model in _called_models(result)[:1]])
    holders = [holder_of(result, layer.name) for layer in result.layers if layer.recurrent]
    roots = list(dict.fromkeys(holder and (holder[1].path, holder[1]) for holder in holders))
    if wanted is Variant.UNPADDED:
        return
    if wanted is Variant.DENSE:
        if written.skips_padding:
            yield packing.unpacked(result)
    elif wanted is Variant.PACKED or wanted is Variant.ACCELERATED:
        require(roots)
        if not written.skips_padding:
            yield packing.packed(result)
        if (wanted is Variant.ACCELERATED) != (written is Variant.ACCELERATED):
            yield _passed_to("rp.accelerate", "" if wanted is Variant.ACCELERATED else ", undo=True", roots)
    else:
        assert_never(wanted)


def _passed_to(function: str, more: str, models: Sequence[tuple[str, Variable] | None]) -> Snippet:
    """The semicolon keeps a notebook from printing the model that is returned."""
    if not models or not all(models):
        return Snippet("", place=f"Where the model is made, pass it to jupyter_rnnprof's {function[3:]}(...{more}).")
    found = list(filter(None, models))
    return Snippet(lines(*(f"{function}({path}{more});" for path, _ in found)), tuple(one for _, one in found), (RP,))


def _called_models(result: Result) -> list[str]:
    """The layers that the user's code calls itself, the costliest first."""
    called = {each.model for each in result.evidence}
    layers = [layer for layer in result.layers if layer.name in called] or list(result.layers)
    return [layer.name for layer in sorted(layers, key=lambda layer: -layer.total_macs)]


def _without_gradients(result: Result) -> Snippet:
    """``torch.no_grad()`` would have to go around the loop, which no other cell can do."""
    require(result.loop.makes_graph is not False)
    if not result.backward.macs:
        holders = dict.fromkeys(holder_of(result, layer.name) for layer in result.layers if layer.parameters)
        if not holders or not all(holders):
            return Snippet("", place="Put the loop in a block that begins: with torch.no_grad():")
        variables = tuple(holder[1] for holder in holders if holder)
        why = "# As under torch.no_grad(). Before training again, call requires_grad_(True)."
        return Snippet(lines(why, *(f"{one.path}.requires_grad_(False);" for one in variables)), variables)
    found = [variable_of(result, model) for model in _called_models(result)]
    if not (result.loop.validates_in_eval and found and all(found)):
        return Snippet("", place="Put the loop that has no backward in a block that begins: with torch.no_grad():")
    hooks = (
        line
        for path, _ in filter(None, found)
        for line in (
            f"{path}.had_gradients = True",
            f"{path}.register_forward_pre_hook(stop_gradients)",
            f"{path}.register_forward_hook(restore_gradients, always_call=True)",
        )
    )
    once = ONCE.format(next(filter(None, found))[0], "had_gradients")
    code = lines(
        "# In eval mode, as under torch.no_grad().",
        block(once, _GRADIENT_HOOKS, "", in_reruns("stop_gradients", "restore_gradients"), *hooks),
    )
    return Snippet(code, tuple(one[1] for one in found if one), (TORCH,))
