"""The shared-memory engine when memory, address space or a system call is refused."""

import contextlib
import ctypes
import os
import resource
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

import rankmesh as rm

pytestmark = pytest.mark.measures_memory

MIB = 2**20


@contextlib.contextmanager
def address_space(spare_bytes):
    limits = resource.getrlimit(resource.RLIMIT_AS)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + spare_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.exhaustive)])
def test_a_rank_with_no_memory_for_its_result_fails_alone(size):
    def main(comm):
        x, root = np.full(80 * MIB, comm.rank + 1, np.uint8), comm.size - 1
        calls = [
            (lambda: comm.all_gather(x[: 40 * MIB]), 1),
            (lambda: comm.broadcast(x if comm.rank == root else None, root=root), comm.size),
            (lambda: comm.all_to_all(x[: 78 * MIB], async_op=True).wait(), 1),
        ]
        comm.barrier(async_op=True).wait()
        for call, first in calls:
            if comm.rank == 0:
                with address_space(30 * MIB), pytest.raises(MemoryError, match="for its result"):
                    call()
            else:
                result = call()
                assert (result[0], result[-1]) == (first, comm.size)
            assert comm.all_reduce(1) == comm.size

    rm.launch(main, size, timeout=20)


def test_forty_communicators_fit_in_a_gib_of_address_space():
    def main(comm):
        resource.setrlimit(resource.RLIMIT_AS, (1024 * MIB, 1024 * MIB))
        comm.barrier()
        parts = [comm.dup() for _ in range(40)]
        return [part.all_reduce(1) for part in parts]

    # Ranks that share a core get the largest staging areas.
    cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cpus)])
    try:
        assert rm.launch(main, 5, timeout=20) == [[5] * 40] * 5
    finally:
        os.sched_setaffinity(0, cpus)


def test_what_does_not_fit_in_the_address_space_names_the_limit_and_the_setting():
    def refusal(call, spare_bytes, kind=OSError):
        with address_space(spare_bytes), pytest.raises(kind, match="ulimit -v") as raised:
            call()
        return str(raised.value)

    def main(comm):
        first, second = comm.dup(), comm.dup()
        second.barrier()
        if comm.rank == 1:
            with pytest.raises(rm.PeerError, match="rank 0 gave up a collective"):
                first.barrier()
            x = comm.empty(MIB)
            with pytest.raises(rm.PeerError, match="rank 0 gave up a collective"):
                second.all_reduce(x)
            return comm.barrier()
        assert "pool_bytes" in refusal(lambda: comm.empty(1), 100 * MIB)
        assert "messages" in refusal(lambda: comm.send(1, 1), MIB // 4)
        assert "streams" in refusal(lambda: comm.irecv(1), MIB // 4)
        assert "chunk_bytes" in refusal(first.barrier, MIB // 2)
        x = np.zeros(MIB)
        assert "pool_bytes" in refusal(lambda: second.all_reduce(x), 100 * MIB, MemoryError)
        comm.barrier()

    rm.launch(main, 2, timeout=20)


def test_a_receive_outlives_a_reply_channel_that_cannot_be_mapped(tmp_path):
    def main(comm):
        # Not a barrier, in which rank 1 could answer the offer before it has the limit.
        x, ready = np.arange(MIB), tmp_path / "ready"
        if comm.rank == 0:
            comm.send(0, 1)
            while not ready.exists():
                time.sleep(0.005)
            return comm.send(x, 1)
        comm.recv(0)
        out = np.zeros_like(x)
        ready.touch()
        with address_space(MIB // 4), pytest.raises(OSError, match="messages"):
            comm.recv(0, out=out)
        return np.array_equal(comm.recv(0, out=out), x)

    assert rm.launch(main, 2, timeout=10)[1]


@pytest.mark.ranks(1)
def test_a_fragmented_pool_is_searched_quickly_and_joins_up_again(comm):
    def fill(count):
        start = time.thread_time()
        return [comm.empty(16) for _ in range(count)], time.thread_time() - start

    rng, count = np.random.default_rng(0), 20_000
    unfragmented = fill(count)[1]
    small = [comm.empty(8) for _ in range(2 * count)][::2]
    large, fragmented = fill(count)
    assert fragmented < 8 * unfragmented

    live = dict(enumerate(small[:500] + large[:500]))
    del small, large
    for mark in range(1000):
        live[mark][:] = mark
    for mark in rng.integers(1000, size=5000).tolist():
        assert (live[mark] == mark).all()
        live[mark] = comm.empty(rng.integers(1, 200))
        live[mark][:] = mark
    del live
    comm.empty(512 * MIB, np.uint8)


@pytest.fixture(scope="module")
def faults_library(tmp_path_factory):
    library = tmp_path_factory.mktemp("faults") / "faults.so"
    source = Path(__file__).with_name("faults.cpp")
    compiler = os.environ.get("CXX", "c++")
    subprocess.run([compiler, "-shared", "-fPIC", "-o", library, source], check=True)
    return library


@pytest.fixture
def with_faults(faults_library, monkeypatch):
    monkeypatch.setenv("LD_PRELOAD", str(faults_library))


def fault(name):
    return ctypes.c_long.in_dll(ctypes.CDLL(None), name)


@pytest.mark.usefixtures("with_faults")
def test_no_memory_after_the_first_step_breaks_the_communicator():
    def main(comm):
        part, x = comm.dup(), np.ones(4)
        part.all_reduce(x, out=x)
        if comm.rank == 0:
            spares = [comm.dup() for _ in range(8)]
            # They use up the spare operations.
            pending = [each.barrier(async_op=True) for each in spares]
            fault("refused_bytes").value = 4096
            with pytest.raises(MemoryError):
                part.all_reduce(x, out=x)
            comm.send(0, 1)
        else:
            comm.recv(0)
            pending = [comm.dup().barrier(async_op=True) for _ in range(8)]
        rm.wait_all(pending)
        with pytest.raises(rm.PeerError, match="rank 0 gave up a collective"):
            part.all_reduce(x, out=x)
        comm.barrier()

    rm.launch(main, 2, timeout=10)


@pytest.mark.usefixtures("with_faults")
def test_the_third_use_moves_aligned_pages_while_messages_flow(tmp_path):
    fifo, cells = tmp_path / "fifo", 512
    os.mkfifo(fifo)

    def main(comm):
        pipe = os.open(fifo, os.O_RDWR)
        if comm.rank == 1:
            os.read(pipe, 1)
            for _ in range(cells + 2):
                comm.recv(0)
            os.read(pipe, 1)
            comm.send(np.ones(1, np.uint8), 0)
            comm.recv(0)
            return None
        x, flag = comm.empty(4 * MIB, np.uint8), np.zeros(1, np.uint8)
        for _ in range(cells):
            comm.send(0, 1)
        first = comm.isend(x, 1)  # The channel is full, so each poll tries to announce it again.
        assert not any(first.done() for _ in range(10))
        os.write(pipe, b"x")
        comm.send(x, 1)
        after_two_uses = fault("collapses").value

        request = comm.irecv(1, out=flag)  # A stream thread needs the mailbox to fill it.
        fault("collapse_flag").value, fault("collapse_pipe").value = flag.ctypes.data, pipe
        comm.send(x, 1)
        request.wait()
        names = "collapses", "misaligned_collapses", "collapse_saw_flag"
        return after_two_uses, *(fault(name).value for name in names)

    assert rm.launch(main, 2, timeout=10, pool_bytes="1GB")[0] == (0, 2, 0, 1)


@pytest.mark.usefixtures("with_faults")
def test_communicators_work_where_holes_cannot_be_punched():
    def main(comm):
        fault("refuses_holes").value = 1
        return [comm.dup().all_reduce(np.full(1000, index))[-1] for index in range(50)]

    assert rm.launch(main, 2, timeout=10) == [list(range(0, 100, 2))] * 2
