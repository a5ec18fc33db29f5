"""Real mpi4py communicators, from rankmesh's and from the adapter's."""

from pathlib import Path

import jobs
import pytest

from benchmarks.hosts import Hosts, Unavailable

PROGRAM = Path(__file__).with_name("exported.py")


def under_mpiexec(directory, n, source):
    return jobs.mpiexec(directory, n, jobs.write(directory, source))


@pytest.mark.parametrize("engine", ["shm", pytest.param("mpi", marks=pytest.mark.exhaustive)])
def test_on_one_host(tmp_path, engine):
    variables = {"RANKMESH_ENGINE": engine} if engine == "mpi" else {}
    assert jobs.mpiexec(tmp_path, 4, PROGRAM, env=variables).lines == [engine]


@pytest.mark.exhaustive
def test_on_two_hosts(tmp_path):
    jobs.require("mpi4py")
    try:
        with Hosts() as hosts:
            job = hosts.start("mpich", (1, 3), [PROGRAM], env=jobs.environment(), cwd=tmp_path)
            outcome = job.wait(jobs.TIMEOUT)
    except Unavailable as reason:
        pytest.skip(str(reason))
    assert (outcome.codes, outcome.stdout.split()) == ((0,), ["shm+mpi"]), outcome


def test_one_rank_starts_mpi_when_it_is_needed(tmp_path):
    source = """
        world = rm.world()
        print("mpi4py" in sys.modules, world.to_mpi4py().allgather(5))
    """
    assert under_mpiexec(tmp_path, 1, source).lines == ["False [5]"]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("other", "error"), [("world.recv(0)", "DeadlockError"), ("pass", "PeerError")]
)
def test_a_rank_that_does_not_call_it_is_named(tmp_path, other, error):
    source = f"world = rm.world()\nif world.rank == 0:\n world.to_mpi4py()\nelse:\n {other}"
    result = under_mpiexec(tmp_path, 2, source)
    assert result.code and error in result.err and "rank 1" in result.err
    assert "to_mpi4py()" in result.err and "job.py:4" in result.err


@pytest.mark.exhaustive
def test_it_refuses_spawned_processes_and_a_finalized_mpi(tmp_path):
    source = """
        world = rm.world()
        both = rm.spawn([sys.executable, "-c", "import rankmesh; rankmesh.parent().merge()"], 1)
        from mpi4py import MPI
        for comm in (both.merge(), world):
            try:
                comm.to_mpi4py()
            except rm.Error as error:
                os.write(1, f"{error}\\n".encode())
            MPI.Is_finalized() or MPI.Finalize()
    """
    lines = under_mpiexec(tmp_path, 2, source).lines
    assert ["has spawned processes" in line for line in lines] == [True, True, False, False]
    assert all("already called MPI.Finalize" in line for line in lines[2:])


@pytest.mark.parametrize("flags", [None, ["--mpi4py"]], ids=["python", "rankmesh run"])
def test_without_an_mpi_launcher_it_says_how_to_start(tmp_path, flags):
    source = """
        from rankmesh import MPI
        for comm in (rm.world(), MPI.COMM_WORLD):
            try:
                comm.to_mpi4py()
            except rm.UnsupportedError as error:
                print("`mpiexec -n 4 python script.py`" in str(error))
    """
    result = jobs.run(tmp_path, 1, source, *flags) if flags else jobs.python(tmp_path, source)
    assert result.lines == ["True", "True"]
