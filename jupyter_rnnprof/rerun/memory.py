"""How much memory a child may take. It must never be the reason that the user's process runs short.

On macOS and Windows nothing limits one allocation, so there the parent's watch on the free memory is the only guard.
"""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from ..support.guards import UserCodeError

HOST_SHARE = 0.5  # Of what is free. The parent ends a child that leaves less than half of the rest.
DEVICE_SHARE = 0.8
CONTEXT_BYTES = 1 << 30  # What a process takes of a GPU before its first tensor, with room for its kernels.
_THREAD_BYTES = 32 << 20  # Stacks count against the limit, though they are hardly touched.

_MEMBERSHIP = Path("/proc/self/cgroup")
# Where control groups keep their limit and their use, and which part of that use is cache that can be dropped.
_GROUPS = {
    "": ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    "memory": ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def free_bytes() -> int:
    """On the host, within the limits of the container or the cluster job."""
    return max(0, min([psutil.virtual_memory().available, *_room_in_groups()]))


def _room_in_groups() -> Iterator[int]:
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controller, name = line.split(":", 2)
        if controller in _GROUPS:
            root, *files, cache = _GROUPS[controller]
            for group in (Path(name), *Path(name).parents):
                with suppress(OSError, ValueError, KeyError):  # It is not mounted here, or has no limit.
                    limit, used = (int(Path(f"{root}{group}", file).read_text()) for file in files)
                    if limit < 1 << 60:
                        words = Path(f"{root}{group}/memory.stat").read_text().split()
                        yield limit - used + int(words[words.index(cache) + 1])


def room_on(device: torch.device) -> float:
    """The bytes of tensors that a new process may put there. It leaves the caller's allocator alone."""
    if device.type == "cuda":
        return float(DEVICE_SHARE * torch.cuda.mem_get_info(device)[0] - CONTEXT_BYTES)
    return HOST_SHARE * free_bytes()


def limit_child(allowance: int) -> None:
    """Make an allocation past the child's share fail, which costs one batch, before the system kills anything."""
    if sys.platform != "linux":
        return
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    if not torch.cuda.is_initialized():  # The driver reserves far more than it uses.
        hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
        soft = psutil.Process().memory_info().data + allowance + _THREAD_BYTES * torch.get_num_threads()
        resource.setrlimit(resource.RLIMIT_DATA, (soft if hard == resource.RLIM_INFINITY else min(soft, hard), hard))


def limit_device(device: torch.device) -> None:
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        share = (DEVICE_SHARE * free + torch.cuda.memory_reserved(device)) / total
        torch.cuda.set_per_process_memory_fraction(min(1.0, share), device)


def ran_out(error: UserCodeError) -> bool:
    """Whether a smaller batch might fit. torch has no class for the CPU's allocator failing, only these words."""
    cause = error.__cause__
    return isinstance(cause, MemoryError | torch.OutOfMemoryError) or (
        isinstance(cause, RuntimeError) and any(words in str(cause) for words in ("CPUAllocator", "bad_alloc"))
    )
