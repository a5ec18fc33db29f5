"""A rank may start mpiexec itself. That job inherits this package, and needs the real one."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec

_HOME = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


def is_in_another_job() -> bool:
    if not find_spec("rankmesh"):  # That job has an interpreter of its own.
        return True
    from rankmesh.bootstrap import detection, inheritance

    if inheritance.has_joined():
        return False
    launch = detection.find_launch(inheritance.own_signs())
    return bool(launch and launch.variables and not launch.is_torchs)


def make_way() -> None:
    """Puts the real mpi4py in this package's place, here and in subprocesses."""
    sys.path[:] = [path for path in sys.path if path != _HOME]
    paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    os.environ["PYTHONPATH"] = os.pathsep.join(path for path in paths if path != _HOME)
    del sys.modules["mpi4py"], sys.modules[__name__]
    import_module("mpi4py")
