"""One rank of busy.py: `busy_rank.py INTERFACE DIRECTORY`."""

import sys
import time

import numpy as np
from peer_rank import loop

WORK_MICROSECONDS = 150_000  # Of each of two ranks, in a round.
MOST_STEPS = 3000  # Some libraries lose a time slice in every step.

if sys.argv[1] == "mpi":
    from mpi4py.MPI import COMM_WORLD as comm

    all_reduce = comm.Allreduce
else:
    import rankmesh as rm

    comm = rm.world()

    def all_reduce(x, out):
        comm.all_reduce(x, out=out)


def measure(_: str, microseconds: int) -> tuple[float, bool]:
    """A step's work is anything up to twice the mean, in CPU time, and alike for all libraries."""
    steps = max(min(WORK_MICROSECONDS // microseconds, MOST_STEPS) * 2 // comm.size, 10)
    works = np.random.default_rng(comm.rank).uniform(0, 2e-6 * microseconds, steps).tolist()
    x, out, clock = np.ones(16), np.empty(16), time.thread_time
    all_reduce(x, out)
    start = time.perf_counter()
    for work in works:
        end = clock() + work
        while clock() < end:
            pass
        all_reduce(x, out)
    return (time.perf_counter() - start) / steps, bool((out == comm.size).all())


loop["serve"](measure, comm.rank, sys.argv[2])
