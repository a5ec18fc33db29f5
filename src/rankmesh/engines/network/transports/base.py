"""What the network engine needs of MPI or Gloo. Peers are ranks of the world.

A *frame* is a small packet that arrives in order. A large payload is *pushed* by its sender and
*pulled* by its receiver. A `Library` gives the library's own collectives.
"""

from __future__ import annotations

import ctypes
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias

from rankmesh._native import Kind, Op
from rankmesh.buffers.dtypes import Array, DType
from rankmesh.engines.network.transports.helpers import Helpers

FRAME_BYTES = 2**16
LAST_FRAME = b"\0"  # No pickle starts with it.
PART_BYTES = 2**26  # The libraries count in 32 bits, and each part that ends shows progress.

Handle: TypeAlias = Any  # The library's own request.
Start: TypeAlias = Callable[[Array, Array], Handle]  # Takes `x` and `out`.
OnFrame: TypeAlias = Callable[[Any], None]  # Its buffer starts with the frame, and is then reused.
OnLoss: TypeAlias = Callable[[int], None]
OnError: TypeAlias = Callable[[BaseException], None]  # News was taken, and maybe not handled.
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


class Library(ABC):
    """A communicator of the library's own. All members start the same things in the same order."""

    @abstractmethod
    def start(self, backend_call: BackendCall) -> Handle: ...

    @abstractmethod
    def bind(self, kind: Kind, op: Op, root: int, dtype: DType) -> Start:
        """For even calls on whole, contiguous arrays, with all that can be done once done."""

    @abstractmethod
    def close(self) -> None:
        """Called once all members have let go."""


class Transport(ABC):
    """Its methods, and the functions that it is given, are called with `lock` held."""

    name: str
    is_polled: bool  # Nothing happens unless `poll` is called.
    aborts_all: bool  # Its `abort` ends the other ranks too.
    has_fast_collectives: bool  # A tiny one costs less than frames do.
    poll_seconds: Callable[[], float]  # How long to poll before sleeping. The network sets it.

    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self.peers = [peer for peer in range(size) if peer != rank]
        self.lock = threading.RLock()
        self.helpers = Helpers()  # Whoever closes the transport dismisses them afterwards.

    @abstractmethod
    def listen(self, on_frame: OnFrame, on_loss: OnLoss, on_error: OnError) -> None:
        """Starts to deliver frames."""

    @abstractmethod
    def post(self, peer: int, frame: bytes) -> None:
        """Frames to one peer arrive in order. This never waits, and never fails."""

    @abstractmethod
    def push(self, peer: int, message_id: int, part: Array) -> Handle:
        """Ends once the peer has pulled these bytes. The parts of one message keep their order."""

    @abstractmethod
    def pull(self, peer: int, message_id: int, part: Array) -> Handle: ...

    @abstractmethod
    def follow(self, handle: Handle, then: Then) -> None:
        """Calls `then` when it has ended. A collective's arrays must be kept alive by `then`."""

    @abstractmethod
    def ends_soon(self, handle: Handle) -> bool:
        """Waits a moment, without `lock`, for a collective that is not followed to succeed."""

    @abstractmethod
    def poll(self) -> bool:
        """Whether frames or handles are still under way."""

    @abstractmethod
    def performs(self, kind: Kind, op: Op, dtype: DType, is_even: bool) -> bool:
        """Whether the library's own collective gives the promised result, rounding aside."""

    @abstractmethod
    def make_library(self, members: Sequence[int], identity: bytes) -> Library | None:
        """Blocks until all members have called it, without `lock`. None if there is no room."""

    @abstractmethod
    def close(self) -> None:
        """Blocks until all ranks have called it, without `lock`. No frame follows."""

    @abstractmethod
    def abort(self, code: int) -> NoReturn: ...

    @abstractmethod
    def desert(self, code: int) -> None:
        """The process is about to exit, and cannot wait for its peers to close."""
