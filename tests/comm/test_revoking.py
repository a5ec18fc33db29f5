"""What `revoke` does on every engine. tests/recovery has the rest, on shared memory."""

import numpy as np
import pytest

import rankmesh as rm


@pytest.mark.hosts_matter
@pytest.mark.ranks(4)
def test_it_reaches_all_that_was_derived(comm):
    own = comm.dup()
    between = own.dup()
    mesh, host = between.mesh(y=2, x=2), between.split_by_host()
    parts = [own, mesh["x"], mesh["y"], host]
    between.free()
    pending = [part.irecv(part.size - 1 - part.rank) for part in parts]
    comm.barrier()
    if comm.rank == 0:
        own.revoke()
    later = [lambda part=part: part.all_reduce(np.ones(10**5)) for part in (*parts, own.dup())]
    for call in (*(request.wait for request in pending), *later):
        with pytest.raises(rm.PeerError, match="rank 0 revoked") as caught:
            call()
        assert caught.value.rank == 0
    assert comm.all_reduce(1) == 4


@pytest.mark.hosts_matter
@pytest.mark.ranks(3)
def test_a_revocation_that_reached_only_some_is_completed_by_them(comm):
    own = comm.dup()
    part = own.dup()
    if comm.rank == 0:
        if context := getattr(own._engine, "context", None):  # As if its sender had then died.
            context.descendants.revoke({"text": "gone", "rank": 1, "cause": "gone"})
        own.revoke()
    elif comm.rank == 1:
        with pytest.raises(rm.PeerError):
            own.recv(2)
    comm.barrier()
    with pytest.raises(rm.PeerError):
        part.barrier()


@pytest.mark.ranks(2)
def test_other_engines_point_to_checkpoints_and_revoke_nothing(comm):
    own = comm.dup()
    for call in (lambda: own.agree(True), own.shrink, own.repair):
        if own.engine == "shm":
            assert call()
            continue
        with pytest.raises(rm.UnsupportedError, match="restart the job from the last one"):
            call()
        assert own.all_reduce(1) == 2
