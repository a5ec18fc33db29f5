"""What the "nccl" engine leaves to the host, how it is joined, and how it fails."""

from unittest import mock

import numpy as np
import pytest

import rankmesh as rm

pytestmark = pytest.mark.ranks(3)


def test_what_nccl_would_get_wrong_is_staged(comm, hardware, tmp_path):
    from gpu_bench import bench_on

    def add_on_device(left, right):
        assert left.is_cuda
        return left + right

    with bench_on(comm, hardware, tmp_path, reproducible=True) as bench:
        for op, values, expected in [
            ("max", np.array([1, np.nan, 2]), np.nan),
            ("sum", np.array([1, 1e17, -1e17]), 0.0),
            ("xor", np.array([1, 3, 7]), 5),
            ("sum", np.array([1, 2, 3], "int16"), np.int16(6)),
            ("sum", np.array([True, True, False]), True),
            ("mean", np.array([1, 2, 6]), 3.0),
            (add_on_device, np.array([1, 2, 3]), 6),
        ]:
            with bench.going_by("staged"):
                bench.expect(bench.comm.all_reduce(bench.put(values[comm.rank]), op), expected)
        with bench.going_by("staged"):
            bench.expect(bench.comm.scan(bench.put(1)), comm.rank + 1)
            bench.expect(bench.comm.all_gather(bench.put(np.empty((0, 2)))), np.empty((0, 2)))


def test_host_arrays_among_cuda_tensors(comm, hardware, tmp_path):
    from gpu_bench import bench_on

    with bench_on(comm, hardware, tmp_path, check=False) as bench:
        world, ones = bench.comm, np.ones(2)
        if comm.rank:
            with bench.going_by("staged"):
                bench.expect(world.all_reduce(bench.put(ones)), 3 * ones)
        else:
            assert world.all_reduce(ones).tolist() == [3, 3]
        out = np.empty(2) if comm.rank else bench.put(ones)
        world.all_reduce(bench.put(ones), out=out)
        result = world.broadcast(ones if comm.rank else out)
        if comm.rank:
            assert (out.tolist(), type(result), result.tolist()) == ([3, 3], np.ndarray, [3, 3])
        else:
            bench.expect(result, 3 * ones)
        assert world.all_gather_object(comm.rank) == [0, 1, 2]


@pytest.mark.parametrize("devices", [2])
def test_members_on_distinct_gpus_use_nccl(comm, hardware, devices, tmp_path):
    from gpu_bench import bench_on

    with bench_on(comm, hardware, tmp_path, devices=devices) as bench:
        assert not bench.fake or bench.fake.selected == comm.rank % 2
        for ranks, path in [([0, 2], "staged"), ([2, 1], "nccl")]:
            if pair := bench.comm.subgroup(ranks):
                with bench.going_by(path):
                    bench.expect(pair.all_gather(bench.put(comm.rank)), ranks)


def test_requests_on_two_communicators_in_any_order(comm, hardware, tmp_path):
    from gpu_bench import bench_on

    with bench_on(comm, hardware, tmp_path) as bench, bench.going_by("nccl"):
        both = list(enumerate([bench.comm, bench.comm.dup()]))[:: -1 if comm.rank else 1]
        requests = {n: each.all_reduce(bench.put(n), async_op=True) for n, each in both}
        for n, request in requests.items():
            bench.expect(request.wait(), 3 * n)


def connected_nccl(bench, comm):
    bench.expect(comm.all_reduce(bench.put(1)), 3)
    return comm._engine._group._nccl


def test_nccl_is_released_once_all_have_let_go(comm, tmp_path):
    from gpu_bench import bench_on

    with bench_on(comm, "stand-in", tmp_path) as bench:
        other = bench.comm.dup()
        nccl = connected_nccl(bench, other)
        if comm.rank:
            other.free()
        bench.comm.barrier()
        assert not nccl.aborted.is_set()
        comm.barrier()
        other.free()
        assert nccl.aborted.wait(20)


def test_a_kernel_that_never_ends_times_out(comm, tmp_path):
    from gpu_bench import bench_on

    with bench_on(comm, "stand-in", tmp_path) as bench:
        nccl, engine = connected_nccl(bench, bench.comm), bench.comm._engine
        nccl.trouble = nccl.aborted.wait
        engine.settings = engine.settings._replace(timeout=None if comm.rank else 0.3)
        with pytest.raises(rm.Error if comm.rank else rm.TimeoutError, match="all_reduce"):
            bench.comm.all_reduce(bench.put(1))
        assert nccl.aborted.wait(20)


def test_an_error_on_one_gpu_reaches_every_rank(comm, tmp_path):
    from gpu_bench import bench_on

    with bench_on(comm, "stand-in", tmp_path) as bench:
        nccl = connected_nccl(bench, bench.comm)
        failure = mock.Mock(side_effect=RuntimeError("out of memory"))
        nccl.trouble = nccl.aborted.wait if comm.rank else failure
        with pytest.raises(rm.Error, match="out of memory"):
            bench.comm.all_reduce(bench.put(1))
        assert nccl.aborted.wait(20)


def test_a_rank_with_no_gpu_stops_all_from_joining(comm, tmp_path):
    from gpu_bench import bench_on

    joining = bench_on(comm, "stand-in", tmp_path, devices=int(comm.rank != 1))
    with pytest.raises(rm.UnsupportedError, match=r"(?s)'nccl'.*rank 1 +there is no stand-in GPU"):
        joining.__enter__()


def test_from_torch_follows_the_backend(comm, tmp_path):
    import torch.distributed as distributed
    from fake_cuda import FakeCuda

    store = distributed.FileStore(str(tmp_path / "store"), comm.size)
    group = mock.Mock(distributed.ProcessGroup, _device_types=[mock.Mock(type="cuda")])
    group.get_group_store.return_value = store
    group.rank.return_value, group.size.return_value = comm.rank, comm.size
    for backend, engine in [("nccl", "nccl"), ("gloo", "shm")]:
        group._get_backend.return_value.name.return_value = backend
        with FakeCuda(3).installed(), rm.from_torch(group) as adopted:
            assert (adopted.engine, adopted.all_reduce(1)) == (engine, 3)
