"""A user's program, which test_types.py both checks with mypy and runs."""

from typing import Any, assert_type

import numpy as np
from numpy.typing import NDArray

import rankmesh as rm
import rankmesh.array as ra
from rankmesh.gradients import GradientSync, TopK

Floats = NDArray[np.float32]


def collectives(comm: rm.Communicator, x: Floats) -> None:
    assert_type(comm.barrier(), None)
    assert_type(comm.all_reduce(x, "max", out=np.empty_like(x)), Floats)
    assert_type(comm.all_reduce(comm.rank), int)
    assert_type(comm.reduce(x, root=1), Floats | None)
    assert_type(comm.scan(x), Floats)
    assert_type(comm.scan(x, exclusive=True), Floats | None)
    assert_type(comm.reduce_scatter(x), Floats)
    assert_type(comm.broadcast(x if comm.rank == 0 else None), Floats)
    assert_type(comm.scatter(x if comm.rank == 0 else None), Floats)
    assert_type(comm.all_gather(x), Floats)
    assert_type(comm.all_gather(comm.rank), NDArray[Any])
    assert_type(comm.all_gather(x, return_counts=True), tuple[Floats, list[int]])
    assert_type(comm.gather(x), Floats | None)
    assert_type(comm.all_to_all(x, counts=[1, 3]), Floats)
    assert_type(comm.all_gather_object({"rank": comm.rank}), list[dict[str, int]])
    assert_type(comm.broadcast_object("text" if comm.rank == 0 else None), str)
    assert_type(comm.scatter_object(["a", "b"]), str)
    assert comm.all_reduce([1, 2]).tolist() == [2, 4]


def requests(comm: rm.Communicator, x: Floats) -> None:
    peer = 1 - comm.rank
    total = assert_type(comm.all_reduce(x, async_op=True), rm.Request[Floats])
    arrival = assert_type(comm.irecv(peer, out=np.empty_like(x)), rm.Request[Floats])
    sent = assert_type(comm.isend(x, peer), rm.Request[None])
    assert_type(rm.wait_all([total, arrival]), list[Floats])
    rm.wait_all([total, sent])
    comm.send(x, peer, tag=3)
    assert_type(comm.probe(rm.ANY), rm.Status | None)
    assert_type(comm.recv(out=x, return_status=True), tuple[Floats, rm.Status])
    assert_type(comm.sendrecv(x, dest=peer, source=peer), Floats)
    source, dest = comm.shift()
    assert_type(comm.sendrecv(x, dest=dest, source=source), Floats | None)


def deriving(comm: rm.Communicator, x: Floats) -> None:
    mesh = assert_type(comm.mesh(dp=-1, tp=2), rm.Mesh)
    assert_type(mesh["tp"], rm.Communicator)
    assert_type(mesh.layout.group("tp", comm.rank), rm.Group)
    assert_type(comm.split(comm.rank % 2), rm.Communicator | None)
    grid = comm.cartesian([2])
    assert grid
    assert_type(grid.neighbor_all_gather(x), list[Floats | None])


def sharded(comm: rm.Communicator, x: Floats) -> None:
    a = assert_type(ra.shard(x, over=comm, ghost=1), ra.ShardedArray)
    assert_type((2 * a + a[::-1]).redistribute(None), ra.ShardedArray)
    assert_type(a.gather(), NDArray[Any])
    assert_type(a.sum(), np.number[Any])
    assert_type((a > 0).any(), np.bool)
    assert_type(a.update_ghosts(async_op=True).wait(), None)
    sync = GradientSync(comm, compression=TopK(0.5))
    assert_type(sync.reduce({"weight": x}), dict[str, Floats])


def main(comm: rm.Communicator) -> int:
    for part in (collectives, requests, deriving, sharded):
        part(comm, np.ones(4, np.float32))
    return comm.rank


assert assert_type(rm.launch(main, 2), list[int]) == [0, 1]
assert_type(rm.world(), rm.Communicator)
