import numpy as np
import pytest

from rankmesh.geometry import balanced_dims, partition


def test_partition_cuts_as_array_split():
    assert partition(10, 4) == [range(3), range(3, 6), range(6, 8), range(8, 10)]
    for n in range(14):
        for parts in range(1, 9):
            expected = [piece.tolist() for piece in np.array_split(np.arange(n), parts)]
            assert list(map(list, partition(n, parts))) == expected


def all_grids(n, ndim):
    if ndim == 1:
        return {(n,)}
    return {
        tuple(sorted((extent, *rest), reverse=True))
        for extent in range(1, n + 1)
        if n % extent == 0
        for rest in all_grids(n // extent, ndim - 1)
    }


@pytest.mark.parametrize("ndim", range(1, 6))
def test_balanced_dims_beats_every_other_grid(ndim):
    for n in [*range(1, 200), 360, 720, 1080, 3600]:
        assert balanced_dims(n, ndim) == min(all_grids(n, ndim), key=lambda d: (d[0] - d[-1], d))


def test_known_grids():
    # Handing out prime factors greedily gives (12, 6).
    assert balanced_dims(72, 2) == (9, 8)
    assert balanced_dims(10**6, 3) == (100, 100, 100)
    assert balanced_dims(2**31 - 1, 3) == (2**31 - 1, 1, 1)
    assert balanced_dims(6, 2000) == (3, 2) + (1,) * 1998
    assert balanced_dims(1, 0) == ()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: partition(-1, 2), ValueError, "n must be at least 0, got -1"),
        (lambda: partition(4, 0), ValueError, "parts must be at least 1, got 0"),
        (lambda: partition(4.0, 2), TypeError, "n must be an integer, got 4.0"),
        (lambda: balanced_dims(0, 2), ValueError, "n must be at least 1, got 0"),
        (lambda: balanced_dims(4, 0), ValueError, "ndim must be at least 1, got 0"),
        (lambda: balanced_dims(4, True), TypeError, "ndim must be an integer, got True"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error) as caught:
        call()
    assert message in str(caught.value)
