"""Scans, quantiles, histograms and reductions that skip NaN, against NumPy."""

import numpy as np
import pytest
from array_cases import assert_equal, pick
from ordering_cases import (
    NUMBERS,
    REALS,
    assert_same,
    compare,
    draw,
    draw_any_shape,
    draw_axes,
    draw_axis,
    draw_values,
    place,
    run_cases,
)

import rankmesh as rm
import rankmesh.array as ra

pytestmark = pytest.mark.by_default_on("shm")

METHODS = """inverted_cdf averaged_inverted_cdf closest_observation interpolated_inverted_cdf hazen
weibull linear median_unbiased normal_unbiased lower higher midpoint nearest""".split()  # noqa: SIM905
RULES = ["auto", "doane", "fd", "rice", "scott", "sqrt", "stone", "sturges"]
UFUNCS = [np.add, np.maximum, np.fmin, np.logical_xor, np.bitwise_or, np.subtract, np.hypot]
WIDE = [each for each in NUMBERS if each != "float16"]


def scans(rng, over):
    a, x = pair = draw(rng, over, [*WIDE, "timedelta64[s]"])
    axis, dtype = draw_axis(rng, x), pick(rng, [None, None, complex])
    function = pick(rng, [np.cumsum, np.nancumsum, np.cumprod, np.nancumprod])
    if "prod" in function.__name__ and (x.dtype.kind in "fc" or dtype):
        y = (
            np.where(np.isnan(x), x, np.cos(np.nan_to_num(x.real.astype(float))) / 9 + 1)
            if x.dtype.kind != "m"
            else x
        )
        pair = place(rng, over, y), y
    compare(function, pair, axis=axis, dtype=dtype, rounding=True)
    compare(pick(rng, UFUNCS).accumulate, (a, x), axis=axis or 0, rounding=True)
    if x.ndim and x.dtype.kind != "m":
        axis = None if x.ndim == 1 and axis is None else axis or 0
        name = "cumulative_prod" if "prod" in function.__name__ else "cumulative_sum"
        expected = getattr(np, name.replace("ulative_", ""))(pair[1], axis)
        if has_initial := rng.random() < 0.6:
            widths = [(int(at == (axis or 0) % x.ndim), 0) for at in range(x.ndim)]
            expected = np.pad(expected, widths, constant_values="prod" in name)
        namespace = pick(rng, [ra, np if hasattr(np, name) else ra])  # NumPy 2.0 lacks them.
        result = getattr(namespace, name)(pair[0], axis=axis, include_initial=has_initial)
        assert_equal(result, expected, f"{name} of {a}", rounding=True)


def medians(rng, over):
    pair = draw(rng, over, [*NUMBERS, "timedelta64[s]"], specials=[np.nan])
    keywords = {"axis": draw_axes(rng, pair[1]), "keepdims": rng.random() < 0.3}
    compare(pick(rng, [np.median, np.nanmedian]), pair, **keywords)


def quantiles(rng, over):
    pair = draw(rng, over, [*REALS, "datetime64[s]"], specials=[np.nan])
    function = pick(rng, [np.quantile, np.nanquantile, np.percentile, np.nanpercentile])
    q = pick(rng, [0, 1, 0.5, rng.random(), [0.25, 0.3], rng.random((2, 2)), np.linspace(0, 1, 21)])
    if "percentile" in function.__name__:
        q = q * 100 if np.isscalar(q) else np.multiply(q, 100)
    keywords = {"axis": draw_axes(rng, pair[1]), "keepdims": rng.random() < 0.3}
    if keywords["axis"] == () and np.ndim(q) == 2:  # NumPy's nanquantile then mixes up the axes.
        q = q[0]
    is_hollow = np.isnan(pair[1]).all(keywords["axis"]).any()  # Some line is all NaN.
    if (
        pair[1].dtype in ("float16", "float32") and is_hollow
    ):  # NumPy's dtype then depends on which.
        pair = pair[0].astype(float), pair[1].astype(float)
    compare(function, pair, q=q, method=pick(rng, METHODS), **keywords)


def weighted_quantiles(rng, over):
    a, x = draw(rng, over, REALS, tuple(max(n, 1) for n in draw_any_shape(rng) or [1]))
    axis = pick(rng, [draw_axis(rng, x), draw_axes(rng, x) or None])
    weights = rng.integers(pick(rng, [0, 1, 1]), 4, x.shape)
    function = pick(rng, [np.quantile, np.nanquantile, np.percentile, np.nanpercentile])
    q = np.multiply(pick(rng, [0, 1, 0.5, [0.25, 0.3]]), 100 if "perc" in function.__name__ else 1)
    keywords = {"method": "inverted_cdf", "keepdims": rng.random() < 0.3}

    def weighted(a, weights):
        return function(a, q, axis, weights=weights, **keywords)[()]  # NumPy's 0-d is an array.

    compare(weighted, (a, x), maybe_sharded(rng, over, weights))


def skipping_nan(rng, over):
    name = pick(rng, ["sum", "prod", "min", "max", "mean", "var", "std", "argmin", "argmax"])
    a, x = draw(rng, over, WIDE, specials=[np.nan])
    if name == "prod" and x.dtype.kind in "fc":
        a, x = np.cos(a) / 9 + 1, np.asarray(np.cos(x) / 9 + 1)
    axis = (draw_axis if name.startswith("arg") else draw_axes)(rng, x)
    keepdims = rng.random() < 0.3
    keywords = {"ddof": pick(rng, [0, 1, 2])} if name in ("var", "std") else {}
    if name in ("sum", "prod", "min", "max") and rng.random() < 0.4:
        keywords["initial"] = 1
    function, mask = getattr(np, f"nan{name}"), np.asarray(rng.random(x.shape[-1:]) < 0.7)
    compare(function, (a, x), axis=axis, keepdims=keepdims, rounding=True, **keywords)

    def masked(a, where):
        return function(a, axis=axis, keepdims=keepdims, where=where, **keywords)

    def centered(a):
        return function(a, axis=axis, mean=np.nanmean(a, axis, keepdims=True), correction=1)

    if not name.startswith("arg") and rng.random() < 0.4:
        compare(masked, (a, x), maybe_sharded(rng, over, mask), rounding=True)
    if name in ("var", "std"):
        compare(centered, (a, x), rounding=True)


def maybe_sharded(rng, over, x):
    return pick(rng, [x, place(rng, over, x)]), x


def averages(rng, over):
    a, x = draw(rng, over, WIDE, specials=[])
    axis = draw_axes(rng, x)
    along = x.shape if axis is None else tuple(x.shape[at] for at in np.ravel(axis).astype(int))
    weights = np.asarray(abs(draw_values(rng, pick(rng, [x.shape, along]), "float32", [])))
    weights = pick(rng, [maybe_sharded(rng, over, weights)] * 3 + [(None, None)])
    keywords = {"returned": rng.random() < 0.5, "keepdims": rng.random() < 0.3}
    compare(np.average, (a, x), (axis, axis), weights, rounding=True, **keywords)
    if x.ndim:
        axis = int(rng.integers(-x.ndim, x.ndim))
        points = draw_values(rng, pick(rng, [x.shape, x.shape[axis]]), "float64", [])
        points = pick(rng, [maybe_sharded(rng, over, points), (None, None)])
        compare(np.trapezoid, (a, x), points, dx=0.5, axis=axis, rounding=True)


def draw_weights(rng, over, shape):
    weights = draw_values(rng, shape, pick(rng, ["float64", "float32", "int16"]), [])
    return pick(rng, [maybe_sharded(rng, over, np.asarray(abs(weights))), (None, None)])


def histograms(rng, over):
    pair = draw(rng, over, REALS, specials=pick(rng, [[], [], [np.nan]]))
    edges = maybe_sharded(rng, over, np.unique(rng.integers(-30, 30, 6)))
    bins = pick(rng, [(1, 1), (7, 7), edges, *[(pick(rng, RULES),) * 2] * 2])
    limits = (pick(rng, [None, None, (0, 9), (-2.5, 0.75), (1, 1)]),) * 2
    weights = (None, None) if isinstance(bins[1], str) else draw_weights(rng, over, pair[1].shape)
    density = (rng.random() < 0.3,) * 2
    compare(np.histogram, pair, bins, limits, density, weights, rounding=density[0])
    compare(np.histogram_bin_edges, pair, bins, limits, weights)


def histograms_of_points(rng, over):
    length = pick(rng, [0, 1, 7, 100, 100])
    edges = np.unique(rng.integers(-30, 30, 6))
    bins, weights = (pick(rng, [3, [2, 5], [edges, 4]]),) * 2, draw_weights(rng, over, (length,))
    limits = (pick(rng, [None, None, [(0, 9), (-2.5, 0.75)], [None, (0, 5)]]),) * 2
    rest = limits, (rng.random() < 0.3,) * 2, weights
    dtypes = ["float64", "float32", "int16"]
    points = draw(rng, over, dtypes, (length, 2), specials=[])
    compare(np.histogramdd, points, bins, *rest, rounding=True)
    x, y = (draw(rng, over, dtypes, (length,), specials=[]) for _ in "xy")
    compare(np.histogram2d, x, y, pick(rng, [bins, (edges, edges)]), *rest, rounding=True)


def bincounts(rng, over):
    x = abs(draw_values(rng, pick(rng, [0, 1, 7, 100]), pick(rng, ["int64", "uint8", "bool"])))
    weights = draw_weights(rng, over, x.shape)
    compare(np.bincount, (place(rng, over, x), x), weights, minlength=pick(rng, [0, 0, 8, 200]))


def skipping_nat(rng, over):
    ticks = rng.choice([-(2**63), -(2**63), -5, 0, 3, 40], pick(rng, [(7,), (5, 3), (2, 9)]))
    x, axis = ticks.astype(pick(rng, ["m8[s]", "M8[s]"])), pick(rng, [None, 0, -1])
    for function in (np.nansum, np.nancumsum, np.nanmean, np.nanargmin, np.nanargmax, np.nanmax):
        compare(function, (place(rng, over, x), x), axis=axis)


CASES = [scans, medians, quantiles, skipping_nan, weighted_quantiles, averages, skipping_nat]


@pytest.mark.ranks(1, 3, 4)
@pytest.mark.parametrize("case", [*CASES, histograms, histograms_of_points, bincounts])
def test_against_numpy(comm, thinning, case):
    run_cases(comm, case, (32 if case in CASES[:4] else 12) // thinning)


@pytest.mark.ranks(3)
def test_quantiles_of_long_lines(comm):
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(40_000, 2))
    for x in noise, np.sort(noise, 0), noise.round(), np.where(noise > 0.5, np.nan, noise):
        a = ra.shard(x, over=comm)
        for q in 0, 0.001, 0.5, 1.0, [0.49, 0.52], np.linspace(0, 1, 11), np.linspace(1, 0, 300):
            assert_equal(np.nanquantile(a, q), np.nanquantile(x, q))
        assert_equal(np.median(a, 0), np.median(x, 0))


@pytest.mark.ranks(3)
def test_running_sums_never_fall_and_products_keep_their_range(comm):
    rng = np.random.default_rng(0)
    for _ in range(10):
        x = rng.random(300) * (np.arange(300) % 100 > 0)
        sums = np.cumsum(ra.shard(x, over=comm)).gather()
        assert sums[99] == sums[100]
        assert sums[199] == sums[200]
    for factors in [1e-200, 0, 1e200, 1e200, 1, 1], [1e-150, 1e-150, 1e200, 1e200, 2, 3]:
        assert_equal(np.cumprod(ra.shard(np.array(factors), over=comm)), np.cumprod(factors))


@pytest.mark.ranks(3)
def test_out_and_plain_operands(comm):
    x = np.arange(24).reshape(6, 4) % 7
    a, row = ra.shard(x, over=comm), ra.empty(4, over=comm)
    for function in np.median, np.nanmean, np.nanstd, np.nanmax:
        assert function(a * 1.0, axis=0, out=row) is row
        assert_equal(row, function(x * 1.0, axis=0), rounding=True)
    assert np.cumsum(a, 0, out=a) is a
    assert_equal(a, np.cumsum(x, 0))
    assert_equal(ra.median([3, 1, 2]), np.float64(2))
    assert_equal(ra.cumulative_sum(x, axis=1), np.cumsum(x, 1))
    assert_same(ra.histogram(x, 3), np.histogram(x, 3))
    for weights in x > 2, x.astype(np.longdouble), x * 1j:
        assert_same(
            ra.histogram(ra.shard(x, over=comm), 3, weights=weights),
            np.histogram(x, 3, weights=weights),
        )


@pytest.mark.ranks(3)
def test_every_rank_is_warned_of_a_line_of_nan(comm):
    a = ra.shard(np.array([[1, 2], [3, 4], [np.nan, np.nan]]), over=comm)
    messages = {np.nanmax: "All", np.nanmedian: "All", np.nanmean: "empty", np.nanvar: "freedom"}
    for function, message in messages.items():
        with pytest.warns(RuntimeWarning, match=message) as caught:
            function(a, axis=1)
        assert [each.filename for each in caught] == [__file__]


@pytest.mark.ranks(3)
def test_bad_input_is_refused_on_every_rank(comm):
    a = ra.arange(12, over=comm)
    with_nan = np.where(a == 11, np.nan, a)
    attempts = [
        (ValueError, "needs an axis", lambda: ra.cumulative_sum(a.reshape(3, 4))),
        (ValueError, "negative", lambda: np.power.accumulate(10 - a)),
        (ValueError, "range", lambda: np.quantile(a, 1.5)),
        (ValueError, "takes weights", lambda: np.quantile(a, 0.5, weights=a)),
        (ValueError, "negative", lambda: np.quantile(a, 1, method="inverted_cdf", weights=10 - a)),
        (ValueError, "valid method", lambda: np.percentile(a, 5, method="best")),
        (ValueError, "not finite", lambda: np.histogram(with_nan)),
        (ValueError, "not finite", lambda: np.histogram(with_nan, "fd")),
        (ValueError, "not finite", lambda: np.histogram2d(a, with_nan)),
        (ValueError, "positive", lambda: np.histogram(a, 0)),
        (ValueError, "weights have shape", lambda: np.histogram(a, weights=a[1:])),
        (ValueError, "one axis and length", lambda: np.histogram2d(a, a[1:])),
        (ValueError, "least is -1", lambda: np.bincount(10 - a)),
        (TypeError, "cast", lambda: np.bincount(with_nan)),
        (ValueError, "All-NaN", lambda: np.nanargmin(with_nan[:, None], 1)),
        (ZeroDivisionError, "zero", lambda: np.average(a, weights=a * 0)),
        (rm.MismatchError, "q=0.5", lambda: np.quantile(a, comm.rank / 2)),
        (rm.MismatchError, "ddof", lambda: np.nanstd(with_nan, ddof=comm.rank)),
        (rm.MismatchError, "bins=5", lambda: np.histogram(a, 4 + comm.rank)),
        (rm.MismatchError, "2 edges", lambda: np.histogram(a, [0, 1 + comm.rank])),
    ]
    for error, message, attempt in attempts:
        with pytest.raises(error, match=message):
            attempt()
    assert_equal(a, np.arange(12))
