"""Collectives on CUDA tensors give what NumPy does, by NCCL and by staging alike."""

import numpy as np
import pytest

MOVED = ["bfloat16", "float32", "bool", "int16", "complex64", "float8_e4m3fn"]
REDUCED = [
    ("bfloat16", "sum"),
    ("float16", "mean"),
    ("float32", "sum"),
    ("float32", "mean"),
    ("float64", "prod"),
    ("uint8", "sum"),
    ("int32", "min"),
    ("int64", "max"),
]
FOLDS = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}


def block(rank, shape, dtype):
    import ml_dtypes  # noqa: F401

    return np.random.default_rng(rank).integers(0, 200, shape).astype(dtype)


def check_moves(bench, dtype):
    comm, put, expect = bench.comm, bench.put, bench.expect
    rank, size, root = comm.rank, comm.size, comm.size - 1
    for axis in (0, 1):
        blocks = [block(each, (5, 7), dtype) for each in range(size)]
        x = put(blocks[rank].T).T if axis else put(blocks[rank])
        given = x if rank == root else None
        expect(comm.broadcast(given, root), blocks[root])
        pieces = [np.array_split(each, size, axis)[rank] for each in blocks]
        expect(comm.scatter(given, root, axis=axis), pieces[root])
        expect(comm.all_to_all(x, split_axis=axis, concat_axis=axis), np.concatenate(pieces, axis))
        expect(comm.all_gather(x, axis=axis), np.concatenate(blocks, axis))

        cuts = [(slice(None),) * axis + (slice((2 * each + 2) % 3),) for each in range(size)]
        joined = np.concatenate([each[cut] for each, cut in zip(blocks, cuts, strict=True)], axis)
        expect(comm.all_gather(x[cuts[rank]], axis=axis, async_op=True).wait(), joined)
        expect(comm.gather(x[cuts[rank]], root, axis=axis), joined if rank == root else None)
        expect(x, blocks[rank])
        assert comm.broadcast(x, root, out=x) is x
        expect(x, blocks[root])
    expect(comm.all_gather(put(blocks[rank])[1, 1]), np.array([each[1, 1] for each in blocks]))
    expect(comm.broadcast(put(blocks[rank])[1, 1], root), blocks[root][1, 1])


def check_long_out(bench):
    comm, length = bench.comm, 2 * bench.comm.size
    memory = bench.put(np.full((2, length + 2), -1))
    x = bench.put(np.full((2, 1), comm.rank))
    result, counts = comm.all_gather(x, axis=1, out=memory[:, ::2], return_counts=True)
    assert counts == [1] * comm.size
    expected = np.full((2, length + 2), -1)
    expected[:, :length:2] = range(comm.size)
    bench.expect(memory, expected)
    bench.expect(result, expected[:, :length:2])


def check_reductions(bench, dtype, op):
    comm, put, expect = bench.comm, bench.put, bench.expect
    rank, size = comm.rank, comm.size
    blocks = [block(each, (6, 5), dtype) for each in range(size)]
    carried = np.stack(blocks).astype("float32" if dtype.endswith("float16") else dtype)
    total = carried.mean(0) if op == "mean" else FOLDS[op].reduce(carried, dtype=carried.dtype)
    total = total.astype(dtype)
    for x in (put(blocks[rank]), put(blocks[rank].T).T):
        expect(comm.all_reduce(x, op), total)
        expect(comm.all_reduce(x[0, 0], op), total[0, 0])
        expect(comm.reduce(x, op, size - 1), total if rank == size - 1 else None)
        for axis in (0, 1):
            expect(comm.reduce_scatter(x, op, axis=axis), np.array_split(total, size, axis)[rank])
        counts = [6] + [0] * (size - 1)
        expect(comm.reduce_scatter(x, op, counts=counts), total[: counts[rank]])
        expect(x, blocks[rank])
        assert comm.all_reduce(x, op, out=x, async_op=True).wait() is x
        expect(x, total)


def check_overlap_and_inference_mode(bench):
    import torch

    with torch.inference_mode():
        memory = bench.put(np.arange(4))
        bench.comm.all_reduce(memory[:3], out=memory[1:])
    bench.expect(memory, np.array([0, 0, 1, 2]) * bench.comm.size)


def check_stream_order(bench):
    x = bench.put(np.zeros(3, "float32"))
    with bench.after_slow(lambda: x.fill_(1)):
        request = bench.comm.all_reduce(x, async_op=True)
    bench.expect(request.wait(), np.full(3, bench.comm.size, "float32"))
    with bench.after_slow(lambda: x.fill_(-1)):
        root_x = None if bench.comm.rank else bench.put(np.zeros(3, "float32"))
        request = bench.comm.broadcast(root_x, out=x, async_op=True)
    bench.expect(request.wait(), np.zeros(3, "float32"))


def check_everything(bench, path, is_brief):
    with bench.going_by(path):
        for dtype in MOVED[:1] if is_brief else MOVED:
            check_moves(bench, dtype)
        for dtype, op in REDUCED[:1] if is_brief else REDUCED:
            check_reductions(bench, dtype, op)
        check_long_out(bench)
        check_overlap_and_inference_mode(bench)
        check_stream_order(bench)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("devices", [1, 2, 3])
def test_by_nccl(comm, hardware, devices, tmp_path):
    from gpu_bench import bench_on

    if members := comm.split(0 if comm.rank < devices else None):
        with bench_on(members, hardware, tmp_path) as bench:
            assert (bench.comm.engine, bench.warnings) == ("nccl", [])
            check_everything(bench, "nccl", is_brief=hardware == "stand-in" and devices < 3)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("devices", [1])
@pytest.mark.parametrize("engine", [None, "gloo", "nccl"])
def test_staged_when_ranks_share_a_gpu(comm, hardware, engine, devices, tmp_path):
    from gpu_bench import bench_on

    with bench_on(comm, hardware, tmp_path, engine, devices) as bench:
        warned = any("ranks 0-2 share" in each for each in bench.warnings)
        assert warned == (engine == "nccl" and comm.rank == 0)
        check_everything(bench, "staged", is_brief=engine is not None)
