"""The two hosts themselves, with no rankmesh on them."""

import os
import sys
from pathlib import Path

import jobs
import pytest

from benchmarks import hosts as harness

pytestmark = pytest.mark.timeout(120)

PRELUDE = "import os, socket, time, numpy as np; from mpi4py import MPI; comm = MPI.COMM_WORLD"


@pytest.fixture
def hosts():
    try:
        with harness.Hosts() as made:
            yield made
    except harness.Unavailable as reason:
        pytest.skip(str(reason))


def start(hosts, directory, ranks, source):
    script = jobs.write(directory, source, prelude=PRELUDE)
    try:
        return hosts.start("mpich", ranks, [script], env=jobs.environment(), cwd=directory)
    except harness.Unavailable as reason:
        pytest.skip(str(reason))


def test_hosts_share_only_the_link(hosts, tmp_path):
    source = """
        places = ["/dev/shm", os.environ["TMPDIR"]]
        for place in places:
            open(f"{place}/rank{comm.rank}", "w").close()
        comm.Bcast(np.ones(2**22, np.uint8))
        comm.Barrier()
        seen = [[r for r in range(3) if os.path.exists(f"{p}/rank{r}")] for p in places]
        os.write(1, f"{comm.rank} {socket.gethostname()} {seen}\\n".encode())
    """
    outcome = start(hosts, tmp_path, (2, 1), source).wait(jobs.TIMEOUT)
    assert outcome.codes == (0,), str(outcome)
    assert sorted(outcome.stdout.splitlines()) == [
        "0 hostA [[0, 1], [0, 1]]",
        "1 hostA [[0, 1], [0, 1]]",
        "2 hostB [[2], [2]]",
    ]
    sent, received = hosts.traffic()
    assert sent > 2**22 > received


def test_a_cut_link_delivers_nothing_and_reports_nothing(hosts, tmp_path):
    source = """
        comm.Barrier()
        open(f"ready{comm.rank}", "w").close()
        while not os.path.exists("cut"):
            time.sleep(0.01)
        request = comm.Ibarrier()
        for _ in range(50):
            time.sleep(0.01)
            done = request.Test()
        open(f"done{comm.rank}.{done}", "w").close()
        time.sleep(3600)
    """
    job = start(hosts, tmp_path, (1, 1), source)
    jobs.wait_until(lambda: len(list(tmp_path.glob("ready*"))) == 2, "the ranks to start")
    hosts.cut()
    (tmp_path / "cut").touch()
    jobs.wait_until(lambda: len(list(tmp_path.glob("done*"))) == 2, "the ranks to give up")
    assert sorted(path.name for path in tmp_path.glob("done*")) == ["done0.False", "done1.False"]
    assert job.so_far() == ((None,), "", "")


def test_killing_the_harness_ends_its_ranks(hosts, tmp_path):
    start(hosts, tmp_path, (1,), "")  # Skips the test where the command below could not run.
    source = """
        print("ready", os.readlink("/proc/self/ns/pid"), flush=True)
        time.sleep(3600)
    """
    script = jobs.write(tmp_path, source, "sleeper.py", PRELUDE)
    command = [sys.executable, "-m", harness.__name__, "--ranks", "1+1", script]
    with jobs.Started(command, Path(__file__).parents[2]) as process:
        namespace = process.expect("ready", 2)[0][0]
        pids = [
            each.name for each in Path("/proc").glob("[0-9]*") if namespace_of(each) == namespace
        ]
        assert len(pids) > 2
    jobs.assert_gone(pids)


def namespace_of(process):
    try:
        return os.readlink(process / "ns/pid")
    except OSError:
        return None
