"""What unpad leaves as it was: the model, its copies, the generators, and the run around it."""

import copy
import inspect
import io
import pickle
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import jupyter_rnnprof as rp
from jupyter_rnnprof.lengths.grouping import cheapest_groups
from jupyter_rnnprof.rerun import child
from jupyter_rnnprof.results.unpadding import GroupPrices
from jupyter_rnnprof.support.errors import InputError
from jupyter_rnnprof.unpadding import unpadder
from tests.profiling import CLASSES, HIDDEN, WORDS, ids, is_real
from tests.unpadding.agreement import FIRST, messages

REAL = is_real(FIRST, max(FIRST))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, HIDDEN), nn.Linear(HIDDEN, CLASSES)

    def forward(self, tokens, mask, scale=1.0):
        return scale * self.head(self.embed(tokens).cumsum(1))


@pytest.fixture
def batch():
    return ids(FIRST, max(FIRST)), REAL


@pytest.fixture
def checks(monkeypatch):
    made, in_child = [], unpadder._in_child
    monkeypatch.setattr(unpadder, "_in_child", lambda *args: (made.append(1), in_child(*args))[1])
    return made


def is_unpadded(model, batch):
    """The shortest row's last position is then left at zero."""
    return not model(*batch)[4, -1].any()


def test_it_is_in_place_and_undo_leaves_no_trace(batch):
    model = Tagger()
    before, weights, output = dict(vars(model)), model.state_dict(), model(*batch)
    assert rp.unpad(rp.unpad(model)) is model
    assert (type(model), list(model.state_dict())) == (Tagger, list(weights))
    assert list(inspect.signature(model.forward).parameters) == ["tokens", "mask", "scale"]
    assert is_unpadded(model, batch)
    assert "forward" not in vars(model.head)
    assert rp.unpad(rp.unpad(model, undo=True), undo=True) is model
    assert vars(model).keys() == before.keys()
    assert torch.equal(model(*batch), output)


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("copier", [copy.deepcopy, saved_and_loaded])
def test_a_copy_is_unpadded_and_uses_its_own_weights(batch, copier):
    model = rp.unpad(Tagger())
    wanted, twin = model(*batch), copier(model)
    nn.init.zeros_(model.head.weight)
    assert is_unpadded(twin, batch)
    assert_close(twin(*batch)[REAL], wanted[REAL])
    assert not is_unpadded(rp.unpad(twin, undo=True), batch)


def test_a_newer_pickle_is_refused():
    data = pickle.dumps(rp.unpad(Tagger()), protocol=2).replace(b"restore\nq\x00K\x01", b"restore\nq\x00K\x09")
    with pytest.raises(InputError, match="newer"):
        pickle.loads(data)


def test_wrappers_above_and_beneath_it_stay(batch):
    model, plain = Tagger(), Tagger.forward
    wanted = model(*batch)
    model.forward = (lambda self, *args: 2 * plain(self, *args)).__get__(model)
    inner = rp.unpad(model).forward.__func__
    model.forward = (lambda self, *args: 3 * inner(self, *args)).__get__(model)
    assert is_unpadded(model, batch)
    assert_close(model(*batch)[REAL], 6 * wanted[REAL])
    assert_close(rp.unpad(model, undo=True)(*batch), 6 * wanted)


def test_each_mode_is_checked_once_and_not_before_there_is_padding(batch, checks):
    model = rp.unpad(Tagger())
    model(batch[0], torch.ones_like(REAL))
    assert checks == []
    for _ in range(2):
        model.train()(*batch)
        model(ids((5, 2, 1), 5), is_real((5, 2, 1), 5))
        with torch.no_grad():
            model.eval()(*batch)
    assert len(checks) == 2


def test_a_layer_that_is_replaced_is_checked(batch):
    model = rp.unpad(Tagger())
    assert is_unpadded(model, batch)
    model.head = nn.Sequential(model.head, nn.Softmax(1))
    with messages() as said:
        assert not is_unpadded(model, batch)
    assert "leak" in said[0]


def test_the_check_touches_no_generator_gradient_or_hook(batch):
    model, calls = rp.unpad(Tagger()), []
    model.register_forward_hook(lambda _, args, output: calls.append(output.shape))
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    model(*batch)
    assert torch.equal(torch.get_rng_state(), before[0])
    assert (np.random.get_state()[1] == before[1]).all()
    assert (calls, model.head.weight.grad) == ([(*REAL.shape, CLASSES)], None)


def test_the_check_works_in_a_fresh_process(batch, monkeypatch):
    monkeypatch.setattr(child, "can_fork", lambda: False)
    with messages() as said:
        rp.unpad(Tagger())(*batch)
        assert not said
        leaking = Tagger()
        leaking.head = nn.Softmax(1)
        rp.unpad(leaking)(*batch)
    assert len(said) == 1
    assert "leak" in said[0]


def test_a_model_that_adds_its_results_to_a_dict_still_does(batch):
    class Encoder(Tagger):
        def forward(self, features):
            features["scores"] = super().forward(features["tokens"], features["mask"])
            return features

    model, features = Encoder(), {"tokens": batch[0].masked_fill(~REAL, 2), "mask": REAL, "kind": "text"}
    wanted, given = model(dict(features)), dict(features)
    assert rp.unpad(model)(given) is given
    assert given["tokens"] is features["tokens"]
    assert_close(given["scores"][REAL], wanted["scores"][REAL])
    assert not given["scores"][4, -1].any()


def test_the_model_s_own_error_comes_through(batch):
    model = rp.unpad(Tagger())
    model(*batch)
    with messages(), pytest.raises(IndexError):
        model(batch[0] + WORDS, REAL)
    assert is_unpadded(model, batch)


def test_threads_may_share_it(batch):
    model, found = Tagger(), []
    wanted = model(*batch)
    rp.unpad(model)(*batch)
    threads = [threading.Thread(target=lambda: found.extend(model(*batch) for _ in range(30))) for _ in range(3)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert_close([one[REAL] for one in found], [wanted[REAL]] * 90)
    assert "forward" not in vars(model.head)


def test_under_the_compiler_and_transforms_it_runs_as_before(batch):
    model = Tagger()
    wanted = model(*batch)
    with messages() as said:
        assert_close(torch.compile(rp.unpad(model), backend="eager", fullgraph=True)(*batch), wanted)
        assert_close(torch.func.vmap(lambda scale: model(*batch, scale))(torch.ones(1))[0], wanted)
    assert ["torch.compile" in said[0], "torch.func" in said[1]] == [True, True]


@pytest.mark.parametrize("model", ["text", nn.ModuleList([nn.Linear(1, 1)])], ids=["no module", "no forward"])
def test_what_is_no_model_is_refused(model):
    with pytest.raises(InputError, match="Pass"):
        rp.unpad(model)


def test_a_model_too_small_to_gain_is_called_once(batch, true_prices):
    model = Tagger()
    assert torch.equal(model(*batch), rp.unpad(model)(*batch))


def _rank(rank, folder):
    from jupyter_rnnprof.unpadding import prices

    prices._CPU_CORE = prices._Device(1.0, float("inf"), 0.0)
    torch.distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    torch.manual_seed(0)
    model, lengths = Tagger(), (FIRST, (4, 4))[rank]  # One rank has nothing to unpad.
    twins = [nn.parallel.DistributedDataParallel(each) for each in (model, rp.unpad(copy.deepcopy(model)))]
    tokens, real = ids(lengths, max(lengths)), is_real(lengths, max(lengths))
    for twin in twins * 2:
        twin(tokens, real)[real].square().sum().backward()
    assert_close(*([weight.grad for weight in twin.parameters()] for twin in twins))
    assert rank or is_unpadded(twins[1].module, (tokens, real))


def test_ranks_get_the_same_gradients(tmp_path):
    torch.multiprocessing.start_processes(_rank, (tmp_path,), 2, start_method="fork")


@pytest.mark.parametrize("seed", range(20))
def test_groups_hold_every_row_once_and_cost_the_least(seed):
    lengths = np.random.default_rng(seed).integers(1, 40, 7)
    groups = cheapest_groups(lengths, 45, GroupPrices(call=12, column=0, pair=0, skipping=0, skipped_share=0))
    assert sorted(np.concatenate([group.rows for group in groups])) == list(range(7))
    assert all(group.width == lengths[group.rows].max() and len(group.rows) > 1 for group in groups)
    ordered = np.sort(lengths)[::-1]
    splits = [(), (2,), (3,), (4,), (5,), (2, 4), (2, 5), (3, 5)]
    least = min(sum(12 + len(part) * part[0] for part in np.split(ordered, cuts)) for cuts in splits)
    assert sum(12 + len(group.rows) * group.width for group in groups) == least
