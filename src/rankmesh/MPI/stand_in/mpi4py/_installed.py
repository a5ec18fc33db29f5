"""The installed mpi4py, whose Python modules run on the adapter. Its `__init__` never does."""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec
from types import ModuleType

_OWN = os.path.dirname(os.path.abspath(__file__))
_MAJOR = "4"  # Its modules use private names of its `MPI`, which any other release may change.


def _find_package() -> ModuleSpec | None:
    others = [each for each in sys.path if not os.path.exists(f"{each}/mpi4py/_installed.py")]
    # An editable install may have a finder of its own.
    specs = (
        finder.find_spec("mpi4py", others if finder is PathFinder else None)
        for finder in sys.meta_path
        if hasattr(finder, "find_spec")
    )
    return next((s for s in specs if s and s.origin and os.path.dirname(s.origin) != _OWN), None)


def _read_version(path: str) -> str:
    with open(path, errors="replace") as file:
        lines = (line for line in file if line.startswith("__version__"))
        return next(lines, "").partition("=")[2].strip(" \n\"'") or "an unknown release"


def _locate() -> tuple[str | None, str]:
    """Its directory, or else why there is none."""
    if not (spec := _find_package()) or not spec.origin:
        return None, "which is not installed"
    directory, version = os.path.dirname(spec.origin), _read_version(spec.origin)
    if version.partition(".")[0] != _MAJOR:
        return None, f"of a release {_MAJOR}.x, and {directory} has {version}"
    return directory, ""


DIRECTORY, _LACK = _locate()


def require(needer: str) -> str:
    """The directory. The error is not named for `needer`, or `from ... import` would reword it."""
    if DIRECTORY is None:
        raise ModuleNotFoundError(
            f"{needer} runs on rankmesh from the files of mpi4py itself, {_LACK}: install "
            f"rankmesh with its [mpi] extra, or 'mpi4py=={_MAJOR}.*'. No MPI library is needed",
            name="mpi4py",
        )
    return DIRECTORY


def replace(name: str) -> ModuleType:
    """Puts the installed module in the place of ours, which is being imported."""
    directory = os.path.join(require(name), *name.split(".")[1:-1])
    if not (spec := PathFinder.find_spec(name, [directory])) or not spec.loader:
        raise ModuleNotFoundError(f"{directory} has no module {name}", name=name)
    module = sys.modules[name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
