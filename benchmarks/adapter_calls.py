"""Everyday calls of mpi4py programs that the everyday grid lacks, since they are MPI's alone."""

from everyday_calls import COUNTS, METRICS, MPI_RING, PIECE, Call, lines, round_trip


def call(topic: str, name: str, code: str, expected: str, **more: str) -> Call:
    return Call(topic, name, "", code, expected, **more)


OUT = "y = np.zeros(16)"
GRID = "filled(r, (16, 16))"
COLUMN = "column = MPI.DOUBLE.Create_vector(16, 1, 16).Commit()"
PARTICLE = lines(
    "from mpi4py.util.dtlib import from_numpy_dtype",
    "particle = np.dtype([('position', 'f8', 3), ('id', 'i4')], align=True)",
    "datatype = from_numpy_dtype(particle).Commit()",
)
BLOCKS = lines(
    "def blocks(shape, axis):",
    "    starts = [[4 * r * (each == axis) for each in (0, 1)] for r in range(size)]",
    "    return [MPI.DOUBLE.Create_subarray(shape, (4, 4), each).Commit() for each in starts]",
    "sent, received = blocks((4, 4 * size), 1), blocks((4 * size, 4), 0)",
    "places = [1] * size, [0] * size",
)

_ALL = [
    call("queries", "Get_rank", "y = comm.Get_rank()", "rank"),
    call("queries", "Iprobe_nothing", "y = comm.Iprobe(MPI.ANY_SOURCE, 99)", "False"),
    call(
        "queries",
        "Test_pending",
        "y = request.Test()",
        "False",
        mpi_once="idle = comm.Dup(); request = idle.Irecv(np.zeros(1), left)",
    ),
    call("buffers", "Barrier", "y = comm.Barrier()", "None"),
    call(
        "buffers",
        "Allreduce_with_datatype",
        "comm.Allreduce([x, MPI.DOUBLE], [y, MPI.DOUBLE], op=MPI.SUM)",
        "sum(xs)",
        setup=OUT,
    ),
    call(
        "buffers",
        "Allreduce_logical_or",
        "comm.Allreduce(x, y, op=MPI.LOR)",
        "np.ones(1, 'i')",
        x="np.array([r], 'i')",
        setup="y = np.zeros(1, 'i')",
    ),
    call(
        "buffers",
        "Allreduce_maxloc",
        "comm.Allreduce([x, MPI.TWOINT], [y, MPI.TWOINT], op=MPI.MAXLOC)",
        "xs[-1]",
        x="np.array([7 + r, r], 'i')",
        setup="y = np.zeros(2, 'i')",
    ),
    call(
        "buffers",
        "Bcast_with_count",
        "comm.Bcast([y, 16, MPI.DOUBLE], root=0)",
        "xs[0]",
        setup="y = x",
    ),
    call(
        "buffers",
        "Alltoall",
        "comm.Alltoall(x, y)",
        "np.array([each[rank] for each in xs])",
        x="filled(r, (size, 8))",
        setup="y = np.zeros((size, 8))",
    ),
    call(
        "buffers",
        "Sendrecv_replace",
        "y[:] = x; comm.Sendrecv_replace(y, right, source=left)",
        "xs[left]",
        setup=OUT,
    ),
    call(
        "counts",
        "Gatherv",
        "comm.Gatherv(x, [y, counts, starts, MPI.DOUBLE] if rank == 0 else None, root=0)",
        "np.concatenate(xs) * (rank == 0)",
        x="filled(r, 2 + r)",
        setup=f"{COUNTS}; starts = [sum(counts[:r]) for r in range(size)]; y = np.zeros(total)",
    ),
    call(
        "counts",
        "Reduce_scatter",
        "comm.Reduce_scatter(x, y, counts)",
        f"sum(xs){PIECE}",
        x="filled(r, sum(range(2, 2 + size)))",
        setup=f"{COUNTS}; y = np.zeros(counts[rank])",
    ),
    call(
        "datatypes",
        "column_by_vector",
        "comm.Sendrecv([x, 1, column], right, 0, [last, 1, column], left)",
        "xs[left][:, 0]",
        x=GRID,
        setup="a = np.zeros((16, 16)); last, y = a.ravel()[15:], a[:, -1]",
        mpi_once=COLUMN,
    ),
    call(
        "datatypes",
        "cells_by_indexed",
        lines(
            "requests = [comm.Irecv([y, 1, cells], left), comm.Isend([x, 1, cells], right)]",
            "MPI.Request.Waitall(requests)",
        ),
        "xs[left] * np.isin(range(16), [0, 3, 4, 9, 10, 11])",
        setup=OUT,
        mpi_once="cells = MPI.DOUBLE.Create_indexed([1, 2, 3], [0, 3, 9]).Commit()",
    ),
    call(
        "datatypes",
        "Bcast_of_structs",
        "comm.Bcast([a, datatype])",
        "xs[0].astype('i')",
        setup="a = np.zeros(16, particle); a['id'] = x; y = a['id']",
        mpi_once=PARTICLE,
    ),
    call(
        "datatypes",
        "Alltoallw_of_subarrays",
        "comm.Alltoallw([x, places, sent], [y, places, received])",
        "np.hsplit(np.vstack(xs), size)[rank]",
        x="filled(r, (4, 4 * size))",
        setup="y = np.zeros((4 * size, 4))",
        mpi_once=BLOCKS,
    ),
    call(
        "requests",
        "persistent_halo",
        "MPI.Prequest.Startall(requests); MPI.Request.Waitall(requests)",
        "xs[left]",
        setup=f"{OUT}; requests = [comm.Recv_init(y, left), comm.Send_init(x, right)]",
    ),
    call(
        "requests",
        "isend_irecv_of_objects",
        "y = MPI.Request.waitall([comm.irecv(source=left), comm.isend(x, right)])[0]",
        "xs[left]",
        x=METRICS,
    ),
    call("objects", "allreduce_of_a_float", "y = comm.allreduce(x)", "sum(xs)", x="1.5 + r"),
    call(
        "objects",
        "reduce_of_an_int",
        "y = comm.reduce(x, op=MPI.MAX, root=0)",
        "max(xs) if rank == 0 else None",
        x="7 + r",
    ),
    call("objects", "scan_of_an_int", "y = comm.scan(x)", "sum(xs[: rank + 1])", x="7 + r"),
    call("objects", "sendrecv", "y = comm.sendrecv(x, right, source=left)", "xs[left]", x=METRICS),
    call(
        "objects",
        "alltoall",
        "y = comm.alltoall(x)",
        "[each[rank] for each in xs]",
        x="[(r, to) for to in range(size)]",
    ),
    call(
        "objects",
        "mprobe_then_recv",
        round_trip("comm.send(x, right)", "y = comm.mprobe().recv()"),
        "xs[left]",
        x=METRICS,
    ),
    call(
        "objects",
        "neighbor_allgather",
        "y = ring.neighbor_allgather(x)",
        "[xs[left], xs[right]]",
        x="7 + r",
        mpi_once=MPI_RING,
    ),
]
ADAPTER_CALLS = {each.name: each for each in _ALL}


def _large(label: str, n: int) -> list[Call]:
    """Each rank has `n` doubles for each other, and touches its input before every call."""
    shape = {"x": f"filled(r, (size, {n}))", "setup": f"y = np.zeros((size, {n}))"}
    v, own, touch = f"[{n}] * size", "np.array([each[rank] for each in xs])", "x += 0; comm."
    rows = max(n // 256, 1)
    subarrays = lines(
        f"def block(shape, start): return MPI.DOUBLE.Create_subarray(shape, ({rows}, 256), start)",
        f"sent = [block(({rows}, 256 * size), (0, 256 * r)).Commit() for r in range(size)]",
        f"due = [block(({rows} * size, 256), ({rows} * r, 0)).Commit() for r in range(size)]",
        "places = [1] * size, [0] * size",
    )
    firsts = "np.array([each[0] for each in xs])"
    forms = {
        "Gatherv": (f"Gatherv(x[0], [y, {v}])", f"{firsts} * (rank == 0)"),
        "Scatterv": (f"Scatterv([x, {v}], y[0])", "xs[0][rank] * (np.arange(size) == 0)[:, None]"),
        "Allgatherv": (f"Allgatherv(x[0], [y, {v}])", firsts),
        "Alltoallv": (f"Alltoallv([x, {v}], [y, {v}])", own),
        "Alltoallw": (
            "Alltoallw([x, places, sent], [y, places, due])",
            "np.array([each.reshape(-1, size, 256)[:, rank].ravel() for each in xs])",
        ),
    }
    return [
        call("large", f"{name}_{label}", touch + code, expected, mpi_once=subarrays, **shape)
        for name, (code, expected) in forms.items()
    ]


_SIZES = {"8KiB": 2**10, "64KiB": 2**13, "1MiB": 2**17, "16MiB": 2**21}
LARGE_CALLS = {each.name: each for size in _SIZES.items() for each in _large(*size)}
