"""A seeded random mix of operations, sizes, communicators, asynchronous calls and delays.

    rankmesh run -n 3 tests/soak.py OPERATIONS [SEED]

All ranks draw the same plan, and check each result against what NumPy gives for everyone's input.
How a rank makes each call, and when it dawdles or collects its requests, is its own choice.
"""

import os
import random
import re
import sys
import time
from pathlib import Path

import numpy as np
import oracle

import rankmesh as rm

LONGEST = 200_000
MOST_PENDING = 12
ALLOWED_GROWTH = 8 * 2**20


class Soak:
    def __init__(self, world, seed):
        self.world = world
        self.plan = random.Random(seed)
        self.own = random.Random(f"{seed} {world.rank}")
        self.table = np.random.default_rng(seed).integers(2**40, size=(world.size, 2 * LONGEST))
        self.pooled = world.empty(2 * LONGEST, int)
        self.pooled[:] = self.table[world.rank]
        self.teams = [(list(range(world.size)), world)] * 6
        self.pending = []
        weights = {
            self.all_reduce: 20,
            self.broadcast: 10,
            self.all_gather: 10,
            self.reduce_scatter: 8,
            self.all_to_all: 8,
            self.scan: 3,
            self.barrier: 10,
            self.ring: 25,
            self.objects: 1,
            self.mistake: 0.2,
            self.anything: 0.3,
        }
        self.actions = [each for each, weight in weights.items() for _ in range(int(10 * weight))]

    def step(self, index):
        plan = self.plan
        if plan.random() < 0.002:
            self.replace_a_team()
        members, comm = plan.choice(self.teams)
        action, draw = plan.choice(self.actions), plan.getrandbits(30)
        longest = plan.choices([8, 600, 12_000, LONGEST], [600, 380, 18, 2])[0]
        start = plan.randrange(LONGEST)
        window = slice(start, start + plan.randrange(longest))
        if comm is not None:
            x = self.own.choice([self.pooled, self.table[self.world.rank]])[window]
            action(comm, x, self.table[members, window], draw, index)
        if self.own.random() < 0.0005:
            time.sleep(self.own.choice([0.0001, 0.001, 0.004]))
        while self.pending and (len(self.pending) > MOST_PENDING or self.own.random() < 0.2):
            self.pending.pop(self.own.randrange(len(self.pending)))()

    def replace_a_team(self):
        plan, world = self.plan, self.world
        members = plan.sample(range(world.size), plan.randint(1, world.size))
        if plan.random() < 0.5:
            comm = world.subgroup(members)
        elif world.rank in members:
            comm = world.split(0, members.index(world.rank))
        else:
            comm = world.split(None)
        # The old one is dropped, perhaps with requests still pending.
        self.teams[plan.randrange(1, len(self.teams))] = members, comm

    def call(self, method, expected, index, *args, **keywords):
        def check(result):
            if not np.array_equal(result, expected):
                raise AssertionError(f"wrong value from {method.__name__} at operation {index}")

        if expected is not None and self.own.random() < 0.5:
            keywords["out"] = np.empty_like(expected)
        if self.own.random() < 0.8:
            return check(method(*args, **keywords))
        if method.__name__ == "recv":
            request = method.__self__.irecv(*args, **keywords)
        else:
            request = method(*args, async_op=True, **keywords)
        self.pending.append(lambda: check(request.wait()))

    def all_reduce(self, comm, x, rows, draw, index):
        op = ["sum", "max", "xor"][draw % 3]
        self.call(comm.all_reduce, oracle.UFUNCS[op].reduce(rows), index, x, op)

    def broadcast(self, comm, x, rows, draw, index):
        self.call(comm.broadcast, rows[draw % comm.size], index, x, draw % comm.size)

    def all_gather(self, comm, x, rows, draw, index):
        uneven = [row[rank * (draw % 3) :] for rank, row in enumerate(rows)]
        self.call(comm.all_gather, np.concatenate(uneven), index, x[comm.rank * (draw % 3) :])

    def reduce_scatter(self, comm, x, rows, draw, index):
        self.call(comm.reduce_scatter, own_columns(comm, rows).sum(0), index, x)

    def all_to_all(self, comm, x, rows, draw, index):
        self.call(comm.all_to_all, own_columns(comm, rows).flatten(), index, x)

    def scan(self, comm, x, rows, draw, index):
        self.call(comm.scan, rows[: comm.rank + 1].sum(0), index, x)

    def barrier(self, comm, x, rows, draw, index):
        self.call(comm.barrier, None, index)

    def ring(self, comm, x, rows, draw, index):
        source, dest = comm.shift(draw, periodic=True)
        if self.own.random() < 0.8:
            comm.send(x, dest, index)
        else:
            self.pending.append(comm.isend(x, dest, index).wait)
        selector = self.own.choice([(source, index), (source, rm.ANY), (rm.ANY, index)])
        self.call(comm.recv, rows[source], index, *selector)

    def objects(self, comm, x, rows, draw, index):
        gathered = comm.all_gather_object((index, x[:50].tolist()))
        assert gathered == [(index, row[:50].tolist()) for row in rows], "wrong value"

    def mistake(self, comm, x, rows, draw, index):
        try:
            comm.all_reduce(x, "min" if comm.rank == draw % comm.size else "sum")
        except rm.MismatchError:
            return
        assert comm.size == 1, "wrong value: a mismatch went unnoticed"

    def anything(self, comm, x, rows, draw, index):
        rng = np.random.default_rng(draw)
        name = oracle.pick(rng, oracle.MOVES + oracle.REDUCTIONS)
        case = oracle.draw_case(rng, name, comm.size, len(x))
        self.pending.append(oracle.start_case(comm, case, np.random.default_rng([draw, comm.rank])))

    def memory(self):
        """Private and shared bytes, once nothing is under way."""
        while self.pending:
            self.pending.pop()()
        self.world.barrier()
        private = re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1]
        shared = os.fstat(self.world._engine.job.segment.fd).st_blocks * 512
        return self.world.all_reduce(np.array([int(private) * 1024, shared]), "max")


def own_columns(comm, rows):
    piece = rm.partition(rows.shape[1], comm.size)[comm.rank]
    return rows[:, piece.start : piece.stop]


def main(operations, seed=0):
    world = rm.world()
    soak, samples, started = Soak(world, seed), [], time.monotonic()
    print(f"rank {world.rank} is process {os.getpid()}")
    for index in range(operations):
        soak.step(index)
        if (index + 1) % (operations // 20) == 0:
            samples.append(soak.memory())
    # The level depends on which communicators are alive, so compare the troughs of two stretches.
    early, late = np.min(samples[5:10], axis=0), np.min(samples[15:], axis=0)
    if world.rank == 0:
        print(
            f"{operations} operations on {world.size} ranks in {time.monotonic() - started:.0f} s; "
            f"private and shared MiB went from {(early / 2**20).round(1)} "
            f"to {(late / 2**20).round(1)}"
        )
    if operations >= 500_000:  # A shorter run is still touching its buffers for the first time.
        assert (late - early < ALLOWED_GROWTH).all(), "memory grew"


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
