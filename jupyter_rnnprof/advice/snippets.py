"""The few lines that apply each option."""

import keyword
from typing import assert_never

from ..predict.observed import Setting, written_variant
from ..results.change import Change
from ..results.result import Result
from ..results.variant import Variant

_LOADER = "import jupyter_rnnprof as rp\nfrom torch.utils.data import DataLoader\n\n"
_ROW_LENGTHS = "# row_lengths: one length for each row of the data set, in its order\n"
_NEW_LOADER = "loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=collate)"
_EACH_EPOCH = "\nsampler.set_epoch(0)  # with the epoch's number, before each epoch"
_IN_LOOP = "# In the loop, for batch-first x; likewise its masks and targets:\n"
_IN_FORWARD = "# In forward, where rnn is the layer and x its padded input:\n"
_TO_THE_RIGHT = """\
rows = 0 if rnn.batch_first else 1
pads = (x.size(1 - rows) - lengths).tolist()  # packing needs the padding on the right
x = torch.stack([row.roll(-pad, 0) for row, pad in zip(x.unbind(rows), pads)], rows)"""
_TO_THE_LEFT = "out = torch.stack([row.roll(pad, 0) for row, pad in zip(out.unbind(rows), pads)], rows)"

PRELOAD = """\
from torch.utils.data import DataLoader

rows = [dataset[index] for index in range(len(dataset))]  # once, before training
loader = DataLoader(rows, batch_size={batch_size}, shuffle={shuffle}, collate_fn=collate)"""

FUSE = """\
# Pass fused=True where the optimiser is made. This does the same, if it comes right after that line:
optimizer = type(optimizer)([group | {"fused": True, "foreach": None} for group in optimizer.param_groups])"""

ACCUMULATE = """\
# In the loop, after backward, where turn counts the batches from 1:
if turn % 4 == 0:
    optimizer.step()
    optimizer.zero_grad()"""

TRACE = """\
import cProfile
import pstats

with cProfile.Profile() as trace:
    step()  # one turn of the loop
pstats.Stats(trace).sort_stats("tottime").print_stats(10)"""


def bucketing_policy(result: Result) -> str:
    """The policy that the code for bucketing would give this cell."""
    return "bucketed"


def code_for(result: Result, now: Setting, change: Change) -> str | None:
    """One piece of code that makes the whole change to a cell that batches as ``now``. None if it would raise."""
    code, written = [], written_variant(result)
    if change.batching not in (None, "random"):
        code.append(batching(change.batching, change.batch_size or now.batch_size, change.max_tokens))
    if change.batching and now.batching == "fixed":
        code.append(trim(result))
    if change.max_length:
        code.append(truncate(result, change.max_length))
    if change.variant and written:
        code.append(variant(result, written, change.variant))
    return joined(code)


def outside_code(result: Result, now: Setting, name: str) -> str | None:
    """Likewise for the option of this name that saves time outside the model."""
    preload = PRELOAD.format(batch_size=now.batch_size, shuffle=result.training)
    return {"loader": preload, "optimizer": FUSE, "accumulate": ACCUMULATE, "outside": TRACE}[name]


def model_name(result: Result, *, whole: bool = False) -> str:
    """The variable that holds the recurrent layers, or the ``whole`` model; "model" if its name was not found."""
    costliest = sorted(result.layers, key=lambda layer: -layer.forward.macs)[:1] if whole else result.layers
    layers = [layer for layer in result.layers if layer.recurrent and not whole] or costliest
    path = f"{layers[0].name}." if layers else ""
    holders = [layer.name for layer in result.layers if path.startswith(f"{layer.name}.")]
    root = min(holders, key=len) if len(holders) > 1 else path.partition(".")[0]
    is_class = any(layer.kind == root for layer in result.layers) or root[:1].isupper()
    is_variable = all(part.isidentifier() and not keyword.iskeyword(part) for part in root.split("."))
    return root if is_variable and not is_class else "model"


def is_left_padded(result: Result) -> bool:
    return any(batch.side == "left" for batch in result.batches)


def trim(result: Result) -> str:
    kept = "-int(lengths.max()) :" if is_left_padded(result) else ": int(lengths.max())"
    return f"{_IN_LOOP}x = x[:, {kept}]"


def truncate(result: Result, cut: int) -> str:
    kept = f"-{cut}:" if is_left_padded(result) else f":{cut}"
    return f"{_IN_LOOP}x, lengths = x[:, {kept}], lengths.clamp(max={cut})"


def batching(policy: str | None, batch_size: int, max_tokens: int | None) -> str:
    """The loader that forms such batches."""
    if policy == "sorted":
        return (
            f"from torch.utils.data import DataLoader\n\n{_ROW_LENGTHS}"
            "order = sorted(range(len(dataset)), key=lambda index: row_lengths[index])\n"
            f"loader = DataLoader(dataset, batch_size={batch_size}, sampler=order, collate_fn=collate)"
        )
    size = f"batch_size={batch_size}" if max_tokens is None else f"max_tokens={max_tokens}"
    return f"{_LOADER}{_ROW_LENGTHS}sampler = rp.BucketBatchSampler(row_lengths, {size})\n{_NEW_LOADER}{_EACH_EPOCH}"


def variant(result: Result, written: Variant, wanted: Variant) -> str:
    """The lines that take the model from one variant to another."""
    if wanted is Variant.UNPADDED:
        return f"import jupyter_rnnprof as rp\n\nrp.unpad({model_name(result, whole=True)})  # once"
    if wanted is Variant.DENSE:
        return (
            f"import torch\n\n{_IN_FORWARD}out, _ = rnn(x)\n"
            "rows, ends = torch.arange(len(lengths)), lengths - 1\n"
            "last = out[rows, ends] if rnn.batch_first else out[ends, rows]  # in place of the final state"
        )
    pack = (
        "packed = pack_padded_sequence(x, lengths.cpu(), rnn.batch_first, enforce_sorted=False)\n"
        "out, state = rnn(packed)\n"
        "out, _ = pad_packed_sequence(out, rnn.batch_first, total_length=x.size(1 if rnn.batch_first else 0))"
    )
    imports = "from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence"
    if is_left_padded(result):
        imports, pack = f"import torch\n{imports}", f"{_TO_THE_RIGHT}\n{pack}\n{_TO_THE_LEFT}"
    pack = f"{imports}\n\n{_IN_FORWARD}{pack}"
    if wanted is Variant.PACKED:
        return pack
    if wanted is Variant.ACCELERATED:
        accelerate = f"import jupyter_rnnprof as rp\n\nrp.accelerate({model_name(result)})  # once"
        return accelerate if written.skips_padding else f"{accelerate}\n\n{pack}"
    assert_never(wanted)


def joined(snippets: list[str]) -> str:
    """One piece of code, with each import once and at the top."""
    lines = "\n\n".join(snippets).splitlines()
    imports = dict.fromkeys(line for line in lines if line.startswith(("import ", "from ")))
    paragraphs = "\n".join(line for line in lines if line not in imports).split("\n\n")
    return "\n\n".join(filter(None, map(str.strip, ["\n".join(imports), *paragraphs])))
