"""How to install each library, and how to start a script's ranks under it at its best settings.

library = LIBRARIES["mpich"]
library.install()
subprocess.run([*loopback_only(), *library.command(2, "script.py")])
"""

import os
import subprocess
import sys
import venv
from abc import ABC, abstractmethod
from importlib import metadata
from pathlib import Path

from rankmesh.cli.benchmark import mpis

HERE = Path(__file__).resolve().parent
ENVIRONMENTS = HERE.parent / "build" / "peers"


class SetupError(Exception):
    """A library cannot be installed or started on this machine."""


class Library(ABC):
    title: str
    package: str
    interface: str
    """What its scripts are written against: "rankmesh", "mpi" (mpi4py) or "gloo" (torch)."""

    def install(self) -> None:
        """Make sure that it can be started."""
        if not self.version():
            raise SetupError(f"{self.title} needs {self.package} installed for {sys.executable}")

    def version(self) -> str | None:
        return next((found.version for found in metadata.distributions(name=self.package)), None)

    @abstractmethod
    def command(self, ranks: int, script: Path | str, *args: str) -> list[str]:
        """The command that runs a Python script on this many ranks."""


class Rankmesh(Library):
    title = package = interface = "rankmesh"

    def command(self, ranks: int, script: Path | str, *args: str) -> list[str]:
        return [sys.executable, "-m", "rankmesh", "run", "-n", str(ranks), str(script), *args]


class Adapter(Library):
    """rankmesh, running the very script that the MPIs do."""

    title, package, interface = "rankmesh.MPI", "rankmesh", "mpi"

    def command(self, ranks: int, script: Path | str, *args: str) -> list[str]:
        launcher = sys.executable, "-m", "rankmesh", "run", "--mpi4py"
        return [*launcher, "-n", str(ranks), str(script), *args]


class Gloo(Library):
    """Never bound: a rank runs several threads, and takes twice as long when held to one core."""

    title, package, interface = "Gloo", "torch", "gloo"

    def command(self, ranks: int, script: Path | str, *args: str) -> list[str]:
        return [
            *("env", "GLOO_SOCKET_IFNAME=lo", "OMP_NUM_THREADS=1"),
            *(sys.executable, "-m", "torch.distributed.run", "--standalone"),
            *("--local-addr", "127.0.0.1", "--nproc-per-node", str(ranks), str(script), *args),
        ]


class Mpi(Library):
    """An MPI from its wheel. All install a `libmpi` and an `mpiexec`, so each lives apart."""

    interface = "mpi"

    def __init__(self, title: str, package: str) -> None:
        self.title, self.package = title, package

    @property
    def home(self) -> Path:
        return ENVIRONMENTS / self.package

    def install(self) -> None:
        finished = self.home / "installed"
        if finished.exists():
            return
        print(f"Installing {self.title} in {self.home}", file=sys.stderr)
        venv.create(self.home, clear=True, symlinks=True, with_pip=True)
        # The same NumPy as ours, so that only the libraries differ.
        packages = [self.package, "mpi4py", f"numpy=={metadata.version('numpy')}"]
        pip = [str(self.home / "bin/python"), "-m", "pip", "install", "--only-binary", ":all:"]
        done = subprocess.run([*pip, *packages], capture_output=True, text=True)
        if done.returncode:
            raise SetupError(f"cannot install {self.title}:\n{done.stderr.strip()}")
        finished.touch()

    def version(self) -> str | None:
        path = [str(site) for site in self.home.glob("lib/python*/site-packages")]
        return next((d.version for d in metadata.distributions(name=self.package, path=path)), None)

    def command(self, ranks: int, script: Path | str, *args: str) -> list[str]:
        tools = self.home / "bin"
        mpi = mpis.Mpi(self.title, str(tools / "mpiexec"), str(tools / "python"))
        return ["env", f"PATH={tools}:{os.environ['PATH']}", *mpi.command(ranks, script, *args)]


LIBRARIES: dict[str, Library] = {
    "rankmesh": Rankmesh(),
    "adapter": Adapter(),
    "openmpi": Mpi("Open MPI", "openmpi"),
    "mpich": Mpi("MPICH", "mpich"),
    "intelmpi": Mpi("Intel MPI", "impi-rt"),
    "gloo": Gloo(),
}


def loopback_only() -> list[str]:
    """What to put before a command to run it in a network namespace that has only loopback."""
    prefix = [sys.executable, str(HERE / "loopback.py")]
    trial = subprocess.run([*prefix, "true"], capture_output=True, text=True)
    if trial.returncode:
        raise SetupError(trial.stderr.strip())
    return prefix
