"""A file of every format version that there has been still opens, and gives its figures."""

import pytest

import jupyter_rnnprof as rp
from jupyter_rnnprof.cli.main import main
from jupyter_rnnprof.records import storage
from jupyter_rnnprof.records.record import Record
from jupyter_rnnprof.replay.recording import file
from jupyter_rnnprof.replay.recording.manifest import Manifest
from tests.formats.samples import BATCHES, FOLDER, PACKED_MACS, PADDED_MACS, fields_of

PROFILE_VERSIONS = range(1, storage.VERSION + 1)


def macs(batches):
    return sum(PACKED_MACS * sum(lengths) + PADDED_MACS * len(lengths) * max(lengths) for lengths in batches)


@pytest.mark.parametrize(
    ("root", "name"), [(Record, f"profile-v{storage.VERSION}"), (Manifest, f"recording-v{file.VERSION}")]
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
    assert run._document().sections


@pytest.mark.parametrize(
    "name", [name.format(n) for n in PROFILE_VERSIONS for name in ("ranks-v{}", "merged-v{}.json")]
)
def test_ranks_open_from_their_folder_and_as_a_saved_merge(name):
    run = rp.load(FOLDER / name)
    assert run.forward.macs == macs(BATCHES[0]) + macs(BATCHES[1])
    assert "Missing: rank 2" in str(run)
    assert "Ranks" in [section.title for section in run._document().sections]


@pytest.mark.parametrize("version", range(1, file.VERSION + 1))
def test_a_recording_replays(version, capsys):
    assert main(["replay", str(FOLDER / f"recording-v{version}.safetensors"), "--no-compare"]) == 0
    assert "Calls: 2 matching." in capsys.readouterr().out
