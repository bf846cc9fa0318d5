"""What is read of the code around the model, and that reading it runs and keeps nothing."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data
from torch.utils.data import DataLoader

import jupyter_rnnprof as rp

LENGTHS = [2 + index * 7 % 9 for index in range(22)]
ROWS = [torch.randint(1, 20, (length,)) for length in LENGTHS]


def pad(rows):
    return pad_sequence(rows, batch_first=True)


def small_model():
    head = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
    return nn.Sequential(nn.Sequential(nn.Embedding(20, 4, padding_idx=0), nn.Linear(4, 4)), head)


def loop_of(loader, **options):
    model = small_model()
    with rp.profile(rerun=False, **options) as run:
        for _ in range(2):
            for tokens in loader:
                model(tokens).sum().backward()
    return run._result.loop


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(ROWS)


@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        (22, {"batch_size": 4}),
        (22, {"batch_size": 4, "shuffle": True}),
        (20, {"batch_size": 4, "shuffle": True, "drop_last": True}),
        (9, {"batch_size": 4, "sampler": data.SubsetRandomSampler(range(9))}),
        (11, {"batch_size": 4, "sampler": data.DistributedSampler(ROWS, 2, 1)}),
        (22, {"batch_sampler": rp.BucketBatchSampler(LENGTHS, 4)}),
        (5, {"batch_sampler": [[0, 1], [2, 3, 4]]}),
    ],
)
def test_the_rows_of_one_pass(rows, settings):
    loader = DataLoader(ROWS, collate_fn=pad, **settings)
    assert loop_of(loader).dataset_rows == rows == sum(map(len, loader))


def test_rows_are_unknown_for_a_stream_and_without_a_loader():
    assert loop_of(DataLoader(Stream(), 4, collate_fn=pad)).dataset_rows is None
    assert loop_of([pad(ROWS[:4]), pad(ROWS[4:8])]).dataset_rows is None


def test_a_few_steps_after_a_warm_up_tell_the_rows_of_the_whole_pass():
    loop = loop_of(DataLoader(ROWS, 4, shuffle=True, collate_fn=pad), skip=2, steps=2)
    assert (loop.dataset_rows, loop.loader.lengths.kind) == (22, "padding")


def test_the_validation_loader_is_not_taken_for_the_training_one():
    model, train, valid = small_model(), DataLoader(ROWS, 4, collate_fn=pad), DataLoader(ROWS[:6], 2, collate_fn=pad)
    with rp.profile(rerun=False) as run:
        for loader in (valid, train, valid):
            with torch.set_grad_enabled(loader is train):
                for tokens in loader:
                    loss = model(tokens).sum()
                    if loader is train:
                        loss.backward()
    assert run._result.loop.dataset_rows == 22


def test_the_data_set_is_asked_nothing_more_and_is_not_kept():
    class Counting(data.Dataset):
        asked = 0

        def __len__(self):
            Counting.asked += 1
            return len(ROWS)

        def __getitem__(self, index):
            Counting.asked += 1
            return ROWS[index]

        @property
        def sampler(self):
            raise AssertionError

    loader = DataLoader(Counting(), 4, shuffle=True, collate_fn=pad)
    Counting.asked = 0
    assert sum(1 for _ in range(2) for _ in loader) == 12
    alone, Counting.asked = Counting.asked, 0
    model, dataset = small_model(), weakref.ref(loader.dataset)
    gc.disable()
    try:
        with rp.profile(rerun=False) as run:
            for _ in range(2):
                for tokens in loader:
                    model(tokens)
        del loader
        assert dataset() is None
    finally:
        gc.enable()
    assert (Counting.asked, run._result.loop.dataset_rows) == (alone, 22)


def unstepped(model, optimizer):
    with rp.profile(rerun=False) as run:
        for _ in range(2):
            model(pad(ROWS[:4])).sum().backward()
            if optimizer is not None:
                optimizer.step()
            model.zero_grad()
    return run._result.loop.unstepped


def test_the_outermost_layers_whose_gradients_no_optimiser_uses():
    model = small_model()
    assert unstepped(model, torch.optim.SGD(model[1][1].parameters())) == ("model.0", "model.1.0")
    model[0].requires_grad_(False)
    assert unstepped(model, torch.optim.SGD(model[1].parameters())) == ()


def test_no_layer_is_called_unstepped_when_in_doubt():
    model = small_model()
    assert unstepped(model, None) == ()
    assert unstepped(model, torch.optim.SGD([weight.detach().clone() for weight in model.parameters()])) == ()
    optimizers = [torch.optim.SGD(part.parameters()) for part in model]
    assert unstepped(model, optimizers[1]) == ()
