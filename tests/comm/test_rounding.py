"""One host, one answer: the cases in which other libraries lose bits or NaNs."""

from itertools import permutations

import numpy as np
import pytest
from ml_dtypes import bfloat16
from oracle import assert_same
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


@both_paths
@pytest.mark.ranks(8)
def test_float16_over_eight_ranks_is_rounded_once(comm, path):
    x = np.array([2048 if comm.rank == 0 else 1, 60000 * (-1) ** (comm.rank // 4)], np.float16)
    assert_same(on_path(comm, path).all_reduce(x), np.array([2055, 0], np.float16))


@both_paths
@pytest.mark.parametrize("length", [1, 1_000_003])
@pytest.mark.ranks(4)
def test_float32_folds_in_rank_order_at_every_size(comm, path, length):
    x = np.full(length, [1e8, 1, -1e8, 1][comm.rank], np.float32)
    assert_same(on_path(comm, path).all_reduce(x), np.ones(length, np.float32))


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
