"""Forks, threads and unfinished calls when a process ends."""

import subprocess

import jobs
import pytest

QUIET = {"PYTHONWARNINGS": "ignore::DeprecationWarning"}


def test_fork_cannot_communicate_and_does_not_disturb_its_parent(tmp_path):
    source = """
        comm = rm.world()
        pending, shared = comm.irecv(1 - comm.rank), comm.empty(4)
        shared[:] = 1
        if os.fork() == 0:
            calls = [comm.barrier, comm.dup, comm.recv, comm.abort, pending.wait]
            for call in [*calls, lambda: comm.all_reduce(shared), lambda: comm.send(shared, 0)]:
                try:
                    call()
                except rm.Error as error:
                    print("fork of that rank" in str(error))
            comm.free()
            sys.exit(comm.rank)
        os.wait()
        comm.barrier()
        comm.send(shared, 1 - comm.rank)
        print(comm.all_reduce(pending.wait()))
    """
    assert jobs.run(tmp_path, 2, source, env=QUIET).lines == ["True"] * 14 + ["[2. 2. 2. 2.]"] * 2


def test_fork_that_raises_is_not_the_ranks_failure(tmp_path):
    source = """
        comm = rm.world()
        os.wait() if os.fork() else 1 / 0
        print(comm.all_reduce(1))
    """
    result = jobs.run(tmp_path, 2, source, env=QUIET)
    assert (result.code, result.out, result.err.count("ZeroDivisionError")) == (0, "2\n2\n", 2)


def test_living_fork_does_not_hide_its_parents_death(tmp_path):
    source = """
        comm = rm.connect("store", rank, 2)
        if rank == 0:
            comm.barrier()
        elif os.fork():
            os.kill(os.getpid(), signal.SIGKILL)
        else:
            sys.stdin.read()
    """
    with jobs.start_each(tmp_path, range(2), source, stdin=subprocess.PIPE) as processes:
        assert "rank 1 exited or was killed" in processes[0].finish().err


@pytest.mark.exhaustive
def test_data_loader(tmp_path):
    pytest.importorskip("torch")
    source = """
        comm = rm.world()
        import torch
        loader = torch.utils.data.DataLoader(range(4), batch_size=2, num_workers=1)
        print([comm.all_reduce(batch).tolist() for batch in loader])
    """
    result = jobs.run(tmp_path, 2, source, env={"PYTHONWARNINGS": "ignore"})
    assert result.lines == ["[[0, 2], [4, 6]]"] * 2


def test_daemon_threads_in_calls_do_not_hold_up_the_exit(tmp_path):
    source = """
        comm = rm.world()
        def forever(call):
            try:
                while True:
                    call()
            except rm.Error:
                pass
        own, lonely, busy = comm.dup(), [comm.dup(), comm.dup()], comm.dup()
        for call in (own.recv, lonely[comm.rank].barrier, lambda: busy.all_reduce(bytes(2**20))):
            threading.Thread(target=forever, args=[call], daemon=True).start()
        time.sleep(0.1)
        comm.barrier()
    """
    assert jobs.run(tmp_path, 2, source).lines == []


def test_thread_that_outlives_the_main_one_still_communicates(tmp_path):
    source = """
        comm = rm.world()
        threading.Timer(0.2 * comm.rank, lambda: print(comm.all_reduce(1))).start()
    """
    assert jobs.run(tmp_path, 2, source).lines == ["2", "2"]


@pytest.mark.parametrize("flag", ["--zero-copy", "--no-zero-copy"])
def test_pending_calls_complete_at_exit(tmp_path, flag):
    source = """
        import numpy as np
        comm = rm.world()
        if comm.rank == 0:
            for count in (1, 2**22):
                comm.isend(np.arange(count), 1)
            comm.all_reduce(5, async_op=True)
            comm.irecv(1)
        else:
            time.sleep(0.3)
            print([np.array_equal(comm.recv(0), np.arange(count)) for count in (1, 2**22)])
            print(comm.all_reduce(1))
    """
    assert jobs.run(tmp_path, 2, source, flag).lines == ["6", "[True, True]"]


def test_pending_calls_that_nobody_answers_do_not_hold_up_the_exit(tmp_path):
    source = """
        comm = rm.world()
        comm.isend(bytes(2**24), 1 - comm.rank)
        pair = comm.dup(), comm.dup()
        pair[comm.rank].barrier(async_op=True)
    """
    assert jobs.run(tmp_path, 2, source, "--unexpected-bytes=0").lines == []


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_child_of_multiprocessing_leaves_properly(tmp_path, method):
    source = f"""
        import multiprocessing
        def child(fails):
            comm = rm.connect("store", 1, 2)
            1 / 0 if fails else comm.isend(bytes(2**24), 0)
        if __name__ == "__main__":
            for fails in (False, True):
                context = multiprocessing.get_context("{method}")
                context.Process(target=child, args=[fails]).start()
                comm = rm.connect("store", 0, 2)
                time.sleep(0.1)
                try:
                    print(len(comm.recv()))
                except rm.PeerError as error:
                    print(error.cause)
    """
    result = jobs.python(tmp_path, source, env=QUIET)
    assert result.out == f"{2**24}\nraised ZeroDivisionError: division by zero\n"


def test_exit_handler_registered_before_joining_can_communicate(tmp_path):
    source = """
        import atexit
        atexit.register(lambda: print(rm.world().all_reduce(1)))
        time.sleep(0.2 * rm.world().rank)
    """
    assert jobs.run(tmp_path, 2, source).lines == ["2", "2"]
