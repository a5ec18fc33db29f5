"""Each rank's part in windows.py. Rank 0 accesses rank 1, which waits in a barrier.

It prints as JSON the seconds of a call in the best batch of each case.
With the argument `rankmesh` it uses `comm.window`, and otherwise mpi4py's interface.
"""

import json
import sys
import timeit

import numpy as np

SIZES = {"8 B": 1, "4 KiB": 512, "1 MiB": 2**17, "16 MiB": 2**21}
BATCHES, BATCH_SECONDS = 15, 0.001
COLLECTIVE_CALLS = 300

# The call, its sizes, and its statement on `comm.window` and on `MPI.Win`.
UNDER_LOCK_ALL = [
    ("put", SIZES, "win.put(x, 1, index)", "win.Put(x, 1); win.Flush(1)"),
    ("get", SIZES, "win.get(1, index, out=out)", "win.Get(out, 1); win.Flush(1)"),
    ("fetch_add", ["8 B"], "win.fetch_add(1, 1, 0)", "win.Fetch_and_op(x, out, 1); win.Flush(1)"),
    ("accumulate", SIZES, "win.accumulate(x, 1, index)", "win.Accumulate(x, 1); win.Flush(1)"),
]
LOCKED = "with win.lock(1): win.put(x, 1, index)", "win.Lock(1); win.Put(x, 1); win.Unlock(1)"


def timer(statement, win, size):
    x = np.ones(SIZES[size], np.int64)
    names = {"win": win, "x": x, "out": x.copy(), "index": slice(len(x))}
    return timeit.Timer(statement, globals=names).timeit


def seconds(statement, win, size):
    batch = timer(statement, win, size)
    batch(2)
    calls = max(int(BATCH_SECONDS / (batch(3) / 3)), 1)
    return min(batch(calls) / calls for _ in range(BATCHES))


def together(batch):
    return min(batch(COLLECTIVE_CALLS) / COLLECTIVE_CALLS for _ in range(BATCHES))


def measure(win, rank, barrier, is_mpi):
    found = {}
    if rank == 0:
        if is_mpi:
            win.Lock_all()
        for call, sizes, *statements in UNDER_LOCK_ALL:
            found |= {f"{call}, {size}": seconds(statements[is_mpi], win, size) for size in sizes}
        if is_mpi:
            win.Unlock_all()
        found["lock, put 8 B, unlock"] = seconds(LOCKED[is_mpi], win, "8 B")
    barrier()
    if is_mpi:
        other = win.group.Excl([rank])
        statement = "win.Post(other); win.Start(other); win.Complete(); win.Wait()"
        batch = timeit.Timer(statement, globals={"win": win, "other": other}).timeit
        found["post, start, complete, wait"] = together(batch)
    batch = timer("win.Fence()" if is_mpi else "win.fence()", win, "8 B")
    return found | {"fence": together(batch)}


length = max(SIZES.values())
if sys.argv[1] == "rankmesh":
    import rankmesh

    comm = rankmesh.world()
    with comm.window(length, np.int64) as window:
        window.local[:] = 1
        window.fence()
        results = {"Allocate": measure(window, comm.rank, comm.barrier, False)}
else:
    from mpi4py import MPI

    comm, results = MPI.COMM_WORLD, {}
    for flavor, argument in ("Allocate", 8 * length), ("Create", np.empty(length, np.int64)):
        window = getattr(MPI.Win, flavor)(argument, 8, comm=comm)
        np.frombuffer(window.tomemory(), np.int64)[:] = 1
        comm.Barrier()
        results[flavor] = measure(window, comm.rank, comm.Barrier, True)
        window.Free()
if comm.rank == 0:
    print(json.dumps(results))
