"""Run on 4 ranks by test_to_mpi4py.py. Prints the engine, once every check has passed."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from mpi4py import MPI as REAL

import rankmesh as rm
from rankmesh import MPI

world = rm.world()


def check(comm, members, kind=REAL.Intracomm):
    real = comm.to_mpi4py()
    assert type(real) is kind and (real.rank, real.size) == (comm.rank, comm.size)
    assert real.group.Translate_ranks(None, REAL.COMM_WORLD.group) == list(members)
    assert real.allgather(world.rank) == list(members) or kind is REAL.Intercomm
    return real


def check_ranks():
    assert check(world, range(4)).name == world.name
    assert check(world.split(0, -world.rank), [3, 2, 1, 0]) != world.to_mpi4py()
    if part := world.subgroup([3, 0, 2]):  # Rank 1 takes no part.
        check(part, [3, 0, 2])
    mesh = world.mesh(y=2, x=2)
    check(mesh["x"], [[0, 1], [2, 3]][world.rank // 2])
    check(mesh["y"], [[0, 2], [1, 3]][world.rank % 2])
    check(host := world.split_by_host(), host.group)

    original = REAL.COMM_WORLD.Split(0, -world.rank)
    adopted = rm.from_mpi4py(original)
    original.Free()
    if part := adopted.subgroup([0, 2]):
        check(part, [3, 1])


def check_topologies():
    grid = world.split(0, -world.rank).cartesian([2, 2], [True, False])
    assert check(grid, [3, 2, 1, 0], REAL.Cartcomm).Get_topo() == ([2, 2], [1, 0], [*grid.coords])
    star = world.graph([[1, 2, 3], [0], [0], [0]])
    assert check(star, range(4), REAL.Graphcomm).neighbors == star.sources
    before, after = world.shift(periodic=True)
    ring = check(world.dist_graph([before], [after]), range(4), REAL.Distgraphcomm)
    assert ring.neighbor_allgather(world.rank) == [before]
    own, others = ([2], [0, 1, 3])[:: 1 if world.rank == 2 else -1]
    sides = check(world.intercomm(world.rank == 2), own, REAL.Intercomm)
    assert sides.allgather(world.rank) == others


def check_adapter():
    comm = MPI.COMM_WORLD
    check(comm, range(4))
    own, others = ([2, 0], [3, 1])[:: -1 if comm.rank % 2 else 1]
    check(half := comm.Split(comm.rank % 2, -comm.rank), own)
    sides = check(half.Create_intercomm(0, comm, others[0]), own, REAL.Intercomm)
    assert sides.allgather(world.rank) == others
    grid = comm.Create_cart([2, 2], [False, True])
    assert check(grid, range(4), REAL.Cartcomm).Get_topo() == grid.Get_topo()
    check(grid.Sub([True, False]), sorted(own), REAL.Cartcomm)
    star = comm.Create_graph([3, 4, 5, 6], [1, 2, 3, 0, 0, 0])
    assert check(star, range(4), REAL.Graphcomm).Get_topo() == star.Get_topo()
    ring = comm.Create_dist_graph_adjacent([(comm.rank - 1) % 4], [(comm.rank + 1) % 4], [5], [5])
    real = check(ring, range(4), REAL.Distgraphcomm)
    assert real.Get_dist_neighbors() == ring.Get_dist_neighbors()


def check_lifetime():
    comm = world.dup()
    real = comm.to_mpi4py()
    assert world.rank or comm.to_mpi4py() is real  # Only one rank calls it again.
    REAL.Intracomm(real).Free()
    again = check(comm, range(4))
    assert again is not real
    comm.free()
    assert again.allreduce(1) == 4
    with pytest.raises(ValueError, match="has been freed"):
        comm.to_mpi4py()


def check_threads():
    comms = [world.dup() for _ in range(3)]
    order = comms[:: -1 if world.rank % 2 else 1]
    with ThreadPoolExecutor(6) as pool:
        made = list(pool.map(rm.Communicator.to_mpi4py, order * 2))
    assert len(set(map(id, made))) == 3
    for comm in comms:
        check(comm, range(4))


def check_mistakes():
    comm = world.dup()
    with pytest.raises(rm.MismatchError, match=r"to_mpi4py\(\) +\S*exported.py:\d+"):
        comm.barrier() if world.rank else comm.to_mpi4py()
    comm = world.dup()
    if world.rank == 0:
        with pytest.raises(rm.PeerError, match="to_mpi4py"):
            comm.to_mpi4py()
    comm.free()


for step in check_ranks, check_topologies, check_adapter, check_lifetime, check_threads:
    step()
check_mistakes()
world.barrier()
if world.rank == 0:
    print(world.engine)
