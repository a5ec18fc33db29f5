"""Scenes for mpi4py, each giving what a rank has seen. `scenes.py DIRECTORY` saves it.

They cover what mpi4py's own suite does not: data that differs by rank and position, long messages,
and datatypes that differ between the two ends.
"""

import pickle
import sys
from pathlib import Path

import numpy as np

RANKS = 3
LONG = 30_000  # Elements of a message that is offered before it is sent.


def data(comm, *shape, dtype=float):
    return (
        (np.arange(np.prod(shape, dtype=int)) * 7 % 101 + 1000 * comm.rank)
        .reshape(shape)
        .astype(dtype)
    )


def blank(*shape, dtype=float):
    return np.full(shape, -1, dtype)


def ring(comm):
    return (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size


def datatypes_in_messages(MPI, comm):
    after, before = ring(comm)
    for rows in (4, LONG):
        column = MPI.DOUBLE.Create_vector(rows, 2, 5).Commit()
        scattered = MPI.DOUBLE.Create_indexed([3, 1, 2 * rows], [9, 0, 14]).Commit()
        for sent, due in [
            ([data(comm, rows, 5), 1, column], blank(3 * rows)),
            (data(comm, 2 * rows - 3), [blank(rows, 5), 1, column]),
            ([data(comm, rows, 5), 1, column], [blank(3 * rows + 20), 1, scattered]),
            (np.asfortranarray(data(comm, rows, 3)), blank(rows, 3)),
            (data(comm, rows), [blank(rows + 1), MPI.BYTE]),
            ([data(comm, rows), MPI.BYTE], [blank(rows, 5), 1, column]),
        ]:
            comm.Sendrecv(sent, after, 5, due, before, MPI.ANY_TAG, status := MPI.Status())
            assert status.source == before
            yield status.tag, status.count, due[0] if isinstance(due, list) else due
    record = np.dtype([("id", "i4"), ("mass", "f8")], align=True)
    struct = MPI.Datatype.Create_struct([1, 1], [0, 8], [MPI.INT, MPI.DOUBLE]).Commit()
    items = np.array([(comm.rank + i, i / 2) for i in range(4)], record)
    comm.Sendrecv_replace([items, struct], after, source=before)
    yield items["id"], items["mass"]


def send_modes(MPI, comm):
    after, before = ring(comm)
    for length in (0, 3, LONG):
        waiting = comm.Issend(data(comm, length), after, 1)
        comm.Probe(before, 1, status := MPI.Status())
        comm.Barrier()
        yield status.Get_count(MPI.DOUBLE), waiting.Test()
        comm.Barrier()
        receiving = comm.Irecv(out := blank(length + 1), before, 1)
        waiting.Wait()  # The receiver need not be waiting for its request.
        comm.Barrier()
        yield receiving.Wait(), out

    MPI.Attach_buffer(np.empty(2 * LONG))
    comm.Bsend(x := data(comm, LONG), after, 2)
    x[:] = 0
    comm.Mprobe(before, 2).Recv(out := blank(LONG))
    MPI.Detach_buffer()
    yield out

    column = MPI.DOUBLE.Create_indexed_block(1, [2, 0, 3]).Commit()
    x, out = data(comm, 4), blank(3)
    both = [comm.Send_init([x, 1, column], after, 3), comm.Recv_init(out, before, 3)]
    column.Free()
    for _ in range(3):
        x += 1
        MPI.Prequest.Startall(both)
        MPI.Request.Waitall(both)
        yield out.copy()

    unwanted = comm.Irecv(blank(1), tag=4)
    unwanted.Cancel()
    yield unwanted.Wait(status := MPI.Status()), status.Is_cancelled()


def moves(MPI, comm):
    rank, size = comm.rank, comm.size
    column = MPI.DOUBLE.Create_vector(4, 1, size).Create_resized(0, 8).Commit()
    comm.Gather(data(comm, 4), [out := blank(4, size), 1, column], root=1)
    yield out
    comm.Scatter([data(comm, 4, size), 1, column], out := blank(4), root=2)
    yield out
    comm.Alltoall([data(comm, 4, size), 1, column], out := blank(size, 4))
    yield out
    comm.Alltoall(MPI.IN_PLACE, out := data(comm, size, LONG))
    yield out
    comm.Bcast([out := data(comm, 4, size), 1, column] if rank else (out := data(comm, 4)))
    yield out

    counts, places = [2 * each for each in range(size)], [20 - 6 * each for each in range(size)]
    own = data(comm, counts[rank]) if rank else np.array([], int)  # An empty one has any type.
    comm.Igatherv(own, [out := blank(21), counts, places, MPI.DOUBLE], root=1).Wait()
    yield out
    comm.Allgatherv(MPI.IN_PLACE, [out := data(comm, 21), (counts, places)])
    yield out
    comm.Scatterv([data(comm, 21), counts, places, MPI.DOUBLE], out := blank(counts[rank]), root=2)
    yield out

    def blocks(shape, axis):
        cut = [extent // size if at == axis else extent for at, extent in enumerate(shape)]
        starts = [[peer * cut[at] * (at == axis) for at in range(3)] for peer in range(size)]
        return [MPI.DOUBLE.Create_subarray(shape, cut, each).Commit() for each in starts]

    x, out, ones = data(comm, 20, 30 * size, 40), blank(20 * size, 30, 40), ([1] * size, [0] * size)
    comm.Alltoallw([x, ones, blocks(x.shape, 1)], [out, ones, blocks(out.shape, 0)])
    yield out


def reductions(MPI, comm):
    def multiply(left, right, datatype):
        a, b = (np.frombuffer(each, np.int64).reshape(-1, 2, 2) for each in (left, right))
        b[:] = a @ b

    product, matrix = MPI.Op.Create(multiply), MPI.INT64_T.Create_contiguous(4).Commit()
    x = data(comm, comm.size, 2, 2, dtype=np.int64) % 13
    for call in (comm.Allreduce, comm.Scan):
        call([x, matrix], [out := np.zeros_like(x), matrix], product)
        yield out
    comm.Reduce_scatter_block([x, matrix], [out := np.zeros_like(x[0]), matrix], product)
    yield out

    pairs = np.zeros(5, np.dtype([("value", "f8"), ("index", "i4")], align=True))
    pairs["value"], pairs["index"] = data(comm, 5) % 4, comm.rank
    for op in (MPI.MINLOC, MPI.MAXLOC):
        comm.Allreduce([pairs, MPI.DOUBLE_INT], [out := np.zeros_like(pairs), MPI.DOUBLE_INT], op)
        yield out["value"], out["index"]
    for op in (MPI.LAND, MPI.LOR, MPI.LXOR, MPI.BXOR, MPI.MIN):
        comm.Allreduce(MPI.IN_PLACE, out := data(comm, 9, dtype="i4") % 3, op)
        yield out
    # One rank's arguments are plain and the others' are not.
    x = np.asfortranarray(data(comm, 3, 2))
    comm.Allreduce([x, MPI.DOUBLE] if comm.rank else x, out := blank(6))
    yield out
    yield comm.allreduce([comm.rank]), comm.exscan(str(comm.rank)), comm.reduce(2, MPI.PROD, 1)


def neighbors(MPI, comm):
    for dims, periods in [([3, 1], [False, False]), ([3], [True]), ([2], [False])]:
        if grid := comm.Create_cart(dims, periods):
            slots = 2 * len(dims)
            grid.Neighbor_alltoall(data(comm, slots, 2), out := blank(slots, 2))
            yield out, grid.neighbor_alltoall([(comm.rank, slot) for slot in range(slots)])
    earlier, later = list(range(comm.rank)), list(range(comm.rank + 1, comm.size))
    graph = comm.Create_dist_graph_adjacent(earlier, later)
    counts = [each + 1 for each in earlier]
    graph.Neighbor_allgatherv(data(comm, comm.rank + 1), [out := blank(sum(counts)), counts])
    yield out, graph.neighbor_allgather(comm.rank)


def intercommunicators(MPI, comm):
    is_alone = comm.rank == 1
    inter = comm.Split(is_alone, -comm.rank).Create_intercomm(0, comm, 2 if is_alone else 1)
    yield inter.rank, inter.remote_size, inter.allgather(comm.rank)
    inter.Allreduce(data(comm, 4), out := blank(4))
    yield out
    inter.Reduce_scatter_block(data(comm, 4), out := blank(4 // inter.size))
    yield out
    inter.Gather(data(comm, 2), out := blank(4), MPI.ROOT if is_alone else 0)
    yield out
    if is_alone:
        inter.Probe(MPI.ANY_SOURCE, status=(status := MPI.Status()))
        inter.Recv(out := blank(3), status.source)
        yield out, status.source
    elif inter.rank == 1:
        inter.Ssend(data(comm, 2), 0)
    part = inter.Create(inter.group.Incl([inter.size - 1]))
    yield part and (part.size, part.remote_size), inter.Merge(is_alone).allgather(comm.rank)


def odd_arguments(MPI, comm):
    """An empty block has any type, and a bool is a root."""
    nothing = np.empty(0, "i" if comm.rank else "d")
    comm.Bcast(nothing)
    comm.Scatter(nothing, nothing.copy())
    comm.Allgather(MPI.IN_PLACE, nothing)
    yield comm.bcast(comm.rank, True), comm.gather(5, False), comm.scatter("abc", True)


def freed_while_in_use(MPI, comm):
    (after, before), own = ring(comm), comm.Dup()
    both = [own.Recv_init(out := blank(2), before), own.Send_init(data(comm, 2), after)]
    own.Free()
    MPI.Prequest.Startall(both)
    yield MPI.Request.Waitall(both), out


def subclasses(MPI, comm):
    class Polled(MPI.Request):
        def test(self):
            return self.Test()

    class Tagged(MPI.Intracomm):
        gather = allgather = isend = irecv = None

        def __new__(cls, comm=None):
            self = super().__new__(cls, comm)
            self.label = "new"
            return self

    own = Tagged(comm)
    yield Polled().test(), own.Dup().label, type(own.Split()).__name__
    yield own.reduce(1), own.allreduce(1), own.scan(1), own.sendrecv(1, comm.rank)
    comm.Barrier()  # On a network, that wildcard would fail if the others had left already.


SCENES = [
    datatypes_in_messages,
    send_modes,
    moves,
    reductions,
    neighbors,
    intercommunicators,
    odd_arguments,
    freed_while_in_use,
    subclasses,
]


def plain(value):
    if isinstance(value, tuple):
        return tuple(map(plain, value))
    return value.tolist() if isinstance(value, np.ndarray) else value or None


def play(scene, MPI, comm):
    return [plain(each) for each in scene(MPI, comm)]


if __name__ == "__main__":
    from mpi4py import MPI

    seen = {scene.__name__: play(scene, MPI, MPI.COMM_WORLD.Dup()) for scene in SCENES}
    Path(sys.argv[1], str(MPI.COMM_WORLD.rank)).write_bytes(pickle.dumps(seen))
