"""CUDA tensors in the calls that always go through host memory, and the ones that are refused."""

import numpy as np
import pytest

import rankmesh as rm

pytestmark = pytest.mark.ranks(3)
on_one_gpu = pytest.mark.parametrize("devices", [1])


@on_one_gpu
@pytest.mark.parametrize("engine", [None, "nccl"])
def test_messages_and_neighbours(comm, hardware, engine, devices, tmp_path):
    from gpu_bench import bench_on

    with bench_on(comm, hardware, tmp_path, engine, devices) as bench, bench.going_by("staged"):
        ring, put, expect = bench.comm.cartesian([3], periodic=True), bench.put, bench.expect
        source, dest = ring.shift_along(0)
        x, out = put([comm.rank] * 2), put([-1] * 4)
        ring.send(x, dest)
        expect(ring.recv(source), [source] * 2)
        request = ring.irecv(source, out=out[::2])
        ring.isend(x, dest).wait()
        request.wait()
        expect(out, [source, -1, source, -1])
        expect(ring.neighbor_all_gather(x)[1], [dest] * 2)
        ring.neighbor_all_to_all([x, x + 10], out=[out[:2], out[2:]])
        expect(out, [source + 10] * 2 + [dest] * 2)
        assert ring.sendrecv(x, dest=dest, source=source, out=x) is x
        expect(x, [source] * 2)


@on_one_gpu
def test_a_call_that_fails_leaves_out_alone(comm, hardware, devices, tmp_path):
    from gpu_bench import bench_on

    with bench_on(comm, hardware, tmp_path, None, devices) as bench:
        world, out = bench.comm, bench.put([7, 8])
        with pytest.raises(rm.MismatchError):
            world.all_reduce(out, "max" if comm.rank else "sum", out=out)
        request = world.irecv(out=out)
        assert request.cancel()
        world.send(bench.put([1, 2, 3]), comm.rank)
        with pytest.raises(rm.MismatchError):
            world.recv(out=out)
        with pytest.raises(ValueError, match="overlaps itself"):
            world.recv(out=out[:1].expand(3))
        bench.expect(out, [7, 8])
        bench.expect(world.recv(), [1, 2, 3])


@on_one_gpu
def test_packing(comm, hardware, devices, tmp_path):
    from gpu_bench import bench_on

    with bench_on(comm, hardware, tmp_path, None, devices) as bench:
        values = np.arange(6, dtype="uint8").reshape(2, 3)
        x, buffer, out = bench.put(values).T, bench.put(np.full(8, 9, "uint8")), bench.put(values)
        assert (rm.pack(x), rm.pack_size(x)) == (values.T.tobytes(), 6)
        assert rm.pack_into(buffer, 1, x) == 7
        bench.expect(buffer, np.array([9, 0, 3, 1, 4, 2, 5, 9], "uint8"))
        assert rm.unpack_into(buffer, 1, out) == 7
        bench.expect(out, values.T.reshape(2, 3))


def test_a_receiver_with_no_gpu_gets_a_cpu_tensor(comm, tmp_path):
    from gpu_bench import bench_on

    with bench_on(comm, "stand-in", tmp_path, None, devices=int(comm.rank < 2)) as bench:
        result = bench.comm.broadcast(None if comm.rank else bench.put([1, 2]))
        if comm.rank < 2:
            bench.expect(result, [1, 2])
        else:
            assert (result.is_cpu, result.tolist()) == (True, [1, 2])


def test_other_devices_are_refused(comm):
    import torch

    class LikeCupy:
        __dlpack__ = None

        def __dlpack_device__(self):
            return 2, 0

    with pytest.raises(rm.UnsupportedError, match="x is on meta"):
        comm.all_reduce(torch.empty(2, device="meta"))
    with pytest.raises(rm.UnsupportedError, match=r"LikeCupy.*torch\.from_dlpack\(x\)"):
        comm.all_reduce(LikeCupy())
