"""Keeps importable the modules that pickles of a release name, and that have since moved."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

# By the module that now has their names. Add to this when a public class or function moves.
_MOVED = {
    "rankmesh.core.arguments": "comm.arguments",
    "rankmesh": "comm.request runtime runtime.adoption runtime.connect "
    "runtime.launch runtime.spawn runtime.world",
    "rankmesh.MPI": "MPI.comm_base MPI.communicators MPI.message_handles MPI.pickling "
    "MPI.requests MPI.topologies MPI.topology_making",
    "rankmesh.MPI.buffers.addresses": "MPI.addresses",
    "rankmesh.MPI.completion.activity": "MPI.request_activity",
}
_HOMES = {f"rankmesh.{old}": home for home, names in _MOVED.items() for old in names.split()}
_RENAMED = {"Misfit": "TruncationError"}


class _Finder:
    """Gives an empty module that looks each name up in its new home."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in _HOMES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        home = import_module(_HOMES[module.__name__])

        def look_up(name: str) -> object:
            return getattr(home, _RENAMED.get(name, name))

        vars(module)["__getattr__"] = look_up


def install() -> None:
    sys.meta_path.append(_Finder())
