"""Time calls on trees against a call on one number, and against a call for each leaf.

rankmesh run -n 2 benchmarks/trees.py
"""

from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import numpy as np
from gradients_rank import contest

import rankmesh as rm
from rankmesh.gradients import GradientSync

comm = rm.world()
METRICS = {"loss": 0.25, "accuracy": 0.5, "tokens": 4096, "norm": np.float32(1.5)}


def each_leaf(call: Callable[[Any], Any], tree: dict[Any, Any]) -> dict[Any, Any]:
    return {key: call(leaf) for key, leaf in tree.items()}


def show(title: str, steps: dict[str, Callable[[], object]], repeats: int) -> None:
    times = contest(comm, steps, 21, repeats)
    if comm.rank == 0:
        print(
            title, *(f"{name} {median(each) * 1e3:,.1f}" for name, each in times.items()), sep=" | "
        )


for call in (comm.all_reduce, comm.broadcast):
    steps = {"one number": partial(call, 0.5), "leaf by leaf": partial(each_leaf, call, METRICS)}
    show(
        f"{call.__name__} of 4 metrics, microseconds", steps | {"tree": partial(call, METRICS)}, 500
    )
for count, length in [(500, 64), (500, 256), (500, 1024), (500, 4096), (50, 2**16), (8, 2**21)]:
    tree = {f"layer {index}": np.ones(length, np.float32) for index in range(count)}
    steps = {
        "leaf by leaf": partial(each_leaf, comm.all_reduce, tree),
        "tree": partial(comm.all_reduce, tree),
        "GradientSync": partial(GradientSync(comm, op="sum").reduce, tree),
    }
    show(f"{count} x {4 * length:,} bytes, microseconds", steps, 2)
