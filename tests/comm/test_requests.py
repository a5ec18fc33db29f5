import asyncio
import ctypes
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from comparing import assert_same
from plain_engine import PATHS, on_path

import rankmesh as rm


def of(rank, length=2_000_000):
    return np.arange(length) * (rank + 1)


@pytest.mark.only_on("shm", reason="only its requests are advanced by native threads")
@pytest.mark.ranks(2)
def test_requests_advance_while_the_caller_holds_the_gil(comm, tmp_path):
    fifo = tmp_path / "fifo"
    if comm.rank == 0:
        import os

        os.mkfifo(fifo)
    comm.barrier()
    requests = [comm.all_reduce(of(comm.rank), async_op=True) for _ in range(2)]
    requests += [comm.all_gather(of(comm.rank), async_op=True)]
    requests += [comm.isend(of(comm.rank), 1 - comm.rank), comm.irecv()]
    if comm.rank == 0:
        # A PyDLL call keeps the GIL, and this one returns only once rank 1 has all its results.
        assert ctypes.PyDLL(None).open(bytes(fifo), 0) >= 0
    results = rm.wait_all(requests)
    if comm.rank == 1:
        fifo.write_text("")
    assert_same(results[1], of(0) + of(1))
    assert_same(results[2], np.concatenate([of(0), of(1)]))
    assert_same(results[4], of(1 - comm.rank))


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.ranks(3)
def test_a_function_advances_while_the_caller_sleeps(comm, path, tmp_path):
    request = on_path(comm, path).all_reduce(of(comm.rank, 10), np.add, async_op=True)
    while comm.rank and not (tmp_path / "done").exists():
        time.sleep(0.01)
    assert_same(request.wait(), of(5, 10))
    (tmp_path / "done").touch()


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.ranks(3)
def test_blocking_and_asynchronous_calls_match_in_the_order_issued(comm, path):
    comm = on_path(comm, path)
    results = [
        comm.all_reduce(
            np.full(index * 500, index + comm.rank),
            np.add if index % 5 == 0 else "sum",
            async_op=(index + comm.rank) % 4 > 0,
        )
        for index in range(60)
    ]
    for index, result in reversed(list(enumerate(results))):
        value = result.wait() if isinstance(result, rm.Request) else result
        assert_same(value, np.full(index * 500, 3 * index + 3))


@pytest.mark.hosts_matter
@pytest.mark.ranks(3, 4)
def test_many_collectives_in_flight_on_two_communicators_in_opposite_orders(comm):
    ranks, direction = range(comm.size), -1 if comm.rank % 2 else 1
    pending = []
    for mark, part in [(1000, comm.dup()), (2000, comm.dup())][::direction]:
        for index in range(30):
            xs = [of(rank, [3, 700, 90_000, 1][index % 4]) + mark + index for rank in ranks]
            x, root = xs[comm.rank], index % comm.size
            if index % 3 == 0:
                pending.append((part.all_reduce(x, async_op=True), sum(xs)))
            elif index % 3 == 1:
                pending.append((part.all_gather(x, async_op=True), np.concatenate(xs)))
            else:
                pending.append((part.broadcast(x, root, async_op=True), xs[root]))
    for request, expected in pending[:: 1 if comm.rank else -1]:
        assert_same(request.wait(), expected)


@pytest.mark.ranks(2)
def test_waiting_operations_hold_no_thread(comm):
    import os

    parts = [comm.dup() for _ in range(300)]
    before = len(os.listdir("/proc/self/task"))
    if comm.rank == 1:
        comm.recv()
        parts.reverse()
    requests = [part.all_reduce(comm.rank + 1, async_op=True) for part in parts]
    assert len(os.listdir("/proc/self/task")) <= before + 4
    if comm.rank == 0:
        comm.send(0, 1)
    assert rm.wait_all(requests) == [3] * 300


@pytest.mark.ranks(2)
def test_a_wait_that_times_out_leaves_the_request_pending(comm):
    if comm.rank == 0:
        request = comm.all_reduce(1, async_op=True)
        for timeout in (0, 0.05):
            with pytest.raises(TimeoutError, match="waiting for rank 1") as caught:
                request.wait(timeout)
            assert caught.value.ranks == (1,)
        assert not request.done()
        assert not request.cancel()
        comm.send(0, 1)
        assert request.wait() == request.wait() == 3
    else:
        comm.recv()
        assert comm.all_reduce(2) == 3


@pytest.mark.ranks(2)
def test_wait_any_gives_the_one_that_is_done(comm):
    if comm.rank == 1:
        comm.send(20, 0, tag=2)
        comm.recv()
        comm.send(10, 0, tag=1)
        return
    requests = [comm.irecv(tag=1), comm.irecv(tag=2)]
    assert rm.wait_any(requests) == (1, 20)
    with pytest.raises(rm.TimeoutError):
        rm.wait_any(requests[:1], timeout=0.01)
    comm.send(0, 1)
    assert rm.wait_all(requests) == [10, 20]
    with pytest.raises(ValueError, match="empty"):
        rm.wait_any([])
    with pytest.raises(TypeError, match="async_op=True"):
        rm.wait_all([np.ones(1)])


@pytest.mark.ranks(2)
async def test_await_leaves_the_event_loop_free(comm):
    async def send_later():
        await asyncio.sleep(0.05)
        await comm.isend(comm.rank, 1 - comm.rank)

    received, _ = await asyncio.gather(comm.irecv(), send_later())
    assert received == 1 - comm.rank


@pytest.mark.ranks(2)
def test_a_dropped_request_still_completes(comm):
    if comm.rank == 0:
        comm.isend(of(7), 1)
        comm.all_reduce(of(0), async_op=True)
        junk = [np.zeros(2_000_000, int) - 1 for _ in range(4)]  # Would reuse their memory.
        assert len(junk) == 4
    else:
        time.sleep(0.1)
        assert_same(comm.all_reduce(of(1)), of(2))
        assert_same(comm.recv(), of(7))
    comm.barrier()


@pytest.mark.ranks(2, 3)
def test_threads_with_a_dup_each(comm, thinning):
    parts = [comm.dup() for _ in range(4)]
    source, dest = comm.shift(periodic=True)

    def work(index):
        for step in range(0, 100, thinning):
            length = 1 + step * 997 % 60_000
            total = parts[index].all_reduce(np.full(length, index + step))
            assert_same(total, np.full(length, (index + step) * comm.size))
            comm.send(np.full(length, step), dest, tag=index)
            assert_same(comm.recv(source, tag=index), np.full(length, step))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [None] * 4


@pytest.mark.ranks(1)
def test_a_wait_releases_the_gil(comm):
    sender = threading.Timer(0.05, comm.send, (5, 0))
    sender.start()
    assert comm.recv() == 5
    sender.join()


@pytest.mark.ranks(2)
def test_out_is_written_once_done_says_so(comm):
    x = np.full(2, comm.rank + 1, ">f8")
    request = comm.all_reduce(x, out=x, async_op=True)
    while not request.done():
        pass
    assert x.tolist() == [3, 3]


@pytest.mark.by_default_on("shm")
def test_the_error_of_a_dropped_request_is_a_warning(launch, capfd):
    launch(lambda comm: comm.all_reduce(np.ones(comm.rank), async_op=True) and None, 2)
    assert capfd.readouterr().err.count("never waited for: MismatchError") == 2


@pytest.mark.ranks(2, timeout=1)
def test_computing_between_a_poll_and_a_wait_is_not_waiting(comm):
    if comm.rank == 0:
        request = comm.all_reduce(1, async_op=True)
        assert not request.done()
        time.sleep(1.2)
        assert request.wait() == 2
    else:
        time.sleep(1.4)
        assert comm.all_reduce(1) == 2


@pytest.mark.ranks(2)
@pytest.mark.parametrize("timeout", [None, 60])
def test_wait_all_raises_a_later_requests_error_while_an_earlier_one_is_pending(comm, timeout):
    other = 1 - comm.rank
    comm.send(np.ones(3), other, 1)
    pending, failing = comm.irecv(other, 0), comm.irecv(other, 1, out=np.ones(2))
    with pytest.raises(rm.MismatchError, match="stays queued"):
        rm.wait_all([pending, failing], timeout)
    comm.barrier()
    comm.send(7, other, 0)
    assert pending.wait() == 7
