"""Matching among many pending messages and receives: its order, its cost, and its reports."""

import time

import numpy as np
import pytest

import rankmesh as rm

ONE = np.ones(1)


def covers(receive, message):
    return all(want in (rm.ANY, has) for want, has in zip(receive, message, strict=True))


@pytest.mark.by_default_on("mpi")
@pytest.mark.ranks(3)
def test_long_queues_match_as_two_plain_lists_do(comm):
    """Rank 0 takes turns with each sender, so the order of all events is known."""
    rng, traffic = np.random.default_rng(0), comm.dup()
    posted, queued, requests, expected = [], [], [], {}
    for turn in range(60):
        sender, tags = 1 + turn % 2, rng.integers(40, size=rng.integers(80)).tolist()
        for index, tag in enumerate(tags):
            value = 100 * turn + index
            if comm.rank == sender:
                traffic.send(value, 0, tag)
            if found := next((each for each in posted if covers(each[0], (sender, tag))), None):
                posted.remove(found)
                expected[found[1]] = value
            else:
                queued.append(((sender, tag), value))
        if comm.rank == sender:
            comm.send(0, 0)
        elif comm.rank == 0:
            comm.recv(sender)
        for _ in range(rng.integers(90)):
            source = [1, 2, rm.ANY][rng.integers(3)]
            address = source, rm.ANY if rng.random() < 0.03 else int(rng.integers(40))
            if found := next((each for each in queued if covers(address, each[0])), None):
                queued.remove(found)
                expected[len(requests)] = found[1]
            else:
                posted.append((address, len(requests)))
            requests.append(traffic.irecv(*address) if comm.rank == 0 else None)
        for _ in range(len(posted) // 20):
            request = requests[posted.pop(rng.integers(len(posted)))[1]]
            assert comm.rank != 0 or request.cancel()
        comm.barrier()
    if comm.rank == 0:
        assert all(requests[index].cancel() for _, index in posted)
        assert rm.wait_all(requests) == [expected.get(index) for index in range(len(requests))]
    comm.barrier()


def early_messages(comm, tags):
    for tag in range(len(tags)):
        comm.send(ONE, 0, tag)
    for tag in tags:
        comm.recv(rm.ANY if tag % 2 else 0, tag)


def early_receives(comm, tags):
    requests = [comm.irecv(0, tag) for tag in range(len(tags))]
    for tag in tags:
        comm.send(ONE, 0, tag)
    rm.wait_all(requests)


def cancels(comm, tags):
    requests = [comm.irecv(0, tag) for tag in range(len(tags))]
    assert all(requests[tag].cancel() for tag in tags)


@pytest.mark.by_default_on("mpi")
@pytest.mark.ranks(1)
def test_matching_in_reverse_costs_about_what_matching_in_order_does(comm):
    """The margin is wide, and a search of the whole queue is still beyond it."""
    tags = range(20_000 if comm.engine == "shm" else 5000)

    def cost(case, order):
        start = time.thread_time()
        case(comm, order)
        return time.thread_time() - start

    for case in (early_messages, early_receives, cancels):
        assert cost(case, tags[::-1]) < 8 * cost(case, tags), case.__name__


@pytest.mark.by_default_on("mpi", "shm+mpi")
@pytest.mark.ranks(3)
def test_a_receive_with_the_wrong_tag_names_the_tag_that_is_waiting(comm):
    for sender in (1, 2):
        part = comm.dup()
        if comm.rank == sender:
            part.send(1.5, 0, tag=7)
        for source in (sender, rm.ANY) if comm.rank == 0 else ():
            waiting = f"; a message from rank {sender} with tag 7 is waiting to be received$"
            with pytest.raises(rm.PeerError, match=f"has freed the communicator{waiting}"):
                part.recv(source, tag=8)
        if comm.rank == 0:
            assert part.recv(sender, tag=7) == 1.5
            with pytest.raises(rm.PeerError, match=r"has freed the communicator$"):
                part.recv(sender, tag=8)
        part.free()

    if comm.rank == 1:
        comm.send(1.5, 0, tag=7)
        comm.send(2.5, 0, tag=9)
    elif comm.rank == 0:
        comm.recv(1, tag=9)
        request = comm.irecv(1, tag=8)
        with pytest.raises(rm.TimeoutError, match="a message from rank 1 with tag 7 is waiting"):
            request.wait(0.01)
        assert request.cancel()
        comm.recv(1, tag=7)
    comm.barrier()


@pytest.mark.by_default_on("mpi", "gloo")
@pytest.mark.ranks(2)
def test_more_offers_than_are_in_flight_at_once_all_arrive(comm):
    tags = range(300)
    if comm.rank == 0:
        sends = [comm.isend(np.full(5000, tag), 1, tag) for tag in tags]
        comm.barrier()
        rm.wait_all(sends)
    else:
        early = {tag: comm.irecv(0, tag) for tag in tags[::2]}
        comm.barrier()
        for tag in reversed(tags):
            x = early[tag].wait() if tag in early else comm.recv(0, tag)
            assert np.array_equal(x, np.full(5000, tag))


@pytest.mark.by_default_on("shm")
@pytest.mark.ranks(3)
@pytest.mark.parametrize("busy", [1, 2])
def test_a_stream_of_messages_does_not_starve_another_sender(comm, busy):
    out, own = np.zeros(1, int), np.array([comm.rank])
    comm.send(own, 0) if comm.rank else [comm.recv(sender, out=out) for sender in (1, 2)]
    comm.barrier()
    if comm.rank == busy:
        while not comm.probe(0, block=False):
            comm.send(own, 0)
        comm.send(-comm.recv(0), 0)
    elif comm.rank:
        time.sleep(0.05)
        comm.send(own, 0)
    else:
        deadline = time.monotonic() + 30
        while comm.recv(out=out)[0] == busy:
            time.sleep(0.0001)  # So that the stream's channel is never empty.
            assert time.monotonic() < deadline
        comm.send(np.ones(1, int), busy)
        while comm.recv(busy, out=out)[0] == busy:
            pass
