"""How the CPU time grows with the number of pending messages, and of the pool's pieces.

    rankmesh run -n 2 benchmarks/scaling.py [COUNT [CASE ...]]

Each case runs with COUNT (4,000) and with ten times as many, and the median of three runs is shown.
Any launcher and engine will do.
"""

import random
import sys
import time

import numpy as np

import rankmesh as rm

X = np.zeros(1)


def shuffled(count):
    return random.Random(0).sample(range(count), count)


def receive_early_messages(comm, tags, source=0, x=X):
    sends = [comm.isend(x, 1, tag) for tag in range(len(tags))] if comm.rank == 0 else []
    if comm.rank == 0:
        comm.send(X, 1, len(tags))
    else:
        for tag in [len(tags), *tags]:
            comm.recv(source, tag)
    rm.wait_all(sends)


def send_to_posted_receives(comm, tags, source=0):
    receives = [comm.irecv(source, tag) for tag in range(len(tags))] if comm.rank == 1 else []
    comm.barrier()
    for tag in tags if comm.rank == 0 else []:
        comm.send(X, 1, tag)
    rm.wait_all(receives)


def messages_in_order(comm, count):
    receive_early_messages(comm, range(count))


def messages_reversed(comm, count):
    receive_early_messages(comm, range(count)[::-1])


def messages_shuffled_from_any(comm, count):
    receive_early_messages(comm, shuffled(count), rm.ANY)


def offers_reversed(comm, count):
    """Far more than `unexpected_bytes`, so most wait at their sender."""
    receive_early_messages(comm, range(count)[::-1], x=comm.empty(2**15, np.uint8))


def receives_reversed(comm, count):
    send_to_posted_receives(comm, range(count)[::-1])


def receives_shuffled_from_any(comm, count):
    send_to_posted_receives(comm, shuffled(count), rm.ANY)


def receives_cancelled(comm, count):
    for request in [comm.irecv(1 - comm.rank, tag) for tag in range(count)][::-1]:
        request.cancel()


def receives_polled(comm, count):
    receives = [comm.irecv(1 - comm.rank, tag) for tag in range(count)]
    for request in receives:
        request.done()
    for request in receives:
        request.cancel()


def communicators_freed(comm, count):
    """Each with a message that nobody receives."""
    parts = [comm.subgroup([comm.rank]) for _ in range(count)]
    for part in parts:
        part.send(X, 0)
    while parts:
        parts.pop().free()
        comm.send(X, comm.rank)
        comm.recv(comm.rank)


def pool_fragmented(comm, count):
    kept = [comm.empty(8) for _ in range(2 * count)][::2]
    kept += [comm.empty(16) for _ in range(count)]


CASES = [
    messages_in_order,
    messages_reversed,
    messages_shuffled_from_any,
    offers_reversed,
    receives_reversed,
    receives_shuffled_from_any,
    receives_cancelled,
    receives_polled,
    communicators_freed,
    pool_fragmented,
]


def cpu_seconds(comm, case, count):
    """Of both ranks together."""
    comm.barrier()
    start = time.process_time()
    case(comm, count)
    spent = time.process_time() - start
    return float(comm.all_reduce(spent))


if __name__ == "__main__":
    world = rm.init(unexpected_bytes="64MiB")
    few = int(sys.argv[1]) if sys.argv[1:] else 4000
    lines = [f"| CPU ms on {world.engine} | {few} | {10 * few} | Ratio |", "|---|--:|--:|--:|"]
    for each in CASES:
        if each.__name__ in sys.argv[2:] or not sys.argv[2:]:
            small, large = (
                sorted(cpu_seconds(world, each, count) for _ in range(3))[1]
                for count in (few, 10 * few)
            )
            cells = f"{1e3 * small:.0f} | {1e3 * large:.0f} | {large / small:.1f}"
            lines.append(f"| {each.__name__} | {cells} |")
            while world.rank == 0 and lines:
                print(lines.pop(0), flush=True)
