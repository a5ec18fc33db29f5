"""One order of NCCL's collectives on all ranks, across all communicators and worlds.

Kernels that ranks launch in different orders can wait for each other for good. So a process runs
one at a time, by Skeen's algorithm: once all members have arrived, each proposes a time from its
logical clock, the latest counts, and a collective runs when no other can get an earlier time.

That order is the program's, since a rank holds a collective back until its earlier ones are over.
But ranks may start collectives in different orders, so it holds one back only for a while.
"""

import itertools
import secrets
import threading
import weakref
from collections import OrderedDict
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


class Queue:
    """One communicator's collectives, by sequence number."""

    def __init__(self) -> None:
        self.collectives: OrderedDict[int, Collective] = OrderedDict()
        self.has_passed: weakref.WeakSet[Queue] = weakref.WeakSet()  # It waits for these no more.


class _Order:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._numbers = itertools.count()
        self._clock = 0
        self._queues: set[Queue] = set()  # Those that have collectives.
        self._times: dict[Collective, Time] = {}  # Agreed, or the earliest that may be.

    def enter(self, queue: Queue, sequence: int) -> None:
        with self._changed:
            queue.collectives[sequence] = Collective(queue, next(self._numbers))
            self._queues.add(queue)

    def leave(self, queue: Queue, sequence: int) -> None:
        with self._changed:
            if collective := queue.collectives.pop(sequence, None):
                collective.has_left = True
                self._times.pop(collective, None)
                if not queue.collectives:
                    self._queues.discard(queue)
                self._changed.notify_all()

    def _earlier(self, collective: Collective) -> list[Collective]:
        """The first of each other queue, if the program started it before this one."""
        firsts = (
            next(iter(queue.collectives.values())) for queue in self._queues if queue.collectives
        )
        return [first for first in firsts if first.number < collective.number]

    def holding_back(self, collective: Collective) -> list[Collective]:
        with self._changed:
            earlier = [] if collective.has_left else self._earlier(collective)
            passed = collective.queue.has_passed
            return [each for each in earlier if not (each.is_overdue or each.queue in passed)]

    def wait_for_earlier(self, collective: Collective, seconds: float) -> None:
        """Or until they have all stood still for `seconds` seconds, waiting for other ranks."""
        seen, deadline = None, 0.0
        with self._changed:
            while awaited := self.holding_back(collective):
                earlier, now = set(self._earlier(collective)), monotonic()
                if earlier != seen or any(each.is_agreed for each in earlier):
                    seen, deadline = earlier, now + seconds
                if now < deadline:
                    self._changed.wait(deadline - now)
                else:
                    for each in awaited:
                        each.is_overdue = True
                    self._changed.notify_all()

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

    def wait_until_first(self, collective: Collective) -> None:
        """It then stays first until it leaves. Also returns if it has left."""
        with self._changed:
            times = self._times
            self._changed.wait_for(
                lambda: collective.has_left or times[collective] == min(times.values())
            )
            collective.queue.has_passed.update(each.queue for each in self._earlier(collective))


order = _Order()
