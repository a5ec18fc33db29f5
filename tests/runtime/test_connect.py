"""Jobs among processes that someone else started."""

import os
import pwd
import signal
from concurrent.futures import ThreadPoolExecutor

import jobs
import pytest

import rankmesh as rm

CONNECT = 'comm = rm.connect("store", rank, 3); print(comm.rank, comm.all_reduce(rank))'


def connect_all(store, *seats, **settings):
    """Threads stand in for processes. Gives each one's sum of the ranks, or its error."""

    def member(seat):
        try:
            return rm.connect(store, *seat, **settings).all_reduce(seat[0])
        except rm.Error as error:
            return error

    with ThreadPoolExecutor(len(seats)) as pool:
        return list(pool.map(member, seats))


def wait_for_address(directory):
    jobs.wait_until((directory / "store/rankmesh-address").exists)


def test_directory_serves_one_job_after_another(tmp_path):
    source = """
        comms = [rm.connect("store", (rank + turn) % 3, 3) for turn in range(6)]
        print([comm.broadcast(rank) for comm in comms])
    """
    for result in jobs.run_each(tmp_path, range(3), source):
        assert result.lines == ["[0, 2, 1, 0, 2, 1]"]
    assert not list((tmp_path / "store").iterdir())


def test_one_rank(tmp_path):
    assert connect_all(tmp_path, (0, 1)) == [0]


def test_torch_store_twice_and_with_a_timeout(tmp_path):
    distributed = pytest.importorskip("torch.distributed")
    store = distributed.FileStore(str(tmp_path / "file"))
    with pytest.raises(rm.TimeoutError, match="waiting for rank 0"):
        rm.connect(store, 1, 2, timeout=0.1)
    for _ in range(2):
        assert connect_all(store, (2, 3), (1, 3), (0, 3)) == [3] * 3


def test_store_with_only_set_and_get():
    class Store(dict):
        set = dict.__setitem__

        def get(self, key):
            return jobs.wait_until(lambda: dict.get(self, key))

    assert connect_all(Store(), (1, 2), (0, 2)) == [1, 1]


def test_address_left_by_a_killed_job(tmp_path):
    with jobs.start_each(tmp_path, [0], CONNECT):
        wait_for_address(tmp_path)
    assert connect_all(tmp_path / "store", (2, 3), (1, 3), (0, 3)) == [3] * 3


@pytest.mark.parametrize("content", [b"", b"\xff\0junk"])
def test_damaged_address(tmp_path, content):
    (tmp_path / "rankmesh-address").write_bytes(content)
    assert connect_all(tmp_path, (1, 2), (0, 2)) == [1, 1]


@pytest.mark.parametrize(
    ("seats", "message"),
    [
        ([(0, 2), (1, 3)], "rank 1 connects with size 3, and rank 0 with 2"),
        ([(0, 3), (1, 3), (1, 3)], "two processes connect as rank 1"),
        ([(0, 2), (0, 2)], "two processes connect as rank 0"),
    ],
)
def test_disagreement_is_raised_on_all(tmp_path, seats, message):
    for error in connect_all(tmp_path, *seats, timeout=jobs.TIMEOUT):
        assert isinstance(error, rm.MismatchError)
        assert message in str(error)


def test_timeout_names_who_is_missing(tmp_path):
    for error in connect_all(tmp_path, (0, 4), (2, 4), timeout=1):
        assert isinstance(error, rm.TimeoutError)
        assert (str(error), error.ranks) == ("connect timed out waiting for ranks 1, 3", (1, 3))
    (error,) = connect_all(tmp_path, (1, 2), timeout=0.1)
    assert error.ranks == (0,)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (("store", 2, 2), ValueError, "rank"),
        (("store", -1, 2), ValueError, "rank"),
        (("store", 0, 0), ValueError, "size must be from 1 to 256 ranks, not 0"),
        (("store", "0", 2), TypeError, "rank"),
        ((None, 0, 2), TypeError, "store must be a directory or have `set` and `get`"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        rm.connect(*arguments)


def count_sockets(process):
    return jobs.execute(["ls", "-l", f"/proc/{process.pid}/fd"], ".").out.count("socket:")


@pytest.mark.parametrize(("victim", "number"), [(0, signal.SIGINT), (1, signal.SIGKILL)])
def test_process_ends_while_connecting(tmp_path, victim, number):
    source = f"print('ready'); {CONNECT}"
    with jobs.start_each(tmp_path, [0, 1], source) as processes:
        jobs.wait_until(lambda: count_sockets(processes[0]) == 2, "rank 1 to be let in")
        jobs.wait_until(lambda: jobs.state_of(processes[1].pid) == "S")
        processes[victim].send_signal(number)
        assert processes[victim].finish().code == -number
        assert f"PeerError: rank {victim} ended while" in processes[1 - victim].finish().err
    assert not list((tmp_path / "store").iterdir())


def test_ctrl_c_while_waiting_for_rank_0(tmp_path):
    with jobs.start_each(tmp_path, [1], CONNECT) as (process,):
        jobs.wait_until((tmp_path / "store").exists)
        process.send_signal(signal.SIGINT)
        assert process.finish().err.endswith("KeyboardInterrupt\n")


def test_dropping_the_communicator_releases_everything(tmp_path):
    source = """
        def held():
            return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))
        rm.connect
        before = held()
        for _ in range(20):
            rm.connect("store", rank, 2).barrier()
        while held() != before:
            time.sleep(0.01)
    """
    assert [result.lines for result in jobs.run_each(tmp_path, range(2), source)] == [[], []]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_cannot_attach(tmp_path):
    stranger = f"""
        import glob, json, socket
        address = open("store/rankmesh-address", "rb").read()
        class Store:
            set, get = None, lambda self, key: address
        connect = rm.connect
        os.setuid({pwd.getpwnam("nobody").pw_uid})
        try:
            connect(Store(), 1, 2)
        except rm.Error as error:
            print(error)
        # Rank 0 refuses too, and does not rely on the check above.
        sys.modules["rankmesh.bootstrap.shared_file"]._is_same_user = lambda connection: True
        try:
            connect(Store(), 1, 2)
        except rm.Error as error:
            print("refused")
    """
    with jobs.start_each(tmp_path, [0], 'print(rm.connect("store", 0, 2).all_reduce(5))') as (
        host,
    ):
        wait_for_address(tmp_path)
        assert jobs.python(tmp_path, stranger).lines == [
            "rank 0 belongs to another user, and a job has only one",
            "refused",
        ]
        assert rm.connect(tmp_path / "store", 1, 2).all_reduce(1) == 6
        assert host.finish().lines == ["6"]


def test_a_kill_reaches_a_wildcard_while_other_ranks_run(tmp_path):
    source = """
        comm = rm.connect("store", rank, 3)
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        elif rank == 2:
            comm.recv(0)
        else:
            try:
                comm.recv()
            except rm.PeerError as error:
                print(error.rank)
                comm.send(0, 2)
    """
    assert jobs.run_each(tmp_path, range(3), source)[0].lines == ["1"]
