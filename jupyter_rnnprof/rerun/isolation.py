"""Cuts a forked child off from what it shares with its parent: signals, memory, open files and the notebook.

It runs in the child, on Linux, before any other thread exists there.
"""

import ctypes
import gc
import mmap
import os
import signal
import stat
import sys
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from .memory import free_bytes

_MAP_FIXED, _MAP_NORESERVE, _MREMAP_MAYMOVE_FIXED = 0x10, 0x4000, 3
_PLAIN_MEMORY = ("/dev/shm/", "/dev/zero")


def isolate(keep: Collection[int]) -> None:
    """``keep`` are the descriptors of the child's own pipes."""
    gc.freeze()  # The parent's garbage may have finalisers that delete its files or stop its workers.
    os.setsid()
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    opened = _open_files()
    _unshare_memory(opened)
    _detach_files(opened.keys() - set(keep))
    _leave_notebook()


def _open_files() -> dict[int, os.stat_result]:
    found = {}
    for number in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):  # The listing's own descriptor is in it.
            found[number] = os.fstat(number)
    return found


def _unshare_memory(opened: dict[int, os.stat_result]) -> None:
    """Each shared mapping becomes a private one at the same address, or failing that a read-only one."""
    libc = ctypes.CDLL(None)
    libc.mmap.restype = libc.mremap.restype = ctypes.c_void_p
    by_inode = {
        (found.st_ino, os.readlink(link := f"/proc/self/fd/{number}")): link for number, found in opened.items()
    }
    writable = mmap.PROT_READ | mmap.PROT_WRITE
    for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines():
        span, access, offset, _, inode, *name = line.split(maxsplit=5)
        if access[1::2] != "ws":
            continue
        start, end = (int(edge, 16) for edge in span.split("-"))
        address, size, path = ctypes.c_void_p(start), ctypes.c_size_t(end - start), "".join(name)
        if libc.mprotect(address, size, mmap.PROT_READ):
            libc.munmap(address, size)
        elif not path.startswith("/") or (path.startswith("/dev/") and not path.startswith(_PLAIN_MEMORY)):
            continue  # Even reading a device's memory can have effects.
        elif (file := _reopened(by_inode.get((int(inode), path), path), int(inode))) is not None:
            flags = mmap.MAP_PRIVATE | _MAP_FIXED | _MAP_NORESERVE
            libc.mmap(address, size, writable, flags, file, ctypes.c_int64(int(offset, 16)))
            os.close(file)
        elif size.value < free_bytes() // 4:
            twin = ctypes.c_void_p(libc.mmap(None, size, writable, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0))
            ctypes.memmove(twin, address, size.value)
            libc.mremap(twin, size, size, _MREMAP_MAYMOVE_FIXED, address)


def _reopened(path: str, inode: int) -> int | None:
    with suppress(OSError):
        if os.stat(path).st_ino == inode:
            return os.open(path, os.O_RDONLY)
    return None


def _detach_files(numbers: Collection[int]) -> None:
    """Each number stays taken, since Python objects still hold it. Only a file can be read, from a place of its own."""
    nowhere = os.open(os.devnull, os.O_RDWR)
    for number in numbers:
        source, found = None, os.fstat(number)
        # The link has the access mode of the descriptor.
        if stat.S_ISREG(found.st_mode) and os.lstat(f"/proc/self/fd/{number}").st_mode & 0o200 == 0:
            source = _reopened(f"/proc/self/fd/{number}", found.st_ino)
        if source is None:
            os.dup2(nowhere, number)
        else:
            os.lseek(source, os.lseek(number, 0, os.SEEK_CUR), os.SEEK_SET)
            os.dup2(source, number)
            os.close(source)


def _leave_notebook() -> None:
    """ipykernel connects anew from a forked process, to deliver whatever that prints or displays."""
    _replaced.extend((sys.stdout, sys.stderr))
    sys.stdout = sys.stderr = open(os.devnull, "w", errors="ignore")  # noqa: SIM115
    if (streams := sys.modules.get("ipykernel.iostream")) is not None:
        streams.IOPubThread.schedule = lambda *_: None


_replaced: list[object] = []  # A stream that was freed would flush.
