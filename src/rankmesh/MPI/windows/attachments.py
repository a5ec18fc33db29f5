"""The memory that is attached to a dynamic window, in a table by which origins check bounds."""

from __future__ import annotations

import bisect
import threading

import numpy as np

from rankmesh.comm.communicator import Communicator
from rankmesh.engines.windows.contract import EngineWindow, Runs
from rankmesh.MPI import constants as c
from rankmesh.MPI.datatypes.layout import Array
from rankmesh.MPI.exceptions import MPIException

_MOST_ATTACHED = 2**16


class Attachments:
    """A rank's table has a row of its version and length, and then of each start and end."""

    def __init__(self, comm: Communicator, memory: EngineWindow) -> None:
        self._memory = memory
        self.table = comm.window((1 + _MOST_ATTACHED, 2), np.int64)
        self._starts: list[int] = []  # Sorted, as the table is.
        self._attached: list[Array] = []
        self._known: dict[int, tuple[int, Array]] = {}  # Other ranks' rows, with their versions.
        self._threads = threading.RLock()

    def attach(self, data: Array) -> None:
        if not len(data):
            return
        start, end = data.ctypes.data, data.ctypes.data + len(data)
        with self._threads:
            rows, count = self.table.local[1:], len(self._starts)
            place = bisect.bisect_left(self._starts, end)
            if place and rows[place - 1, 1] > start:
                raise MPIException(c.ERR_RMA_ATTACH, "some of this memory is attached already")
            if count == _MOST_ATTACHED:
                raise MPIException(c.ERR_RMA_ATTACH, f"a rank can attach {count} buffers at most")
            self._memory.attach(data)
            self._starts.insert(place, start)
            self._attached.insert(place, data)
            self._publish(place, np.concatenate([[(start, end)], rows[place:count]]))

    def detach(self, data: Array) -> None:
        if not len(data):
            return
        with self._threads:
            count, place = len(self._starts), bisect.bisect_left(self._starts, data.ctypes.data)
            if self._starts[place : place + 1] != [data.ctypes.data]:
                raise MPIException(c.ERR_BASE, "no attached buffer starts where this one does")
            del self._starts[place]
            self._publish(place, self.table.local[1:][place + 1 : count])
            self._memory.detach(self._attached.pop(place))

    def _publish(self, place: int, rest: Array) -> None:
        table = self.table
        with table.lock(table.rank):
            rows = table.local
            rows[1 + place : 1 + place + len(rest)] = rest
            rows[0] = rows[0, 0] + 1, len(self._starts)

    def find_outside(self, rank: int, runs: Runs) -> Array | None:
        """The first run that is not within one buffer that the rank has attached."""
        version, rows = self._known.get(rank, (-1, runs))
        if self.table.get(rank, (0, 0)) != version:
            with self.table.lock(rank, shared=True):
                version, count = self.table.get(rank, 0)
                rows = self.table.get(rank, slice(1, 1 + count)).T.copy()
            self._known[rank] = version, rows
        starts, ends = rows
        places = np.searchsorted(starts, runs[:, 0], "right") - 1
        outside = places < 0
        if len(ends):
            outside |= runs[:, 0] + runs[:, 1] > ends[places]
        return runs[outside][0] if outside.any() else None
