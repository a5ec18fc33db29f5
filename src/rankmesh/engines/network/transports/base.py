"""What the network engine needs of MPI or Gloo. Peers are ranks of the world.

Native code sends packets through the transport's *link* (native/network/link.hpp). A `Library`
gives the library's own collectives.
"""

from __future__ import annotations

import ctypes
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias

from rankmesh._native import Kind, Link, Op, Process
from rankmesh.buffers.dtypes import Array, DType
from rankmesh.engines.network.transports.helpers import Helpers

Handle: TypeAlias = Any  # The library's own request.
OnLoss: TypeAlias = Callable[[int], None]
Then: TypeAlias = Callable[[Exception | None], None]


def keep_for_good(thing: object) -> None:
    """For what a library may still use, or wait for in a destructor, while Python shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


class BackendCall(NamedTuple):
    """A collective on flat, aligned arrays: of numbers for a reduction, and otherwise of bytes.

    `x` is `out` for a broadcast, and may be for an all_reduce.
    """

    kind: Kind
    op: Op
    root: int
    x: Array | None
    out: Array | None
    send_counts: Sequence[int]  # Of the items for each rank, where `x` is cut.
    receive_counts: Sequence[int]  # Of the items from each rank, where `out` is joined.
    is_even: bool  # All ranks know that every count of every rank is the same.


def mpi_tolerates_losses() -> bool:
    """`mpiexec --with-ft ulfm` sets this. No other MPI keeps the survivors of a rank working."""
    return os.environ.get("OMPI_MCA_mpi_ft_enable") in ("1", "true")  # noqa: SIM112


class Library(ABC):
    """A communicator of the library's own. All members start the same things in the same order."""

    @abstractmethod
    def start(self, backend_call: BackendCall) -> Handle: ...

    @abstractmethod
    def close(self) -> None:
        """Called once all members have let go."""


class Transport(ABC):
    """Its methods, and the functions that it is given, are called with `lock` held."""

    name: str
    link: Link
    aborts_all: bool  # Its `abort` ends the other ranks too.
    tolerates_losses = False  # It goes on working after a rank is lost, and reports no other.

    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self.peers = [peer for peer in range(size) if peer != rank]
        self.lost: set[int] = set()  # Only if it tolerates that.
        self.lock = threading.RLock()
        self.helpers = Helpers()  # Whoever closes the transport dismisses them afterwards.

    @abstractmethod
    def listen(self, process: Process, on_loss: OnLoss) -> None:
        """Starts to deliver packets. Any thread may call `on_loss`, without `lock`."""

    @abstractmethod
    def follow(self, handle: Handle, then: Then) -> None:
        """Calls `then` when it has ended. A collective's arrays must be kept alive by `then`."""

    @abstractmethod
    def poll(self) -> bool:
        """Whether any handle needs further polls."""

    @abstractmethod
    def performs(self, kind: Kind, op: Op, dtype: DType, is_even: bool) -> bool:
        """Whether the library's own collective gives the promised result, rounding aside."""

    @abstractmethod
    def make_library(self, members: Sequence[int], identity: bytes) -> Library | None:
        """Blocks until all members have called it, without `lock`. None if there is no room."""

    @abstractmethod
    def close(self, process: Process) -> None:
        """Blocks until all ranks have called it, without `lock`. No frame follows."""

    @abstractmethod
    def abort(self, code: int) -> NoReturn: ...

    @abstractmethod
    def desert(self, code: int) -> None:
        """The process is about to exit, and cannot wait for its peers to close."""
