"""One-sided windows."""

from rankmesh.MPI.windows.win import WIN_NULL, Win

__all__ = ["WIN_NULL", "Win"]
