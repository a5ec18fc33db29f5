"""What only the engines on a network do: deferring large arrays, and seeing deadlocks from afar."""

import inspect
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from comparing import assert_same
from oracle import MOVES, REDUCTIONS, draw_case, start_case

import rankmesh as rm
from rankmesh.engines.network import message_engine

pytestmark = [
    pytest.mark.hosts_matter,
    pytest.mark.only_on("mpi", "gloo", "shm+mpi", "shm+gloo", reason="it is about the network"),
]


def line():
    return inspect.currentframe().f_back.f_lineno


def deadlock_in(call):
    began = time.monotonic()
    with pytest.raises(rm.DeadlockError) as raised:
        call()
    assert time.monotonic() - began < 10
    return str(raised.value)


@pytest.mark.ranks(2, 3, 4)
def test_a_ring_of_receives_is_reported_with_every_line(comm):
    report, at = deadlock_in(lambda: comm.recv((comm.rank + 1) % comm.size)), line()
    assert report.count(f"test_across_hosts.py:{at} ") == comm.size
    assert f"recv(source=0) on {comm.name!r}" in report
    assert comm.all_reduce(1) == comm.size


@pytest.mark.parametrize("length", [4, 1_000_000])
@pytest.mark.ranks(3, 4)
def test_a_collective_that_one_rank_skips_names_only_that_one(comm, length):
    part, last = comm.dup(), comm.size - 1
    x = np.ones(length)
    report = deadlock_in(lambda: comm.recv(0) if comm.rank == last else part.all_reduce(x))
    assert f"waiting for rank {last}\n" in report and f"ranks 0-{last - 1} " in report
    comm.barrier()


@pytest.mark.ranks(3, 4)
def test_arrays_around_the_size_that_is_deferred(comm):
    rank, size = comm.rank, comm.size
    for nbytes in (2**power + more for power in (9, 13, 16, 19, 20) for more in (0, 8)):
        xs = [np.arange(nbytes // 8) + each for each in range(size)]
        uneven = [x if each == 1 else x[:each] for each, x in enumerate(xs)]
        requests = [
            comm.all_reduce(xs[rank], async_op=True),
            comm.broadcast(None if rank else xs[0], async_op=True),
            comm.all_gather(uneven[rank], async_op=True),
        ]
        assert_same(comm.scatter(xs[1], root=1), np.array_split(xs[1], size)[rank])
        assert comm.all_gather_object(uneven[rank].tobytes()) == [x.tobytes() for x in uneven]
        expected = sum(xs), xs[0], np.concatenate(uneven)
        for request, result in zip(requests[::-1], expected[::-1], strict=True):
            assert_same(request.wait(), result)


@pytest.mark.ranks(3, 4)
def test_a_request_moves_large_data_that_its_rank_did_not_expect(comm, tmp_path):
    x = np.arange(1_000_000)
    request = comm.broadcast(None if comm.rank else x, async_op=True)
    if comm.rank == 0:
        request.wait()
        (tmp_path / "sent").touch()
    while not (tmp_path / "sent").exists():
        time.sleep(0.01)
    assert_same(request.wait(), x)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int64"])
@pytest.mark.ranks(3, 4, 5)
def test_many_windows(comm, dtype):
    xs = [(np.arange(1_500_001) % 251 + rank).astype(dtype) for rank in range(comm.size)]
    x, total = xs[comm.rank], np.sum(xs, axis=0, dtype=np.float32)
    assert_same(comm.all_reduce(x), total.astype(dtype))
    assert_same(comm.all_reduce(x[::-1], "max"), xs[-1][::-1])
    assert_same(comm.broadcast(x[::-1], root=2, out=np.empty_like(x)[::-1]), xs[2][::-1])
    assert_same(comm.all_gather(x), np.concatenate(xs))
    if dtype != "int64":
        assert_same(comm.all_reduce(x, "mean", out=x), (total / comm.size).astype(dtype))


@pytest.mark.ranks(3, 5)
def test_a_communicator_too_large_for_native_collectives(comm):
    with mock.patch.object(message_engine, "Span", SimpleNamespace(MOST_MEMBERS=0)):
        large = comm.dup()
    assert large._engine.team is None
    for index, name in enumerate(MOVES + REDUCTIONS):
        for most_elements in (0, 100_000):
            drawn = draw_case(np.random.default_rng(index), name, comm.size, most_elements)
            start_case(large, drawn, np.random.default_rng([index, comm.rank]))()
    with pytest.raises(rm.MismatchError, match="int32"):
        large.all_reduce(np.ones(3, np.int32 if comm.rank else np.float32))
    assert "barrier" in deadlock_in(lambda: large.barrier() if comm.rank else comm.recv(1))
    comm.barrier()


def start_on_rank_0(comm, call):
    """In a thread, and well ahead of the other ranks' calls."""
    future = ThreadPoolExecutor(1).submit(call) if comm.rank == 0 else None
    time.sleep(0.3 if comm.rank else 0.15)
    return future


@pytest.mark.ranks(3)
def test_large_collectives_of_two_threads_keep_their_order(comm):
    a, b = np.full(200_000, 1.0), np.full(200_000, 100.0)
    blocking = start_on_rank_0(comm, lambda: comm.all_reduce(a))
    first = blocking.result if blocking else comm.all_reduce(a, async_op=True).wait
    assert_same(comm.all_reduce(b, async_op=True).wait(), b * comm.size)
    assert_same(first(), a * comm.size)


@pytest.mark.ranks(3)
def test_a_large_collective_outlasts_another_threads_free(comm):
    part, x = comm.dup(), np.arange(200_000)
    if blocking := start_on_rank_0(comm, lambda: part.all_reduce(x)):
        part.free()
    assert_same(blocking.result() if blocking else part.all_reduce(x), x * comm.size)


@pytest.mark.ranks(3)
def test_a_break_by_a_lost_rank_reaches_those_outside_the_collective(comm):
    part = comm.dup()
    if comm.rank == 2:
        part.free()
    else:
        with pytest.raises(rm.PeerError, match="rank 2 has freed"):
            part.recv(0) if comm.rank else part.barrier()
    comm.barrier()


@pytest.mark.ranks(3)
def test_a_rank_that_computes_takes_in_all_that_comes(comm, configuration):
    sender = max(configuration.hosts.find("B"), 1)
    count, link = 2000, comm._engine.endpoint.link
    before = link.count_frames().get(sender, (0, 0))[1]
    comm.barrier()
    for index in range(count) if comm.rank == sender else ():
        comm.send(index, 0)
    if comm.rank == 0:
        deadline = time.monotonic() + 20  # At one for each nap, it would take twice that.
        while link.count_frames().get(sender, (0, 0))[1] < before + count:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        assert [comm.recv(sender) for _ in range(count)] == list(range(count))
