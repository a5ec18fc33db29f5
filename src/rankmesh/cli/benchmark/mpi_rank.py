"""The script that each rank runs to time an MPI, through mpi4py. It needs no rankmesh installed."""

import runpy
import sys
from pathlib import Path

loop = runpy.run_path(str(Path(__file__).with_name("loop.py")))

CALLS = {
    "barrier": "comm.Barrier()",
    "all_reduce": "comm.Allreduce(x, out)",
    "broadcast": "comm.Bcast(x)",
    "all_gather": "comm.Allgather(x, out)",
    "reduce_scatter": "comm.Reduce_scatter_block(x, out)",
    "all_to_all": "comm.Alltoall(x, out)",
    "send": "comm.Send(x, {peer})",
    "recv": "comm.Recv(out, {peer})",
}

if __name__ == "__main__":
    from mpi4py import MPI

    comm = MPI.COMM_WORLD
    loop["run"](loop["Library"](comm, comm.rank, comm.size, CALLS), sys.argv[1])
