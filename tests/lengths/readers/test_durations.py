import gzip
import json

import pytest

import jupyter_rnnprof as rp
from jupyter_rnnprof.lengths.sources import as_lengths
from jupyter_rnnprof.support.errors import InputError

SECONDS, FRAMES = [7.964, 1.005, 12.5, 1.0], [796, 101, 1250, 100]


def rows(template, header=""):
    return header + "".join(template.format(*item) + "\n" for item in enumerate(SECONDS))


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def cut(seconds):
    """A part of a longer recording, whose features cover all of it."""
    return {
        "id": "cut",
        "start": 3,
        "duration": seconds,
        "channel": 0,
        "supervisions": [{"id": "s", "start": 0, "duration": 0.5}],
        "features": {"num_frames": 6000, "num_features": 80, "duration": 60},
        "recording": {"sampling_rate": 16000, "num_samples": 960000, "duration": 60},
    }


def mixed(seconds):
    tracks = [{"cut": cut(0.75)}, {"cut": cut(seconds - 0.5), "offset": 0.5}, {"cut": cut(99), "mute": True}]
    return {"id": "mix", "tracks": tracks, "type": "MixedCut"}


MANIFESTS = {
    "cuts.jsonl.gz": gzip.compress(json_lines(map(cut, SECONDS)).encode()),
    "cuts.json": json.dumps([*map(cut, SECONDS)], indent=2),
    "mixed.jsonl": json_lines(map(mixed, SECONDS)),
    "some_mixed.jsonl": json_lines([cut(SECONDS[0]), *map(mixed, SECONDS[1:])]),
    "supervisions.jsonl": json_lines({"id": "s", "start": 2, "duration": s, "channel": [0, 1]} for s in SECONDS),
    "nemo.json": json_lines({"audio_filepath": "a.wav", "offset": 5, "duration": s, "text": "la"} for s in SECONDS),
    "speechbrain.csv": rows("u{0}, {1:.3f}, u{0}.wav, 19, LA", "ID, duration, wav, spk_id, wrd\n"),
    "speechbrain.json": json.dumps({f"u{i}": {"wav": "a.wav", "length": s} for i, s in enumerate(SECONDS)}),
    "utt2dur": rows("10{0} {1}"),
    "plain.txt": rows("{1}"),
    "commas.csv": rows("u{0};{1}", "id;Length (s)\n").replace(".", ","),
    "one_column.csv": rows("{1}", "seconds\n").replace(".", ","),
    "milliseconds.tsv": "clip\tduration[ms]\n" + "".join(f"a.mp3\t{round(1000 * s)}\n" for s in SECONDS),
    "beside_words.csv": rows("{1},{0}", "duration,n_words\n"),
}


@pytest.mark.parametrize("name", MANIFESTS)
def test_durations_are_read_at_a_rate_and_ask_for_one(read, name):
    assert read(MANIFESTS[name], name, rate=100).rows().tolist() == FRAMES
    with pytest.raises(InputError, match="rate="):
        read(MANIFESTS[name], name)


@pytest.mark.parametrize(
    ("name", "content"),
    [("dev_utt2dur", "a 3\nb 4\n"), ("one.json", json_lines([cut(7)])), ("mix.json", json_lines([mixed(7)]))],
)
def test_whole_seconds_are_still_seconds(read, tmp_path, name, content):
    assert read(content, name, rate=50).total == 350
    with pytest.raises(InputError, match=r"holds durations.*rp\.read_lengths takes rate="):
        as_lengths(tmp_path / name)


def test_frames_beside_durations_are_read_unless_a_rate_is_given(read):
    content = "duration,n_frames\n2,50\n4,100\n"
    assert 'column "n_frames": 2 rows, 150 positions' in repr(read(content))
    assert 'column "duration" at 100 positions a second: 2 rows, 600 positions' in repr(read(content, rate=100))


@pytest.mark.parametrize(
    ("name", "content", "column", "cause"),
    [
        ("utt2num_frames", "a 30\nb 40\n", None, "no durations"),
        ("a.csv", "id,length\na,30\nb,40\n", None, "no durations"),
        ("a.csv", "n_tokens,duration\n5,1.5\n", "n_tokens", "no durations"),
        ("a.csv", "id,duration_min\na,1.5\n", None, "no durations"),
        ("a.csv", "id,duration\na,7964\nb,12500\n", None, "may not be seconds"),
        ("a.csv", "id,duration\na,-1.5\n", None, "line 2.*negative"),
        ("a.csv", "id,duration\na,30000000.5\n", None, "line 2.*limit"),
        ("a.json", json_lines([{"offset": 5, "channel": 1}] * 2), None, "no column of lengths"),
        ("segments", "a rec 0 2.5\nb rec 2.5 7\n", None, "no column of lengths"),
        ("segments", "a rec 0 2.5\nb rec 2.5 7\n", 3, "no durations"),
        ("a.csv", "id,duration\na,1.000\nb,2.500\nc,730\n", None, "line 2.*ambiguous"),
        ("a.csv", "id,duration\na,0.0000562\nb,0.0000231\n", None, "may not be seconds"),
        ("utt2spk", "a 1272\nb 1462\n", None, "no column of lengths"),
        ("renamed", "a rec 0.5 2\nb rec 2.5 7\n", None, "ambiguous"),
    ],
)
def test_a_rate_is_refused_for_what_is_not_seconds(read, name, content, column, cause):
    with pytest.raises(InputError, match=cause):
        read(content, name, column=column, rate=100)


def test_a_rate_of_one_takes_durations_that_are_positions(read):
    assert read("id,duration\na,796\nb,1250\n", rate=1).total == 2046


@pytest.mark.parametrize("rate", [0, -1, float("nan"), float("inf"), True, "100"])
def test_a_rate_is_a_number_above_zero(read, rate):
    with pytest.raises(InputError, match="above 0"):
        read("1.5\n", rate=rate)


def test_a_preset_takes_no_rate():
    with pytest.raises(InputError, match="not seconds"):
        rp.read_lengths("librispeech", rate=100)
