"""Which other projects' launchers are here, and whether mpiexec suits mpi4py's library."""

import os
import re
import shutil
import sys
from typing import NamedTuple

from rankmesh.cli.survey.probe import ProbeError, output_of


class Mpiexec(NamedTuple):
    """What is unknown is None."""

    path: str
    kind: str | None = None
    version: str | None = None
    matches_mpi4py: bool | None = None


# How each kind's `mpiexec --version` starts. Before version 5, Open MPI's names its runtime.
_BANNERS = {
    "MPICH": r"HYDRA build details:\s+Version:\s+(\S+)",
    "Intel MPI": r"Intel\(R\) MPI Library.*Version (\d[\d.]*(?: Update \d+)?)",
    "Open MPI": r"\((?:Open MPI|OpenRTE)\) (\S+)",
}

# Under another family's mpiexec, each process believes that it is the only rank.
_FAMILIES = {"MPICH": "MPICH", "Intel MPI": "MPICH", "MVAPICH": "MPICH", "Open MPI": "Open MPI"}


def locate(program: str) -> list[str]:
    """The one that a shell would run, and then the interpreter's own if that is another."""
    found: dict[str, str] = {}
    for directories in (None, os.path.dirname(sys.executable)):
        if path := shutil.which(program, path=directories):
            found.setdefault(os.path.realpath(path), path)
    return list(found.values())


def identify_mpiexec(path: str, mpi4py_library: str | None) -> Mpiexec:
    try:
        banner = output_of([path, "--version"])
    except ProbeError:
        return Mpiexec(path)
    wanted = _FAMILIES.get(mpi4py_library or "")
    for kind, pattern in _BANNERS.items():
        if version := re.search(pattern, banner):
            return Mpiexec(path, kind, version[1], _FAMILIES[kind] == wanted if wanted else None)
    return Mpiexec(path)
