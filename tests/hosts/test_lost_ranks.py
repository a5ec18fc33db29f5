"""Going on after a loss across two hosts, under Open MPI's fault tolerance."""

import random
import time

import jobs
import pytest
from soak_recovery import RANK

from benchmarks.hosts import Hosts, Unavailable

pytestmark = [pytest.mark.exhaustive, pytest.mark.xdist_group("hosts")]


@pytest.fixture
def start(tmp_path):
    def start(ranks, *arguments, **variables):
        env = jobs.environment(PYTHONUNBUFFERED=1, **variables)
        try:
            return hosts, hosts.start("openmpi-ulfm", ranks, arguments, env=env, cwd=tmp_path)
        except Unavailable as reason:
            pytest.skip(str(reason))

    try:
        hosts = Hosts()
    except Unavailable as reason:
        pytest.skip(str(reason))
    with hosts:
        yield start
        jobs.wait_until(lambda: not hosts.processes(), "every process on both hosts to end")


def lines_of(job, word):
    lines = [line.split(" ", 2) for line in job.so_far().stdout.split("\n")[:-1]]
    return [line[1:] for line in lines if line[0] == word]


@pytest.mark.parametrize("engine", [{}, {"RANKMESH_ENGINE": "mpi"}], ids=["shm+mpi", "mpi"])
@pytest.mark.parametrize("seed", range(3))
def test_the_survivors_agree_and_go_on(start, tmp_path, engine, seed):
    hosts, job = start((3, 3), RANK, "shrink", seed, **engine)
    rng = random.Random(seed)
    jobs.wait_until(lambda: len(lines_of(job, "ready")) == 6 and lines_of(job, "working"), "work")
    living = {int(rank): int(pid) for rank, pid in lines_of(job, "ready")}
    for victims in ([0], rng.sample(range(1, 6), 2)):
        time.sleep(rng.random() / 5)
        for rank in victims:
            hosts.send_signal("KILL", living.pop(rank))
        members = f"/{','.join(map(str, sorted(living)))}/"

        def has_regrouped(members=members):
            return sum(members in each for _, each in lines_of(job, "regrouped")) >= len(living)

        try:
            jobs.wait_until(has_regrouped, "the survivors to shrink")
        finally:
            print(job.so_far().stderr)
    (tmp_path / "stop").touch()
    outcome = job.wait(60)
    assert outcome.codes == (0,) and not lines_of(job, "wrong"), outcome
    assert sorted(int(rank) for (rank,) in lines_of(job, "finished")) == sorted(living), outcome
    outcomes = set(map(tuple, lines_of(job, "regrouped")))
    assert len(outcomes) == len(dict(outcomes))


@pytest.mark.parametrize("ranks", [(2, 1), (3,)])
def test_a_rank_that_raises_is_lost_like_any_other(start, tmp_path, ranks):
    source = """
        comm = rm.world()
        if comm.rank == 1:
            raise KeyError("gone")
        try:
            comm.barrier()
        except rm.PeerError as error:
            assert (error.rank, error.cause) == (1, "raised KeyError: 'gone'"), error
        time.sleep(4)  # Longer than the grace of other jobs.
        flags = comm.agree(True), comm.agree(comm.rank == 0)
        try:
            comm.repair()
        except rm.UnsupportedError:
            print(f"left {flags} {comm.shrink().all_gather(comm.rank).tolist()}")
    """
    _, job = start(ranks, jobs.write(tmp_path, source))
    outcome = job.wait(60)
    assert outcome.stdout.count("left (True, False) [0, 2]") == 2, outcome
    assert "KeyError: 'gone'" in outcome.stderr


def test_a_job_fails_if_its_ranks_raise_one_after_another(start, tmp_path):
    source = "comm = rm.world(); comm.barrier(); time.sleep(comm.rank / 2); raise KeyError"
    _, job = start((2, 1), jobs.write(tmp_path, source))
    assert job.wait(60).codes == (1,)
