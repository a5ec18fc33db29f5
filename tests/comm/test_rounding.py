"""The cases in which other libraries lose bits, signs or NaNs."""

import math
from itertools import permutations

import numpy as np
import pytest
from comparing import assert_same, assert_same_on_all_ranks
from ml_dtypes import bfloat16
from oracle import INTEGERS, fill
from plain_engine import PATHS, on_path

both_paths = pytest.mark.parametrize("path", PATHS)


@both_paths
@pytest.mark.ranks(3)
def test_bfloat16_is_rounded_once(comm, path):
    comm = on_path(comm, path)
    for values in permutations([256, 1, 1]):
        for length in (1, 100_000):
            total = comm.all_reduce(np.full(length, values[comm.rank], bfloat16))
            assert_same(total, np.full(length, 258, bfloat16))


@pytest.mark.ranks(3)
def test_bfloat16_is_rounded_once_in_every_reduction(comm):
    x = np.array([values[comm.rank] for values in permutations([256, 1, 1])], bfloat16)
    total = np.full(6, 258, bfloat16)
    assert_same(comm.reduce(x, root=1), total if comm.rank == 1 else None)
    assert_same(comm.reduce_scatter(x), total[:2])
    assert_same(comm.broadcast(comm.scan(x), root=2), total)
    assert_same(comm.all_reduce(x, "mean"), np.full(6, 86, bfloat16))


@both_paths
@pytest.mark.ranks(8)
def test_float16_over_eight_ranks_is_rounded_once(comm, path):
    x = np.array([2048 if comm.rank == 0 else 1, 60000 * (-1) ** (comm.rank // 4)], np.float16)
    assert_same(on_path(comm, path).all_reduce(x), np.array([2055, 0], np.float16))


@pytest.mark.only_on("shm", reason="the others fold in rank order only with reproducible=True")
@both_paths
@pytest.mark.parametrize("length", [1, 1_000_003])
@pytest.mark.ranks(4)
def test_float32_folds_in_rank_order_at_every_size(comm, path, length):
    x = np.full(length, [1e8, 1, -1e8, 1][comm.rank], np.float32)
    assert_same(on_path(comm, path).all_reduce(x), np.ones(length, np.float32))


@pytest.mark.parametrize("length", [1, 1_000_003])
@pytest.mark.ranks(3, reproducible=True)
def test_reproducible_folds_float32_in_rank_order_at_every_size(comm, length):
    for values in permutations([1e8, 1, -1e8]):
        total = comm.all_reduce(np.full(length, values[comm.rank], np.float32))
        assert_same(total, np.full(length, values[2] == 1, np.float32))


@pytest.mark.hosts_matter
@pytest.mark.parametrize("op", ["sum", "prod", "mean"])
@pytest.mark.ranks(3, 4, 5)
def test_all_ranks_get_the_same_bits_at_every_size(comm, op):
    for length in (2, 100, 5000, 400_001):
        x = fill(np.random.default_rng([length, comm.rank]), [length], np.dtype(np.float32))
        assert_same_on_all_ranks(comm, comm.all_reduce(x, op), length)


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.ranks(3)
def test_integers_wrap_and_never_saturate(comm, dtype):
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    columns = [[most, most, 3], [least, least, 1], [most, 1, 1], [most // 2, most // 2, 7]]
    for op, combine in [("sum", sum), ("prod", math.prod)]:
        wrapped = [(combine(column) - least) % (most - least + 1) + least for column in columns]
        for repeats in (1, 20_000):  # Vector kernels, which may saturate, need long arrays.
            x = np.tile(np.array([column[comm.rank] for column in columns], dtype), repeats)
            assert_same(comm.all_reduce(x, op), np.tile(np.array(wrapped, dtype), repeats))


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "uint64"])
@pytest.mark.ranks(3)
def test_unsigned_values_above_the_sign_bit_are_large(comm, dtype):
    most = np.iinfo(dtype).max
    columns = list(permutations([1, most // 2 + 1, most]))
    for repeats in (1, 20_000):
        x = np.tile(np.array([column[comm.rank] for column in columns], dtype), repeats)
        assert_same(comm.all_reduce(x, "min"), np.full_like(x, 1))
        assert_same(comm.all_reduce(x, "max"), np.full_like(x, most))


@pytest.mark.parametrize("op", ["min", "max"])
@pytest.mark.parametrize("length", [12, 120_000])
@pytest.mark.ranks(3)
def test_nan_wins_in_every_reduction(comm, op, length):
    for dtype in (bfloat16, np.float32, np.float64):
        position = np.arange(length)
        x = np.where(position % 4 == comm.rank, np.nan, position % 50 + comm.rank).astype(dtype)
        is_nan = position % 4 < 3
        assert_same(np.isnan(comm.all_reduce(x, op)), is_nan)
        assert_same(np.isnan(comm.scan(x, op)), position % 4 <= comm.rank)
        assert_same(np.isnan(comm.reduce_scatter(x, op)), np.split(is_nan, 3)[comm.rank])
        if (on_root := comm.reduce(x, op, root=1)) is not None:
            assert_same(np.isnan(on_root), is_nan)


@both_paths
@pytest.mark.parametrize("op", ["min", "max"])
@pytest.mark.ranks(3)
def test_nan_wins_from_any_rank(comm, path, op):
    comm = on_path(comm, path)
    for dtype in (np.float16, bfloat16, np.float32, np.float64, np.complex64):
        x = (np.arange(40) + comm.rank).astype(dtype)
        x[comm.rank :: 4] = np.nan
        result = comm.all_reduce(x, op)
        assert np.isnan(result).tolist() == [index % 4 < 3 for index in range(40)]


@pytest.mark.ranks(2, 3)
def test_nans_of_different_signs_give_all_ranks_the_same_bits(comm):
    for length in (5, 3_000_001):
        x = np.full(length, np.nan if comm.rank else -np.nan, np.float32)
        result = comm.all_reduce(x, out=x if comm.rank else None)
        assert len(set(comm.all_gather_object(result.tobytes()))) == 1
