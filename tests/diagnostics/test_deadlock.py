import asyncio
import os
import re
import signal
import sys
import threading
import time

import cloudpickle
import jobs
import numpy as np
import pytest

import rankmesh as rm
from rankmesh.diagnostics.deadlock import find_deadlock

# Longer than a true deadlock takes to be found.
SLOW = 2.0


def rows_of(caught):
    """The report's lines, without their alignment and their sites."""
    lines = re.sub(r"  \S*test_deadlock.py:\d+", "", str(caught.value)).splitlines()
    return [" ".join(line.split()) for line in lines]


def test_both_receive_first(tmp_path):
    source = """
        comm = rm.world()
        comm.recv(1 - comm.rank)
    """
    result = jobs.run(tmp_path, 2, source)
    assert (result.code, result.err.count("Traceback")) == (1, 1)
    assert result.err.splitlines()[-4:-1] == [
        "rankmesh.DeadlockError: ranks 0-1 would wait forever",
        "  rank 0  recv(source=1) on 'world'  job.py:3  waiting for rank 1",
        "  rank 1  recv(source=0) on 'world'  job.py:3  waiting for rank 0",
    ]


def test_under_connect_and_beside_a_rank_that_has_finished(tmp_path):
    source = """
        comm = rm.connect("store", rank, 3)
        if rank < 2:
            comm.recv()
    """
    for result in jobs.run_each(tmp_path, range(3), source)[:2]:
        assert "DeadlockError: ranks 0-1 would wait forever" in result.err


def test_rank_that_waits_for_itself(tmp_path):
    assert "DeadlockError: rank 0 would wait" in jobs.python(tmp_path, "rm.world().recv(0)").err


@pytest.mark.ranks(2)
def test_two_communicators_in_opposite_order(comm):
    pair = comm.dup(), comm.dup()
    pair[0].name, pair[1].name = "a", "b"
    with pytest.raises(rm.DeadlockError) as caught:
        pair[comm.rank].barrier()
    assert rows_of(caught) == [
        "ranks 0-1 would wait forever",
        "rank 0 barrier() on 'a' waiting for rank 1",
        "rank 1 barrier() on 'b' waiting for rank 0",
    ]
    comm.barrier()
    for broken in pair:
        with pytest.raises(rm.DeadlockError, match="the communicator broke"):
            broken.barrier()


@pytest.mark.ranks(4)
def test_cycle_through_every_kind_of_wait(comm):
    pair = comm.subgroup([0, 1])
    with pytest.raises(rm.DeadlockError) as caught:
        [
            lambda: pair.all_reduce(1, op=lambda a, b: a + b),
            lambda: rm.wait_any([comm.irecv(2, tag=1), comm.irecv(2, tag=2)]),
            lambda: comm.probe(3),
            lambda: comm.sendrecv(1, dest=0, source=0),
        ][comm.rank]()
    head, *rows = rows_of(caught)
    assert head == "ranks 0-3 would wait forever"
    assert [(row[5], row[-1]) for row in rows] == list(zip("01123", "12230", strict=True))
    assert comm.all_reduce(1) == 4


@pytest.mark.ranks(4)
def test_only_the_ranks_concerned_are_told(comm):
    if comm.rank < 2:
        with pytest.raises(rm.DeadlockError, match=r"^ranks 0-1 would"):
            comm.recv(1 - comm.rank)
        comm.send(0, 2)
    elif comm.rank == 2:
        requests = [comm.irecv(0), comm.irecv(1)]
        while not all(request.done() for request in requests):
            time.sleep(0.01)
        comm.send(0, 3)
    else:
        comm.recv(2)


@pytest.mark.ranks(2, unexpected_bytes=2**20)
def test_senders_that_have_no_room(comm):
    with pytest.raises(rm.DeadlockError, match=r"send\(float64"):
        comm.send(np.zeros(2**21), 1 - comm.rank)


@pytest.mark.ranks(2)
def test_all_threads_are_blocked(comm):
    errors = []

    def receive(tag):
        with pytest.raises(rm.DeadlockError) as caught:
            comm.recv(1 - comm.rank, tag)
        errors.append(caught)

    threads = [threading.Thread(target=receive, args=[tag]) for tag in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [len(rows_of(caught)) for caught in errors] == [5, 5]


def _slow(comm):
    time.sleep(SLOW)


def _suspended(comm):
    """In a wait that looks endless, but whose answer has come."""
    comm.send(os.getpid(), 0, tag=1)
    comm.recv(0, tag=1)


def _with_a_thread(comm):
    threading.Timer(SLOW, comm.send, [0, comm.rank]).start()
    comm.recv()


def _with_a_daemon_thread_that_has_called(comm):
    def body():
        comm.probe(block=False)
        time.sleep(SLOW)
        comm.send(0, comm.rank)

    threading.Thread(target=body, daemon=True).start()
    comm.recv()


def _polling(comm):
    request, until = comm.irecv(0), time.monotonic() + SLOW
    while not request.done() and time.monotonic() < until:
        time.sleep(0.001)
    assert request.cancel()


def _awaiting(comm):
    async def main():
        asyncio.get_running_loop().call_later(SLOW, comm.send, 0, comm.rank)
        await comm.irecv()

    asyncio.run(main())


def _with_a_timeout(comm):
    request = comm.irecv(0)
    with pytest.raises(rm.TimeoutError):
        request.wait(SLOW)
    assert request.cancel()


def test_no_false_alarm():
    """Pairs in which the first waits for the second, which is busy in a way of its own."""
    ways = [_slow, _suspended, _with_a_thread, _with_a_daemon_thread_that_has_called]
    ways += [_polling, _awaiting, _with_a_timeout]
    cloudpickle.register_pickle_by_value(sys.modules[__name__])

    def main(world):
        way, comm = ways[world.rank // 2], world.split(world.rank // 2)
        if comm.rank == 1:
            way(comm)
            return comm.send(7, 0)
        if way is _suspended:
            pid = comm.recv(1, tag=1)
            time.sleep(SLOW / 2)
            os.kill(pid, signal.SIGSTOP)
            comm.send(0, 1, tag=1)
            resume = threading.Timer(SLOW, os.kill, [pid, signal.SIGCONT])
            resume.daemon = True
            resume.start()
        return comm.recv(1)

    assert rm.launch(main, 2 * len(ways)) == [7, None] * len(ways)


@pytest.mark.ranks(2, detect_deadlock=False)
def test_detection_off_for_a_daemon_thread_that_calls_later(comm):
    timer = threading.Timer(SLOW, comm.send, [7, 1 - comm.rank])
    timer.daemon = True
    timer.start()
    assert comm.recv(1 - comm.rank) == 7
    timer.join()


@pytest.mark.parametrize(
    ("second", "found"),
    [
        ({"quiet_since": 1, "looked_after": 9.5, "awaited": [0]}, True),
        ({"quiet_since": 1, "looked_after": 2, "awaited": [0]}, False),
        ({"quiet_since": 9.2, "looked_after": 9.5, "awaited": [0]}, False),
        ({"quiet_since": 1, "looked_after": 9.5, "awaited": [0, 2]}, False),
        ({}, False),
    ],
    ids=["stuck", "suspended", "just moved", "a free rank can help", "running"],
)
def test_finding_from_the_wait_states(second, found):
    wait_states = [{"quiet_since": 1, "looked_after": 9.5, "awaited": [1]}, second, {}]
    assert sorted(find_deadlock(0, range(3), wait_states.__getitem__, 10)) == [0, 1] * found


def test_no_false_alarm_when_the_last_rank_arrives_during_a_posting(tmp_path):
    source = """
        from rankmesh.engines.shm.transfer import ShmTransfer

        comm, awaited, start = rm.world(), ShmTransfer.awaited, time.monotonic()

        def let_the_peer_arrive_first(transfer):
            if time.monotonic() - start > 2 and not os.path.exists("go"):
                open("go", "w").close()
                while awaited(transfer):
                    time.sleep(0.01)
            return awaited(transfer)

        ShmTransfer.awaited = let_the_peer_arrive_first
        while comm.rank == 1 and not os.path.exists("go"):
            time.sleep(0.01)
        comm.barrier()
    """
    assert jobs.run(tmp_path, 2, source).lines == []
