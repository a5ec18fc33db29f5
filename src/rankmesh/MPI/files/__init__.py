"""File I/O."""

from rankmesh.MPI.handles import Handle
from rankmesh.MPI.unsupported import _AlwaysNull, refusing

__all__ = ["FILE_NULL", "File", "Register_datarep"]


class File(_AlwaysNull, Handle[object]):
    _feature = "file I/O"


FILE_NULL = File._predefined("FILE_NULL", None)
Register_datarep = refusing("Register_datarep", "file I/O")
