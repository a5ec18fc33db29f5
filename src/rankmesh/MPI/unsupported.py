"""The parts of MPI that rankmesh does not provide. Their names import, and using them raises."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NoReturn

from rankmesh.bootstrap.stray_mpi import WAY_OUT

__all__ = [
    "Close_port",
    "Lookup_name",
    "Open_port",
    "Publish_name",
    "Unpublish_name",
    "_addressof",
    "_handleof",
    "_sizeof",
]

PORTS = "ports or published names"
C_HANDLES = (
    "MPI's C handles, which a library such as parallel h5py or numba-mpi needs in order to call "
    f"MPI from compiled code. {WAY_OUT}"
)


def refuse(name: str, feature: str) -> NoReturn:
    raise NotImplementedError(f"MPI.{name}: rankmesh does not provide {feature}")


def refusing(name: str, feature: str) -> Callable[..., NoReturn]:
    def function(*args: object, **kwargs: object) -> NoReturn:
        refuse(name, feature)

    return function


class _Absent(type):
    """Gives a class every method that is spelled as MPI's are, each of which refuses."""

    _feature: str

    def __getattr__(cls, name: str) -> Any:
        if not name[0].isupper():
            raise AttributeError(f"{cls.__name__!r} has no attribute {name!r}")
        return refusing(f"{cls.__name__}.{name}", cls._feature)


class _AlwaysNull(metaclass=_Absent):
    def __getattr__(self, name: str) -> Any:
        return getattr(type(self), name)

    def _live(self) -> NoReturn:
        refuse(type(self).__name__, type(self)._feature)


def __getattr__(name: str) -> Any:
    """Pickles of the first release look for these classes here."""
    if name not in ("File", "Session", "Win"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(sys.modules["rankmesh.MPI"], name)


Open_port = refusing("Open_port", PORTS)
Close_port = refusing("Close_port", PORTS)
Publish_name = refusing("Publish_name", PORTS)
Unpublish_name = refusing("Unpublish_name", PORTS)
Lookup_name = refusing("Lookup_name", PORTS)

_addressof = refusing("_addressof", C_HANDLES)
_handleof = refusing("_handleof", C_HANDLES)
_sizeof = refusing("_sizeof", C_HANDLES)
