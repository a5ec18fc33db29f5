"""One rank fails, and the others and the user hear why."""

import signal

import jobs
import pytest

KILL = "os.kill(os.getpid(), signal.SIGKILL)"

# Rank 0 is in a blocking call when rank 1 ends, and has requests pending. It then tries more calls.
SURVIVOR = """
    comm = {join}
    other = comm.dup()
    if comm.rank == 1:
        comm.recv(0)
        time.sleep(0.05)
        {end}
    pending = [comm.irecv(1), comm.irecv(), other.all_reduce(1, async_op=True)]
    comm.send(0, 1)
    calls = [comm.barrier, *(request.wait for request in pending), comm.barrier, other.barrier]
    for call in [*calls, lambda: comm.recv(1), lambda: comm.send(bytes(2**24), 1)]:
        try:
            call()
        except rm.PeerError as error:
            print(error.rank, error.cause)
"""


@pytest.mark.parametrize(
    ("end", "cause", "code"),
    [
        ("raise KeyError('k')", "raised KeyError: 'k'", 1),
        ("sys.exit(0)", "has finished", 0),
        ("sys.exit(3)", "exited with code 3", 3),
        ("os._exit(0)", "has finished", 0),
        (KILL, "was killed by SIGKILL", 137),
    ],
)
def test_end_reaches_every_call_under_the_launcher(tmp_path, end, cause, code):
    result = jobs.run(tmp_path, 2, SURVIVOR.format(join="rm.world()", end=end), "--grace=60")
    assert (result.code, result.out) == (code, f"1 {cause}\n" * 8)


@pytest.mark.parametrize(
    ("end", "cause"),
    [
        ("raise KeyError('k')", "raised KeyError: 'k'"),
        ("sys.exit(0)", "has finished"),
        (KILL, "exited or was killed"),
    ],
)
def test_end_reaches_every_call_under_connect(tmp_path, end, cause):
    source = SURVIVOR.format(join="rm.connect('store', rank, 2)", end=end)
    survivor, other = jobs.run_each(tmp_path, range(2), source)
    assert survivor.lines == [f"1 {cause}"] * 8
    assert other.err.count("KeyError: 'k'") == ("KeyError" in end)


def test_exception_reaches_a_job_that_ranks_connected_themselves(tmp_path):
    source = SURVIVOR.format(join="rm.connect('store', rm.world().rank, 2)", end="1 / 0")
    result = jobs.run(tmp_path, 2, source, "--grace=60")
    assert result.out == "1 raised ZeroDivisionError: division by zero\n" * 8


def test_root_cause_is_shown_once_and_first(tmp_path):
    source = """
        with rm.world().dup() as comm:
            comm.barrier()
            if comm.rank == 2:
                print("last words", file=sys.stderr)
                int("two")
            comm.barrier()
    """
    result = jobs.run(tmp_path, 4, source, "--grace=60")
    assert result.code == 1
    assert result.err.splitlines() == [
        "last words",
        "rankmesh: rank 2 failed:",
        "Traceback (most recent call last):",
        f'  File "{tmp_path}/job.py", line 6, in <module>',
        '    int("two")',
        "ValueError: invalid literal for int() with base 10: 'two'",
        "rankmesh: ranks 0-1, 3 then raised PeerError",
    ]


def test_many_errors_of_one_type_do_not_bury_the_first(tmp_path):
    result = jobs.run(tmp_path, 6, "raise KeyError(os.getpid())", "--grace=60")
    assert result.err.count("KeyError") == 3
    assert result.err.endswith("then raised KeyError\n")


def test_rank_that_ends_before_joining(tmp_path):
    source = """
        try:
            os.mkdir("first")
        except FileExistsError:
            rm.world().barrier()
    """
    result = jobs.run(tmp_path, 2, source)
    assert result.code == 1
    assert result.err.endswith("has finished\n")


def test_five_steps_against_six(tmp_path):
    source = """
        comm = rm.world()
        for step in range(5 + comm.rank):
            comm.all_reduce(1.5)
    """
    result = jobs.run(tmp_path, 2, source)
    assert result.code == 1
    last = result.err.splitlines()[-1]
    assert last.startswith("rankmesh.PeerError: all_reduce(")
    assert last.endswith("on 'world' at job.py:4 failed on rank 1: rank 0 has finished")


def test_ranks_that_do_not_need_the_lost_one_go_on(tmp_path):
    source = f"""
        comm = rm.world()
        pair = comm.subgroup([0, 1])
        if comm.rank == 2:
            {KILL}
        try:
            comm.barrier()
        except rm.PeerError:
            print(pair.all_reduce(1))
    """
    result = jobs.run(tmp_path, 3, source, "--grace=60")
    assert result == (137, b"2\n2\n", b"rankmesh: rank 2 was killed by SIGKILL\n")


def test_survivors_are_asked_to_stop_and_then_killed(tmp_path):
    source = """
        comm = rm.world()
        if comm.rank == 2:
            signal.signal(signal.SIGTERM, lambda *_: print("asked"))
        print("ready", comm.rank, os.getpid())
        comm.barrier()
        time.sleep(1000) if comm.rank else sys.exit(5)
    """
    with jobs.start(tmp_path, 3, source, "--grace=1") as job:
        result = job.finish()
        jobs.assert_gone(job.pids(3))
    assert result.code == 5
    assert "asked" in result.out
    assert result.err.endswith("code 5\nrankmesh: stopped ranks 1-2, still running 1 s later\n")


ABORT = """
    comm = {}
    comm.barrier()
    if comm.rank == 1:
        print("giving up", end="")
        comm.abort({})
    try:
        comm.recv(1) if comm.rank else time.sleep(1000)
    finally:
        print("went on")
"""


@pytest.mark.parametrize("code", [42, 0])
def test_abort_under_the_launcher(tmp_path, code):
    result = jobs.run(tmp_path, 3, ABORT.format("rm.world()", code), "--grace=1000")
    assert result == (code, b"giving up", b"rankmesh: rank 1 called abort(%d)\n" % code)


def test_abort_under_connect(tmp_path):
    results = jobs.run_each(tmp_path, range(3), ABORT.format("rm.connect('store', rank, 3)", 42))
    assert results == [(42, b"", b""), (42, b"giving up", b""), (42, b"", b"")]


def test_abort_after_a_failure_sets_the_code(tmp_path):
    source = """
        comm = rm.world()
        try:
            comm.barrier() if comm.rank else 1 / 0
        except rm.PeerError:
            comm.abort(9)
    """
    result = jobs.run(tmp_path, 2, source, "--grace=60")
    assert result.code == 9
    assert "ZeroDivisionError" in result.err


def test_late_rank_is_waited_for(tmp_path):
    source = """
        try:
            os.mkdir("first")
        except FileExistsError:
            time.sleep(2)
        print(rm.world().all_reduce(1))
    """
    assert jobs.run(tmp_path, 2, source, "--grace=0").lines == ["2", "2"]


def test_both_send_first(tmp_path):
    source = """
        comm = rm.world()
        comm.send(bytes([comm.rank]) * 8_000_000, 1 - comm.rank)
        print(bytes(comm.recv()) == bytes([1 - comm.rank]) * 8_000_000)
    """
    assert jobs.run(tmp_path, 2, source).lines == ["True"] * 2


def test_crash_is_reported(tmp_path):
    source = """
        import ctypes, resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        comm = rm.world()
        comm.barrier() if comm.rank else ctypes.string_at(0)
    """
    result = jobs.run(tmp_path, 2, source)
    assert result.code == 128 + signal.SIGSEGV
    assert result.err.startswith("rankmesh: rank 0 was killed by SIGSEGV\n")
