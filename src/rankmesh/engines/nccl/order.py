"""One order of NCCL's collectives on all ranks, across all communicators and worlds.

Kernels that ranks launch in different orders can wait for each other for good. So a process puts
them on one stream, by Skeen's algorithm: once all members have arrived, each proposes a time from
its logical clock, the latest counts, and a collective goes when no other can get an earlier time.

That order is the program's, since a rank holds a collective back until its earlier ones have gone.
But ranks may start collectives in different orders, so it holds one back only for a while.
"""

import itertools
import secrets
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from time import monotonic

Time = tuple[int, int]  # The clock, and a random number that breaks ties.


class Collective:
    """A collective that may go to NCCL."""

    def __init__(self, queue: "Queue", number: int) -> None:
        self.queue = queue
        self.number = number  # In program order.
        self.is_agreed = False  # It has its time, and needs nothing more of any rank's program.
        self.is_overdue = False  # Later ones have stopped waiting for it.
        self.has_left = False
        # While it is held back: the earlier ones as last seen, and when it stops waiting for them.
        self.earlier: set[Collective] = set()
        self.deadline = 0.0


class Queue:
    """One communicator's collectives, by sequence number."""

    def __init__(self, wake: Callable[[], object]) -> None:
        self.wake = wake  # Has the threads that wait for its collectives look again.
        self.collectives: OrderedDict[int, Collective] = OrderedDict()
        self.has_passed: weakref.WeakSet[Queue] = weakref.WeakSet()  # It waits for these no more.


class _Order:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._numbers = itertools.count()
        self._clock = 0
        self._queues: set[Queue] = set()  # Those that have collectives.
        self._times: dict[Collective, Time] = {}  # Agreed, or the earliest that may be.
        self._admitted: set[Collective] = set()  # Only for these can any rank have proposed.
        self._alone: Collective | None = None

    def enter(self, queue: Queue, sequence: int) -> None:
        with self._changed:
            queue.collectives[sequence] = Collective(queue, next(self._numbers))
            self._queues.add(queue)

    def leave(self, queue: Queue, sequence: int) -> None:
        with self._changed:
            if collective := queue.collectives.pop(sequence, None):
                collective.has_left = True
                collective.earlier.clear()
                self._times.pop(collective, None)
                self._admitted.discard(collective)
                if self._alone is collective:
                    self._alone = None
                if not queue.collectives:
                    self._queues.discard(queue)
                self._changed.notify_all()
                self._wake_all_but(queue)

    def _wake_all_but(self, queue: Queue) -> None:
        for other in self._queues - {queue}:
            other.wake()

    def _earlier(self, collective: Collective) -> list[Collective]:
        """The first of each other queue, if the program started it before this one."""
        firsts = (
            next(iter(queue.collectives.values())) for queue in self._queues if queue.collectives
        )
        return [first for first in firsts if first.number < collective.number]

    def admit(self, collective: Collective, seconds: float) -> bool:
        """Whether the ranks may compare it now. Never blocks.

        It is held back until the earlier ones have left, or have all stood still for `seconds`
        seconds, waiting for other ranks.
        """
        with self._changed:
            if collective.has_left or collective in self._admitted:
                return True
            if self._alone:
                return False
            earlier, passed = set(self._earlier(collective)), collective.queue.has_passed
            if awaited := [
                each for each in earlier if not (each.is_overdue or each.queue in passed)
            ]:
                now = monotonic()
                if earlier != collective.earlier or any(each.is_agreed for each in earlier):
                    collective.earlier, collective.deadline = earlier, now + seconds
                if now < collective.deadline:
                    return False
                for each in awaited:
                    each.is_overdue = True
                self._wake_all_but(collective.queue)
            self._admitted.add(collective)
            return True

    def propose(self, collective: Collective) -> Time:
        with self._changed:
            self._clock += 1
            self._times[collective] = self._clock, -1
            return self._clock, secrets.randbits(63)

    def agree(self, collective: Collective, time: Time) -> None:
        with self._changed:
            self._clock = max(self._clock, time[0])
            self._times[collective], collective.is_agreed = time, True
            self._changed.notify_all()

    def go_alone(self, collective: Collective) -> bool:
        """Whether an agreed collective is the only one admitted. It then stays so until it leaves.

        Its thread may then block in NCCL, as a launch does while it connects: no rank's turn
        depends on another collective that the thread would have to advance.
        """
        with self._changed:
            if self._admitted != {collective}:
                return False
            self._alone = collective
            self.wait_until_first(collective)  # Which returns at once.
            return True

    def wait_until_first(self, collective: Collective) -> None:
        """It then stays first until it leaves. Also returns if it has left."""
        with self._changed:
            times = self._times
            self._changed.wait_for(
                lambda: collective.has_left or times[collective] == min(times.values())
            )
            collective.queue.has_passed.update(each.queue for each in self._earlier(collective))


order = _Order()
