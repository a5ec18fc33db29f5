"""The launcher under ordinary bad conditions: a stalled reader, a full disk, low limits."""

import contextlib
import fcntl
import json
import os
import pty
import re
import select
import shlex
import signal
import subprocess
import sys
import time

import jobs
import pytest

FLOOD = """
    def main(comm):
        with open(f"pid{comm.rank}", "w") as file:
            file.write(str(os.getpid()))
        comm.barrier()
        while True:
            print("x" * 999)
"""


@contextlib.contextmanager
def stalled(directory, command, kind="pipe", streams=("stdout",)):
    """A job whose output has filled a file that nobody reads, and its ranks' process ids."""
    reader, writer = os.pipe() if kind == "pipe" else pty.openpty()
    try:
        with jobs.Started(command, directory, **dict.fromkeys(streams, writer)) as job:
            jobs.wait_until(lambda: not select.select([], [writer], [], 0)[1], "a full pipe")
            yield job, [int((directory / f"pid{rank}").read_text()) for rank in range(2)]
    finally:
        os.close(reader)
        os.close(writer)


@pytest.mark.parametrize(
    ("event", "kind", "streams"),
    [
        ("SIGTERM", "pipe", ["stdout", "stderr"]),
        ("kill", "pipe", ["stdout"]),
        pytest.param("SIGINT", "pipe", ["stdout"], marks=pytest.mark.exhaustive),
        pytest.param("kill", "terminal", ["stdout", "stderr"], marks=pytest.mark.exhaustive),
    ],
)
def test_a_job_ends_although_nothing_reads_its_output(tmp_path, event, kind, streams):
    script = jobs.write(tmp_path, FLOOD + "    main(rm.world())")
    command = [*jobs.RANKMESH, "run", "-n", 2, "--grace=0.2", script]
    with stalled(tmp_path, command, kind, streams) as (job, pids):
        number = signal.SIGKILL if event == "kill" else signal.Signals[event]
        os.kill(pids[1] if event == "kill" else job.pid, number)
        result = job.finish()
        jobs.assert_gone(pids)
    assert result.code == 128 + number
    if "stderr" not in streams:
        assert "dropped the rest of the output" in result.err
        assert event != "kill" or "rank 1 was killed by SIGKILL" in result.err


@pytest.mark.exhaustive
@pytest.mark.parametrize("error", ["PeerError", "KeyboardInterrupt"])
def test_launch_ends_although_nothing_reads_its_output(tmp_path, error):
    script = jobs.write(tmp_path, FLOOD + "    rm.launch(main, 2)")
    with stalled(tmp_path, [sys.executable, script]) as (job, pids):
        os.kill(*(pids[1], signal.SIGKILL) if error == "PeerError" else (job.pid, signal.SIGINT))
        assert error in job.finish().err
        jobs.assert_gone(pids)


def test_a_late_reader_loses_nothing_even_if_the_pipe_does_not_block(tmp_path):
    reader, writer = os.pipe()
    fcntl.fcntl(writer, fcntl.F_SETFL, os.O_NONBLOCK)
    source = "for n in range(3000): print(n, 'x' * 999, file=[sys.stdout, sys.stderr][n == 2999])"
    with jobs.start(tmp_path, 1, source, stdout=writer, stderr=writer) as job, open(reader) as pipe:
        jobs.wait_until(lambda: not select.select([], [writer], [], 0)[1], "a full pipe")
        os.close(writer)
        time.sleep(0.3)
        assert sorted(pipe) == sorted(f"{n} {'x' * 999}\n" for n in range(3000))
        assert job.finish().code == 0


def test_output_onto_a_full_disk(tmp_path):
    with open("/dev/full", "wb") as full:
        result = jobs.run(tmp_path, 1, "print(1)", stdout=full)
    assert result.code == 1
    assert result.err == "rankmesh: could not write the output: No space left on device\n"


def test_a_trace_onto_a_full_disk_is_one_line(tmp_path):
    (tmp_path / "t.json").symlink_to("/dev/full")
    line = f"rankmesh: could not write the trace to '{tmp_path}/t.json': No space left on device\n"
    result = jobs.run(tmp_path, 1, "rm.world().barrier(); sys.exit(7)", "--trace", "t.json")
    assert (result.code, result.err) == (7, f"rankmesh: rank 0 exited with code 7\n{line}")
    source = """
        print(rm.launch(lambda comm: comm.barrier() or 5, 1, trace="t.json"))
        comm = rm.connect("store", 0, 1, trace="t.json")
        comm.barrier()
    """
    assert jobs.python(tmp_path, source) == (0, b"[5]\n", 2 * line.encode())


def under_ulimit(directory, option, *command, **options):
    script = f"ulimit {option}; exec {shlex.join(map(str, command))}"
    return jobs.execute(["bash", "-c", script], directory, **options)


@pytest.mark.parametrize(
    "how", ["run", pytest.param("launch", marks=pytest.mark.exhaustive)], ids=str
)
def test_too_few_descriptors(tmp_path, how):
    script = jobs.write(tmp_path, "rm.launch(id, 6)" if how == "launch" else "rm.world().barrier()")
    command = [sys.executable] if how == "launch" else [*jobs.RANKMESH, "run", "-n", 6]
    result = under_ulimit(tmp_path, "-n 20", *command, script)
    found = re.search(r"open files \(ulimit -n\) is 20, and 6 ranks need (\d+)\n$", result.err)
    assert result.code == 1 and found, result
    assert how == "launch" or result.err.count("\n") == 1
    assert under_ulimit(tmp_path, f"-n {found[1]}", *command, script).lines == []


@pytest.mark.parametrize("limit", [2, 3], ids=["no process", "no thread"])
def test_too_few_processes(tmp_path, limit):
    if os.geteuid():
        pytest.skip("needs root, to become a user who has no other processes")
    # The limit goes by the real user, and the right to read everything keeps the files in reach.
    user = ["setpriv", f"--reuid={2**30 + os.getpid()}"]
    user += ["--inh-caps=+dac_override", "--ambient-caps=+dac_override"]
    if subprocess.run([*user, "true"], capture_output=True).returncode:
        pytest.skip("cannot become another user")
    script = jobs.write(tmp_path, "rm.world().barrier()")
    command = [*user, *jobs.RANKMESH, "run", "-n", 2, "--grace=0.2", script]
    result = under_ulimit(tmp_path, f"-u {limit}", *command)
    assert result.code == 1
    assert f"(ulimit -u) is {limit}, and 2 ranks need at least 10" in result.err
    assert result.err.count("File ") <= 1  # The user's line.
    assert under_ulimit(tmp_path, "-u 10", *command).lines == []


def test_a_rank_maps_the_jobs_tables_once(tmp_path):
    """A second mapping would take an eighth of a `ulimit -v` of 600 MiB."""
    source = """
        rm.world()
        maps = open("/proc/self/maps")
        print(sum(" 00000000 " in line and "memfd:rankmesh" in line for line in maps))
    """
    assert jobs.run(tmp_path, 1, source).lines == ["1"]


def test_a_handler_that_is_cut_short_is_told_of_grace(tmp_path):
    source = """
        if rm.world().rank:
            signal.signal(signal.SIGINT, lambda *_: time.sleep(1000))
        else:
            signal.signal(signal.SIGINT, lambda *_: os._exit(0))
        print("ready", rm.world().rank, os.getpid())
        time.sleep(1000)
    """
    with jobs.start(tmp_path, 2, source, "--grace=0.5") as job:
        job.pids(2)
        job.send_signal(signal.SIGINT)
        result = job.finish()
    assert result.code == 130
    assert re.fullmatch(r"rankmesh: killed rank.*1, .* 0.5 s after SIGINT.*--grace.*\n", result.err)


def test_terminal_escapes_stay_text(tmp_path):
    source = r"""
        if rm.world().rank:
            raise ValueError("é\x1b]0;title\x07\x9b2J\r\u202e")
        print("ready")
        time.sleep(1000)
    """
    script = jobs.write(tmp_path, source, "a\x1b[2J\udcff.py")
    with jobs.Started([*jobs.RANKMESH, "run", "-n", 2, "--grace=60", script], tmp_path) as job:
        job.expect("ready")
        report = jobs.wait_until(lambda: job.so_far().err)
        table = jobs.execute([*jobs.RANKMESH, "status", job.pid], tmp_path).out
        listed = jobs.execute([*jobs.RANKMESH, "status", "--json", job.pid], tmp_path).out
    for text in (report, table):
        assert r"ValueError: é\x1b]0;title\x07\x9b2J\r\u202e" in text
        assert r"a\x1b[2J\udcff.py" in text
        assert text.replace("\n", "").isprintable()
    assert "\x1b]0" in json.loads(listed)[0]["ranks"][1]["doing"] and "\x1b" not in listed


DEBUGGED = """
    def main(comm):
        x = 40 + comm.rank
        if comm.rank == 1:
            breakpoint()
        comm.barrier()
        __import__("pdb").set_trace()
        print("sum", comm.all_reduce(x))
"""


@pytest.mark.parametrize("how", ["run", "launch"])
def test_a_debugger_prompts_on_any_rank(tmp_path, how):
    start = (
        "    main(rm.world())" if how == "run" else "    rm.launch(main, 2); print('got', input())"
    )
    command = [*jobs.RANKMESH, "run", "-n", 2] if how == "run" else [sys.executable]
    command = ["setsid", "--ctty", *command, jobs.write(tmp_path, DEBUGGED + start)]
    keyboard, terminal = pty.openpty()
    screen = bytearray()

    def shows(pattern):
        while not (found := re.search(pattern, bytes(screen))):
            assert b"BdbQuit" not in screen
            assert select.select([keyboard], [], [], jobs.TIMEOUT)[0], screen
            screen.extend(os.read(keyboard, 4096))
        del screen[: found.end()]
        return found

    with jobs.Started(command, tmp_path, stdin=terminal, stdout=terminal, stderr=terminal) as job:
        ranks = []
        for _ in range(3):
            ranks.append(int(shows(rb"rank (\d) \(Pdb\) ")[1]))
            os.write(keyboard, b"p x * 100\n")
            shows(rb"(?s)%d00.*?\(Pdb\) " % (40 + ranks[-1]))
            os.write(keyboard, b"continue\n")
        assert ranks in ([1, 0, 1], [1, 1, 0])
        shows(b"sum 81")
        if how == "launch":  # The caller has its terminal back.
            os.write(keyboard, b"Ada\n")
            shows(b"got Ada")
        assert job.finish().code == 0
    os.close(keyboard)
    os.close(terminal)


def test_debuggers_share_piped_commands(tmp_path):
    with jobs.start(tmp_path, 2, DEBUGGED + "    main(rm.world())", stdin=subprocess.PIPE) as job:
        job.communicate(b"p x * 100\nc\n" * 3)
        result = job.finish()
    assert (result.code, result.err) == (0, "")
    assert sorted(re.findall(r"\(Pdb\) (\d+)", result.out)) == ["4000", "4100", "4100"]
