"""The adapter on a test's own communicator."""

import contextlib
from unittest import mock


def adapted(comm):
    from rankmesh import MPI
    from rankmesh.MPI.context import Context

    return MPI, MPI.Intracomm._of(Context(comm.dup()))


def in_python(is_wanted=True):
    """Makes the native handlers decline every call on the communicators that are new meanwhile."""
    from rankmesh.MPI.context import Context

    if not is_wanted:
        return contextlib.nullcontext()
    return mock.patch.object(Context, "describe", lambda _: None)
