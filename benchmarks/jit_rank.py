"""The script that each rank runs for jit.py: `jit_rank.py INTERFACE PATHS DIRECTORY`."""

import functools
import os
import sys
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import numpy as np
from peer_rank import loop

TURNS = 7


def serve(interface: str, directory: str) -> None:
    import jax

    all_reduce: Callable[[Any], Any]
    if interface == "mpi":
        import mpi4jax
        from mpi4py import MPI

        world = MPI.COMM_WORLD
        rank, size = world.rank, world.size
        all_reduce = functools.partial(mpi4jax.allreduce, op=MPI.MAX, comm=world.Dup())
        largest = functools.partial(world.allreduce, op=MPI.MAX)
    else:
        import rankmesh

        comm = rankmesh.world()
        rank, size = comm.rank, comm.size
        all_reduce = largest = functools.partial(comm.all_reduce, op="max")

    @functools.cache
    def prepare(how: str, nbytes: int) -> tuple[Any, Any, int]:
        x = jax.numpy.full(nbytes // 4, rank, np.float32)
        if how == "function":
            return jax.jit(all_reduce), x, 1
        calls = min(20_000, 2**26 // nbytes)
        return (
            jax.jit(lambda x: jax.lax.fori_loop(0, calls, lambda _, y: all_reduce(y), x)),
            x,
            calls,
        )

    def measure(how: str, nbytes: int) -> tuple[float, bool]:
        (function, x, calls), times = prepare(how, nbytes), []
        repeats = 1 if calls > 1 else min(30, 2**25 // nbytes)
        for _turn in range(TURNS):
            largest(0)
            began = time.perf_counter()
            for _ in range(repeats):
                result = function(x)
            result.block_until_ready()
            times.append((time.perf_counter() - began) / (calls * repeats))
        return largest(median(times)), not largest(int((np.asarray(result) != size - 1).any()))

    loop["serve"](measure, rank, directory)


if __name__ == "__main__":
    sys.path += sys.argv[2].split(os.pathsep)
    serve(sys.argv[1], sys.argv[3])
