"""The conformance suite cannot pass by accident, and leaves no process behind."""

import atexit
import os
import signal
import threading
import time

import jobs
import pytest
from configurations import Configuration
from rank_pool import RankPool, descendants_of

UNDER_MPIEXEC = Configuration("shm under mpiexec", "shm", "mpiexec")


@pytest.fixture
def pool(request):
    others = descendants_of(os.getpid())
    pool = RankPool(*getattr(request, "param", (UNDER_MPIEXEC, 2)), {})
    started = set(descendants_of(os.getpid())) - set(others)
    try:
        yield pool
        assert set(pool.pids.values()) < started
        assert not any(map(jobs.state_of, started))
    finally:
        pool.kill()


def test_a_failure_shows_the_ranks_traceback_before_its_peers(pool):
    def divides_by_zero_on_rank_1(comm):
        with comm.dup() as part:
            part.all_reduce(1 // (comm.rank - 1))

    with pytest.raises(pytest.fail.Exception, match=r"^Raised on rank 1:\nTraceback") as caught:
        pool.call(2, divides_by_zero_on_rank_1)
    assert "part.all_reduce(1 // (comm.rank - 1))" in str(caught.value)


def test_a_hang_that_is_interrupted_shows_where_it_was(pool, capsys):
    def never_returns(comm):
        time.sleep(1000)

    def interrupt(*_):
        raise TimeoutError

    previous = signal.signal(signal.SIGUSR1, interrupt)
    threading.Timer(1, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1)).start()
    with pytest.raises(TimeoutError):
        pool.call(2, never_returns)
    signal.signal(signal.SIGUSR1, previous)
    assert capsys.readouterr().err.count("in never_returns") == 2


def test_the_wrong_engine_fails(pool):
    pool.configuration = pool.configuration._replace(engine="mpi")
    with pytest.raises(pytest.fail.Exception, match="the engine is 'shm', and should be 'mpi'"):
        pool.call(2, print)


# One rank, since the launcher could kill a second before it has answered: another failure.
@pytest.mark.parametrize(
    "pool",
    [
        pytest.param((UNDER_MPIEXEC, 1), id="mpiexec"),
        pytest.param(
            (UNDER_MPIEXEC._replace(launcher="torchrun"), 1),
            id="torchrun",
            marks=pytest.mark.exhaustive,
        ),
    ],
    indirect=True,
)
def test_a_bad_exit_code_fails(pool):
    pool.call(1, lambda comm: atexit.register(os._exit, 3) and None)
    with pytest.raises(pytest.fail.Exception, match="the launcher exited with code"):
        pool.close()
