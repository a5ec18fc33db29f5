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

import rankmesh as rm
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


class Two:
    def __index__(self):
        return 2


@pytest.mark.ranks(3)
def test_kinds_of_keys(comm):
    x = numbered((5, 4, 3))
    a = ra.shard(x, over=comm)
    for key in [
        True,
        np.s_[False, 1],
        np.s_[np.True_, [0, 1]],
        np.s_[:, True, [0, 1], True],
        [],
        np.s_[[], [9]],
        [[]],
        range(3),
        np.s_[:, (0, 1)],
        np.s_[0, :, [1, 2]],
        np.s_[:, [0], ..., [1]],
        np.s_[:, [0], None, [1]],
        np.s_[Two(), [1, 1]],
        np.s_[np.array(-1), :, [2]],
        np.array([4, 0], np.uint64),
        np.array([4, -5], ">i2"),
        np.ix_([4, 0, 0], [1, 2], [2, 2, 0, 1]),
        (slice(1, None), *np.ix_([3], [0, 2])),
        np.s_[[[0], [4]], :, [0, 2, 1]],
        [True, False, True, True, False],
    ]:
        assert_equal(a[key], x[key], repr(key))
        a[key], x[key] = a[key] * 2 + 1, x[key] * 2 + 1
        assert_equal(a, x, repr(key))
    for two in (Two(), np.array(2), ra.arange(4, over=comm)[2]):
        a[two][0], a[two, 1] = comm.size, -1  # These are views.
        x[2, 0], x[2, 1] = comm.size, -1
        assert_equal(a, x)
        a += 1
        x += 1
    assert_equal(a[np.nonzero(a > 50)], x[x > 50])
    assert_equal(a[(a > 50)[2, 1, 0]], x[(x > 50)[2, 1, 0]])


@pytest.mark.parametrize(
    "dtype", ["f2", ">f8", "bfloat16", "M8[s]", "U3", "S2", [("n", "i2"), ("at", "f4", (2,))]]
)
@pytest.mark.ranks(3)
def test_other_dtypes(comm, dtype):
    x = numbered((40, 2), "int64").astype(ra.empty((), dtype, over=comm).dtype)
    a, index = ra.shard(x, over=comm), np.array([39, 0, 20, 0])
    for function in (
        lambda a: a[index],
        lambda a: a[np.arange(40) % 7 < 2],
        lambda a: np.roll(a, 3),
        lambda a: np.concatenate([a, x[:2]], dtype=x.dtype),
        lambda a: np.pad(a, 2, "reflect"),
        lambda a: np.repeat(a, 2, 0),
    ):
        assert_equal(function(a), function(x))
    a[index], x[index] = a[5:9], x[5:9]
    assert_equal(a, x)
    for name in x.dtype.names or ():
        a[name][3], x[name][3] = 7, 7
        assert_equal(a[name], x[name])
        assert_equal(a[3, 1][name], x[3, 1, ...][name])


@pytest.mark.ranks(3)
def test_all_is_read_before_anything_is_written(comm):
    for split in (0, 1, None):
        x = (numbered((7, 7), "int64") * 3) % 7
        a = ra.shard(x, over=comm, split=split)
        a[a[:, 0]], x[x[:, 0].copy()] = a[::-1], x[::-1].copy()
        a[[3, 0, 6]], x[[3, 0, 6]] = a[0, ::-1], x[0, ::-1].copy()
        a[np.arange(7) > 0], x[1:] = a[:-1], x[:-1].copy()
        np.add.at(a, a[1], a)
        np.add.at(x, x[1].copy(), x.copy())
        assert_equal(a, x)
    flags = ra.shard(x > 5, over=comm)
    flags[flags[::-1]] = False
    assert_equal(flags, (x > 5) & ~(x > 5)[::-1])


@pytest.mark.ranks(4)
def test_results_stay_cut_and_balanced(comm):
    a = ra.arange(1200.0, over=comm).reshape(400, 3)
    order = np.random.default_rng(0).permutation(400)
    for result in (a[order], a[a[:, 0] < 240], a[np.zeros(80, int)], a[:, [2, 0]], a[a < 100]):
        assert (result.split, len(result.local)) == (0, len(result) // 4)
    kept = a[:, 0] % 7 < 5
    assert a[kept].bounds[0] == a[:, 1][kept].bounds[0]
    labels = ra.shard(order % 5, over=comm, sizes=[90, 110, 100, 100])
    assert ra.take(np.eye(5), labels, axis=0).bounds[0] == labels.bounds[0]
    assert a.T[:, order].split == 1
    assert a.redistribute(None)[order].split is None


@pytest.mark.parametrize(
    "shape", [(3000, 600), pytest.param((900_000,), marks=pytest.mark.exhaustive)]
)
@pytest.mark.ranks(3)
def test_many_rounds_and_parts(comm, shape):
    rng = np.random.default_rng(1)
    x = rng.random(shape)
    a, index = ra.shard(x, over=comm), rng.integers(len(x), size=len(x))
    assert_equal(a[index], x[index])
    a[ra.shard(index, over=comm, sizes=[len(x) - 9, 0, 9])], x[index] = a, x.copy()
    a[a > 0.5] *= 2
    x[x > 0.5] *= 2
    assert_equal(a, x)


@pytest.mark.exhaustive
@pytest.mark.ranks(10)
def test_more_blocks_than_are_found_by_comparing(comm):
    for check in (read, write, at):
        each_seed(comm, 30, 1, check)


@pytest.mark.ranks(3)
def test_counting_into_a_plain_array(comm):
    bins, counts = ra.arange(100, over=comm) % 3, np.zeros(4, np.uint8)
    np.add.at(counts, bins, 1)
    assert counts.tolist() == [34, 33, 33, 0]
    np.add.at(bins, np.s_[:50], 2)
    assert bins.sum() == 199


@pytest.mark.ranks(4)
def test_operands_over_other_communicators(comm):
    x, index = numbered((6, 4)), np.array([5, 0, 3, 3])
    mesh, everywhere = comm.mesh(y=2, x=2), ra.shard(index, over=comm, split=None)
    backwards = ra.shard(index, over=comm.subgroup([3, 2, 1, 0]))
    for split in (None, {"y": 0}, {"y": 1, "x": 0}):
        a, y = ra.shard(x, over=mesh, split=split), x.copy()
        assert_equal(a[backwards], x[index])
        a[backwards, 1], y[index, 1] = backwards, index
        assert_equal(np.vstack([backwards, a]), np.vstack([index, y]))
    halves = [ra.shard(x[:, 0], over=mesh["x"], split=split) for split in (0, None)]
    if comm.rank < 2:  # The other half of the job takes no part.
        for a in halves:
            assert_equal(ra.take(a, everywhere), x[index, 0])
            assert_equal(ra.concat([everywhere, everywhere, a[:1]]), np.r_[index, index, x[0, 0]])


BAD = {
    "a[last]": (IndexError, "index 6 is out of bounds for axis 0 with size 6"),
    "a[:, -last] = 0": (IndexError, "index -6 is out of bounds for axis 1"),
    "a[last] = a": (IndexError, "index 6"),
    "a[np.array([2**64 - 1], 'u8')]": (IndexError, "out of bounds"),
    "np.add.at(a, last, 1)": (IndexError, "index 6"),
    "np.put(a, last * 4, 1)": (IndexError, "index 24 is out of bounds for size 24"),
    "np.take(a, last, 0)": (IndexError, "index 6"),
    "np.take(a[:0], [0])": (IndexError, "index 0"),
    "np.take(a, [0], mode='round')": (ValueError, "mode must be"),
    "np.put_along_axis(a, last[:, None] - 2, 0, 1)": (IndexError, "index 4 .* axis 1"),
    "np.take_along_axis(a, last[:, None], 0)": (IndexError, "index 6 .* axis 0"),
    "np.take_along_axis(a, last, 0)": (ValueError, "as many axes"),
    "np.unravel_index(last, (2, 3))": (ValueError, "out of bounds"),
    "np.delete(a, last, 0)": (IndexError, "index 6"),
    "np.insert(a, [0, 7], 0, 0)": (IndexError, "index 7"),
    "np.compress([0] * 6 + [1], a, 0)": (IndexError, "beyond the 6"),
    "np.place(a, a > 3, [])": (ValueError, "no values"),
    "np.putmask(a, a > 3, a / 2)": (TypeError, "cannot safely cast"),
    "np.nonzero(a[0, 0])": (ValueError, "0-d"),
    "a[last / 2]": (IndexError, "not of float64"),
    "a[1.0]": (IndexError, "not of float64"),
    "a['name']": (IndexError, "must be an integer"),
    "a[[0, 1], [0, 1, 2]]": (IndexError, "cannot be broadcast"),
    "a[[0], [0], [0]]": (IndexError, "2 axes, and 3"),
    "a[..., [0], ...]": (IndexError, "one ellipsis"),
    "a[:, last > 2]": (IndexError, r"mask of shape \(6,\)"),
    "a[last > 2] = np.ones((3, 4))": (ValueError, r"shape \(3, 4\) into shape \(4, 4\)"),
    "a[[0, 5]] = [1, 2, 3]": (ValueError, "could not broadcast"),
    "a[[0, 5]] = 2**63": (OverflowError, "too large"),
    "a[last - 1] = text[:, None]": (ValueError, "'six'"),
    "np.broadcast_to(a, (2, 6, 4))[:, [0]] = 1": (ValueError, "read-only"),
    "np.broadcast_to(a, (2, 6, 4))[:, a > 3] = 1": (ValueError, "read-only"),
    "np.divide.at(a + 0j, [0], text[:1])": (TypeError, "divide"),
    "np.power.at(a + 0, last - 1, 5 - last[:, None])": (ValueError, "negative integer powers"),
    "a[[0, odd]]": (rm.MismatchError, "indexing"),
    "a[[0, 1], odd] = 0": (rm.MismatchError, "assignment"),
    "a[np.arange(6) > odd]": (rm.MismatchError, "indexing"),
    "a[[0, 1] * (1 + odd)]": (rm.MismatchError, r"rank 2 +indexing\(.*int64\[4\]"),
    "np.take(a, [0], mode=['clip', 'wrap'][odd])": (rm.MismatchError, "take"),
    "a[[0, 0.5 if odd else 1]]": ((rm.MismatchError, IndexError), "not of float64"),
}


@pytest.mark.ranks(3)
def test_all_ranks_raise_and_nothing_is_written(comm):
    x = numbered((6, 4), "int64")
    a, last = ra.shard(x, over=comm), ra.arange(1, 7, over=comm)
    text = ra.shard(np.array([*"12345", "six"]), over=comm)
    names = {"np": np, "a": a, "last": last, "text": text, "odd": int(comm.rank == 2)}
    for call, (error, report) in BAD.items():
        with pytest.raises(error, match=report):
            exec(call, names)
        assert_equal(a, x, call)
