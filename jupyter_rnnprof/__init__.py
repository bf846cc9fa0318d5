"""A profiler for PyTorch sequence models: FLOPs, padding waste, and packed against dense."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Loaded on first use, so that commands which need no model never pay for importing torch.
_HOMES = {
    "BucketBatchSampler": ".speedup.sampler",
    "Profile": ".api",
    "accelerate": ".speedup.accelerate",
    "load": ".api",
    "load_ipython_extension": ".jupyter.magic",
    "profile": ".api",
    "read_lengths": ".lengths.readers.reading",
    "register_rule": ".rules.catalog",
    "unload_ipython_extension": ".jupyter.magic",
    "unpad": ".unpadding.unpad",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
