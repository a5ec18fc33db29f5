"""The script that each rank runs to time another interface: `peer_rank.py NAME DIRECTORY`.

NAME is "mpi" for mpi4py, or a backend of torch.distributed.
"""

import runpy
import sys
from pathlib import Path

# By path, because rankmesh is not installed in the peers' environments.
_mpi_rank = runpy.run_path(
    str(Path(__file__).parents[1] / "src/rankmesh/cli/benchmark/mpi_rank.py")
)
loop, MPI_CALLS = _mpi_rank["loop"], _mpi_rank["CALLS"]

TORCH_CALLS = {
    "barrier": "comm.barrier()",
    "all_reduce": "comm.all_reduce(x)",
    "broadcast": "comm.broadcast(x, 0)",
    "all_gather": "comm.all_gather_single(out, x)",
    "reduce_scatter": "comm.reduce_scatter_single(out, x)",
    "all_to_all": "comm.all_to_all_single(out, x)",
    "send": "comm.send(x, {peer})",
    "recv": "comm.recv(out, {peer})",
}
TORCH_IN_PLACE = ("broadcast", "all_reduce")  # torch has no all_reduce into another tensor.


def time_mpi(directory: str) -> None:
    from mpi4py import MPI

    comm = MPI.COMM_WORLD
    loop["run"](loop["Library"](comm, comm.rank, comm.size, MPI_CALLS), directory)


def time_torch(backend: str, directory: str) -> None:
    import torch
    import torch.distributed as dist

    if backend == "rankmesh":
        import rankmesh.torch  # noqa: F401
    dist.init_process_group(backend)
    rank, size = dist.get_rank(), dist.get_world_size()
    loop["run"](
        loop["Library"](dist, rank, size, TORCH_CALLS, TORCH_IN_PLACE, torch.from_numpy), directory
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    if sys.argv[1] == "mpi":
        time_mpi(sys.argv[2])
    else:
        time_torch(*sys.argv[1:])
