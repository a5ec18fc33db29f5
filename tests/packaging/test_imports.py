"""What a program that uses rankmesh has to load."""

import jobs
import pytest

# The command's own libraries count too: a rank has no use for them.
OPTIONAL = {"torch", "jax", "mpi4py", "matplotlib", "click", "rich"}

PROGRAM = f"""
    def optional():
        return sorted(sys.modules.keys() & {OPTIONAL})

    def job(comm):
        import numpy as np, rankmesh.array as ra
        from rankmesh.gradients import GradientSync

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
    *("multiprocessing", "rankmesh.runtime.joining", "rankmesh.engines.network.engine"),
}
EMPTY_JOBS = {
    "plain": ([], "import rankmesh; rankmesh.world().barrier()"),
    "mpi4py": (["--mpi4py"], "from mpi4py import MPI; MPI.COMM_WORLD.Barrier()"),
}


@pytest.mark.parametrize(("flags", "program"), EMPTY_JOBS.values(), ids=EMPTY_JOBS)
def test_the_launcher_loads_nothing_heavy(tmp_path, flags, program):
    (tmp_path / "empty.py").write_text(program)
    source = f"""
    import atexit
    from rankmesh.cli import main

    heavy = {HEAVY | {"traceback", "pickle", "rankmesh.comm"}}
    atexit.register(lambda: print(sorted(sys.modules.keys() & heavy)))
    main()
    """
    result = jobs.python(tmp_path, source, "run", *flags, "-n", "2", "empty.py")
    assert (result.code, result.lines) == (0, ["[]"])
