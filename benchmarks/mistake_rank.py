"""One rank making one mistake on one library: `mistake_rank.py rankmesh|mpi|gloo NUMBER WARM`.

Each case returns whether its result is right. Where there is no right result, coming back at all
is wrong. The peers' environments run this file too, so it needs only NumPy and the library.
"""

import json
import os
import signal
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Library(NamedTuple):
    """Each library's own calls, which all work in place here."""

    rank: int
    all_reduce: Callable[..., object]
    broadcast: Callable[..., object]
    send: Callable[..., object]
    recv: Callable[..., object]
    barrier: Callable[[], object]
    new_barrier: Callable[[], Callable[[], object]]


def open_rankmesh() -> Library:
    import rankmesh

    return library_on(rankmesh.world())


def library_on(comm: Any) -> Library:
    return Library(
        comm.rank,
        lambda x, op="sum": comm.all_reduce(x, op, out=x),
        lambda x, root: comm.broadcast(x, root, out=x),
        comm.send,
        lambda x, source: comm.recv(source, out=x),
        comm.barrier,
        lambda: comm.dup().barrier,
    )


def open_mpi() -> Library:
    from mpi4py import MPI

    comm = MPI.COMM_WORLD
    return Library(
        comm.rank,
        lambda x, op="sum": comm.Allreduce(MPI.IN_PLACE, x, getattr(MPI, op.upper())),
        comm.Bcast,
        comm.Send,
        comm.Recv,
        comm.Barrier,
        lambda: comm.Dup().Barrier,
    )


def open_gloo() -> Library:
    from functools import partial

    import torch.distributed as dist
    from torch import from_numpy

    dist.init_process_group("gloo")
    return Library(
        dist.get_rank(),
        lambda x, op="sum": dist.all_reduce(from_numpy(x), getattr(dist.ReduceOp, op.upper())),
        lambda x, root: dist.broadcast(from_numpy(x), root),
        lambda x, dest: dist.send(from_numpy(x), dest),
        lambda x, source: dist.recv(from_numpy(x), source),
        dist.barrier,
        lambda: partial(dist.barrier, dist.new_group()),
    )


CASES: list[tuple[str, int, Callable[[Library], object]]] = []


def case(title: str, ranks: int = 2) -> Callable[[Callable[[Library], object]], None]:
    return lambda function: CASES.append((title, ranks, function))


def numbers(lib: Library, shape: Any = 6, dtype: Any = np.float32) -> Any:
    return (np.arange(np.prod(shape)).reshape(shape) + 10 * lib.rank).astype(dtype)


@case("all_reduce, different lengths")
def _(lib: Library) -> None:
    lib.all_reduce(numbers(lib, 6 + lib.rank))


@case("float32 against int32")
def _(lib: Library) -> None:
    lib.all_reduce(numbers(lib, dtype=[np.float32, np.int32][lib.rank]))


@case("2x3 against 3x2")
def _(lib: Library) -> None:
    lib.all_reduce(numbers(lib, [(2, 3), (3, 2)][lib.rank]))


@case("sum against max")
def _(lib: Library) -> None:
    lib.all_reduce(numbers(lib), ["sum", "max"][lib.rank])


@case("different roots")
def _(lib: Library) -> None:
    lib.broadcast(numbers(lib), lib.rank)


@case("broadcast against all_reduce")
def _(lib: Library) -> None:
    lib.all_reduce(numbers(lib)) if lib.rank else lib.broadcast(numbers(lib), 0)


@case("one rank raises")
def _(lib: Library) -> None:
    if lib.rank:
        raise LookupError("the program's own error")
    lib.barrier()


@case("one rank exits with 0")
def _(lib: Library) -> None:
    sys.exit(0) if lib.rank else lib.barrier()


@case("one rank is killed")
def _(lib: Library) -> None:
    os.kill(os.getpid(), signal.SIGKILL) if lib.rank else lib.barrier()


@case("both receive first")
def _(lib: Library) -> None:
    lib.recv(numbers(lib), 1 - lib.rank)


@case("both send 8 MB first")
def _(lib: Library) -> bool:
    x = numbers(lib, 2_000_000)
    lib.send(x, 1 - lib.rank)
    lib.recv(x, 1 - lib.rank)
    return np.array_equal(x, np.arange(2_000_000) + 10 * (1 - lib.rank))


@case("two communicators in opposite order")
def _(lib: Library) -> None:
    for barrier in [lib.new_barrier(), lib.new_barrier()][:: (-1) ** lib.rank]:
        barrier()


@case("C order against Fortran order")
def _(lib: Library) -> bool:
    x = np.array(numbers(lib, (2, 3)), order="F" if lib.rank else "C")
    lib.all_reduce(x)
    return np.array_equal(x, 2 * np.arange(6).reshape(2, 3) + 10)


@case("x[::2]")
def _(lib: Library) -> bool:
    x = numbers(lib)[::2]
    lib.all_reduce(x)
    return np.array_equal(x, [10, 14, 18])


@case("NaN in max")
def _(lib: Library) -> bool:
    x = numbers(lib, 2)
    x[lib.rank] = np.nan
    lib.all_reduce(x, "max")
    return bool(np.isnan(x).all())


@case("float16 sum over 8 ranks", ranks=8)
def _(lib: Library) -> bool:
    everyone = np.random.default_rng(0).standard_normal((8, 1000)).astype(np.float16)
    x = everyone[lib.rank].copy()
    lib.all_reduce(x)
    return np.array_equal(x, everyone.astype(np.float32).sum(0).astype(np.float16))


def warm_up(lib: Library, times: int) -> Library:
    """Makes each of the cases' calls correctly, so that a mistake meets whatever is cached."""
    for _ in range(times):
        for shape, dtype in [(6, np.float32), (6, np.int32), ((2, 3), np.float32), (6, np.float16)]:
            lib.all_reduce(numbers(lib, shape, dtype))
        lib.all_reduce(numbers(lib), "max")
        lib.broadcast(numbers(lib), 0)
        lib.broadcast(numbers(lib), 1)
        for sender in (0, 1):
            (lib.send if lib.rank % 2 == sender else lib.recv)(numbers(lib), lib.rank ^ 1)

    def new_barrier() -> Callable[[], object]:
        barrier = lib.new_barrier()
        for _ in range(times):
            barrier()
        return barrier

    return lib._replace(new_barrier=new_barrier)


def report(event: str, detail: object) -> None:
    os.write(1, f"event: {json.dumps([event, time.monotonic(), detail])}\n".encode())


if __name__ == "__main__":
    library = {"rankmesh": open_rankmesh, "mpi": open_mpi, "gloo": open_gloo}[sys.argv[1]]()
    library = warm_up(library, int(sys.argv[3]))
    library.barrier()
    report("start", os.getpid())
    try:
        report("result", bool(CASES[int(sys.argv[2])][2](library)))
    except Exception as error:
        report("error", type(error).__name__)
        raise
