"""Interrupting, suspending and killing a job, and what it leaves behind."""

import os
import shlex
import signal

import jobs
import pytest

# Each rank is in another kind of wait, all for rank 0, which has a child.
WAITS = """
    comm = {}
    child = subprocess.Popen(["sleep", "1000"]) if comm.rank == 0 and {} else None
    wait = [
        lambda: time.sleep(1000),
        comm.barrier,
        lambda: comm.recv(0),
        lambda: comm.irecv(0).wait(),
    ][comm.rank]
    try:
        print("ready", comm.rank, os.getpid())
        child and print("child", child.pid)
        wait()
    except KeyboardInterrupt:
        print("interrupted")
        raise
"""


def asleep(pids):
    jobs.wait_until(lambda: all(jobs.state_of(pid) == "S" for pid in pids))
    return pids


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=str)
def test_signal_to_the_launcher_leaves_nothing(tmp_path, number):
    source = WAITS.format("rm.world()", True)
    with jobs.start(tmp_path, 4, source, "--grace=60", env={"TMPDIR": tmp_path}) as job:
        pids = asleep([*job.pids(4), int(job.expect("child")[0][0])])
        # What is mapped for sharing has no name, and so cannot outlive the processes.
        with open(f"/proc/{pids[1]}/maps") as maps:
            assert all("/memfd:" in line for line in maps if " rw-s " in line)
        job.send_signal(number)
        result = job.finish()
        jobs.assert_gone(pids)
    assert result.code == (-number if number == signal.SIGKILL else 128 + number)
    assert result.err.count("Traceback") == (number == signal.SIGINT)
    assert os.listdir(tmp_path) == ["job.py"]


def test_ctrl_c_interrupts_every_kind_of_wait(tmp_path):
    source = WAITS.format("rm.connect('store', rank, 4)", False).replace("raise", "time.sleep(999)")
    with jobs.start_each(tmp_path, range(4), source) as processes:
        asleep([process.pids(1)[0] for process in processes])
        for process in reversed(processes):
            process.send_signal(signal.SIGINT)
            process.expect("interrupted")


def test_ctrl_c_breaks_a_collective_but_not_a_receive(tmp_path):
    source = """
        comm = rm.world()
        broken = comm.dup()
        if comm.rank == 0:
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            for call in (comm.recv, broken.barrier):
                try:
                    signal.setitimer(signal.ITIMER_REAL, 0.3)
                    call()
                except KeyboardInterrupt:
                    pass
        comm.barrier()
        print(comm.sendrecv(comm.rank, dest=1 - comm.rank, source=1 - comm.rank))
        try:
            broken.barrier()
        except rm.PeerError as error:
            print(error.rank, error.cause)
    """
    cause = "0 left a collective with KeyboardInterrupt"
    assert jobs.run(tmp_path, 2, source, "--no-detect-deadlock").lines == ["0", cause, cause, "1"]


def test_ranks_may_handle_sigterm_inside_a_wait(tmp_path):
    source = """
        comm = rm.world()
        def save(*_):
            print("saved", other.all_reduce(1))
            sys.exit()
        other = comm.dup()
        signal.signal(signal.SIGTERM, save)
        print("ready", comm.rank, os.getpid())
        comm.recv() if comm.rank else time.sleep(1000)
    """
    with jobs.start(tmp_path, 2, source, "--grace=60") as job:
        asleep(job.pids(2))
        job.terminate()
        assert job.finish().lines[2:] == ["saved 2"] * 2


def test_second_signal_does_not_wait(tmp_path):
    source = """
        signal.signal(signal.SIGINT, lambda *_: print("ignored"))
        print("ready", 0, os.getpid())
        time.sleep(1000)
    """
    with jobs.start(tmp_path, 1, source, "--grace=1000") as job:
        pids = job.pids(1)
        job.send_signal(signal.SIGINT)
        job.expect("ignored")
        job.send_signal(signal.SIGINT)
        assert job.finish().code == 130
        jobs.assert_gone(pids)


def test_ctrl_z_suspends_the_whole_job(tmp_path):
    source = """
        comm = rm.world()
        print("ready", comm.rank, os.getpid())
        while not comm.broadcast(os.path.exists("go")):
            time.sleep(0.01)
    """
    with jobs.start(tmp_path, 2, source) as job:
        pids = [job.pid, *job.pids(2)]
        job.send_signal(signal.SIGTSTP)
        jobs.wait_until(lambda: all(jobs.state_of(pid) == "T" for pid in pids))
        (tmp_path / "go").touch()
        job.send_signal(signal.SIGCONT)
        assert len(job.finish().lines) == 2


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=str)
def test_launcher_is_ended_while_it_starts_the_ranks(tmp_path, number):
    with jobs.start(tmp_path, 16, "time.sleep(1000)", "--grace=0.2", start_new_session=True) as job:

        def members():
            found = []
            for pid in filter(str.isdigit, os.listdir("/proc")):
                try:
                    found += [pid] * (os.getsid(int(pid)) == job.pid and bool(jobs.state_of(pid)))
                except ProcessLookupError:
                    continue
            return found

        jobs.wait_until(lambda: len(members()) > 2)
        job.send_signal(number)
        assert job.finish().code in (-number, 128 + number)
        jobs.wait_until(lambda: not members(), "the ranks to end")


def test_two_jobs_at_once(tmp_path):
    source = """
        comm = rm.world()
        print("ready", comm.rank, os.getpid())
        while not comm.broadcast(os.path.exists("go")):
            assert comm.all_reduce(os.getppid()) == 2 * os.getppid()
            time.sleep(0.001)
    """
    with jobs.start(tmp_path, 2, source) as first, jobs.start(tmp_path, 2, source) as second:
        first.pids(2), second.pids(2)
        first.kill()
        (tmp_path / "go").touch()
        assert len(second.finish().lines) == 2


@pytest.mark.parametrize(
    ("n", "length"), [(2, 2**25), pytest.param(8, 2**26, marks=pytest.mark.exhaustive)]
)
def test_large_arrays_with_a_small_dev_shm(tmp_path, n, length):
    unshare = jobs.require_namespaces("--mount")
    source = f"""
        import numpy as np
        comm = rm.world()
        x = np.arange({length}, dtype=np.int32)
        x += comm.rank
        comm.all_reduce(x, out=x)
        expected = {n} * np.arange(0, {length}, 1021) + {sum(range(n))}
        print(np.array_equal(x[::1021], expected), os.listdir("/dev/shm"))
    """
    jobs.write(tmp_path, source)
    job = shlex.join([*jobs.RANKMESH, "run", "-n", str(n), "job.py"])
    command = f"mount -t tmpfs -o size=64m none /dev/shm && {job}"
    assert jobs.execute([*unshare, "sh", "-c", command], tmp_path).lines == ["True []"] * n
