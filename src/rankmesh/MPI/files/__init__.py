"""File I/O. It rests on messages and on the file system's locks, so it works across hosts too."""

from rankmesh.MPI.files.file import FILE_NULL, File
from rankmesh.MPI.files.representations import Register_datarep

__all__ = ["FILE_NULL", "File", "Register_datarep"]
