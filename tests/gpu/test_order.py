"""NCCL's rules: one order of collectives on all ranks, and no use of a failed call's tensors."""

import contextlib
import random
import threading
import time
from unittest import mock

import numpy as np
import pytest

import rankmesh as rm

pytestmark = pytest.mark.ranks(3)


@contextlib.contextmanager
def launches():
    """The lengths of the all_reduces that reach NCCL, which must not be under way together."""
    from rankmesh.engines.nccl.group import Group

    lengths, gpu, run = [], threading.Lock(), Group.run

    def note(group, method, tensors, options):
        lengths.append(tensors[0].numel())
        assert gpu.acquire(blocking=False), "two collectives are on the GPU at once"
        try:
            run(group, method, tensors, options)
        finally:
            gpu.release()

    with mock.patch.object(Group, "run", note):
        yield lengths


def hold_back_for(seconds):
    return mock.patch("rankmesh.engines.nccl.engine._HOLD_BACK_SECONDS", seconds)


def sum_ones(bench, calls, between=lambda: None):
    """Starts an all_reduce for each length and communicator, and then checks them all."""
    requests = []
    for length, comm in calls:
        between()
        requests.append(comm.all_reduce(bench.put(np.ones(length)), async_op=True))
    for (length, comm), request in zip(calls, requests, strict=True):
        bench.expect(request.wait(30), np.full(length, float(comm.size)))


def test_collectives_reach_nccl_in_program_order(comm, hardware, tmp_path):
    from gpu_bench import bench_on

    # However busy the machine is, no rank counts as late.
    with bench_on(comm, hardware, tmp_path) as bench, hold_back_for(30), launches() as lengths:
        world = bench.comm
        comms = [world, world.dup(), world.subgroup([0, 1]), world.subgroup([2, 1])]
        common, own = random.Random(0), random.Random(comm.rank)
        for _ in range(5):
            calls = [(n, each) for n in range(1, 9) if (each := common.choice(comms))]
            sum_ones(bench, calls, lambda: time.sleep(own.random() / 500))
            assert lengths == [length for length, _ in calls]
            lengths.clear()


def test_ranks_that_disagree_reach_nccl_in_one_order(comm, hardware, tmp_path):
    """On more communicators than torch has streams."""
    from fake_cuda import STREAMS_IN_POOL
    from gpu_bench import bench_on

    with bench_on(comm, hardware, tmp_path) as bench, hold_back_for(0.05), launches() as lengths:
        calls = [(n + 1, bench.comm.dup()) for n in range(STREAMS_IN_POOL + 2)]
        sum_ones(bench, calls[:: -1 if comm.rank else 1])
        random.Random(comm.rank).shuffle(calls)
        sum_ones(bench, calls)
        assert len(lengths) == 2 * len(calls)
        assert comm.all_gather_object(lengths) == [lengths] * comm.size


def test_a_call_passes_one_that_the_others_start_only_after_it(comm, hardware, tmp_path):
    from gpu_bench import bench_on

    with bench_on(comm, hardware, tmp_path, timeout=20) as bench, launches() as lengths:
        first, second = bench.comm, bench.comm.dup()
        for _ in range(2):
            early = None if comm.rank else first.all_reduce(bench.put([1]), async_op=True)
            bench.expect(second.all_reduce(bench.put([1, 2])), [3, 6])
            bench.expect(early.wait() if early else first.all_reduce(bench.put([1])), [3])
        assert lengths == [2, 1, 2, 1]


CALLS = {
    "in place": lambda comm, x, out: comm.all_reduce(out, out=out),
    "all_reduce": lambda comm, x, out: comm.all_reduce(x, out=out),
    "all_to_all": lambda comm, x, out: comm.all_to_all(x, out=out),
    "out on the host": lambda comm, x, out: comm.all_reduce(x, out=out),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_kernel_that_ends_after_a_timeout_uses_neither_x_nor_out(comm, name, tmp_path):
    import torch
    from gpu_bench import bench_on

    with bench_on(comm, "stand-in", tmp_path, timeout=20) as bench:
        world, x, out = bench.comm, bench.put([1, 2, 3]), bench.put([7, 8, 9])
        out = np.array([7, 8, 9]) if name == "out on the host" else out
        world.all_reduce(x)
        engine, given, has_raised = world._engine, [], threading.Event()

        def end_late(*arguments):
            has_raised.wait()
            given.extend(arguments[0] if isinstance(arguments[0], list) else arguments[:2])
            for tensor in given:
                tensor.fill_(0)
            return mock.Mock()

        engine._group._nccl.allreduce = engine._group._nccl.alltoall_base = end_late
        comm.barrier()
        engine.settings = engine.settings._replace(timeout=None if comm.rank else 0.2)
        with pytest.raises(rm.Error if comm.rank else rm.TimeoutError):
            CALLS[name](world, x, out)
        has_raised.set()
        with engine._gpus.nccl_stream:  # Free once the helper thread has finished.
            bench.expect(x, [1, 2, 3])
            bench.expect(out if torch.is_tensor(out) else bench.put(out), [7, 8, 9])
