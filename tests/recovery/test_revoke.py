"""Revoking, agreeing and shrinking among ranks that all live."""

import contextlib
import time

import numpy as np
import pytest

import rankmesh as rm
import rankmesh.array as ra
from rankmesh.gradients import GradientSync

X = np.arange(3)


@pytest.mark.ranks(1, 3)
def test_every_later_call_raises(comm):
    own = comm.dup()
    window, sharded, sync = own.window(2), ra.zeros(6, over=own), GradientSync(own)
    own.send(X, own.rank)
    comm.barrier()
    if comm.rank == 0:
        own.revoke()
    comm.barrier()
    calls = [
        *(own.barrier, lambda: own.all_reduce(X), lambda: own.all_reduce(1.5)),
        *(lambda: own.all_reduce({"a": 1}), lambda: own.all_reduce(X, lambda a, b: a + b)),
        *(lambda: own.broadcast(X, async_op=True).wait(), lambda: own.all_gather_object(1)),
        *(lambda: own.send(X, own.rank), lambda: own.recv(own.rank), lambda: own.recv()),
        *(lambda: own.probe(own.rank), lambda: own.split(0), lambda: own.dup().barrier()),
        *(lambda: own.mesh(x=-1)["x"].barrier(), lambda: own.subgroup([own.rank]).barrier()),
        *(lambda: window.get(0), lambda: window.fetch_add(1, 0, 0), window.fence, sharded.sum),
        *[lambda: sync.reduce([X * 1.0])] * 2,
    ]
    for call in calls:
        with pytest.raises(rm.PeerError, match=r"rank 0 revoked 'world/dup' at .*test_revoke.py:2"):
            call()
    assert comm.all_reduce(1) == comm.size


@pytest.mark.ranks(4)
def test_it_frees_a_wait_for_a_living_rank_on_a_communicator_that_the_revoker_is_not_in(comm):
    own = comm.dup()
    between = own.dup()
    pair = between.mesh(y=2, x=2)["x"]
    between.free()
    comm.barrier()
    if comm.rank == 0:
        time.sleep(0.05)
        own.revoke()
    elif comm.rank == 2:
        request = pair.all_reduce(X, async_op=True)
        for wait in (lambda: pair.recv(1), request.wait):
            with pytest.raises(rm.PeerError) as caught:
                wait()
            assert caught.value.rank == 0
    comm.barrier()


@pytest.mark.ranks(2)
def test_it_spares_ancestors_and_siblings(comm):
    parent = comm.dup()
    child, sibling = parent.dup(), parent.dup()
    child.revoke()
    assert parent.all_reduce(1) == sibling.all_reduce(1) == 2


@pytest.mark.ranks(2)
def test_it_outranks_an_earlier_deadlock(comm):
    own = comm.dup()
    with pytest.raises(rm.DeadlockError):
        own.barrier() if comm.rank else own.recv(1)
    comm.barrier()
    own.revoke()
    with pytest.raises(rm.PeerError):
        own.barrier()


@pytest.mark.ranks(1, 3)
def test_agree_gives_the_and_of_the_flags_even_when_revoked(comm):
    own = comm.dup()
    for _ in range(2):
        for flags in range(2**comm.size):
            assert own.agree(flags >> comm.rank & 1) is (flags == 2**comm.size - 1)
        own.revoke()


@pytest.mark.exhaustive
@pytest.mark.ranks(2)
def test_agree_outlasts_its_count_of_rounds(comm):
    own = comm.dup()
    for turn in range(70_000):
        assert own.agree(turn % 3 != comm.rank) is (turn % 3 == 2)


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("how", ["shrink", "repair"])
def test_with_nobody_lost_all_stay(comm, how):
    own = comm.subgroup(range(comm.size)[::-1])
    for _ in range(3):
        old, own = own, getattr(own, how)()
        assert (own.rank, own.group, own.replaced) == (old.rank, old.group, ())
        assert own.name == "world/subgroup" + "/shrunk" * (how == "shrink")
        assert own.all_gather(comm.rank).tolist() == list(own.group)
        with pytest.raises(rm.PeerError):
            old.barrier()
    assert comm.replaced == ()


@pytest.mark.ranks(2)
def test_a_shrunken_communicator_is_revoked_with_the_ancestors_that_were_whole(comm):
    top = comm.dup()
    middle = top.dup()
    bottom = middle.dup()
    middle.revoke()
    shrunk = bottom.shrink()
    middle.revoke()
    assert shrunk.all_reduce(1) == 2
    comm.barrier()
    top.revoke()
    with pytest.raises(rm.PeerError):
        shrunk.barrier()


@pytest.mark.ranks(3)
def test_a_rank_that_shrinks_says_no_to_those_that_agree(comm):
    own = comm.dup()
    for _ in range(comm.rank and 2):
        assert own.agree(True) is False
    assert own.shrink().all_reduce(1) == 3


@pytest.mark.ranks(2)
def test_shrink_against_repair_is_a_mismatch(comm):
    own = comm.dup()
    with pytest.raises(rm.MismatchError, match=r"(?s)0  shrink\(\)  .*\.py:\d+\n.*1  repair\(\) "):
        own.repair() if comm.rank else own.shrink()
    assert own.shrink().size == 2


@pytest.mark.ranks(3)
def test_a_rank_that_has_freed_it_is_no_survivor(comm):
    own = comm.dup()
    own.free() if comm.rank == 1 else None
    assert comm.rank == 1 or list(own.shrink().group) == [0, 2]


@pytest.mark.ranks(2)
def test_waiting_in_vain_is_a_deadlock_and_the_call_can_be_made_again(comm):
    own = comm.dup()
    with pytest.raises(rm.DeadlockError, match=r"rank 0  shrink\(\) on 'world/dup'"):
        comm.recv(0) if comm.rank else own.shrink()
    comm.barrier()
    assert own.shrink().all_reduce(1) == 2


@pytest.mark.ranks(2)
def test_nothing_writes_to_a_pending_calls_array_afterwards(comm):
    own, out = comm.dup(), np.zeros(4_000_000)
    requests = [own.all_reduce(np.ones_like(out), out=out, async_op=True) for _ in range(4)]
    own = own.shrink()
    out[:] = -1
    for request in requests:
        try:
            request.wait()
        except rm.PeerError:
            continue
    own.barrier()
    assert (out == -1).all()


@pytest.mark.ranks(2, unexpected_bytes="1MiB")
def test_messages_that_can_no_longer_be_received_take_no_room(comm):
    old, x = comm.dup(), np.ones(100_000)
    old.send(x, 1 - comm.rank)
    comm.barrier()
    new = old.shrink()
    new.send(x, 1 - comm.rank)
    assert new.recv(1 - comm.rank).sum() == len(x)


@pytest.mark.ranks(1)
def test_a_loop_that_keeps_using_an_old_communicator_is_warned(comm):
    own = comm.dup()
    stale = own.mesh(x=-1)["x"]
    with pytest.warns(RuntimeWarning, match=r"anew.*barrier\(\) on 'world/dup/x'") as caught:
        for _ in range(150):
            with contextlib.suppress(rm.PeerError):
                stale.barrier()
            own = own.shrink()
    assert [each.filename for each in caught] == [__file__]


@pytest.mark.ranks(2)
def test_an_intercommunicator_can_only_be_revoked(comm):
    across = comm.intercomm(comm.rank == 0)
    for call in (across.shrink, across.repair, lambda: across.agree(True)):
        with pytest.raises(rm.UnsupportedError, match="merge"):
            call()
    across.barrier()
    comm.barrier()
    across.revoke()
    with pytest.raises(rm.PeerError):
        across.recv(0)


@pytest.mark.exhaustive
@pytest.mark.ranks(1)
def test_chains_of_communicators_do_not_pile_up(comm):
    top = own = comm.dup()
    for _ in range(140_000):
        own = own.dup()
    top.revoke()
    with pytest.raises(rm.PeerError):
        own.barrier()
