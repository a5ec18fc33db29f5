import errno
import json
import os
import platform
import re
import signal
import sys
from importlib import metadata
from pathlib import Path

import jobs
import pytest
from click.testing import CliRunner

from rankmesh.cli.commands import commands
from rankmesh.cli.survey import direct_reads, engines, launchers, probe

# The start of what the real programs print for --version.
HYDRA = "HYDRA build details:\n    Version:                                 5.0.2\n"
INTEL = "Intel(R) MPI Library for Linux* OS, Version 2021.19.2 Build 20261103 (id: 559a350)\n"
OPEN_MPI = "mpiexec (Open MPI) 5.0.11\n\nReport bugs to https://www.open-mpi.org/community/help/\n"

HIDE_EXTRAS = "import sys; sys.modules.update(mpi4py=None, torch=None)"


def info(directory, *arguments, prefix=(), **env):
    """Modules in the directory come before the installed ones."""
    command = [*prefix, *jobs.RANKMESH, "info", *arguments]
    result = jobs.execute(command, directory, env={"PYTHONPATH": directory, **env})
    assert (result.code, result.err) == (0, "")
    if arguments:
        return json.loads(result.out)
    return [" ".join(line.split()) for line in result.out.splitlines()]


def write_module(directory, name, source):
    jobs.write(directory, source, f"{name}.py", prelude="")


def write_program(path, banner="", code=0):
    jobs.write(path.parent, f"printf '{banner}'; exit {code}", path.name, prelude="#!/bin/sh")
    path.chmod(0o755)
    return str(path)


def test_help_has_an_example():
    assert "Example: rankmesh info" in CliRunner().invoke(commands, ["info", "--help"]).output
    assert "\n  info " in CliRunner().invoke(commands, ["--help"]).output


def test_this_environment(tmp_path):
    torch = pytest.importorskip("torch")
    pytest.importorskip("mpi4py")
    beside = Path(sys.executable).parent
    if not (beside / "mpichversion").exists():
        pytest.skip("needs the mpich wheel")
    facts = info(tmp_path, "--json", PATH=tmp_path)

    assert facts["version"] == metadata.version("rankmesh")
    assert facts["python"] == {"version": sys.version.split()[0], "path": sys.executable}
    shm, mpi, gloo, nccl = (facts["engines"][name] for name in ("shm", "mpi", "gloo", "nccl"))
    assert shm["available"] and mpi["available"] and gloo["available"]
    assert mpi["package_version"] == metadata.version("mpi4py")
    assert (mpi["library"], mpi["library_version"]) == ("MPICH", metadata.version("mpich"))
    assert gloo["package_version"] == nccl["package_version"] == torch.__version__
    assert nccl["cuda_devices"] == torch.cuda.device_count()
    assert nccl["available"] == (torch.distributed.is_nccl_available() and nccl["cuda_devices"] > 0)
    mpiexec = {"kind": "MPICH", "version": metadata.version("mpich"), "matches_mpi4py": True}
    assert facts["launchers"] == {
        "mpiexec": [{"path": str(beside / "mpiexec"), **mpiexec}],
        "srun": [],
        "torchrun": [{"path": str(beside / "torchrun")}],
    }


def test_without_the_extras_and_on_one_core(tmp_path):
    write_module(tmp_path, "sitecustomize", HIDE_EXTRAS)
    lines = info(tmp_path, prefix=["taskset", "--cpu-list", min(os.sched_getaffinity(0))])
    no_torch = ["torch is not installed", "install rankmesh with its [torch] extra"]
    assert lines[lines.index("Engines") + 1 : lines.index("Launchers")] == [
        "shm yes",
        *["mpi no", "mpi4py is not installed", "install rankmesh with its [mpi] extra"],
        *["gloo no", *no_torch, "nccl no", *no_torch],
    ]
    assert "Usable cores 1" in lines
    flags = set(Path("/proc/cpuinfo").read_text().split())
    best = "AVX2" if {"avx2", "fma"} <= flags else "SSE2" if "sse2" in flags else "NEON"
    assert f"Vector instructions {best}" in lines


def test_outside_text_is_shown_as_it_is(tmp_path):
    write_module(tmp_path, "torch", "raise OSError('no [/bold] lib :smile:\\nmore')")
    write_module(tmp_path, "mpi4py/__init__", "__version__ = '[red]4'; print('chatter')")
    write_module(tmp_path, "mpi4py/MPI", "def get_vendor(): return 'MVAPICH', (4, 1, 0)")
    mpiexec = write_program(tmp_path / "[/x]/mpiexec", OPEN_MPI)
    srun = write_program(tmp_path / "[/x]/srun")
    lines = info(tmp_path, PATH=tmp_path / "[/x]")
    assert "torch does not load: OSError: no [/bold] lib :smile:" in lines
    assert "mpi yes (mpi4py [red]4, MVAPICH 4.1.0)" in lines
    verdict = lines[lines.index(f"mpiexec {mpiexec} (Open MPI 5.0.11)") + 1]
    assert verdict.startswith("not of the same family as mpi4py's MVAPICH")
    assert f"srun {srun}" in lines


@pytest.fixture
def modules(tmp_path, monkeypatch):
    """A directory whose modules come before the installed ones."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import absent", "ModuleNotFoundError: No module named 'absent'"),
        ("import os; os.kill(os.getpid(), 9)", "killed by signal 9, Killed"),
        ("import os; os._exit(3)", "exited with code 3"),
        ("raise SystemExit", "exited without an answer"),
        (r"import os; os.write(2, b'\xff'); os._exit(1)", "\ufffd"),
    ],
)
def test_broken_package(modules, source, reason):
    write_module(modules, "torch", source)
    for engine in engines.find_gloo_and_nccl():
        assert engine.problem == f"torch does not load: {reason}"
        assert engine.remedy.startswith("reinstall torch")


def test_package_that_hangs(modules, monkeypatch):
    write_module(modules, "mpi4py", "import time; time.sleep(1000)")
    monkeypatch.setattr(probe, "TIMEOUT_SECONDS", 0.2)
    assert engines.find_mpi().problem == "mpi4py does not load: no answer in 0.2 s"


def test_mpi4py_with_no_library(monkeypatch, tmp_path):
    if not (Path(pytest.importorskip("mpi4py").__file__).parent / "_mpiabi.py").exists():
        pytest.skip("needs mpi4py's wheel, which looks for its library when it is imported")
    monkeypatch.setenv("MPI4PY_LIBMPI", str(tmp_path / "libmpi.so"))
    mpi = engines.find_mpi()
    assert (mpi.package_version, mpi.library) == (metadata.version("mpi4py"), None)
    assert mpi.problem.endswith("RuntimeError: cannot load MPI library")
    assert "mpich" in mpi.remedy


def test_mpi_is_not_initialised(monkeypatch):
    pytest.importorskip("mpi4py")
    monkeypatch.setenv("MPI4PY_RC_INITIALIZE", "1")
    assert probe.answer_of(f"{engines._MPI_LIBRARY}answer = MPI.Is_initialized()") is False


@pytest.mark.parametrize(
    ("distributed", "devices", "problems"),
    [
        (True, 2, [None, None]),
        (True, 0, [None, "torch sees no CUDA device"]),
        (False, 2, ["this build of torch has no Gloo", "this build of torch has no NCCL"]),
    ],
)
def test_other_builds_of_torch(modules, distributed, devices, problems):
    cuda = f"class cuda: device_count = lambda: {devices}"
    write_module(modules, "torch/__init__", f"__version__ = '2.6'\n{cuda}")
    backends = "is_gloo_available = is_nccl_available = " * distributed
    write_module(modules, "torch/distributed", f"{backends}is_available = lambda: {distributed}")
    gloo, nccl = engines.find_gloo_and_nccl()
    assert [gloo.problem, nccl.problem] == problems
    assert nccl.cuda_devices == devices


@pytest.mark.parametrize(
    ("banner", "library", "expected"),
    [
        (HYDRA, "Intel MPI", ("MPICH", "5.0.2", True)),
        (HYDRA, "Open MPI", ("MPICH", "5.0.2", False)),
        (HYDRA, None, ("MPICH", "5.0.2", None)),
        (INTEL, "MPICH", ("Intel MPI", "2021.19.2", True)),
        (OPEN_MPI, "Open MPI", ("Open MPI", "5.0.11", True)),
        (OPEN_MPI, "MPICH", ("Open MPI", "5.0.11", False)),
        (OPEN_MPI, "unknown", ("Open MPI", "5.0.11", None)),
        ("Usage: mpiexec", "MPICH", (None, None, None)),
    ],
)
def test_kinds_of_mpiexec(tmp_path, banner, library, expected):
    path = write_program(tmp_path / "mpiexec", banner)
    assert launchers.identify_mpiexec(path, library) == (path, *expected)


def test_mpiexec_that_does_not_run(tmp_path):
    path = write_program(tmp_path / "mpiexec", HYDRA, code=1)
    assert launchers.identify_mpiexec(path, "MPICH") == (path, None, None, None)
    Path(path).write_bytes(b"\0")
    assert launchers.identify_mpiexec(path, "MPICH") == (path, None, None, None)


def test_a_launcher_on_the_path_and_beside_python_is_listed_once(monkeypatch):
    beside = Path(sys.executable).parent
    monkeypatch.setenv("PATH", str(beside))
    assert launchers.locate(Path(sys.executable).name) == [sys.executable]


def test_direct_reads_agree_with_the_kernels_rule_for_proc_mem(tmp_path):
    """Opening a process's `mem` takes the same permission as process_vm_readv."""
    if re.search(r"Seccomp:\s+2", Path("/proc/self/status").read_text()):
        pytest.skip("a seccomp filter may refuse one and not the other")
    with jobs.Started(["sleep", "1000"], tmp_path) as owner:
        allowed = jobs.python(tmp_path, f"open('/proc/{owner.pid}/mem')").code == 0
    assert (direct_reads.find_obstacle() is None) == allowed


@pytest.mark.parametrize(
    ("action", "failure"),
    [
        (0x50000 | errno.EPERM, "Operation not permitted"),
        (0x80000000, f"killed by signal {signal.SIGSYS:d}, Bad system call"),
    ],
    ids=["refuses", "kills"],
)
def test_direct_reads_under_a_seccomp_filter(tmp_path, action, failure):
    process_vm_readv = {"x86_64": 310, "aarch64": 270}[platform.machine()]
    source = f"""
        import ctypes, resource, struct
        from rankmesh.cli.survey.direct_reads import find_obstacle
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        LOAD, SKIP_UNLESS, RETURN, ALLOW = 0x20, 0x15, 0x06, 0x7FFF0000
        NO_NEW_PRIVS, SET_SECCOMP, FILTER = 38, 22, 2
        steps = [(LOAD, 0, 0, 0), (SKIP_UNLESS, 0, 1, {process_vm_readv})]
        steps += [(RETURN, 0, 0, {action}), (RETURN, 0, 0, ALLOW)]
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
        program = struct.pack("HP", len(steps), ctypes.addressof(code))
        prctl = ctypes.CDLL(None).prctl
        assert prctl(NO_NEW_PRIVS, *map(ctypes.c_ulong, [1, 0, 0, 0])) == 0
        assert prctl(SET_SECCOMP, ctypes.c_ulong(FILTER), program) == 0
        print(find_obstacle())
    """
    (obstacle,) = jobs.python(tmp_path, source).lines
    assert obstacle.startswith(f"process_vm_readv: {failure}; ")
    assert "a seccomp filter is in force" in obstacle


@pytest.mark.parametrize(
    ("scope", "number", "blamed"),
    [(1, errno.EPERM, True), (0, errno.EPERM, False), (1, errno.ENOSYS, False)],
)
def test_yama_is_blamed_only_for_what_it_does(tmp_path, scope, number, blamed):
    jobs.write(tmp_path, "", "sys/kernel/yama/ptrace_scope", prelude=scope)
    jobs.write(tmp_path, "Seccomp:\t0", "self/status", prelude="Name:\tpython")
    cause = "Yama's kernel.yama.ptrace_scope is 1, and siblings need 0"
    assert direct_reads.likely_causes(number, tmp_path) == [cause] * blamed
