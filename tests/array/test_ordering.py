"""Sorting, sets and searching, against NumPy."""

import numpy as np
import pytest
from array_cases import assert_equal, draw_shape, has_same_bits, pick
from ordering_cases import (
    NUMBERS,
    ORDERED,
    assert_same,
    compare,
    draw,
    draw_any_shape,
    draw_axis,
    draw_values,
    place,
    run_cases,
    treated_as_large,
)

import rankmesh as rm
import rankmesh.array as ra

pytestmark = pytest.mark.by_default_on("shm")


def sorts(rng, over):
    a, x = draw(rng, over, ORDERED)
    axis = draw_axis(rng, x)
    compare(np.sort, (a, x), axis=axis)
    compare(np.argsort, (a, x), axis=axis, kind="stable")
    if axis is None:
        return
    order = np.argsort(x, axis, stable=True)
    if descending := rng.random() < 0.5:
        order = x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, stable=True), axis)
    assert_equal(ra.argsort(a, axis=axis, descending=descending), order)
    result, expected = (
        ra.sort(a, axis=axis, descending=descending),
        np.take_along_axis(x, order, axis),
    )
    assert_equal(result, expected)
    assert result.bounds == a.bounds
    if x.dtype.kind == "f":  # Stability shows in the signs of zeros.
        signs = (np.signbit(np.sort(each, axis, stable=True)) for each in (a, x))
        assert_equal(*signs)


def partitions(rng, over):
    a, x = draw(rng, over, NUMBERS, tuple(max(n, 1) for n in draw_any_shape(rng) or [1]))
    axis = draw_axis(rng, x)
    whole, along = (x.ravel(), 0) if axis is None else (x, axis)
    length = whole.shape[along]
    kth = rng.integers(-length, length, pick(rng, [None, 3]))
    indices = np.argpartition(a, kth, axis).gather()
    for result in np.partition(a, kth, axis).gather(), np.take_along_axis(whole, indices, along):
        edges = np.unique([np.ravel(kth) % length, np.ravel(kth) % length + 1])
        pieces = [np.sort(piece, along) for piece in np.split(result, edges, along)]
        np.testing.assert_array_equal(np.concatenate(pieces, along), np.sort(whole, along))


def records(rng, over):
    shape = draw_any_shape(rng) or (4,)
    keys = [draw(rng, over, ["int8", "float64", "U3", "bool"], shape) for _ in range(3)]
    axis = int(rng.integers(len(shape)))
    ours, theirs = zip(*keys, strict=True)
    assert_equal(np.lexsort((*ours[:2], theirs[2]), axis), np.lexsort(theirs, axis))
    compare(np.lexsort, draw(rng, over, ["int8"], (2, *shape)), axis=axis)
    x = np.rec.fromarrays(theirs, names="p,q,r").view(np.ndarray)
    pair = place(rng, over, x), x
    order = pick(rng, [None, "q", ["r", "p"]])
    compare(np.argsort, pair, axis=axis, order=order, stable=True)
    assert has_same_bits(
        np.sort(pair[0], axis, "stable", order).gather(), np.sort(x, axis, "stable", order)
    )


def sets(rng, over):
    pair = draw(rng, over, ORDERED)
    names = "return_index", "return_inverse", "return_counts", "equal_nan"
    flags = {name: rng.random() < 0.5 for name in names}
    # Without indices NumPy leaves open which NaN is which, and without counts it merges NaT.
    flags["return_counts"] |= pair[1].dtype.kind in "mM" and not flags["equal_nan"]
    flags["return_index"] |= pair[1].dtype.kind in "fcmM" and flags["return_inverse"]
    compare(np.unique, pair, **flags, axis=pick(rng, [None, draw_axis(rng, pair[1])]))
    expected = np.unique(pair[1], True, True, True, equal_nan=False)
    name, fields = pick(rng, [("all", [0, 1, 2, 3]), ("counts", [0, 3]), ("inverse", [0, 2])])
    result = getattr(pick(rng, [np, ra]), f"unique_{name}")(pair[0])
    assert_same(result, [np.asarray(expected[at]) for at in fields])
    assert result._fields == getattr(np, f"unique_{name}")([1])._fields
    assert_equal(ra.unique_values(pair[0]), expected[0])


def draw_operands(rng, over, table):
    """The table and queries, of which one may be plain."""
    dtype = table.dtype if table.dtype.kind in "UmM" or rng.random() < 0.6 else pick(rng, NUMBERS)
    queries = draw_values(rng, pick(rng, [draw_any_shape(rng), draw_shape(rng, 1)]), dtype)
    plain = pick(rng, [None, None, None, 0, 1])
    return [(x if at == plain else place(rng, over, x), x) for at, x in enumerate([table, queries])]


def searches(rng, over):
    values = draw_values(rng, pick(rng, [0, 1, 5, 150, 150]), pick(rng, ORDERED))
    side = pick(rng, ["left", "right"])
    table, queries = draw_operands(rng, over, np.sort(values))
    compare(np.searchsorted, table, queries, side=side)
    expected = np.asarray(np.searchsorted(table[1], queries[1], side))
    assert_equal(ra.searchsorted(table[0], queries[0], side=side), expected)
    if values.dtype.kind in "iuf":
        edges = pick(rng, [values, table[1], table[1], table[1][::-1]])
        table, queries = draw_operands(rng, over, edges[~np.isnan(edges)])
        compare(np.digitize, queries, table, right=side == "left")


def searches_with_sorter(rng, over):
    values = draw_values(rng, pick(rng, [0, 5, 150]), pick(rng, NUMBERS))
    order = np.argsort(values)
    sorter = pick(rng, [order, place(rng, over, order)])
    table, queries = draw_operands(rng, over, values)
    expected = np.searchsorted(values, queries[1], sorter=order)
    assert_equal(np.searchsorted(table[0], queries[0], sorter=sorter), expected)


def memberships(rng, over):
    values = draw_values(rng, draw_any_shape(rng), pick(rng, ORDERED))
    table, queries = draw_operands(rng, over, values)
    invert = rng.random() < 0.5
    expected = np.asarray(np.isin(queries[1], values, invert=invert))
    assert_equal(pick(rng, [np, ra]).isin(queries[0], table[0], invert=invert), expected)


@pytest.mark.ranks(1, 3, 4)
@pytest.mark.parametrize(
    "case", [sorts, partitions, records, sets, searches, searches_with_sorter, memberships]
)
def test_against_numpy(comm, thinning, case):
    run_cases(comm, case, (24 if case in (sorts, sets, searches) else 12) // thinning)


def patterns(length):
    rng = np.random.default_rng(0)
    noise = rng.random(length)
    yield from (noise, np.sort(noise), np.sort(noise)[::-1], np.ones(length))
    yield from (np.where(noise < 0.7, np.nan, noise), noise.round(), np.arange(length) % 64.0)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("length", [140_000, pytest.param(4_000_000, marks=pytest.mark.exhaustive)])
def test_long_lines_of_awkward_values(comm, length):
    for x in patterns(length):
        a = ra.shard(x, over=comm)
        assert_equal(np.sort(a), np.sort(x))
        assert_equal(np.argsort(a), np.argsort(x, stable=True))
        distinct = ra.unique_values(a)
        assert_equal(distinct, np.unique(x, equal_nan=False))
        assert abs(distinct.local.size - distinct.size / 3) < 1


@pytest.mark.ranks(1)
def test_argsort_tells_apart_values_that_differ_in_their_last_bits(comm):
    rng = np.random.default_rng(0)
    steps = rng.integers(0, 40, 5000)
    for x in (
        np.append(1 + steps * 2.0**-52, [-np.inf, -np.nan, np.nan, 0.0, -0.0, 0.0, 1e300]),
        np.append(steps, [-(2**63), 2**63 - 1]),
        np.append(steps.astype("uint64"), np.array([2**64 - 1, 2**63], "uint64")),
    ):
        rng.shuffle(x)
        assert_equal(np.argsort(ra.shard(x, over=comm)), np.argsort(x, stable=True))


@pytest.mark.ranks(3)
def test_plain_operands_and_numbers(comm):
    assert_equal(ra.sort([3, 1, 2]), np.array([1, 2, 3]))
    assert_equal(ra.isin(2, np.arange(3)), np.array(True))
    a = ra.shard(np.array([0.05, 0.1, 0.2], np.float32), over=comm)
    assert_equal(ra.searchsorted(a, 0.1, side="right"), np.array(2))
    assert_equal(np.searchsorted(a, 0.1, side="right"), np.intp(1))


@pytest.mark.ranks(3)
def test_bad_input_is_refused_on_every_rank(comm):
    a = ra.arange(12, over=comm)
    attempts = [
        (np.exceptions.AxisError, "axis 1", lambda: np.sort(a, 1)),
        (ValueError, "kind", lambda: np.argsort(a, kind="bubble")),
        (ValueError, "no fields", lambda: np.sort(a, order="x")),
        (ValueError, r"kth\(=12\)", lambda: np.partition(a, [0, 12])),
        (TypeError, "integer", lambda: np.partition(a, 1.5)),
        (ValueError, "same shape", lambda: np.lexsort((a, a[1:]))),
        (ValueError, "side", lambda: np.searchsorted(a, 1, "middle")),
        (ValueError, "one axis", lambda: np.searchsorted(a.reshape(3, 4), 1)),
        (ValueError, "out of range", lambda: np.searchsorted(a, 1, sorter=a + 1)),
        (ValueError, "sorter has shape", lambda: np.searchsorted(a, 1, sorter=a[1:])),
        (ValueError, "monotonic", lambda: np.digitize(1, a % 5)),
        (rm.MismatchError, "descending=True", lambda: ra.sort(a, descending=comm.rank == 1)),
        (rm.MismatchError, "counts=True", lambda: np.unique(a, return_counts=comm.rank == 1)),
        ((rm.MismatchError, ValueError), "axis 2", lambda: np.sort(a, 2 * (comm.rank == 1))),
    ]
    with treated_as_large():
        for error, message, attempt in attempts:
            with pytest.raises(error, match=message):
                attempt()
        unsorted = np.searchsorted(a[::-1], a[:5])  # It has no meaning, but must not hang.
        assert 0 <= unsorted.min() <= unsorted.max() <= 12
    assert_equal(a, np.arange(12))
