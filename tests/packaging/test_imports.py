"""What a program that uses rankmesh has to load."""

import sys

import jobs
import pytest

# The command's own libraries count too: a rank has no use for them.
OPTIONAL = {"torch", "jax", "mpi4py", "matplotlib", "click", "rich"}

PROGRAM = f"""
    def optional():
        return sorted(sys.modules.keys() & {OPTIONAL})

    def job(comm):
        import numpy as np, rankmesh.array as ra
        from rankmesh import autograd as ag
        from rankmesh.gradients import GradientSync

        ag.shift(ag.all_gather(np.ones(3), comm), comm)
        comm.mesh(dp=-1)["dp"].all_reduce(np.ones(3), async_op=True).wait()
        comm.all_gather_object(comm.broadcast(1.5))
        ra.ones(5, over=comm).sum()
        GradientSync(comm).reduce([np.ones(3)])
        return optional()
"""


def test_import_and_launch_load_nothing_optional(tmp_path):
    source = f"""{PROGRAM}
    on_import = optional()
    public = [getattr(rm, name) for name in rm.__all__]
    print(on_import, optional(), rm.launch(job, 2), optional())
    """
    assert jobs.python(tmp_path, source).lines == ["[] [] [[], []] []"]


def test_ranks_of_the_command_load_nothing_optional(tmp_path):
    assert jobs.run(tmp_path, 2, f"{PROGRAM}\n    print(job(rm.world()))").lines == ["[]"] * 2


# Each takes from 2 ms to a second, where all of a start takes a tenth of a second.
HEAVY = {
    *("numpy", "ml_dtypes", "cloudpickle", "click", "rich", "importlib.metadata", "logging"),
    *("dataclasses", "inspect", "pathlib", "shutil", "socket", "hashlib", "ctypes"),
    *("multiprocessing", "rankmesh.bootstrap.joining", "rankmesh.engines.network.network"),
}
# The ranks wait for whatever the launcher imports.
LATE_IN_THE_LAUNCHER = {"traceback", "pickle", "rankmesh.comm", "typing", "re", "json"}
LATE_IN_THE_LAUNCHER |= {"subprocess", "threading"}
EMPTY_JOBS = {
    "plain": ([], "import rankmesh; rankmesh.world().barrier()"),
    "mpi4py": (["--mpi4py"], "from mpi4py import MPI; MPI.COMM_WORLD.Barrier()"),
}


@pytest.mark.parametrize(("flags", "program"), EMPTY_JOBS.values(), ids=EMPTY_JOBS)
def test_the_launcher_loads_nothing_heavy(tmp_path, flags, program):
    (tmp_path / "empty.py").write_text(program)
    source = f"""
    import atexit, sys
    before = set(sys.modules)
    from rankmesh.cli import main

    heavy = {HEAVY | LATE_IN_THE_LAUNCHER}
    atexit.register(lambda: print(sorted(sys.modules.keys() - before & heavy)))
    main()
    """
    script = jobs.write(tmp_path, source, prelude="")
    result = jobs.execute([sys.executable, script, "run", *flags, "-n", "2", "empty.py"], tmp_path)
    assert (result.code, result.lines) == (0, ["[]"])


@pytest.mark.parametrize(("flags", "program"), EMPTY_JOBS.values(), ids=EMPTY_JOBS)
@pytest.mark.parametrize("delay", [0, 0.3], ids=["together", "late"])
def test_a_rank_of_an_empty_job_loads_nothing_heavy(tmp_path, flags, program, delay):
    """Also where it waits long enough to look for a deadlock, and up to its very end."""
    (tmp_path / "empty.py").write_text(
        "import sys, time\n"
        "from rankmesh.bootstrap import launch_info, shutdown\n"
        f"heavy = {HEAVY | {'subprocess', 'rankmesh.launcher.process_set'}}\n"
        "shutdown.after_leaving.append(lambda _: print(sorted(sys.modules.keys() & heavy)))\n"
        f"time.sleep({delay} * launch_info.read_launch_info().slot)\n{program}"
    )
    result = jobs.execute([*jobs.RANKMESH, "run", *flags, "-n", 2, "empty.py"], tmp_path)
    assert (result.code, result.lines) == (0, ["[]"] * 2)


def test_imports_leave_the_collector_as_it_was(tmp_path):
    source = """
    import gc

    def state():
        print(gc.isenabled(), gc.get_freeze_count() > 1000)

    state()
    passes = []
    gc.collect()
    gc.callbacks.append(lambda *_: passes.append(1))
    rm.world
    assert len(passes) <= 2  # The start and the end of one.
    state()
    gc.freeze(), rm.connect, state()
    gc.disable(), rm.launch, state()
    """
    result = jobs.run(tmp_path, 1, source)
    assert result.out.splitlines() == ["True False"] * 2 + ["True True", "False True"], result


def test_ml_dtypes_is_loaded_for_its_own_datatype_only(tmp_path):
    source = """
    from rankmesh import MPI

    MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, [MPI.Alloc_mem(8), MPI.INT])
    print("ml_dtypes" in sys.modules, MPI.BFLOAT16_T.size, "ml_dtypes" in sys.modules)
    """
    assert jobs.python(tmp_path, source).lines == ["False 2 True"]


def test_a_rank_with_a_timeout_loads_numpy_before_its_first_call(tmp_path):
    source = "rm.init(timeout=5); print('numpy' in sys.modules)"
    assert jobs.python(tmp_path, source).lines == ["True"]


@pytest.mark.parametrize(
    "start",
    [
        "atexit.register(call)",
        "[threading.Thread(target=call, args=[comm.dup()]).start() for _ in range(4)]",
    ],
    ids=["at exit", "on threads"],
)
def test_numpy_can_be_first_needed_anywhere(tmp_path, start):
    source = f"""
    import atexit

    def call(comm=rm.world()):
        os.write(1, b"%d\\n" % comm.all_reduce([1, 2]).sum())

    comm = rm.world()
    assert "numpy" not in sys.modules
    {start}
    """
    result = jobs.run(tmp_path, 2, source)
    assert (result.code, result.err, set(result.lines)) == (0, "", {"6"})
