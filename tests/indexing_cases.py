"""Random keys and operands for the tests of indexing and manipulation, and a loop over seeds."""

import os
import warnings

import numpy as np
import pytest
from array_cases import MESHES, assert_equal, draw_array, draw_placing, draw_slice, numbered, pick

import rankmesh.array as ra


def each_seed(comm, count, thinning, check):
    """Calls `check(rng, over)`. ARRAY_SEEDS in the environment asks for more seeds."""
    over = comm.mesh(**MESHES[comm.size]) if comm.size in MESHES else comm
    for seed in range(int(os.environ.get("ARRAY_SEEDS", max(count // thinning, 1)))):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", np.exceptions.ComplexWarning)
                check(np.random.default_rng([seed, comm.size]), over)
        except BaseException as error:
            error.add_note(f"In {check.__name__}, with seed {seed}.")
            raise


def draw_holding(rng, over, x, plain=0.3):
    """An array with those values: plain, or sharded with its blocks in any order."""
    x = np.asarray(x)
    if rng.random() < plain:
        return x.copy()
    flips = (*(slice(None, None, pick(rng, [1, 1, -1])) for _ in x.shape), ...)
    if rng.random() < 0.15:  # Only some ranks hold it.
        twice = np.stack([x, x])
        return ra.shard(twice, **draw_placing(rng, over, twice.shape))[1]
    ghost = int(rng.random() < 0.1)
    return ra.shard(x[flips], **draw_placing(rng, over, x.shape), ghost=ghost)[flips]


def draw_broadcast_shape(rng, shape):
    shape = tuple(1 if rng.random() < 0.2 else n for n in shape)
    return shape[pick(rng, [0, 0, 0, 1]) :]


def draw_values(rng, over, shape, dtype=None):
    """A pair, ours and NumPy's, that broadcasts to the shape."""
    kind = pick(rng, ["sharded", "sharded", "sharded", "plain", "number"])
    shape = draw_broadcast_shape(rng, shape)
    if kind == "sharded":
        return draw_array(rng, over, shape, dtype)
    return [numbered(shape, dtype or "int16", 11) if kind == "plain" else 3] * 2


def draw_integers(rng, length, shape):
    dtype = pick(rng, ["int64", "int64", "int8", "uint16"])
    return rng.integers(0 if dtype == "uint16" else -length, length, shape).astype(dtype)


def draw_key(rng, over, shape):
    """A pair of keys, ours and NumPy's, with at least one array."""
    common = tuple(pick(rng, [0] + [1, 2, 3, 7, 12] * 4) for _ in range(pick(rng, [1, 1, 1, 2])))
    items, axis, has_mask = [], 0, False
    wants_mask, first = rng.random() < 0.45, rng.integers(max(len(shape), 1))
    while axis < len(shape):
        length, luck = shape[axis], rng.random()
        if axis == first and (wants_mask or not length):
            covered = shape[axis : axis + int(rng.integers(1, 4))]
            items.append(rng.random(covered) < pick(rng, [0, 0.2, 0.5, 0.5, 0.9, 1]))
            common, has_mask, axis = (int(items[-1].sum()),), True, axis + len(covered)
            continue
        if length and (axis == first or (luck < 0.3 and (has_mask or not wants_mask))):
            items.append(draw_integers(rng, length, draw_broadcast_shape(rng, common) or (1,)))
        elif length and luck < 0.45:
            items.append(int(rng.integers(-length, length)))
        else:
            items.append(draw_slice(rng, length, int(rng.integers(length // 2, length + 1))))
        axis += 1
    for extra in (None, None, np.array(True), ...):
        if rng.random() < 0.08 or (not shape and isinstance(extra, np.ndarray)):
            items.insert(rng.integers(len(items) + 1), extra)
    while isinstance(items[-1], slice) and rng.random() < 0.5 and all(i is not ... for i in items):
        items.pop()

    def ours(item):
        if not isinstance(item, np.ndarray):
            return item
        return item.tolist() if item.size and rng.random() < 0.1 else draw_holding(rng, over, item)

    return tuple(map(ours, items)), tuple(items)


def assert_same(ours, expected, rounding=False):
    if isinstance(expected, list | tuple):
        assert len(ours) == len(expected)
        for pair in zip(ours, expected, strict=True):
            assert_same(*pair, rounding)
    else:
        assert_equal(ours, expected, rounding=rounding)


def compare(function, ours, plain, rounding=False):
    """Both give the same, or both raise the same kind of error."""
    try:
        expected = function(*plain)
    except (IndexError, ValueError, TypeError) as error:
        with pytest.raises(type(error)):
            function(*ours)
    else:
        assert_same(function(*ours), expected, rounding)
