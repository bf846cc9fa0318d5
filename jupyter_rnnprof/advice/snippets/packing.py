"""Code that packs a dense recurrent layer's input, or unpacks a packed one's, by hooks that leave the class alone.

The hooks take the lengths from an argument of the model, or failing that from a variable of the cell. With the second,
the next profile can neither time the model nor check it for leaks. A pickle of the whole model names the hooks, so they
must be defined before it is loaded. A ``state_dict`` is unaffected.
"""

from collections.abc import Iterator

from ...results.loop import RecurrentInput, root_of
from ...results.result import Result
from ...support.formatting import listed
from .layer_paths import is_within, path_from, variable_of
from .measuring import lengths_tensor
from .pieces import ONCE, TORCH, Snippet, block, in_reruns, lines, require
from .rebatching import is_left_padded

_IMPORT = "from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence"
_ROLLED = """\
def rolled(rnn, x, shifts):  # packing needs the padding on the right
    rows = 0 if rnn.batch_first else 1
    return torch.stack([row.roll(int(shift), 0) for row, shift in zip(x.unbind(rows), shifts)], rows)
"""
_DENSE_HOOKS = """\
def unpack_input(rnn, args):
    if isinstance(args[0], PackedSequence):
        x, rnn.packed_lengths = pad_packed_sequence(args[0], rnn.batch_first)
        return x, *args[1:]

def repack_output(rnn, args, output):
    if rnn.packed_lengths is not None:
        lengths, rnn.packed_lengths = rnn.packed_lengths, None
        in_order = bool((lengths[:-1] >= lengths[1:]).all())
        return pack_padded_sequence(output[0], lengths, rnn.batch_first, in_order), output[1]"""


def packed(result: Result) -> Snippet:
    layers = [layer for layer in result.layers if layer.recurrent and not layer.packed]
    inputs = {layer.name: seen for layer in layers if (seen := result.loop.recurrent.get(layer.name))}
    named = {name: variable_of(result, name) for name in (*inputs, *(one.module for one in inputs.values())) if name}
    # A checkpoint runs the layer again when the hooks no longer have its lengths.
    if len(inputs) < len(layers) or not all(named.values()) or any(layer.recomputed_macs for layer in layers):
        return _function_to_call(result, [layer.name for layer in layers])
    paths = {name: found[0] for name, found in named.items() if found}
    readers: dict[str, dict[str, RecurrentInput]] = {}
    for name, seen in inputs.items():
        readers.setdefault(seen.module or name, {})[name] = seen
    functions = {reader: f"keep_lengths{f'_{n}' if n > 1 else ''}" for n, reader in enumerate(readers, 1)}
    is_left = any(seen.lengths.side == "left" for seen in inputs.values())
    rnns = [paths[name] for name in inputs]
    code = block(
        ONCE.format(rnns[0], "lengths"),
        *(_keeping(functions[reader], reader, each, paths) + "\n" for reader, each in readers.items()),
        _ROLLED if is_left else None,
        _hooks(is_left),
        "",
        # In a re-run, a variable of the cell would hold the lengths of another batch.
        in_reruns(*functions.values(), "pack_input", "pad_output")
        if all(one.module for one in inputs.values())
        else None,
        *(f"{paths[reader]}.register_forward_pre_hook({functions[reader]}, with_kwargs=True)" for reader in readers),
        *(line for rnn in rnns for line in _registering(rnn, "lengths", "pack_input", "pad_output")),
    )
    imports = (_IMPORT, TORCH) if "torch." in code else (_IMPORT,)
    return Snippet(code, tuple(found[1] for found in named.values() if found), imports)


def unpacked(result: Result) -> Snippet:
    named = [variable_of(result, layer.name) for layer in result.layers if layer.recurrent and layer.packed]
    require(named and all(named))
    found = list(filter(None, named))
    hooks = (line for rnn, _ in found for line in _registering(rnn, "packed_lengths", "unpack_input", "repack_output"))
    marks = in_reruns("unpack_input", "repack_output")
    code = block(ONCE.format(found[0][0], "packed_lengths"), _DENSE_HOOKS, "", marks, *hooks)
    imports = (_IMPORT, "from torch.nn.utils.rnn import PackedSequence")
    return Snippet(code, tuple(variable for _, variable in found), imports)


def _registering(rnn: str, attribute: str, before: str, after: str) -> Iterator[str]:
    """Each pair of hooks lies inside those that were there, so that unpacking can follow packing."""
    yield f"{rnn}.{attribute} = None"
    yield f"{rnn}.register_forward_pre_hook({before})"
    yield f"{rnn}.register_forward_hook({after}, prepend=True)"


def _keeping(function: str, reader: str, inputs: dict[str, RecurrentInput], paths: dict[str, str]) -> str:
    """The hook that leaves each layer its lengths. A call that does not show them runs dense, as before."""
    body: dict[str, None] = {}
    for name, seen in inputs.items():
        rnn = path_from("module", reader, name) if is_within(name, reader) else paths[name]
        source, lengths, argument = seen.lengths, lengths_tensor(seen.lengths), root_of(seen.lengths.path)
        if seen.module is None:
            fits = "len(module.lengths) != rows or module.lengths.max() > width"
            steps = [
                f"# Wherever the model is called, the variable {argument} must be that of the batch.",
                f"module.lengths = {lengths}",
                "rows, width = args[0].shape[:2] if module.batch_first else args[0].shape[1::-1]",
                block(f"if {fits}:", "module.lengths = None"),
            ]
        else:
            given = f'kwargs.get("{argument}")'
            if seen.position is not None:
                is_there = f"len(args) > {seen.position}" if seen.position else "args"
                given = f"args[{seen.position}] if {is_there} else {given}"
            is_batch = source.kind != "lengths" and source.path == argument
            shown = f'getattr({argument}, "ndim", 0) == {source.dims}' if is_batch else f"{argument} is not None"
            steps = [f"{argument} = {given}", f"{rnn}.lengths = {lengths} if {shown} else None"]
            steps = [f"{rnn}.lengths = {given}"] if lengths == argument else steps
        body |= dict.fromkeys(steps)
    return block(f"def {function}(module, args, kwargs):", *body)


def _hooks(is_left: bool) -> str:
    x, out = ("rolled(rnn, args[0], lengths)", "rolled(rnn, out, -lengths)") if is_left else ("args[0]", "out")
    return f"""\
def pack_input(rnn, args):
    if rnn.lengths is not None:
        lengths, rnn.width = rnn.lengths.cpu().clamp(min=1), args[0].size(int(rnn.batch_first))
        packed = pack_padded_sequence({x}, lengths, rnn.batch_first, enforce_sorted=False)
        return packed, *args[1:]

def pad_output(rnn, args, output):
    if rnn.lengths is not None:
        rnn.lengths = None
        out, {"lengths" if is_left else "_"} = pad_packed_sequence(output[0], rnn.batch_first, total_length=rnn.width)
        return {out}, output[1]"""


def _function_to_call(result: Result, layers: list[str]) -> Snippet:
    """For lengths that only the model's own code can work out, as after a strided convolution."""
    is_left = is_left_padded(result)
    x, out = ("rolled(rnn, x, lengths)", "rolled(rnn, out, -lengths)") if is_left else ("x", "out")
    function = f"""\
def run_packed(rnn, x, lengths, state=None):
    packed = pack_padded_sequence({x}, lengths.cpu(), rnn.batch_first, enforce_sorted=False)
    out, state = rnn(packed, state)
    out, _ = pad_packed_sequence(out, rnn.batch_first, total_length=x.size(int(rnn.batch_first)))
    return {out}, state"""
    place = f"In forward, call {listed(layers)} through run_packed, with the rows' lengths at that layer:"
    return Snippet(
        lines(_ROLLED if is_left else None, function), (), (_IMPORT, TORCH) if is_left else (_IMPORT,), place
    )
