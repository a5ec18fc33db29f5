"""Counts past 2**31, where MPI's and Gloo's own may overflow. Each test takes about 10 GiB."""

import numpy as np
import pytest

pytestmark = [pytest.mark.exhaustive, pytest.mark.timeout(600), pytest.mark.ranks(2)]

PERIOD = 251  # A prime, so that no piece can stand in for another.
ROWS = 2**31 // PERIOD + 2


def row_of(rank):
    return (np.arange(PERIOD) * (rank + 2) + rank).astype(np.uint8)


def huge(rank):
    return np.tile(row_of(rank), ROWS)


def assert_repeats(x, row):
    assert (x.dtype, x.shape) == (np.uint8, (ROWS * PERIOD,))
    assert all((block == row).all() for block in np.array_split(x.reshape(ROWS, PERIOD), 64))


def test_a_message(comm):
    if comm.rank == 0:
        comm.send(huge(0), 1)
    else:
        assert_repeats(comm.recv(), row_of(0))


def test_a_broadcast(comm):
    assert_repeats(comm.broadcast(huge(1) if comm.rank else None, root=1), row_of(1))


def test_an_all_reduce(comm):
    x = huge(comm.rank)
    assert_repeats(comm.all_reduce(x, out=x), row_of(0) + row_of(1))
