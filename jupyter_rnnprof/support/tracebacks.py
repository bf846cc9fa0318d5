"""Takes the profiler's frames out of the traceback of a user's error."""

from itertools import pairwise
from types import TracebackType

_WATCHERS = tuple(f"jupyter_rnnprof.{name}" for name in ("capture", "rules", "support"))
# What torch puts between an operator's caller and a mode.
_RELAYS = ("torch.overrides", "torch._ops", "torch._compile", "torch._dynamo.eval_frame")


def hide_profiler(error: BaseException) -> None:
    """Unlink the frames through which the watched calls passed, in the error and in those chained to it."""
    pending: list[BaseException | None] = [error]
    seen = set()
    while pending:
        each = pending.pop()
        if each is not None and id(each) not in seen:
            seen.add(id(each))
            _unlink(each.__traceback__)
            pending += [each.__cause__, each.__context__]


def _unlink(entry: TracebackType | None) -> None:
    kept: list[TracebackType] = []
    watching = False
    while entry is not None:
        if kept and _module(entry).startswith(_WATCHERS):
            while len(kept) > 1 and _module(kept[-1]) in _RELAYS:
                kept.pop()
            watching = True
        elif not (watching and _module(entry) in _RELAYS):
            # A Python function that hands itself to a mode is then called a second time.
            if watching and len(kept) > 1 and kept[-1].tb_frame.f_code is entry.tb_frame.f_code:
                kept.pop()
            # Global hooks put a second frame into each module's call.
            if len(kept) > 1 and entry.tb_frame.f_code.co_qualname == "Module._call_impl.<locals>.inner":
                kept.pop()
            kept.append(entry)
            watching = False
        entry = entry.tb_next
    for outer, inner in pairwise([*kept, None]):
        assert outer is not None
        outer.tb_next = inner


def _module(entry: TracebackType) -> str:
    return str(entry.tb_frame.f_globals.get("__name__", ""))
