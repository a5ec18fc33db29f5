"""Torch's parallel frameworks give Gloo's numbers."""

import re
import sys
from pathlib import Path

import jobs
import pytest

torch = pytest.importorskip("torch")

pytestmark = [pytest.mark.xdist_group("frameworks"), pytest.mark.timeout(300)]


@pytest.fixture(
    scope="module", params=[[2], pytest.param([2, 4], marks=pytest.mark.exhaustive)], ids=str
)
def sizes(request):
    return request.param


@pytest.fixture(scope="module")
def results(tmp_path_factory, python_with_torch, sizes):
    jobs.require_namespaces("--net")
    directory, script = tmp_path_factory.mktemp("torch"), Path(__file__).with_name("frameworks.py")
    command = [sys.executable, jobs.LOOPBACK, *python_with_torch, script, directory, *sizes]
    with jobs.Started(command, directory, {"OMP_NUM_THREADS": 1}) as job:
        assert job.wait(280) == 0, job.so_far().err
    return lambda size: [
        torch.load(directory / f"{size}-{name}.pt") for name in ("rankmesh", "gloo")
    ]


@pytest.mark.parametrize(
    "name", ["ddp", "ddp_hooks", "dtensor", "tensor_parallel", "fsdp2", "pipeline", "checkpoints"]
)
def test_framework(results, name, sizes):
    if name == "pipeline" and torch.__version__ < "2.10":
        pytest.skip("pipelines of this release fail on Gloo too")
    size = sizes[-1]
    ours, theirs = (each[name] for each in results(size))
    assert theirs and all(each.isfinite().all() and each.any() for each in theirs)
    # Two terms add up alike in any order. Of more, Gloo rounds each partial sum of float16.
    tolerance = 0 if size == 2 else 1e-4 if name == "ddp_hooks" else 1e-6
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


def test_the_example_learns_alike_on_every_mesh(results, sizes):
    outputs = [each["example"] for size in sizes for each in results(size)]
    losses = [float(re.search(r"step 10: loss (\S+)", output)[1]) for output in outputs]
    assert losses == pytest.approx([losses[0]] * 2 * len(sizes), abs=2e-4)
    assert losses[0] < 3  # Guessing gives 3.47.
    assert f"dp={sizes[-1] // 2}, tp=2 on rankmesh" in outputs[-2]
