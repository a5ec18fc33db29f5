import re
import time

import numpy as np
import pytest

import rankmesh as rm


def wait_for_files(directory, count):
    """Outside any call, and so not subject to the timeout."""
    while len(list(directory.iterdir())) < count:
        time.sleep(0.01)


@pytest.mark.parametrize("late", [1, 2])
@pytest.mark.ranks(3, timeout=1)
def test_a_collective_names_itself_and_the_late_rank_and_breaks(comm, late, tmp_path):
    comm.name = "trainers"
    (tmp_path / f"{comm.rank} has started").touch()
    wait_for_files(tmp_path, 3)
    if comm.rank != late:
        call = re.escape("all_reduce(int64[4], op=sum)")
        with pytest.raises(rm.TimeoutError, match=rf"{call}.*test_timeouts.py:\d+") as caught:
            comm.all_reduce(np.arange(4) + comm.rank)
        assert "'trainers'" in str(caught.value)
        assert caught.value.ranks == (late,)
        (tmp_path / str(comm.rank)).touch()
    wait_for_files(tmp_path, 5)
    # The receive comes first, since it waits for the news to cross the network.
    for later_call in (comm.recv, comm.barrier):
        with pytest.raises(rm.TimeoutError, match="the communicator broke when all_reduce"):
            later_call()
    (tmp_path / f"{comm.rank} is done").touch()
    wait_for_files(tmp_path, 8)


@pytest.mark.ranks(3, timeout=1)
def test_a_receive_names_itself_and_breaks_nothing(comm, tmp_path):
    source, dest = comm.shift(periodic=True)
    call = re.escape(f"recv(source={source}, tag=7)")
    with pytest.raises(rm.TimeoutError, match=rf"{call}.*test_timeouts.py:\d+") as caught:
        comm.recv(source, tag=7)
    assert caught.value.ranks == (source,)
    (tmp_path / str(comm.rank)).touch()
    wait_for_files(tmp_path, 3)
    assert comm.sendrecv(comm.rank, dest=dest, source=source, tag=7) == source
    assert comm.all_reduce(comm.rank) == 3
