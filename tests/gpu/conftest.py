"""A test that takes `hardware` runs on a stand-in, and again on CUDA if there are enough GPUs."""

import functools
import os

import pytest


@functools.cache
def count_gpus():
    if not any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg"))):  # Spares importing torch.
        return 0
    import torch

    return torch.cuda.device_count()


def need_gpus(count):
    if count_gpus() < count:
        pytest.skip(f"needs {count} GPU{'s' * (count > 1)}")


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=pytest.mark.gpu)])
def hardware(request):
    if request.param == "cuda":
        parameters = request.node.callspec.params
        need_gpus(parameters.get("devices", parameters["_rank_count"]))
    return request.param


@pytest.fixture
def gpus():
    need_gpus(1)
    return count_gpus()
