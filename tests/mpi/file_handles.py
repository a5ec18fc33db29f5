"""Opening files and setting views, for the tests of MPI.File."""

import pytest
from mpi.adapting import adapted

WAYS = ["true", "false"]  # Of the hint `collective_buffering`.


def create(comm, path, **hints):
    MPI, world = adapted(comm)
    info = MPI.Info.Create({key: str(value) for key, value in hints.items()})
    return MPI, MPI.File.Open(world, path, MPI.MODE_RDWR | MPI.MODE_CREATE, info)


def fails(MPI, name, match=None):
    def has_class(error):
        return error.error_class == getattr(MPI, f"ERR_{name}")

    return pytest.raises(MPI.Exception, match=match, check=has_class)


def deal(MPI, file, comm, etype, length=1, **options):
    """Sets a view of every `comm.size`-th block of `length` etypes."""
    block = etype.Create_subarray([comm.size * length], [length], [comm.rank * length])
    file.Set_view(0, etype, block.Commit(), **options)
