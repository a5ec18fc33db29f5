"""Joining on the MPI and Gloo engines, adopting a program's communicators, and ending there."""

import json
import sys

import jobs
import pytest

import rankmesh as rm

MPI = {"RANKMESH_ENGINE": "mpi"}
TWO_HOSTS = "import socket; socket.gethostname = lambda: f'host{int(os.environ[\"PMI_RANK\"]) % 2}'"
SAY = "say = lambda *words: os.write(1, (' '.join(map(str, words)) + '\\n').encode())"


def write(directory, source, *preludes):
    return jobs.write(directory, source, prelude="; ".join([jobs.PRELUDE, SAY, *preludes]))


def mpiexec(directory, n, source, *preludes, **options):
    return jobs.mpiexec(directory, n, write(directory, source, *preludes), **options)


def test_from_mpi4py_keeps_the_order_and_leaves_the_original_alone(tmp_path):
    source = """
        from mpi4py import MPI
        world = MPI.COMM_WORLD
        part = world.Split(world.rank > 0, -world.rank)
        pending = part.irecv()
        for engine in (None, "mpi"):
            comm = rm.from_mpi4py(part, engine=engine)
            comm.send(1, comm.rank)
            say(world.rank, comm.engine, comm.all_gather(world.rank).tolist(), comm.recv())
        part.send("its own", part.rank)
        assert pending.wait() == "its own"
        for wrong in (MPI.COMM_NULL, rm.world()):
            try:
                rm.from_mpi4py(wrong)
            except (TypeError, ValueError) as error:
                assert "COMM_" in str(error)
            else:
                raise AssertionError(wrong)
        MPI.Finalize()
    """
    assert mpiexec(tmp_path, 3, source).lines == [
        f"{rank} {engine} {[2, 1] if rank else [0]} 1"
        for rank in range(3)
        for engine in ("mpi", "shm")
    ]


@pytest.mark.exhaustive
def test_what_is_dropped_is_given_back(tmp_path):
    """MPICH has room for about 2,000 communicators."""
    source = """
        import gc
        from mpi4py import MPI
        def used():
            gc.collect()
            return threading.active_count(), len(os.listdir("/proc/self/fd"))
        world, large = rm.world(), __import__("numpy").ones(140_000)
        for _ in range(2100):
            with world.dup() as comm:
                assert comm.all_reduce(1) == comm.all_reduce(large)[0] == 2
                assert comm._engine.context.library
        before = used()
        for _ in range(10):
            assert rm.from_mpi4py(MPI.COMM_WORLD).all_reduce(1) == 2
        while any(now > then for now, then in zip(used(), before)):
            time.sleep(0.05)
        say(len(world._engine.network.contexts.all()))
    """
    assert mpiexec(tmp_path, 2, source, env=MPI).lines == ["1", "1"]


def test_more_communicators_than_mpi_has_room_for(tmp_path):
    source = """
        from mpi4py import MPI
        world, hoard = rm.world(), []
        try:
            while True:
                hoard.append(MPI.COMM_WORLD.Dup())
        except MPI.Exception:
            large = [[world.rank + step] * 140_000 for step in range(3)]
            say([int(world.all_reduce(each)[-1]) for each in large])
    """
    assert mpiexec(tmp_path, 2, source, env=MPI).lines == ["[1, 3, 5]"] * 2


def test_too_low_a_thread_level_is_refused(tmp_path):
    source = "import mpi4py; mpi4py.rc.thread_level = 'funneled'; rm.world()"
    result = mpiexec(tmp_path, 2, source, env=MPI)
    assert result.code != 0
    assert "grants MPI_THREAD_FUNNELED, and the mpi engine needs MPI_THREAD_MULTIPLE" in result.err


@pytest.mark.parametrize(
    ("settings", "explanation"),
    [
        ("engine='shm'", "the 2 ranks are on 2 hosts, and the 'shm' engine serves only one"),
        ("check=os.environ['PMI_RANK']", "rank 0  check=False\n  rank 1  check=True"),
    ],
)
def test_settings_that_cannot_work_are_refused_on_every_rank(tmp_path, settings, explanation):
    source = f"""
        try:
            rm.init({settings})
        except rm.Error as error:
            say(json.dumps(str(error)))
    """
    errors = map(json.loads, mpiexec(tmp_path, 2, source, TWO_HOSTS, "import json").lines)
    assert [explanation in error for error in errors] == [True, True]


def test_mpi_needs_its_own_launcher_for_more_than_one_rank(tmp_path):
    with pytest.raises(rm.UnsupportedError, match="started by mpiexec or srun"):
        rm.launch(print, 2, engine="mpi")
    script = write(tmp_path, "comm = rm.world(); say(comm.engine, comm.all_reduce(2))")
    assert jobs.on_loopback(tmp_path, "mpi4py", sys.executable, script, env=MPI).lines == ["mpi 2"]


@pytest.mark.parametrize(("engine", "extra"), [("mpi", "mpi"), ("gloo", "torch")])
def test_a_missing_extra_is_named(tmp_path, engine, extra):
    source = f"sys.modules.update(torch=None, mpi4py=None); rm.init(engine={engine!r})"
    assert f"install rankmesh with its [{extra}] extra" in jobs.python(tmp_path, source).err


@pytest.mark.parametrize("engine", ["shm", "mpi"])
def test_an_exception_ends_ranks_that_never_communicate(tmp_path, engine):
    source = "time.sleep(3600 * rm.world().rank); {}['no such key']"
    result = mpiexec(tmp_path, 2, source, env={"RANKMESH_ENGINE": engine})
    assert result.code != 0
    assert result.err.count("KeyError: 'no such key'\n") >= 1
    assert 'job.py", line 2' in result.err


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        ("sys.exit(3)", "exited with code 3"),
        ("raise SystemExit(3)", "exited with code 3"),
        ("sys.excepthook = lambda *_: None; 1 / 0", "raised ZeroDivisionError: division by zero"),
    ],
)
@pytest.mark.exhaustive
def test_a_failure_that_no_hook_sees_ends_a_wildcard(tmp_path, ending, cause):
    source = f"""
        comm = rm.world()
        try:
            sys.exit(5)
        except SystemExit as caught:
            assert caught.code == 5
        if comm.rank == 1:
            {ending}
        try:
            comm.recv()
        except rm.PeerError as error:
            say(error.rank, error.cause)
    """
    result = mpiexec(tmp_path, 3, source, TWO_HOSTS)
    assert result.code != 0
    assert result.out.count(f"1 {cause}\n") == 2


def test_finalizing_mpi_tells_both_hosts(tmp_path):
    source = """
        comm = rm.world()
        from mpi4py import MPI
        if comm.rank:
            try:
                comm.recv(0)
            except rm.PeerError as error:
                say(error.cause)
        MPI.Finalize()
    """
    assert mpiexec(tmp_path, 3, source, TWO_HOSTS).lines == ["has finished"] * 2


def test_joining_under_mpi_times_out(tmp_path):
    source = "from mpi4py import MPI; MPI.COMM_WORLD.rank or rm.init(timeout=0.3)"
    result = mpiexec(tmp_path, 2, source)
    assert result.code != 0
    assert "joining timed out" in result.err


def test_the_library_lets_go_of_arrays_that_timed_out(tmp_path):
    source = """
        import ctypes, numpy as np
        comm = rm.init(check=False, timeout=1 if os.environ["PMI_RANK"] == "0" else 60)
        x = np.ones(2**16)
        for _ in range(3):
            comm.all_reduce(x)
        if comm.rank == 1:  # Holding the GIL keeps it from hearing that rank 0 has given up.
            ctypes.PyDLL(None).system(b"until [ -e changed ]; do sleep 0.05; done")
        try:
            assert (comm.all_reduce(x, out=x) == 2).all()
        except rm.TimeoutError:
            x[:] = 7
            open("changed", "w").close()
        while comm.rank == 0 and not os.path.exists("done"):
            time.sleep(0.01)
        open("done", "w").close()
        say(comm.rank or np.unique(x))
    """
    assert mpiexec(tmp_path, 2, source, TWO_HOSTS).lines == ["1", "[7.]"]


def test_a_subprocess_is_alone_after_its_parent_has_set_torchs_variables(tmp_path):
    source = """
        comm = rm.world()
        os.environ.update(RANK=str(comm.rank), WORLD_SIZE="2")
        code = "import rankmesh as rm; exit(6 + rm.world().size)"
        say(subprocess.call([sys.executable, "-c", code], stderr=1))
    """
    assert mpiexec(tmp_path, 2, source).lines == ["7", "7"]


def test_a_forked_child_is_refused_and_harms_nothing(tmp_path):
    source = """
        import warnings; warnings.simplefilter("ignore", DeprecationWarning)
        comm = rm.world()
        comm.barrier(); comm.barrier()
        if not (child := os.fork()):
            try:
                comm.barrier()
            except rm.Error as error:
                say("fork" in str(error))
            os._exit(0)
        os.waitpid(child, 0)
        say(comm.all_reduce(1))
    """
    assert mpiexec(tmp_path, 2, source, env=MPI).lines == ["2", "2", "True", "True"]


def test_each_host_has_its_own_trace_and_status_shows_the_whole_job(tmp_path):
    source = """
        comm = rm.init(trace="trace.json")
        if comm.rank == 3:
            command = [sys.executable, "-m", "rankmesh", "status", "--json", str(os.getpid())]
            time.sleep(0.3)
            while (status := subprocess.check_output(command)).count(b"barrier") < 3:
                pass
            open("status.json", "wb").write(status)
        comm.barrier()
    """
    assert mpiexec(tmp_path, 4, source, TWO_HOSTS).lines == []
    for name, ranks in (("trace.json", {0, 2}), ("trace.host1.json", {1, 3})):
        events = json.loads((tmp_path / name).read_text())["traceEvents"]
        assert {event["pid"] for event in events if event["name"] == "barrier"} == ranks
    [job] = json.loads((tmp_path / "status.json").read_text())
    seen = [(each["rank"], each["doing"], each["waits_for"]) for each in job["ranks"]]
    assert seen == [*((rank, "barrier()", [3]) for rank in range(3)), (3, "computing", [])]


@pytest.mark.needs("torch")
@pytest.mark.exhaustive
def test_gloo_under_our_own_launcher_names_the_signal(tmp_path):
    source = """
        comm = rm.world()
        print(comm.engine, comm.all_reduce(comm.rank + 1), flush=True)
        comm.barrier()
        if comm.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            comm.recv()
        except rm.PeerError as error:
            print(error.rank, error.cause)
    """
    # On a busy machine, torch takes longer to exit than the usual grace.
    result = jobs.run(tmp_path, 2, source, "--engine", "gloo", "--grace=60")
    assert sorted(result.out.splitlines()) == ["1 was killed by SIGKILL", "gloo 3", "gloo 3"]
    assert (result.code, result.err) == (137, "rankmesh: rank 1 was killed by SIGKILL\n")


def test_inside_a_program_that_has_initialised_torch(tmp_path, python_with_torch):
    source = """
        import torch, torch.distributed as dist

        def main(rank):
            dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=3)
            group = dist.new_group([1, 2])
            world = rm.init(engine="gloo")
            say(rank, "world", world.engine, world.all_gather(rank).tolist())
            try:
                part = rm.from_torch(group)
                say(rank, "part", part.engine, part.all_gather(torch.tensor(rank)).tolist())
            except ValueError as error:
                say(rank, "part", error)
            dist.all_reduce(total := torch.tensor(rank))
            dist.destroy_process_group()
            assert total == 3 == world.all_reduce(torch.ones(10**5))[-1]

        torch.multiprocessing.start_processes(main, nprocs=3, start_method="fork")
    """
    script = write(tmp_path, source)
    env = {"GLOO_SOCKET_IFNAME": "lo"}
    result = jobs.on_loopback(tmp_path, "torch", *python_with_torch, script, env=env)
    assert result.code == 0, result.err
    assert sorted(line for line in result.out.splitlines() if "[Gloo]" not in line) == [
        "0 part this rank is not a member of the group; only members call from_torch",
        "0 world gloo [0, 1, 2]",
        "1 part shm [1, 2]",
        "1 world gloo [0, 1, 2]",
        "2 part shm [1, 2]",
        "2 world gloo [0, 1, 2]",
    ]


def test_mpi_may_call_a_python_operation_while_it_is_polled(tmp_path):
    source = """
        import numpy as np
        from mpi4py import MPI
        comm = rm.world()
        def add(a, b, _):
            np.frombuffer(b)[:] += np.frombuffer(a)
        op, total = MPI.Op.Create(add, commute=True), np.empty(4)
        for _ in range(3):
            comm.barrier()
            time.sleep(0.05 * comm.rank)
            request, until = MPI.COMM_WORLD.Iallreduce(np.ones(4), total, op), time.time() + 0.2
            while comm.rank == 0 and time.time() < until:
                comm.send(sum(range(200_000)), 1)
            request.Wait()
        comm.barrier()
        say(total[0])
    """
    assert mpiexec(tmp_path, 2, source, TWO_HOSTS).lines == ["2.0"] * 2


@pytest.mark.needs("torch")
@pytest.mark.exhaustive
def test_a_relay_that_is_killed_after_arriving_is_reported(tmp_path):
    source = """
        import socket, torch.distributed as dist
        socket.gethostname = lambda: f"host{rank // 2}"
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=3)
        comm = rm.from_torch()
        comm.barrier()
        if rank == 0:
            threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGKILL]).start()
        time.sleep(rank // 2)
        try:
            comm.all_reduce(1)
        except rm.PeerError as error:
            print(rank, "lost", error.rank, flush=True)
        os._exit(0)
    """
    script = write(tmp_path, source, "rank = int(sys.argv[1])")
    starts = "; ".join(f'"$0" "$1" {rank} & true' for rank in range(3)) + "; wait"
    command = "sh", "-c", starts, sys.executable, script
    result = jobs.on_loopback(tmp_path, "torch", *command, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert "1 lost 0" in result.out, result
