"""One-sided windows."""

from rankmesh.MPI.handles import Handle
from rankmesh.MPI.unsupported import _AlwaysNull

__all__ = ["WIN_NULL", "Win"]


class Win(_AlwaysNull, Handle[object]):
    _feature = "one-sided windows"


WIN_NULL = Win._predefined("WIN_NULL", None)
