"""A job never falls apart into worlds of one: other launchers, nested ones, and workers."""

import json
import os
import sys
from importlib.util import find_spec
from pathlib import Path

import jobs
import pytest

SAY = "say = lambda *words: os.write(1, (' '.join(map(str, words)) + '\\n').encode())"
PRELUDE = f"{jobs.PRELUDE}; {SAY}"
REPORT = "comm = rm.world(); say(comm.rank, comm.size, sum(comm.all_gather_object(comm.rank + 1)))"
ONE_WORLD = ["0 2 3", "1 2 3"]
MPIEXEC = [str(Path(sys.executable).with_name("mpiexec")), "-hosts", "127.0.0.1"]
MPIEXEC += ["-launcher", "fork"]
OPEN_MPI = Path(__file__).parents[2] / "build/peers/openmpi/bin"
ONE_TASK = {"SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": 1}

needs_mpich = pytest.mark.skipif(not os.path.exists(MPIEXEC[0]), reason="needs the mpich wheel")


def write(directory, source, name="job.py"):
    return jobs.write(directory, source, name, PRELUDE)


def mpiexec(directory, source, *flags, **options):
    command = [*MPIEXEC, *flags, "-n", 2, sys.executable, write(directory, source)]
    return jobs.on_loopback(directory, "mpi4py", *command, **options)


def run(directory, source, *flags, **options):
    command = [*jobs.RANKMESH, "run", *flags, "-n", 2, write(directory, source)]
    return jobs.on_loopback(directory, "mpi4py", *command, **options)


@needs_mpich
@pytest.mark.parametrize(
    ("flags", "env"),
    [(["-pmi-port"], ONE_TASK), ([], {"RANK": 0, "WORLD_SIZE": 1})],
    ids=["no size in the variables", "an image's variables"],
)
def test_mpiexec_makes_one_world(tmp_path, flags, env):
    assert mpiexec(tmp_path, REPORT, *flags, env=env).lines == ONE_WORLD


@pytest.mark.exhaustive
@pytest.mark.skipif(not OPEN_MPI.exists(), reason="needs the Open MPI that `make bench` installs")
@pytest.mark.parametrize(("n", "lines"), [(1, ["0 1 1"]), (2, ONE_WORLD)])
def test_prterun(tmp_path, n, lines):
    packages = [path for path in sys.path if path.endswith("site-packages")]
    source = f"import site; [site.addsitedir(path) for path in {packages}]\n{PRELUDE}\n{REPORT}"
    (tmp_path / "job.py").write_text(source)
    command = [OPEN_MPI / "prterun", "--allow-run-as-root", "-n", n, OPEN_MPI / "python", "job.py"]
    assert jobs.on_loopback(tmp_path, "mpi4py", *command).lines == lines


@needs_mpich
def test_a_running_mpi_is_believed_with_no_variable_at_all(tmp_path):
    source = f"""
        from mpi4py import MPI
        for name in [name for name in os.environ if name.startswith(("PMI_", "MPI_"))]:
            del os.environ[name]
        {REPORT}
    """
    assert mpiexec(tmp_path, source).lines == ONE_WORLD


# Each environment, and what joining gives in it when there is neither MPI nor torch.
SIGNS = [
    (
        "PALS_RANKID=0 PALS_APID=a",
        "Cray PALS started an unknown number of ranks, which need mpi4py",
    ),
    ("PALS_RANKID=0 PALS_LOCAL_SIZE=4", "(at least 4)"),
    ("ALPS_APP_PE=2", "(at least 3)"),
    ("MV2_COMM_WORLD_RANK=0 MV2_COMM_WORLD_SIZE=2", "started 2 ranks"),
    ("JSM_NAMESPACE_RANK=1 JSM_NAMESPACE_SIZE=2", "jsrun started 2 ranks"),
    ("FLUX_TASK_RANK=0 FLUX_JOB_SIZE=2", "flux started 2 ranks"),
    ("PMIX_RANK=0 PMIX_NAMESPACE=a", "unset PMIX_RANK PMIX_NAMESPACE`"),
    ("PMI_FD=9", "unknown number"),
    ("PMI_RANK=0", "unknown number"),
    ("SLURM_PROCID=1 SLURM_NTASKS=2", "(at least 2)"),
    ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4", "`rankmesh run -n 1`, or first run `unset SLURM_"),
    ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4 PMIX_RANK=0", "srun started 4 ranks"),
    ("RANK=0 WORLD_SIZE=1 PMI_RANK=0 PMI_SIZE=2", "RANK=0 WORLD_SIZE=1, but PMI_RANK=0 PMI_SIZE=2"),
    ("RANK=0 WORLD_SIZE=1 PALS_RANKID=0", "disagrees"),
    ("RANK=0 WORLD_SIZE=2 PMI_RANK=1 PMI_SIZE=2", "disagrees"),
    ("PMI_RANK=0 PMI_SIZE=1 FLUX_TASK_RANK=0 FLUX_JOB_SIZE=2", "disagrees"),
    ("RANK=1 WORLD_SIZE=2 PMI_RANK=1 PMI_SIZE=2", "mpiexec started 2 ranks, which need mpi4py"),
    ("RANK=3 WORLD_SIZE=4 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1", "which need torch"),
    ("RANK=0 WORLD_SIZE=1 TORCHELASTIC_RUN_ID=a SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2", "size 1"),
    ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 PMIX_RANK=0", "size 1"),
    ("FLUX_TASK_RANK=0 FLUX_JOB_SIZE=1", "size 1"),
    ("PMIX_MCA_gds=hash PMI_NO_FORK=1 FLUX_URI=a SLURM_JOB_ID=1", "size 1"),
]


def test_no_sign_of_a_launcher_is_passed_over(tmp_path):
    source = """
        import json, rankmesh.bootstrap.joining
        sys.modules.update(torch=None, mpi4py=None)
        for case in sys.argv[1:]:
            if not os.fork():
                os.environ.update(word.split("=") for word in case.split())
                try:
                    say(json.dumps(f"size {rm.world().size}"))
                except rm.Error as error:
                    say(json.dumps(str(error)))
                os._exit(0)
            os.wait()
    """
    command = [sys.executable, write(tmp_path, source), *(case for case, _ in SIGNS)]
    result = jobs.execute(command, tmp_path, env={"OPENBLAS_NUM_THREADS": 1})
    outcomes = zip(SIGNS, map(json.loads, result.out.splitlines()), strict=True)
    assert {case: got for (case, wanted), got in outcomes if wanted not in got} == {}


def test_a_library_that_has_not_heard_from_the_launcher_is_refused(tmp_path):
    command = sys.executable, write(tmp_path, REPORT)
    result = jobs.on_loopback(tmp_path, "mpi4py", *command, env={"PALS_RANKID": 0})
    assert (result.code, result.out) == (1, "")
    assert "MPI library sees 1: use the launcher that came with that library" in result.err


def test_the_shell_of_a_slurm_step_and_both_ways_out(tmp_path):
    write(tmp_path, REPORT)
    (tmp_path / "typed").write_text(f"""
        export SLURM_TASK_PID=$$
        {sys.executable} job.py 2> error
        {sys.executable} -m rankmesh run -n 1 job.py
        eval "$(grep -o 'unset [A-Z_ ]*' error)"
        {sys.executable} job.py
    """)
    step = {"SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": 4, "SLURM_PTY_PORT": 1}
    with open(tmp_path / "typed") as typed:
        assert jobs.execute(["bash"], tmp_path, env=step, stdin=typed).lines == ["0 1 1"] * 2
    assert "srun started 4 ranks, and only this one" in (tmp_path / "error").read_text()


@needs_mpich
@pytest.mark.parametrize(
    "ending", ["", pytest.param("MPI.Init(); MPI.Finalize()", marks=pytest.mark.exhaustive)]
)
def test_mpi_is_started_if_the_program_has_put_that_off(tmp_path, ending):
    source = f"""
        import mpi4py; mpi4py.rc.initialize = False
        {REPORT}
        from mpi4py import MPI
        {ending}
    """
    assert mpiexec(tmp_path, source).lines == ONE_WORLD


@needs_mpich
@pytest.mark.parametrize(
    "outer",
    [
        "joined",
        pytest.param("not joined", marks=pytest.mark.exhaustive),
        pytest.param("mpiexec", marks=pytest.mark.exhaustive),
    ],
)
def test_a_rank_starts_mpiexec(tmp_path, outer):
    inner = f"from mpi4py import MPI; assert MPI.get_vendor()[0] == 'MPICH'; {REPORT}"
    command = [*MPIEXEC, "-n", "2", sys.executable, str(write(tmp_path, inner, "inner.py"))]
    source = f"""
        {"pass" if outer == "not joined" else "rm.world()"}
        if os.environ.get("PMI_RANK", os.environ.get("RANK")) == "0" or {outer == "not joined"}:
            subprocess.run({command}, check=True)
        from mpi4py import MPI
        assert MPI.COMM_WORLD.allreduce(1) == 2
    """
    result = mpiexec(tmp_path, source) if outer == "mpiexec" else run(tmp_path, source, "--mpi4py")
    assert result.lines == sorted(ONE_WORLD * (2 if outer == "not joined" else 1))


def test_every_world_gets_torchruns_variables_of_its_own(tmp_path):
    source = """
        def report(comm):
            names = "RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE TORCHELASTIC_USE_AGENT_STORE"
            say(*(os.environ[name] for name in f"MASTER_PORT MASTER_ADDR {names}".split()))

        report(rm.world())
        rm.spawn(report, 1)
    """
    outer = {"RANK": 5, "WORLD_SIZE": 8, "MASTER_PORT": 1, "TORCHELASTIC_USE_AGENT_STORE": True}
    command = [*jobs.RANKMESH, "run", "-n", 2, write(tmp_path, source)]
    worlds = {}
    for line in jobs.execute(command, tmp_path, env=outer).lines:
        port, rest = line.split(" 127.0.0.1 ")
        worlds.setdefault(port, []).append(rest)
    assert sorted(worlds.values()) == [["0 0 1 1 False"], ["0 0 2 2 False", "1 1 2 2 False"]]


def test_the_users_own_address_is_kept(tmp_path):
    source = "print(os.environ['MASTER_ADDR'], os.environ['MASTER_PORT'])"
    address = {"MASTER_ADDR": "localhost", "MASTER_PORT": 29511}
    assert jobs.run(tmp_path, 1, source, env=address).lines == ["localhost 29511"]


def test_a_worker_is_warned_at_its_own_line(tmp_path):
    source = """
        import multiprocessing
        def work():
            say(rm.world().size)

        if __name__ == "__main__" and rm.world().rank == 1:
            for method in ("fork", "spawn"):
                (worker := multiprocessing.get_context(method).Process(target=work)).start()
                worker.join()
    """
    result = jobs.execute([*jobs.RANKMESH, "run", "-n", 2, write(tmp_path, source)], tmp_path)
    assert (result.code, result.out) == (0, "1\n1\n")
    assert result.err.count("job.py:4: RuntimeWarning: this process is a worker of rank 1") == 2


@pytest.mark.exhaustive
def test_ranks_that_torch_starts_in_a_slurm_step(tmp_path):
    """One process imports torch, and forks the ranks of each case."""
    source = """
        import torch, torch.distributed as dist, warnings
        warnings.simplefilter("ignore", DeprecationWarning)

        class Shards(torch.utils.data.IterableDataset):
            def __iter__(self):
                yield rm.world().size

        def main(rank, case):
            if case == "too early":
                rm.world()
            store = dist.FileStore(case, 2)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
            for _ in range(2 * (case == "loader")):  # Before the rank has joined, and after.
                assert list(torch.utils.data.DataLoader(Shards(), num_workers=1)) == [1]
                rm.world()
            say("world:", case, rm.world().size)
            dist.barrier()

        for case, tasks in ("one task", 1), ("a task a host", 2), ("loader", 1), ("too early", 1):
            os.environ.update(SLURM_PROCID="0", SLURM_STEP_NUM_TASKS=str(tasks))
            torch.multiprocessing.start_processes(main, [case], 2, start_method="fork")
    """
    command = sys.executable, write(tmp_path, source)
    result = jobs.on_loopback(tmp_path, "torch", *command, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert result.code == 0, result.err
    sizes = [line[7:] for line in result.out.splitlines() if line.startswith("world: ")]
    assert sizes[::2] == sizes[1::2] == ["one task 2", "a task a host 2", "loader 2", "too early 1"]
    assert result.err.count("job.py:7: RuntimeWarning: this process is a worker of rank") == 4
    assert result.err.count("first called before torch.distributed started its 2") == 2


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", ["gloo", "rankmesh"])
def test_a_script_written_for_torchrun(tmp_path, backend):
    """With our backend, a rank's subprocess is alone, although it inherits RANK."""
    start = "import torch.distributed as dist; " + "import rankmesh.torch; " * (backend != "gloo")
    start += f"dist.init_process_group({backend!r}); "
    child = f"{start}assert dist.get_world_size() == 1"
    source = f"""
        rank = int(os.environ["LOCAL_RANK"])
        {start}
        assert (dist.get_rank(), dist.get_world_size()) == (rank, 2) == (rm.world().rank, 2)
        if {backend != "gloo"} and rank:
            subprocess.run([sys.executable, "-c", {child!r}], check=True)
        dist.barrier()
        dist.destroy_process_group()
    """
    command = [*jobs.RANKMESH, "run", "-n", 2, write(tmp_path, source)]
    result = jobs.on_loopback(tmp_path, "torch", *command, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert result.code == 0, result.err


@needs_mpich
@pytest.mark.exhaustive
@pytest.mark.skipif(not find_spec("torch"), reason="needs torch")
def test_the_backend_passes_over_an_images_variables(tmp_path):
    source = """
        import torch.distributed as dist, rankmesh.torch
        dist.init_process_group("rankmesh")
        say(dist.get_world_size())
    """
    image = {"RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29500}
    assert mpiexec(tmp_path, source, env=image).out == "2\n2\n"


LIBRARY = Path(sys.prefix, "lib/libmpi.so.12")


@needs_mpich
@pytest.mark.parametrize(
    ("start", "culprit"),
    [("import mpi4py.MPI", "mpi4py.MPI"), (f"CDLL('{LIBRARY}').MPI_Init(None, None)", LIBRARY)],
    ids=["extension", "ctypes"],
)
def test_a_compiled_library_that_starts_mpi_is_stopped_at_once(tmp_path, start, culprit):
    """The real mpi4py plays the extension."""
    source = f"""
        from ctypes import CDLL; sys.path = [p for p in sys.path if not p.endswith("stand_in")]
        {start}; print("a wrong answer")
    """
    result = run(tmp_path, source, "--mpi4py")
    assert (result.code, result.out) == (1, "")
    assert f"a compiled library ({culprit}) has started its own MPI" in result.err
    assert 'job.py", line 3' in result.err and "under the mpiexec of its MPI" in result.err


@needs_mpich
@pytest.mark.parametrize(
    ("call", "flags", "code", "message"),
    [
        (".MPI_Init(None, None)", ["--mpi4py"], 1, "has started its own MPI"),
        (".MPI_Init(None, None)", [], 0, "each of the 2 ranks was alone"),
        ("", ["--mpi4py"], 0, ""),
    ],
    ids=["on the adapter", "with no adapter", "only loaded"],
)
def test_mpi_that_starts_later_is_reported_at_the_end(tmp_path, call, flags, code, message):
    source = f"""
        import ctypes
        library = ctypes.CDLL({str(LIBRARY)!r})
        for _ in range(10**5):
            id(library)
        library{call}
        exit()
    """
    result = run(tmp_path, source, *flags)
    assert result.code == code and message in result.err and bool(result.err) == bool(message)


def test_asking_the_adapter_for_a_c_handle_gives_the_way_out(tmp_path):
    source = """
        from rankmesh.MPI import COMM_WORLD, _addressof, _handleof, _sizeof
        for function in (_addressof, _handleof, _sizeof):
            try:
                function(COMM_WORLD)
            except NotImplementedError as error:
                print("compiled code" in str(error) and "with the real mpi4py" in str(error))
    """
    assert jobs.python(tmp_path, source).lines == ["True"] * 3
