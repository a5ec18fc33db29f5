import numpy as np
import pytest

import rankmesh as rm

FIRST, SECOND = [1, 4], [0, 2, 3]


def facing(comm):
    return comm.intercomm(comm.rank in FIRST)


@pytest.mark.ranks(5)
def test_peers_are_remote_ranks(comm):
    inter = facing(comm)
    local, remote = (FIRST, SECOND) if comm.rank in FIRST else (SECOND, FIRST)
    assert (inter.rank, inter.size) == (local.index(comm.rank), len(local))
    assert (list(inter.group), list(inter.remote_group)) == (local, remote)
    assert inter.remote_size == len(remote)
    for dest in range(inter.remote_size):
        inter.send(np.full(50_000, comm.rank), dest, tag=1)
        inter.send_object((comm.rank, dest), dest, tag=2)
    for source in range(inter.remote_size):
        assert inter.probe(source, 2).source == source
        assert inter.recv_object(source, 2) == (remote[source], inter.rank)
        x, status = inter.recv(tag=1, return_status=True)
        assert x[-1] == remote[status.source]
    inter.barrier()


@pytest.mark.ranks(5)
def test_merge_orders_the_sides(comm):
    inter, is_first = facing(comm), comm.rank in FIRST
    for high, expected in [
        (False, FIRST + SECOND),
        (True, FIRST + SECOND),
        (is_first, SECOND + FIRST),
        (not is_first, FIRST + SECOND),
    ]:
        assert inter.merge(high).all_gather(comm.rank).tolist() == expected


@pytest.mark.ranks(2)
def test_dups_and_repeated_merges_have_separate_traffic(comm):
    inter = comm.intercomm(comm.rank == 0)
    channels = [(inter, 0), (inter.dup(), 0)] + [(inter.merge(), 1 - comm.rank) for _ in range(2)]
    for index, (each, peer) in enumerate(channels):
        each.send(index, peer)
    assert [each.recv() for each, _ in reversed(channels)] == [3, 2, 1, 0]


@pytest.mark.ranks(5)
def test_mistakes(comm):
    with pytest.raises(ValueError, match="each side needs at least one"):
        comm.intercomm(True)
    inter = facing(comm)
    with pytest.raises(ValueError, match=f"dest must be a rank from 0 to {inter.remote_size - 1}"):
        inter.send(1, inter.remote_size)
    with pytest.raises(rm.MismatchError, match=r"one side(.|\n)*merge\(high=True\)"):
        inter.merge(high=comm.rank == 2)
    for call in (lambda: inter.all_reduce(np.ones(1)), lambda: inter.split(0), inter.split_by_host):
        with pytest.raises(rm.UnsupportedError, match=r"merge\(\)"):
            call()
    with pytest.raises(rm.TimeoutError, match=r"recv\(source=1\)"):
        inter.irecv(1).wait(0)
    inter.barrier()


@pytest.mark.ranks(3)
def test_a_wildcard_waits_only_for_the_remote_side(comm):
    with comm.intercomm(comm.rank < 2) as inter:
        if comm.rank < 2:
            with pytest.raises(rm.PeerError, match="rank 2 has freed"):
                inter.recv()
    comm.barrier()
