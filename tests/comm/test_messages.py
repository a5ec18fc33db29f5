import time
from itertools import permutations

import numpy as np
import pytest
from comparing import assert_same
from oracle import MOVABLE, draw_shape, fill, pick, strided

import rankmesh as rm

SIZES = pytest.mark.parametrize("length", [3, 1_000_000])


def numbers(length, mark):
    return np.arange(length) * 7 + mark


@pytest.mark.ranks(1, 2, 3)
def test_any_array_goes_around_a_ring(comm, thinning):
    source, dest = comm.shift(periodic=True)
    own = np.random.default_rng(comm.rank)
    for seed in range(150 // thinning):
        rng = np.random.default_rng(seed)
        dtype, shape = pick(rng, MOVABLE), draw_shape(rng, 0, pick(rng, [0, 0, 9000, 150_000]))
        values = [fill(rng, shape, dtype) for _ in range(comm.size)]
        x = strided(own, shape, dtype)[0] if own.integers(2) else comm.empty(shape, dtype)
        x[...] = values[comm.rank]
        out = strided(own, shape, dtype)[0] if own.integers(2) else None
        comm.send(x, dest, seed)
        x[...] = np.zeros((), dtype)
        assert_same(comm.recv(source, seed, out=out), values[source])


@pytest.mark.ranks(2)
def test_messages_that_match_arrive_in_order_whatever_their_size(comm):
    lengths = [200_000, 1, 5000, 0, 900_000, 2] * 3 + [1] * 2000
    if comm.rank == 0:
        rm.wait_all([comm.isend(numbers(n, index), 1) for index, n in enumerate(lengths)])
    else:
        for index, length in enumerate(lengths):
            assert_same(comm.recv(), numbers(length, index))


@SIZES
@pytest.mark.ranks(3)
def test_tags_and_sources_select(comm, length):
    if comm.rank:
        for tag in (1, 2, 2**62):
            comm.send(numbers(length, comm.rank + tag), 0, tag)
    comm.barrier()
    if comm.rank == 0:
        assert_same(comm.recv(2, 2**62), numbers(length, 2 + 2**62))
        assert_same(comm.recv(1, 2), numbers(length, 3))
        x, status = comm.recv(rm.ANY, 2, return_status=True)
        assert status == rm.Status(2, 2, (length,), np.dtype(int))
        assert_same(x, numbers(length, 4))
        rest = [comm.recv(return_status=True)[1][:2] for _ in range(3)]
        assert sorted(rest) == [(1, 1), (1, 2**62), (2, 1)]


@SIZES
@pytest.mark.ranks(2)
def test_probe_describes_and_leaves(comm, length):
    assert comm.probe(block=False) is None
    comm.barrier()
    if comm.rank == 0:
        comm.send(numbers(length, 0).reshape(1, -1).astype(np.int32), 1, tag=4)
    else:
        while not comm.probe(0, block=False):
            pass
        assert comm.probe(tag=5, block=False) is None
        assert comm.probe() == (0, 4, (1, length), np.int32)
        assert comm.recv().shape == (1, length)
        assert comm.probe(block=False) is None


@SIZES
@pytest.mark.ranks(2)
def test_a_message_that_does_not_fit_stays_queued(comm, length):
    if comm.rank == 0:
        comm.send(numbers(length, 0), 1)
        comm.send_object({"a": 1}, 1)
        return
    for out in (np.zeros(length + 1, int), np.zeros(length), np.zeros((length, 1), int)):
        with pytest.raises(rm.MismatchError, match=rf"is int64\[{length}\], and out is"):
            comm.recv(out=out)
        assert not out.any()
    with pytest.raises(rm.MismatchError, match="needs recv;"):
        comm.recv_object()
    assert_same(comm.recv(), numbers(length, 0))
    with pytest.raises(rm.MismatchError, match="needs recv_object"):
        comm.recv()
    assert comm.recv_object(return_status=True) == ({"a": 1}, (0, 0, (), object))


@pytest.mark.ranks(2)
def test_both_may_send_a_large_message_first(comm):
    comm.send(numbers(2**20, comm.rank), 1 - comm.rank)
    assert_same(comm.recv(), numbers(2**20, 1 - comm.rank))


@SIZES
@pytest.mark.ranks(1, 3)
def test_sendrecv_in_place(comm, length):
    source, dest = comm.shift(periodic=True)
    x = numbers(length, comm.rank)
    assert comm.sendrecv(x, dest=dest, source=source, out=x) is x
    assert_same(x, numbers(length, source))
    source, dest = comm.shift(-1)
    request = comm.sendrecv(numbers(length, comm.rank), dest=dest, source=source, async_op=True)
    assert_same(request.wait(), None if source is None else numbers(length, source))


@pytest.mark.ranks(1)
def test_a_peer_of_none_does_nothing(comm):
    assert comm.send(np.ones(1), None) is None
    assert comm.recv(None, out=np.ones(1)) is None
    assert comm.probe(None) is None
    assert rm.wait_all([comm.isend(1, None), comm.irecv(None)]) == [None, None]
    assert comm.probe(block=False) is None


@pytest.mark.ranks(2)
def test_collectives_and_other_communicators_never_take_a_message(comm):
    other = comm.dup()
    wildcard = comm.irecv()
    other.send(1, 1 - comm.rank)
    assert comm.all_reduce(1, np.add) == 2
    assert other.recv() == 1
    assert not wildcard.done()
    comm.barrier()
    comm.send(2, 1 - comm.rank)
    assert wildcard.wait() == 2
    assert wildcard.status.source == 1 - comm.rank


@pytest.mark.ranks(2)
def test_a_cancelled_receive_takes_nothing(comm):
    request = comm.irecv()
    assert request.status is None
    assert request.cancel()
    assert request.done()
    assert request.wait() is None
    comm.barrier()
    comm.send(comm.rank, 1 - comm.rank)
    comm.probe()
    matched = comm.irecv()
    assert not matched.cancel()
    assert matched.wait() == 1 - comm.rank


@SIZES
@pytest.mark.hosts_matter
@pytest.mark.ranks(3)
def test_posted_receives_keep_their_order_whoever_sends(comm, length):
    """On two levels, rank 0 shares a host with one sender and not with the other."""
    for first, second in [(1, 2), (2, 1)]:
        if comm.rank == 0:
            posted = [comm.irecv(source) for source in (rm.ANY, first, rm.ANY, second, rm.ANY)]
            comm.send(0, first)
            rm.wait_all(posted[:2])
            assert not any(request.done() for request in posted[2:])
            comm.send(0, second)
            arrivals = [(first, 0), (first, 1), (second, 0), (second, 1), (second, 2)]
            for request, (sender, tag) in zip(posted, arrivals, strict=True):
                assert_same(request.wait(), numbers(length, 10 * sender + tag))
                assert request.status[:2] == (sender, tag)
        else:
            comm.recv(0)
            for tag in range(2 if comm.rank == first else 3):
                comm.send(numbers(length, 10 * comm.rank + tag), 0, tag)


@pytest.mark.hosts_matter
@pytest.mark.ranks(3, 5)
def test_wildcards_take_each_racing_message_once_and_in_its_senders_order(comm):
    lengths = [1, 50_000, 0, 300] * 10
    if comm.rank:
        for index, length in enumerate(lengths):
            comm.send(numbers(length, 100 * comm.rank + index), 0, index)
        return
    posted = [comm.irecv() for _ in range(len(lengths) * (comm.size - 1))]
    taken = dict.fromkeys(range(1, comm.size), 0)
    for request in posted:
        x, (sender, index, *_) = request.wait(), request.status
        assert index == taken[sender]
        assert_same(x, numbers(lengths[index], 100 * sender + index))
        taken[sender] += 1


@SIZES
@pytest.mark.hosts_matter
@pytest.mark.ranks(3)
def test_a_cancelled_wildcard_leaves_every_senders_message_to_later_receives(comm, length):
    if comm.rank:
        comm.recv(0)
        comm.send(numbers(length, comm.rank), 0)
        return
    untouched = np.zeros(length, int)
    cancelled, *later = comm.irecv(out=untouched), comm.irecv(), comm.irecv()
    assert cancelled.cancel()
    for sender in (1, 2):
        comm.send(0, sender)
    for request in later:
        assert_same(request.wait(), numbers(length, request.status.source))
    assert {request.status.source for request in later} == {1, 2}
    assert cancelled.wait() is None
    assert not untouched.any()


@pytest.mark.parametrize("waits_in", ["recv", "another communicator's barrier"])
@pytest.mark.hosts_matter
@pytest.mark.ranks(3)
def test_a_rank_that_waits_for_another_takes_in_a_large_message(comm, waits_in):
    for sender, receiver, third in permutations(range(3)):
        pair = comm.subgroup([receiver, third])
        if comm.rank == sender:
            comm.send(numbers(2**20, sender), receiver, tag=1)
            comm.send(0, third, tag=2)
        elif comm.rank == third:
            comm.recv(sender, tag=2)
            pair.send(0, 0) if waits_in == "recv" else pair.barrier()
        else:
            pair.recv(1) if waits_in == "recv" else pair.barrier()
            assert_same(comm.recv(sender, tag=1), numbers(2**20, sender))


@pytest.mark.by_default_on("shm", "mpi")
@pytest.mark.ranks(2, unexpected_bytes="1MiB")
def test_senders_wait_beyond_the_limit_but_later_messages_pass(comm):
    if comm.rank == 0:
        large = comm.isend(numbers(2**18, 0), 1, tag=1)
        small = [comm.isend(numbers(1000, index), 1, tag=2) for index in range(400)]
        comm.barrier()
        time.sleep(0.2)
        late = comm.isend(numbers(1000, 400), 1, tag=2)
        time.sleep(0.1)
        assert not large.done()
        assert small[0].done()
        assert not late.done()
        comm.send(0, 1, tag=3)
        rm.wait_all([large, *small, late])
    else:
        comm.barrier()
        comm.recv(tag=3)
        assert_same(comm.recv(tag=1), numbers(2**18, 0))
        for index in range(401):
            assert_same(comm.recv(), numbers(1000, index))


@pytest.mark.parametrize(
    "length", [pytest.param(3, marks=pytest.mark.by_default_on("shm")), 1_000_000]
)
def test_a_message_survives_its_sender(launch, length):
    def main(comm):
        if comm.rank == 0:
            return comm.send(np.arange(length), 1)
        with pytest.raises(rm.PeerError, match="rank 0 has finished"):
            comm.recv(0, tag=1)
        return comm.recv(0)

    assert_same(launch(main, 2)[1], np.arange(length))


@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.ranks(2, timeout=1)
def test_a_send_that_times_out_is_withdrawn(comm, pooled, tmp_path):
    if comm.rank == 0:
        x = (comm.empty if pooled else np.empty)(10**6, int)
        with pytest.raises(rm.TimeoutError):
            comm.send(x, 1)
        comm.send(numbers(10, 1), 1)
        (tmp_path / "sent").touch()
    else:
        while not (tmp_path / "sent").exists():
            time.sleep(0.01)
        assert_same(comm.recv(), numbers(10, 1))


@pytest.mark.ranks(2)
def test_bad_arguments(comm):
    for call, error, message in [
        (lambda: comm.send(1, 2), ValueError, "dest must be a rank from 0 to 1, not 2"),
        (lambda: comm.send(1, rm.ANY), TypeError, "dest must be an integer, got rankmesh.ANY"),
        (lambda: comm.send(np.ones(1), 0, tag=-1), ValueError, "tag must be from 0"),
        (lambda: comm.recv(-1), ValueError, "source must be a rank from 0 to 1, not -1"),
        (lambda: comm.recv(out=b"ab"), TypeError, "immutable"),
        (lambda: comm.send("text", 0), TypeError, "_object"),
    ]:
        with pytest.raises(error, match=message):
            call()
    comm.barrier()
    assert comm.probe(block=False) is None
