"""Noticing an MPI library that starts in a rank of our own launcher, where it sees only one rank.

Compiled code calls MPI_Init directly, so all that can be done is to ask MPI_Initialized: closely
after a file that is linked to MPI has loaded, which is when most do it, and again at the end.
"""

import functools
import os
import sys
from collections.abc import Callable
from importlib.machinery import ExtensionFileLoader
from types import ModuleType

from rankmesh.errors import UnsupportedError

WAY_OUT = (
    "Run the program with the real mpi4py, under the mpiexec of its MPI library; "
    "rankmesh.world() and rankmesh.MPI work there too, and comm.to_mpi4py() gives the "
    "communicator to pass to compiled code"
)
_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_STAND_IN = os.path.join(_PACKAGE, "MPI", "stand_in")
# Of Python's calls and returns. It bounds the cost to a program that never starts that MPI.
_EVENTS_WATCHED = 50_000


def _probe(path: str) -> Callable[[], bool] | None:
    """Tells whether the MPI that this loaded file is, or is linked to, has started."""
    import ctypes

    try:
        ask = ctypes.PyDLL(path, os.RTLD_NOLOAD | os.RTLD_LAZY).MPI_Initialized
    except (OSError, AttributeError):
        return None
    flag = ctypes.c_int()
    pointer = ctypes.byref(flag)
    return lambda: ask(pointer) == 0 and bool(flag.value)


def _find_started() -> str | None:
    """The path of an MPI library that has started in this process."""
    with open("/proc/self/maps", "rb") as maps:
        paths = {line.split(None, 5)[-1].rstrip() for line in maps if b"/libmpi" in line}
    return next((p for p in map(os.fsdecode, sorted(paths)) if (has := _probe(p)) and has()), None)


class Guard:
    """Around the program of one of `size` ranks."""

    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size
        self._has_stand_in = _STAND_IN in sys.path
        self._linked = ""  # The last file to load that is linked to MPI.

    def _refusal(self, culprit: str) -> UnsupportedError:
        return UnsupportedError(
            f"a compiled library ({culprit}) has started its own MPI, in which each of the "
            f"{self._size} ranks is alone: `--mpi4py` replaces only mpi4py's Python interface. "
            + WAY_OUT
        )

    def _watch(self, name: str, path: str) -> None:
        is_exempt = name in sys.stdlib_module_names or name.startswith("rankmesh.")
        if is_exempt or not (has_started := _probe(path)):
            return
        self._linked, self._has_started = name, has_started
        self._events = iter(range(_EVENTS_WATCHED))
        if self._size > 1 and not sys.getprofile():
            sys.setprofile(self._on_event)

    def _on_event(self, frame: object, event: str, argument: object) -> None:
        if event in ("return", "c_call") and self._has_started():
            raise self._refusal(self._linked)  # Which also ends the profiling.
        if next(self._events, None) is None:
            sys.setprofile(None)

    def _watch_ctypes(self, module: ModuleType) -> None:
        dlopen = module.dlopen

        def watched(path: str | None, mode: int = os.RTLD_LOCAL) -> int:
            handle: int = dlopen(path, mode)
            if path and not mode & os.RTLD_NOLOAD:  # Not for `_probe` itself.
                self._watch(os.fsdecode(path), path)
            return handle

        vars(module)["dlopen"] = watched

    def __enter__(self) -> None:
        if not self._has_stand_in:
            return
        execute = ExtensionFileLoader.exec_module

        @functools.wraps(execute)
        def exec_module(loader: ExtensionFileLoader, module: ModuleType) -> None:
            try:
                execute(loader, module)
            finally:
                self._watch(loader.name, loader.path)
            if loader.name == "_ctypes":
                self._watch_ctypes(module)

        ExtensionFileLoader.exec_module = exec_module  # type: ignore[method-assign,assignment]

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error and not (isinstance(error, SystemExit) and not error.code):
            # Cython checks the size of mpi4py's classes, and looks for its table of C functions.
            words = "mpi4py.MPI", "rankmesh.MPI"
            if self._linked and any(word in str(error) for word in words):
                error.add_note(
                    f"{self._linked} is compiled against MPI, and `--mpi4py` replaces only "
                    f"mpi4py's Python interface. {WAY_OUT}"
                )
        elif self._size > 1 and self._has_stand_in:
            if library := _find_started():
                raise self._refusal(library) from None
        elif self._size > 1 and self._rank == 0 and (library := _find_started()):
            print(
                f"rankmesh: the program has started MPI ({library}), in which each of the "
                f"{self._size} ranks was alone. Run an mpi4py program with `rankmesh run "
                "--mpi4py`, and one that calls MPI from compiled code with mpiexec, where "
                "comm.to_mpi4py() gives the communicator to pass to it",
                file=sys.stderr,
            )
