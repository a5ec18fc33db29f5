import jobs
import pytest

import rankmesh as rm


def wait_for(comm, source):
    """Polling with probe is not subject to the timeout."""
    jobs.wait_until(lambda: comm.probe(source, block=False))
    comm.recv(source)


@pytest.mark.ranks(4, timeout=0.5)
def test_names_who_has_not_arrived_and_breaks_the_communicator(comm):
    doomed = comm.subgroup([3, 2, 1, 0])
    if comm.rank == 0:
        with pytest.raises(TimeoutError, match=r"after 0.5 s, waiting for ranks 1-3") as caught:
            doomed.all_reduce(1)
        assert isinstance(caught.value, rm.TimeoutError)
        for other in range(1, 4):
            comm.send(0, other)
    else:
        wait_for(comm, 0)
    for call in (doomed.barrier, lambda: doomed.send(1, 0), doomed.recv):
        with pytest.raises(rm.TimeoutError, match="the communicator broke when all_red") as caught:
            call()
        assert sorted(caught.value.ranks) == [1, 2, 3]


@pytest.mark.ranks(4, timeout=0.5)
def test_receive_that_times_out_breaks_nothing(comm):
    if comm.rank == 0:
        with pytest.raises(rm.TimeoutError) as caught:
            comm.recv(1)
        assert caught.value.ranks == (1,)
        comm.send(0, 1)
    elif comm.rank == 1:
        wait_for(comm, 0)


def test_launcher_shows_it_once(tmp_path):
    source = "comm = rm.world(); time.sleep(1000) if comm.rank == 3 else comm.barrier()"
    with jobs.start(tmp_path, 4, source, "--timeout=0.2", "--grace=2") as job:
        assert job.finish().err.count("timed out") == 1


def test_launcher_stops_the_late_rank(tmp_path):
    source = """
        comm = rm.world()
        time.sleep(1000) if comm.rank == 1 else comm.barrier()
    """
    result = jobs.run(tmp_path, 2, source, "--timeout=0.2", "--grace=0.1")
    assert result.code == 1
    assert result.err.splitlines()[-2:] == [
        "rankmesh.TimeoutError: barrier() on 'world' at job.py:3 timed out on rank 0 after 0.2 s, "
        "waiting for rank 1 of the world",
        "rankmesh: stopped rank 1, still running 0.1 s later",
    ]
