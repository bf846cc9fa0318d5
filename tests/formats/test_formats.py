"""A file of every format version that there has been still opens, and gives its figures."""

import json
import pickle

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

import jupyter_rnnprof as rp
from jupyter_rnnprof.cli.main import main
from jupyter_rnnprof.recording import file
from jupyter_rnnprof.recording.manifest import Manifest
from jupyter_rnnprof.results import storage
from jupyter_rnnprof.results.result import Result
from jupyter_rnnprof.speedup import patch, sampler
from jupyter_rnnprof.unpadding import unpad
from jupyter_rnnprof.views.document import stored
from jupyter_rnnprof.views.panel.sections import build
from tests.formats import interface, samples
from tests.formats.samples import BATCHES, FOLDER, PACKED_MACS, PADDED_MACS, fields_of

PROFILE_VERSIONS = range(1, storage.VERSION + 1)


def macs(batches):
    return sum(PACKED_MACS * sum(lengths) + PADDED_MACS * len(lengths) * max(lengths) for lengths in batches)


@pytest.mark.parametrize(
    ("root", "name"), [(Result, f"profile-v{storage.VERSION}"), (Manifest, f"recording-v{file.VERSION}")]
)
def test_the_stored_fields_change_only_with_the_format_version(root, name):
    way_out = "Raise the format's VERSION, add a migration, and run python -m tests.formats.samples."
    assert fields_of(root) == (FOLDER / f"{name}.fields").read_text(), way_out


def test_every_earlier_version_has_a_migration():
    assert sorted(storage.MIGRATIONS) == list(range(1, storage.VERSION))


@pytest.mark.parametrize("version", PROFILE_VERSIONS)
def test_a_profile_gives_its_figures_panel_and_what_if_with_no_model(version):
    run = rp.load(FOLDER / f"profile-v{version}.json")
    assert run.forward.macs == macs(BATCHES[0])
    assert run.forward.useful_macs == (PACKED_MACS + PADDED_MACS) * sum(map(sum, BATCHES[0]))
    assert run.compare().seconds["packed"] > 0
    imagined = run.what_if([10, 6, 3, 3], batch_size=2, batching="sorted")
    assert imagined.seconds > 0
    assert imagined.macs == macs([[10, 6], [3, 3]])
    assert build(run._result)[0].sections


def test_a_profile_from_before_the_leak_check_is_not_called_clean():
    assert rp.load(FOLDER / "profile-v1.json").leaks() is None


@pytest.mark.parametrize("version", PROFILE_VERSIONS[1:])
def test_a_saved_leak_is_shown_with_its_fix_and_a_clean_run_stays_clean(version):
    run, clean = (rp.load(FOLDER / f"{name}-v{version}.json") for name in ("leak", "profile"))
    (leak,) = run.leaks()
    assert (leak.kind, leak.layer, leak.cause, clean.leaks()) == ("output", "model.rnn", "reverse_direction", ())
    assert leak.code in [getattr(block, "code", None) for block in build(run._result)[0].blocks()]
    assert repr(run.diff(clean)).startswith("Mended: the leak at model.rnn")


@pytest.mark.parametrize(
    "name", [name.format(n) for n in PROFILE_VERSIONS for name in ("ranks-v{}", "merged-v{}.json")]
)
def test_ranks_open_from_their_folder_and_as_a_saved_merge(name):
    run = rp.load(FOLDER / name)
    assert run.forward.macs == macs(BATCHES[0]) + macs(BATCHES[1])
    assert "Missing: rank 2" in str(run)
    assert "Ranks" in [section.title for section in build(run._result)[0].sections]


@pytest.mark.parametrize("version", range(1, file.VERSION + 1))
def test_a_recording_replays(version, capsys):
    assert main(["replay", str(FOLDER / f"recording-v{version}.safetensors"), "--no-compare"]) == 0
    assert "Calls: 2 matching." in capsys.readouterr().out


@pytest.mark.parametrize("version", range(1, stored.VERSION + 1))
def test_a_notebooks_stored_panel_is_exported_with_its_figures(version, tmp_path, capsys):
    assert main(["report", str(FOLDER / f"notebook-v{version}.ipynb"), "-o", str(tmp_path / "report.html")]) == 0
    forward = f"{2 * macs(BATCHES[0]) / 1000:.1f} kFLOP"
    assert forward in capsys.readouterr().out
    assert forward in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", samples.SAMPLERS)
@pytest.mark.parametrize("version", range(1, sampler._STATE_VERSION + 1))
def test_a_sampler_resumes_with_the_batches_that_were_left(version, name):
    saved = json.loads((FOLDER / f"sampler-v{version}.json").read_text())[name]
    resumed = rp.BucketBatchSampler(samples.ROW_LENGTHS, **samples.SAMPLERS[name])
    resumed.load_state_dict(saved["state"])
    resumed.set_epoch(3)
    assert list(resumed) == saved["rest"] != []


@pytest.mark.parametrize("version", range(1, patch._PICKLE_VERSION + 1))
def test_a_pickled_model_is_still_accelerated_and_gives_the_stock_results(version):
    loaded = pickle.loads((FOLDER / f"accelerated-v{version}.pickle").read_bytes())
    packed = pack_sequence([torch.randn(length, 2) for length in (40, 25, 3)])
    for layer, stock in zip(loaded, samples.recurrent_layers(), strict=True):
        assert "accelerated=True" in repr(layer)
        torch.testing.assert_close(layer(packed)[0].data, stock(packed)[0].data)


@pytest.mark.parametrize("version", range(1, unpad._PICKLE_VERSION + 1))
def test_a_pickled_model_is_still_unpadded_and_gives_the_stock_results(version):
    loaded, tokens = pickle.loads((FOLDER / f"unpadded-v{version}.pickle").read_bytes()), torch.tensor([[1, 4, 2]])
    torch.testing.assert_close(loaded(tokens), samples.position_wise_layers()(tokens))
    assert "forward" in vars(loaded)
    assert "forward" not in vars(rp.unpad(loaded, undo=True))


def test_every_released_name_parameter_column_flag_and_route_is_still_there():
    assert set(interface.RELEASED.read_text().splitlines()) - interface.describe() == set()
