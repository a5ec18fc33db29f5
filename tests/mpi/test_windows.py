"""`MPI.Win`: against MPICH, and where MPI leaves the outcome open."""

import json
import sys
from pathlib import Path

import jobs
import numpy as np
import pytest

from rankmesh import MPI

SCENES = Path(__file__).with_name("window_scenes.py")
PRELUDE = (
    "import os, signal, sys, time, numpy as np, rankmesh as rm; "
    f"sys.path.append({str(Path(__file__).parents[1])!r}); "
    "from seccomp_filter import READ, WRITE, deny; from mpi4py import MPI; comm = MPI.COMM_WORLD"
)

pytestmark = pytest.mark.xdist_group("MPI.Win")


def run(directory, n, source, **options):
    script = jobs.write(directory, source, prelude=PRELUDE).name
    return jobs.execute([*jobs.RANKMESH, "run", "--mpi4py", "-n", n, script], directory, **options)


def records(directory, result):
    assert result.code == 0, result.err
    return [json.loads((directory / str(rank)).read_text()) for rank in range(3)]


@pytest.fixture(scope="module")
def on_mpich(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mpich")
    return records(directory, jobs.mpiexec(directory, 3, SCENES, directory))


@pytest.mark.parametrize("mode", ["plain", "denied", "python"])
def test_every_kind_of_window_does_what_mpichs_does(tmp_path, on_mpich, mode):
    command = [*jobs.RANKMESH, "run", "--mpi4py", "-n", 3, SCENES, tmp_path, mode]
    assert records(tmp_path, jobs.execute(command, tmp_path)) == on_mpich


@pytest.mark.exhaustive
def test_likewise_on_the_mpi_engine(tmp_path, on_mpich):
    variables = {"RANKMESH_ENGINE": "mpi"}
    result = jobs.mpiexec(tmp_path, 3, SCENES, tmp_path, "adapter", env=variables)
    assert records(tmp_path, result) == on_mpich


@pytest.mark.parametrize(
    "making",
    [
        "Allocate(8, comm=comm)",
        pytest.param("Create(np.zeros(1), comm=comm)", marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.exhaustive
def test_a_counter_loses_no_update_in_a_million(tmp_path, making):
    source = f"""
        win = MPI.Win.{making}
        one, tickets = np.ones(1, "i8"), np.empty((125_000, 1), "i8")
        win.Lock_all()
        for ticket in tickets:
            win.Fetch_and_op(one, ticket, 0)
            win.Flush(0)
        win.Unlock_all()
        comm.Allgather(tickets, everyones := np.empty(1_000_000, "i8"))
        print(np.array_equal(np.sort(everyones), np.arange(1_000_000)))
        win.Free()
    """
    assert run(tmp_path, 8, source).lines == ["True"] * 8


@pytest.mark.parametrize("is_denied", [False, True])
def test_a_programs_own_memory_is_reached_while_it_holds_the_gil(tmp_path, is_denied):
    source = f"""
        import ctypes
        own = np.zeros(3, "i8")
        win, one, found = MPI.Win.Create(own, 8, comm=comm), np.ones(1, "i8"), np.zeros(1, "i8")
        pids = comm.allgather(os.getpid())
        if comm.rank == 0:
            signal.signal(signal.SIGUSR1, lambda *_: None)
            comm.Barrier()
            while own[2] < 2:
                ctypes.PyDLL(None).pause()  # Sleeps, and keeps the GIL.
            print(own)
        else:
            comm.Barrier()
            win.Lock(0, MPI.LOCK_SHARED)
            win.Accumulate(one, 0, 0)
            if {is_denied} and comm.rank == 1:
                deny(READ, WRITE)
            for _ in range(500):
                win.Fetch_and_op(one, found, 0, 1)
            win.Accumulate(one, 0, 2)
            win.Unlock(0)
        done = comm.Ibarrier()
        while comm.rank and not done.Test():
            os.kill(pids[0], signal.SIGUSR1)
            time.sleep(0.05)
        done.Wait()
        win.Free()
    """
    assert run(tmp_path, 3, source).lines == ["[   2 1000    2]"]


def test_lost_ranks_give_peer_error(tmp_path):
    source = """
        win = MPI.Win.Create(np.zeros(1), comm=comm)
        if comm.rank == 1:
            win.Lock(0)
            comm.Barrier()
            os.kill(os.getpid(), signal.SIGKILL)
        comm.Barrier()
        for call in [
            win.Lock_all,
            lambda: win.Start(win.group.Incl([1])),
            lambda: (win.Lock(1), win.Put(np.ones(1), 1)),
        ]:
            try:
                call()
            except rm.PeerError as error:
                print(error.rank, *str(error).split()[:5], flush=True)
    """
    assert run(tmp_path, 2, source).out.splitlines() == [
        "1 Lock_all(rank=0) on 'MPI_COMM_WORLD/window' at job.py:14",
        "1 Start() on 'MPI_COMM_WORLD/window' at job.py:10",
        "1 Put(rank=1) on 'MPI_COMM_WORLD/window' at job.py:11",
    ]


def test_a_deadlock_report_names_the_calls(tmp_path):
    source = """
        win = MPI.Win.Allocate(8, comm=comm)
        if comm.rank == 0:
            win.Lock(2)
        comm.Barrier()
        if comm.rank == 0:
            win.Post(win.group.Incl([1]))
            win.Wait()
        if comm.rank == 1:
            win.Start(win.group.Incl([2]))
        win.Lock(2, MPI.LOCK_SHARED)
    """
    report = run(tmp_path, 3, source).err.replace("'MPI_COMM_WORLD/window'", "it")
    assert {
        "rank 0 Wait() on it job.py:8 waiting for rank 1",
        "rank 1 Start() on it job.py:10 waiting for rank 2",
        "rank 2 Lock(rank=2) on it job.py:11 waiting for rank 0",
    } <= {" ".join(line.split()) for line in report.splitlines()}


@pytest.mark.exhaustive
def test_serving_accesses_hides_no_deadlock(tmp_path):
    source = """
        win, x = MPI.Win.Create(np.zeros(1), comm=comm), np.ones(1)
        win.Lock_all()
        while comm.rank == 2:
            win.Get(x, 0)
        comm.recv(source=1 - comm.rank)
    """
    report = run(tmp_path, 3, source, env={"RANKMESH_CORES": 3}).err
    assert "DeadlockError: ranks 0-1 would wait forever" in report


@pytest.mark.exhaustive
def test_a_suspended_target_that_only_its_thread_can_serve_times_out(tmp_path):
    source = """
        deny(READ, WRITE)
        win, pids = MPI.Win.Create(np.zeros(1), comm=comm), comm.allgather(os.getpid())
        if comm.rank == 1:
            os.kill(pids[1], signal.SIGSTOP)
            sys.exit()
        while open(f"/proc/{pids[1]}/stat").read().split()[2] != "T":
            time.sleep(0.01)
        win.Lock(1)
        for _ in range(2):
            try:
                win.Put(np.ones(1), 1)
            except rm.Error as error:
                print(type(error).__name__, str(error).split()[0])
        os.kill(pids[1], signal.SIGCONT)
    """
    lines = run(tmp_path, 2, source, env={"RANKMESH_TIMEOUT": 3}).lines
    assert lines == ["PeerError Put(rank=1)", "TimeoutError Put(rank=1)"]


@pytest.fixture(params=["Allocate", "Create"])
def win(request):
    made = (
        MPI.Win.Allocate(32, 8) if request.param == "Allocate" else MPI.Win.Create(np.zeros(4), 8)
    )
    yield made
    assert not any(memoryview(made))
    made.Free()


def assert_raises(error_class, wording, call, *arguments):
    with pytest.raises(MPI.Exception, match=wording) as caught:
        call(*arguments)
    assert caught.value.Get_error_class() == error_class
    assert "test_windows.py:" in str(caught.value) and "failed on rank 0" in str(caught.value)


def test_calls_outside_their_epochs(win):
    x, out = np.ones(1, "i8"), np.ones(1, "i8")
    accesses = [(win.Put, x), (win.Rget, out), (win.Accumulate, x), (win.Fetch_and_op, x, out)]
    for _ in range(2):
        for call, *buffers in [*accesses, (win.Compare_and_swap, x, x, out)]:
            assert_raises(MPI.ERR_RMA_SYNC, "no epoch is open on rank 0", call, *buffers, 0)
        win.Fence()
        for call in (win.Unlock, win.Flush, win.Flush_local):
            assert_raises(MPI.ERR_RMA_SYNC, f"{call.__name__} on", call, 0)
        for call in (win.Unlock_all, win.Flush_all, win.Complete, win.Wait, win.Test):
            assert_raises(MPI.ERR_RMA_SYNC, f"{call.__name__} on", call)
        win.Fence(MPI.MODE_NOSUCCEED)
    for opening, closing, advice in [
        (lambda: win.Lock(0), lambda: win.Unlock(0), "call Unlock first"),
        (win.Lock_all, win.Unlock_all, "call Unlock_all first"),
        (lambda: win.Start(MPI.GROUP_EMPTY), win.Complete, "call Complete first"),
    ]:
        opening()
        for call in (win.Fence, win.Lock_all, win.Free):
            assert_raises(MPI.ERR_RMA_SYNC, advice, call)
        assert_raises(MPI.ERR_RMA_SYNC, "already|first", win.Lock, 0)
        closing()
    assert_raises(MPI.ERR_LOCKTYPE, "lock_type", win.Lock, 0, 7)


def test_bad_accesses_raise_at_the_origin(win):
    x, out = np.ones(2), np.ones(2)
    spread = MPI.DOUBLE.Create_vector(2, 1, 4).Commit()
    win.Fence()
    for call in (win.Put, win.Get, win.Accumulate):
        for target in (3, -1, 2**61, 2**70, (0, 1, spread)):
            assert_raises(MPI.ERR_RMA_RANGE, "rank 0 has 32 bytes", call, x, 0, target)
        assert_raises(MPI.ERR_RANK, "ranks 0 to 0", call, x, 1)
        assert_raises(MPI.ERR_TYPE, "int64", call, x, 0, (0, 2, MPI.INT64_T))
    assert_raises(MPI.ERR_RMA_RANGE, "byte 32 to byte 40", win.Fetch_and_op, x[:1], out[:1], 0, 4)
    assert_raises(MPI.ERR_TRUNCATE, "16 bytes", win.Put, x, 0, (0, 1))
    assert_raises(MPI.ERR_TRUNCATE, "24 bytes", win.Get, x, 0, (0, 3))
    assert_raises(MPI.ERR_OP, "not defined on MPI.DOUBLE", win.Accumulate, x, 0, 0, MPI.BOR)
    assert_raises(MPI.ERR_OP, "predefined", win.Accumulate, x, 0, 0, MPI.Op.Create(max))
    assert_raises(MPI.ERR_RMA_FLAVOR, "Create_dynamic", win.Attach, x)
    x.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        win.Get(x, 0)


def test_a_dynamic_window_has_only_what_is_attached():
    win, memory, x = MPI.Win.Create_dynamic(), np.zeros(6), np.ones(2)
    address = MPI.Get_address(memory)
    win.Fence()
    assert_raises(MPI.ERR_RMA_RANGE, "has not attached", win.Put, x, 0, address)
    win.Attach(memory[4:])
    win.Attach(memory[:2])
    with pytest.raises(MPI.Exception, match="attached already"):
        win.Attach(memory[1:3])
    win.Put(x, 0, (address, 1, MPI.DOUBLE.Create_vector(2, 1, 5).Commit()))
    for start in (-8, 8, 24, 40):
        assert_raises(MPI.ERR_RMA_RANGE, "has not attached", win.Put, x, 0, address + start)
    win.Detach(memory[:2])
    assert_raises(MPI.ERR_RMA_RANGE, "has not attached", win.Put, x, 0, address)
    win.Free()
    assert memory.tolist() == [1, 0, 0, 0, 0, 1]


def test_every_handle_of_a_freed_window_says_so():
    win = MPI.Win.Allocate(8)
    alias, memory = MPI.Win(win), win.tomemory()
    memory[:] = 7
    win.Fence()
    win.Free()
    for call in (alias.Fence, alias.Sync, lambda: alias.Lock(0), lambda: alias.Put(b"a", 0)):
        with pytest.raises(MPI.Exception, match="has been freed"):
            call()
    assert win == MPI.WIN_NULL and bytes(memory) == b"\7" * 8


def test_pairs_and_a_short_origin():
    pairs = np.zeros(3, np.dtype([("value", "f8"), ("index", "i4")], align=True))
    pairs[:] = [(1, 5), (2, 5), (3, 5)]
    win, x = MPI.Win.Create(pairs), np.array([(1, 4), (1, 0)], pairs.dtype)
    win.Fence()
    win.Accumulate([x, MPI.DOUBLE_INT], 0, (0, 3), MPI.MAXLOC)
    win.Free()
    assert pairs.tolist() == [(1, 4), (2, 5), (3, 5)]


def test_repeated_calls_run_no_python(win):
    x, out, column = np.zeros(2), np.zeros(2), MPI.DOUBLE.Create_vector(2, 1, 2).Commit()
    one, other, group = [x[:1], MPI.INT64_T], [out[:1], MPI.INT64_T], win.group

    def calls():
        win.Fence()
        win.Put(x, 0, 1)
        win.Get([out, 2, MPI.DOUBLE], 0, (0, 1, column))
        win.Fence(MPI.MODE_NOSUCCEED)
        win.Lock(0, MPI.LOCK_SHARED)
        win.Accumulate(x, 0, (1, 1, column), op=MPI.MAX)
        win.Fetch_and_op(one, other, 0, 3, MPI.NO_OP)
        win.Flush(0)
        win.Unlock(0)
        win.Lock_all()
        win.Get_accumulate(x, out, 0)
        win.Compare_and_swap(one, one, other, 0)
        win.Flush_all()
        win.Sync()
        win.Unlock_all()
        win.Post(group)
        win.Start(group)
        assert not win.Test()
        win.Complete()
        win.Wait()

    calls()
    entered = []
    sys.setprofile(lambda frame, event, _: event == "call" and entered.append(frame.f_code.co_name))
    try:
        calls()
    finally:
        sys.setprofile(None)
    assert entered == ["calls"]


def test_a_target_that_comes_and_goes_serves_each_access_once(tmp_path):
    """A waiting target copies for its origins, which take a request back if it is slow to."""
    source = """
        own = np.zeros(600, "i8")
        win = MPI.Win.Create(own, 8, comm=comm)
        ones, found = np.ones(200, "i8"), np.zeros(200, "i8")
        win.Lock_all()
        for turn in range(60):
            if comm.rank == turn % 3:
                for step in range(300):
                    target = (comm.rank + 1 + step // 50 % 2) % 3
                    win.Get_accumulate(ones, found, target, 200 * comm.rank)
                    assert (found == turn // 3 * 150 + step // 100 * 50 + step % 50).all()
            time.sleep(0.001 * (turn % 4 == comm.rank))
            comm.Barrier()
        win.Unlock_all()
        win.Free()
        print(sorted(set(own[:200].tolist())), sorted(set(own.tolist())))
    """
    lines = run(tmp_path, 3, source, env={"RANKMESH_CORES": 3}).lines
    assert lines == ["[0] [0, 3000]", *["[3000] [0, 3000]"] * 2]
