import json
import os
import shlex
import signal

import jobs

PROGRAM = """
    comm = rm.world()
    print("ready", comm.rank, os.getpid())
    if comm.rank == 0:
        time.sleep(1000)
    if comm.rank < 3:
        comm.recv(comm.rank - 1, tag=5)
"""


def status(directory, *arguments):
    return jobs.execute([*jobs.RANKMESH, "status", *arguments], directory)


def rows_once(directory, pid, doings):
    def settled():
        (job,) = json.loads(status(directory, "--json", pid).out)
        return [row["doing"] for row in job["ranks"]] == doings and job["ranks"]

    return jobs.wait_until(settled, doings)


def test_shows_what_each_rank_does(tmp_path):
    doings = ["computing", "recv(source=0, tag=5)", "recv(source=1, tag=5)", "has finished"]
    with jobs.start(tmp_path, 4, PROGRAM) as job:
        pids = job.pids(4)
        rows = rows_once(tmp_path, job.pid, doings)
        assert [row["pid"] for row in rows] == pids
        assert [row["line"] for row in rows] == ["job.py:5", "job.py:7", "job.py:7", ""]
        assert [row["waits_for"] for row in rows] == [[], [0], [1], []]
        assert all(0 <= row["seconds"] < 2 * jobs.TIMEOUT for row in rows)

        table = [" ".join(line.split()) for line in status(tmp_path, pids[2]).out.splitlines()]
        assert table[:2] == [f"The job of process {pids[2]}", "rank pid doing for line waits for"]
        assert table[3].startswith(f"1 {pids[1]} recv(source=0, tag=5) on 'world' ")
        assert table[3].endswith(" s job.py:7 rank 0")

        for pid in pids[:2]:
            os.kill(pid, signal.SIGSTOP)
        rows_once(tmp_path, job.pid, ["suspended", f"suspended in {doings[1]}", *doings[2:]])


def test_rank_that_has_not_joined(tmp_path):
    with jobs.start(tmp_path, 1, "print('ready'); time.sleep(1000)") as job:
        job.expect("ready")
        rows_once(tmp_path, job.pid, ["has not joined yet"])


def test_without_a_pid_finds_every_job(tmp_path):
    # A namespace hides whatever other jobs this user is running.
    unshare = jobs.require_namespaces("--pid", "--kill-child", "--mount-proc")
    jobs.write(tmp_path, "rm.world(); open(sys.argv[1], 'w'); time.sleep(1000)")
    command = f"""
        rankmesh() {{ {shlex.join(jobs.RANKMESH)} "$@"; }}
        rankmesh status
        rankmesh run -n 1 job.py a & rankmesh run -n 2 job.py b &
        until [ -e a -a -e b ]; do sleep 0.05; done
        rankmesh status --json
    """
    result = jobs.execute([*unshare, "sh", "-c", command], tmp_path)
    assert result.err == "Error: no rankmesh job is running\n"
    assert sorted(len(job["ranks"]) for job in json.loads(result.out)) == [1, 2]


def test_process_that_is_no_job(tmp_path):
    with jobs.Started(["sleep", "1000"], tmp_path) as process:
        result = status(tmp_path, process.pid)
    assert result == (1, b"", b"Error: process %d is not part of a rankmesh job\n" % process.pid)
    assert status(tmp_path, 2**30).err == f"Error: there is no process {2**30}\n"
