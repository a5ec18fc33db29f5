"""Windows on shared memory when ranks die, deadlock, are interrupted or fork; and their memory."""

import json
import os
import signal
import time

import jobs
import numpy as np
import pytest

import rankmesh as rm

MIB = 2**20


def rows_of(report):
    return [" ".join(line.split()) for line in report.splitlines()]


@pytest.mark.parametrize("held", ["shared=False", "shared=True"])
def test_a_killed_holder_gives_the_waiters_peer_error(tmp_path, held):
    source = f"""
        comm = rm.world()
        window = comm.window(1)
        if comm.rank == 1:
            with window.lock(2, {held}):
                comm.barrier()
                time.sleep(0.1)
                os.kill(os.getpid(), signal.SIGKILL)
        comm.barrier()
        try:
            with window.lock(2):
                print("locked")
        except rm.PeerError as error:
            print(error.rank, error, flush=True)
    """
    lines = sorted(jobs.run(tmp_path, 3, source).out.splitlines())
    assert len(lines) == 2
    for rank, line in zip((0, 2), lines, strict=True):
        start = f"1 lock(rank=2) on 'world/window' at job.py:11 failed on rank {rank}: rank 1 "
        assert line.startswith(start) and "SIGKILL" in line and line.endswith("which is now free")


def test_a_death_inside_an_accumulate_gives_peer_error(tmp_path):
    source = """
        import numpy as np
        comm = rm.world()
        window = comm.window(4096)
        if comm.rank == 1:
            x = np.asarray(np.memmap("operand", float, "w+", shape=4096))
            os.truncate("operand", 4096)  # Reading past its first page now kills.
            window.accumulate(x, 0)
        try:
            while True:
                window.fetch_add(1, 0, 0)
        except rm.PeerError as error:
            print(error, flush=True)
    """
    out = jobs.run(tmp_path, 2, source).out
    assert out.startswith(
        "fetch_add(rank=0) on 'world/window' at job.py:11 failed on rank 0: rank 1"
    )
    assert "SIGBUS" in out and out.endswith("it left an accumulate half done\n")


CROSSED_LOCKS = """
    comm = rm.world()
    window = comm.window(1)
    with window.lock(comm.rank, shared=comm.rank == 0):
        window.fence()
        if comm.rank == 1:
            window.fence()
        with window.lock((comm.rank + 1) % 3, shared=comm.rank == 0):
            pass
"""


@pytest.mark.parametrize("engine", ["shm", pytest.param("mpi", marks=pytest.mark.exhaustive)])
def test_a_deadlock_report_has_the_waits_for_locks(tmp_path, engine):
    script = jobs.write(tmp_path, CROSSED_LOCKS).name
    if engine == "shm":
        result = jobs.execute([*jobs.RANKMESH, "run", "-n", 3, script], tmp_path)
    else:
        result = jobs.mpiexec(tmp_path, 3, script, env={"RANKMESH_ENGINE": engine})
    assert result.code and "DeadlockError: ranks 0-2 would wait forever" in result.err
    assert {
        "rank 0 lock(rank=1) on 'world/window' job.py:8 waiting for rank 1",
        "rank 1 fence() on 'world/window' job.py:7 waiting for ranks 0, 2",
        "rank 2 lock(rank=0) on 'world/window' job.py:8 waiting for rank 0",
    } <= set(rows_of(result.err))


def test_status_shows_a_wait_for_a_lock_and_ctrl_c_ends_it(tmp_path):
    source = """
        comm = rm.world()
        window = comm.window(1)
        with window.lock(0, shared=True):
            window.fence()
            print("ready", comm.rank, os.getpid(), flush=True)
            while comm.rank == 0 and not os.path.exists("interrupted"):
                time.sleep(0.01)
        try:
            with window.lock(0):
                window.put(comm.rank + 1, 0)
        except KeyboardInterrupt:
            open("interrupted", "w").close()
        window.fence()
        with window.lock(0):
            print("holds", window.get(0, 0))
        window.free()
    """
    with jobs.start(tmp_path, 2, source) as job:
        pids = job.pids(2)

        def waiting():
            status = jobs.execute([*jobs.RANKMESH, "status", "--json", job.pid], tmp_path)
            row = json.loads(status.out)[0]["ranks"][1]
            return row["doing"] == "lock(rank=0)" and row

        row = jobs.wait_until(waiting)
        assert (row["line"], row["waits_for"]) == ("job.py:10", [0])
        os.kill(pids[1], signal.SIGINT)
        assert job.finish().lines[:2] == ["holds 1.0"] * 2


@pytest.mark.ranks(3)
def test_ranks_that_keep_taking_a_lock_starve_nobody(comm):
    """The readers' turns overlap, so the lock is never free unless they give way."""
    with comm.window(1) as window:
        time.sleep([0.05, 0, 0.005][comm.rank])
        while comm.rank and not window.get(0, 0):
            with window.lock(0, shared=True):
                time.sleep(0.01)
        with window.lock(0):
            window.accumulate(1, 0)
        window.fence()
        assert window.get(0, 0) == 3


def shared_mib(comm):
    comm.barrier()
    return comm.broadcast(os.fstat(comm._engine.job.segment.fd).st_blocks * 512) / MIB


@pytest.mark.measures_memory
@pytest.mark.ranks(3)
def test_memory_returns_to_the_system(comm):
    start = shared_mib(comm)
    window = comm.window(8 * MIB, np.uint8)
    window.local[:] = comm.rank + 1
    assert 24 <= shared_mib(comm) - start < 25
    kept = window.view(1) if comm.rank == 2 else None
    window.free()
    assert 8 <= shared_mib(comm) - start < 9
    assert kept is None or (kept == 2).all()
    del kept
    assert shared_mib(comm) - start < 1
    for _ in range(100):
        comm.window(MIB, np.uint8).local[:] = 1  # Dropped, and never freed.
    assert shared_mib(comm) - start < 2


def test_a_fork_cannot_use_a_window_and_leaves_it_alone(tmp_path):
    source = """
        window = rm.world().window(1)
        window.put(5, 0)
        with window.lock(0):
            if not (child := os.fork()):
                try:
                    window.put(6, 0)
                except rm.Error as error:
                    print("is a fork" in str(error))
                sys.exit()
            os.waitpid(child, 0)
        print(window.get(0))
    """
    assert jobs.run(tmp_path, 1, source).lines == ["True", "[5.]"]


@pytest.mark.ranks(2)
def test_an_intercommunicator_has_no_windows(comm):
    with pytest.raises(rm.UnsupportedError, match="window works on the communicator that merge"):
        comm.intercomm(comm.rank == 0).window(1)
