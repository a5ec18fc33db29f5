"""Ranks may reach one collective by different paths, at different times."""

import time
from functools import reduce

import numpy as np
import pytest

import rankmesh as rm

pytestmark = pytest.mark.only_on("shm", reason="these paths are the native ones")


def values(rank, turn, count):
    return (np.arange(count) % 251 + 1000 * rank + turn).astype(np.float32) / 7


@pytest.mark.ranks(1, 2, 3, 8)
def test_instant_queued_and_general_calls_meet(comm):
    """The lengths lie around each point where the layout in shared memory changes."""
    rank, size = comm.rank, comm.size
    plan, own = np.random.default_rng(0), np.random.default_rng(1 + rank)
    for turn in range(600):
        piece = int(plan.choice([1, 2, 47, 48, 50, 512, 1024, 2048, 4096, 4100, 100_000 // size]))
        name = plan.choice(
            ["all_reduce", "broadcast", "all_gather", "all_to_all", "reduce_scatter"]
        )
        count = piece * size if name in ("all_to_all", "reduce_scatter") else piece
        xs, mine = [values(r, turn, count) for r in range(size)], slice(rank * piece, None)
        expected = {
            "all_reduce": lambda: reduce(np.add, xs),  # noqa: B023
            "broadcast": lambda: xs[0],  # noqa: B023
            "all_gather": lambda: np.concatenate(xs),  # noqa: B023
            "all_to_all": lambda: np.concatenate([x[mine][:piece] for x in xs]),  # noqa: B023
            "reduce_scatter": lambda: reduce(np.add, xs)[mine][:piece],  # noqa: B023
        }[name]()
        way = own.choice(["plain", "plain", "late", "request", "strided", "general"])
        x = np.repeat(xs[rank], 2)[::2] if way == "strided" else xs[rank].copy()
        out = np.zeros_like(expected)
        time.sleep(0.0002) if way == "late" else None
        result = getattr(comm, name)(
            x, out=memoryview(out) if way == "general" else out, async_op=way == "request"
        )
        result.wait() if way == "request" else None
        assert np.array_equal(out, expected), (turn, name, way)
        if plan.random() < 0.2:
            comm.barrier(async_op=True).wait() if way == "request" else comm.barrier()


@pytest.mark.ranks(2, 3)
def test_an_instant_call_that_differs_writes_nothing(comm):
    comm.barrier()
    for _ in range(50):
        out = np.zeros(2, np.int32 if comm.rank else np.float32)
        with pytest.raises(rm.MismatchError):
            comm.all_reduce(np.ones_like(out), out=out)
        assert not out.any() and comm.all_reduce(np.ones(1)) == comm.size


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dtype", ["i2", "f4", "f8"])
def test_transposes_of_every_raggedness(comm, dtype):
    for shape in [(32, 32), (33, 47), (8, 300), (301, 515)]:
        x = np.arange(np.prod(shape)).astype(dtype).reshape(shape)
        assert np.array_equal(comm.all_reduce(x.T), 2 * x.T)
        frame = np.zeros((shape[1] + 2, shape[0] + 2), dtype)
        comm.broadcast(x, out=frame[1:-1, 1:-1].T)
        assert np.array_equal(frame, np.pad(x.T, 1))


@pytest.mark.ranks(2)
def test_large_arrays_of_the_pool_in_place_and_not(comm):
    x, out = (comm.empty(2_200_003, np.float32) for _ in range(2))
    for target in (out, x):
        x[:] = values(comm.rank, 0, len(x))
        comm.all_reduce(x, out=target)
        assert np.array_equal(target, values(0, 0, len(x)) + values(1, 0, len(x)))


def draw_call(rng, rank, size):
    """A call's name and keywords, every rank's input, and this rank's result."""
    name = rng.choice(
        ["all_reduce", "reduce", "scan", "reduce_scatter"] * 2
        + ["broadcast", "scatter", "gather", "all_gather", "all_to_all"]
    )
    shape = [int(rng.choice([0, 1, 2, 3, 7, 40])) for _ in range(2)]
    axis, root = int(rng.integers(2)), int(rng.integers(size))
    lengths = [shape[axis]] * size
    if name in ("gather", "all_gather", "all_to_all"):
        lengths = rng.choice([0, 1, 5, 90], size).tolist()
    shapes = [(n, shape[1]) if axis == 0 else (shape[0], n) for n in lengths]
    xs = [values(r, 0, a * b).reshape(a, b) for r, (a, b) in enumerate(shapes)]
    cuts = [rng.multinomial(n, [1 / size] * size).tolist() for n in lengths]
    op = rng.choice(["sum", hypot]) if "reduce" in name or name == "scan" else None
    fold = np.add if op == "sum" else hypot

    def piece(x, counts):
        return np.split(x, np.cumsum(counts)[:-1], axis)[rank]

    match name:
        case "all_reduce":
            return name, {"op": op}, xs, reduce(fold, xs)
        case "reduce":
            return name, {"op": op, "root": root}, xs, reduce(fold, xs) if rank == root else None
        case "scan":
            terms = xs[: rank + axis]
            result = reduce(fold, terms) if terms else None
            return name, {"op": op, "exclusive": not axis}, xs, result
        case "reduce_scatter":
            keywords = {"op": op, "axis": axis, "counts": cuts[0]}
            return name, keywords, xs, piece(reduce(fold, xs), cuts[0])
        case "broadcast":
            return name, {"root": root}, xs, xs[root]
        case "scatter":
            keywords = {"root": root, "axis": axis, "counts": cuts[0]}
            return name, keywords, xs, piece(xs[root], cuts[0])
        case "gather":
            result = np.concatenate(xs, axis) if rank == root else None
            return name, {"root": root, "axis": axis}, xs, result
        case "all_gather":
            return name, {"axis": axis}, xs, np.concatenate(xs, axis)
    keywords = {"split_axis": axis, "concat_axis": axis, "counts": cuts[rank]}
    return name, keywords, xs, np.concatenate(list(map(piece, xs, cuts)), axis)


def hypot(left, right):
    return np.hypot(left, 2 * right)  # So that the order shows.


@pytest.mark.ranks(1, 2, 3, 5)
def test_each_rank_takes_its_own_way_through_every_collective(comm):
    shared, own = np.random.default_rng(0), np.random.default_rng(1 + comm.rank)
    for turn in range(700):
        name, keywords, xs, expected = draw_call(shared, comm.rank, comm.size)
        is_late, is_request, is_strided, has_out, has_strided_out = own.random(5) < 0.3
        x = np.asfortranarray(xs[comm.rank]) if is_strided else xs[comm.rank]
        out = None
        if has_out and expected is not None:
            out = np.zeros_like(expected, order="F" if has_strided_out else "C")
        time.sleep(0.0002) if is_late else None
        result = getattr(comm, name)(x, **keywords, out=out, async_op=is_request)
        result = result.wait() if is_request else result
        assert out is None or result is out
        assert result is None if expected is None else np.array_equal(result, expected), (
            turn,
            name,
        )
