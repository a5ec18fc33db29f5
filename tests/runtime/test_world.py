"""How a process finds its job."""

import sys

import jobs
import pytest

REPORT = "comm = rm.world(); print(comm.rank, comm.size, comm.all_reduce(comm.rank + 1))"
CHILD = "[sys.executable, '-c', 'import rankmesh as rm; print(\"child\", rm.world().size)']"


def test_import_starts_nothing(tmp_path):
    source = """
        print("numpy" in sys.modules)
        rm.world, rm.launch, rm.connect
        print(threading.active_count(), "memfd" in open("/proc/self/maps").read())
    """
    assert jobs.python(tmp_path, source).lines == ["1 False", "False"]


def test_no_launcher_gives_one_rank(tmp_path):
    assert jobs.python(tmp_path, REPORT).lines == ["0 1 1"]


def test_init_again(tmp_path):
    source = """
        comm = rm.init(timeout=5)
        print(comm is rm.world() is rm.init() is rm.init(timeout="5"))
        rm.init(timeout=6)
    """
    result = jobs.python(tmp_path, source)
    assert result.out == "True\n"
    assert "ValueError: the job was already joined with timeout=5.0" in result.err


def test_threads_that_join_at_once_share_the_seat(tmp_path):
    source = """
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(4) as pool:
            worlds = set(pool.map(lambda _: rm.world(), range(4)))
        print(len(worlds), rm.world().all_reduce(1))
    """
    assert jobs.run(tmp_path, 2, source).lines == ["1 2"] * 2


def test_subprocess_after_joining_is_alone(tmp_path):
    source = f"""
        before = dict(os.environ)
        comm = rm.world()
        subprocess.run({CHILD}, check=True)
        subprocess.run({CHILD}, check=True, env=before, close_fds=False)
        print(comm.all_reduce(1))
    """
    assert jobs.run(tmp_path, 2, source).lines == ["2"] * 2 + ["child 1"] * 4


def test_subprocess_that_joins_first_is_explained(tmp_path):
    result = jobs.run(tmp_path, 1, f"subprocess.run({CHILD}); rm.world()")
    assert result.code == 1
    assert "must call rankmesh.world() before it starts a process that does" in result.err


@pytest.mark.parametrize(
    "wrapper",
    [
        "sys.exit(subprocess.call([sys.executable, 'inner.py']))",
        "os.execv('/bin/sh', ['sh', '-c', f'{sys.executable} inner.py; exit $?'])",
    ],
    ids=["subprocess", "shell"],
)
def test_wrapper_hands_on_its_seat(tmp_path, wrapper):
    jobs.write(tmp_path, f"{REPORT}; comm.barrier(); 1 / comm.rank", "inner.py")
    result = jobs.run(tmp_path, 2, wrapper)
    assert sorted(result.out.splitlines()) == ["0 2 3", "1 2 3"]
    assert result.code == 1
    assert result.err.startswith("rankmesh: rank 0 failed:\n")
    assert result.err.count("ZeroDivisionError") == 1


def test_own_launcher_outranks_the_variables_of_an_outer_one(tmp_path):
    outer = {"SLURM_PROCID": 5, "SLURM_STEP_NUM_TASKS": 8, "RANK": 3, "WORLD_SIZE": 4}
    assert jobs.run(tmp_path, 2, REPORT, env=outer).lines == ["0 2 3", "1 2 3"]


def test_batch_script_is_one_process(tmp_path):
    assert jobs.python(tmp_path, REPORT, env={"SLURM_PROCID": 0, "SLURM_NTASKS": 8}).lines == [
        "0 1 1"
    ]


@pytest.mark.parametrize(
    ("variables", "explanation"),
    [
        ({"RANK": 1, "WORLD_SIZE": 2}, "torchrun started 2 ranks, which need torch.distributed"),
        ({"PMI_RANK": 1, "PMI_SIZE": 2}, "mpiexec started 2 ranks, which need mpi4py"),
        ({"OMPI_COMM_WORLD_RANK": 0, "OMPI_COMM_WORLD_SIZE": 3}, "mpiexec started 3 ranks"),
        ({"SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": 4}, "srun started 4 ranks"),
        ({"RANK": 2, "WORLD_SIZE": 2}, "RANK=2 is not a rank of WORLD_SIZE=2"),
    ],
)
def test_launcher_that_says_n_never_gives_one_rank(tmp_path, variables, explanation):
    source = f"sys.modules.update(torch=None, mpi4py=None); {REPORT}"
    result = jobs.python(tmp_path, source, env=variables)
    assert (result.code, result.out) == (1, "")
    assert explanation in result.err


def mpiexec(directory, source):
    return jobs.mpiexec(directory, 2, jobs.write(directory, source))


def test_mpiexec(tmp_path):
    result = mpiexec(tmp_path, f"{REPORT}; subprocess.run({CHILD}, check=True)")
    assert result.lines == ["0 2 3", "1 2 3", "child 1", "child 1"]


def test_exception_under_mpiexec_ends_the_job(tmp_path):
    result = mpiexec(tmp_path, "comm = rm.world(); 1 / comm.rank; comm.barrier()")
    assert result.code != 0
    assert "rank 0 raised ZeroDivisionError" in result.err


def test_launcher_of_another_mpi_library_is_refused(tmp_path):
    script = jobs.write(tmp_path, REPORT)
    env = {"OMPI_COMM_WORLD_RANK": 0, "OMPI_COMM_WORLD_SIZE": 2}
    result = jobs.on_loopback(tmp_path, "mpi4py", sys.executable, script, env=env)
    assert "use the launcher that came with that library" in result.err


@pytest.mark.exhaustive
def test_torchrun_beside_a_process_group(tmp_path):
    source = f"""
        {REPORT}
        subprocess.run({CHILD}, check=True)
        import torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        dist.destroy_process_group()
    """
    flags = ["--nproc-per-node=2", "--master-addr=127.0.0.1", "--redirects=1", "--log-dir=logs"]
    command = [sys.executable, "-m", "torch.distributed.run", *flags, jobs.write(tmp_path, source)]
    result = jobs.on_loopback(tmp_path, "torch", *command, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert result.code == 0, result.err
    logs = [log.read_text().splitlines()[:2] for log in sorted(tmp_path.rglob("stdout.log"))]
    assert logs == [["0 2 3", "child 1"], ["1 2 3", "child 1"]]
