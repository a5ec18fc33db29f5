"""Every collective against NumPy, bit for bit wherever the order of folding is promised."""

import zlib

import numpy as np
import pytest
from comparing import assert_same
from oracle import (
    MOVES,
    REDUCIBLE,
    REDUCTIONS,
    draw_case,
    draw_reduction_of,
    ops_for,
    promises_rank_order,
    start_case,
)
from plain_engine import PATHS, on_path

every_collective = pytest.mark.parametrize("name", MOVES + REDUCTIONS)
both_paths = pytest.mark.parametrize("path", PATHS)


def run_cases(comm, name, count, most_elements, reproducible=False):
    in_rank_order = reproducible or promises_rank_order(comm)
    for index in range(count):
        seed = [zlib.crc32(name.encode()), comm.size, most_elements, index]
        case = draw_case(np.random.default_rng(seed), name, comm.size, most_elements)
        start_case(comm, case, np.random.default_rng([*seed, 1 + comm.rank]), in_rank_order)()


def run_every_dtype_and_op(comm, name, reproducible=False):
    in_rank_order = reproducible or promises_rank_order(comm)
    shared, own = np.random.default_rng(comm.size), np.random.default_rng([1, comm.rank])
    for dtype in REDUCIBLE:
        for op in ops_for(dtype):
            case = draw_reduction_of(shared, name, comm.size, dtype, op, [301])
            start_case(comm, case, own, in_rank_order)()


@pytest.mark.hosts_matter
@pytest.mark.parametrize("name", REDUCTIONS)
@pytest.mark.ranks(2, 3, 4)
def test_every_dtype_with_every_op(comm, name):
    run_every_dtype_and_op(comm, name)


@pytest.mark.parametrize("name", REDUCTIONS)
@pytest.mark.ranks(3, 5, reproducible=True)
def test_reproducible_gives_the_fold_in_rank_order(comm, name, thinning):
    run_every_dtype_and_op(comm, name, reproducible=True)
    run_cases(comm, name, 60 // thinning, 0, reproducible=True)
    run_cases(comm, name, 9 // thinning, 200_000, reproducible=True)


@every_collective
@pytest.mark.by_default_on("shm", "mpi", "shm+mpi")
@pytest.mark.ranks(3, 5, check=False)
def test_unchecked_calls_give_the_same_results(comm, name, thinning):
    run_cases(comm, name, 60 // thinning, 0)
    run_cases(comm, name, 6 // thinning, 200_000)


@pytest.mark.hosts_matter
@every_collective
@both_paths
@pytest.mark.ranks(1, 2, 3, 5, 8)
def test_small_arrays(comm, path, name, thinning):
    run_cases(on_path(comm, path), name, 240 // max(comm.size, 2) // thinning, 0)


@pytest.mark.hosts_matter
@every_collective
@both_paths
@pytest.mark.ranks(1, 2, 3, 5, 8)
def test_arrays_of_several_chunks(comm, path, name, thinning):
    count = 40 // max(comm.size, 2) // thinning
    run_cases(on_path(comm, path), name, count, 800_000 // max(comm.size, 4))


@pytest.mark.by_default_on("shm", "shm+mpi")
@every_collective
@both_paths
@pytest.mark.ranks(2, 3, 5, chunk_bytes=1500)
def test_chunks_that_end_inside_elements_and_rows(comm, path, name, thinning):
    run_cases(on_path(comm, path), name, 60 // comm.size // thinning, 12_000)


@pytest.mark.parametrize(
    "pooled",
    [
        pytest.param(False, marks=pytest.mark.by_default_on("shm", "shm+mpi")),
        pytest.param(True, marks=pytest.mark.by_default_on("shm")),
    ],
)
@pytest.mark.ranks(2, 3)
def test_arrays_larger_than_the_cache(comm, pooled):
    length = 3 * 2**20 * comm.size // 2 + 6

    def of_rank(rank):
        return np.resize(np.arange(1013, dtype=np.float32) * (rank + 1), length)

    everyone = [of_rank(rank) for rank in range(comm.size)]
    x = (comm.empty if pooled else np.empty)(length, np.float32)
    x[:] = everyone[comm.rank]
    pieces = [np.array_split(each, comm.size)[comm.rank] for each in everyone]
    assert_same(comm.all_reduce(x), sum(everyone))
    assert_same(comm.all_reduce(x, out=np.empty(length + 1, np.float32)[1:]), sum(everyone))
    assert_same(comm.reduce_scatter(x), sum(pieces))
    assert_same(comm.broadcast(x, root=1), everyone[1])
    assert_same(comm.all_gather(x), np.concatenate(everyone))
    assert_same(comm.all_to_all(x), np.concatenate(pieces))
    assert_same(comm.all_to_all(x, out=x), np.concatenate(pieces))


@both_paths
@pytest.mark.ranks(3)
def test_uneven_and_empty_pieces_need_no_counts(comm, path):
    rows = [np.arange(count * 2).reshape(count, 2) + 100 * count for count in (3, 0, 5)]
    result, counts = on_path(comm, path).all_gather(rows[comm.rank], return_counts=True)
    assert_same(result, np.concatenate(rows))
    assert counts == [3, 0, 5]


@both_paths
@pytest.mark.ranks(3)
def test_a_long_out_gives_its_filled_prefix(comm, path):
    out = np.full((2, 9), -1)
    x = np.full((2, comm.rank + 1), comm.rank) + np.array([[0], [10]])
    result, counts = on_path(comm, path).all_gather(x, axis=1, out=out, return_counts=True)
    assert result.tolist() == [[0, 1, 1, 2, 2, 2], [10, 11, 11, 12, 12, 12]]
    assert counts == [1, 2, 3]
    assert np.shares_memory(result, out)
    assert (out[:, 6:] == -1).all()


@both_paths
@pytest.mark.parametrize("length", [4, 300_000])
@pytest.mark.ranks(2, 3)
def test_out_may_overlap_x_in_any_way(comm, path, length):
    comm = on_path(comm, path)
    everyone = [np.arange(length * comm.size) * (rank + 2) for rank in range(comm.size)]
    own, total = slice(comm.rank * length, (comm.rank + 1) * length), sum(everyone)

    x = everyone[comm.rank].copy()
    assert_same(comm.all_reduce(x, out=x[::-1]), total)
    x = everyone[comm.rank].copy()
    assert_same(comm.reduce_scatter(x, out=x[own]), total[own])
    x = everyone[comm.rank].copy()
    assert_same(comm.reduce_scatter(x, out=x[1 : length + 1]), total[own])
    x = everyone[comm.rank].copy()
    diagonal = [each[rank * length : (rank + 1) * length] for rank, each in enumerate(everyone)]
    assert_same(comm.all_gather(x[own], out=x), np.concatenate(diagonal))
    x = everyone[comm.rank].copy()
    assert_same(comm.all_gather(x[:length], out=x), np.concatenate([e[:length] for e in everyone]))
    x = everyone[comm.rank].copy()
    assert_same(comm.broadcast(x, out=x[::-1]), everyone[0])


@pytest.mark.ranks(2)
def test_odd_strides(comm):
    row = np.arange(4.0) + comm.rank
    total = 2 * np.arange(4.0) + 1
    odd = np.lib.stride_tricks.as_strided(row, (1, 4), (3, 8))
    assert_same(comm.all_reduce(odd, out=odd), total[None])
    repeated = np.broadcast_to(np.arange(4.0) + comm.rank, (3, 4))
    assert_same(comm.all_reduce(repeated), np.tile(total, (3, 1)))
    square = np.arange(6).reshape(2, 3) * (comm.rank + 1)
    either_order = np.asfortranarray(square) if comm.rank else square
    assert_same(comm.all_reduce(either_order), np.arange(6).reshape(2, 3) * 3)
    assert_same(comm.all_reduce((np.arange(8) + comm.rank)[::2]), np.arange(8)[::2] * 2 + 1)


@both_paths
@pytest.mark.ranks(3)
def test_a_function_gets_whole_arrays_in_rank_order(comm, path):
    matrices = [np.array([[1, rank + 1], [rank, 2]]) for rank in range(3)]
    product = on_path(comm, path).all_reduce(matrices[comm.rank], np.matmul)
    assert_same(product, matrices[0] @ matrices[1] @ matrices[2])


@pytest.mark.ranks(3)
def test_a_function_that_writes_to_its_arguments_spares_the_input(comm):
    def destructive(left, right):
        right += left
        return right

    x = np.arange(3) + comm.rank
    assert (
        comm.scan(x, destructive).tolist()
        == sum(np.arange(3) + rank for rank in range(comm.rank + 1)).tolist()
    )
    assert_same(x, np.arange(3) + comm.rank)


@both_paths
@pytest.mark.ranks(1, 3)
def test_objects(comm, path):
    comm = on_path(comm, path)
    rank, size, last = comm.rank, comm.size, comm.size - 1

    def of(sender, receiver=0):
        return {"from": sender, "to": receiver, "text": "é" * 50_000 * sender, "none": None}

    everyone = [of(each) for each in range(size)]
    assert comm.broadcast_object(of(rank), root=last) == of(last)
    assert comm.all_gather_object(of(rank)) == everyone
    assert comm.gather_object(of(rank), root=last) == (everyone if rank == last else None)
    assert comm.scatter_object(everyone if rank == last else None, root=last) == of(rank)
    exchanged = comm.all_to_all_object([of(rank, to) for to in range(size)])
    assert exchanged == [of(sender, rank) for sender in range(size)]
    assert comm.broadcast_object(lambda: rank)() == 0


@pytest.mark.ranks(3)
def test_barrier_holds_everyone_until_the_last(comm, tmp_path):
    import time

    time.sleep(0.1 * comm.rank)
    (tmp_path / str(comm.rank)).touch()
    comm.barrier()
    assert len(list(tmp_path.iterdir())) == 3
