"""Masks and integer arrays as indices, and the functions built on them, against NumPy."""

import numpy as np
import pytest
from array_cases import assert_equal, draw_array, draw_shape, draw_slice, numbered, pick
from indexing_cases import (
    compare,
    draw_broadcast_shape,
    draw_holding,
    draw_integers,
    draw_key,
    draw_values,
    each_seed,
)

import rankmesh.array as ra

pytestmark = pytest.mark.by_default_on("shm")


def draw_source(rng, over, dtype=None):
    return draw_array(rng, over, draw_shape(rng, pick(rng, [0] + [1, 2, 3] * 8)), dtype)


def draw_filled(rng, over):
    return draw_array(rng, over, tuple(n or 2 for n in draw_shape(rng)))


def read(rng, over):
    a, x = draw_source(rng, over)
    ours, key = draw_key(rng, over, x.shape)
    result = a[ours]
    assert_equal(result, x[key])
    assert not np.shares_memory(result.local, a.local)


def write(rng, over):
    a, x = draw_source(rng, over)
    ours, key = draw_key(rng, over, x.shape)
    values, plain = draw_values(rng, over, x[key].shape)
    a[ours], x[key] = values, np.ascontiguousarray(plain) if np.ndim(plain) else plain
    assert_equal(a, x)


def increment(rng, over):
    a, x = draw_source(rng, over, "int64")
    ours, key = draw_key(rng, over, x.shape)
    a[ours] += 5
    x[key] += 5
    assert_equal(a, x)


def at(rng, over):
    a, x = draw_source(rng, over, pick(rng, ["float32", "int64"]))
    ours, key = draw_key(rng, over, x.shape)
    values, plain = draw_values(rng, over, x[key].shape, str(x.dtype))
    if x.dtype == np.float32:  # So that the order of the additions shows.
        values, plain = values / np.float32(7), plain / np.float32(7)
    ufunc = pick(rng, [np.add, np.add, np.subtract, np.maximum, np.negative])
    ufunc.at(a, ours, *[values][: ufunc.nin - 1])
    ufunc.at(x, key, *[np.broadcast_to(plain, x[key].shape).copy()][: ufunc.nin - 1])
    assert_equal(a, x)


def positions(rng, over):
    x = numbered(draw_shape(rng, int(rng.integers(4))), pick(rng, ["float32", "bool", "int16"]))
    x = np.asarray(x * (rng.random(x.shape) < pick(rng, [0, 0.3, 1])))
    a = draw_holding(rng, over, x, plain=0)
    for function in (np.nonzero, np.flatnonzero, np.argwhere):
        compare(function, [a], [x])
    flat = rng.integers(24, size=x.shape)
    order = pick(rng, "CF")
    indices = draw_holding(rng, over, flat, plain=0)
    compare(lambda i: np.unravel_index(i, (2, 3, 4), order), [indices], [flat])


def take(rng, over):
    a, x = draw_filled(rng, over)
    axis, mode = pick(rng, [None, *range(-1, x.ndim)]), pick(rng, ["raise", "wrap", "clip"])
    length = (x.size if axis is None else x.shape[axis]) + pick(rng, [0, 0, 2])
    index = rng.integers(-length, length, draw_shape(rng, int(rng.integers(3))))
    ours = draw_holding(rng, over, index)
    compare(lambda a, i: np.take(a, i, axis, mode=mode), [a, ours], [x, index])


def along_axis(rng, over):
    a, x = draw_filled(rng, over)
    axis = int(rng.integers(-1, x.ndim))
    shape = [pick(rng, [n, n, n, 1]) if n > 1 else pick(rng, [1, 1, 3]) for n in x.shape]
    shape[axis] = pick(rng, [0, 1, 4, 9, x.shape[axis]])
    index = draw_integers(rng, x.shape[axis], shape)
    ours = draw_holding(rng, over, index)
    expected = np.take_along_axis(x, index, axis)
    assert_equal(ra.take_along_axis(a, ours, axis=axis), expected)
    values, plain = draw_values(rng, over, expected.shape)
    np.put_along_axis(a, ours, values, axis)
    np.put_along_axis(x, index, np.broadcast_to(plain, expected.shape).copy(), axis)
    assert_equal(a, x)
    flat = rng.integers(-x.size, x.size, 5)
    x = x.copy()  # Of a strided array, NumPy would change a copy.
    assert_equal(np.take_along_axis(a, flat, None), np.take_along_axis(x, flat, None))
    for each in (a, x):
        np.put_along_axis(each, flat, [1, 0, 1, 1, 0], None)
    assert_equal(a, x)


def put(rng, over):
    a, x = draw_filled(rng, over)
    values, plain = draw_array(rng, over, pick(rng, [(), (3,), (2, 4), x.shape]), str(x.dtype))
    mode = pick(rng, ["raise", "wrap", "clip"])
    reach = x.size + 3 * (mode != "raise")
    index = rng.integers(-reach, reach, draw_shape(rng, int(rng.integers(3))))
    mask = rng.random(pick(rng, [x.shape, x.shape, x.size])) < 0.5
    for function, where, keywords in (
        (np.put, index, {"mode": mode}),
        (np.putmask, mask, {}),
        (np.place, ~mask, {}),
    ):
        function(a, draw_holding(rng, over, where), values, **keywords)
        function(x, where, plain, **keywords)
        assert_equal(a, x, function.__name__)


def compress(rng, over):
    a, x = draw_array(rng, over, draw_shape(rng))
    axis = pick(rng, [None, *range(x.ndim)])
    length = x.size if axis is None else x.shape[axis]
    condition = rng.integers(2, size=max(length + pick(rng, [0, 0, -2, 1]), 0))
    if x.size:
        ours = draw_holding(rng, over, condition)
        compare(lambda c, a: np.compress(c, a, axis), [ours, a], [condition, x])
    mask = rng.random(x.shape) < 0.5
    compare(np.extract, [draw_holding(rng, over, mask), a], [mask, x])


def edit(rng, over):
    a, x = draw_filled(rng, over)
    axis = pick(rng, [None, *range(-1, x.ndim)])
    length = x.size if axis is None else x.shape[axis]
    where = pick(
        rng,
        [
            int(rng.integers(-length, length)),
            draw_slice(rng, length, int(rng.integers(length + 1))),
            rng.integers(-length, length, pick(rng, [0, 1, 2, 5])),
            rng.random(length) < 0.4,
        ],
    )
    ours = draw_holding(rng, over, where) if isinstance(where, np.ndarray) else where
    assert_equal(np.delete(a, ours, axis), np.delete(x, where, axis))
    if getattr(where, "dtype", None) == np.bool:  # Early versions of NumPy 2 read it as numbers.
        where = np.flatnonzero(where)
    slices = np.take(x, np.arange(length)[where], axis)
    values, plain = draw_array(rng, over, draw_broadcast_shape(rng, slices.shape), str(x.dtype))
    compare(lambda *args: np.insert(*args, axis), [a, ours, values], [x, where, plain])


CHECKS = {read: 90, write: 90, increment: 12, at: 30, positions: 18, take: 24}
CHECKS |= {along_axis: 18, put: 12, compress: 12, edit: 18}


@pytest.mark.parametrize(("check", "count"), CHECKS.items())
@pytest.mark.ranks(1, 3, 4)
def test_against_numpy(comm, thinning, check, count):
    each_seed(comm, count, thinning, check)
