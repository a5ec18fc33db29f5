"""Random arrays with ties and special values, for the tests of ordering and of statistics."""

import contextlib
import os
import warnings
from unittest import mock

import numpy as np
import pytest
from array_cases import MESHES, assert_equal, draw_array, draw_shape, pick

import rankmesh.array as ra
from rankmesh.array.ordering import lines, searching, selection, stable
from rankmesh.array.statistics import histograms

REALS = ["float64", "float64", "float32", "float16", "int64", "int8", "uint8", "uint64", "bool"]
NUMBERS = [*REALS, "complex128"]
ORDERED = [*NUMBERS, "U3", "datetime64[s]", "timedelta64[s]", ">f8", "longdouble"]


def draw_values(rng, shape, dtype, specials=(np.nan, np.nan, np.inf, -np.inf, -0.0)):
    dtype = np.dtype(dtype)
    spread = pick(rng, [1, 3, 20, 100])
    values = rng.integers(-spread * (dtype.kind not in "ub"), spread, shape)
    if rng.random() < 0.3:
        values = np.sort(values, axis=None)[:: pick(rng, [1, -1])].reshape(shape)
    values = np.array(values % 2 if dtype.kind == "b" else values).astype(dtype)
    if dtype.kind in "fc":
        values /= pick(rng, [1, 8])
    if dtype.kind == "c":
        values += 1j * rng.integers(2, size=shape)
    is_special = np.asarray(rng.random(shape) < pick(rng, [0, 0, 0.05, 0.3, 0.9]))
    if dtype.kind in "fc" and specials:
        values[is_special] = rng.choice(specials, is_special.sum())
    elif dtype.kind in "mM":
        values[is_special] = "NaT"
    return values


def draw_any_shape(rng):
    """Often with one long axis and few lines, and now and then with no axis."""
    long = int(rng.integers(20, 200))
    return pick(rng, [draw_shape(rng), draw_shape(rng), (long,), (long,), (long, 3), (2, long, 1)])[
        : 9 * (rng.random() > 0.03)
    ]


def place(rng, over, x):
    """The values as a sharded array, which is often a view, and sometimes has a margin."""
    a, _ = draw_array(rng, over, x.shape, "int8")
    a = a.astype(x.dtype)
    flips = (*(slice(None, None, pick(rng, [1, 1, -1])) for _ in x.shape), ...)
    a = a.with_ghosts(1) if x.ndim and rng.random() < 0.1 else a[flips]
    if not x.ndim and rng.random() < 0.5:
        a = ra.empty(5, x.dtype, over=over)[3]  # On one rank.
    a[...] = x
    return a


def draw(rng, over, dtypes, shape=None, **keywords):
    shape = draw_any_shape(rng) if shape is None else shape
    x = draw_values(rng, shape, pick(rng, dtypes), **keywords)
    return place(rng, over, x), x


def draw_axis(rng, x):
    return pick(rng, [None, *range(-x.ndim, x.ndim)])


def draw_axes(rng, x):
    some = tuple(rng.permutation(x.ndim)[: rng.integers(x.ndim + 1)].tolist())
    return pick(rng, [draw_axis(rng, x), draw_axis(rng, x), some])


@contextlib.contextmanager
def treated_as_large():
    """Small arrays then take the paths of large ones, with samples so small that they mislead."""
    with (
        mock.patch.object(lines, "SMALL_BYTES", 0),
        mock.patch("rankmesh.array.exchange.SLAB_BYTES", 64),
        mock.patch.object(selection, "SAMPLE_SIZE", 8),
        mock.patch.object(stable, "LONG", 2),
        mock.patch.object(searching, "ROUND", 16),
        mock.patch.object(histograms, "REPLICATED_BINS", 10),
    ):
        yield


def run_cases(comm, case, count):
    """`MORE_SEEDS` multiplies the count."""
    over = comm.mesh(**MESHES[comm.size]) if comm.size in MESHES else comm
    for seed in range(count * int(os.environ.get("MORE_SEEDS", 1))):
        rng = np.random.default_rng([comm.size, seed])
        limits = treated_as_large() if seed % 4 else contextlib.nullcontext()
        with limits, warnings.catch_warnings(action="ignore"):
            try:
                case(rng, over)
            except Exception as error:
                error.add_note(f"Seed {seed}.")
                raise


def assert_same(actual, expected, context="", rounding=False):
    if isinstance(expected, tuple | list):
        assert len(actual) == len(expected), context
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair, context, rounding)
    elif type(expected) in (bool, int):
        assert (type(actual), actual) == (type(expected), expected), context
    else:
        assert_equal(actual, expected, context, rounding)


def compare(function, *pairs, rounding=False, **keywords):
    """On each pair's first, it must do what it does on the second, and leave the first as it is."""
    ours, theirs = zip(*pairs, strict=True)
    context = f"{function.__name__} of {ours} with {keywords}"
    try:
        expected = function(*theirs, **keywords)
    except (TypeError, ValueError, IndexError, ZeroDivisionError) as error:
        kinds = TypeError, IndexError, ZeroDivisionError, ValueError
        with pytest.raises(next(kind for kind in kinds if isinstance(error, kind))):
            function(*ours, **keywords)
        return
    assert_same(function(*ours, **keywords), expected, context, rounding)
    for a, x in pairs:
        if isinstance(a, ra.ShardedArray):
            assert_equal(a, x, f"the input of {context}")
