import copy

import numpy as np
import pytest

import rankmesh as rm


def members(comm):
    return comm.all_gather(rm.world().rank).tolist()


@pytest.mark.ranks(5)
def test_split_orders_by_key_and_then_by_rank(comm):
    part = comm.split(comm.rank % 2, key=[1, 0, 0, 0, 0][comm.rank])
    assert members(part) == list(part.group) == ([1, 3] if comm.rank % 2 else [2, 4, 0])


@pytest.mark.ranks(3)
def test_split_with_no_colour_and_then_dup(comm):
    part = comm.split(None if comm.rank == 1 else 0)
    assert members(comm.dup()) == [0, 1, 2]
    assert part is None if comm.rank == 1 else members(part) == [0, 2]


@pytest.mark.ranks(2)
def test_communicators_with_the_same_members_have_separate_traffic(comm):
    alike = [comm, comm.split(0), comm.split(0), comm.dup(), comm.dup(), comm.dup().dup()]
    alike += [comm.subgroup([0, 1]), comm.mesh(a=2)["a"], comm.mesh(a=2)["a"]]
    for index, each in enumerate(alike):
        each.send(index, 1 - comm.rank)
    order = list(enumerate(alike))[:: 1 if comm.rank else -1]
    requests = [(index, each.all_reduce(index, async_op=True)) for index, each in order]
    assert all(request.wait() == 2 * index for index, request in requests)
    assert [each.recv() for each in reversed(alike)] == list(reversed(range(len(alike))))


@pytest.mark.ranks(4)
def test_subgroup_keeps_the_order_given(comm):
    backwards = comm.subgroup([3, 2, 1, 0])
    assert members(backwards) == [3, 2, 1, 0]
    pair = backwards.subgroup([2, 0])
    same = backwards.subgroup(rm.Group([1, 3]))
    if comm.rank in (1, 3):
        assert members(pair) == members(same) == [1, 3]
        assert pair.broadcast(comm.rank, root=1) == 3
    else:
        assert pair is same is None


@pytest.mark.ranks(3)
def test_only_members_need_call_subgroup_and_none_waits(comm):
    if comm.rank == 0:
        part = comm.subgroup([0, 2])
        part.send(7, 1)
        comm.send(0, 2)
    elif comm.rank == 2:
        comm.recv(0)
        assert comm.subgroup([0, 2]).recv(0) == 7
    comm.barrier()


@pytest.mark.ranks(3)
def test_bad_subgroups(comm):
    with pytest.raises(ValueError, match="repeated"):
        comm.subgroup([0, 0])
    with pytest.raises(ValueError, match="from 0 to 2, not 3"):
        comm.subgroup([0, 3])
    with pytest.raises(ValueError, match=r"world ranks \[5\]"):
        comm.subgroup(rm.Group([0, 5]))


@pytest.mark.ranks(2)
def test_free_is_local_and_lets_pending_work_finish(comm):
    x = np.arange(500_000)
    with comm.dup() as part:
        if comm.rank == 0:
            requests = [part.all_reduce(x, op, async_op=True) for op in ("sum", np.add)]
            requests.append(part.isend(x, 1))
        else:
            comm.recv()
            assert all((part.all_reduce(x, op) == 2 * x).all() for op in ("sum", np.add))
            assert (part.recv() == x).all()
    if comm.rank == 0:
        comm.send(0, 1)
        assert (rm.wait_all(requests)[1] == 2 * x).all()
    for use in (part.barrier, part.dup, part.recv, lambda: part.all_reduce(x)):
        with pytest.raises(ValueError, match="'world/dup' has been freed"):
            use()
    part.free()


@pytest.mark.parametrize("how", ["free", "drop"])
@pytest.mark.parametrize("call", ["barrier", "recv"])
@pytest.mark.ranks(2)
def test_a_peer_that_has_let_go_is_reported(comm, how, call):
    part = comm.dup()
    if comm.rank == 1:
        with pytest.raises(rm.PeerError, match="rank 0 has freed the communicator") as caught:
            getattr(part, call)()
        assert caught.value.rank == 0
    elif how == "free":
        part.free()
    else:
        del part
    comm.barrier()


@pytest.mark.ranks(3)
def test_shift(comm):
    assert comm.shift() == [(None, 1), (0, 2), (1, None)][comm.rank]
    assert comm.shift(-2) == [(2, None), (None, None), (None, 0)][comm.rank]
    assert comm.shift(4, periodic=True) == [(2, 1), (0, 2), (1, 0)][comm.rank]


@pytest.mark.ranks(3)
def test_compare(comm, configuration):
    is_one_host = len(set(configuration.hosts[:3])) == 1
    inter = comm.intercomm(comm.rank == 0)
    for left, right, relation in [
        (comm, comm, "IDENTICAL"),
        (comm, comm.dup(), "CONGRUENT"),
        (comm, comm.split_by_host(), "CONGRUENT" if is_one_host else "UNEQUAL"),
        (comm, comm.subgroup([2, 1, 0]), "SIMILAR"),
        (comm, comm.subgroup([comm.rank]), "UNEQUAL"),
        (inter, inter.dup(), "CONGRUENT"),
        (inter, comm.split(comm.rank == 0), "UNEQUAL"),
    ]:
        assert left.compare(right) is right.compare(left) is rm.Relation[relation]


@pytest.mark.ranks(1)
def test_names_and_attrs_belong_to_one_communicator(comm):
    comm.name, comm.attrs["step"] = "trainers", 3
    twin = comm.dup()
    assert (twin.name, twin.attrs, comm.attrs) == ("trainers/dup", {}, {"step": 3})
    with pytest.raises(rm.TimeoutError, match="on 'trainers'"):
        comm.irecv().wait(0)


def test_a_world_of_one(comm):
    assert (comm.rank, comm.size, comm.engine) == (0, 1, "shm")
    x = np.arange(3)
    assert comm.all_reduce(x) is not x
    assert comm.all_reduce(x).tolist() == [0, 1, 2]
    with pytest.raises(TypeError, match="dup"):
        copy.deepcopy(comm)


@pytest.mark.parametrize("after", ["a dropped send", "a refusal", "a mismatch", "a function"])
@pytest.mark.ranks(2)
def test_letting_go_is_seen_whatever_came_before(comm, after):
    import contextlib
    import gc

    gc.collect()
    gc.disable()  # So that a reference cycle cannot be collected by luck.
    part, request = comm.dup(), None
    with contextlib.suppress(rm.MismatchError, ValueError):
        if after == "a dropped send":
            part.isend(np.zeros(100_000), 1 - comm.rank)
        elif after == "a function":
            request = part.all_reduce(1, np.add, async_op=True)
        else:
            part.broadcast(1, root=(5 if after == "a refusal" else 1) * (1 - comm.rank))
    if comm.rank == 0:
        del part
    else:
        with pytest.raises(rm.PeerError, match="has freed"):
            part.recv(0, tag=1)
    gc.enable()
    comm.barrier()
    assert request is None or request.wait() == 2


@pytest.mark.parametrize("leaver", range(3))
@pytest.mark.hosts_matter
@pytest.mark.ranks(3)
def test_a_freed_peer_is_named_to_every_rank_that_needs_it(comm, leaver):
    for_messages, for_collectives = comm.dup(), comm.dup()
    assert for_collectives.all_reduce(comm.rank) == 3
    if comm.rank == leaver:
        for other in {0, 1, 2} - {leaver}:
            for_messages.send(np.arange(100_000) + other, other, tag=1)
        for_messages.free()
        for_collectives.free()
    else:
        for call in (
            lambda: for_messages.recv(leaver, tag=2),
            lambda: for_collectives.all_reduce(np.arange(100_000) + comm.rank),
        ):
            with pytest.raises(rm.PeerError, match=f"rank {leaver} has freed") as caught:
                call()
            assert caught.value.rank == leaver
        assert (for_messages.recv(leaver) == np.arange(100_000) + comm.rank).all()
    assert comm.all_reduce(comm.rank) == 3
