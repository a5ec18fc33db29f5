"""rankmesh.MPI against mpi4py on MPICH, and the loose messages beneath it, on every engine."""

import contextlib
import pickle
import signal
import time
import tracemalloc

import jobs
import numpy as np
import pytest
from mpi import generated, scenes
from mpi.adapting import adapted, in_python
from mpi.recording import record_on_mpich

import rankmesh as rm


@pytest.fixture(scope="session")
def on_mpich(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mpich")
    result = jobs.mpiexec(directory, scenes.RANKS, "-m", "mpi4py", scenes.__file__, directory)
    assert result.code == 0, result.err
    return directory


@pytest.mark.ranks(scenes.RANKS)
@pytest.mark.parametrize("scene", scenes.SCENES, ids=lambda scene: scene.__name__)
def test_a_scene_goes_as_on_mpich(comm, on_mpich, scene):
    expected = pickle.loads((on_mpich / str(comm.rank)).read_bytes())[scene.__name__]
    for ranks_in_python in [(), (0,), (1, 2)]:
        with in_python(comm.rank in ranks_in_python):
            seen = scenes.play(scene, *adapted(comm))
        assert len(seen) == len(expected) > 0
        assert [step for step, each in enumerate(expected) if seen[step] != each] == []


@pytest.fixture(scope="session", params=[80, pytest.param(1000, marks=pytest.mark.exhaustive)])
def generated_on_mpich(tmp_path_factory, request):
    return record_on_mpich(generated, request.param, tmp_path_factory.mktemp("generated"))


@pytest.mark.by_default_on("shm")
@pytest.mark.ranks(generated.RANKS)
def test_generated_programs_go_as_on_mpich(comm, generated_on_mpich):
    expected = pickle.loads((generated_on_mpich / str(comm.rank)).read_bytes())
    for declines in (False, True):
        with in_python(declines):
            seen = generated.play_all(*adapted(comm), len(expected), comm.engine != "shm")
        assert {seed: each[0] for seed, each in enumerate(expected) if seen[seed] != each} == {}


@pytest.mark.ranks(3)
def test_one_rank_folds_by_a_programs_function(comm):
    MPI, world = adapted(comm)

    for op in (lambda a, b: world.rank, MPI.Op.Create(lambda a, b, _: world.rank)):
        assert len(set(world.allgather(world.allreduce(1.0, op)))) == 1


@pytest.mark.ranks(3)
@pytest.mark.parametrize("n", [2, scenes.LONG])
def test_a_failed_fold_leaves_the_ranks_in_step(comm, n):
    MPI, world = adapted(comm)
    uneven = np.ones(n + (world.rank == 1))
    for call, is_told in [
        (world.allreduce, True),
        (world.reduce, world.rank == 0),
        (world.scan, world.rank > 0),
        (world.exscan, world.rank > 1),
    ]:
        with pytest.raises(ValueError, match="broadcast") if is_told else contextlib.nullcontext():
            call(uneven)
    with pytest.raises(rm.MismatchError) if world.rank == 0 else contextlib.nullcontext():
        world.reduce(np.ones(n), MPI.MAX if world.rank else MPI.SUM)
    assert world.allreduce(np.ones(n)).tolist() == [3] * n


@pytest.mark.only_on("shm", reason="other engines stage messages in arrays of their own")
@pytest.mark.ranks(4)
@pytest.mark.parametrize("name", ["allreduce", "reduce", "scan", "exscan"])
def test_a_long_object_is_reduced_in_a_few_copies(comm, name):
    _, world = adapted(comm)
    x = np.ones(1 << 19)
    tracemalloc.start()
    try:
        total = getattr(world, name)(x)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    terms = {"allreduce": 4, "reduce": 4 * (world.rank == 0), "scan": world.rank + 1}
    count = terms.get(name, world.rank)
    assert (total == count).all() if count else total is None
    assert peak < 4 * x.nbytes


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["Waitall", "waitall", "Testall", "Waitany", "Waitsome"])
def test_an_error_does_not_wait_for_the_other_requests(comm, name):
    MPI, world = adapted(comm)
    if world.rank:
        time.sleep(0.03)  # Past the first, native wait.
        world.Send(np.ones(2), 0, 2)
        world.recv(source=0)
        world.Send(np.ones(1), 0, 1)
        return
    requests = [world.Irecv(out := np.zeros(1), 1, 1), world.Irecv(np.zeros(1), 1, 2)]
    statuses = [MPI.Status(), MPI.Status()]
    with pytest.raises(MPI.Exception, match="TRUNCATE"):
        while getattr(MPI.Request, name)(requests, statuses if "all" in name else None) is False:
            pass
    assert list(map(bool, requests)) == [True, False]
    if "all" in name:
        assert [each.error for each in statuses] == [MPI.ERR_PENDING, MPI.ERR_TRUNCATE]
    world.send(None, 1)
    assert requests[0].Wait() and out[0] == 1


@pytest.mark.ranks(2)
@pytest.mark.parametrize("n", [4, scenes.LONG])
def test_a_message_that_does_not_fit_is_used_up(comm, n):
    MPI, world = adapted(comm)
    if world.rank:
        for x in (np.ones(n), np.ones(n), np.arange(4.0)):
            world.Send(x, 0)
        return
    for unfit in (np.zeros(n - 1), np.zeros(n, np.int64)):
        with pytest.raises(MPI.Exception, match=rf"is float64\[{n}\], .* dropped") as caught:
            world.Recv(unfit, 1)
        assert isinstance(caught.value, rm.MismatchError) and not unfit.any()
    world.Recv(out := np.zeros(5), 1)
    assert out.tolist() == [0, 1, 2, 3, 0]


@pytest.mark.ranks(3)
def test_counts_that_disagree_are_reported_before_anything_is_written(comm):
    MPI, world = adapted(comm)
    for own in (
        np.ones(3 if world.rank == 2 else 2),
        np.ones(2, "i8" if world.rank == 2 else "f8"),
    ):
        with pytest.raises(rm.MismatchError) as caught:
            world.Gatherv(own, [out := np.zeros(6), [2, 2, 2]], root=1)
        assert "rank 1  Gatherv expects float64[2] from rank 2" in str(caught.value)
        assert str(caught.value).count("test_adapter.py:") == 2
        assert not out.any()
    with pytest.raises(rm.MismatchError, match=r"Allgatherv\(\)"):
        (world.Allgatherv if world.rank else world.Alltoallv)(
            np.ones(3), np.zeros(9)[: 9 if world.rank else 3]
        )
    with pytest.raises(rm.MismatchError, match="different ops"):
        world.allreduce(1, MPI.MAX if world.rank else MPI.SUM)
    assert world.allreduce(1) == 3


@pytest.mark.ranks(2)
def test_counts_that_have_changed_places_are_reported(comm):
    _, world = adapted(comm)
    for k in (5, 39):
        counts = [3, 0] if world.rank else [0, k]
        with pytest.raises(rm.MismatchError, match="ranks disagree"):
            world.Alltoallv([np.ones(k), counts], [np.ones(k), counts])


@pytest.mark.ranks(2)
def test_an_interrupted_wait_loses_no_message(comm):
    def interrupt(*_):
        raise KeyboardInterrupt

    def interrupted(call, *args):
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.03)
            call(*args)

    MPI, world = adapted(comm)
    request, before = world.irecv(), signal.signal(signal.SIGALRM, interrupt)
    for turn in range(2):
        if world.rank == turn:
            interrupted(request.wait)
            interrupted(world.recv)
            interrupted(world.mprobe)
            interrupted(world.Recv, [np.zeros(9), MPI.DOUBLE])
        done = world.Ibarrier()
        while not done.Test():  # A wait would complete a deadlock.
            time.sleep(0.001)
    signal.signal(signal.SIGALRM, before)
    world.Barrier()
    for each in "ab":
        world.send(each, 1 - world.rank)
    assert (request.wait(), world.recv()) == ("a", "b")


@pytest.mark.ranks(2)
def test_a_freed_receive_that_needs_unpacking_is_written_by_a_later_call(comm):
    MPI, world = adapted(comm)
    scattered = MPI.DOUBLE.Create_indexed([1, 2], [3, 0]).Commit()
    world.Irecv([out := np.zeros(4), 1, scattered], 1 - world.rank, 1).Free()
    world.Barrier()
    world.Send(np.arange(1.0, 4), 1 - world.rank, 1)
    world.sendrecv(None, 1 - world.rank, 2, recvtag=2)
    assert out.tolist() == [2, 3, 0, 1]


@pytest.mark.ranks(2)
def test_a_synchronous_send_fails_if_its_receiver_leaves(comm):
    _, world = adapted(comm)
    if world.rank:
        world.Probe(0)
        world.Free()
    else:
        with pytest.raises(rm.PeerError, match="rank 1 has freed"):
            world.Ssend(np.ones(1), 1)


@pytest.mark.ranks(2)
def test_a_receive_whose_sender_has_finished_can_be_tested_and_cancelled(comm):
    MPI, world = adapted(comm)
    if world.rank:
        world.Free()
        return
    first, second = (world.irecv(source=1) for _ in range(2))
    with pytest.raises(rm.PeerError):
        first.wait()
    assert not second.Test()
    assert MPI.Request.Waitany([second, world.isend(0, 0)]) == 1
    second.Cancel()
    assert second.Wait(status := MPI.Status()) and status.Is_cancelled()


@pytest.mark.only_on("shm", reason="elsewhere a wildcard ends with the last of the other ranks")
@pytest.mark.ranks(2)
def test_a_wildcard_still_hears_the_rank_itself_once_the_others_have_left(comm):
    _, world = adapted(comm)
    if world.rank:
        world.Free()
        return
    listening = world.irecv()
    with pytest.raises(rm.PeerError):
        world.recv(source=1)
    world.send("stop", 0)
    assert listening.wait() == "stop"


@pytest.mark.ranks(2)
def test_a_cancelled_send_leaves_no_trace(comm):
    MPI, world = adapted(comm)
    if world.rank:
        world.Probe(0)
    else:
        sending = world.issend("never mind", 1)
    world.Barrier()
    if not world.rank:
        sending.Cancel()
        assert sending.Wait(status := MPI.Status()) and status.Is_cancelled()
    world.Barrier()
    assert not world.Iprobe(0)
    world.Barrier()
