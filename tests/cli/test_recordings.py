import gzip
import json
import struct
import subprocess
import sys
import tracemalloc
import zlib

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from jupyter_rnnprof.cli.main import main
from jupyter_rnnprof.recording.recorder import Recorder


@pytest.fixture
def path(tmp_path):
    torch.manual_seed(0)
    rnn, conv = nn.GRU(2, 3), nn.Conv1d(3, 1, 1)
    with Recorder(tmp_path / "layers.safetensors") as recorder:
        packed = pack_padded_sequence(torch.randn(5, 3, 2), [3, 5, 1], enforce_sorted=False)
        conv(rnn(packed)[0].data.T).square().sum().backward()
    recorder.save()
    return recorder.path


def rewrite(path, change):
    """Change a recording and put its checksums right, as a faulty writer would have."""
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors, manifest = {key: each.clone() for key, each in load_file(path).items()}, json.loads(metadata["manifest"])
    change(tensors, manifest["calls"])
    manifest["checksums"] = {key: zlib.crc32(each.numpy().tobytes()) for key, each in tensors.items()}
    text = json.dumps(manifest)
    del metadata["layout"]  # As the first release wrote it.
    save_file(tensors, path, metadata | {"manifest": text, "checksum": str(zlib.crc32(text.encode()))})


def with_header(content, change):
    (size,) = struct.unpack("<Q", content[:8])
    change(header := json.loads(content[8 : 8 + size]))
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + content[8 + size :]


def refusal(capsys, *words):
    assert main(list(map(str, words))) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "layers.safetensors" in line
    return line


def test_inspect_lists_names_shapes_and_types_and_values_on_request(path, capsys):
    assert main(["inspect", str(path)]) == 0
    listing = capsys.readouterr().out
    assert "weight_hh_l0.grad gradient (9, 3) float32 108 B" in " ".join(listing.split())
    assert "Step 0: conv (Conv1d" in listing
    assert "[3 5 1]" not in listing
    assert main(["inspect", str(path), "--layer", "rnn", "--values", "lengths"]) == 0
    shown = capsys.readouterr().out
    assert shown.endswith("lengths =\n    [3 5 1]\n")
    assert "conv" not in shown
    assert "rnn, conv" in refusal(capsys, "inspect", path, "--layer", "head")


def test_inspect_prints_bfloat16_and_scalars_without_torch(tmp_path):
    table = nn.Embedding.from_pretrained(torch.tensor([[1.5, -2.0]], dtype=torch.bfloat16))
    with Recorder(tmp_path / "table.safetensors") as recorder:
        table(torch.tensor(0))
    recorder.save()
    code = "import sys; sys.modules['torch'] = None; from jupyter_rnnprof.cli.main import main; main()"
    words = [sys.executable, "-c", code, "inspect", recorder.path, "--values"]
    shown = subprocess.run(words, capture_output=True, text=True, check=True).stdout
    assert "input =\n    0\n" in shown
    assert "output =\n    [1.5 -2]\n" in shown


def test_replay_checks_each_layer_and_times_packed_against_dense(path, capsys):
    assert main(["replay", str(path), "--budget", "0.5"]) == 0
    lines = {line.split()[0]: line for line in capsys.readouterr().out.splitlines() if line}
    assert lines["rnn"].endswith("matches")
    assert lines["Calls:"] == "Calls: 2 matching."
    flops_per_step = 2 * 3 * 3 * (2 + 3)
    assert lines["packed"].endswith(f"{9 * flops_per_step} FLOP")
    assert lines["dense"].endswith(f"{15 * flops_per_step / 1000} kFLOP")


@pytest.mark.parametrize(
    ("key", "factor", "named"),
    [
        ("h_n", 1.01, "h_n"),
        ("weight_hh_l0 (gradient)", 1.01, "the gradient of weight_hh_l0"),
        ("output", torch.nan, "output"),
    ],
)
def test_replay_fails_when_a_result_differs(path, capsys, key, factor, named):
    rewrite(path, lambda tensors, calls: tensors[f"0/rnn/{key}"].mul_(factor))
    assert main(["replay", str(path), "--no-compare"]) == 1
    assert f"DIFFERS: {named} in step 0" in capsys.readouterr().out
    assert main(["replay", str(path), "--no-compare", "--tolerance", "0.02"]) == (key == "output")


DAMAGE = {
    "cut short": lambda content: content[:-5],
    "claims a header": lambda content: struct.pack("<Q", 2**60) + content[8:],
    "is empty": lambda content: b"",
    "match their checksum": lambda content: content[:-1] + bytes([content[-1] ^ 1]),
    "manifest does not match": lambda content: content.replace(b'hidden_size\\":3', b'hidden_size\\":4'),
    "header is wrong": lambda c: with_header(c, lambda header: header["0/rnn/input"].update(shape=[10**6, 10**6])),
    "newer release": lambda c: with_header(c, lambda header: header["__metadata__"].update(version="2")),
    "is not an rnnprof recording": lambda content: with_header(content, lambda header: header.pop("__metadata__")),
    "types and shapes": lambda c: with_header(c, lambda header: header["0/rnn/input"].update(dtype="I32")),
    "shapes do not match": lambda c: with_header(c, lambda header: header["0/rnn/input"]["shape"].reverse()),
    "as text": lambda content: content.decode("latin-1").encode("utf-16"),
    "gzip": gzip.compress,
    "not an rnnprof": lambda content: b"\x80\x04\x95 a pickle",
}


@pytest.mark.parametrize("command", ["inspect", "replay"])
@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_recording_is_refused_with_little_memory(path, capsys, command, cause):
    refusal(capsys, command, path.with_name("absent") / path.name)  # So that imports are not measured.
    path.write_bytes(DAMAGE[cause](path.read_bytes()))
    tracemalloc.start()
    try:
        assert cause in refusal(capsys, command, path)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


CLAIMS = {
    "hidden size": lambda tensors, calls: calls[0]["settings"].update({"config.hidden_size": 10**8}),
    "layers": lambda tensors, calls: calls[0]["settings"].update({"config.num_layers": 10**12}),
    "text for a size": lambda tensors, calls: calls[0]["settings"].update({"config.input_size": "2"}),
    "padding": lambda tensors, calls: calls[1]["settings"].update({"config.padding": [10**11]}),
    "batch sizes": lambda tensors, calls: tensors["0/rnn/batch_sizes"].mul_(10**10),
    "order": lambda tensors, calls: tensors["0/rnn/sorted_indices"].add_(7),
    "lengths": lambda tensors, calls: tensors["0/rnn/lengths"].mul_(10**10),
    "empty and vast": lambda tensors, calls: tensors.update({"0/rnn/input": torch.empty(2**40, 0)}),
    "no weight": lambda tensors, calls: calls[0]["tensors"].pop("weight_hh_l0"),
    "no tensor": lambda tensors, calls: tensors.pop("0/rnn/output"),
    "no state": lambda tensors, calls: calls[0]["tensors"].pop("h_n"),
    "no input": lambda tensors, calls: calls[0]["tensors"].pop("input"),
}


@pytest.mark.parametrize("claim", CLAIMS)
def test_a_recording_whose_claims_cannot_be_is_refused(path, capsys, claim):
    rewrite(path, CLAIMS[claim])
    assert "damaged" in refusal(capsys, "replay", path)


def many_names_for_one_tensor(tensors, calls):
    tensors["large"] = torch.zeros(2**18)
    calls[1]["tensors"] |= {f"copy{number}": {"role": "input", "key": "large"} for number in range(4000)}


def vast_hidden_padding(tensors, calls):
    calls[1]["settings"] |= {
        "config.padding": [4 * 10**10],
        "config.stride": [10**10],
        "config.padding_mode": "replicate",
    }


@pytest.mark.parametrize("change", [many_names_for_one_tensor, vast_hidden_padding])
def test_a_small_file_cannot_ask_for_a_vast_replay(path, capsys, change):
    rewrite(path, change)
    assert main(["replay", str(path), "--no-compare"]) == 0
    shown = capsys.readouterr().out
    assert "not checked: it would work on" in shown
    assert "Calls: 1 matching, 1 not checked." in shown


def test_a_replay_that_checks_nothing_does_not_pass(path, capsys):
    rewrite(path, lambda tensors, calls: [call.update(standard="os.system") for call in calls])
    assert "no call that can be checked" in refusal(capsys, "replay", path)


def test_a_folder_of_ranks_or_a_profile_is_named_for_what_it_is(path, capsys):
    path.rename(path.with_name("rank-00000.safetensors"))
    assert main(["replay", str(path.parent)]) == 2
    assert capsys.readouterr().err.endswith("rank-00000.safetensors.\n")
    path.write_text('{"format":"rnnprof.profile"}')
    assert "rnnprof report" in refusal(capsys, "inspect", path)


def test_a_device_that_is_not_here_is_one_line(path, capsys):
    assert main(["replay", str(path), "--device", "cuda:99"]) == 2
    assert len(capsys.readouterr().err.splitlines()) == 1
