import sys
import time

import jobs
import pytest

import rankmesh as rm

both_ways = pytest.mark.parametrize("launcher", [True, False], ids=["launcher", "plain"])


def run(launcher, directory, source):
    return jobs.run(directory, 1, source) if launcher else jobs.python(directory, source)


@pytest.mark.ranks(3)
def test_children_have_a_world_and_fresh_ranks(comm):
    def child(world, offset):
        parents = rm.parent()
        assert parents is rm.parent()
        assert parents.group == world.group
        parents.send_object((list(parents.remote_group), world.all_reduce(offset)), world.rank)
        parents.barrier()
        merged = parents.dup().merge()
        assert merged.all_gather(merged.group[merged.rank]).tolist() == list(merged.group)

    assert rm.parent() is None
    if part := comm.subgroup([2, 0]):
        children = rm.spawn(child, 2, args=[21], comm=part)
        assert children.recv_object(part.rank) == ([2, 0], 42)
        assert min(children.remote_group) >= 3
        children.barrier()
        merged = children.dup().merge()
        assert merged.all_gather(comm.rank).tolist() == [2, 0, *children.remote_group]
    comm.barrier()


@both_ways
def test_a_command_twice_and_grandchildren(tmp_path, launcher):
    child = """
        def grandchild(world):
            time.sleep(0.3)
            print("grandchild", world.group[0] > rm.parent().remote_group[0])

        rm.parent().send_object((sys.argv[1:], os.environ["MARK"], os.listdir()), 0)
        rm.spawn(grandchild, 1)
    """
    jobs.write(tmp_path / "inner", child, "child.py")
    source = """
        os.chdir("inner")
        for turn in range(2):
            os.environ["MARK"] = f"$({turn})"
            print(rm.spawn([sys.executable, "child.py", "a b"], 1, args=[turn]).recv_object())
    """
    assert run(launcher, tmp_path, source).lines == [
        "(['a b', '0'], '$(0)', ['child.py'])",
        "(['a b', '1'], '$(1)', ['child.py'])",
        *["grandchild True"] * 2,
    ]


@both_ways
@pytest.mark.parametrize("parent_does", ["children.barrier()", "pass"])
def test_a_childs_exception_is_the_root_cause(tmp_path, launcher, parent_does):
    source = f"""
        children = rm.spawn(lambda world: (1 / world.rank, world.barrier()), 2)
        {parent_does}
    """
    result = run(launcher, tmp_path, source)
    assert result.code == 1
    assert result.err.count("rankmesh: rank 1 failed:\n") == 1
    assert 'job.py", line 2, in <lambda>' in result.err


@both_ways
def test_a_killed_child_reaches_its_parent(tmp_path, launcher):
    source = """
        try:
            rm.spawn(lambda world: os.kill(os.getpid(), signal.SIGKILL), 1).recv()
        except rm.PeerError as error:
            print(error.rank, error.cause)
    """
    result = run(launcher, tmp_path, source)
    assert result.out == "1 was killed by SIGKILL\n"
    assert result.err == "rankmesh: rank 1 was killed by SIGKILL\n"
    assert result.code == (137 if launcher else 0)


def test_a_plain_program_may_spawn_again_after_a_failure(tmp_path):
    source = """
        def slow(world):
            time.sleep(3.5)
            rm.parent().send(7, 0)

        try:
            rm.spawn(lambda world: sys.exit(4), 1).barrier()
        except rm.PeerError:
            print(rm.spawn(slow, 1).recv())
    """
    result = jobs.python(tmp_path, source)
    assert (result.code, result.out) == (0, "7\n")


def test_launch_raises_a_childs_own_exception():
    with pytest.raises(ZeroDivisionError) as caught:
        rm.launch(lambda comm: rm.spawn(lambda world: 1 / 0, 1).barrier(), 2)
    assert caught.value.rank == 2


@both_ways
def test_a_deadlock_between_parent_and_child(tmp_path, launcher):
    result = run(launcher, tmp_path, "rm.spawn(lambda world: rm.parent().recv(0), 1).recv(0)")
    assert result.code == 1
    assert "DeadlockError: ranks 0-1 would wait forever" in result.err


def test_children_go_with_a_killed_parent(tmp_path):
    source = """
        rm.spawn(lambda world: (print("ready", world.rank, os.getpid()), time.sleep(100)), 2)
        time.sleep(100)
    """
    with jobs.Started([sys.executable, jobs.write(tmp_path, source)], tmp_path) as process:
        pids = process.pids(2)
        process.kill()
        jobs.assert_gone(pids)


@both_ways
def test_a_program_that_cannot_start(tmp_path, launcher):
    (tmp_path / "junk").write_bytes(b"\0")
    (tmp_path / "junk").chmod(0o755)
    result = run(launcher, tmp_path, "rm.spawn(['./junk'], 1).barrier()")
    assert result.code == 1
    assert "rank 1 could not be started" in result.err


@pytest.mark.ranks(2)
def test_bad_arguments_start_nothing(comm):
    with pytest.raises(ValueError, match="n must be from 1 to 256 ranks, not 0"):
        rm.spawn(time.sleep, 0, comm=comm)
    with pytest.raises(rm.MismatchError, match=r"rank 1 +spawn\(n=2\)"):
        rm.spawn(time.sleep, 1 + comm.rank, comm=comm)
    with pytest.raises(rm.MismatchError if comm.rank else ValueError, match="not a program"):
        rm.spawn(["./no-such-program"], 1, comm=comm)
    with pytest.raises(rm.MismatchError if comm.rank else TypeError, match="command as a list"):
        rm.spawn("worker.py", 1, comm=comm)
    assert comm.all_reduce(1) == 2
