"""The script that each rank runs for fft.py: `fft_rank.py PACKAGES DIRECTORY`."""

import functools
import sys
import time
from statistics import median
from typing import Any

import numpy as np
from mpi4py import MPI
from peer_rank import loop

comm = MPI.COMM_WORLD


@functools.cache
def prepare(edge: int) -> tuple[Any, Any]:
    from mpi4py_fft import PFFT, newDistArray

    # FFTW's measured plans differ from run to run by more than the libraries do.
    fft = PFFT(comm, (edge,) * 3, planner_effort="FFTW_ESTIMATE")
    u = newDistArray(fft, False)
    u[:] = np.random.default_rng(comm.rank).standard_normal(u.shape)
    return fft, u


def measure(_: str, edge: int) -> tuple[float, bool]:
    (fft, u), times = prepare(edge), []
    for _turn in range(max(3, 2**23 // edge**3)):
        comm.Barrier()
        began = time.perf_counter()
        back = fft.backward(fft.forward(u))
        times.append(time.perf_counter() - began)
    return comm.allreduce(median(times), MPI.MAX), comm.allreduce(np.allclose(back, u), MPI.LAND)


if __name__ == "__main__":
    sys.path.append(sys.argv[1])
    loop["serve"](measure, comm.rank, sys.argv[2])
