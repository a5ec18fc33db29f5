"""Each rank's part in gradients.py: `gradients_rank.py small|large ROUNDS FILE`.

The contenders live in the same processes and take turns. Rank 0 writes JSON to the file.
"""

import json
import sys
import time
from collections.abc import Callable, Mapping
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import hosts
import numpy as np
from numpy.typing import NDArray

import rankmesh as rm
from rankmesh.gradients import GradientSync, RandomK, TopK

SMALL_COUNT, SMALL_LENGTHS = 500, (64, 256, 4096)
LARGE_COUNT, LARGE_SHAPE = 16, (512, 512)
SMALL_STEPS_PER_TURN = 3
COMPRESSIONS: dict[str, Any] = {
    "None": None,
    '"float16"': "float16",
    '"bfloat16"': "bfloat16",
    '"int8"': "int8",
    "TopK(0.01)": TopK(0.01),
    "RandomK(0.1)": RandomK(0.1),
}

Gradients = list[NDArray[np.float32]]


def make_gradients(comm: rm.Communicator, count: int, shape: tuple[int, ...]) -> Gradients:
    rng = np.random.default_rng(comm.rank)
    return [rng.standard_normal(shape, np.float32) for _ in range(count)]


def contest(
    comm: rm.Communicator, steps: Mapping[str, Callable[[], object]], rounds: int, repeats: int
) -> dict[str, list[float]]:
    """Every contender's milliseconds a step in each round, on the slowest rank."""
    turns = list(steps.items())
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _, step in turns * 2:  # The first step makes the buckets, and the second touches them all.
        step()
    for _ in range(rounds):
        for name, step in turns:
            comm.barrier()
            began = time.perf_counter()
            for _ in range(repeats):
                step()
            times[name].append(comm.all_reduce(time.perf_counter() - began, "max") / repeats * 1e3)
        turns.append(turns.pop(0))  # Each in turn goes first.
    return times


def small(comm: rm.Communicator, rounds: int) -> list[dict[str, Any]]:
    """Both ops, since a single call's cost may depend on which."""

    def one_by_one(grads: Gradients, op: str) -> Gradients:
        return [comm.all_reduce(grad, op) for grad in grads]

    records = []
    for op, length in product(("mean", "sum"), SMALL_LENGTHS):
        grads, sync = make_gradients(comm, SMALL_COUNT, (length,)), GradientSync(comm, op=op)
        alone, together = partial(one_by_one, grads, op), partial(sync.reduce, grads)
        steps = {"one by one": alone, "bucketed": together}
        times = contest(comm, steps, rounds, SMALL_STEPS_PER_TURN)
        np.testing.assert_array_equal(together(), alone())
        records.append({"op": op, "count": len(grads), "bytes": 4 * length, "rounds_ms": times})
    return records


def large(comm: rm.Communicator, rounds: int) -> list[dict[str, Any]]:
    grads = make_gradients(comm, LARGE_COUNT, LARGE_SHAPE)
    syncs = {name: GradientSync(comm, compression=each) for name, each in COMPRESSIONS.items()}
    steps = {name: partial(sync.reduce, grads) for name, sync in syncs.items()}
    times = contest(comm, steps, rounds, 1)
    records = []
    for name, sync in syncs.items():
        comm.barrier()
        sent, crossed = sync.bytes_sent, link_bytes(comm)
        comm.barrier()
        sync.reduce(grads)
        comm.barrier()
        counts = {"sent": sync.bytes_sent - sent, "link": link_bytes(comm) - crossed}
        records.append({"compression": name, "rounds_ms": times[name], **counts})
    return records


def link_bytes(comm: rm.Communicator) -> int:
    return 0 if comm.engine == "shm" else hosts.traffic().total


def main(part: str, rounds: str, path: str) -> None:
    comm = rm.world()
    records = {"small": small, "large": large}[part](comm, int(rounds))
    if comm.rank == 0:
        Path(path).write_text(json.dumps([{"engine": comm.engine} | each for each in records]))


if __name__ == "__main__":
    main(*sys.argv[1:])
