import pickle
import random

import numpy as np
import pytest

from rankmesh.geometry import Grid


def ahead(array, axis, steps, periodic):
    """For each rank, the one `steps` further along `axis`."""
    if periodic:
        return np.roll(array, -steps, axis).ravel().tolist()
    widths = [(abs(steps), abs(steps)) if a == axis else (0, 0) for a in range(array.ndim)]
    window = np.arange(array.shape[axis]) + abs(steps) + steps
    moved = np.pad(array, widths, constant_values=-1).take(window, axis)
    return [None if rank < 0 else rank for rank in moved.flat]


@pytest.mark.parametrize("seed", range(30))
def test_grid_is_a_reshape(seed):
    rng = random.Random(seed)
    dims = [rng.randint(1, 4) for _ in range(rng.randint(1, 4))]
    periodic = [rng.random() < 0.5 for _ in dims]
    grid = Grid(dims, periodic)
    array = np.arange(grid.size).reshape(dims)
    axes = range(len(dims))

    for axis in axes:
        steps = rng.randint(-5, 5)
        sources, dests = (ahead(array, axis, s, periodic[axis]) for s in (-steps, steps))
        shifts = [grid.shift(rank, axis, steps) for rank in array.flat]
        assert shifts == list(zip(sources, dests, strict=True))

    sides = [ahead(array, axis, step, periodic[axis]) for axis in axes for step in (-1, 1)]
    for coords, rank in np.ndenumerate(array):
        assert (grid.coords_of(rank), grid.rank_at(coords)) == (coords, rank)
        assert grid.neighbors(rank) == [side[rank] for side in sides]
        kept = rng.sample(axes, rng.randint(0, len(dims)))
        block = array[tuple(slice(None) if axis in kept else coords[axis] for axis in axes)]
        expected = Grid(block.shape, [periodic[axis] for axis in sorted(kept)])
        assert grid.sub(rank, kept) == (expected, block.ravel().tolist())


def test_periodic_axes_wrap():
    assert Grid((2, 3), (False, True)).rank_at((1, -1)) == 5
    assert Grid((2, 3), True).rank_at((4, 7)) == 1


def test_no_axes():
    grid = Grid((), True)
    assert (grid.size, grid.periodic, grid.coords_of(0), grid.rank_at(())) == (1, (), (), 0)
    assert (grid.neighbors(0), grid.sub(0, ())) == ([], (grid, [0]))


def test_is_a_value():
    grid = Grid(np.array([2, 3]), np.True_)
    assert repr(grid) == "Grid(dims=(2, 3), periodic=(True, True))"
    assert len({grid, pickle.loads(pickle.dumps(grid)), Grid([2, 3], [1, 1]), Grid([2, 3])}) == 2
    assert grid.sub(4, 1) == grid.sub(4, [1])


G = Grid((2, 3))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Grid((2, 0)), ValueError, "dims[1] must be at least 1, got 0"),
        (lambda: Grid(4), TypeError, "dims must be a sequence of integers, got 4"),
        (lambda: Grid((2, 2), [True]), ValueError, "one bool per axis of dims (2, 2), got (True,)"),
        (lambda: Grid((2, 2), "no"), TypeError, "one bool per axis, got 'no'"),
        (lambda: G.coords_of(6), ValueError, "rank must be in [0, 6), got 6"),
        (lambda: G.rank_at((0, 3)), ValueError, "[0, 3) as axis 1 is not periodic, got 3"),
        (lambda: G.rank_at((0,)), ValueError, "one entry per axis of (2, 3), got (0,)"),
        (lambda: G.shift(0, 2, 1), ValueError, "axis must be in [0, 2), got 2"),
        (lambda: G.shift(0, 0, 1.5), TypeError, "steps must be an integer, got 1.5"),
        (lambda: G.sub(0, [2]), ValueError, "axes[0] must be in [0, 2), got 2"),
        (lambda: G.sub(0, [1, 1]), ValueError, "1 is repeated in axes"),
        (lambda: G.sub(0, [True, False]), TypeError, "axes[0] must be an integer, got True"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error) as caught:
        call()
    assert message in str(caught.value)
