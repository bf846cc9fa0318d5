"""Estimates what a group of rows costs, from the model's sizes alone.

Nothing is timed, so the same batch always falls into the same groups and a seeded run repeats. The figures only
choose among exact ways to run a batch: an error in them costs time, and never a result.

Those for an accelerator are estimates that no GPU has been timed against.
"""

import statistics
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import nn

from ..results.unpadding import GroupPrices


class _Device(NamedTuple):
    macs: float  # A second, in float32.
    numbers: float  # A second, read from memory.
    module_seconds: float  # The host's, for one module's forward.


_CPU_CORE = _Device(30e9, 0.7e9, 20e-6)
_ACCELERATOR = _Device(20e12, 300e9, 40e-6)
_HALF_SPEED_UP = 6  # On an accelerator, with the work between the products.
_SKIPPING_MODULES = 2  # What one position-wise layer's copies cost the host.
_POSITION_WISE_AT_BEST = 0.93  # The rest of a position's time goes on work without weights.


def prices_of(
    model: nn.Module, position_wise: Collection[str], device: torch.device, trains: bool, half: bool
) -> GroupPrices:
    modules = list(model.modules())
    threads = torch.get_num_threads()
    rates = _CPU_CORE._replace(macs=threads * _CPU_CORE.macs) if device.type == "cpu" else _ACCELERATOR
    macs = max(1, _macs(model))
    position = macs / rates.macs / (_HALF_SPEED_UP if half and device.type != "cpu" else 1)
    # Backward makes and adds up a dense gradient of each embedding's whole table.
    tables = sum(one.weight.numel() for one in modules if isinstance(one, nn.Embedding) and one.weight.requires_grad)
    call = len(modules) * rates.module_seconds + (macs + trains * tables) / rates.numbers
    recurrent = [one for one in modules if isinstance(one, nn.RNNBase | nn.RNNCellBase)]
    column = sum(rates.module_seconds / 2 + _macs(one) / rates.numbers / 8 for one in recurrent)
    attends = any("attention" in type(one).__name__.lower() for one in modules)
    sizes = [min(weight.shape[:2]) for weight in model.parameters() if weight.dim() > 1]
    pair = 1 if trains and device.type == "cpu" else 1 / 3  # With dropout, the CPU has no fused attention.
    skipped = sum(_macs(model.get_submodule(path)) for path in position_wise)
    return GroupPrices(
        call=call / position,
        column=column / position,
        pair=pair / statistics.median_high(sizes) if attends and sizes else 0.0,
        skipping=len(position_wise) * _SKIPPING_MODULES * rates.module_seconds / position,
        skipped_share=_POSITION_WISE_AT_BEST * min(1.0, skipped / macs),
    )


def _macs(module: nn.Module) -> int:
    """For one position, if each matrix is used once."""
    layers = (one for one in module.modules() if not isinstance(one, nn.Embedding | nn.EmbeddingBag))
    return sum(weight.numel() for one in layers for weight in one.parameters(recurse=False) if weight.dim() > 1)
