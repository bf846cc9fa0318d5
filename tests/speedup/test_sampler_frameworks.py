"""The sampler under the real torchdata, Lightning and accelerate."""

import json
import subprocess
import sys
from itertools import chain, islice

import pytest
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.cli.processes import ENVIRONMENT
from tests.speedup import frameworks
from tests.speedup.frameworks import Learner, accelerated, expected, loader_of

pytestmark = pytest.mark.filterwarnings(
    "ignore::pytorch_lightning.utilities.warnings.PossibleUserWarning",
    "ignore:.*(set_vital|LeafSpec|callbacks used to create the checkpoint)",
)
WHOLE = expected(batch_size=4)  # Ten batches an epoch.
ALL = list(chain(*WHOLE))


def stateful(workers, **loading):
    return loader_of(StatefulDataLoader, workers, loading, batch_size=4)


@pytest.mark.parametrize(
    ("workers", "loading"),
    [(0, {}), (2, {}), (1, {"persistent_workers": True}), (1, {"snapshot_every_n_steps": 4})],
    ids=["no workers", "workers", "persistent", "rare snapshots"],
)
def test_torchdata_gives_every_batch_once_wherever_it_stopped(workers, loading):
    before = stateful(workers, **loading)
    before.batch_sampler.set_epoch(1)
    states = [before.state_dict() for _ in before]
    finished = before.state_dict()
    stops = [(states[2], 1, 13), (states[9], 1, 20), (finished, 2, 20)]
    if before.snapshot_every_n_steps == 1:  # Otherwise the sampler's state does not show that the epoch had ended.
        stops.append((finished, 1, 20))
    for state, first_epoch, done in stops:
        after, seen = stateful(workers, **loading), []
        after.load_state_dict(state)
        for epoch in range(first_epoch, 3):
            after.batch_sampler.set_epoch(epoch)
            seen += after
        assert seen == ALL[done:], (first_epoch, done)


@pytest.mark.parametrize("workers", [0, 1])
def test_torchdata_loses_no_epoch_in_a_loop_that_never_sets_one(workers):
    before, after = stateful(workers), stateful(workers)
    list(before)
    after.load_state_dict(before.state_dict())
    assert [list(after), list(after)] == [WHOLE[0], WHOLE[0]]


def test_torchdata_resumes_from_a_state_of_the_first_release():
    before, after = stateful(0), stateful(0)
    before.batch_sampler.set_epoch(1)
    list(islice(before, 3))
    after.load_state_dict(before.state_dict() | {"_sampler_iter_state": None})
    assert list(after) == WHOLE[1][3:]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_lightning_sets_each_epoch_and_resumes(kind, workers, tmp_path):
    assert Learner(loader_of(kind, workers, batch_size=4), tmp_path).fit() == WHOLE

    def resumed(name, sets_epoch=False, **options):
        learner = Learner(loader_of(kind, workers, batch_size=4), sets_epoch=sets_epoch)
        return list(chain(*learner.fit(tmp_path / f"{name}.ckpt", **options)))

    for name, done in (("step-15", 15), ("step-20", 20), ("epoch-1", 20)):
        if kind is DataLoader and name == "step-15":
            continue  # Lightning saves no position for a plain loader.
        assert resumed(name, sets_epoch=True, reload_dataloaders_every_n_epochs=1) == ALL[done:], name
        # Workers draw before Lightning sets the epoch, so they need the lines above, or a state that it has saved.
        if not workers or (kind is StatefulDataLoader and name != "epoch-1"):
            assert resumed(name) == ALL[done:], name
    if not workers:
        assert resumed("step-20", sets_epoch=True) == WHOLE[2]


def test_lightning_is_told_how_to_follow_epochs_that_differ_in_length(recwarn):
    whole = expected(7, max_tokens=120)
    assert [len(each) for each in whole] == [14, 14, 13, 13, 13, 13, 14]
    learner = Learner(loader_of(max_tokens=120), sets_epoch=True)
    assert learner.fit(epochs=7, reload_dataloaders_every_n_epochs=1) == whole
    assert learner.validations == 7
    assert not [each for each in recwarn if "max_tokens" in str(each.message)]
    with pytest.warns(UserWarning, match="reload_dataloaders_every_n_epochs=1"):
        Learner(loader_of(max_tokens=120)).fit()


@pytest.mark.parametrize("workers", [0, 1])
def test_accelerate_sets_each_epoch_and_resumes(workers):
    loader = accelerated(loader_of(workers=workers, batch_size=4))
    assert [list(loader) for _ in WHOLE] == WHOLE
    for stop in (3, 10):
        assert frameworks.resumed_under_accelerate(workers, stop) == ALL[10:], stop


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "MASTER_ADDR": "127.0.0.1"}
    command = [sys.executable, "-m", frameworks.__name__, folder]
    done = subprocess.run(command, env=ENVIRONMENT | loopback, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def test_accelerate_deals_each_epochs_batches_to_two_processes(ranks):
    for rank, seen in enumerate(ranks):
        assert seen["accelerate"] == [epoch[rank::2] for epoch in WHOLE]
        assert seen["accelerate resumed"] == ALL[10:][rank::2]


def test_lightning_on_two_processes_sees_every_row_once_and_resumes_both_from_one_state(ranks):
    for rank, seen in enumerate(ranks):
        share = expected(batch_size=2, rank=rank, world_size=2)
        assert seen["lightning"] == share
        assert seen["lightning resumed"] == [share[1][5:], share[2]]
    for first, second in zip(*(seen["lightning"] for seen in ranks), strict=True):
        assert sorted(chain(*first, *second)) == list(range(40))
