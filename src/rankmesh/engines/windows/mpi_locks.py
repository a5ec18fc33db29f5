"""Locks on MPI's atomics, as native/windows/lock.hpp has them on shared memory.

MPI's own locks would do, except that a wait for one cannot be timed out or interrupted, and does
not tell who holds it.
"""

from __future__ import annotations

import threading
from collections import Counter
from typing import Any

import numpy as np
from mpi4py import MPI

from rankmesh.buffers.dtypes import Array
from rankmesh.diagnostics import failures
from rankmesh.engines.contract import Transfer
from rankmesh.engines.network.transfer import TransportEngine
from rankmesh.engines.waiting import complete
from rankmesh.engines.windows.waiting import WindowTransfer

_BITS = 32  # Of a word, which is a C int: every library has atomics for those.


class LockTable:
    """One lock at each rank: a word for the writer's rank plus one, and a bit for each reader."""

    def __init__(self, engine: TransportEngine, win: MPI.Win, first_word: int) -> None:
        self.engine, self._win, self._first = engine, win, first_word
        # By target and mode. At the target, one mark stands for all of this rank's threads.
        self._holds: Counter[tuple[int, bool]] = Counter()
        self._threads = threading.RLock()
        self.is_freed = False

    @staticmethod
    def words(size: int) -> int:
        return 1 + -(-size // _BITS)

    def holders(self, target: int, is_shared: bool) -> list[int]:
        """The ranks that keep this one from taking it."""
        writer, readers = self._look(target)
        return sorted({*writer, *([] if is_shared else readers)})

    def try_acquire(self, target: int, is_shared: bool) -> bool:
        with self._threads:
            if self.is_freed:
                raise ValueError("the window has been freed")
            if self._holds[target, is_shared]:
                self._holds[target, is_shared] += is_shared
                return is_shared
            is_held = False
            self._holds[target, is_shared] = 1
            try:
                if is_shared:
                    self._mark_reader(target, True)
                if is_shared or not self._swap_writer(target, 0, self.engine.rank + 1):
                    writer, readers = self._look(target)
                    is_held = not (writer if is_shared else readers)
            finally:
                if not is_held:
                    self.release(target, is_shared)
            return is_held

    def acquire(self, call: str, target: int, is_shared: bool) -> None:
        while not self.try_acquire(target, is_shared):
            complete(_LockWait(self, call, target, is_shared))

    def release(self, target: int, is_shared: bool) -> None:
        """At the target it undoes this rank's claim, if there is one."""
        with self._threads:
            self._holds[target, is_shared] -= 1
            if self.is_freed:
                return
            if not is_shared:
                self._swap_writer(target, self.engine.rank + 1, 0)
            elif not self._holds[target, is_shared]:
                self._mark_reader(target, False)

    def _look(self, target: int) -> tuple[list[int], list[int]]:
        words = np.empty(self.words(self.engine.size), np.intc)
        self._win.Get_accumulate(np.zeros_like(words), words, target, self._first, MPI.NO_OP)
        self._win.Flush(target)
        bits = np.unpackbits(words[1:].astype("<i4").view(np.uint8), bitorder="little")
        return [int(words[0]) - 1] * bool(words[0]), np.flatnonzero(bits).tolist()

    def _swap_writer(self, target: int, expected: int, desired: int) -> int:
        words = np.array([[desired], [expected], [0]], np.intc)
        self._win.Compare_and_swap(words[0], words[1], words[2], target, self._first)
        self._win.Flush(target)
        return int(words[2, 0])

    def _mark_reader(self, target: int, is_reading: bool) -> None:
        word, bit = divmod(self.engine.rank, _BITS)
        mask: Array = np.array([1 << bit], np.uintc).view(np.intc)
        operand, op = (mask, MPI.BOR) if is_reading else (~mask, MPI.BAND)
        self._win.Accumulate(operand, target, self._first + 1 + word, op)
        self._win.Flush(target)


class HeldLock:
    def __init__(self, table: LockTable, call: str, target: int, is_shared: bool) -> None:
        self._table, self._call, self._which = table, call, (target, is_shared)

    def __enter__(self) -> None:
        self._table.acquire(self._call, *self._which)

    def __exit__(self, *_: object) -> None:
        self._table.release(*self._which)


class _LockWait(WindowTransfer):
    engine: TransportEngine

    def __init__(self, table: LockTable, call: str, target: int, is_shared: bool) -> None:
        super().__init__(table.engine, call, target)
        self._table, self._which = table, (target, is_shared)
        self._holders: list[int] = []

    def leaves(self) -> list[Transfer[Any]]:
        """None, since nothing tells of its release: it is polled."""
        return []

    def awaited(self) -> list[int]:
        return [self.engine.members[rank] for rank in self._holders]

    def _is_ready(self) -> bool:
        self._holders = self._table.holders(*self._which)
        return not self._holders

    def _find_failure(self) -> BaseException | None:
        context = self.engine.context
        if context.breakage:
            return failures.broken(self.name_failure(), context.breakage)
        for member in self.awaited():
            departure = context.departure_of(member)
            # It may have let go just before it left.
            if departure and not self._is_ready() and member in self.awaited():
                failed = self.name_failure()
                return failures.lost(failed, member, departure.cause, False, "it holds the lock")
        return None
