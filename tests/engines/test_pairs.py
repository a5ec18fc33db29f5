"""The paths that shared memory has for exactly two ranks, which interleave several copies."""

import numpy as np
import pytest
from comparing import assert_same

pytestmark = pytest.mark.only_on("shm", reason="these paths are the native ones")


def placed(rng, values, make=np.empty):
    """A copy at any alignment, and at times strided."""
    lead, step = rng.integers(0, 70), rng.choice([1, 1, 1, 2])
    array = make(lead + step * len(values), values.dtype)[lead::step]
    array[:] = values
    return array


def of_rank(rank, length):
    return ((np.arange(length) * 7 + rank) % 251).astype(np.uint8)


def check_moves(comm, most, rounds):
    shared, own = np.random.default_rng(most), np.random.default_rng([most, comm.rank])
    for _ in range(rounds):
        counts = shared.integers(0, most, (2, 2)) * (shared.random((2, 2)) < 0.9)
        wholes = [of_rank(rank, counts[rank].sum()) for rank in range(2)]
        x = placed(own, wholes[comm.rank])
        joined = np.concatenate(wholes)
        assert_same(comm.all_gather(x, out=placed(own, ~joined)), joined)
        joined = np.concatenate([np.split(wholes[r], counts[r, :1])[comm.rank] for r in range(2)])
        out = placed(own, ~joined)
        assert_same(comm.all_to_all(x, counts=counts[comm.rank].tolist(), out=out), joined)

        wholes = [of_rank(rank, 2 * counts[0, 0]) for rank in range(2)]
        x = placed(own, wholes[comm.rank])
        joined = np.concatenate([np.split(whole, 2)[comm.rank] for whole in wholes])
        assert_same(comm.all_to_all(x, out=x), joined)
        assert_same(comm.all_gather(np.split(x, 2)[comm.rank], out=x), of_diagonal(wholes))


def of_diagonal(wholes):
    return np.concatenate([np.split(whole, 2)[rank] for rank, whole in enumerate(wholes)])


@pytest.mark.ranks(2, chunk_bytes=128)
def test_moves_in_chunks_that_ride_with_the_record(comm):
    check_moves(comm, 600, 100)


@pytest.mark.ranks(2, chunk_bytes=5000)
def test_moves_in_short_chunks(comm):
    check_moves(comm, 20_000, 100)


@pytest.mark.ranks(2)
def test_moves_past_the_cache(comm):
    check_moves(comm, 7_000_000, 3)


@pytest.mark.ranks(2)
def test_all_reduce_of_the_pool_on_one_rank_or_both(comm):
    shared, own = np.random.default_rng(0), np.random.default_rng([1, comm.rank])
    for length in [*shared.integers(30_000, 200_000, 40), 2_200_001, 2_300_003]:
        wholes = [shared.standard_normal(length, np.float32) for _ in range(2)]
        x = placed(own, wholes[comm.rank], comm.empty if own.random() < 0.9 else np.empty)
        out = x if own.random() < 0.3 else placed(own, np.zeros_like(x))
        assert_same(comm.all_reduce(x, out=out), wholes[0] + wholes[1])
