"""The everyday calls that torch.distributed has an idiom for, as set-up and code.

Its side starts from tensors that are ready, `t` of `x` and `u` of `y`, which share their memory.
"""

from everyday_calls import lines, round_trip

T = "t = torch.from_numpy(x)"
TU = f"{T}; u = torch.from_numpy(y)"
HALO = "a, b, c, d = (torch.from_numpy(y[row]) for row in (0, -1, -2, 1))"


def _number(call: str) -> tuple[str, str]:
    return "dtype = torch.float64 if type(x) is float else None", (
        f"t = torch.tensor(x, dtype=dtype); {call}; y = t.item()"
    )


def _fresh(make: str, call: str) -> tuple[str, str]:
    return T, f"u = {make}; {call}; y = u.numpy()"


IDIOMS = {
    "all_reduce_float": _number("comm.all_reduce(t)"),
    "all_reduce_int_max": _number("comm.all_reduce(t, comm.ReduceOp.MAX)"),
    "broadcast_int": _number("comm.broadcast(t, 0)"),
    "all_reduce": _fresh("t.clone()", "comm.all_reduce(u)"),
    "all_reduce_out": (TU, "u.copy_(t); comm.all_reduce(u)"),
    "all_reduce_mean_in_place": (TU, "comm.all_reduce(u); u /= size"),
    "all_reduce_async": _fresh("t.clone()", "comm.all_reduce(u, async_op=True).wait()"),
    "all_reduce_buckets_wait_all": (
        "ts, us = ([*map(torch.from_numpy, each)] for each in (x, y))",
        lines(
            "works = [comm.all_reduce(u.copy_(t), async_op=True) for t, u in zip(ts, us)]",
            "for work in works: work.wait()",
        ),
    ),
    "reduce_scatter": _fresh("t.new_empty(8)", "comm.reduce_scatter_single(u, t)"),
    "broadcast_numpy_root": _fresh("t.clone()", "comm.broadcast(u, int(root))"),
    "reduce": (T, "u = t.clone(); comm.reduce(u, 0); y = None if rank else u.numpy()"),
    "scatter_out": (
        "u = torch.from_numpy(y); ts = None if rank else [*torch.from_numpy(x).chunk(size)]",
        "comm.scatter(u, ts, 0)",
    ),
    "halo_isend_irecv": (
        HALO,
        lines(
            "works = [comm.irecv(a, left, tag=0), comm.irecv(b, right, tag=1),",
            "         comm.isend(c, right, tag=0), comm.isend(d, left, tag=1)]",
            "for work in works: work.wait()",
        ),
    ),
    "halo_sendrecv": (
        HALO,
        lines(
            "work = comm.isend(c, right); comm.recv(a, left); work.wait()",
            "work = comm.isend(d, left); comm.recv(b, right); work.wait()",
        ),
    ),
    "send_recv_tag_per_step": (
        T,
        lines(
            "step = next(steps); u = torch.empty_like(t); y = u.numpy()",
            round_trip("comm.send(t, right, tag=step)", "comm.recv(u, left, tag=step)"),
        ),
    ),
    "broadcast_object": ("", "box = [x]; comm.broadcast_object_list(box); y = box[0]"),
    "all_gather_object": ("", "y = [None] * size; comm.all_gather_object(y, x)"),
    "gather_object": ("", "y = None if rank else [None] * size; comm.gather_object(x, y)"),
    "scatter_object": ("", "box = [None]; comm.scatter_object_list(box, x); y = box[0]"),
    "send_recv_object": (
        "box = [None]",
        round_trip(
            "comm.send_object_list([x], right)", "comm.recv_object_list(box, left); y = box[0]"
        ),
    ),
    "all_reduce_tensor": ("", "y = t.clone(); comm.all_reduce(y)"),
    "broadcast_tensor_in_place": ("", "comm.broadcast(y, 0)"),
    "all_gather_tensor": ("", "y = t.new_empty(2 * size, 8); comm.all_gather_single(y, t)"),
}
