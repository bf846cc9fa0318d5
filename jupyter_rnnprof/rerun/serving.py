"""The child's end: it does one piece of work for each request, and ends with its parent.

Nothing here imports torch before it is needed, so that a fresh child is watching its parent from the start.
"""

import ctypes
import os
import pickle
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from functools import cache
from io import FileIO
from time import monotonic
from typing import Any, NoReturn

from ..support.formatting import one_line
from ..support.guards import ProfilerError
from . import channel
from .channel import Reply
from .errors import CannotRerun, ChildLost, NeedsFreshProcess

Task = Callable[..., Any]  # Called with ``progress=``, a function of the fraction done.
Load = Callable[[bytes], Task]

_PR_SET_PDEATHSIG = 1
_replies: FileIO | None = None
_forked = False
_last_reply = 0.0


def in_child() -> bool:
    return _replies is not None


def serve(requests: FileIO, replies: FileIO, load: Load, *, forked: bool, in_this_thread: bool = True) -> NoReturn:
    """One thread waits on the parent, and another works."""
    global _replies, _forked
    _replies, _forked = replies, forked
    waiting: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    listen, work = lambda: _listen(requests, waiting), lambda: _work(waiting, load)
    first, second = (work, listen) if in_this_thread else (listen, work)
    replies.write(channel.GREETING)
    threading.Thread(target=_then_exit, args=(second,), daemon=True).start()
    _then_exit(first)


def end_with_parent() -> None:
    """Linux sees to it even while the user's code holds the interpreter's lock, which ``_listen`` would need."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def still_alive(*, at_once: bool = False) -> None:
    """Tell the parent's watchdog that the work is going on."""
    if _replies is not None and (at_once or monotonic() - _last_reply > 0.5):
        _reply(Reply.ALIVE)


@cache
def require_backward() -> None:
    """Autograd refuses to run in a forked child once the parent has run it with an accelerator present."""
    import torch

    try:
        with torch.inference_mode(False), torch.enable_grad():
            torch.ones(1, device="cpu", requires_grad=True).backward(torch.ones(1, device="cpu"))
    except RuntimeError:
        if not _forked:
            raise
        raise NeedsFreshProcess from None


def _then_exit(loop: Callable[[], None]) -> NoReturn:
    """No exit handler, finaliser or buffer of the user's may run a second time."""
    try:
        loop()
    finally:
        os._exit(0)


def _listen(requests: FileIO, waiting: "queue.SimpleQueue[bytes]") -> None:
    while True:
        waiting.put(channel.receive(requests))


def _work(waiting: "queue.SimpleQueue[bytes]", load: Load) -> None:
    while True:
        _reply(*_outcome(waiting.get(timeout=channel.IDLE_SECONDS), load))


def _outcome(request: bytes, load: Load) -> tuple[Reply, Any]:
    try:
        return Reply.DONE, load(request)(progress=lambda done: _reply(Reply.PROGRESS, done))
    except (CannotRerun, NeedsFreshProcess) as error:
        return Reply.REFUSED, type(error)(*error.args)
    except MemoryError:
        return Reply.REFUSED, ChildLost("it ran out of memory")
    except Exception as error:  # noqa: BLE001 (the parent raises it again, under its own guard)
        problem = str(error) if isinstance(error, ProfilerError) else one_line(error)
        return Reply.FAILED, (problem, traceback.format_exc())
    except BaseException as error:  # noqa: BLE001 (such as sys.exit in the user's forward)
        return Reply.REFUSED, CannotRerun(f"it raised {one_line(error)}")


def _reply(kind: Reply, value: Any = None) -> None:
    global _last_reply
    assert _replies is not None
    channel.send(_replies, pickle.dumps((kind, value)))
    _last_reply = monotonic()


def main() -> NoReturn:
    """A fresh child, whose standard input and output are the pipes."""
    requests, replies = FileIO(os.dup(0), "r"), FileIO(os.dup(1), "w")
    nowhere = os.open(os.devnull, os.O_RDWR)
    for standard in (0, 1):
        os.dup2(nowhere, standard)
    end_with_parent()
    serve(requests, replies, pickle.loads, forked=False)
