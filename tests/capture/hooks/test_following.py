"""Which light calls an observer is shown."""

from contextlib import contextmanager

import torch

from jupyter_rnnprof.capture.hooks.installation import Hooks
from jupyter_rnnprof.capture.hooks.observer import Observer
from jupyter_rnnprof.capture.naming.layers import LayerNames


@contextmanager
def followed(following):
    names = []

    class Follower(Observer):
        def follow(self, func, args, kwargs, output):
            names.append(func.__name__)

    hooks = Hooks(LayerNames(None, None))
    try:
        hooks.install(Follower())
        hooks.state.following = following
        yield names
    finally:
        hooks.uninstall()


def test_only_whole_reductions_of_flags_and_integers_are_always_followed():
    ids, scores = torch.arange(6).view(2, 3), torch.ones(2, 3)
    with followed(False) as names:
        (ids > 2).all(), torch.any(ids > 2), ids.max(), torch.min(ids), ids.sum(), ids.count_nonzero()
        scores.sum(), scores.max(), ids.sum(1), ids.max(1), ids.add_(1), ids.tolist()
    assert names == ["all", "any", "max", "min", "sum", "count_nonzero"]


def test_conversions_and_in_place_calls_are_followed_on_request():
    one = torch.tensor(1)
    with followed(True) as names:
        bool(one), one.item(), one.tolist(), int(one), range(one), one.add_(1)
    assert names == ["__bool__", "item", "tolist", "__int__", "__index__", "add_"]
