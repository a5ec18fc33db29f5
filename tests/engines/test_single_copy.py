"""Copies through the kernel: where they are allowed, where they are not, and when cut short."""

import contextlib
import os
import signal
import time

import numpy as np
import pytest
from seccomp_filter import READ, WRITE, deny

import rankmesh as rm
from rankmesh.buffers.buffer import buffer_of

LENGTH = 300_000


def of_rank(rank, length=LENGTH):
    return np.arange(length) * 10 + rank


def check_moves(comm):
    """Each on a communicator of its own, which has yet to learn what the system denies."""
    rank, size = comm.rank, comm.size
    xs, other = [of_rank(each) for each in range(size)], 1 - rank
    pieces = [np.split(x, size)[rank] for x in xs]
    assert np.array_equal(comm.dup().broadcast(None if rank else xs[0]), xs[0])
    assert np.array_equal(comm.dup().scatter(xs[1], root=1), pieces[1])
    gathered = comm.dup().gather(xs[rank])
    assert rank or np.array_equal(gathered, np.concatenate(xs))
    joined, counts = comm.dup().all_gather(xs[rank], return_counts=True)
    assert np.array_equal(joined, np.concatenate(xs)) and counts == [LENGTH] * size
    x = xs[rank].copy()
    exchanged = comm.dup().all_to_all(x, out=x if rank == 1 else np.empty(2 * LENGTH, int)[::2])
    assert np.array_equal(exchanged, np.concatenate(pieces))
    part = comm.dup()
    for request in [part.all_to_all(xs[rank], async_op=True) for _ in range(3)]:
        assert np.array_equal(request.wait(), np.concatenate(pieces))
    for out in (None, np.empty(LENGTH, int), np.empty(2 * LENGTH, int)[::2]) if rank < 2 else ():
        assert np.array_equal(comm.sendrecv(xs[rank], dest=other, source=other, out=out), xs[other])


@pytest.mark.parametrize(
    ("size", "calls", "ranks", "is_late"),
    [
        (2, [READ, WRITE], [0, 1], False),
        (2, [READ], [1], True),
        (2, [WRITE], [0, 1], True),
        (3, [READ, WRITE], [2], True),
    ],
    ids=["all", "one reader", "writes", "one of three"],
)
def test_what_the_system_denies_is_staged(size, calls, ranks, is_late):
    def main(comm):
        if is_late:
            check_moves(comm)
        if comm.rank in ranks:
            deny(*calls)
        check_moves(comm)

    rm.launch(main, size, algorithm="single_copy", cores=size)


def shared_bytes(comm):
    comm.barrier()
    return comm.broadcast(os.fstat(comm._engine.job.segment.fd).st_blocks * 512)


def need_single_copy(comm):
    comm.barrier()
    if not comm._engine.job.process.can_read(1 - comm.rank):
        pytest.skip("this system denies process_vm_readv")


@pytest.mark.measures_memory
@pytest.mark.ranks(2, algorithm="single_copy", cores=2)
def test_a_single_copy_takes_no_shared_memory(comm):
    need_single_copy(comm)
    part, x, other = comm.dup(), of_rank(comm.rank), 1 - comm.rank
    before = shared_bytes(comm)
    assert np.array_equal(part.broadcast(x), of_rank(0))
    assert np.array_equal(part.all_gather(x)[LENGTH:], of_rank(1))
    assert np.array_equal(part.sendrecv(x, dest=other, source=other), of_rank(other))
    assert shared_bytes(comm) - before < 64 * 1024


@pytest.mark.ranks(2, algorithm="single_copy", cores=1)
def test_a_sender_that_does_not_help_still_sees_progress(comm):
    need_single_copy(comm)
    x, part = np.ones(2**27, np.uint8), comm.dup()
    comm.barrier()
    if comm.rank == 1:
        part.recv(0, out=x)
        return
    operation = part._engine.team.start_send(buffer_of(x), 1, 0, 0)
    counts = set()
    while not comm._engine.job.process.wait_any([operation], 0.001, False):
        counts.add(operation.parts_done)
    assert max(counts) > 0


@pytest.mark.parametrize("call", ["recv", "broadcast"])
@pytest.mark.parametrize("suspends", [False, True], ids=["running", "suspended"])
@pytest.mark.ranks(2, algorithm="single_copy", cores=2)
def test_nothing_is_written_after_the_receiver_has_given_up(comm, call, suspends):
    need_single_copy(comm)
    x, sender = np.ones(2**25, np.uint8), comm.broadcast(os.getpid())
    rng, cut_short = np.random.default_rng(0), 0

    def give_up(*_):
        if suspends:
            os.kill(sender, signal.SIGSTOP)
        raise InterruptedError

    previous = signal.signal(signal.SIGALRM, give_up)
    for _ in range(12):
        part = comm.dup()
        part.barrier()
        if comm.rank == 0:
            with contextlib.suppress(rm.PeerError):
                part.send(x, 1) if call == "recv" else part.broadcast(x, out=x)
        else:
            try:
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(0.0002, 0.002))
                part.recv(0, out=x) if call == "recv" else part.broadcast(out=x)
                signal.setitimer(signal.ITIMER_REAL, 0)
            except InterruptedError:
                cut_short += 1
            x[::-1] = 0
            os.kill(sender, signal.SIGCONT)
            time.sleep(0.005)
            assert not x.any()
        part.free()
        comm.barrier()
    signal.signal(signal.SIGALRM, previous)
    assert comm.all_reduce(cut_short) > 0
