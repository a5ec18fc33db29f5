"""The script that each rank runs for jit.py: `jit_rank.py INTERFACE PATHS DIRECTORY`."""

import functools
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from peer_rank import loop

TURNS = 9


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

    once = jax.jit(all_reduce)
    repeated = jax.jit(lambda x, n: jax.lax.fori_loop(0, n, lambda _, y: all_reduce(y), x))

    def best_time(function: Any, *arguments: Any) -> float:
        times = []
        for _turn in range(TURNS):
            largest(0)
            began = time.perf_counter()
            function(*arguments).block_until_ready()
            times.append(time.perf_counter() - began)
        return largest(min(times))

    def measure(how: str, nbytes: int) -> tuple[float, bool]:
        x = jax.device_put(np.full(nbytes // 4, rank, np.float32))
        if how == "function":
            seconds, result = best_time(once, x), once(x)
        else:
            calls = min(1000, max(2, 2**23 // nbytes))
            seconds = (best_time(repeated, x, 1 + calls) - best_time(repeated, x, 1)) / calls
            result = repeated(x, 1)
        return seconds, not largest(int((np.asarray(result) != size - 1).any()))

    loop["serve"](measure, rank, directory)


if __name__ == "__main__":
    sys.path += sys.argv[2].split(os.pathsep)
    serve(sys.argv[1], sys.argv[3])
