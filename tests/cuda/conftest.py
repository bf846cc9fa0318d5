"""The CUDA check. It needs no Jupyter; `make cuda-check` runs it, and fails if there is no GPU."""

import os

import pytest
import torch


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        (pytest.fail if os.environ.get("RNNPROF_REQUIRE_CUDA") else pytest.skip)("torch sees no GPU")
    return torch.device("cuda")


@pytest.fixture
def two_gpus(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("torch sees only one GPU")
    return torch.device("cuda:0"), torch.device("cuda:1")


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """Such a test also runs on the CPU, so that it is kept in working order where there is no GPU."""
    return request.getfixturevalue("gpu") if request.param == "cuda" else torch.device("cpu")
