"""Interrupts the adapter's calls on one rank, and makes them again. `interrupted.py HOW ERROR`.

HOW is `lines`, to raise before each line of the adapter in turn, or a number of rounds under a
timer of some microseconds. It prints how many calls were interrupted.
"""

import builtins
import dis
import itertools
import os
import random
import signal
import sys
import time

import numpy as np

from rankmesh import MPI

comm = MPI.COMM_WORLD
Error = getattr(builtins, sys.argv[2])
ADAPTER = os.path.dirname(MPI.__file__)
SCATTERED = MPI.DOUBLE.Create_indexed([1, 2], [3, 0]).Commit()
NOP = dis.opmap["NOP"]
Request = MPI.Request


def posted(count, persistent=False):
    """Receives whose messages have been sent, and a check of their buffers."""
    outs = [np.zeros(4) for _ in range(count)]
    start = comm.Recv_init if persistent else comm.Irecv
    requests = [start([out, 1, SCATTERED], 0) for out in outs]
    if persistent:
        MPI.Prequest.Startall(requests)
    for _ in outs:
        comm.Send(np.arange(1.0, 4), 0)
    return requests, lambda: all(out.tolist() == [2, 3, 0, 1] for out in outs)


def cases():
    """Each gives a call, and a check of its result. `status` has been filled once it succeeds."""

    def on_buffers(call, count=1, persistent=False):
        def case():
            (requests, are_written), status = posted(count, persistent), MPI.Status()
            return (
                lambda: call(requests, status),
                lambda got: are_written() and status.count == 24,
            )

        return case

    def on_objects(call, expected, count=1):
        def case():
            requests = [comm.irecv() for _ in range(count)]
            for each in range(count):
                comm.send([each], 0)
            while not Request.Get_status_all(requests):
                pass
            return lambda: call(requests), lambda got: got == expected and not any(requests)

        return case

    def on_queued(call, finish=lambda got: got):
        def case():
            for each in "ab":
                comm.send(each, 0)
            return call, lambda got: (finish(got), comm.recv()) == ("a", "b")

        return case

    def on_message(call, finish=lambda got: got):
        def case():
            comm.send("a", 0)
            message = comm.mprobe()
            return lambda: call(message), lambda got: finish(got) == "a" and not message

        return case

    def never_awaited():
        _, are_written = posted(2)
        return lambda: comm.Iprobe(0, 5), lambda got: are_written()

    def posted_early():
        first = np.zeros(1)

        def check(request):
            comm.Send(np.ones(1), 0)
            return request.Wait() and first[0] == 1

        return lambda: comm.Irecv(first, 0), check

    def cancelled():
        request, status = comm.Irecv([np.zeros(4), 1, SCATTERED], 0), MPI.Status()
        return lambda: request.Cancel(), lambda got: request.Wait(status) and status.cancelled

    return [
        on_buffers(lambda r, s: r[0].Wait(s)),
        on_buffers(lambda r, s: r[0].Wait(s), persistent=True),
        on_buffers(lambda r, s: r[0].Test(s) or r[0].Wait(s)),
        on_buffers(lambda r, s: Request.Waitall(r, [s]), 2),
        on_buffers(lambda r, s: Request.Waitany(r, s)),
        on_buffers(lambda r, s: Request.Waitsome(r, [s])),
        on_objects(lambda r: r[0].wait(), [0]),
        on_objects(lambda r: r[0].test(), (True, [0])),
        on_objects(lambda r: Request.waitall(r), [[0], [1]], 2),
        on_objects(lambda r: Request.testall(r), (True, [[0], [1]]), 2),
        on_objects(lambda r: Request.waitany(r), (0, [0])),
        on_objects(lambda r: Request.testany(r), (0, True, [0])),
        on_objects(lambda r: Request.waitsome(r), ([0, 1], [[0], [1]]), 2),
        on_queued(lambda: comm.recv()),
        on_queued(lambda: comm.sendrecv(None, MPI.PROC_NULL)),
        on_queued(lambda: comm.irecv(), Request.wait),
        on_queued(lambda: comm.mprobe(), MPI.Message.recv),
        on_queued(lambda: comm.improbe(), MPI.Message.recv),
        on_message(lambda message: message.recv()),
        on_message(lambda message: message.irecv(), Request.wait),
        never_awaited,
        posted_early,
        cancelled,
    ]


class Lines:
    """Raises before the n-th line of the adapter."""

    def __init__(self, n):
        self.left = n

    def arm(self):
        sys.settrace(lambda frame, *_: self.trace if ADAPTER in frame.f_code.co_filename else None)

    def trace(self, frame, event, _):
        # `try:` runs no instruction, so no handler can run there, and nothing would catch it.
        if event == "line" and frame.f_code.co_code[frame.f_lasti] != NOP:
            self.left -= 1
            if self.left < 0:
                raise Error
        return self.trace


class Timer:
    def __init__(self, seconds):
        self.seconds = seconds

    def arm(self):
        signal.setitimer(signal.ITIMER_REAL, self.seconds)


def interrupt(*_):
    if is_armed:
        raise Error


def attempt(case, trigger):
    """Whether the call was interrupted."""
    global is_armed
    call, check = case()
    try:
        is_armed = True
        trigger.arm()
        got = call()
        is_armed = was_interrupted = False
    except Error:
        is_armed, was_interrupted = False, True
    sys.settrace(None)
    signal.setitimer(signal.ITIMER_REAL, 0)
    if was_interrupted:
        got = call()
    assert check(got) and not comm.Iprobe(), (CASES.index(case), vars(trigger), got)
    return was_interrupted


def duration(case):
    call, check = case()
    began = time.perf_counter()
    got = call()
    seconds = time.perf_counter() - began
    assert check(got)
    return seconds


CASES, is_armed, count = cases(), False, 0
if sys.argv[1] == "lines":
    for case in CASES:
        count += next(n for n in itertools.count() if not attempt(case, Lines(n)))
else:
    signal.signal(signal.SIGALRM, interrupt)
    choose = random.Random(0)
    for case in CASES:
        longest = 2 * min(duration(case) for _ in range(5))
        for _ in range(int(sys.argv[1])):
            count += attempt(case, Timer(choose.uniform(1e-6, longest + 2e-6)))
print(count)
