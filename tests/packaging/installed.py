"""Checks the rankmesh that this interpreter has installed, with no test dependencies.

It runs a 4-rank job in both ways, and every command. The ranks run this file too.
"""

import json
import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import ml_dtypes
import numpy as np

import rankmesh as rm
import rankmesh.array as ra

RANKS = 4
TIMEOUT = 120
COMMAND = Path(sys.executable).with_name("rankmesh")


def job(comm):
    assert (comm.size, comm.engine) == (RANKS, "shm")
    for dtype in (np.int64, np.float32, ml_dtypes.bfloat16):
        for length in (1, 2**20):
            total = comm.all_reduce(np.full(length, comm.rank, dtype))
            assert total.dtype == dtype and (total == 6).all()
    source, dest = comm.shift(periodic=True)
    assert comm.sendrecv(comm.rank, dest=dest, source=source, async_op=True).wait() == source
    assert comm.all_gather_object({comm.rank}) == [{rank} for rank in range(RANKS)]
    assert comm.mesh(dp=2, tp=2)["tp"].all_reduce(comm.rank) == (1, 5)[comm.rank // 2]
    assert (ra.arange(10, over=comm) * 2).sum() == 90
    a = ra.random.default_rng(0).normal(size=(20_000, 8), over=comm)
    x = a.gather()
    assert np.median(a) == np.median(x)
    assert np.allclose(np.fft.fft2(a).gather(), np.fft.fft2(x))
    assert np.allclose(np.linalg.qr(a).R.gather(), np.linalg.qr(x).R)
    return comm.rank


def job_that_loses_a_rank(comm):
    if comm.rank == 0:
        os._exit(1)
    return comm.shrink().size


def job_under_status(comm):
    if comm.rank == 0:
        assert "computing" in output_of("status")
    comm.barrier()


def output_of(*arguments):
    with tempfile.TemporaryDirectory() as directory:
        done = subprocess.run(
            [COMMAND, *arguments], cwd=directory, capture_output=True, text=True, timeout=TIMEOUT
        )
    assert (done.returncode, done.stderr) == (0, ""), done
    return done.stdout


def main():
    assert "site-packages" in Path(rm.__file__).parts, f"{rm.__file__} is not an installed copy"
    assert not any(map(find_spec, ["mpi4py", "torch"])), "the environment is not empty"
    script, ranks = Path(__file__).resolve(), list(range(RANKS))

    assert rm.launch(job, RANKS, timeout=TIMEOUT) == ranks
    assert sorted(map(int, output_of("run", f"-n{RANKS}", script, "job").split())) == ranks
    assert output_of("run", f"-n{RANKS}", "--mpi4py", script, "mpi4py").split() == ["6"] * RANKS
    assert rm.launch(job_that_loses_a_rank, 3, on_failure="continue", timeout=TIMEOUT)[1:] == [2, 2]
    rm.launch(job_under_status, 2, timeout=TIMEOUT)
    assert rm.__version__ in output_of("--version")
    assert json.loads(output_of("info", "--json"))["engines"]["shm"]["available"]
    assert "within a node" in output_of("layout", "dp=2", "tp=2")
    assert "all_reduce" in output_of(
        "bench", "--no-mpi", "--ops=all_reduce", "--sizes=8B", "--rounds=1"
    )


if sys.argv[1:] == ["job"]:
    print(job(rm.world()))
elif sys.argv[1:] == ["mpi4py"]:
    from mpi4py import MPI

    print(MPI.COMM_WORLD.allreduce(MPI.COMM_WORLD.rank))
else:
    main()
