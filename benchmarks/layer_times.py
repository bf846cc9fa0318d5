"""Each layer's backward time against torch.profiler's, which watches the same passes and links nodes to operators.

    python -m benchmarks.layer_times

"Time in another layer" is the share of the layers' backward time that would have to move for the two to agree.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import Tensor, nn

import jupyter_rnnprof as rp
from benchmarks.overhead import CellLoop, Tagger, batches, bert, tagging

STEPS = 3
_NODE, _LAYER = "autograd::engine::evaluate_function", "layer "


def by_torch_profiler(profile: torch.profiler.profile) -> Counter[str]:
    """A node is the layer's whose operator was the last to begin under its number."""
    makers, seconds, layer = {}, Counter[str](), ""
    for event in sorted(profile.events(), key=lambda event: event.time_range.start):
        around = event
        while around is not None and not around.name.startswith((_LAYER, _NODE)):
            around = around.cpu_parent
        if event.name.startswith(_NODE):
            if "AccumulateGrad" not in event.name:  # An in-place copy makes several nodes under one operator.
                layer = next((makers[at] for at in range(event.sequence_nr, -1, -1) if at in makers), "")
            seconds[layer] += event.cpu_time_total / 1e6
        elif around is None or around.name.startswith(_LAYER):
            makers[event.sequence_nr] = around.name.removeprefix(_LAYER) if around else ""
    return seconds


def misplaced(model: nn.Module, call: Callable[..., Tensor], rows: int) -> tuple[int, float, float]:
    """The layers, the share of backward that they add up to, and the share of that which is in another layer."""
    ranges: list[ExitStack] = []

    def begin(name: str) -> None:
        ranges.append(ExitStack())
        ranges[-1].enter_context(torch.profiler.record_function(_LAYER + name))

    for name, module in model.named_modules(prefix="model"):
        module.register_forward_pre_hook(lambda *_, name=name: begin(name))
        module.register_forward_hook(lambda *_: ranges.pop().close())
    with torch.profiler.profile() as profile, rp.profile(rerun=False) as run:
        for ids, lengths, _ in batches(STEPS):
            call(ids[:rows], lengths[:rows]).sum().backward()
    theirs, ours = by_torch_profiler(profile), {layer.name: layer.backward_seconds for layer in run.layers}
    our_sum, their_sum = sum(ours.values()), sum(theirs[name] for name in ours)
    apart = sum(abs(seconds / our_sum - theirs[name] / their_sum) for name, seconds in ours.items()) / 2
    return len(ours), our_sum / run.timing.backward, apart


def main() -> None:
    print("| Model | Layers | Their sum, of `timing.backward` | Time in another layer |\n|---|--:|--:|--:|")
    for name, build, rows in (
        ("BiLSTM tagger, dense", lambda: Tagger(False), 32),
        ("BiLSTM tagger, packed", lambda: Tagger(True), 32),
        ("`LSTMCell` loop", CellLoop, 32),
        ("BERT-base", lambda: bert(768), 2),
    ):
        model = build()
        layers, covered, apart = misplaced(model, tagging(model) if hasattr(model, "bert") else model, rows)
        print(f"| {name} | {layers} | {covered:.1%} | {apart:.1%} |", flush=True)


if __name__ == "__main__":
    main()
