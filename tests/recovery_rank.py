"""A rank of soak_recovery.py: random checked calls, and recovery whenever one raises.

    recovery_rank.py repair|shrink SEED [RANK SIZE]

With a rank and a size it connects by itself. It ends once the file "stop" exists.
"""

import contextlib
import os
import random
import sys

import numpy as np

import rankmesh as rm
from rankmesh.gradients import GradientSync

LENGTHS = [1, 1, 100, 5_000, 70_000, 300_000]


def filled(rank, step, length):
    return np.arange(length) * (rank + 1) + step


def total(ranks, step, length):
    return sum(filled(rank, step, length) for rank in ranks)


def check(found, expected, what):
    if not np.array_equal(found, expected):
        print("wrong", what, flush=True)
        os._exit(99)


class Calls:
    def __init__(self, comm):
        self.comm = comm
        self.rows = comm.mesh(y=-1, x=2 if comm.size % 2 == 0 else 1)
        self.sync = GradientSync(comm, op="sum")
        self.window = None

    def all_reduce(self, step, length):
        comm = self.comm
        x = filled(comm.rank, step, length)
        check(comm.all_reduce(x, out=x), total(range(comm.size), step, length), "all_reduce")

    def from_pool(self, step, length):
        comm = self.comm
        x = comm.empty(length, np.int64)
        x[:] = filled(comm.rank, step, length)
        check(comm.all_reduce(x), total(range(comm.size), step, length), "pool")
        before = (comm.rank - 1) % comm.size
        request = comm.isend(x, (comm.rank + 1) % comm.size)
        check(comm.recv(before), filled(before, step, length), "message from the pool")
        request.wait()

    def along_axes(self, step, length):
        for name in "xy":
            axis = self.rows[name]
            found = axis.all_gather(filled(self.comm.group[self.comm.rank], step, length))
            check(found, np.concatenate([filled(r, step, length) for r in axis.group]), name)

    def messages(self, step, length):
        comm = self.comm
        distance = 1 + step % comm.size
        source, dest = comm.shift(distance, periodic=True)
        request = comm.isend(filled(comm.rank, step, length), dest)
        check(comm.recv(source), filled(source, step, length), "message")
        request.wait()

    def in_background(self, step, length):
        comm, root = self.comm.dup(), step % self.comm.size
        first = comm.broadcast(filled(comm.rank, step, length), root, async_op=True)
        second = self.comm.all_reduce(filled(comm.rank, step, length), async_op=True)
        check(second.wait(), total(range(comm.size), step, length), "async all_reduce")
        check(first.wait(), filled(root, step, length), "async broadcast")

    def gradients(self, step, _):
        found = self.sync.reduce({"w": filled(self.comm.rank, step, 3000).astype(float)})
        check(found["w"], total(range(self.comm.size), step, 3000), "gradients")

    def locked_count(self, step, _):
        if self.comm.engine != "shm":
            return
        window = self.window = self.window or self.comm.window(1000, np.int64)
        before = window.get(0, 0)
        window.fence()
        with window.lock(0):
            window.put(window.get(0, 0) + 1, 0, 0)
        window.fence()
        check(window.get(0, 0), before + self.comm.size, "window")
        window.fence()

    def flags(self, step, _):
        comm = self.comm
        print("agreed", comm._identity.hex()[:16], step, comm.agree(comm.rank != step % 11))


CALLS = [each for name, each in vars(Calls).items() if not name.startswith("_")]


def shared_bytes():
    with os.scandir("/proc/self/fd") as entries:
        return next(e.stat().st_blocks * 512 for e in entries if "memfd:rank" in os.readlink(e))


def touch_own_memory(comm):
    """A rank's pool and its channel to itself last as long as it does, and so are no leak."""
    comm.empty(max(LENGTHS), np.int64)[:] = 1
    for _ in range(600):
        comm.sendrecv(np.ones(128), dest=comm.rank, source=comm.rank)


def work(comm, seed):
    comm.agree(True)  # All have dropped the old communicator, and none has used the new one.
    if comm.rank == 0 and comm.engine == "shm":
        print("holding", shared_bytes(), flush=True)
    comm.agree(True)
    calls = Calls(comm)
    for step in range(sys.maxsize):
        rng = random.Random(f"{seed} {comm._identity} {step}")
        rng.choice(CALLS)(calls, step, rng.choice(LENGTHS))
        if step % 4 == 0 and comm.all_reduce(os.path.exists("stop"), "max"):
            return
        if step % 8 == 0 and comm.rank == 0:
            print("working", flush=True)


def main(how, seed, rank=None, size=None):
    comm = rm.world() if rank is None else rm.connect("store", int(rank), int(size))
    print("ready", comm.rank, os.getpid(), flush=True)
    with contextlib.suppress(rm.PeerError):
        touch_own_memory(comm)
    while True:
        try:
            work(comm, seed)
            if comm.agree(True):
                break
        except rm.PeerError:
            pass
        old, comm = comm._identity.hex()[:16], getattr(comm, how)()
        members = ",".join(map(str, comm.group))
        print(
            "regrouped", old, f"{comm._identity.hex()[:16]}/{members}/{comm.replaced}", flush=True
        )
    print("finished", comm.group[comm.rank], flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
