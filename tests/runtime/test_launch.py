import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jobs
import numpy as np
import pytest

import rankmesh as rm


def test_closure_arguments_and_rank_order():
    scale = 10
    results = rm.launch(lambda comm, a: (comm.rank * scale + a, comm is rm.world()), 3, args=[1])
    assert results == [(1, True), (11, True), (21, True)]


def test_script_needs_no_guard_and_gets_its_own_classes_back(tmp_path):
    jobs.write(tmp_path, "STEP = 2", "beside.py")
    source = """
        import beside, dataclasses
        @dataclasses.dataclass
        class Point:
            x: int
        def main(comm):
            return comm.broadcast_object(Point(beside.STEP + int(sys.argv[1])))
        print(rm.launch(main, 2) == [Point(7)] * 2)
    """
    assert jobs.python(tmp_path, source, 5).lines == ["True"]


def test_module_that_launches_on_import_is_stopped(tmp_path):
    jobs.write(tmp_path, "def main(comm): pass\nrm.launch(main, 1)", "eager.py")
    assert "that module called launch again" in jobs.python(tmp_path, "import eager").err


def test_large_arguments_results_and_output(capfd):
    def echo(comm, x):
        print("x" * 2**20)
        return x + comm.rank

    x = np.arange(2**22)
    for rank, result in enumerate(rm.launch(echo, 2, args=(x,))):
        assert np.array_equal(result, x + rank)
    assert capfd.readouterr().out == ("x" * 2**20 + "\n") * 2


def test_traceback_shows_the_lines_of_a_notebook_cell(tmp_path):
    source = r"""
        import linecache
        cell = "def main(comm):\n    return 1 / comm.rank\n"
        linecache.cache["cell-7.py"] = len(cell), None, cell.splitlines(True), "cell-7.py"
        exec(compile(cell, "cell-7.py", "exec"))
        rm.launch(main, 1)
    """
    shown = 'File "cell-7.py", line 2, in main\n    return 1 / comm.rank'
    assert shown in jobs.python(tmp_path, source).err


def test_output_reaches_a_notebook(tmp_path):
    source = """
        import contextlib, io
        with contextlib.redirect_stdout(io.StringIO()) as cell:
            rm.launch(lambda comm: print("é"), 2)
        print(ascii(cell.getvalue()))
    """
    assert jobs.python(tmp_path, source).lines == [r"'\xe9\n\xe9\n'"]


def test_exception_is_the_ranks_own(capfd):
    def main(comm):
        if comm.rank == 2:
            raise KeyError("lost")
        comm.barrier()

    with pytest.raises(KeyError) as caught:
        rm.launch(main, 3)
    assert (caught.value.args, caught.value.rank) == (("lost",), 2)
    origin, others = caught.value.__notes__
    assert origin.startswith("Raised on rank 2:\nTraceback")
    assert 'in main\n    raise KeyError("lost")' in origin
    assert "worker.py" not in origin
    assert others == "ranks 0-1 then raised PeerError"
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("arguments", [(3,), (3, "nan"), (3, threading.Lock)], ids=str)
def test_exception_that_plain_pickling_garbles(arguments):
    class Diverged(ArithmeticError):
        def __init__(self, step, *detail):
            super().__init__(f"at step {step}")
            self.step = step
            self.detail = [each() if callable(each) else each for each in detail]

    def main(comm):
        raise Diverged(*arguments)

    with pytest.raises(Diverged) as caught:
        rm.launch(main, 1)
    assert (str(caught.value), caught.value.step, caught.value.rank) == ("at step 3", 3, 0)


def test_exception_whose_class_is_out_of_reach(tmp_path):
    jobs.write(tmp_path, "class Odd(Exception): pass", "only_there.py")

    def main(comm):
        sys.path.append(str(tmp_path))
        raise __import__("only_there").Odd("so")

    with pytest.raises(rm.PeerError, match=r"rank 0 raised Odd: so\nRaised on rank 0"):
        rm.launch(main, 1)


def test_what_cannot_be_pickled():
    with pytest.raises(TypeError, match="The function's result is pickled"):
        rm.launch(lambda comm: threading.Lock(), 1)
    with pytest.raises(TypeError, match="cannot pickle"):
        rm.launch(print, 1, args=[threading.Lock()])


@pytest.mark.parametrize(
    ("end", "cause"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "was killed by SIGKILL"),
        (lambda: sys.exit(3), "exited with code 3"),
        (lambda: os._exit(4), "exited with code 4"),
        (lambda: sys.exit("no data"), "exited with code 1: no data"),
        (lambda: rm.world().abort(5), "called abort(5)"),
    ],
)
def test_rank_that_ends_with_no_exception(end, cause):
    with pytest.raises(rm.PeerError) as caught:
        rm.launch(lambda comm: end() if comm.rank else comm.barrier(), 2)
    assert (caught.value.rank, caught.value.cause) == (1, cause)


def test_nested():
    def outer(comm):
        inner = rm.launch(lambda comm: comm.all_reduce(1), 1 + comm.rank)
        return inner, comm.all_reduce(1)

    assert rm.launch(outer, 2) == [([1], 2), ([2, 2], 2)]


def test_from_threads_at_once():
    def job(value):
        return rm.launch(lambda comm: comm.all_reduce(value), 2)

    affinity = os.sched_getaffinity(0)
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(job, [1, 10])) == [[2, 2], [20, 20]]
    assert os.sched_getaffinity(0) == affinity


def test_holds_nothing_afterwards_even_if_the_error_is_kept(tmp_path):
    source = """
        import gc
        gc.disable()
        launch, before = rm.launch, os.listdir("/proc/self/fd")
        launch(lambda comm: None, 2)
        try:
            launch(lambda comm: 1 / comm.rank, 2)
        except ZeroDivisionError as error:
            print(os.listdir("/proc/self/fd") == before, "memfd" in open("/proc/self/maps").read())
        try:
            os.wait()
        except ChildProcessError:
            print("no children")
    """
    assert jobs.python(tmp_path, source).lines == ["True False", "no children"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_ranks_end_with_their_caller(tmp_path, number):
    source = """
        def main(comm):
            print("ready", comm.rank, os.getpid())
            comm.barrier() if comm.rank else time.sleep(1000)
        rm.launch(main, 2)
    """
    with jobs.Started([sys.executable, jobs.write(tmp_path, source)], tmp_path) as caller:
        pids = caller.pids(2)
        caller.send_signal(number)
        assert caller.finish().code == -number
        jobs.assert_gone(pids)


@pytest.mark.parametrize(
    ("fn", "n", "error", "message"),
    [
        (print, 0, ValueError, "n must be from 1 to 256 ranks, not 0"),
        (print, 257, ValueError, "not 257"),
        (print, 2.0, TypeError, "n must be a whole number of ranks, not 2.0"),
        (2, print, TypeError, "fn must be a function"),
    ],
)
def test_bad_arguments(fn, n, error, message):
    with pytest.raises(error, match=message):
        rm.launch(fn, n)
