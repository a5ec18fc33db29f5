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
