"""An mpi4py program that uses every kind of window, and records what each rank sees.

`window_scenes.py DIRECTORY [MODE]`. With `adapter` it imports rankmesh.MPI itself, with `denied`
the system refuses process_vm_readv and process_vm_writev, and with `python` no handler runs.
"""

import contextlib
import json
import sys
import time
from pathlib import Path

import numpy as np

if "adapter" in sys.argv:
    from rankmesh import MPI
else:
    from mpi4py import MPI

comm = MPI.COMM_WORLD
rank, size = comm.rank, comm.size
after, before = (rank + 1) % size, (rank - 1) % size
LENGTH = 48


@contextlib.contextmanager
def window(flavor, dtype="i8", length=LENGTH):
    """Gives it, this rank's array, and a function from a rank and an element to a displacement."""
    values = (np.arange(length) % 50 + 10 * rank).astype(dtype)
    unit, addresses = values.itemsize, None
    if flavor == "Create":
        win, own = MPI.Win.Create(values, unit, comm=comm), values
    elif flavor == "Create_dynamic":
        win, own, spare = MPI.Win.Create_dynamic(comm=comm), values, np.zeros(3)
        win.Attach(spare)
        win.Attach(own)
        win.Detach(spare)
        addresses = comm.allgather(MPI.Get_address(own))
    else:
        win = getattr(MPI.Win, flavor)(values.nbytes, unit, comm=comm)
        own = np.frombuffer(win, dtype)
        own[:] = values
    comm.Barrier()
    yield win, own, lambda target, index: addresses[target] + index * unit if addresses else index
    comm.Barrier()
    win.Free()


def datatypes(flavor):
    column = MPI.INT64_T.Create_vector(4, 1, 3).Commit()
    scattered = MPI.INT64_T.Create_indexed([1, 2, 1], [7, 0, 4]).Commit()
    x, outs = np.arange(12) + 100 * rank, np.zeros((4, 12), "i8")
    with window(flavor) as (win, own, at):
        win.Fence()
        win.Put(x[:2], after, at(after, 0))
        win.Put([x, 1, column], after, (at(after, 2), 1, scattered))
        win.Put([x, 4, MPI.INT64_T], after, [at(after, 10), 1, column])
        win.Put([x, (2, 5), MPI.INT64_T], rank, (at(rank, 20), 2))
        win.Put(x, MPI.PROC_NULL)
        for target in range(size):
            win.Accumulate([x, 1, scattered], target, (at(target, 24), 1, column))
            win.Accumulate(x[3:9], target, at(target, 40), MPI.MAX)
        win.Fence()
        win.Get(outs[0], before, at(before, 1))
        win.Get([outs[1], 1, scattered], before, (at(before, 24), 1, column))
        win.Get([outs[2], 8, MPI.INT64_T], after, (at(after, 3), 2, scattered))
        win.Get([outs[3], 1, column], after, (at(after, 40), 4, MPI.INT64_T))
        win.Fence(MPI.MODE_NOSUCCEED)
        return own.tolist(), outs.tolist()


def operations(flavor):
    seen = []
    logical = MPI.LAND, MPI.LOR, MPI.LXOR, MPI.BAND, MPI.BOR, MPI.BXOR
    for dtype in ("i4", "i2", "f8"):
        ops = MPI.SUM, MPI.PROD, MPI.MIN, MPI.MAX, MPI.NO_OP, *logical * ("i" in dtype), MPI.REPLACE
        x, found = np.array([3, 0, 20], dtype), np.zeros((len(ops) + 2, 4), dtype)
        with window(flavor, dtype) as (win, own, at):
            win.Lock_all()
            for turn, op in enumerate(ops):
                win.Get_accumulate(x, found[turn, :3], after, at(after, 4 * turn), op)
                win.Fetch_and_op(x[:1], found[turn, 3:], after, at(after, 4 * turn + 3), op)
            for turn, expected in enumerate([47, 10 * after + 47] * ("i" in dtype), -2):
                compared = np.array([expected], dtype)
                win.Compare_and_swap(x[:1], compared, found[turn, :1], after, at(after, 47))
                win.Flush(after)
            win.Unlock_all()
            comm.Barrier()
            win.Lock(rank)
            seen.append([own.tolist(), found.tolist()])
            win.Unlock(rank)
    return seen


def requests_on_much_data(flavor):
    length = 50_000
    x, found = np.arange(length) + rank, np.zeros((3, length), "i8")
    every_other = MPI.INT64_T.Create_vector(3000, 1, 2).Commit()
    with window(flavor, length=length) as (win, _, at):
        win.Lock(after, MPI.LOCK_SHARED)
        win.Rget(found[0], after, at(after, 0)).Wait()
        win.Rput(x, after, at(after, 0)).Wait()
        win.Flush_all()
        win.Raccumulate(x[:3000], after, (at(after, 1), 1, every_other)).Wait()
        win.Rget_accumulate(x, found[1], after, at(after, 0)).Wait()
        win.Flush(after)
        win.Get(found[2], after, at(after, 0))
        win.Flush_local(after)
        weighted = found @ np.arange(length)
        win.Unlock(after)
    return weighted.tolist()


def post_and_start(flavor):
    with window(flavor) as (win, own, at):
        origins, targets = win.group.Incl([before]), win.group.Incl([after])
        for turn in range(3):
            win.Post(origins)
            win.Start(targets)
            win.Put(x := own[turn : turn + 1] + 1, after, at(after, turn + 1))
            win.Complete()
            while not (win.Test() if turn % 2 else win.Wait()):
                time.sleep(0.001)
        return own[:4].tolist(), x.tolist(), win.flavor, win.attrs[1]


def locks(flavor):
    value = np.zeros(1, "i8")
    with window(flavor) as (win, _, at):
        for step in (1, 1, 1, 1, 0):
            if not step:
                comm.Barrier()
            win.Lock(0)
            win.Get(value, 0, at(0, 5))
            win.Flush(0)
            value += step
            win.Put(value, 0, at(0, 5))
            win.Unlock(0)
    return value.tolist()


def shared_memory():
    """The parts follow each other."""
    host = comm.Split_type(MPI.COMM_TYPE_SHARED)
    win = MPI.Win.Allocate_shared(8 * host.rank, 8, comm=host)
    np.frombuffer(win.tomemory(), "i8")[:] = host.rank
    win.Fence()
    first, unit = win.Shared_query(MPI.PROC_NULL)
    whole = MPI.buffer.fromaddress(first.address, 8 * sum(range(host.size)))
    sizes = [len(win.Shared_query(each)[0]) for each in range(host.size)]
    seen = np.frombuffer(whole, "i8").tolist(), unit, sizes
    win.Free()
    return seen


if "denied" in sys.argv:
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from seccomp_filter import READ, WRITE, deny

    deny(READ, WRITE)
if "python" in sys.argv:
    for name, method in list(vars(MPI.Win).items()):
        if hasattr(method, "__wrapped__") and callable(method):
            setattr(MPI.Win, name, method.__wrapped__)
record = {
    f"{scene.__name__} on {flavor}": scene(flavor)
    for scene in (datatypes, operations, requests_on_much_data, post_and_start, locks)
    for flavor in ("Create", "Allocate", "Create_dynamic")
}
record["shared memory"] = shared_memory()
Path(sys.argv[1], str(rank)).write_text(json.dumps(record))
