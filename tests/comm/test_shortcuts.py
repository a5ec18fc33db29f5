"""Ranks may reach one collective by different paths, at different times."""

import inspect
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


def test_a_method_behind_a_door_is_still_a_method(comm):
    assert list(inspect.signature(comm.all_reduce).parameters) == ["x", "op", "out", "async_op"]
    assert "rank order" in rm.Communicator.all_reduce.__doc__
    assert rm.Communicator.all_reduce(comm, op="max", x=np.ones(1)) == 1
    for wrong in (lambda: comm.all_reduce(), lambda: comm.all_reduce(np.ones(1), x=np.ones(1))):
        with pytest.raises(TypeError, match="'x'"):
            wrong()
