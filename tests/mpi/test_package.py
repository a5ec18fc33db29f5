"""The installed mpi4py's own Python modules under `rankmesh run --mpi4py`."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

import jobs
import pytest

from rankmesh.bootstrap.cores import usable_cores

PRELUDE = "import os, signal, sys, time"
WAYS = {"spawning": (1,), "shared": (3, "-m", "mpi4py.futures")}
needs_mpi4py = pytest.mark.needs("mpi4py")
each_way = pytest.mark.parametrize("way", WAYS)
mostly_spawning = pytest.mark.parametrize(
    "way", ["spawning", pytest.param("shared", marks=pytest.mark.exhaustive)]
)


def launch(directory, n, *words, **options):
    return jobs.execute([*jobs.RANKMESH, "run", "--mpi4py", "-n", n, *words], directory, **options)


def run(directory, source, n=1, *words, **options):
    return launch(directory, n, *words, jobs.write(directory, source, prelude=PRELUDE), **options)


def with_pool(*lines):
    start = [
        "from mpi4py.futures import BrokenExecutor, MPIPoolExecutor",
        "if __name__ == '__main__':",
        " with MPIPoolExecutor(2) as pool:",
    ]
    return "\n".join([*start, *(f"  {line}" for line in lines)])


@needs_mpi4py
@each_way
def test_a_pool_runs_tasks_from_a_module_beside_the_script(tmp_path, way):
    source = """
        def inspect(_):
            from mpi4py import MPI
            return MPI.get_vendor()[0], "/mpi4py/MPI." in open("/proc/self/maps").read()
    """
    jobs.write(tmp_path, source, "program/beside.py", prelude="")
    source = """
        from mpi4py import futures
        from mpi4py.futures import aplus
        from mpi4py.util.pool import Pool
        import beside

        if __name__ == "__main__":
            with futures.MPIPoolExecutor(2, use_pkl5=True) as pool:
                print(pool.num_workers, {*pool.map(beside.inspect, range(4)), beside.inspect(0)})
                both = futures.collect([pool.submit(abs, -1), pool.submit(abs, -2)])
                print(futures.compose(both, sum).result(), aplus.then(both, len).result())
                print(repr(pool.submit(divmod, 1, 0).exception())[:17])
                print(repr(pool.submit(sys.exit, 3).exception()))
            with Pool(1) as pool:
                print(pool.starmap(pow, [(2, 3), (3, 2)]))
    """
    script = jobs.write(tmp_path, source, "program/job.py", PRELUDE)
    result = launch(tmp_path, *WAYS[way], script)
    assert result.lines and result.out.splitlines() == [
        "2 {('rankmesh', False)}",
        "3 2",
        "ZeroDivisionError",
        "SystemExit(3)",
        "[8, 9]",
    ]


@needs_mpi4py
def test_the_executor_of_a_communicator_and_the_collectives_of_pkl5(tmp_path):
    source = """
        from mpi4py import MPI, typing
        from mpi4py.futures import MPICommExecutor
        from mpi4py.util import pkl5

        with MPICommExecutor(root=1) as pool:
            if pool:
                print(pool.num_workers, list(pool.map(abs, [-1, -2, -3])))
        comm = pkl5.Intracomm(MPI.COMM_WORLD)
        assert comm.allgather(comm.rank) == [0, 1, 2] and "BufSpec" in typing.__all__
        is_first = comm.rank == 0
        sides = pkl5.Intercomm(comm.Split(is_first).Create_intercomm(0, comm, int(is_first)))
        print(sides.bcast("news" * is_first, MPI.ROOT if is_first else 0))
    """
    assert run(tmp_path, source, 3).lines == ["2 [1, 2, 3]", "None", "news", "news"]


def test_pkl5_has_the_irecv_of_the_first_release(tmp_path):
    source = """
        from mpi4py import MPI
        from mpi4py.util import pkl5

        comm = pkl5.Intracomm(MPI.COMM_WORLD)
        first, second, third = (comm.irecv(source=0, tag=tag) for tag in range(3))
        assert first and first.test() == (False, None) == pkl5.Request.testall([second])
        sends = [comm.isend(bytearray(10**6 * tag), 0, tag) for tag in range(3)]
        got = [first.wait(), *pkl5.Request.waitall([second, third, *sends])[:2]]
        print(list(map(len, got)), bool(first))
    """
    assert run(tmp_path, source, 1).lines == ["[0, 1000000, 2000000] False"]


def test_the_universe_has_a_process_for_each_core_and_room_for_a_worker(tmp_path):
    source = "from mpi4py import MPI; print(MPI.COMM_WORLD.Get_attr(MPI.UNIVERSE_SIZE))"
    expected = max(min(usable_cores(os.sched_getaffinity(0)), 256), 3)
    assert run(tmp_path, source, 2).lines == [str(expected)] * 2


@needs_mpi4py
@pytest.mark.exhaustive
def test_a_pool_fills_the_other_cores(tmp_path):
    source = with_pool("print(pool.num_workers)").replace("(2)", "()")
    assert run(tmp_path, source, env={"RANKMESH_CORES": 4}).lines == ["3"]


@needs_mpi4py
@mostly_spawning
@pytest.mark.parametrize(
    ("task", "code", "cause"),
    [("os._exit, 0", 1, "has finished"), ("signal.raise_signal, 9", 137, "was killed by SIGKILL")],
    ids=["exits", "is killed"],
)
def test_a_lost_worker_fails_every_future_and_ends_the_job(tmp_path, way, task, code, cause):
    source = with_pool(
        f"futures = [pool.submit({task}), *(pool.submit(time.sleep, 0.3) for _ in range(9))]",
        "print(*(type(futures[at].exception()).__name__ for at in (0, -1)))",
        "futures[0].result()",
    )
    result = run(tmp_path, source, *WAYS[way])
    assert (result.code, result.out) == (code, "BrokenExecutor BrokenExecutor\n")
    assert cause in result.err and "still running" not in result.err


@needs_mpi4py
@mostly_spawning
def test_workers_do_not_outlive_the_owner_of_their_pool(tmp_path, way):
    result = run(tmp_path, with_pool("pool.bootup()", "os._exit(0)"), *WAYS[way])
    assert result.code == 1 and "rank 0" in result.err and "has finished" in result.err


@needs_mpi4py
def test_workers_that_cannot_start_break_the_pool(tmp_path):
    source = with_pool("print(repr(pool.submit(abs, 1).exception()))")
    (line,) = run(tmp_path, source.replace("(2)", "(python_exe='/no/python')")).lines
    assert line.startswith("BrokenExecutor") and "'/no/python' is not a program" in line


@needs_mpi4py
@pytest.mark.exhaustive
def test_a_script_with_no_guard_of_its_main_part_ends(tmp_path):
    source = with_pool("pool.submit(abs, 1).result()").replace("==", "or")
    result = run(tmp_path, source)
    assert result.code == 1 and "if __name__ == '__main__'" in result.err


@needs_mpi4py
@pytest.mark.exhaustive
@each_way
def test_an_idle_pool_and_a_long_task_are_no_deadlock_and_no_timeout(tmp_path, way):
    source = with_pool(
        "pool.bootup()", "time.sleep(4)", "print(pool.submit(time.sleep, 4).result())"
    )
    assert run(tmp_path, source, *WAYS[way], env={"RANKMESH_TIMEOUT": 3}).lines == ["None"]


@needs_mpi4py
@pytest.mark.exhaustive
def test_a_pool_that_is_never_shut_down_ends_with_the_script(tmp_path):
    source = with_pool("pool.submit(print, 'ran')").replace(
        "with MPIPoolExecutor(2) as pool:", "if pool := MPIPoolExecutor(2):"
    )
    assert run(tmp_path, source).lines == ["ran"]


@needs_mpi4py
def test_the_options_of_the_runner(tmp_path):
    source = "import mpi4py; print(mpi4py.rc.threads, sys.argv[1:], __name__)"
    script = jobs.write(tmp_path, source, prelude=PRELUDE)
    result = launch(tmp_path, 1, "-m", "mpi4py", "-rc", "threads=False", script, "a")
    assert result.lines == ["False ['a'] __main__"]
    assert launch(tmp_path, 1, "-m", "mpi4py.run", "--mpi-std-version").lines == ["MPI 4.1"]
    result = launch(tmp_path, 1, "-m", "mpi4py", "--mpi-library")
    assert result.code == 1 and "loads no MPI library" in result.err


@needs_mpi4py
def test_the_benchmarks_of_mpi4py(tmp_path):
    lines = launch(tmp_path, 2, "-m", "mpi4py.bench", "helloworld").lines
    assert [line.partition(" on ")[0][-6:] for line in lines] == ["0 of 2", "1 of 2"]


WITHOUT = """
    import subprocess
    from mpi4py import MPI, rc, run
    from mpi4py.util import dtlib, pkl5

    run.set_abort_status(0)
    assert pkl5.Intracomm(MPI.COMM_WORLD).bcast(dtlib.to_numpy_dtype(MPI.INT)) == "i"
    for name in ("futures", "bench", "typing", "util.sync", "util.pool"):
        try:
            exec("from {} import {}".format(*f"mpi4py.{name}".rsplit(".", 1)))
        except ImportError as error:
            print(error)
    for words in (["-c", "print('ran')"], ["--version"]):
        done = subprocess.run([sys.executable, "-m", "mpi4py", *words], capture_output=True)
        print((done.stdout + done.stderr).decode().splitlines()[-1])
"""


def assert_names_the_extra(result, reason):
    assert result.lines.pop() == "ran" and len(result.lines) == 7
    assert all(reason in line and "[mpi] extra" in line for line in result.lines[:-1])


def test_an_mpi4py_of_another_release_is_not_used(tmp_path):
    jobs.write(tmp_path, "__version__ = '3.1.6'", "old/mpi4py/__init__.py", prelude="")
    assert_names_the_extra(run(tmp_path, WITHOUT, env={"PYTHONPATH": tmp_path / "old"}), "3.1.6")


@pytest.mark.exhaustive
def test_with_no_mpi4py_installed(tmp_path):
    """Python's first import hides the installed one, in the job's subprocesses too."""
    home = (spec := find_spec("mpi4py")) and str(Path(spec.origin).parents[1])
    source = f"""
        from importlib.machinery import FileFinder
        find = FileFinder.find_spec
        FileFinder.find_spec = lambda finder, name, target=None: (
            None if (finder.path, name) == ({home!r}, "mpi4py") else find(finder, name, target)
        )
    """
    jobs.write(tmp_path, source, "hiding/sitecustomize.py", prelude="")
    result = run(tmp_path, WITHOUT, env={"PYTHONPATH": tmp_path / "hiding"})
    assert_names_the_extra(result, "is not installed")


def test_spawn_looks_in_the_path_of_its_info(tmp_path):
    child = jobs.write(tmp_path, "print('child')", "tools/child", prelude=f"#!{sys.executable}")
    child.chmod(0o755)
    source = """
        from mpi4py import MPI
        MPI.COMM_SELF.Spawn("child", info=MPI.Info.Create({"path": "tools", "wdir": "/"}))
    """
    assert run(tmp_path, source).lines == ["child"]
