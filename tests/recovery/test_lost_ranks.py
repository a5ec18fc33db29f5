"""Jobs that go on after a rank has died."""

import contextlib
import gc
import os
import signal
import threading
import time
import weakref

import jobs
import numpy as np
import pytest

import rankmesh as rm
import rankmesh.array as ra
from rankmesh.gradients import GradientSync


@pytest.fixture(autouse=True)
def by_value():
    rm.pytest_plugin._pickle_by_value(__name__)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def restarts():
    return int(os.environ["TORCHELASTIC_RESTART_COUNT"])


def shared_bytes(comm):
    return os.fstat(comm._engine.job.segment.fd).st_blocks * 512


@pytest.mark.parametrize("lost", [[0], [1, 3]])
def test_the_survivors_shrink_and_rebuild(lost):
    def main(comm):
        comm.barrier()
        if comm.rank in lost:
            die()
        with pytest.raises(rm.PeerError) as caught:
            comm.all_reduce(1)
        assert caught.value.rank in lost and caught.value.cause == "was killed by SIGKILL"
        assert comm.agree(True) and not comm.agree(comm.rank != 2)
        new = comm.shrink()
        mean = GradientSync(new.mesh(dp=-1)["dp"]).reduce([np.full(2, float(comm.rank))])[0]
        assert ra.arange(10, over=new).sum() == 45 and rm.world() is comm
        return new.rank, list(new.group), mean[0]

    results = rm.launch(main, 4, on_failure="continue")
    left = [rank for rank in range(4) if rank not in lost]
    assert [results[rank] for rank in left] == [(i, left, np.mean(left)) for i in range(len(left))]
    for rank in lost:
        assert type(results[rank]) is rm.PeerError
        assert (results[rank].rank, results[rank].cause) == (rank, "was killed by SIGKILL")


def test_replacements_take_the_lost_ranks_numbers():
    def main(comm):
        history = [comm.replaced]
        for victims in [(0, 2), (2,)][(restarts() > 0) + (restarts() > 2) :]:
            comm.agree(True)
            if comm.rank in victims:
                die()
            with pytest.raises(rm.PeerError) as caught:
                comm.barrier()
            assert caught.value.rank in victims
            comm = comm.repair()
            history.append(comm.replaced)
        assert rm.world() is comm and os.environ["RANK"] == str(comm.rank)
        assert list(comm.mesh(x=-1)["x"].group) == comm.all_gather(comm.rank).tolist() == [0, 1, 2]
        with pytest.raises(rm.DeadlockError, match=r"rank 2  recv\(source=0\) .* for rank 0"):
            comm.recv((comm.rank + 1) % 3)
        with pytest.raises(rm.MismatchError, match=r"rank 2 +all_reduce\(int64\[2\]"):
            comm.all_reduce(np.arange(comm.rank))
        return history

    results = rm.launch(main, 3, on_failure="replace")
    assert results == [[(0, 2), (2,)], [(), (0, 2), (2,)], [(2,)]]


def test_a_suspended_rank_is_waited_for():
    def main(comm):
        pids = comm.all_gather(os.getpid())
        comm.agree(True)
        if comm.rank == 0:
            os.kill(pids[1], signal.SIGSTOP)
            die()
        if comm.rank == 1:
            time.sleep(0.2)
        if comm.rank == 2:
            threading.Timer(1.5, os.kill, (pids[1], signal.SIGCONT)).start()
        return list(comm.shrink().group)

    assert rm.launch(main, 3, on_failure="continue")[1:] == [[1, 2]] * 2


def test_a_rank_that_dies_while_it_waits_in_shrink_is_left_out():
    def main(comm):
        if comm.rank == 0:
            signal.setitimer(signal.ITIMER_REAL, 0.05)
        else:
            with pytest.raises(rm.PeerError):  # Until rank 0 is in shrink.
                comm.subgroup([comm.rank]).recv(0)
            while not comm._engine.lost_members():
                time.sleep(0.01)
        return list(comm.shrink().group)

    assert rm.launch(main, 3, on_failure="continue")[1:] == [[1, 2]] * 2


def test_what_a_rank_sent_before_it_died_still_arrives_on_other_communicators():
    def main(comm):
        other, doomed = comm.dup(), comm.dup()
        if comm.rank == 1:
            other.send(np.arange(3), 0)
            unfinished = other.isend(comm.empty(10**6), 0)
            other.send(np.arange(4), 0)
            die()
            return unfinished
        assert doomed.shrink().size == 1
        assert other.recv(1).tolist() == [0, 1, 2]
        with pytest.raises(rm.PeerError):
            other.recv(1)
        return other.recv(1).tolist()

    assert rm.launch(main, 2, on_failure="continue")[0] == [0, 1, 2, 3]


def test_each_rank_hears_once_of_a_dead_ranks_lock_and_may_then_take_it():
    def main(comm):
        window = comm.window(1, np.int64)
        living = comm.subgroup([0, 2])
        if comm.rank == 1:
            with window.lock(0):
                comm.agree(True)
                die()
        comm.agree(True)
        for turn in range(2):
            if turn == living.rank:
                with pytest.raises(rm.PeerError, match="held the lock"), window.lock(0):
                    pass
                with window.lock(0):
                    window.put(window.get(0) + 1, 0)
            living.barrier()
        return window.get(0).tolist()

    assert rm.launch(main, 3, on_failure="continue")[::2] == [[2], [2]]


@pytest.mark.parametrize("end", [die, lambda: 1 / 0], ids=["killed", "raised"])
def test_all_that_a_lost_rank_held_is_given_back(end):
    def use_everything(comm):
        pool = comm.empty(2**20)
        pool[:] = 1
        parts = [comm.dup(), comm.mesh(x=-1)["x"], comm.subgroup([comm.rank])]
        for part in parts:
            part.all_reduce(np.ones(2**18))
        for peer in range(comm.size):
            for _ in range(20):
                comm.send(np.ones(4000), peer)
        comm.all_reduce(pool)
        window = comm.window(2**18)
        window.local[:] = 1
        comm.agree(True)
        assert shared_bytes(comm) > 40 * 2**20
        comm.agree(True)
        return pool, parts, window

    def main(world):
        comm = world.dup()
        if world.rank == 0:
            world.empty(2**20)[:] = 1  # A living rank's pool keeps its pages.
            before = shared_bytes(world)
        world.agree(True)
        held = use_everything(comm)
        if world.rank:
            end()
        comm = comm.shrink()
        del held
        deadline = time.monotonic() + 20
        while shared_bytes(world) > before + 2**20 and time.monotonic() < deadline:
            comm = comm.shrink()
            time.sleep(0.01)
        return shared_bytes(world) - before

    assert rm.launch(main, 3, on_failure="continue")[0] < 2**20  # Its channel to itself stays.


def reduce_from_its_pool(pair, x):
    return pair.all_reduce(x, async_op=True)


def write_to_its_channel(pair, x):
    return pair.irecv(0) if pair.rank else pair.isend(np.ones(2**21)[::2], 1)


@pytest.mark.parametrize("start", [reduce_from_its_pool, write_to_its_channel])
@pytest.mark.parametrize("does_the_user_die", [False, True])
def test_memory_that_a_suspended_rank_uses_after_its_owners_loss_is_given_back(
    start, does_the_user_die
):
    def main(world):
        pair, user = world.split(world.rank // 2), world.broadcast(os.getpid())
        x = world.empty(2**20)
        x[:] = 1
        world.agree(True)
        expected = shared_bytes(world) - x.nbytes * (1 + does_the_user_die)
        world.agree(True)
        if world.rank == 0:
            request = start(pair, x)
            os.kill(user, signal.SIGSTOP)
            for _ in range(10):  # This moves data, and does not look for lost ranks.
                world.probe(2, block=False)
            if does_the_user_die:
                die()
            with pytest.raises(rm.PeerError):
                request.wait()
        elif world.rank == 1:
            jobs.wait_until(lambda: jobs.state_of(user) == "T")
            start(pair, x).done()
            die()
        else:
            jobs.wait_until(lambda: world._engine.job.segment.slot(1).cause)
            jobs.wait_until(lambda: shared_bytes(world) < 2.5 * x.nbytes)
            os.kill(user, signal.SIGCONT)
        world.agree(True)
        pair = request = None
        world = world.shrink()
        if world.rank == world.size - 1:
            jobs.wait_until(lambda: shared_bytes(world) < expected + 2**16, "the memory to go")
        return world.agree(True)

    results = rm.launch(main, 3, on_failure="continue")
    assert [each is True for each in results] == [not does_the_user_die, False, True]


def test_a_window_is_given_back_if_the_last_rank_to_hold_it_dies():
    def main(comm):
        window = comm.window(2**20)
        window.local[:] = 1
        window.fence()
        if comm.rank == 0:
            del window
        comm.agree(True)
        if comm.rank == 1:
            die()
        return shared_bytes(comm.shrink())

    assert rm.launch(main, 2, on_failure="continue")[0] < 2**20


def test_a_handled_error_keeps_nothing_of_the_step_alive():
    def step(call, seen):
        activations = np.ones(3)
        seen.append(weakref.ref(activations))
        call(activations)

    def main(comm):
        if comm.rank == 1:
            die()
        gc.disable()
        seen = []
        for call in (
            comm.all_reduce,
            lambda x: comm.all_reduce(x, async_op=True).wait(),
            lambda x: rm.wait_all([comm.irecv(1, out=x)]),
            lambda x: comm.all_reduce(x, lambda a, b: a + b),
            lambda x: comm.all_reduce({"x": x}),
            lambda x: GradientSync(comm).reduce([x]),
            comm.all_gather_object,
        ):
            with contextlib.suppress(rm.PeerError):
                step(call, seen)
        return [each() is None for each in seen]

    assert rm.launch(main, 2, on_failure="continue")[0] == [True] * 7


def test_recovery_lets_go_of_the_requests_that_a_step_dropped():
    def main(comm):
        arrays = [np.ones(2**18) for _ in range(3)]
        if comm.rank == 0:
            comm.irecv(1, out=arrays[0])
            comm.all_reduce(arrays[1], async_op=True)
            comm.all_reduce(arrays[2], lambda a, b: a + b, async_op=True)
        seen = list(map(weakref.ref, arrays))
        del arrays
        comm.agree(True)
        if comm.rank == 1:
            die()
        comm.shrink()
        jobs.wait_until(lambda: all(each() is None for each in seen), "the arrays to be freed")

    assert rm.launch(main, 2, on_failure="continue")[0] is None


def test_a_call_that_raises_leaves_its_input_and_writes_nothing_later():
    def main(comm):
        x, out = np.full(3_000_000, comm.rank + 1.0), np.zeros(3_000_000)
        if comm.rank == 1:
            signal.setitimer(signal.ITIMER_REAL, 0.1)
        with pytest.raises(rm.PeerError):
            while True:
                assert (comm.all_reduce(x, out=out) == 6).all()
        out[:] = -1
        comm = comm.shrink()
        assert (x == x[0]).all() and (out == -1).all()
        return comm.all_reduce(x, out=out).tolist()[:: 10**6]

    assert rm.launch(main, 3, on_failure="continue")[::2] == [[4, 4, 4]] * 2


def test_repair_without_replacements_says_how_to_get_them_and_shrink_still_works():
    def main(comm):
        if comm.rank == 1:
            raise KeyError("gone")
        with pytest.raises(
            rm.UnsupportedError, match=r"rank 1 raised KeyError.*on-failure replace"
        ):
            comm.repair()
        return comm.shrink().size

    size, error = rm.launch(main, 2, on_failure="continue")
    assert (size, error.rank, error.cause) == (1, 1, "raised KeyError: 'gone'")
    assert 'raise KeyError("gone")' in error.__notes__[0]


def test_with_no_restart_left_repair_raises_and_shrink_still_works():
    def main(comm):
        if comm.rank == 1 and not comm.replaced:
            die()
        if comm.rank != 1:
            comm = comm.repair()
        if comm.rank == 2:
            die()
        with pytest.raises(rm.PeerError, match=r"rank 2 was killed by SIGKILL; no restart is left"):
            comm.repair()
        return list(comm.shrink().group)

    *groups, error = rm.launch(main, 3, on_failure="replace", max_restarts=1)
    assert groups == [[0, 1]] * 2 and error.rank == 2


def test_a_rank_that_has_finished_is_not_replaced():
    def main(comm):
        if comm.rank == 0:
            with pytest.raises(rm.PeerError, match="rank 1 has finished; only a rank that fails"):
                comm.repair()
        return comm.rank

    assert rm.launch(main, 2, on_failure="replace") == [0, 1]


def test_a_replacement_that_nobody_takes_in_is_stopped():
    first, error = rm.launch(lambda comm: comm.rank and die(), 2, on_failure="replace")
    assert (first, error.rank, error.cause) == (0, 1, "was killed by SIGKILL")


@pytest.mark.parametrize("size", [1, 2])
def test_if_all_are_lost_their_replacements_form_a_world(size):
    def main(comm):
        return (comm.replaced, comm.all_reduce(1)) if comm.replaced else die()

    assert rm.launch(main, size, on_failure="replace") == [(tuple(range(size)), size)] * size


@pytest.mark.parametrize("policy", ["continue", "replace"])
def test_if_no_rank_finishes_launch_raises_the_root_cause(policy):
    def main(comm):
        comm.barrier() if comm.rank == 0 else {}["key"]

    with pytest.raises(KeyError) as caught:
        rm.launch(main, 2, on_failure=policy)
    assert caught.value.rank == 1


@pytest.mark.parametrize("how", ["shrink", "repair"])
def test_a_loss_that_was_outlived_is_not_the_cause_of_a_later_failure(how):
    def main(comm):
        if comm.rank == 1 and not comm.replaced:
            die()
        comm = comm if comm.replaced else getattr(comm, how)()
        return comm.barrier() if comm.rank else {}["key"]

    policy = "continue" if how == "shrink" else "replace"
    with pytest.raises(KeyError) as caught:
        rm.launch(main, 2, on_failure=policy, max_restarts=1)
    assert caught.value.rank == 0


def test_a_rank_that_died_of_a_peer_error_can_be_outlived_too():
    def main(comm):
        if comm.rank == 1:
            comm.barrier()
        return comm.shrink().size

    size, error = rm.launch(main, 2, on_failure="continue")
    assert size == 1 and error.cause.startswith("raised PeerError")


def test_ctrl_c_ends_a_launch():
    def main(comm):
        os.kill(os.getppid(), signal.SIGUSR1)
        time.sleep(100)

    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            rm.launch(main, 1, on_failure="replace")
    finally:
        signal.signal(signal.SIGUSR1, previous)


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"on_failure": "retry"}, ValueError, "'stop', 'continue' or 'replace', not 'retry'"),
        ({"max_restarts": -1}, ValueError, "max_restarts must be from 0"),
        ({"max_restarts": "3"}, TypeError, "max_restarts"),
        ({"on_failure": "replace", "engine": "gloo"}, rm.UnsupportedError, "checkpoints"),
    ],
)
def test_a_bad_policy_is_refused(arguments, error, text):
    with pytest.raises(error, match=text):
        rm.launch(print, 2, **arguments)
