import os
import pty
import select
import shlex
import subprocess
import sys
import zipfile
from collections import Counter

import jobs
import pytest

from rankmesh.bootstrap import cores


def rankmesh_run(directory, *arguments, **options):
    return jobs.execute([*jobs.RANKMESH, "run", *arguments], directory, **options)


def test_lines_stay_whole_and_in_order(tmp_path):
    source = r"""
        mark = b"%d\xff" % rm.world().rank
        for number in range(300):
            for fd in (1, 2):
                for piece in (b"%d " % number, mark * (50_000 if number % 100 == 0 else 9), b"\n"):
                    os.write(fd, piece)
    """
    result = jobs.run(tmp_path, 3, source, "--label")
    assert result.code == 0
    for stream in (result.stdout, result.stderr):
        lines = stream.splitlines()
        assert len(lines) == 900
        for rank in range(3):
            label, mark = b"[%d] " % rank, b"%d\xff" % rank
            assert [line for line in lines if line.startswith(label)] == [
                label + b"%d " % n + mark * (50_000 if n % 100 == 0 else 9) for n in range(300)
            ]


def test_blank_and_unfinished_lines(tmp_path):
    result = jobs.run(tmp_path, 2, r"print('\n\nend', end='')", "--label")
    assert Counter(result.lines) == {"[0] ": 2, "[1] ": 2, "[0] end": 1, "[1] end": 1}


def test_piped_input_goes_to_rank_0_and_bytes_pass_unchanged(tmp_path):
    data = bytes(range(256)) * 4000
    source = """
        data = sys.stdin.buffer.read()
        assert bool(data) == (rm.world().rank == 0)
        sys.stdout.buffer.write(data)
    """
    with jobs.start(tmp_path, 2, source, stdin=subprocess.PIPE) as job:
        job.communicate(data)
        assert job.finish() == (0, data, b"")


@pytest.mark.parametrize(("keys", "shown"), [(b"\x04", b"EOFError"), (b"\x03", b"Interrupt")])
def test_terminal(tmp_path, keys, shown):
    source = """
        comm = rm.world()
        for turn in range(2):
            name = comm.broadcast_object(None if comm.rank else input(f"name {turn}? "))
            print("hello", name, comm.rank)
            comm.barrier()
    """
    keyboard, terminal = pty.openpty()
    screen = bytearray()

    def shows(text):
        while text not in screen:
            assert select.select([keyboard], [], [], jobs.TIMEOUT)[0], screen
            screen.extend(os.read(keyboard, 4096))

    command = ["setsid", "--ctty", *jobs.RANKMESH, "run", "-n", 2, jobs.write(tmp_path, source)]
    with jobs.Started(command, tmp_path, stdin=terminal, stdout=terminal, stderr=terminal) as job:
        shows(b"name 0? ")
        os.write(keyboard, b"Ada\n")
        shows(b"hello Ada 1")
        shows(b"name 1? ")
        os.write(keyboard, keys)
        shows(shown)
        assert job.finish().code == (130 if keys == b"\x03" else 1)
    os.close(keyboard)
    os.close(terminal)


def test_reader_that_leaves_ends_the_job_quietly(tmp_path):
    source = "while True: print(rm.world().all_reduce(1))"
    with jobs.start(tmp_path, 2, source, stdout=subprocess.PIPE) as job:
        assert job.stdout.readline() == b"2\n"
        job.stdout.close()
        assert job.finish() == (141, b"", b"")


def test_closed_standard_streams(tmp_path):
    jobs.write(tmp_path, "print(1); print(rm.world().all_reduce(1), file=sys.stderr)")
    command = f"{shlex.join(jobs.RANKMESH)} run -n 2 job.py <&- >&-"
    assert jobs.execute(["sh", "-c", command], tmp_path) == (0, b"", b"2\n2\n")


def test_a_rank_inherits_no_stray_descriptor(tmp_path):
    source = "print('/unrelated' in subprocess.getoutput(f'ls -l /proc/{os.getpid()}/fd'))"
    with open(tmp_path / "unrelated", "w") as file:
        assert jobs.run(tmp_path, 2, source, pass_fds=[file.fileno()]).lines == ["False"] * 2


def test_binding_and_thread_limits(tmp_path):
    cpus = os.sched_getaffinity(0)
    if (usable := cores.usable_cores(cpus)) < 2:
        pytest.skip("needs two cores")
    source = """
        names = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"
        print((os.sched_getaffinity(0), [os.environ.get(name) for name in names]))
    """

    def reports(n, *flags, **env):
        return [eval(line) for line in jobs.run(tmp_path, n, source, *flags, env=env).lines]

    (first, threads), (second, _) = reports(2)
    assert first.isdisjoint(second) and len(first) == len(second) == len(cpus) // 2
    assert threads == [str(usable // 2)] * 3
    assert reports(2, "--no-bind", OMP_NUM_THREADS=5) == [(cpus, ["5", None, None])] * 2
    if usable < 16:
        assert reports(usable + 1, MKL_NUM_THREADS=7) == [(cpus, ["1", "1", "7"])] * (usable + 1)


def test_bound_ranks_lead_sessions_unless_the_job_is_nice(tmp_path):
    if cores.usable_cores(os.sched_getaffinity(0)) < 2 or os.nice(0):
        pytest.skip("needs two cores, at the usual priority")
    script = jobs.write(tmp_path, "print(os.getsid(0) == os.getpid(), os.getpgrp() == os.getpid())")

    def leads(*flags, before=()):
        command = [*before, *jobs.RANKMESH, "run", "-n", 2, *flags, script]
        return jobs.execute(command, tmp_path).lines

    assert leads() == ["True True"] * 2
    assert leads("--no-bind") == leads(before=["nice"]) == ["False True"] * 2
    like_condas = """if True:
        import os, runpy
        def refuse(*_, **__):
            raise NotImplementedError("setsid unavailable on this platform")
        os.posix_spawnp = refuse
        runpy.run_module("rankmesh", run_name="__main__")
    """
    command = [sys.executable, "-c", like_condas, "run", "-n", 2, script]
    assert jobs.execute(command, tmp_path).lines == ["True True"] * 2


@pytest.mark.parametrize(
    ("statement", "code", "report"),
    [
        ("sys.exit()", 0, ""),
        ("sys.exit(7)", 7, "rankmesh: rank 1 exited with code 7\n"),
        ("sys.exit('no data')", 1, "rankmesh: rank 1 exited with code 1: no data\n"),
        ("os._exit(9)", 9, "rankmesh: rank 1 exited with code 9\n"),
        ("os.kill(os.getpid(), signal.SIGKILL)", 137, "rankmesh: rank 1 was killed by SIGKILL\n"),
        ("__import__('atexit').register(os._exit, 3)", 3, "rankmesh: rank 1 exited with code 3\n"),
    ],
)
def test_exit_code(tmp_path, statement, code, report):
    result = jobs.run(tmp_path, 2, f"if rm.world().rank: {statement}", "--grace=60")
    assert (result.code, result.err) == (code, report)


def test_syntax_error_is_shown_once(tmp_path):
    result = jobs.run(tmp_path, 3, "def", "--grace=60")
    assert result.code == 1
    assert result.err.count("SyntaxError") == 1
    assert "rank.py" not in result.err
    assert result.err.endswith("failed in the same way\n")


@pytest.mark.parametrize("target", ["app/__main__.py", "app", "app.zip", "-m app", "-m app.tool"])
def test_main_is_as_under_plain_python(tmp_path, target):
    source = """
        import __main__, atexit, pickle
        print(sys.argv, sys.path, __name__, __file__, __package__, __spec__ and __spec__.name)
        print(sorted(vars(__main__)), vars(__main__) is globals())
        class Own: pass
        atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Own())))))
    """
    jobs.write(tmp_path, source, "app/tool.py")
    with zipfile.ZipFile(tmp_path / "app.zip", "w") as archive:
        archive.write(jobs.write(tmp_path, source, "app/__main__.py"), "__main__.py")
    arguments = [*target.split(), "-n", "3", "--help", "--", "", "a b", "--label", "-m"]
    expected = jobs.execute([sys.executable, *arguments], tmp_path).lines
    assert rankmesh_run(tmp_path, "-n", 1, *arguments).lines == expected


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_multiprocessing_in_a_rank(tmp_path, method):
    source = f"""
        import multiprocessing
        def size(_):
            return rm.world().size
        if __name__ == "__main__":
            comm = rm.world()
            if comm.rank == 0:
                with multiprocessing.get_context("{method}").Pool(1) as pool:
                    print(pool.map(size, "ab"))
            print(comm.all_reduce(1))
    """
    env = {"PYTHONWARNINGS": "ignore::DeprecationWarning"}
    result = jobs.run(tmp_path, 2, source, env=env)
    assert (result.code, sorted(result.out.splitlines())) == (0, ["2", "2", "[1, 1]"]), result
    warning, line = result.err.splitlines()
    assert "job.py:4: RuntimeWarning: this process is a worker of rank 0" in warning
    assert line.strip() == "return rm.world().size"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-n 0 job.py", "0 is not in the range 1<=x<=256"),
        ("job.py", "Missing option '-n'"),
        ("-n 2 jbo.py", "there is no script 'jbo.py'"),
        ("-n 2 --timeout soon job.py", "timeout must be a positive number of seconds, not 'soon'"),
    ],
)
def test_bad_command_line(tmp_path, arguments, message):
    jobs.write(tmp_path, "print('ran')")
    result = rankmesh_run(tmp_path, *arguments.split())
    assert (result.code, result.out) == (2, "")
    assert message in result.err


def test_missing_module_is_reported_once(tmp_path):
    result = rankmesh_run(tmp_path, "-n", 3, "-m", "nowhere")
    assert (result.code, result.err.count("No module named nowhere")) == (1, 1)


@pytest.mark.exhaustive
def test_many_more_ranks_than_cores_and_descriptors(tmp_path):
    jobs.write(tmp_path, "print('up')")
    command = f"ulimit -Sn 32; {shlex.join(jobs.RANKMESH)} run -n 24 job.py"
    assert jobs.execute(["sh", "-c", command], tmp_path).lines == ["up"] * 24
