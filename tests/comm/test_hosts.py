"""What depends on where the ranks are."""

import time
from itertools import combinations

import numpy as np
import pytest
from comparing import assert_same

import rankmesh as rm

pytestmark = pytest.mark.hosts_matter


def ranks_beside(comm, configuration):
    hosts = configuration.hosts
    return [rank for rank in range(comm.size) if hosts[rank] == hosts[comm.rank]]


def of(rank):
    return np.arange(50_000) << rank


@pytest.mark.ranks(3, 4, 8)
def test_split_by_host(comm, configuration):
    local, beside = comm.split_by_host(), ranks_beside(comm, configuration)
    assert (list(local.group), local.rank) == (beside, beside.index(comm.rank))
    assert local.engine == local.dup().engine == configuration.engine_among(beside)
    assert_same(local.all_reduce(of(comm.rank)), sum(map(of, beside)))


@pytest.mark.ranks(3, 4, 5)
def test_every_subgroup_has_the_engine_that_its_hosts_call_for(comm, configuration):
    for size in range(1, comm.size + 1):
        for ranks in combinations(reversed(range(comm.size)), size):
            if part := comm.subgroup(ranks):
                assert part.engine == configuration.engine_among(ranks)
                assert_same(part.all_reduce(of(comm.rank)), sum(map(of, ranks)))
                assert part.all_gather(comm.rank).tolist() == list(ranks)


@pytest.mark.ranks(4)
def test_every_way_of_deriving_picks_the_engine_by_hosts(comm, configuration):
    mesh, grid = comm.mesh(dp=2, tp=2), comm.cartesian((2, 2))
    merged = comm.intercomm(comm.rank == 1).merge()
    for part in (mesh["dp"], mesh["tp"], grid, grid.sub([0]), comm.split(comm.rank % 2), merged):
        assert part.engine == configuration.engine_among(part.group), part
        assert part.all_gather(comm.rank).tolist() == list(part.group)


@pytest.mark.ranks(3, 5)
def test_a_host_works_on_while_the_others_make_no_call(comm, configuration, tmp_path):
    local, beside = comm.split_by_host(), ranks_beside(comm, configuration)
    if 0 in beside:
        source, dest = local.shift(periodic=True)
        assert_same(local.sendrecv(of(comm.rank), dest=dest, source=source), of(beside[source]))
        assert_same(local.dup().all_reduce(of(comm.rank)), sum(map(of, beside)))
        (tmp_path / "done").touch()
    while not (tmp_path / "done").exists():
        time.sleep(0.01)
    assert comm.all_reduce(1) == comm.size


@pytest.mark.ranks(3)
def test_a_deadlock_within_a_host_is_reported(comm, configuration, tmp_path):
    pair = comm.subgroup([0, configuration.hosts.index(configuration.hosts[0], 1)])
    if pair:
        with pytest.raises(rm.DeadlockError, match=r"recv\(source=1"):
            pair.recv(1 - pair.rank)
        (tmp_path / str(pair.rank)).touch()
    # Neither lets go before both have their verdict.
    while len(list(tmp_path.iterdir())) < 2:
        time.sleep(0.01)


@pytest.mark.ranks(3)
def test_waiting_for_a_slow_rank_anywhere_is_no_deadlock(comm):
    if comm.rank == 1:
        time.sleep(0.5)
        comm.send(5, 0)
    elif comm.rank == 0:
        comm.send(comm.recv() + 1, 2)
    else:
        assert comm.recv(0) == 6
    comm.barrier()


@pytest.mark.only_on("mpi", "gloo", "shm+mpi", "shm+gloo", reason="shm can spawn")
@pytest.mark.ranks(3)
def test_spawn_is_refused(comm):
    with pytest.raises(rm.UnsupportedError, match="spawn") as caught:
        rm.spawn(print, 1, comm=comm)
    assert comm.engine in str(caught.value)
    assert comm.all_reduce(comm.rank) == 3
