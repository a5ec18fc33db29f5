"""Each rank's part in engines.py: `engine_rank.py mpi|gloo named|default ROUNDS FILE CASE...`.

The contenders are a plain library and rankmesh on top of it, either with that engine named or with
the engine that rankmesh picks by default. They live in the same processes and use the same arrays.
A case is written as "all_reduce:4096". Rank 0 writes a line of JSON to the file for each.
"""

import json
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import hosts
import numpy as np
from peer_rank import MPI_CALLS, TORCH_CALLS, TORCH_IN_PLACE

import rankmesh as rm
from rankmesh.cli.benchmark.loop import Floats, Library, Timer, buffers
from rankmesh.cli.benchmark.rank import CALLS

SAMPLES_PER_TURN = 3
COUNTED_CALLS = 3


def mpi_contenders(settings: Mapping[str, Any]) -> dict[str, Library]:
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    ours = adopted(partial(rm.from_mpi4py, world, **settings), CALLS, ("broadcast",))
    return {"plain": Library(world, world.rank, world.size, MPI_CALLS), **ours}


def gloo_contenders(settings: Mapping[str, Any]) -> dict[str, Library]:
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    plain = Library(dist, rank, size, TORCH_CALLS, TORCH_IN_PLACE, torch.from_numpy)
    # In place as torch's is, so that both do the same work.
    calls = CALLS | {"all_reduce": "comm.all_reduce(x, out=x)"}
    return {"plain": plain, **adopted(partial(rm.from_torch, **settings), calls, TORCH_IN_PLACE)}


def adopted(
    adopt: Callable[..., rm.Communicator], calls: Mapping[str, str], in_place: tuple[str, ...]
) -> dict[str, Library]:
    comm = adopt()
    return {"rankmesh": Library(comm, comm.rank, comm.size, calls, in_place)}


def link_bytes(library: Library, op: str, x: Floats, out: Floats, calls: int) -> int:
    """What one call puts on the link, both ways together, with a barrier's few bytes."""
    barrier, sample = library.bind("barrier", x, out), library.bind(op, x, out)
    barrier(1)
    before = hosts.traffic()
    sample(calls)
    barrier(1)
    return hosts.traffic().since(before).total // calls


def contest(timers: Mapping[str, Timer], op: str, nbytes: int, rounds: int) -> dict[str, Any]:
    """Every contender's time in each round, and the bytes that it sends."""
    x, out = buffers(op, nbytes, timers["plain"].library.size)
    turns = [(name, timer.prepare(op, nbytes, x, out)) for name, timer in timers.items()]
    times: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(rounds):
        for name, time_case in turns:
            times[name].append(time_case(SAMPLES_PER_TURN if nbytes < 2**24 else 1) * 1e6)
        turns.append(turns.pop(0))  # Each in turn goes first.
    for name, timer in timers.items():
        if not timer.verify(op, x, out):
            raise ValueError(f"{name} gave a wrong result in {op} of {nbytes} B")
    calls = COUNTED_CALLS if nbytes < 2**24 else 1
    sent = {name: link_bytes(timer.library, op, x, out, calls) for name, timer in timers.items()}
    return {"op": op, "bytes": nbytes, "rounds_us": times, "link_bytes": sent}


def main(engine: str, choice: str, rounds: str, path: str, *cases: str) -> None:
    np.seterr(over="ignore")  # Small arrays are summed in place until they are infinite.
    settings = {"engine": engine} if choice == "named" else {}
    contenders = {"mpi": mpi_contenders, "gloo": gloo_contenders}[engine](settings)
    timers = {name: Timer(library) for name, library in contenders.items()}
    for case in cases:
        op, nbytes = case.split(":")
        record = contest(timers, op, int(nbytes), int(rounds))
        if contenders["plain"].rank == 0:
            with open(path, "a") as file:
                print(
                    json.dumps({"engine": contenders["rankmesh"].comm.engine} | record), file=file
                )


if __name__ == "__main__":
    main(*sys.argv[1:])
