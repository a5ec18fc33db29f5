"""A collective by NCCL is done once it is enqueued, and its kernels outlive the call."""

import contextlib
import random
import threading
import time
from pathlib import Path
from unittest import mock

import jobs
import pytest

import rankmesh as rm

CALLS = [
    (lambda comm, x, **how: comm.all_reduce(x, **how), lambda rank: [3.0, 6.0, 9.0]),
    (lambda comm, x, **how: comm.all_reduce(x, "mean", out=x, **how), lambda rank: [1.0, 2.0, 3.0]),
    (lambda comm, x, **how: comm.reduce(x, **how), lambda rank: None if rank else [3.0, 6.0, 9.0]),
    (lambda comm, x, **how: comm.reduce_scatter(x, **how), lambda rank: [3.0 * rank + 3]),
    (lambda comm, x, **how: comm.broadcast(x, **how), lambda rank: [1.0, 2.0, 3.0]),
    (lambda comm, x, **how: comm.scatter(x, **how), lambda rank: [rank + 1.0]),
    (lambda comm, x, **how: comm.gather(x[:1], **how), lambda rank: None if rank else [1.0] * 3),
    (lambda comm, x, **how: comm.all_gather(x, **how), lambda rank: [1.0, 2.0, 3.0] * 3),
    (lambda comm, x, **how: comm.all_to_all(x, out=x, **how), lambda rank: [rank + 1.0] * 3),
]
on_three = pytest.mark.ranks(3)


def connect(bench, comm):
    """The first collective makes NCCL's group, in a helper thread."""
    bench.expect(comm.all_reduce(bench.put(1)), comm.size)
    return comm._engine._group._nccl


@contextlib.contextmanager
def only_enqueuing(bench):
    """The block must not wait for the GPU or use a helper. Gives the threads that call NCCL."""
    from rankmesh.buffers import cuda
    from rankmesh.engines.nccl.group import Group

    threads, run = [], Group.run

    def note(*arguments):
        threads.append(threading.current_thread())
        run(*arguments)

    helpers, waits = (
        bench.comm._engine.network.transport.helpers,
        bench.fake and bench.fake.gpu.waits,
    )
    with (
        bench.going_by("nccl"),
        mock.patch.object(Group, "run", note),
        mock.patch.object(helpers, "run", wraps=helpers.run) as helper,
        mock.patch.object(cuda, "drain", wraps=cuda.drain) as drain,
    ):
        yield threads
    assert not helper.called
    assert not drain.called
    assert not bench.fake or bench.fake.gpu.waits == waits


def hurry():
    return mock.patch.multiple(
        "rankmesh.engines.nccl.group", _TIME_TO_FINISH=0.05, _TIME_FOR_ALARMS=0.05
    )


@on_three
def test_the_calling_thread_enqueues_and_does_not_wait(comm, hardware, tmp_path):
    from gpu_bench import bench_on

    with bench_on(comm, hardware, tmp_path) as bench:
        nccl = connect(bench, bench.comm)
        xs = [bench.put([1.0, 2.0, 3.0]) for _ in CALLS]
        if bench.fake:
            nccl.stall()
        with only_enqueuing(bench) as threads:
            results = [call(bench.comm, x) for (call, _), x in zip(CALLS, xs, strict=True)]
        assert threads == [threading.current_thread()] * len(CALLS)
        if bench.fake:
            nccl.resume()
        for (_, expected), result in zip(CALLS, results, strict=True):
            bench.expect(result, expected(comm.rank))


@on_three
def test_requests_of_several_communicators_in_one_order_need_no_helper(comm, hardware, tmp_path):
    from gpu_bench import bench_on

    never_late = mock.patch("rankmesh.engines.nccl.engine._HOLD_BACK_SECONDS", 30)
    with bench_on(comm, hardware, tmp_path) as bench, never_late:
        comms = [bench.comm, bench.comm.dup()]
        for each in comms:
            connect(bench, each)
        xs = [bench.put([1.0, 2.0, 3.0]) for _ in CALLS]
        with only_enqueuing(bench):
            time.sleep(comm.rank / 20)
            results = rm.wait_all(
                [call(comms[n % 2], xs[n], async_op=True) for n, (call, _) in enumerate(CALLS)]
            )
        for (_, expected), result in zip(CALLS, results, strict=True):
            bench.expect(result, expected(comm.rank))


@on_three
def test_different_orders_with_groups_that_are_connected(comm, hardware, tmp_path):
    from gpu_bench import bench_on

    soon_late = mock.patch("rankmesh.engines.nccl.engine._HOLD_BACK_SECONDS", 0.02)
    with bench_on(comm, hardware, tmp_path) as bench, soon_late:
        groups = [[0, 1, 2], [2, 1, 0], [0, 1], [1, 2], [2, 0]]
        comms = [each for each in map(bench.comm.subgroup, groups) if each]
        for each in comms:
            connect(bench, each)
        own = random.Random(comm.rank)
        for step in range(15):  # A stand-in's launch blocks, so a wrong order would hang.
            own.shuffle(comms)
            requests = []
            for each in comms:
                time.sleep(own.random() / 200)
                requests.append(each.all_reduce(bench.put(step), async_op=True))
            for each, request in zip(comms, requests, strict=True):
                bench.expect(request.wait(30), step * each.size)


@on_three
def test_streams_wait_only_once_the_result_is_taken(comm, tmp_path):
    from gpu_bench import bench_on

    with bench_on(comm, "stand-in", tmp_path) as bench:
        nccl, gpu, x = connect(bench, bench.comm), bench.fake.gpu, bench.put([1])
        own, other = gpu.stream, bench.fake.make_stream(None)
        nccl.stall()
        request = bench.comm.reduce(x, async_op=True)
        bench.comm.barrier()
        assert nccl.kernels
        assert not own.kernels
        with gpu.using(other):
            request.wait()
        assert own.kernels == other.kernels == set(nccl.kernels)
        x.fill_(0)  # Also on the ranks that get no result.
        nccl.resume()


@on_three
def test_memory_is_kept_for_every_stream_that_uses_it(comm, tmp_path):
    from gpu_bench import bench_on

    with bench_on(comm, "stand-in", tmp_path) as bench:
        connect(bench, bench.comm)
        x, out = bench.put([1]), bench.put([0])
        bench.comm.all_reduce(x, out=out)
        bench.expect(joined := bench.comm.all_gather(out), [3] * 3)
        for memory in map(bench.fake.gpu.memory_of, (x, out, joined)):
            assert len(memory.users) == 2
            assert memory.users <= memory.keepers


@on_three
def test_nothing_is_enqueued_for_calls_that_differ(comm, tmp_path):
    from gpu_bench import bench_on

    with bench_on(comm, "stand-in", tmp_path) as bench:
        nccl, x = connect(bench, bench.comm), bench.put([1])
        nccl.stall()
        with pytest.raises(rm.MismatchError):
            bench.comm.all_reduce(x, "max" if comm.rank else "sum")
        bench.fake.capturing = comm.rank == 0
        with pytest.raises(rm.Error, match="CUDA graph"):
            bench.comm.all_reduce(x)
        bench.fake.capturing = False
        assert not nccl.kernels
        nccl.resume()
        bench.expect(bench.comm.all_reduce(x), [3])


@on_three
def test_a_broken_communicator_ends_its_kernels_and_fails_the_stream(comm, tmp_path):
    from gpu_bench import bench_on

    with bench_on(comm, "stand-in", tmp_path) as bench, hurry():
        nccl, x = connect(bench, bench.comm), bench.put([1])
        nccl.stall(is_cut_off=True)
        result = bench.comm.all_reduce(x)
        comm.barrier()
        if comm.rank == 1:
            bench.comm._engine.revoke(KeyboardInterrupt())
        with pytest.raises(RuntimeError, match="device-side assert"):
            bench.expect(result, [3])
        assert nccl.aborted.wait(20)
        with pytest.raises(rm.PeerError, match="KeyboardInterrupt"):
            bench.comm.barrier()


@on_three
def test_kernels_that_end_soon_survive_a_broken_communicator(comm, tmp_path):
    from gpu_bench import bench_on

    patient = mock.patch("rankmesh.engines.nccl.group._TIME_TO_FINISH", 30)
    with bench_on(comm, "stand-in", tmp_path) as bench, patient:
        nccl, x = connect(bench, bench.comm), bench.put([1])
        nccl.stall()
        result = bench.comm.all_reduce(x)
        comm.barrier()
        bench.comm._engine.revoke(KeyboardInterrupt())
        assert not nccl.aborted.wait(0.1)
        nccl.resume()
        assert nccl.aborted.wait(20)
        bench.expect(result, [3])


@on_three
def test_freeing_waits_for_every_ranks_kernels(comm, tmp_path):
    from gpu_bench import bench_on

    with bench_on(comm, "stand-in", tmp_path) as bench, hurry():
        other = bench.comm.dup()
        nccl, x = connect(bench, other), bench.put([1])
        if comm.rank == 0:
            nccl.stall()
        result = other.all_reduce(x)
        other.free()
        comm.barrier()
        assert not nccl.aborted.wait(0.4)
        comm.barrier()
        nccl.resume()
        assert nccl.aborted.wait(20)
        bench.expect(result, [3])


JOB = f"""
    sys.path.insert(0, {str(Path(__file__).parents[1])!r})
    import torch
    from fake_cuda import FakeCuda

    fake = FakeCuda(2)
    fake.installed().start()
    comm = rm.connect("store", rank, 2, engine="nccl")
    x = fake.empty([1], torch.int64, None).fill_(1)
    comm.all_reduce(x)
    nccl = comm._engine._group._nccl
"""


def test_a_lost_rank_fails_the_stream_of_a_call_that_has_returned(tmp_path):
    source = """
    nccl.stall(is_cut_off=True)
    result = comm.all_reduce(x)
    if rank:
        comm.recv(0)
        os.kill(os.getpid(), signal.SIGKILL)
    comm.send(0, 1)
    try:
        fake.drain(None)
    except RuntimeError as error:
        print(error)
    try:
        comm.barrier()
    except rm.PeerError as error:
        print(error.rank)
    """
    survivor = jobs.run_each(tmp_path, range(2), JOB + source)[0]
    # Torch 2.9 prints a line for each Gloo group.
    lines = [each for each in survivor.out.splitlines() if not each.startswith("[Gloo]")]
    assert lines == ["CUDA error: device-side assert triggered", "1"], survivor


@pytest.mark.exhaustive
def test_a_process_ends_only_after_its_kernels(tmp_path):
    source = """
    from rankmesh.engines.nccl import group

    def finish():
        time.sleep(1.5)
        print(nccl.aborted.is_set(), flush=True)
        nccl.resume()

    group._TIME_TO_FINISH = group._TIME_FOR_ALARMS = 0
    nccl.stall()
    threading.Thread(target=finish, daemon=True).start()
    time.sleep(rank / 4)  # Rank 0 is ending by the time that it can enqueue.
    comm.all_reduce(x, async_op=True)
    """
    assert [each.lines for each in jobs.run_each(tmp_path, range(2), JOB + source)] == [
        ["False"]
    ] * 2


@pytest.mark.exhaustive
def test_requests_that_can_never_match_do_not_keep_the_processes_from_ending(tmp_path):
    source = """
    comms = [comm, comm.dup()]
    comm.all_reduce(x)
    comms[rank].all_reduce(x, async_op=True)
    """
    assert [each.code for each in jobs.run_each(tmp_path, range(2), JOB + source)] == [0, 0]
