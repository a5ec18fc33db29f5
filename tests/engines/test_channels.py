"""Messages on shared memory whose senders do not wait, or give up, while the receiver is away."""

import os
import resource
import signal
import time

import jobs
import numpy as np
import pytest
from comparing import assert_same

import rankmesh as rm

pytestmark = pytest.mark.only_on("shm", reason="these paths are the native ones")

MIDDLING = 250_000  # More than a frame, and less than half of a channel.


def message(mark, length=MIDDLING):
    return ((np.arange(length) + mark) % 251 + 1).astype(np.uint8)


@pytest.mark.ranks(2, unexpected_bytes="1MiB")
def test_a_burst_passes_the_limit_by_a_channel_at_most(comm, tmp_path):
    if comm.rank == 0:
        sends = [comm.isend(message(mark), 1) for mark in range(40)]
        (tmp_path / "sent").touch()
        time.sleep(0.3)
        taken = sum(send.done() for send in sends)
        comm.barrier()
        rm.wait_all(sends)
        assert 2 <= taken <= (2**20 + 2**19) // MIDDLING
    else:
        jobs.wait_until((tmp_path / "sent").exists)
        comm.barrier()
        for mark in range(40):
            assert_same(comm.recv(), message(mark))


@pytest.mark.ranks(2, timeout=0.3)
def test_a_send_that_timed_out_unseen_leaves_no_trace(comm, tmp_path):
    if comm.rank == 0:
        for mark in range(2):
            comm.send(message(mark, 200_000), 1, tag=1)
        with pytest.raises(rm.TimeoutError):
            comm.send(message(2), 1, tag=2)
        (tmp_path / "sent").touch()
        jobs.wait_until((tmp_path / "cancelled").exists)  # Leaving would fail the receive.
    else:
        jobs.wait_until((tmp_path / "sent").exists)
        out = np.zeros(MIDDLING, np.uint8)
        request = comm.irecv(0, tag=2, out=out)
        for mark in range(2):
            assert_same(comm.recv(0, tag=1), message(mark, 200_000))
        jobs.wait_until(request.cancel)
        (tmp_path / "cancelled").touch()
        assert not out.any()


@pytest.mark.measures_memory
def test_a_message_outlives_a_lack_of_memory(tmp_path):
    def main(comm):
        comm.sendrecv(0, dest=1 - comm.rank, source=1 - comm.rank)
        comm.barrier()
        if comm.rank == 0:
            jobs.wait_until((tmp_path / "ready").exists)
            comm.send(message(0), 1, tag=1)
            return comm.barrier()
        limits, hoard = resource.getrlimit(resource.RLIMIT_AS), []
        with open("/proc/self/statm") as file:
            used = int(file.read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**22, limits[1]))
        with pytest.raises(MemoryError):
            while True:
                hoard.append(np.empty(20_000, np.uint8))
        del hoard[10:30:2]  # Gaps for small things only.
        (tmp_path / "ready").touch()
        with pytest.raises(MemoryError):
            comm.recv(0, tag=2)
        resource.setrlimit(resource.RLIMIT_AS, limits)
        received = comm.recv(0, tag=1)
        comm.barrier()
        return received

    assert_same(rm.launch(main, 2, timeout=10)[1], message(0))


def test_withdrawn_sends_leave_receives_in_their_order():
    def main(comm):
        from rankmesh import MPI

        world, length = MPI.COMM_WORLD, 300_000
        if comm.rank == 1:
            out = np.zeros((2, length), np.uint8)
            receives = [world.Irecv(row, 0) for row in out]
            world.send(os.getpid(), 0)
            MPI.Request.Waitall(receives)
            return out
        receiver = world.recv()
        os.kill(receiver, signal.SIGSTOP)  # So that it finds both offers and both withdrawals.
        jobs.wait_until(lambda: jobs.state_of(receiver) == "T")
        for send in [world.Isend(message(mark, length), 1) for mark in (0, 1)]:
            send.Cancel()
            send.Wait()
        os.kill(receiver, signal.SIGCONT)
        time.sleep(0.2)
        for mark in (2, 3):
            world.Send(message(mark, length), 1)

    assert_same(
        rm.launch(main, 2, timeout=10)[1], np.stack([message(2, 300_000), message(3, 300_000)])
    )
