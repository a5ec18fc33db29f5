"""Interrupts every kind of call at random moments: `rankmesh run -n 2 interrupts.py COUNT`.

Rank 0 has a timer whose handler raises. Waiting again for an interrupted request must give its
result. An interrupted collective must succeed or raise on the other ranks, and never leave them
waiting, which would show as a DeadlockError or as the `timeout` setting's error.
"""

import random
import signal
import sys
import time
import warnings

import numpy as np

import rankmesh as rm


class Alarm(Exception):
    """Unlike KeyboardInterrupt, it can be mistaken for a call's own error."""


class Thing:
    """Unpickling it runs Python."""

    def __init__(self, value):
        self.value = value

    def __setstate__(self, state):
        self.value = state["value"]


class Timer:
    """Raises only within rankmesh: nobody can guard the program's own `request = ...`."""

    def __init__(self, is_on):
        self.count, self._is_on, self._is_armed = 0, is_on, False
        self._random = random.Random(0)
        self._package = rm.__file__.removesuffix("__init__.py")
        self.anywhere = False
        signal.signal(signal.SIGALRM, self._ring)
        sys.unraisablehook = self._swallowed

    def _swallowed(self, unraisable):
        """Python drops what is raised in a weak reference's callback, such as cloudpickle's."""
        if unraisable.exc_type in (KeyboardInterrupt, Alarm):
            self.count -= 1
        else:
            sys.__unraisablehook__(unraisable)

    def _ring(self, _, frame):
        is_inside = frame.f_code.co_filename.startswith(self._package)
        if self._is_armed and (is_inside or self.anywhere):
            self._is_armed = False
            self.count += 1
            raise self._random.choice([KeyboardInterrupt, Alarm])

    def run(self, function, longest):
        """Whether it was interrupted, and otherwise its result."""
        try:
            try:
                self._is_armed = self._is_on
                signal.setitimer(signal.ITIMER_REAL, self._random.uniform(1e-6, longest))
                return False, function()
            finally:
                self._is_armed = False
        except (KeyboardInterrupt, Alarm):
            return True, None


def values(rank, turn):
    return np.arange(4.0) + 10 * rank + turn


def requests_of(comm, ring, turn):
    """For each kind: what starts its requests, and what the first of them must give."""
    rank, size = comm.rank, comm.size
    left, right = (rank - 1) % size, (rank + 1) % size
    x, xs = values(rank, turn), [values(each, turn) for each in range(size)]

    def message(sent, **keywords):
        return lambda: [comm.irecv(left, **keywords), comm.isend(sent, right)]

    def one(name, *args, on=comm, **keywords):
        return lambda: [getattr(on, name)(*args, **keywords, async_op=True)]

    return [
        (message(x), xs[left]),
        (message(x, out=np.zeros(4)), xs[left]),
        (message(np.repeat(x, 20_000)), np.repeat(xs[left], 20_000)),
        (message(turn + rank), turn + left),
        (message(x.astype("u1").tobytes()), xs[left].astype("u1").tobytes()),
        (one("sendrecv", x, dest=right, source=left), xs[left]),
        (one("barrier"), None),
        (one("all_reduce", x), sum(xs)),
        (one("all_reduce", x.astype(">f8"), out=np.zeros(4, ">f8")), sum(xs)),
        (one("scan", float(turn)), turn * (rank + 1)),
        (one("broadcast", memoryview(x)), xs[0]),
        (one("all_gather", x), np.concatenate(xs)),
        (one("all_to_all", np.repeat(x[:1], size)), [each[0] for each in xs]),
        (one("all_gather_object", Thing(turn + rank)), [turn + each for each in range(size)]),
        (one("neighbor_all_gather", x, on=ring), [xs[left], xs[right]]),
    ]


def poll(requests):
    while not requests[0].done():
        time.sleep(0)
    return rm.wait_all(requests)[0]


WAITS = [
    lambda requests: (requests[0].wait(), requests[-1].wait())[0],
    lambda requests: (requests[0].wait(60), requests[-1].wait(60))[0],
    lambda requests: rm.wait_all(requests)[0],
    lambda requests: rm.wait_all(requests, timeout=60)[0],
    lambda requests: (rm.wait_any(requests), rm.wait_all(requests))[1][0],
    lambda requests: (repr(requests), requests[0].status, rm.wait_all(requests))[2][0],
    poll,
]


def wait_again_and_again(comm, timer, count):
    ring, shared, turn = comm.cartesian([comm.size], True), random.Random(1), 0
    timer.anywhere, goal = True, timer.count + count
    while comm.broadcast(timer.count < goal):
        turn += 1
        for start, expected in requests_of(comm, ring, turn % 100):
            wait, requests, is_interrupted = shared.choice(WAITS), start(), True
            for attempt in range(1, 1000):
                is_interrupted, result = timer.run(lambda: wait(requests), 2e-5 * attempt)  # noqa: B023
                if not is_interrupted:
                    break
            if isinstance(result, list) and hasattr(result[0], "value"):
                result = [each.value for each in result]
            assert not is_interrupted and np.array_equal(result, expected), (result, expected)


def cancel_again_and_again(comm, timer, count):
    timer.anywhere, goal = True, timer.count + count
    while comm.rank == 0 and timer.count < goal:
        request = comm.irecv(0)
        while timer.run(request.cancel, 1e-4)[0]:
            pass
        comm.send(timer.count, 0)
        assert request.wait() is None and comm.recv(0) == timer.count


def add(left, right):
    return left + right


COLLECTIVES = [
    lambda comm: comm.barrier(),
    lambda comm: comm.all_reduce(np.ones(3)),
    lambda comm: comm.all_reduce([1, 2], "max"),
    lambda comm: comm.all_reduce(np.ones(3), add),
    lambda comm: comm.all_reduce(2.0, add),
    lambda comm: comm.reduce_scatter(np.ones(6), add, async_op=True).wait(),
    lambda comm: comm.scatter(bytes(6)),
    lambda comm: comm.all_gather(np.ones(3), async_op=True).wait(),
    lambda comm: comm.all_gather_object(Thing(1)),
]


def cut_collectives_short(comm, timer, count):
    """Each on a fresh communicator, which it may break. No rank lets go until all are through."""
    shared, goal = random.Random(2), timer.count + count
    timer.anywhere = False
    # These drop a request whose wait is interrupted, and one with a function may have failed by it.
    warnings.filterwarnings("ignore", "a request failed and was never waited for.*cut short by")
    while comm.broadcast(timer.count < goal):
        for collective in COLLECTIVES:
            with comm.dup() as fresh:
                longest = shared.choice([3e-5, 2e-4, 1e-3])
                try:
                    timer.run(lambda: collective(fresh), longest)  # noqa: B023
                except (rm.PeerError, rm.MismatchError):
                    assert comm.rank != 0
                comm.barrier()


def run(comm, count):
    timer = Timer(comm.rank == 0)
    try:
        wait_again_and_again(comm, timer, count * 8 // 10)
        cancel_again_and_again(comm, timer, count // 10)
        cut_collectives_short(comm, timer, count // 10)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
    return timer.count


if __name__ == "__main__":
    world = rm.world()
    total = run(world, int(sys.argv[1]))
    if world.rank == 0:
        print(f"{total:,} interrupts lost nothing and stranded nobody")
