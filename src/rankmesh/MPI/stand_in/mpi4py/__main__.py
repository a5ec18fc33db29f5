"""`python -m mpi4py ...`. Without options it needs no installed mpi4py, nor its abort at exit."""

import os
import sys
from importlib import import_module

from . import _installed

_OPTIONS = ("h", "help", "prefix", "version", "rc", "mpi-std-version", "mpi-lib-version")


def main() -> None:
    first = sys.argv[1] if sys.argv[1:] else "--help"
    option = first.lstrip("-").partition("=")[0] if first.startswith("-") else ""
    if option == "mpi-library":
        sys.exit("mpi4py runs on rankmesh in this job, and loads no MPI library")
    if option in _OPTIONS:
        _installed.require(f"`python -m mpi4py {first}`")
    elif not _installed.DIRECTORY:
        os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
    import_module("mpi4py.run").main()


if __name__ == "__main__":
    main()
