"""Whole jobs on two hosts, under mpiexec and torchrun.

A job takes seconds to start, so each test checks the demo in one setting and then one way to end.
The demo takes longer still, so in the default run only one job has it.
"""

import json
import random
import re
import time
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import jobs
import pytest

from benchmarks.hosts import NAMES, Hosts, Unavailable

PROGRAM = Path(__file__).with_name("program.py")
# With one BLAS thread everywhere, only communication can change the demo's bits.
VARIABLES = {"PYTHONPATH": Path(__file__).parents[2], "OMP_NUM_THREADS": 1}
ENGINES = {"mpich": "shm+mpi", "torchrun": "shm+gloo"}
MIB = 2**20
JOB_SECONDS = 120

pytestmark = [
    pytest.mark.timeout(JOB_SECONDS + 2 * jobs.TIMEOUT),
    pytest.mark.xdist_group("hosts"),
]
# A job under torchrun takes five times as long to start.
mostly_on_mpich = pytest.mark.parametrize(
    "launcher", ["mpich", pytest.param("torchrun", marks=pytest.mark.exhaustive)]
)
mostly_without_the_demo = pytest.mark.parametrize(
    ("launcher", "demo"),
    [
        ("mpich", []),
        *(pytest.param(name, ["demo"], marks=pytest.mark.exhaustive) for name in ENGINES),
    ],
    ids=["mpich-without-demo", *ENGINES],
)


def read(directory, name):
    """What the ranks that recorded this saw, by rank."""
    paths = sorted(directory.glob(f"{name}.*"))
    return {int(path.suffix[1:]): json.loads(path.read_text()) for path in paths}


class OneHost(NamedTuple):
    output: str
    directory: Path


@pytest.fixture(scope="module")
def one_host(tmp_path_factory):
    if not find_spec("sklearn"):
        pytest.skip("the demo needs scikit-learn")
    directory = tmp_path_factory.mktemp("one_host")
    command = [*jobs.RANKMESH, "run", "-n", 4, PROGRAM, "demo", "world_sums"]
    result = jobs.execute(command, directory, env=VARIABLES)
    assert result.code == 0, result.err
    assert "equal up to rounding" in result.out
    return OneHost(result.out, directory)


class Cluster:
    """One job of program.py on two hosts."""

    def __init__(self, hosts, launcher, directory):
        self.hosts, self.launcher, self.directory = hosts, launcher, directory

    def start(self, ranks, *steps, **variables):
        self.ranks = ranks
        env = jobs.environment(**VARIABLES, **variables)
        env.pop("GLOO_SOCKET_IFNAME", None)
        try:
            self.job = self.hosts.start(
                self.launcher, ranks, [PROGRAM, *steps], env=env, cwd=self.directory
            )
        except Unavailable as reason:
            pytest.skip(str(reason))

    def finish(self):
        """Waits until nothing runs on either host."""
        self.outcome = self.job.wait(JOB_SECONDS)
        print(self.outcome)  # pytest shows it with any failure.
        jobs.wait_until(lambda: not self.hosts.processes(), "every process on both hosts to end")
        return self.outcome

    def run(self, ranks, *steps, **variables):
        self.start(ranks, *steps, **variables)
        return self.finish()

    def read(self, name):
        return read(self.directory, name)


@pytest.fixture
def cluster(launcher, tmp_path):
    try:
        hosts = Hosts()
    except Unavailable as reason:
        pytest.skip(str(reason))
    with hosts:
        yield Cluster(hosts, launcher, tmp_path)


def assert_demo_ran(cluster, one_host):
    names = [name for name, count in zip(NAMES, cluster.ranks, strict=True) for _ in range(count)]
    seats = [{"host": name, "engine": ENGINES[cluster.launcher]} for name in names]
    assert list(cluster.read("seat").values()) == seats
    assert one_host.output in cluster.outcome.stdout
    # In each of 600 steps, dp sums the gradient of 64 x 64 float64 weights across the link.
    assert min(cluster.hosts.traffic()) > 600 * 64 * 64 * 8


def assert_bits_of_one_host(cluster, one_host):
    assert cluster.read("demo")[0]["reductions"] > 600
    for name in ("demo", "world_sums"):
        assert cluster.read(name) == read(one_host.directory, name)


def assert_data_crosses_once(cluster):
    seen = cluster.read("traffic")
    on_first, on_second = cluster.ranks
    least_mib = {  # From the first host and to it.
        "all_reduce": (16, 16),
        "broadcast": (16, 0),
        "all_gather": (4 * on_first, 4 * on_second),
        "local_axis": (0, 0),
    }
    for name, both_ways in least_mib.items():
        for counted, least in zip(seen[0][name]["link"], both_ways, strict=True):
            # The margin is for headers, acknowledgements and segments that TCP sends twice.
            assert least <= counted / MIB <= 1.15 * least + 0.02 * sum(both_ways) + 0.05, name

    assert len(seen) == 4
    for rank, mine in seen.items():
        tp_is_local = rank < 2 or on_second == 2
        assert mine["tp_engine"] == ("shm" if tp_is_local else ENGINES[cluster.launcher])
        expected = {
            "all_reduce": [10] * 4,
            "broadcast": [1] * 4,
            "all_gather": [1, 2, 3, 4],
            "local_axis": [(3, 7)[rank // 2] if tp_is_local else rank + 1] * 4,
        }
        for name, values in expected.items():
            assert mine[name]["values"] == [[value, value] for value in values], name


def assert_failure_ended_the_job(cluster):
    """The other ranks sleep for an hour, and `finish` has seen them gone."""
    assert list(cluster.read("failing")) == [3]
    assert all(cluster.outcome.codes)


@mostly_without_the_demo
def test_demo_on_2_and_2_then_a_rank_finishes_early(cluster, one_host, demo):
    outcome = cluster.run((2, 2), *demo, "traffic", "status", "early_finish")
    if demo:
        assert_demo_ran(cluster, one_host)
    assert_data_crosses_once(cluster)
    ranks = cluster.read("status")[0]
    assert [each["doing"] for each in ranks] == ["computing", *["recv(source=0)"] * 2, "computing"]
    assert all("program.py:" in each["line"] and 0.4 < each["seconds"] < 60 for each in ranks)
    assert cluster.read("peer_error") == {0: 3, 1: 3, 2: 3}
    assert not any(outcome.codes)


@pytest.mark.parametrize("launcher", ["mpich"])
def test_a_window_on_2_and_2(cluster):
    assert not any(cluster.run((2, 2), "window").codes)
    assert sorted(each for own in cluster.read("tickets").values() for each in own) == [*range(15)]
    assert cluster.read("window") == {rank: [15, 0, 0, 0, 30] for rank in range(4)}


@mostly_without_the_demo
def test_demo_on_3_and_1_then_a_rank_is_killed(cluster, one_host, demo):
    on_torch = cluster.launcher == "torchrun"
    cluster.run((3, 1), *["torch_backend"] * on_torch, *demo, "traffic", "kill")
    expected = {r: ["shm+gloo", [[1.5, 1.5]], [r % 2, r % 2 + 2], [3 - r]] for r in range(4)}
    assert cluster.read("torch") == (expected if on_torch else {})
    if demo:
        assert_demo_ran(cluster, one_host)
    assert_data_crosses_once(cluster)
    assert_failure_ended_the_job(cluster)


@mostly_on_mpich
def test_reproducible_demo_on_2_and_2_then_a_rank_raises(cluster, one_host):
    outcome = cluster.run((2, 2), "demo", "world_sums", "exception", RANKMESH_REPRODUCIBLE=1)
    assert_demo_ran(cluster, one_host)
    assert_bits_of_one_host(cluster, one_host)
    assert_failure_ended_the_job(cluster)
    traceback = r"Traceback \(most recent call last\).*in exception\n.*KeyError: 'no such key'"
    assert re.search(traceback, outcome.stderr, re.DOTALL)


@mostly_without_the_demo
def test_reproducible_demo_on_3_and_1_then_a_rank_aborts(cluster, one_host, demo):
    outcome = cluster.run((3, 1), *demo, "world_sums", "abort", RANKMESH_REPRODUCIBLE=1)
    if demo:
        assert_demo_ran(cluster, one_host)
        assert_bits_of_one_host(cluster, one_host)
    assert cluster.read("world_sums") == read(one_host.directory, "world_sums")
    assert_failure_ended_the_job(cluster)
    if cluster.launcher == "torchrun":  # It exits with 1 whatever its ranks do, and lists theirs.
        assert re.search(r"rank +: 3 .*\n *exitcode +: 7 ", outcome.stderr)
    else:
        assert outcome.codes == (7,)


@mostly_on_mpich
def test_a_cut_link_times_out_with_the_call_and_its_line(cluster):
    cluster.start((2, 2), "cut", RANKMESH_TIMEOUT=4)
    deadline = time.monotonic() + JOB_SECONDS
    while len(cluster.read("connected")) < 4:
        so_far = cluster.job.so_far()
        assert set(so_far.codes) == {None} and time.monotonic() < deadline, str(so_far)
        time.sleep(0.05)
    cluster.hosts.cut()
    (cluster.directory / "cut").touch()

    assert all(cluster.finish().codes)
    # The first rank to time out may end the job before the others do.
    errors = cluster.read("timeout").values()
    assert errors
    for error in errors:
        assert "all_reduce(float32[1000]" in error["text"]
        assert f"program.py:{error['line']}" in error["text"]


@mostly_on_mpich
def test_mistakes_then_a_bare_system_exit(cluster):
    outcome = cluster.run((1, 1), "mistakes", "bare_exit")
    expected = [*["MismatchError"] * 6, "DeadlockError", True, "DeadlockError", *[True] * 3]
    seen = cluster.read("mistakes")
    assert len(seen) == 2
    for own in seen.values():
        assert [answer for answer, _, _ in own.values()] == expected
        for answer, text, seconds in own.values():
            assert seconds < 10
            assert answer is True or text.count("mistake_rank.py:") >= 2, text
    assert cluster.read("cause") == {0: "exited with code 3"}
    assert all(outcome.codes)


@pytest.mark.exhaustive
@pytest.mark.parametrize("launcher", ENGINES)
def test_float16_is_rounded_once_on_8_ranks(cluster):
    cluster.run((4, 4), "mistakes")
    assert [own["float16 sum over 8 ranks"][0] for own in cluster.read("mistakes").values()] == [
        True
    ] * 8


@pytest.mark.exhaustive
@pytest.mark.parametrize("launcher", ENGINES)
def test_suspended_ranks_and_a_slow_link_raise_no_false_alarm(cluster):
    cluster.start((2, 2), "soak")
    jobs.wait_until(lambda: len(cluster.read("pid")) == 4, "the ranks to start")
    pids, rng = list(cluster.read("pid").values()), random.Random(0)
    for turn in range(8):
        cluster.hosts.limit("2mbit" if turn % 4 == 1 else "10gbit")
        time.sleep(rng.uniform(0.5, 2))
        for pid in (suspended := rng.sample(pids, rng.choice([1, 1, 2, 4]))):
            cluster.hosts.send_signal("STOP", pid)
        time.sleep(rng.uniform(0.5, 5))  # A deadlock is found in under 3 s.
        for pid in suspended:
            cluster.hosts.send_signal("CONT", pid)
            time.sleep(rng.uniform(0, 0.5))
    (cluster.directory / "enough").touch()
    assert not any(cluster.finish().codes)
    assert len(cluster.read("soak")) == 4 and cluster.read("soak")[0] > 500
