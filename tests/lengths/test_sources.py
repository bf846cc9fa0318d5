import random
from collections import Counter, namedtuple
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import DataLoader, Dataset, IterableDataset, SubsetRandomSampler, TensorDataset

import jupyter_rnnprof as rp
from jupyter_rnnprof.lengths.sources import as_lengths
from jupyter_rnnprof.support.errors import InputError

ROWS = [5, 3, 9, 3]
IDS = [torch.arange(1, n + 1) for n in ROWS]
PADDED = pad_sequence(IDS, batch_first=True)
Pair = namedtuple("Pair", "source target")


class Noisy(Dataset):
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return torch.randn(ROWS[index], 4) + random.random() + np.random.rand(), index % 2


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


SOURCES = {
    "list": ROWS,
    "generator": (n for n in ROWS),
    "array": np.array(ROWS, dtype=np.float16),
    "tensor": torch.tensor(ROWS, dtype=torch.bfloat16, requires_grad=True),
    "scalar tensors": list(torch.tensor(ROWS)),
    "column": pd.Series(ROWS, index=[9, 8, 7, 6], dtype="Int64"),
    "column of tokens": pd.Series([ids.tolist() for ids in IDS]),
    "table": pd.DataFrame({"label": 1, "length": ROWS}),
    "tokens counted by sentence": pd.Series(np.repeat(range(4), ROWS), name="sent_id").value_counts(sort=False),
    "by id": dict(zip("abcd", ROWS, strict=True)),
    "sequences": IDS,
    "packed": pack_sequence(IDS, enforce_sorted=False),
    "strings": ["a" * n for n in ROWS],
    "words": [["a"] * n for n in ROWS],
    "tagged": [(ids, ids.tolist(), "name") for ids in IDS],
    "time last": [(torch.ones(80, n), torch.ones(10)) for n in ROWS],
    "fields in a list": [[ids, ids, torch.ones(2)] for ids in IDS],
    "time last, in lists": [[[0.5] * n] * 80 for n in ROWS],
    "texts with ids": [(f"utt{9**i}", "a" * n, 1) for i, n in enumerate(ROWS)],
    "texts with their tokens": [{"text": "word " * len(ids), "input_ids": ids} for ids in IDS],
    "dicts": [{"ids": ids, "label": 1} for ids in IDS],
    "masks": [{"input_ids": ids, "attention_mask": ids > 0} for ids in PADDED],
    "named lengths": [{"x": torch.ones(20), "length": n} for n in ROWS],
    "padded beside lengths": TensorDataset(PADDED, torch.tensor([1, 2, 1, 2]), torch.tensor(ROWS)),
    "dataset": Noisy(),
    "stream": DataLoader(Stream(IDS), batch_size=2),
    "loader": DataLoader(Noisy(), batch_size=3, shuffle=True, drop_last=True),
    "part of a dataset": DataLoader([*IDS, torch.ones(99)], sampler=SubsetRandomSampler(range(4))),
    "tokenised in collate": DataLoader(
        ["word " * n for n in ROWS], collate_fn=lambda texts: torch.ones(len(texts), len(texts[0].split()))
    ),
}


@pytest.mark.parametrize("form", SOURCES)
def test_lengths_are_found_in_the_order_of_the_rows(form):
    assert as_lengths(SOURCES[form]).rows().tolist() == ROWS


@pytest.mark.parametrize("source", [Counter(ROWS), pd.Series(ROWS, name="seq_len").value_counts()])
def test_tallies_are_histograms(source):
    assert as_lengths(source) == as_lengths(ROWS)


def test_a_name_is_a_file_or_a_preset(tmp_path):
    (tmp_path / "squad").write_text("5\n")
    assert as_lengths(str(tmp_path / "squad")).count == 1
    assert as_lengths("SQuAD").count == rp.read_lengths("squad").count == 88_641


def test_equal_lengths_are_not_taken_for_padding():
    assert as_lengths(TensorDataset(torch.ones(4, 6, 2), torch.arange(4))).rows().tolist() == [6] * 4


def test_an_ambiguous_source_names_a_way_out_that_works(tmp_path):
    with pytest.raises(InputError, match=r"source.*target.*Give a list of the lengths"):
        as_lengths([Pair(ids, ids[1:]) for ids in IDS])
    table = pd.DataFrame({"src_len": ROWS, "tgt_len": ROWS[::-1]})
    with pytest.raises(InputError, match=r"Choose one with table\[name\]"):
        as_lengths(table)
    assert as_lengths(table["src_len"]).rows().tolist() == ROWS
    table.to_csv(path := tmp_path / "pairs.csv")
    with pytest.raises(InputError, match=r"rp\.read_lengths takes column="):
        as_lengths(path)
    assert as_lengths(rp.read_lengths(path, column="src_len")).rows().tolist() == ROWS


def test_measuring_a_loader_moves_no_generator_or_sampler():
    generator, sampler = torch.Generator().manual_seed(1), rp.BucketBatchSampler(ROWS, 2)

    def states():
        tensors = [torch.get_rng_state().tolist(), generator.get_state().tolist()]
        return tensors, random.getstate(), np.random.get_state()[2], sampler.state_dict()

    before = states()
    as_lengths(DataLoader(Noisy(), shuffle=True, generator=generator))
    as_lengths(DataLoader(Noisy(), shuffle=True))
    as_lengths(DataLoader(Noisy(), batch_sampler=sampler))
    assert states() == before


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ([], "no lengths"),
        ([3, -1], "item 1.*negative"),
        ([3, 1.5], "fractional"),
        ([3, None], "item 1"),
        ([3, 10**400], "limit"),
        ([True, False], "item 0"),
        (pd.Series([3, None]), "missing"),
        (["12", "7"], "text"),
        ([(5, 2), (7, 1)], "2 values"),
        (pd.Series(ROWS).value_counts(), "may be a histogram"),
        (PADDED, "shape"),
        (TensorDataset(PADDED), "padded"),
        ({5: 2}, "Counter"),
        (5, "type int"),
        ("wikipeda", "preset"),
        (Stream(iter(IDS)), "only once"),
        (DataLoader(IDS, batch_size=None), "batch_size=None"),
    ],
)
def test_what_cannot_be_measured_is_refused(source, cause):
    with pytest.raises(InputError, match=cause):
        as_lengths(source)


@pytest.mark.parametrize(
    "source",
    [
        pd.DataFrame({"length": ROWS}).groupby("length").size(),
        TensorDataset(PADDED.flip(1), torch.tensor(ROWS)),
        [{"ids": row, "attention_mask": (row == 0) * -1e4} for row in PADDED],
        [{"ids": row, "mask": row == 2} for row in IDS],
    ],
    ids=["groupby", "left-padded", "additive mask", "mask of words to predict"],
)
def test_lookalikes_give_the_real_lengths(source):
    assert sorted(as_lengths(source).rows()) == sorted(ROWS)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ([(PADDED, torch.tensor(ROWS))] * 2, "whole batches"),
        (TensorDataset(PADDED.flip(1)), "looks padded"),
        (TensorDataset(torch.ones(4, 80, 3000), torch.arange(4)), r"\(features, frames\)"),
        ([torch.ones(80, 50)] * 3, r"\(features, frames\)"),
        ([[[0.5] * 30] * 13] * 3, r"\(features, frames\)"),
        ([(torch.ones(9, 2), n) for n in ROWS], "may be its real length"),
        ([{"input_features": torch.ones(80, 300), "labels": ids} for ids in IDS], "input_features.*labels"),
        ([{"context": "word " * 9 * n, "answers": ["a"] * (1 + n // 4)} for n in ROWS], "context.*answers"),
        (pd.DataFrame({"length": ROWS, "label": 1}).value_counts(), "may be a histogram"),
        ([("a.wav", 0), ("long.wav", 1)], "file's name"),
        ([("a.wav", "cat", "spk1"), ("long.wav", "mouse", "spk2")], "file's name"),
        ([(Path("a"), "cat"), (Path("b"), "mouse")], "file's name"),
        ([("utt9", 312), ("utt10", 400)], "an id"),
        ([{"text": "a" * n, "duration": n / 7} for n in ROWS], "positions in a second"),
        (pd.DataFrame({"duration": [3, 4], "channel": 1}), r"table\[name\] \* rate"),
        (pd.DataFrame({"Unnamed: 0": [7, 12], "length": [3, 2]}), "value counts"),
        ([{"ids": row, "mask": row == 0} for row in PADDED], "looks padded"),
        (pd.DataFrame({"text": ["a" * n for n in ROWS]}).text.str.len().value_counts(), "may be a histogram"),
    ],
)
def test_lookalikes_that_cannot_be_told_are_refused(source, cause):
    with pytest.raises(InputError, match=cause):
        as_lengths(source)
