"""A window across hosts, on one of MPI's. All ranks hold MPI's shared lock for as long as it lives.

MPI's accumulates serve the dtypes on which all libraries agree with NumPy. Every accumulate on any
other dtype reads and writes under a lock.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from rankmesh import errors
from rankmesh._native import find_site
from rankmesh.buffers.buffer import buffer_of
from rankmesh.buffers.dtypes import Array
from rankmesh.diagnostics import failures
from rankmesh.diagnostics.wording import name_site
from rankmesh.engines.composite import Together
from rankmesh.engines.contract import Subcontext, Transfer
from rankmesh.engines.network.transfer import TransportEngine
from rankmesh.engines.network.transports.mpi import MpiTransport
from rankmesh.engines.network.transports.mpi_collectives import (
    DATATYPES,
    OPS,
    MpiLibrary,
    gives_numpys_result,
)
from rankmesh.engines.waiting import complete, poll, wait_for_any
from rankmesh.engines.windows.contract import (
    Accumulation,
    EngineWindow,
    Lock,
    Runs,
    bytes_of,
    equal_bits,
    keep,
    replace,
)
from rankmesh.engines.windows.mpi_locks import HeldLock, LockTable

_ATOMIC = {np.dtype(f"{kind}{size}") for kind in "iuf" for size in (4, 8)}
_MOST_BYTES = 2**30  # Of one call, since a count is a C int.
_MOST_RUNS = 2**16
_NOTHING = buffer_of(np.empty(0, np.uint8))


class MpiWindow(EngineWindow):
    engine: TransportEngine

    def __init__(self, engine: TransportEngine, sizes: Sequence[int], own: Array | None) -> None:
        """Collective, and blocks in MPI. `own` is this rank's bytes, or None for a dynamic one."""
        super().__init__(engine, sizes)
        transport, identity = engine.endpoint.transport, engine.context.identity
        assert isinstance(transport, MpiTransport)
        library = transport.make_library(engine.members, identity)
        if not isinstance(library, MpiLibrary):
            raise errors.Error("the MPI library has no room for another window; free some")
        self._own = own
        # The receives of completions and of posts, by rank.
        self._expected: list[dict[int, Transfer[Any]]] = [{}, {}]
        words = LockTable.words(engine.size)
        comm = library.comm
        self._win = (
            MPI.Win.Create_dynamic(comm=comm) if own is None else MPI.Win.Create(own, comm=comm)
        )
        locks = np.zeros(2 * words, np.intc)
        control = MPI.Win.Create(locks, locks.itemsize, comm=comm)
        self._locks, self._updates = (LockTable(engine, control, first) for first in (0, words))
        for each in (self._win, control):
            each.Set_errhandler(MPI.ERRORS_RETURN)
            each.Lock_all(MPI.MODE_NOCHECK)
        self._transport = transport
        transport.keep_windows(identity, comm, self._win, control)

    def attach(self, memory: Array) -> None:
        self._win.Attach(memory)

    def detach(self, memory: Array) -> None:
        self._win.Detach(memory)

    def view(self, rank: int) -> Array | None:
        return self._own if rank == self.engine.rank else None

    def require_usable(self, call: str, rank: int) -> None:
        engine = self.engine
        engine.job.check_process()
        if note := engine.context.breakage:
            site, own = name_site(*find_site()), engine.members[engine.rank]
            failed = failures.name_failure(f"{call}(rank={rank})", engine.label, site, own)
            raise engine.adapt_error(failures.broken(failed, note))

    def read(self, call: str, rank: int, runs: Runs, out: Array) -> None:
        with self._accessing(call, rank, runs, MPI.BYTE) as pieces:
            for part, target in pieces:
                self._win.Get((out[part], MPI.BYTE), rank, target)

    def write(self, call: str, rank: int, runs: Runs, data: Array) -> None:
        with self._accessing(call, rank, runs, MPI.BYTE) as pieces:
            for part, target in pieces:
                self._win.Put((data[part], MPI.BYTE), rank, target)

    def accumulate(
        self, call: str, rank: int, runs: Runs, operand: Array, how: Accumulation
    ) -> Array:
        if how.dtype not in _ATOMIC:
            return super().accumulate(call, rank, runs, operand, how)
        if how.combine in (keep, replace):
            op = MPI.NO_OP if how.combine is keep else MPI.REPLACE
        elif how.op in OPS and gives_numpys_result(how.op, how.dtype):
            op = OPS[how.op]
        else:
            return self._accumulate_by_swaps(call, rank, runs, operand, how)
        datatype, before = DATATYPES[how.dtype], np.empty(len(operand), how.dtype)
        operand = np.require(operand, requirements=["C", "A", "W"])  # mpi4py wants it writable.
        with self._accessing(call, rank, runs, datatype) as pieces:
            for part, target in pieces:
                buffers = (operand[part], datatype), (before[part], datatype)
                if how.fetches or op == MPI.NO_OP:
                    self._win.Get_accumulate(*buffers, rank, target, op)
                else:
                    self._win.Accumulate(buffers[0], rank, target, op)
        return before

    def _accumulate_by_swaps(
        self, call: str, rank: int, runs: Runs, operand: Array, how: Accumulation
    ) -> Array:
        before = self.accumulate(call, rank, runs, operand, Accumulation(how.dtype, keep))
        counts = runs[:, 1] // how.dtype.itemsize
        steps = np.arange(len(before)) - np.repeat(np.cumsum(counts) - counts, counts)
        starts = np.repeat(runs[:, 0], counts) + steps * how.dtype.itemsize
        left = np.arange(len(before))
        while len(left):
            desired = bytes_of(how.combine(before[left], operand[left])).view(how.dtype)
            changes = ~equal_bits(desired, before[left])
            left = left[changes]
            found = self.compare_swap(call, rank, starts[left], before[left], desired[changes])
            lost = ~equal_bits(found, before[left])
            left = left[lost]
            before[left] = found[lost]
        return before

    def compare_swap(
        self, call: str, rank: int, starts: Array, expected: Array, desired: Array
    ) -> Array:
        if desired.dtype not in _ATOMIC:
            return super().compare_swap(call, rank, starts, expected, desired)
        self.require_usable(call, rank)
        word = np.dtype(f"i{desired.itemsize}")  # MPI swaps only integers.
        rows = np.stack([desired, expected, expected], axis=1).view(word)[..., None]
        try:
            for start, row in zip(starts.tolist(), rows, strict=True):
                new, old, found = ((each, DATATYPES[word]) for each in row)
                self._win.Compare_and_swap(new, old, found, rank, start)
        finally:
            self._win.Flush(rank)
        before: Array = rows[:, 2, 0].copy().view(desired.dtype)
        return before

    @contextlib.contextmanager
    def _accessing(
        self, call: str, rank: int, runs: Runs, element: MPI.Datatype
    ) -> Iterator[list[tuple[slice, Any]]]:
        """Gives MPI's target for each slice of the packed elements, and then completes them."""
        self.require_usable(call, rank)
        size, done = element.size, 0
        pieces: list[tuple[slice, Any]] = []
        with contextlib.ExitStack() as stack:
            for batch in _batches(runs):
                count, start = int(batch[:, 1].sum()) // size, int(batch[:, 0].min())
                target = start, count, element
                if len(batch) > 1:
                    lengths, offsets = (
                        (batch[:, 1] // size).tolist(),
                        (batch[:, 0] - start).tolist(),
                    )
                    datatype = element.Create_hindexed(lengths, offsets).Commit()
                    stack.callback(datatype.Free)
                    target = start, 1, datatype
                pieces.append((slice(done, done := done + count), target))
            stack.callback(self._win.Flush, rank)
            yield pieces

    def locking(self, call: str, rank: int, is_shared: bool) -> Lock:
        self.require_usable(call, rank)
        return HeldLock(self._locks, call, rank, is_shared)

    def updating(self, call: str, rank: int) -> Lock:
        self.require_usable(call, rank)
        return HeldLock(self._updates, call, rank, False)

    def lock_all(self, call: str) -> None:
        """It holds none while it waits, so it is in nobody's way."""
        busy: int | None = 0
        while busy is not None:
            with self.locking(call, busy, True), contextlib.ExitStack() as held:
                for busy in range(self.engine.size):
                    if not self._locks.try_acquire(busy, True):
                        break
                    held.callback(self._locks.release, busy, True)
                else:
                    busy = None
                    held.pop_all()

    def unlock_all(self) -> None:
        for rank in range(self.engine.size):
            self._locks.release(rank, True)

    def tell(self, call: str, rank: int, is_post: bool) -> None:
        self.require_usable(call, rank)
        complete(self.engine.send(_NOTHING, rank, int(is_post), Subcontext.USER))

    def take_news(self, call: str, ranks: Sequence[int], is_post: bool, may_wait: bool) -> bool:
        engine, expected = self.engine, self._expected[is_post]
        for rank in set(ranks) - expected.keys():
            expected[rank] = engine.receive(_NOTHING, rank, int(is_post), Subcontext.USER)
        news = Together(engine, [expected[rank] for rank in ranks], lambda: f"{call}()")
        if may_wait and not news.finish_soon():
            wait_for_any([news])
        if not poll(news):
            return False
        for rank in ranks:
            del expected[rank]
        if (error := news.error()) is not None:
            raise failures.reworded(error, news.name_failure())
        return True

    def sync(self) -> None:
        self._win.Sync()

    def release(self, is_collective: bool) -> None:
        """Otherwise it is left for the transport to free, at the end of the job."""
        if is_collective:
            self._locks.is_freed = True
            self._transport.free_windows(self.engine.context.identity)


def _batches(runs: Runs) -> Iterator[Runs]:
    """The same bytes in order, so few at a time that one call takes them."""
    runs = runs[runs[:, 1] > 0]
    if len(runs) > _MOST_RUNS or runs[:, 1].sum() > _MOST_BYTES:
        if len(runs) == 1:
            start, length = runs[0]
            runs = np.array([[start, _MOST_BYTES], [start + _MOST_BYTES, length - _MOST_BYTES]])
        yield from itertools.chain(*map(_batches, np.array_split(runs, 2)))
    elif len(runs):
        yield runs
