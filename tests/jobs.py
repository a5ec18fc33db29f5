"""Writing a script and running it on real processes.

Every script starts with the line PRELUDE, so its own lines are numbered from 2.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import pytest

PRELUDE = "import os, signal, subprocess, sys, threading, time, rankmesh as rm"
RANKMESH = (sys.executable, "-m", "rankmesh")
TIMEOUT = 60
LOOPBACK = Path(__file__).parents[1] / "benchmarks/loopback.py"
# Ranks outnumber the free cores of a small machine, so MPICH must not spin.
NO_SPINNING = {
    "MPIR_CVAR_CH4_PROGRESS_THROTTLE": "1",
    "MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT": "1",
}


class Result(NamedTuple):
    code: int
    stdout: bytes
    stderr: bytes

    @property
    def out(self):
        return self.stdout.decode(errors="replace")

    @property
    def err(self):
        return self.stderr.decode(errors="replace")

    @property
    def lines(self):
        """The sorted output of a job that must have succeeded quietly."""
        assert (self.code, self.err) == (0, ""), self
        return sorted(self.out.splitlines())


def write(directory, source, name="job.py", prelude=PRELUDE):
    path = directory / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{prelude}\n{textwrap.dedent(source).strip()}\n")
    return path


def environment(**variables):
    """This process's, less whatever says that it belongs to a job or sets how jobs behave."""
    foreign = ("RANKMESH_", "OMP_", "OPENBLAS_", "MKL_", "PMI_", "OMPI_", "SLURM_", "MASTER_")
    foreign += ("PMIX_", "TORCHELASTIC_", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    own = {name: text for name, text in os.environ.items() if not name.startswith(foreign)}
    for name in ("RANK", "WORLD_SIZE", "PYTHONUNBUFFERED"):
        own.pop(name, None)
    return own | NO_SPINNING | {name: str(value) for name, value in variables.items()}


def wait_until(condition, what="the condition"):
    """Returns its first true value."""
    deadline = time.monotonic() + TIMEOUT
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)
    return value


def state_of(pid):
    """The letter that `ps` shows, or None if the process is gone."""
    try:
        state = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if state in "ZX" else state


def assert_gone(pids):
    wait_until(lambda: not any(map(state_of, pids)), f"processes {pids} to end")


def require(*modules):
    """Skips the test unless they are installed, without the seconds that importing takes."""
    for module in modules:
        if not find_spec(module):
            pytest.skip(f"needs {module}, which `make .venv/tools` installs")


def require_namespaces(*flags):
    """The command that runs another in new namespaces. Skips the test where that is forbidden."""
    command = ["unshare", *["--map-root-user"] * (os.geteuid() != 0), *flags]
    with contextlib.suppress(FileNotFoundError):
        if subprocess.run([*command, "true"], capture_output=True).returncode == 0:
            return command
    pytest.skip("this user cannot make namespaces")


class Started(subprocess.Popen):
    """A command whose output goes to files. Leaving its `with` block kills it."""

    def __init__(self, command, cwd, env=None, **options):
        self._files = [tempfile.TemporaryFile() for _ in range(2)]  # noqa: SIM115
        defaults = {"stdin": subprocess.DEVNULL, "stdout": self._files[0], "stderr": self._files[1]}
        super().__init__(
            list(map(str, command)),
            cwd=cwd,
            env=environment(**env or {}),
            # A shell starts its background jobs, such as a test run, deaf to Ctrl-C.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            **defaults | options,
        )

    def __exit__(self, *exception):
        self.kill()
        super().__exit__(*exception)
        for file in self._files:
            file.close()

    def so_far(self):
        return Result(self.poll(), *(os.pread(f.fileno(), 2**26, 0) for f in self._files))

    def expect(self, word, count=1):
        """Waits for `count` lines that start with `word`, and returns their other words, sorted."""

        def found():
            result = self.so_far()
            lines = [line.split() for line in result.out.split("\n")[:-1]]
            rests = sorted(line[1:] for line in lines if line[:1] == [word])
            assert len(rests) >= count or result.code is None, result
            return len(rests) >= count and rests

        return wait_until(found, f"{count} lines with {word!r}")

    def pids(self, count):
        """Of ranks that each `print("ready", rank, pid)`, in rank order."""
        return [int(pid) for _, pid in self.expect("ready", count)]

    def finish(self):
        try:
            self.wait(TIMEOUT)
        except subprocess.TimeoutExpired:
            pytest.fail(f"{self.args} hangs after {self.so_far()}")
        return self.so_far()


def execute(command, cwd, **options):
    with Started(command, cwd, **options) as process:
        return process.finish()


def on_loopback(directory, module, *command, **options):
    """Launchers listen on every interface, so they get a network of their own."""
    require(module)
    require_namespaces("--net")
    return execute([sys.executable, LOOPBACK, *command], directory, **options)


def mpiexec(directory, n, *python_arguments, **options):
    program = Path(sys.executable).with_name("mpiexec")
    if not program.exists():
        pytest.skip("needs the mpich wheel")
    command = [program, "-hosts", "127.0.0.1", "-launcher", "fork", "-n", n, sys.executable]
    return on_loopback(directory, "mpi4py", *command, *python_arguments, **options)


def start(directory, n, source, *flags, args=(), **options):
    """The script under `rankmesh run`."""
    command = [*RANKMESH, "run", "-n", n, *flags, write(directory, source).name, *args]
    return Started(command, directory, **options)


def run(directory, n, source, *flags, **options):
    with start(directory, n, source, *flags, **options) as job:
        return job.finish()


def python(directory, source, *args, **options):
    """The script with no launcher."""
    return execute([sys.executable, write(directory, source).name, *args], directory, **options)


@contextlib.contextmanager
def start_each(directory, ranks, source, **options):
    """A plain process for each of `ranks`, in whose script `rank` is defined."""
    script = write(directory, source, prelude=f"{PRELUDE}; rank = int(sys.argv[1])")
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(
                Started([sys.executable, "-u", script.name, rank], directory, **options)
            )
            for rank in ranks
        ]


def run_each(directory, ranks, source, **options):
    with start_each(directory, ranks, source, **options) as processes:
        return [process.finish() for process in processes]
