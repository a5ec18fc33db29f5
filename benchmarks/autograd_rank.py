"""Each rank's part in timing differentiable collectives: `autograd_rank.py ROUNDS`."""

import sys
import time
import warnings
from collections.abc import Callable
from itertools import pairwise
from statistics import median

import torch
import torch.distributed as dist
from comparison import print_markdown
from torch.distributed.nn import functional

import rankmesh as rm
from rankmesh import autograd as ag
from rankmesh.cli.benchmark.report import machine

# The float32 elements of each rank's piece, and the calls in a round.
SIZES = {16: 40, 2**10: 40, 2**17: 10}

Function = Callable[[torch.Tensor], torch.Tensor]


def contenders(comm: rm.Communicator) -> dict[str, tuple[Function, Function]]:
    """Ours and Gloo's, for an `x` that has a row for each rank."""
    return {
        "all_reduce": (lambda x: ag.all_reduce(x, comm), functional.all_reduce),
        "all_gather": (
            lambda x: ag.all_gather(x, comm),
            lambda x: torch.cat(functional.all_gather(x)),
        ),
        "reduce_scatter": (
            lambda x: ag.reduce_scatter(x, comm),
            lambda x: functional.reduce_scatter(torch.empty_like(x[:1]), list(x.split(1))),
        ),
        "all_to_all": (
            lambda x: ag.all_to_all(x, comm),
            lambda x: functional.all_to_all_single(torch.empty_like(x), x),
        ),
        "broadcast": (lambda x: ag.broadcast(x, comm), lambda x: functional.broadcast(x, 0)),
    }


def seconds_per_call(
    comm: rm.Communicator, function: Function, x: torch.Tensor, gradient: torch.Tensor, calls: int
) -> float:
    """The median on the slowest rank. A mean would count the times that a rank lost its core."""
    comm.barrier()
    marks = [time.perf_counter()]
    for _ in range(calls):
        torch.autograd.grad(function(x), x, gradient)
        marks.append(time.perf_counter())
    return comm.all_reduce(median(end - start for start, end in pairwise(marks)), "max")


def main(rounds: int) -> None:
    warnings.simplefilter("ignore", FutureWarning)  # torch.distributed.nn is deprecated.
    dist.init_process_group("gloo")
    comm, rows = rm.world(), []
    for length, calls in SIZES.items():
        x = torch.full((comm.size, length), comm.rank + 1.0, requires_grad=True)
        for name, pair in contenders(comm).items():
            ys = [function(x) for function in pair]
            gradient = torch.ones_like(ys[0])
            torch.testing.assert_close(*[(y, torch.autograd.grad(y, x, gradient)) for y in ys])
            times = [
                [seconds_per_call(comm, function, x, gradient, calls) for function in pair]
                for _ in range(rounds + 1)
            ]
            ours, theirs = (median(each) * 1e6 for each in zip(*times[1:], strict=True))
            rows.append(
                [name, str(x.nbytes), f"{ours:.0f}", f"{theirs:.0f}", f"{theirs / ours:.1f}x"]
            )
    if comm.rank == 0:
        title = f"Median microseconds, {comm.size} ranks on {machine()}, engine {comm.engine}."
        print_markdown(title, ["Operation", "Bytes of x", "rankmesh", "Gloo", "Speedup"], rows)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]))
