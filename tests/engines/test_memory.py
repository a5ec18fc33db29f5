"""How much memory the shared-memory engine takes, and the largest things that it carries."""

import os
import re
from pathlib import Path

import numpy as np
import pytest

import rankmesh as rm

# A group starts early, so the longest test is not left for last.
pytestmark = pytest.mark.xdist_group("memory")

MIB = 2**20


def status_bytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def shared_bytes(comm):
    return os.fstat(comm._engine.job.segment.fd).st_blocks * 512


def large_collectives(comm, x, out):
    piece = len(x) // comm.size
    comm.all_reduce(x, out=out)
    comm.all_reduce(x.reshape(-1, 1000).T, out=out.reshape(1000, -1))
    comm.scan(x, out=out)
    comm.reduce(x, out=out)
    comm.broadcast(x, out=out)
    comm.all_gather(x[:piece], out=out)
    comm.gather(x[:piece], out=out)
    comm.scatter(x, out=out[:piece])
    comm.reduce_scatter(x, out=out[:piece])
    comm.all_to_all(x, out=out)
    comm.all_to_all(out, out=out)
    comm.all_reduce(out, "max", out=out)


def measure(comm, nbytes):
    x = np.ones(nbytes // 4 // 40_000 * 40_000, np.float32)
    out = np.ones_like(x)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = status_bytes("VmRSS")
    large_collectives(comm, x, out)
    return status_bytes("VmHWM") - before, shared_bytes(comm)


@pytest.mark.exhaustive
@pytest.mark.runs_alone  # Forty busy ranks would starve other tests.
@pytest.mark.measures_memory
def test_memory_is_bounded_per_rank_and_linear_in_the_ranks():
    extra, shared = {}, {}
    for ranks, nbytes in [(4, 256 * MIB), (40, 16 * MIB)]:
        results = rm.launch(measure, ranks, args=[nbytes])
        extra[ranks], shared[ranks] = np.max(results, axis=0).tolist()
    print(f"peak beyond the arrays: {extra}; shared: {shared}")
    assert max(extra.values()) < 32 * MIB
    assert shared[40] <= 10 * shared[4]


def talk_in_a_ring(comm):
    x = np.full(4096, comm.rank)
    for _ in range(20):
        left, right = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size
        assert (comm.sendrecv(x, dest=right, source=left) == left).all()
        assert (comm.all_reduce(x) == sum(range(comm.size))).all()
    assert (comm.all_to_all(np.arange(comm.size)) == comm.rank).all()
    comm.barrier()
    return shared_bytes(comm), len(comm._engine.team.arrival_path)


@pytest.mark.exhaustive
@pytest.mark.runs_alone
@pytest.mark.measures_memory
def test_up_to_256_ranks_memory_is_linear_and_arrival_logarithmic():
    shared, depths = {}, {}
    for ranks in (16, 64, 256):
        results = rm.launch(talk_in_a_ring, ranks, topology="2x16x8")
        shared[ranks], depths[ranks] = np.max(results, axis=0).tolist()
    print(f"shared: {shared}")
    assert shared[256] <= 4 * shared[64] <= 16 * shared[16]
    assert depths == {16: 2, 64: 2, 256: 4}


def send_past_two_gib(comm):
    length = 2**28 + 3
    if comm.rank == 0:
        x = np.arange(length)
        comm.send(x, 1)
        comm.broadcast(x, out=x)
        comm.all_reduce(x, out=x)
        data = x.tobytes()
        del x
        comm.send_object(data, 1)
        return True

    def counts_up(x, step):
        blocks = range(0, length, 2**22)
        return x.shape == (length,) and all(
            np.array_equal(
                x[start : start + 2**22], step * np.arange(start, min(start + 2**22, length))
            )
            for start in blocks
        )

    x = comm.recv()
    intact = [counts_up(x, 1)]
    x[:] = 0
    intact.append(counts_up(comm.broadcast(out=x), 1))
    intact.append(counts_up(comm.all_reduce(x, out=x), 2))
    del x
    return [*intact, counts_up(np.frombuffer(comm.recv_object(), int), 2)]


@pytest.mark.timeout(300)
@pytest.mark.exhaustive
def test_arrays_and_objects_just_over_two_gib():
    assert rm.launch(send_past_two_gib, 2) == [True, [True] * 4]


@pytest.mark.measures_memory
@pytest.mark.ranks(2)
@pytest.mark.exhaustive
def test_ten_thousand_communicators_leave_nothing(comm):
    def churn(count):
        for index in range(count):
            part = comm.dup() if index % 2 else comm.subgroup([1, 0])
            assert part.all_reduce(1) == 2
            part.send(index, part.rank)  # Never received.
        del part
        comm.barrier()
        maps = Path("/proc/self/maps").read_text().count("memfd:rankmesh")
        return status_bytes("RssAnon"), shared_bytes(comm), len(os.listdir("/proc/self/fd")), maps

    before, after = churn(1000), churn(10_000)
    assert after[0] - before[0] < MIB
    assert after[1] - before[1] < MIB
    assert after[2:] == before[2:]


@pytest.mark.ranks(2, pool_bytes="8MiB")
def test_the_pool_has_a_ceiling_and_reuses_what_is_dropped(comm):
    parts = [comm.empty((2, MIB), np.uint8) for _ in range(4)]
    for index, part in enumerate(parts):
        part[:] = index
    with pytest.raises(MemoryError, match=f"pool_bytes is {8 * MIB}, of which 0 are unused"):
        comm.empty(1)
    survivor = parts[3][1]
    del part, parts[1], parts[:]
    joined = comm.empty(3 * MIB, "bfloat16")
    joined[:] = 1
    assert (survivor == 3).all()
    assert (comm.all_reduce(joined) == 2).all()


@pytest.mark.measures_memory
@pytest.mark.parametrize("zero_copy", [True, False])
def test_pool_pages_are_taken_when_used_and_read_without_staging(zero_copy):
    def main(comm):
        x = comm.empty(4 * MIB, np.float32)
        comm.all_reduce(1)
        untouched = shared_bytes(comm)
        comm.barrier()
        x[:] = comm.rank + 1
        comm.barrier()
        filled = shared_bytes(comm)
        comm.barrier()
        assert (comm.all_reduce(x) == 3).all()
        assert comm.all_gather(x).mean() == 1.5
        return untouched, shared_bytes(comm) - filled

    untouched, staged = rm.launch(main, 2, zero_copy=zero_copy)[0]
    assert untouched < MIB
    # Staging takes a chunk of 128 KiB or more for each rank.
    assert staged < 64 * 1024 if zero_copy else staged >= 256 * 1024
