"""The everyday grid: small calls as programs make them, each beside its nearest mpi4py idiom.

Both sides leave the same result in `y`, and allocate it or not alike. Where mpi4py has several
natural idioms, all are timed and the quickest counts. What a program would work out once, such as
an `MPI.Op` or counts that never change, is worked out before the timing.

The code sees `np`, `rm` or `MPI`, `comm`, `rank`, `size`, and its neighbours in a ring, `left` and
`right`. `x` is this rank's input, and `xs` has every rank's.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from textwrap import indent


@dataclass(frozen=True)
class Call:
    topic: str
    name: str
    ours: str
    mpi: str | Sequence[str]
    expected: str
    x: str = "filled(r, 16)"
    """The input of rank `r`."""
    setup: str = ""
    """Run on both sides, whenever the input has been made anew."""
    ours_once: str = ""
    mpi_once: str = ""

    @property
    def mpi_idioms(self) -> list[str]:
        return [self.mpi] if isinstance(self.mpi, str) else list(self.mpi)

    def __str__(self) -> str:
        parts = [("x of rank r", self.x), ("setup", self.setup)]
        parts += [("rankmesh, once", self.ours_once), ("rankmesh", self.ours)]
        parts += [("mpi4py, once", self.mpi_once), *(("mpi4py", each) for each in self.mpi_idioms)]
        shown = (f"  {label:16}{indent(code, ' ' * 18).lstrip()}" for label, code in parts if code)
        return "\n".join([self.name, *shown])


def lines(*statements: str) -> str:
    return "\n".join(statements)


def round_trip(send: str, receive: str) -> str:
    """Once around the ring, which needs no buffering to be safe."""
    return lines("if rank == 0:", f"    {send}; {receive}", "else:", f"    {receive}; {send}")


COUNTS = "counts = [2 + r for r in range(size)]; total = sum(counts)"
PIECE = "[sum(counts[:rank]) :][: counts[rank]]"
HALO = "np.vstack([xs[left][-2], xs[rank][1:-1], xs[right][1]])"
METRICS = "{'rank': r, 'step': 100, 'loss': 0.25, 'phase': 'train'}"
FLOAT32 = "filled(r, 16, np.float32)"
TENSOR = "import torch; t = torch.tensor(x)"
OUR_RING = "ring = comm.cartesian([size], periodic=True)"
MPI_RING = "ring = comm.Create_cart([size], periods=[True])"

NUMBERS = [
    Call(
        "numbers",
        "all_reduce_float",
        x="1.5 + r",
        ours="y = comm.all_reduce(x)",
        mpi=[
            "y = comm.allreduce(x)",
            "a = np.array(x); comm.Allreduce(MPI.IN_PLACE, a); y = a.item()",
        ],
        expected="sum(xs)",
    ),
    Call(
        "numbers",
        "all_reduce_int_max",
        x="7 + r",
        ours="y = comm.all_reduce(x, 'max')",
        mpi=[
            "y = comm.allreduce(x, MPI.MAX)",
            "a = np.array(x); comm.Allreduce(MPI.IN_PLACE, a, MPI.MAX); y = a.item()",
        ],
        expected="max(xs)",
    ),
    Call(
        "numbers",
        "all_reduce_bool_and",
        x="r == 0",
        ours="y = comm.all_reduce(x, 'and')",
        mpi=[
            "y = comm.allreduce(x, MPI.LAND)",
            "a = np.array(x); comm.Allreduce(MPI.IN_PLACE, a, MPI.LAND); y = a.item()",
        ],
        expected="all(xs)",
    ),
    Call(
        "numbers",
        "all_reduce_numpy_scalar",
        x="np.float64(1.5 + r)",
        ours="y = comm.all_reduce(x)",
        mpi="a = np.empty(1); comm.Allreduce(x, a); y = a[0]",
        expected="sum(xs)",
    ),
    Call(
        "numbers",
        "broadcast_int",
        x="7 + r",
        ours="y = comm.broadcast(x)",
        mpi=["y = comm.bcast(x)", "a = np.array(x); comm.Bcast(a); y = a.item()"],
        expected="xs[0]",
    ),
    Call(
        "numbers",
        "all_gather_int",
        x="7 + r",
        ours="y = comm.all_gather(x)",
        mpi="y = np.empty(size, int); comm.Allgather(np.array(x), y)",
        expected="np.array(xs)",
    ),
    Call(
        "numbers",
        "exclusive_scan_int",
        x="7 + r",
        ours="y = comm.scan(x, exclusive=True) or 0",
        mpi=[
            "y = comm.exscan(x) or 0",
            "a = np.array(x); comm.Exscan(MPI.IN_PLACE, a); y = a.item() if rank else 0",
        ],
        expected="sum(xs[:rank])",
    ),
]

REDUCTIONS = [
    Call(
        "reductions",
        "all_reduce",
        ours="y = comm.all_reduce(x)",
        mpi="y = np.empty(16); comm.Allreduce(x, y)",
        expected="sum(xs)",
    ),
    Call(
        "reductions",
        "all_reduce_out",
        setup="y = np.zeros(16)",
        ours="comm.all_reduce(x, out=y)",
        mpi="comm.Allreduce(x, y)",
        expected="sum(xs)",
    ),
    Call(
        "reductions",
        "all_reduce_mean_in_place",
        x=FLOAT32,
        setup="y = x",
        ours="comm.all_reduce(y, 'mean', out=y)",
        mpi="comm.Allreduce(MPI.IN_PLACE, y); y /= size",
        expected="sum(xs) / size",
    ),
    Call(
        "reductions",
        "all_reduce_op_from_config",
        ours_once="""import tomllib; op = tomllib.loads('op = "max"')['op']""",
        mpi_once="op = MPI.MAX",
        ours="y = comm.all_reduce(x, op)",
        mpi="y = np.empty(16); comm.Allreduce(x, y, op)",
        expected="np.max(xs, axis=0)",
    ),
    Call(
        "reductions",
        "all_reduce_own_function",
        ours_once="def norm(a, b): return np.hypot(a, b)",
        mpi_once=lines(
            "def norm(a, b, datatype):",
            "    b = np.frombuffer(b)",
            "    np.hypot(np.frombuffer(a), b, out=b)",
            "op = MPI.Op.Create(norm, commute=True)",
        ),
        ours="y = comm.all_reduce(x, norm)",
        mpi="y = np.empty(16); comm.Allreduce(x, y, op)",
        expected="np.hypot.reduce(xs)",
    ),
    Call(
        "reductions",
        "scan",
        ours="y = comm.scan(x)",
        mpi="y = np.empty(16); comm.Scan(x, y)",
        expected="sum(xs[: rank + 1])",
    ),
    Call(
        "reductions",
        "reduce_scatter",
        x="filled(r, 8 * size)",
        ours="y = comm.reduce_scatter(x)",
        mpi="y = np.empty(8); comm.Reduce_scatter_block(x, y)",
        expected="np.split(sum(xs), size)[rank]",
    ),
]

ROOTED = [
    Call(
        "rooted",
        "broadcast_numpy_root",
        setup="root = np.int64(0)",
        ours="y = comm.broadcast(x, root)",
        mpi="y = x if rank == 0 else np.empty(16); comm.Bcast(y, root)",
        expected="xs[0]",
    ),
    Call(
        "rooted",
        "reduce",
        ours="y = comm.reduce(x, root=0)",
        mpi="y = np.empty(16) if rank == 0 else None; comm.Reduce(x, y, root=0)",
        expected="sum(xs) if rank == 0 else None",
    ),
    Call(
        "rooted",
        "gather",
        ours="y = comm.gather(x, root=0)",
        mpi="y = np.empty(16 * size) if rank == 0 else None; comm.Gather(x, y, root=0)",
        expected="np.concatenate(xs) if rank == 0 else None",
    ),
    Call(
        "rooted",
        "scatter_out",
        x="filled(r, 8 * size) if r == 0 else None",
        setup="y = np.zeros(8)",
        ours="comm.scatter(x, root=0, out=y)",
        mpi="comm.Scatter(x, y, root=0)",
        expected="np.split(xs[0], size)[rank]",
    ),
]

COUNTED = [
    Call(
        "counts",
        "all_gather_uneven",
        x="filled(r, 2 + r)",
        mpi_once=COUNTS,
        ours="y = comm.all_gather(x)",
        mpi="y = np.empty(total); comm.Allgatherv(x, [y, counts])",
        expected="np.concatenate(xs)",
    ),
    Call(
        "counts",
        "all_gather_return_counts",
        x="filled(r, 2 + r)",
        ours="y = comm.all_gather(x, return_counts=True)",
        mpi=[
            lines(
                gather,
                "a = np.empty(sum(counts)); comm.Allgatherv(x, [a, counts])",
                "y = a, counts",
            )
            for gather in (
                "counts = comm.allgather(len(x))",
                "n = np.empty(size, int); comm.Allgather(np.array(len(x)), n); counts = n.tolist()",
            )
        ],
        expected="np.concatenate(xs), [len(each) for each in xs]",
    ),
    Call(
        "counts",
        "scatter_counts",
        x="filled(r, sum(range(2, 2 + size))) if r == 0 else None",
        setup=COUNTS,
        ours="y = comm.scatter(x, counts=counts)",
        mpi="y = np.empty(counts[rank]); comm.Scatterv([x, counts] if rank == 0 else None, y)",
        expected=f"xs[0]{PIECE}",
    ),
    Call(
        "counts",
        "all_to_all_return_counts",
        x="filled(r, sum(range(2, 2 + size)))",
        setup="counts = np.arange(2, 2 + size)",
        ours="y = comm.all_to_all(x, counts=counts, return_counts=True)",
        mpi=lines(
            "n = np.empty(size, int); comm.Alltoall(counts, n); received = n.tolist()",
            "a = np.empty(sum(received)); comm.Alltoallv([x, counts.tolist()], [a, received])",
            "y = a, received",
        ),
        expected=f"np.concatenate([each{PIECE} for each in xs]), [2 + rank] * size",
    ),
]

SHAPES = [
    Call(
        "shapes",
        "all_gather_columns",
        x="filled(r, (4, 4))",
        ours="y = comm.all_gather(x, axis=1)",
        mpi=lines(
            "a = np.empty((size, 4, 4)); comm.Allgather(x, a)",
            "y = a.swapaxes(0, 1).reshape(4, -1)",
        ),
        expected="np.hstack(xs)",
    ),
    Call(
        "shapes",
        "all_to_all_rows_to_columns",
        x="filled(r, (4, 4 * size))",
        ours="y = comm.all_to_all(x, split_axis=1, concat_axis=0)",
        mpi=lines(
            "y = np.empty((4 * size, 4))",
            "comm.Alltoall(x.reshape(4, size, 4).swapaxes(0, 1).copy(), y)",
        ),
        expected="np.hsplit(np.vstack(xs), size)[rank]",
    ),
    Call(
        "shapes",
        "all_reduce_strided",
        x="filled(r, (16, 4))",
        ours="y = comm.all_reduce(x[:, 0])",
        mpi="y = x[:, 0].copy(); comm.Allreduce(MPI.IN_PLACE, y)",
        expected="sum(xs)[:, 0]",
    ),
    Call(
        "shapes",
        "all_gather_transposed",
        x="filled(r, (8, 2))",
        ours="y = comm.all_gather(x.T)",
        mpi="y = np.empty((2 * size, 8)); comm.Allgather(x.T.copy(), y)",
        expected="np.hstack(xs).T",
    ),
    Call(
        "shapes",
        "all_reduce_changing_length",
        x="filled(r, 128, np.float32)",
        setup="from itertools import cycle; lengths = cycle(range(128, 0, -1))",
        ours="n = next(lengths); y = comm.all_reduce(x[:n])",
        mpi="n = next(lengths); y = np.empty(n, np.float32); comm.Allreduce(x[:n], y)",
        expected="sum(xs)",
    ),
]

REQUESTS = [
    Call(
        "requests",
        "all_reduce_async",
        ours="y = comm.all_reduce(x, async_op=True).wait()",
        mpi="y = np.empty(16); comm.Iallreduce(x, y).Wait()",
        expected="sum(xs)",
    ),
    Call(
        "requests",
        "all_reduce_buckets_wait_all",
        x="[filled(r, n, np.float32) for n in (32, 8, 16, 4)]",
        setup="y = [np.zeros_like(each) for each in x]",
        ours="rm.wait_all([comm.all_reduce(a, out=b, async_op=True) for a, b in zip(x, y)])",
        mpi="MPI.Request.Waitall([comm.Iallreduce(a, b) for a, b in zip(x, y)])",
        expected="[sum(bucket) for bucket in zip(*xs)]",
    ),
    Call(
        "requests",
        "irecv_wait_any",
        setup="y = [np.zeros(16), np.zeros(16)]",
        ours=lines(
            "requests = [comm.irecv(left, 0, out=y[0]), comm.irecv(right, 1, out=y[1])]",
            "comm.send(x, right, 0); comm.send(x, left, 1)",
            "index, _ = rm.wait_any(requests); requests[1 - index].wait()",
        ),
        mpi=lines(
            "requests = [comm.Irecv(y[0], left, 0), comm.Irecv(y[1], right, 1)]",
            "comm.Send(x, right, 0); comm.Send(x, left, 1)",
            "index = MPI.Request.Waitany(requests); requests[1 - index].Wait()",
        ),
        expected="[xs[left], xs[right]]",
    ),
]

MESSAGES = [
    Call(
        "messages",
        "halo_isend_irecv",
        x="filled(r, (6, 16))",
        setup="y = x",
        ours=lines(
            "rm.wait_all([comm.irecv(left, 0, out=y[0]), comm.irecv(right, 1, out=y[-1]),",
            "             comm.isend(y[-2], right, 0), comm.isend(y[1], left, 1)])",
        ),
        mpi=lines(
            "MPI.Request.Waitall([comm.Irecv(y[0], left, 0), comm.Irecv(y[-1], right, 1),",
            "                     comm.Isend(y[-2], right, 0), comm.Isend(y[1], left, 1)])",
        ),
        expected=HALO,
    ),
    Call(
        "messages",
        "halo_sendrecv",
        x="filled(r, (6, 16))",
        setup="y = x",
        ours=lines(
            "comm.sendrecv(y[-2], dest=right, source=left, out=y[0])",
            "comm.sendrecv(y[1], dest=left, source=right, out=y[-1])",
        ),
        mpi=lines(
            "comm.Sendrecv(y[-2], right, recvbuf=y[0], source=left)",
            "comm.Sendrecv(y[1], left, recvbuf=y[-1], source=right)",
        ),
        expected=HALO,
    ),
    Call(
        "messages",
        "send_recv_tag_per_step",
        setup="from itertools import cycle; steps = cycle(range(1000))",
        ours=lines(
            "step = next(steps)",
            round_trip("comm.send(x, right, tag=step)", "y = comm.recv(left, tag=step)"),
        ),
        mpi=lines(
            "step = next(steps)",
            round_trip(
                "comm.Send(x, right, tag=step)", "y = np.empty(16); comm.Recv(y, left, tag=step)"
            ),
        ),
        expected="xs[left]",
    ),
    Call(
        "messages",
        "recv_any_source_status",
        setup="a = np.zeros(16)",
        mpi_once="status = MPI.Status()",
        ours=round_trip(
            "comm.send(x, right, 7)",
            "_, status = comm.recv(out=a, return_status=True); y = a, status.source, status.tag",
        ),
        mpi=round_trip(
            "comm.Send(x, right, 7)",
            "comm.Recv(a, status=status); y = a, status.source, status.tag",
        ),
        expected="xs[left], left, 7",
    ),
    Call(
        "messages",
        "probe_then_recv",
        x="filled(r, 8 + r)",
        mpi_once="status = MPI.Status()",
        ours=round_trip(
            "comm.send(x, right)",
            "status = comm.probe(); y = comm.recv(status.source, status.tag)",
        ),
        mpi=round_trip(
            "comm.Send(x, right)",
            "comm.Probe(status=status); y = np.empty(status.Get_count(MPI.DOUBLE)); "
            "comm.Recv(y, status.source, status.tag)",
        ),
        expected="xs[left]",
    ),
]

OBJECTS = [
    Call(
        "objects",
        "broadcast_object",
        x=f"{METRICS} if r == 0 else None",
        ours="y = comm.broadcast_object(x)",
        mpi="y = comm.bcast(x)",
        expected="xs[0]",
    ),
    Call(
        "objects",
        "all_gather_object",
        x=METRICS,
        ours="y = comm.all_gather_object(x)",
        mpi="y = comm.allgather(x)",
        expected="xs",
    ),
    Call(
        "objects",
        "gather_object",
        x="(1.5 + r, 0.25)",
        ours="y = comm.gather_object(x)",
        mpi="y = comm.gather(x)",
        expected="xs if rank == 0 else None",
    ),
    Call(
        "objects",
        "scatter_object",
        x="[f'shard-{i}.npy' for i in range(size)] if r == 0 else None",
        ours="y = comm.scatter_object(x)",
        mpi="y = comm.scatter(x)",
        expected="xs[0][rank]",
    ),
    Call(
        "objects",
        "send_recv_object",
        x=METRICS,
        ours=round_trip("comm.send_object(x, right)", "y = comm.recv_object(left)"),
        mpi=round_trip("comm.send(x, right)", "y = comm.recv(source=left)"),
        expected="xs[left]",
    ),
]

COMMUNICATORS = [
    Call(
        "communicators",
        "neighbor_all_gather",
        ours_once=OUR_RING,
        mpi_once=MPI_RING,
        ours="y = ring.neighbor_all_gather(x)",
        mpi="y = np.empty((2, 16)); ring.Neighbor_allgather(x, y)",
        expected="[xs[left], xs[right]]",
    ),
    Call(
        "communicators",
        "neighbor_all_to_all_out",
        x="filled(r, (2, 16))",
        setup="y = np.zeros((2, 16)); faces, ghosts = list(x), list(y)",
        # Not periodic: MPIs disagree on the order of two edges that lead to the same rank.
        ours_once="line = comm.cartesian([size])",
        mpi_once="line = comm.Create_cart([size])",
        ours="line.neighbor_all_to_all(faces, out=ghosts)",
        mpi="line.Neighbor_alltoall(x, y)",
        expected="np.array([xs[left][1] * (rank > 0), xs[right][0] * (rank < size - 1)])",
    ),
    Call(
        "communicators",
        "all_reduce_on_mesh_axis",
        x="filled(r, (1, 64), np.float32)",
        ours_once="n = size if size % 2 else 2; mesh = comm.mesh(dp=size // n, tp=n)",
        mpi_once="n = size if size % 2 else 2; tp = comm.Split(rank // n)",
        ours="y = mesh['tp'].all_reduce(x)",
        mpi="y = np.empty((1, 64), np.float32); tp.Allreduce(x, y)",
        expected="sum(xs[rank - rank % n :][:n])",
    ),
    Call(
        "communicators",
        "intercomm_send_recv",
        setup="y = np.zeros(16); leads = rank in (0, size // 2)",
        ours_once="inter = comm.intercomm(rank < size // 2)",
        mpi_once=lines(
            "first = rank < size // 2",
            "inter = comm.Split(int(first)).Create_intercomm(0, comm, size // 2 if first else 0)",
        ),
        ours=lines(
            "if leads:", indent(round_trip("inter.send(x, 0)", "inter.recv(0, out=y)"), "    ")
        ),
        mpi=lines("if leads:", indent(round_trip("inter.Send(x, 0)", "inter.Recv(y, 0)"), "    ")),
        expected="xs[size // 2 - rank] if leads else np.zeros(16)",
    ),
]

# Last, so that the other calls are timed in processes that have imported neither framework.
FRAMEWORKS = [
    Call(
        "frameworks",
        "all_reduce_tensor",
        x=FLOAT32,
        setup=TENSOR,
        ours="y = comm.all_reduce(t)",
        mpi=[
            "y = torch.empty_like(t); comm.Allreduce(t, y)",
            "a = np.empty(16, np.float32); comm.Allreduce(t.numpy(), a); y = torch.from_numpy(a)",
        ],
        expected="torch.from_numpy(sum(xs))",
    ),
    Call(
        "frameworks",
        "all_reduce_tensor_out",
        x=FLOAT32,
        setup=f"{TENSOR}; y = torch.zeros(16)",
        ours="comm.all_reduce(t, out=y)",
        mpi=["comm.Allreduce(t, y)", "comm.Allreduce(t.numpy(), y.numpy())"],
        expected="torch.from_numpy(sum(xs))",
    ),
    Call(
        "frameworks",
        "broadcast_tensor_in_place",
        x=FLOAT32,
        setup=f"{TENSOR}; y = t",
        ours="comm.broadcast(y, out=y)",
        mpi=["comm.Bcast(y)", "comm.Bcast(y.numpy())"],
        expected="torch.from_numpy(xs[0])",
    ),
    Call(
        "frameworks",
        "all_gather_tensor",
        x="filled(r, (2, 8), np.int64)",
        setup=TENSOR,
        ours="y = comm.all_gather(t)",
        mpi=[
            "y = t.new_empty((2 * size, 8)); comm.Allgather(t, y)",
            lines(
                "a = np.empty((2 * size, 8), np.int64); comm.Allgather(t.numpy(), a)",
                "y = torch.from_numpy(a)",
            ),
        ],
        expected="torch.from_numpy(np.vstack(xs))",
    ),
    Call(
        "frameworks",
        "all_reduce_jax",
        x=FLOAT32,
        setup="import jax, jax.numpy as jnp; t = jnp.asarray(x)",
        ours="y = comm.all_reduce(t)",
        mpi=[
            f"a = np.empty(16, np.float32); comm.Allreduce([t, MPI.FLOAT], a); y = {convert}(a)"
            for convert in ("jnp.asarray", "jax.device_put")
        ],
        expected="jnp.asarray(sum(xs))",
    ),
]

CALLS = {
    call.name: call
    for calls in (
        *(NUMBERS, REDUCTIONS, ROOTED, COUNTED, SHAPES, REQUESTS),
        *(MESSAGES, OBJECTS, COMMUNICATORS, FRAMEWORKS),
    )
    for call in calls
}
