"""Finding the MPI that is installed, and starting any MPI's ranks at its best settings."""

import os
import sys
from pathlib import Path
from typing import NamedTuple

from rankmesh.bootstrap.topology import Topology
from rankmesh.cli.survey.engines import find_mpi
from rankmesh.cli.survey.launchers import identify_mpiexec, locate

MPI_SCRIPT = Path(__file__).with_name("mpi_rank.py")


class Mpi(NamedTuple):
    kind: str  # Of its mpiexec: "Open MPI", "MPICH" or "Intel MPI".
    mpiexec: str
    python: str

    def command(self, ranks: int, script: Path | str, *args: str) -> list[str]:
        variables, flags = _settings(self.kind, _binding(ranks))
        return [
            # By default mpi4py asks for full thread safety, whose locks double MPICH's latency.
            *("env", "MPI4PY_RC_THREADS=0", "OMP_NUM_THREADS=1", *variables.split()),
            *(self.mpiexec, *flags.split(), "-n", str(ranks)),
            # With `-m mpi4py`, an exception aborts the job instead of hanging it.
            *(self.python, "-m", "mpi4py", str(script), *args),
        ]


def find_installed() -> tuple[str, Mpi]:
    """The name and version of mpi4py's library, and its launcher. LookupError says what lacks."""
    engine = find_mpi()
    if engine.problem:
        raise LookupError(engine.problem)
    for path in reversed(locate("mpiexec")):  # The interpreter's own first.
        found = identify_mpiexec(path, engine.library)
        if found.kind and found.matches_mpi4py:
            name = f"{engine.library} {engine.library_version}"
            return name, Mpi(found.kind, path, sys.executable)
    raise LookupError(f"no mpiexec was found for mpi4py's {engine.library}")


def _binding(ranks: int) -> str | None:
    """What each rank can have to itself: a "core", a "hwthread" or nothing."""
    cpus = os.sched_getaffinity(0)
    *_, cores = Topology(cpus).count()
    return "core" if ranks <= cores else "hwthread" if ranks <= len(cpus) else None


def _settings(kind: str, binding: str | None) -> tuple[str, str]:
    """Environment variables and flags. Ranks stay on this host, and yield if they are not bound."""
    if kind == "Open MPI":
        flags = "--allow-run-as-root --mca pml ob1 --mca btl self,vader"  # In 5, an alias of sm.
        if binding is None:
            return "", f"{flags} --oversubscribe --bind-to none --mca mpi_yield_when_idle 1"
        if binding == "hwthread":
            flags += " --use-hwthread-cpus"
        return "", f"{flags} --bind-to {binding}"
    here = "-hosts 127.0.0.1"
    if kind == "Intel MPI":  # It binds its ranks unasked, and yields when they outnumber the CPUs.
        return "I_MPI_FABRICS=shm", ""
    if binding is None:
        # MPIR_CVAR_POLLS_BEFORE_YIELD does nothing once thread safety is off.
        throttle = "MPIR_CVAR_CH4_PROGRESS_THROTTLE"
        return f"{throttle}=1 {throttle}_NO_PROGRESS_COUNT=1", here
    # The all_reduce that it would pick takes over twice as long on large arrays.
    return "MPIR_CVAR_ALLREDUCE_COMPOSITION=1", f"{here} -bind-to {binding}"
