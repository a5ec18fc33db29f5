"""Ordinary mpi4py scripts under `rankmesh run --mpi4py`."""

import sys
from pathlib import Path

import jobs
import pytest

PRELUDE = "import sys, numpy as np; from mpi4py import MPI; comm = MPI.COMM_WORLD"


def run(directory, n, source):
    script = jobs.write(directory, source, prelude=PRELUDE)
    return jobs.execute([*jobs.RANKMESH, "run", "--mpi4py", "-n", n, script], directory)


def rows_of(report):
    return [" ".join(line.split()) for line in report.splitlines()]


def test_a_mismatched_allreduce_names_the_lines(tmp_path):
    source = """
        if comm.rank == 0:
            comm.Allreduce(np.ones(4), np.empty(4))
        else:
            comm.Allreduce([np.ones(4, "f"), MPI.FLOAT], np.empty(4, "f"))
    """
    result = run(tmp_path, 2, source)
    assert result.code == 1 and "MismatchError: ranks disagree" in result.err
    assert "rank 0 all_reduce(float64[4], op=sum) job.py:3" in rows_of(result.err)
    assert "rank 1 all_reduce(float32[4], op=sum) job.py:5" in rows_of(result.err)


@pytest.mark.parametrize(("call", "shown"), [("recv(None, %d)", "recv"), ("ssend(1, %d)", "send")])
def test_a_deadlock_names_the_lines(tmp_path, call, shown):
    result = run(tmp_path, 2, f"if comm.rank == 0:\n comm.{call % 1}\nelse:\n comm.{call % 0}")
    assert result.code == 1 and "DeadlockError" in result.err
    for line in ("job.py:3", "job.py:5"):
        assert any(line in row and f"{shown}(" in row for row in rows_of(result.err)), result.err


@pytest.mark.parametrize("error", ["KeyboardInterrupt", "InterruptedError"])
def test_interrupted_calls_lose_no_message(tmp_path, error):
    source = f"""
        import signal, time

        def interrupt(*_):
            raise {error}

        def interrupted(call, *args):
            signal.signal(signal.SIGALRM, interrupt)
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            try:
                call(*args)
            except {error}:
                print("interrupted")

        if comm.rank == 0:
            comm.send("a", 1, 1)
            comm.Barrier()
            while not comm.Iprobe(1, 9):
                time.sleep(0.01)
            comm.send("b", 1, 2)
            comm.Send(np.ones(1), 1, 3)
            comm.Barrier()
        else:
            requests, x = [comm.irecv(None, 0, tag) for tag in (1, 2)], np.zeros(1)
            comm.Barrier()
            interrupted(MPI.Request.waitall, requests)
            interrupted(comm.Sendrecv, np.ones(1), 0, 0, x, 0, 3)
            interrupted(comm.Sendrecv_replace, x, 0, 0, 0, 3)
            comm.send(None, 0, 9)
            comm.Barrier()
            print(MPI.Request.waitall(requests), any(requests), comm.Iprobe(0, 3), x)
    """
    result = run(tmp_path, 2, source)
    assert result.out.splitlines() == [*["interrupted"] * 3, "['a', 'b'] False True [0.]"], result


@pytest.mark.parametrize(
    ("how", "error"),
    [
        ("lines", "InterruptedError"),
        (100, "KeyboardInterrupt"),
        pytest.param("lines", "KeyboardInterrupt", marks=pytest.mark.exhaustive),
        pytest.param(5000, "KeyboardInterrupt", marks=pytest.mark.exhaustive),
    ],
)
def test_a_call_that_is_interrupted_anywhere_can_be_made_again(tmp_path, how, error):
    script = Path(__file__).with_name("interrupted.py")
    assert int(jobs.execute([sys.executable, script, how, error], tmp_path).lines[0]) > 100


def test_a_set_of_names_is_reduced_to_one_order(tmp_path):
    source = """
        names = [f"{comm.rank}-{each}" for each in range(9)]
        print(comm.allreduce(names, op=lambda a, b: list(set(a + b))))
    """
    first, second = run(tmp_path, 2, source).lines
    assert first == second and first.count("-") == 18


@pytest.mark.parametrize("pause", [0, 0.05])  # In which a thread takes the receive over.
def test_a_dropped_receive_that_fails_warns_and_an_awaited_one_raises(tmp_path, pause):
    source = f"""
        import time
        comm.Irecv(np.zeros(1), 0)
        time.sleep({pause})
        held = comm.Irecv(np.zeros(2), 0)
        for n in (3, 4):
            comm.Send(np.ones(n), 0)
        comm.Barrier()
        try:
            held.Wait()
        except MPI.Exception:
            print("raised")
    """
    result = run(tmp_path, 1, source)
    assert result.out == "raised\n" and result.err.count("never waited for") == 1
    assert "float64[3]" in result.err


def test_a_failed_waitall_ends_the_requests_up_to_the_one_that_failed(tmp_path):
    source = """
        requests = [comm.Irecv(np.zeros(n), 0) for n in (2, 1, 2)]
        for _ in requests:
            comm.Send(np.ones(2), 0)
        try:
            MPI.Request.Waitall(requests)
        except MPI.Exception as error:
            print(error == MPI.ERR_TRUNCATE, list(map(bool, requests)))
    """
    assert run(tmp_path, 1, source).lines == ["True [False, False, True]"]


def test_spawned_children_get_the_adapter_and_other_jobs_do_not(tmp_path):
    child = """
        import mpi4py.rc
        parent = MPI.Comm.Get_parent()
        parent.gather((MPI.get_vendor()[0], comm.rank, comm.size, sys.argv[1]), 0)
        parent.Disconnect()
        assert not MPI.Comm.Get_parent()
    """
    jobs.write(tmp_path, child, "child.py", PRELUDE)
    source = """
        args = [["child.py", "a"], ["-m", "mpi4py", "child.py", "b"]]
        children = comm.Spawn_multiple([sys.executable] * 2, args)
        print(children.gather(None, MPI.ROOT))
        children.Disconnect()
    """
    assert run(tmp_path, 1, source).lines == ["[('rankmesh', 0, 2, 'a'), ('rankmesh', 1, 2, 'b')]"]

    source = "import importlib.util as u; print('rankmesh' in u.find_spec('mpi4py').origin[-60:])"
    pytest.importorskip("mpi4py")
    assert jobs.run(tmp_path, 1, source).lines == ["False"]


def test_what_is_not_provided_says_so(tmp_path):
    source = """
        for make in (lambda: MPI.Register_datarep("mine", print, print, len), MPI.Open_port):
            try:
                make()
            except NotImplementedError as error:
                print(error)
    """
    first, second = run(tmp_path, 1, source).out.splitlines()
    assert "conversion functions" in first and "ports" in second


@pytest.mark.exhaustive
@pytest.mark.timeout(900)
def test_mpi4py_fft(tmp_path):
    """It is built from its source distribution, which needs FFTW's headers."""
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path, "mpi4py-fft"]
    with jobs.Started(pip, tmp_path) as installing:
        assert installing.wait(800) == 0, installing.so_far().err
    source = """
        from mpi4py_fft import PFFT, newDistArray
        whole = np.random.default_rng(0).standard_normal((18, 21, 16))
        for grid in [(4,), (2, 2)]:
            fft = PFFT(comm, whole.shape, grid=grid)
            u = newDistArray(fft, False)
            u[:] = whole[u.local_slice()]
            spectrum = fft.forward(u, newDistArray(fft, True))
            expected = np.fft.rfftn(whole, norm="forward")[spectrum.local_slice()]
            assert spectrum.size < whole.size / 4 and np.allclose(spectrum, expected, atol=1e-14)
            assert np.allclose(fft.backward(spectrum), whole[u.local_slice()])
            fft.destroy()
        print(MPI.get_vendor()[0])
    """
    assert run(tmp_path, 4, source).lines == ["rankmesh"] * 4


@pytest.mark.exhaustive
def test_only_a_programs_first_tensor_is_read_in_python(tmp_path):
    pytest.importorskip("torch")
    source = """
        import torch
        x, y, entered = torch.arange(3.0), torch.zeros(3), []
        for _ in range(2):
            comm.Allreduce(x, y)
        x += 1
        sys.setprofile(lambda frame, event, _: event == "call" and entered.append(frame))
        comm.Allreduce(x, y)
        sys.setprofile(None)
        print(y.tolist(), entered)
    """
    assert run(tmp_path, 1, source).lines == ["[1.0, 2.0, 3.0] []"]


def test_startall_keeps_the_order_of_sends_and_of_receives(tmp_path):
    source = """
        other, got = 1 - comm.rank, np.zeros((70, 1))
        sent = np.arange(70.0).reshape(70, 1) + 100 * comm.rank
        requests = []
        for x, y in zip(sent, got):
            requests += [comm.Recv_init(y, other), comm.Send_init(x, other)]
        for step in range(3):
            MPI.Prequest.Startall(requests)
            MPI.Request.Waitall(requests)
            assert got.ravel().tolist() == [100 * other + step + n for n in range(70)]
            sent += 1
        print("in order")
    """
    assert run(tmp_path, 2, source).lines == ["in order"] * 2
