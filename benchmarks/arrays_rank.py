"""Each rank's part in arrays.py: `arrays_rank.py ROUNDS FILE`, under an MPI's own launcher.

rankmesh, on shared memory, and mpi4py take turns in the same processes.
"""

import json
import sys
import time
from collections.abc import Callable

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

import rankmesh as rm
import rankmesh.array as ra
from examples.wave import advance

Array = NDArray[np.float64]
Contenders = dict[str, Callable[[], object]]

SIDE, WAVE_SIDE = 4096, 512
WORLD = MPI.COMM_WORLD


def numbered(side: int, **placing: object) -> ra.ShardedArray:
    return ra.fromfunction(lambda y, x: (y * side + x) / side**2, (side, side), **placing)


def subarrays(block: Array, axis: int) -> list[MPI.Datatype]:
    types = []
    for span in rm.partition(block.shape[axis], WORLD.size):
        sizes, starts = list(block.shape), [0, 0]
        sizes[axis], starts[axis] = len(span), span.start
        types.append(MPI.DOUBLE.Create_subarray(block.shape, sizes, starts).Commit())
    return types


def redistribution(allocates: bool) -> Contenders:
    rows, columns = numbered(SIDE), ra.zeros((SIDE, SIDE), split=1)
    sent, received = subarrays(rows.local, 1), subarrays(columns.local, 0)

    def by_mpi() -> Array:
        out = np.empty_like(columns.local) if allocates else columns.local
        WORLD.Alltoallw([rows.local, sent], [out, received])
        return out

    def by_rankmesh() -> Array:
        if allocates:
            return rows.redistribute(1).local
        columns[...] = rows
        return columns.local

    for contender in (by_mpi, by_rankmesh):
        columns[...] = 0
        np.testing.assert_array_equal(contender(), numbered(SIDE, split=1).local)
    return {"mpi4py": by_mpi, "rankmesh": by_rankmesh}


def ghosts_by_hand(u: Array, periodic: bool) -> Callable[[], None]:
    """For blocks of rows, as on a 2 x 1 mesh. A fixed edge keeps its zeros, and needs no work."""
    up, down = WORLD.Create_cart([WORLD.size], [periodic]).Shift(0, 1)
    first, last, above, below = ([row, MPI.DOUBLE] for row in (u[1], u[-2], u[0], u[-1]))
    left, right, leftmost, rightmost = (u[1:-1, column] for column in (0, -1, 1, -2))

    def update() -> None:
        if periodic:
            left[...], right[...] = rightmost, leftmost
        WORLD.Sendrecv(first, up, 0, below, down, 0)
        WORLD.Sendrecv(last, down, 1, above, up, 1)

    return update


def ghosts(periodic: bool) -> Contenders:
    a = numbered(WAVE_SIDE, ghost=1)
    u = a.padded.copy()
    contenders = {
        "mpi4py": ghosts_by_hand(u, periodic),
        "rankmesh": lambda: a.update_ghosts(periodic),
    }
    for update in contenders.values():
        update()
    np.testing.assert_array_equal(a.padded, u)
    return contenders


def wave_step() -> Contenders:
    """Both use the same arrays, since where those lie in memory moves the time by a tenth."""
    arrays = [numbered(WAVE_SIDE, ghost=1) for _ in range(2)]
    speed = ra.full((WAVE_SIDE, WAVE_SIDE), 0.4)
    blocks, speeds = [each.padded for each in arrays], speed.local
    updates = [ghosts_by_hand(block, False) for block in blocks]

    def by_mpi() -> None:
        updates[0]()
        advance(*blocks, speeds)
        for pair in (arrays, blocks, updates):
            pair.reverse()

    def by_rankmesh() -> None:
        arrays[0].update_ghosts()
        advance(arrays[0].padded, arrays[1].padded, speed.local)
        for pair in (arrays, blocks, updates):
            pair.reverse()

    return {"mpi4py": by_mpi, "rankmesh": by_rankmesh}


CASES: dict[str, tuple[Callable[[], Contenders], int]] = {
    "Rows to columns, into an array": (lambda: redistribution(False), 2),
    "Rows to columns, into a new array": (lambda: redistribution(True), 2),
    "Wave step": (wave_step, 30),
    "Ghost update, fixed edges": (lambda: ghosts(False), 1000),
    "Ghost update, periodic": (lambda: ghosts(True), 1000),
}


def contest(contenders: Contenders, calls: int, rounds: int) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(rounds):
        for name, call in list(contenders.items())[:: 1 if turn % 2 else -1]:
            call()
            WORLD.Barrier()
            began = time.perf_counter()
            for _ in range(calls):
                call()
            times[name].append(WORLD.allreduce(time.perf_counter() - began, MPI.MAX) / calls * 1e6)
    return times


if __name__ == "__main__":
    assert rm.world().engine == "shm"
    results = {
        name: contest(make(), calls, int(sys.argv[1])) for name, (make, calls) in CASES.items()
    }
    if WORLD.rank == 0:
        with open(sys.argv[2], "w") as file:
            json.dump(results, file)
