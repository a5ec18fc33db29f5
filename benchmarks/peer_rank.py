"""The script that each rank runs to time another library: `peer_rank.py mpi|gloo DIRECTORY`."""

import runpy
import sys
from pathlib import Path

# By path, because rankmesh is not installed in the peers' environments.
loop = runpy.run_path(str(Path(__file__).parents[1] / "src/rankmesh/cli/benchmark/loop.py"))

MPI_CALLS = {
    "barrier": "comm.Barrier()",
    "all_reduce": "comm.Allreduce(x, out)",
    "broadcast": "comm.Bcast(x)",
    "all_gather": "comm.Allgather(x, out)",
    "reduce_scatter": "comm.Reduce_scatter_block(x, out)",
    "all_to_all": "comm.Alltoall(x, out)",
    "send": "comm.Send(x, {peer})",
    "recv": "comm.Recv(out, {peer})",
}
GLOO_CALLS = {
    "barrier": "comm.barrier()",
    "all_reduce": "comm.all_reduce(x)",
    "broadcast": "comm.broadcast(x, 0)",
    "all_gather": "comm.all_gather_single(out, x)",
    "reduce_scatter": "comm.reduce_scatter_single(out, x)",
    "all_to_all": "comm.all_to_all_single(out, x)",
    "send": "comm.send(x, {peer})",
    "recv": "comm.recv(out, {peer})",
}
GLOO_IN_PLACE = ("broadcast", "all_reduce")  # torch has no all_reduce into another tensor.


def time_mpi(directory: str) -> None:
    from mpi4py import MPI

    comm = MPI.COMM_WORLD
    loop["run"](loop["Library"](comm, comm.rank, comm.size, MPI_CALLS), directory)


def time_gloo(directory: str) -> None:
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    loop["run"](
        loop["Library"](dist, rank, size, GLOO_CALLS, GLOO_IN_PLACE, torch.from_numpy), directory
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    {"mpi": time_mpi, "gloo": time_gloo}[sys.argv[1]](sys.argv[2])
