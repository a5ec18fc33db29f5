"""What an engine's window provides. `Window` and `MPI.Win` are both written on this.

Every access is complete, at the target too, when it returns. The caller has checked ranks and
bounds. `call` is the name that the user knows, for errors and reports.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, TypeAlias

from rankmesh import _native
from rankmesh._native import Op
from rankmesh.buffers.dtypes import Array, DType
from rankmesh.deferred import np
from rankmesh.engines.contract import Engine

Runs: TypeAlias = Array  # Of int64, with a row for each run of bytes: its start and its length.
Lock: TypeAlias = AbstractContextManager[None]


def replace(there: Array, operand: Array) -> Array:
    return operand


def keep(there: Array, operand: Array) -> Array:
    return there


class Accumulation(NamedTuple):
    """How the elements at the target and those of the operand give the new ones."""

    dtype: DType
    combine: Callable[[Array, Array], Array]  # May be `replace` or `keep`.
    op: Op = Op.custom  # The same function, if it is one of these.
    fetches: bool = True  # Whether the caller needs what was there.


def bytes_of(array: Array) -> Array:
    """Its own, if it is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def equal_bits(one: Array, other: Array) -> Array:
    """For each element of two flat arrays of one dtype."""
    rows = bytes_of(one) == bytes_of(other)
    equal: Array = rows.reshape(len(one), one.itemsize).all(axis=1)
    return equal


class EngineWindow(ABC):
    """Attributes:
    engine: Carries the window's own collectives and messages.
    sizes: The bytes of each rank's part.
    """

    native: _native.Window | None = None

    def __init__(self, engine: Engine, sizes: Sequence[int]) -> None:
        self.engine, self.sizes = engine, sizes

    @abstractmethod
    def view(self, rank: int) -> Array | None:
        """That rank's bytes, if this process can address them."""

    @abstractmethod
    def require_usable(self, call: str, rank: int) -> None:
        """Raises if the window is broken, or if this process is a fork of its rank."""

    @abstractmethod
    def read(self, call: str, rank: int, runs: Runs, out: Array) -> None:
        """`out` is contiguous bytes, as many as the runs have."""

    @abstractmethod
    def write(self, call: str, rank: int, runs: Runs, data: Array) -> None: ...

    @abstractmethod
    def locking(self, call: str, rank: int, is_shared: bool) -> Lock:
        """The program's lock on that rank's part."""

    @abstractmethod
    def updating(self, call: str, rank: int) -> Lock:
        """The lock that makes accumulates atomic."""

    @abstractmethod
    def lock_all(self, call: str) -> None: ...

    @abstractmethod
    def unlock_all(self) -> None: ...

    @abstractmethod
    def tell(self, call: str, rank: int, is_post: bool) -> None:
        """That this rank has opened an epoch to that one, or else has completed its own there."""

    @abstractmethod
    def take_news(self, call: str, ranks: Sequence[int], is_post: bool, may_wait: bool) -> bool:
        """Whether all have told so. Unless they have, it takes none, even if it is interrupted."""

    @abstractmethod
    def sync(self) -> None:
        """Orders this process's own loads and stores with the other ranks' accesses."""

    @abstractmethod
    def release(self, is_collective: bool) -> None:
        """If it `is_collective`, all ranks are calling this, and none will access it again."""

    def attach(self, memory: Array) -> None:  # noqa: B027
        """Adds bytes of this process to a window whose offsets are addresses."""

    def detach(self, memory: Array) -> None:  # noqa: B027
        pass

    def accumulate(
        self, call: str, rank: int, runs: Runs, operand: Array, how: Accumulation
    ) -> Array:
        """Gives what was there, if it `fetches`. Both arrays are flat, and of `how.dtype`."""
        before = np.empty(len(operand), how.dtype)
        with self.updating(call, rank):
            self.read(call, rank, runs, bytes_of(before))
            if how.combine is not keep:
                self.write(call, rank, runs, bytes_of(how.combine(before, operand)))
        return before

    def compare_swap(
        self, call: str, rank: int, starts: Array, expected: Array, desired: Array
    ) -> Array:
        """Of the element at each of `starts`, by its bits. Gives what was there."""
        runs = np.stack([starts, np.full_like(starts, desired.itemsize)], axis=1)
        before = np.empty_like(desired)
        with self.updating(call, rank):
            self.read(call, rank, runs, bytes_of(before))
            equal = equal_bits(before, expected)
            self.write(call, rank, runs[equal], bytes_of(desired[equal]))
        return before
