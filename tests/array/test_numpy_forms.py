"""NumPy's keywords, its functions on elements, and the methods of `ndarray`."""

import contextlib
import warnings

import numpy as np
import pytest
from array_cases import MESHES, assert_equal, draw_array, draw_shape, has_same_bits, numbered, pick
from ordering_cases import assert_same, place, treated_as_large

import rankmesh as rm
import rankmesh.array as ra

pytestmark = pytest.mark.by_default_on("shm")

# Of floats `a`, integers `n` and a mask `m`, which have one shape of two or three axes.
EXPRESSIONS = """
a.sum(axis=axis, where=m, initial=3)
np.sum(n, axis, None, None, True, 5, m[..., :1])
np.prod(n, axis=axis, where=m, initial=2)
a.max(axis=axis, where=m, initial=40)
np.amin(n, axis=axis, initial=9)
np.any(n > 50, axis=axis, where=m)
np.all(n > 9, axis=axis, where=m)
a.mean(axis=axis, where=m)
np.var(a, axis=axis, where=m, correction=1)
np.std(a * 1j, axis=axis, mean=(a * 1j).mean(axis=axis, keepdims=True))
np.ptp(n, axis=axis)
np.count_nonzero(m, axis=axis, keepdims=True)
np.subtract.reduce(n, axis=0)
np.floor_divide.reduce(n % 2 + 1, axis=-1, initial=10**6, keepdims=True)
np.logical_xor.reduce(m, axis=axis)
np.gcd.reduce(n * 6, axis=axis)
np.logaddexp.reduce(a, axis=axis)
np.hypot.reduce(a - 50, axis=axis, where=m)
np.subtract.outer(a[:, :2], n.ravel()[:3])
np.maximum.outer([1, 70], n)
np.nan_to_num(a / m, posinf=-1)
np.isposinf(a / m) | np.isneginf(-1 / n)
np.angle(a + 1j * n, deg=True)
np.isreal(a + 1j * m) ^ np.iscomplex(a + 1j * n)
np.around(a / 7, 2)
np.sinc(a / 9)
np.select([m, n > 50], [a, -1], n)
np.choose(n % 3, [a, 5, n])
np.interp(a, [0, 30, 90], [5, -1, 2], right=7)
np.polyval([2, 0, 1], a)
np.clip(a, 9, n, out=np.zeros_like(a), where=m)
np.full_like(a, 2, dtype=int, shape=(3, 2), order="F")
np.reshape(a, a.shape[::-1], order="F")
a.ravel("F")
a.flatten()
a.copy("F").astype("f4", casting="same_kind")
a.swapaxes(0, -1).mT
a[:, None].squeeze(1)
a.clip(max=30).round(-1)
(a * 1j).conj()
a.dot(np.ones(a.shape[-1]))
n.cumsum(axis=axis) + (n % 3).cumprod(axis=axis)
n.argsort(axis=0, kind="stable")
m.nonzero()[1]
np.where(m)[0]
a.repeat(2, axis=axis)
a.take([0, -1], axis=axis)
a.compress([True], axis=axis)
np.sort(n, axis=None).searchsorted([5, 50])
a.diagonal(1)
n.trace()
np.isclose(a, n, atol=m * 30), np.allclose(a, a + 1e-9), np.array_equal(a, n), np.amax(a, axis)
np.copyto(b := np.copy(a), n, where=m) or b
np.real(a * (1 + 2j)), np.imag(a * 2j), np.round(a / 7, 1), np.ravel(n), np.swapaxes(a, 0, 1)
np.transpose(a), np.squeeze(a[None]), np.roll(a, 4, axis), np.broadcast_to(n, (2, *n.shape))
np.shape(np.empty_like(a, int)), np.ndim(a), np.size(a), np.can_cast(n, "f4"), np.ones_like(m)
np.take_along_axis(n, n.argpartition(0, 0), 0)[:1]
a.view("int64")
a.flat[::-3]
a.flat[m.ravel()] + a.flat[n.ravel()[:1] % 2].sum() + a.flat[-1]
n == "text"
np.subtract.reduce(n.astype("m8[s]"), axis=0)
np.polyval(n.ravel()[:3], a)
np.interp(a, np.sort(n, axis=None), np.sort(a, axis=None) * (1 - 2j), left=-1)
np.interp([-9, 3.5, 1e3], np.unique(n), np.unique(n) ** 2, period=101.5)
np.interp(a.sum() / 99, np.unique(n), np.where(np.unique(n) > 50, np.inf, 1))
np.union1d(n, a[:1] + 1)
np.intersect1d(n, a)
np.intersect1d(n, [7, 14, 50, 7], return_indices=True)
np.setdiff1d(n, a[:1])
np.setdiff1d(np.unique(n)[::-1], a, assume_unique=True)
np.setxor1d(n, a)
np.ravel_multi_index((n, m[..., :1] + 0), (101, 2), order="F")
np.ravel_multi_index((n, 3), (99, 4))
a[np.ix_(m.reshape(len(m), -1)[:, 0], n.ravel()[:3] % 1)]
np.correlate(a.ravel(), n.ravel()[:4] * 1j, "same")
np.correlate([1, 2j], a.ravel(), "same")
np.lib.stride_tricks.sliding_window_view(a, (2, 3), (0, -1))
np.lib.stride_tricks.sliding_window_view(n, 2, 0).max(axis=-1)
np.unwrap(a, axis=axis or 0)
np.unwrap(n, period=10)
np.gradient(np.append(a, [1, 5]), np.append(n + 1, [2, 1]).cumsum(), edge_order=2)
np.gradient(np.append(a, [1, 5]), np.append(n * 0 + 2, [2, 2]).cumsum())
np.add.reduceat(m, np.sort(n.ravel()[:4] % max(len(m), 1)))
np.subtract.reduceat(a, [0, 1, 1, 4], axis=-1)
np.maximum.reduceat(n.ravel(), np.flatnonzero(m), dtype=float)
np.vander(n.ravel(), 3, increasing=True)
"""


@pytest.mark.ranks(1, 3, 4)
def test_expressions(comm, thinning):
    for seed in range(max(8 // thinning, 2)):
        rng = np.random.default_rng([comm.size, seed])
        over = comm.mesh(**MESHES[4]) if comm.size == 4 else comm
        shape = draw_shape(rng, rng.integers(2, 4))
        pairs = [draw_array(rng, over, shape, dtype) for dtype in ("float64", "int64", "bool")]
        ours, theirs = (dict(zip("anm", each, strict=True)) for each in zip(*pairs, strict=True))
        for text in EXPRESSIONS.strip().splitlines():
            names = {"np": np, "axis": pick(rng, [None, *range(-1, len(shape))])}
            limits = treated_as_large() if seed % 2 else contextlib.nullcontext()
            with limits, warnings.catch_warnings(action="ignore"):
                try:
                    expected = eval(text, names | theirs)
                except (ValueError, IndexError) as error:
                    with pytest.raises(type(error)):
                        eval(text, names | ours)
                else:
                    found = eval(text, names | ours)
                    assert_same(found, expected, f"{text} {seed} {names['axis']}", rounding=True)
        for a, x in pairs:
            assert_equal(a, x)


@pytest.mark.ranks(3)
def test_methods_that_write_or_give_plain_values(comm):
    x = numbered((5, 4), "complex128")
    a = ra.shard(x, over=comm, ghost=1)
    for each in (a, x):
        each.imag = each.real[::-1] * 2
        each[1:3].real = 9
        each[3].fill(np.nan)
        np.nan_to_num(each, copy=False, nan=4)
        each.real.sort(axis=0)
        each.put([1, 17], [-1, -2])
        each.flat[3::5] = [7, 8]
        each[4].flat = 6
        each[:2].imag.partition(0, axis=0)
    assert_equal(a, x)
    for ask in (
        lambda a: (a.itemsize, a.tolist(), -2 in a, 0.5 in a, np.size(a, 1)),
        lambda a: (np.iscomplexobj(a), np.isrealobj(a), np.result_type(a.real, 1)),
    ):
        assert ask(a) == ask(x)


@pytest.mark.ranks(1, 3, 4)
def test_fitting_polynomials(comm):
    rng = np.random.default_rng(comm.size)
    over = comm.mesh(**MESHES[4]) if comm.size == 4 else comm
    for keywords in {}, {"full": True}, {"cov": True}, {"cov": "unscaled", "w": rng.random(20)}:
        x, y = rng.normal(size=20), rng.normal(size=pick(rng, [20, (20, 2)]))
        found = np.polyfit(place(rng, over, x), place(rng, over, y), 2, **keywords)
        assert_same(found, np.polyfit(x, y, 2, **keywords), str(keywords), rounding=True)
    with pytest.warns(np.exceptions.RankWarning):
        np.polyfit(ra.ones(5, over=over), x[:5], 2)


@pytest.mark.ranks(3)
def test_operators_where_they_differ_from_their_ufuncs(comm):
    x = np.array([-np.inf, -0.0, 1 / 3, np.inf, 7])
    for values in x, x + 0.1j, x.astype("f2"):
        a = ra.shard(values, over=comm)
        for exponent in 2, 0.5, -1:
            with np.errstate(all="ignore"):
                assert has_same_bits((a**exponent).gather(), values**exponent)
    records = np.array([(1, 2.5), (3, 2.5), (1, 2.5), (1, 0)], "i4,f8")
    a = ra.shard(records, over=comm)
    assert_equal(a == a[::-1], records == records[::-1])
    assert_equal(a != a, records != records)
    assert np.array_equal(records, a)


# `one` lies over the world, as every array that is made without a device does.
BESIDE_THE_WORLD = """
np.searchsorted(np.sort(a), one), np.isin(one, a), np.quantile(a, one / 2), np.roll(a, one)
np.pad(a, one), a.sum(initial=one), np.meshgrid(one, a), np.choose(one, [a, -a])
np.insert(x, 1, a), np.sum(x, where=a > 9), xp.asarray([[a, x]]), xp.asarray([xp.sum(a), 3])
"""


@pytest.mark.ranks(3)
def test_a_part_of_the_job_never_waits_for_the_rest(comm):
    if comm.rank:
        x = numbered(5)
        a = ra.shard(x, over=comm.subgroup([2, 1]))
        for text in BESIDE_THE_WORLD.strip().splitlines():
            found, expected = (
                eval(text, {"np": np, "xp": xp, "a": each, "x": x, "one": xp.asarray(1)})
                for xp, each in ((ra, a), (np, x))
            )
            assert_same(found, expected, text)


@pytest.mark.ranks(3)
def test_a_short_operand_does_not_draw_a_long_one_onto_its_rank(comm):
    column, scale = ra.ones((300_000, 1), over=comm), ra.full(1, 2, over=comm)
    assert (scale * column).bounds == column.bounds
    assert (column[:2] * column[:, 0]).local.shape == (2, 100_000)


REFUSALS = {
    "np.broadcast_to(a, a.shape)[0].fill(1)": (ValueError, "read-only"),
    "np.broadcast_to(a, a.shape)[0].__iadd__(1)": (ValueError, "read-only"),
    "np.broadcast_to(a, a.shape).put(0, 1)": (ValueError, "read-only"),
    "np.add.reduceat(a, [2, 1])": (ValueError, "never fall"),
    "np.add.reduceat(a, [-1])": (IndexError, "negative"),
    "a.view('f4')": (ValueError, "of its size"),
    "a.flat[1, 2]": (IndexError, "one axis"),
    "a.flat[comm.rank : comm.rank + 2]": (rm.MismatchError, "flat"),
    "np.interp(a, a[:, 0], a[0])": (ValueError, "same length"),
    "np.polyfit(a[:, 0], a[0], 1)": (TypeError, "as many y"),
    "np.lib.stride_tricks.sliding_window_view(a, 2, 0, writeable=True)": (ValueError, "a copy"),
    "a.max(where=a > 1)": (ValueError, "initial"),
    "a.sum(where=a)": (TypeError, "bool"),
    "a.sum(where=np.ones(3, bool))": (ValueError, "broadcast"),
    "np.subtract.reduce(a, axis=None)": (ValueError, "one axis"),
    "np.power.reduce(a.astype(int) - 30, axis=0)": (ValueError, "negative"),
    "np.choose(a.astype(int), [1, 2])": (ValueError, "one of the 2 choices"),
    "a.ravel('K')": (ValueError, "order is C or F"),
    "a.astype(int, casting='safe')": (TypeError, "safe"),
    "a[0].mT": (ValueError, "two axes"),
    "a.fill([1, 2])": (ValueError, "single value"),
    "setattr(a, 'imag', 1)": (TypeError, "no imaginary"),
    "np.frompyfunc(abs, 1, 1)(a)": (TypeError, "not references"),
    "a.sum(initial=comm.rank)": (rm.MismatchError, "sum"),
    "a.var(ddof=comm.rank)": (rm.MismatchError, "var"),
    "ra.eye(3, k=comm.rank, over=comm)": (rm.MismatchError, "eye"),
}


@pytest.mark.ranks(3)
def test_bad_arguments(comm):
    a = ra.shard(numbered((6, 4)), over=comm)
    for call, (error, text) in REFUSALS.items():
        with pytest.raises(error, match=text):
            eval(call, {"ra": ra, "np": np, "comm": comm, "a": a})
    assert_equal(a, numbered((6, 4)))
