"""The script that each rank runs to time rankmesh, with its default settings."""

import sys

import rankmesh as rm
from rankmesh.cli.benchmark import loop

CALLS = {
    "barrier": "comm.barrier()",
    "all_reduce": "comm.all_reduce(x, out=out)",
    "broadcast": "comm.broadcast(x, out=x)",
    "all_gather": "comm.all_gather(x, out=out)",
    "reduce_scatter": "comm.reduce_scatter(x, out=out)",
    "all_to_all": "comm.all_to_all(x, out=out)",
    "send": "comm.send(x, {peer})",
    "recv": "comm.recv({peer}, out=out)",
}

if __name__ == "__main__":
    comm = rm.world()
    loop.run(loop.Library(comm, comm.rank, comm.size, CALLS), sys.argv[1])
