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


class Ticket:
    """A collective that may go to NCCL."""

    def __init__(self, line: "Line", number: int) -> None:
        self.line = line
        self.number = number  # In program order.
        self.is_agreed = False  # It has its time, and needs nothing more of any rank's program.
        self.is_overdue = False  # Later ones have stopped waiting for it.
        self.has_left = False


class Line:
    """One communicator's tickets, by turn."""

    def __init__(self) -> None:
        self.tickets: OrderedDict[int, Ticket] = OrderedDict()
        self.has_passed: weakref.WeakSet[Line] = weakref.WeakSet()  # It waits for these no more.


class _Order:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._numbers = itertools.count()
        self._clock = 0
        self._lines: set[Line] = set()  # Those that have tickets.
        self._times: dict[Ticket, Time] = {}  # Agreed, or the earliest that may be.

    def enter(self, line: Line, sequence: int) -> None:
        with self._changed:
            line.tickets[sequence] = Ticket(line, next(self._numbers))
            self._lines.add(line)

    def leave(self, line: Line, sequence: int) -> None:
        with self._changed:
            if ticket := line.tickets.pop(sequence, None):
                ticket.has_left = True
                self._times.pop(ticket, None)
                if not line.tickets:
                    self._lines.discard(line)
                self._changed.notify_all()

    def _earlier(self, ticket: Ticket) -> list[Ticket]:
        """The first of each other line, if the program started it before this one."""
        firsts = (next(iter(line.tickets.values())) for line in self._lines if line.tickets)
        return [first for first in firsts if first.number < ticket.number]

    def holding_back(self, ticket: Ticket) -> list[Ticket]:
        with self._changed:
            earlier = [] if ticket.has_left else self._earlier(ticket)
            passed = ticket.line.has_passed
            return [each for each in earlier if not (each.is_overdue or each.line in passed)]

    def wait_for_earlier(self, ticket: Ticket, patience: float) -> None:
        """Or until they have all stood still for `patience` seconds, waiting for other ranks."""
        seen, deadline = None, 0.0
        with self._changed:
            while awaited := self.holding_back(ticket):
                earlier, now = set(self._earlier(ticket)), monotonic()
                if earlier != seen or any(each.is_agreed for each in earlier):
                    seen, deadline = earlier, now + patience
                if now < deadline:
                    self._changed.wait(deadline - now)
                else:
                    for each in awaited:
                        each.is_overdue = True
                    self._changed.notify_all()

    def propose(self, ticket: Ticket) -> Time:
        with self._changed:
            self._clock += 1
            self._times[ticket] = self._clock, -1
            return self._clock, secrets.randbits(63)

    def agree(self, ticket: Ticket, time: Time) -> None:
        with self._changed:
            self._clock = max(self._clock, time[0])
            self._times[ticket], ticket.is_agreed = time, True
            self._changed.notify_all()

    def wait_until_first(self, ticket: Ticket) -> None:
        """It then stays first until it leaves. Also returns if it has left."""
        with self._changed:
            times = self._times
            self._changed.wait_for(lambda: ticket.has_left or times[ticket] == min(times.values()))
            ticket.line.has_passed.update(each.line for each in self._earlier(ticket))


order = _Order()
