"""The private functions of `mpi4py.MPI` that mpi4py's own Python modules call."""

import functools
import itertools
import threading
from collections.abc import Hashable
from typing import Any

from rankmesh.MPI import constants as c
from rankmesh.MPI.comm.base import Comm
from rankmesh.MPI.comm.communicators import Intercomm, Intracomm
from rankmesh.MPI.context import Context

__all__ = [
    "_comm_lock",
    "_comm_lock_table",
    "_commctx_inter",
    "_commctx_intra",
    "_set_abort_status",
]

_making = threading.RLock()


class _Private:
    """What a communicator keeps for those modules, as an attribute that `Dup` does not copy."""

    def __init__(self) -> None:
        self.locks: dict[Hashable, threading.Lock] = {}
        self.comms: list[Any] = []  # A duplicate, and of an intercommunicator also its own side.
        self.tags = itertools.count()


def _free(comm: Comm, keyval: int, private: _Private) -> None:
    for each in private.comms:
        each.Free()


@functools.cache
def _keyval() -> int:
    return Comm.Create_keyval(delete_fn=_free)


def _private(comm: Comm) -> _Private:
    with _making:
        private: _Private | None = comm.Get_attr(_keyval())
        if private is None:
            comm.Set_attr(_keyval(), private := _Private())
    return private


def _comm_lock_table(comm: Comm) -> dict[Hashable, threading.Lock]:
    return _private(comm).locks


def _comm_lock(comm: Comm, key: Hashable = None) -> threading.Lock:
    return _private(comm).locks.setdefault(key, threading.Lock())


def _duplicates(comm: Comm) -> tuple[list[Any], int]:
    """Also gives a tag, which is the same on all ranks for their n-th call."""
    private, context = _private(comm), comm._live()
    with _making:  # Deriving waits for nobody.
        if not private.comms:
            private.comms.append(comm._derived(context.core.dup()))
            if context.is_inter and (own_side := context.whole.subgroup(context.local)):
                private.comms.append(Intracomm._of(Context(own_side)))
    return private.comms, next(private.tags) % comm.Get_attr(c.TAG_UB)


def _commctx_intra(comm: Intracomm) -> tuple[Intracomm, int]:
    (duplicate,), tag = _duplicates(comm)
    return duplicate, tag


def _commctx_inter(comm: Intercomm) -> tuple[Intercomm, int, Intracomm, bool]:
    """The last says whether this side is the first."""
    (duplicate, own_side), tag = _duplicates(comm)
    return duplicate, tag, own_side, comm._live().local.start == 0


def _set_abort_status(status: int) -> None:
    """The launcher ends the job whenever a rank fails, so nothing needs to be arranged."""
