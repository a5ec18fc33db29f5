import copy
import itertools
import pickle
import re
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from array_cases import MESHES, assert_equal, draw_array, draw_placing, draw_shape, numbered, pick

import rankmesh as rm
import rankmesh.array as ra
from rankmesh.array.random import drawing

pytestmark = pytest.mark.by_default_on("shm")

# Each method's parameters, and SciPy's name and parameters for the same distribution.
LAWS = {
    "beta": ((2, 5), "beta", (2, 5)),
    "binomial": ((40, 0.3), "binom", (40, 0.3)),
    "chisquare": ((3,), "chi2", (3,)),
    "exponential": ((2,), "expon", (0, 2)),
    "f": ((4, 9), "f", (4, 9)),
    "gamma": ((2.5, 3), "gamma", (2.5, 0, 3)),
    "geometric": ((0.2,), "geom", (0.2,)),
    "gumbel": ((1, 2), "gumbel_r", (1, 2)),
    "hypergeometric": ((12, 20, 9), "hypergeom", (32, 12, 9)),
    "integers": ((-3, 14), "randint", (-3, 14)),
    "laplace": ((1, 2), "laplace", (1, 2)),
    "logistic": ((1, 2), "logistic", (1, 2)),
    "lognormal": ((1, 0.5), "lognorm", (0.5, 0, np.e)),
    "logseries": ((0.7,), "logser", (0.7,)),
    "negative_binomial": ((5, 0.4), "nbinom", (5, 0.4)),
    "noncentral_chisquare": ((3, 2), "ncx2", (3, 2)),
    "noncentral_f": ((4, 9, 2), "ncf", (4, 9, 2)),
    "normal": ((1, 2), "norm", (1, 2)),
    "pareto": ((3,), "lomax", (3,)),
    "poisson": ((14,), "poisson", (14,)),
    "power": ((3,), "powerlaw", (3,)),
    "random": ((), "uniform", ()),
    "rayleigh": ((2,), "rayleigh", (0, 2)),
    "standard_cauchy": ((), "cauchy", ()),
    "standard_exponential": ((), "expon", ()),
    "standard_gamma": ((0.6,), "gamma", (0.6,)),
    "standard_normal": ((), "norm", ()),
    "standard_t": ((4,), "t", (4,)),
    "triangular": ((1, 2, 5), "triang", (0.25, 1, 4)),
    "uniform": ((-1, 3), "uniform", (-1, 4)),
    "vonmises": ((0, 2), "vonmises", (2,)),
    "wald": ((2, 4), "invgauss", (0.5, 0, 4)),
    "weibull": ((1.5,), "weibull_min", (1.5,)),
    "zipf": ((2.5,), "zipf", (2.5,)),
}


def over_for(comm):
    return comm.mesh(**MESHES[comm.size]) if comm.size in MESHES else comm


def alone(comm):
    return comm.split(comm.rank)


@pytest.fixture
def small_batches():
    """Small arrays then have many batches, and take several rounds."""
    return mock.patch.object(drawing, "BATCH", 7), mock.patch(
        "rankmesh.array.exchange.SLAB_BYTES", 128
    )


def test_it_has_all_of_numpys_methods():
    names = {name for name in dir(np.random.Generator) if not name.startswith("_")}
    assert names - set(dir(ra.random.Generator)) == {"bit_generator"}


@pytest.mark.ranks(3)
def test_the_distributions_are_scipys(comm):
    rng = ra.random.default_rng(1, over=comm)
    for name, (parameters, theirs, shape) in LAWS.items():
        values = getattr(rng, name)(*parameters, size=(100, 700), split=1).gather(0)
        like = getattr(np.random.default_rng(0), name)
        assert type(getattr(rng, name)(*parameters)) is type(like(*parameters)), name
        if comm.rank == 0:
            from scipy import stats

            assert values.dtype == like(*parameters, size=1).dtype, name
            ordered = np.sort(values, axis=None)
            points = ordered[500::1000]
            found = np.searchsorted(ordered, points, side="right") / values.size
            # Kolmogorov's statistic passes 2.3 in one sample of 20,000.
            distance = abs(found - getattr(stats, theirs)(*shape).cdf(points)).max()
            assert distance * values.size**0.5 < 2.3, name


@pytest.mark.ranks(3)
def test_batches_calls_seeds_and_children_are_independent(comm):
    rng = ra.random.default_rng(0, over=comm)
    sources = [rng, rng, ra.random.default_rng(1, over=comm), *rng.spawn(2), *rng.spawn(1)]
    sources += sources[-1].spawn(1)
    rows = np.vstack([each.random((3, drawing.BATCH)).gather() for each in sources])
    assert len(np.unique(rows)) == rows.size
    assert abs(np.corrcoef(rows) - np.eye(len(rows))).max() < 4.5 / drawing.BATCH**0.5


@pytest.mark.ranks(1, 3, 4)
def test_values_do_not_depend_on_the_ranks_or_the_cut(comm, thinning, small_batches):
    over = over_for(comm)
    ours, single = ra.random.default_rng(5, over=over), ra.random.default_rng(5, over=alone(comm))
    with small_batches[0], small_batches[1]:
        for seed in range(len(LAWS) * (4 if thinning == 1 else 1)):
            rng = np.random.default_rng(seed)
            name = list(LAWS)[seed % len(LAWS)]
            shape, given, plain = draw_shape(rng, seed % 4), [], []
            for value in LAWS[name][0]:
                a = x = value
                if rng.random() < 0.6:
                    extents = [pick(rng, [n, n, 1]) for n in shape[rng.integers(2) :]]
                    a, x = draw_array(rng, over, tuple(extents), "int64")
                    a, x = (
                        value + (each % 2 if value > 1 and name != "triangular" else 0 * each)
                        for each in (a, x)
                    )
                    a = pick(rng, [a, a, x])
                given.append(a)
                plain.append(x)
            placing = {**draw_placing(rng, over, shape), "ghost": seed % 2}
            expected = getattr(single, name)(*plain, size=shape).gather()
            assert_equal(getattr(ours, name)(*given, size=shape, **placing), expected, seed)


@pytest.mark.ranks(3)
def test_what_a_seed_gives_stays_the_same(comm):
    """A checkpoint's state must mean the same to later versions."""
    key = np.random.SeedSequence(7).generate_state(4).tolist()
    rng = ra.random.default_rng(7, over=comm)
    assert ra.random.default_rng(rng) is rng
    assert (ra.random.default_rng(ra.full((), 7, over=comm)).state == rng.state).all()
    rng.random()
    streams = [np.random.SeedSequence(key, spawn_key=(1, batch)) for batch in range(3)]
    batches = [np.random.Generator(np.random.PCG64DXSM(each)).random(65536) for each in streams]
    assert_equal(rng.random((300, 500), split=1), np.hstack(batches)[:150_000].reshape(300, 500))


@pytest.mark.ranks(3)
def test_parameters_reach_their_own_elements(comm, small_batches):
    rng, x = ra.random.default_rng(0), numbered((9, 11))
    a = ra.shard(x, over=comm, split=1, sizes=[2, 0, 9])
    with small_batches[0], small_batches[1]:
        assert_equal(values := rng.normal(a, 0), x)
        assert values.bounds == a.bounds
        assert_equal(
            rng.normal(a[::-1, 3:4], 0, (2, 9, 4)), np.broadcast_to(x[::-1, 3:4], (2, 9, 4))
        )
        assert_equal(rng.integers(a.astype(int), x + 1, dtype="u1"), x.astype("u1"))
        large = a * 1e12 + 1
        assert rng.standard_gamma(large[::-1], out=large) is large
    np.testing.assert_allclose(large.gather() / 1e12, x[::-1], atol=1e-3)
    assert rng.random(3, np.float32, over=comm).dtype == np.float32
    assert rng.integers(2**64, size=99, dtype=np.uint64, over=comm).max() > 2**63


@pytest.mark.ranks(3, 4)
def test_vectors(comm):
    over = over_for(comm)
    cov, odds = np.array([[2, 1, 0], [1, 3, -1], [0, -1, 1.0]]), np.array([0.2, 0.5, 0.3])
    spread = np.diag(odds) - np.outer(odds, odds)
    for name, parameters, options, mean, covariance in [
        ("multivariate_normal", ([1, 2, 3], cov), {}, [1, 2, 3], cov),
        ("multivariate_normal", ([1, 2, 3], cov), {"method": "cholesky"}, [1, 2, 3], cov),
        ("dirichlet", (10 * odds,), {}, odds, spread / 11),
        ("multinomial", (20, odds), {}, 20 * odds, 20 * spread),
        ("multinomial", (np.full(5, 20), np.tile(odds, (5, 1))), {}, 20 * odds, 20 * spread),
        ("multivariate_hypergeometric", ([20, 50, 30], 10), {}, 10 * odds, spread * 900 / 99),
    ]:
        given = [ra.shard(np.asarray(each), over=over) for each in parameters]
        ours = getattr(ra.random.default_rng(3), name)(*given, (6000, 5), split=2, **options)
        single = getattr(ra.random.default_rng(3, over=alone(comm)), name)
        assert_equal(ours, values := single(*parameters, (6000, 5), **options).gather(), name)
        values, scale = values.reshape(-1, 3), covariance.max()
        np.testing.assert_allclose(values.mean(0), mean, atol=0.03 * scale**0.5, err_msg=name)
        np.testing.assert_allclose(np.cov(values.T), covariance, atol=0.04 * scale, err_msg=name)
    assert ra.random.default_rng(0, over=over).dirichlet([1, 1]).shape == (2,)


@pytest.mark.ranks(3)
def test_each_draw_gets_its_own_odds(comm, small_batches):
    odds, trials = np.eye(4)[[3, 0, 2, 2, 1]], np.arange(6)[:, None]
    with small_batches[0], small_batches[1]:
        for given in (odds.tolist(), ra.shard(odds, over=comm, split=1)):
            counts = ra.random.default_rng(0, over=comm).multinomial(trials, given)
            assert_equal(counts, trials[..., None] * odds.astype(int))


@pytest.mark.ranks(1)
def test_normal_vectors_do_not_depend_on_rounding(comm):
    """BLAS has fewer threads on more ranks, and eigenvectors then change beyond recognition."""
    nudges = np.random.default_rng(0).normal(size=(2, 6, 6)) * 1e-15
    first, second = (
        ra.random.default_rng(0).multivariate_normal([0] * 6, np.eye(6) + 1 + x + x.T, over=comm)
        for x in nudges
    )
    assert np.allclose(first, second)


@pytest.mark.ranks(3)
def test_a_parameter_may_be_replicated_over_more_ranks(comm):
    rng = ra.random.default_rng(np.random.RandomState(0))
    means, pair = ra.arange(4.0, over=comm, split=None), comm.split(comm.rank // 2)
    if pair.size == 2:
        scales = ra.zeros(4, over=pair)
        assert_equal(rng.normal(means, scales), np.arange(4.0))
        assert_equal(rng.normal(means[3], scales), np.full(4, 3.0))


@pytest.mark.ranks(1, 3, 4)
def test_orders_and_choices_do_not_depend_on_the_cut(comm, thinning):
    over, one = over_for(comm), alone(comm)
    ours, single = ra.random.default_rng(2, over=over), ra.random.default_rng(2, over=one)
    for seed in range(18 if thinning == 1 else 4):
        rng = np.random.default_rng(seed)
        shape = tuple(n + 1 for n in draw_shape(rng))
        axis, (a, x) = int(rng.integers(-len(shape), len(shape))), draw_array(rng, over, shape)
        count = shape[axis]
        order = copy.copy(single).permutation(count).gather()
        assert sorted(order) == list(range(count))
        assert_equal(ours.permutation(a, axis), x.take(order, axis), seed)
        assert_equal(single.permutation(x, axis), x.take(order, axis), seed)

        along = pick(rng, [None, axis])
        assert_equal(ours.permuted(a, axis=along), mixed := single.permuted(x, axis=along).gather())
        assert_equal(np.sort(mixed, along), np.sort(x, along), seed)

        p = pick(rng, [None, rng.dirichlet(np.ones(count))])
        size, replace = (1, int(rng.integers(count + 1))), bool(seed % 2)
        index = single.choice(count, size, replace, p).gather()
        assert replace or len(set(index[0])) == index.size
        weights = None if p is None else ra.shard(p, **draw_placing(rng, over, p.shape))
        placing = draw_placing(rng, over, (expected := x.take(index, axis)).shape)
        assert_equal(ours.choice(a, size, replace, weights, axis, **placing), expected, seed)

        assert ours.permuted(a, axis=along, out=a) is a
        assert_equal(a, x := single.permuted(x, axis=along).gather(), seed)

        ours.shuffle(a, axis)
        single.shuffle(x, axis)
        assert_equal(a, x, seed)


@pytest.mark.ranks(3)
def test_orders_and_choices_have_the_right_odds(comm):
    def assert_counts(found, odds):
        counts, total = Counter(found), len(found)
        assert counts.keys() == odds.keys()
        for outcome, p in odds.items():
            assert abs(counts[outcome] - total * p) < 4 * (total * p * (1 - p)) ** 0.5, outcome

    rng = ra.random.default_rng(4, over=comm)
    orders = dict.fromkeys(itertools.permutations(range(3)), 1 / 6)
    lines = rng.permuted(np.tile([0, 1, 2], (6000, 1)), axis=1).gather()
    assert_counts(list(map(tuple, lines.tolist())), orders)
    p = [0.1, 0, 0.6, 0.3]
    assert_counts(rng.choice(4, 9000, p=p).gather().tolist(), {0: 0.1, 2: 0.6, 3: 0.3})
    assert_counts(rng.choice([*"abc"], 9000).gather().tolist(), dict.fromkeys("abc", 1 / 3))
    # So few of so many are drawn that the odds hardly change.
    chosen = rng.choice(200_000, 1000, False, np.tile(p, 50_000) / 50_000).gather()
    assert len(set(chosen)) == 1000
    assert_counts((chosen % 4).tolist(), {0: 0.1, 2: 0.6, 3: 0.3})
    for count, wanted in [(10**15, 900), (20_000, 9000), (30_000, 9000), (10**15, 9000)]:
        chosen = rng.choice(count, wanted, replace=False).gather()
        assert len(set(chosen)) == wanted
        for half in np.split(chosen, 2):
            assert_counts((half * 3 // count).tolist(), dict.fromkeys(range(3), 1 / 3))
    assert type(rng.choice(5)) is int
    assert type(rng.choice([1.5, 2.5])) is np.float64
    assert rng.choice(np.ones((4, 2))).shape == (2,)
    rng.shuffle(items := list(range(30)))
    assert sorted(items) == list(range(30)) != items
    assert comm.all_gather_object((items, data := rng.bytes(20))) == [(items, data)] * 3


@pytest.mark.ranks(4)
def test_a_checkpoint_resumes_on_other_ranks(comm, tmp_path):
    rng = ra.random.default_rng(over=comm)
    assert rng.random() != ra.random.default_rng(over=comm).random()
    rng.spawn(2)
    ra.savez(tmp_path / "a.npz", rng=rng.state, a=ra.ones(1, over=comm))
    pickled = pickle.dumps(rng)
    expected = rng.normal(size=9).gather(), rng.spawn(1)[0].random()
    fewer = comm.split(comm.rank == 0)
    resumed = ra.random.default_rng(over=fewer)
    resumed.state = ra.load(tmp_path / "a.npz", over=fewer)["rng"]
    for each in (resumed, pickle.loads(pickled)):
        assert_equal(each.normal(size=9, over=fewer), expected[0])
        assert each.spawn(1)[0].random(over=fewer) == expected[1]


@pytest.mark.ranks(3)
def test_bad_calls(comm):
    rng, scales = ra.random.default_rng(0, over=comm), ra.ones(200_000, over=comm)
    scales[-1] = -1
    for error, text, call in [
        (rm.MismatchError, "seed #", lambda: ra.random.default_rng(comm.rank).random(over=comm)),
        (rm.MismatchError, r"normal\(2, 1", lambda: rng.normal(comm.rank, size=4)),
        (rm.MismatchError, "normal", lambda: rng.normal([0, comm.rank])),
        (rm.MismatchError, "random", lambda: rng.random(3 + comm.rank)),
        (rm.MismatchError, "dirichlet", lambda: rng.dirichlet([1, 1 + comm.rank])),
        (ValueError, "scale < 0", lambda: rng.normal(0, scales)),
        (ValueError, "scale < 0", lambda: rng.normal(0, -1, 5)),
        (ValueError, "low >= high", lambda: rng.integers(3, 3)),
        (ValueError, "does not fit", lambda: rng.normal(np.zeros((2, 3)), size=3)),
        (ValueError, "negative", lambda: rng.random(-1)),
        (ValueError, "split is 2", lambda: rng.random((3, 3), split=2)),
        (TypeError, "Unsupported dtype", lambda: rng.random(3, int)),
        (TypeError, "out has dtype", lambda: rng.random(dtype="f4", out=scales)),
        (TypeError, "out must be a sharded", lambda: rng.random(out=np.ones(3))),
        (TypeError, "cut as out is", lambda: rng.random(out=scales, split=None)),
        (ValueError, "out has shape", lambda: rng.random(3, out=scales)),
        (ValueError, "out must have the shape", lambda: rng.permuted([1.0], out=scales)),
        (ValueError, "must not be negative", lambda: rng.permutation(-1)),
        (ValueError, "must not be negative", lambda: rng.spawn(-1)),
        (ValueError, "5 of 4 without", lambda: rng.choice(4, 5, False)),
        (ValueError, "1 of 0", lambda: rng.choice([])),
        (ValueError, "add up to 1", lambda: rng.choice(2, p=[0.5, 0.6])),
        (ValueError, "no negative", lambda: rng.choice(2, p=[np.nan, 1])),
        (ValueError, "p must have shape", lambda: rng.choice(3, p=[0.5, 0.5])),
        (ValueError, "only 1 that", lambda: rng.choice(2, 2, False, [0, 1])),
        (TypeError, "must be an integer", lambda: rng.permutation(2.5)),
        (TypeError, "a list or an array", lambda: rng.shuffle("text")),
        (ValueError, "semidefinite", lambda: rng.multivariate_normal([0], [[-1]], 2, "raise")),
        (
            ValueError,
            "at most 67108864",
            lambda: rng.dirichlet(ra.empty(2**26 + 1, "i1", over=comm)),
        ),
        (ValueError, "state must be", lambda: setattr(rng, "state", [1, 2])),
    ]:
        with pytest.raises(error, match=text):
            call()
    assert rng.random() == ra.random.default_rng(0, over=comm).random()
    if comm.rank == 0:
        rng.random(over=comm.subgroup([0]))
    with pytest.raises(rm.MismatchError, match=r"as call 2 since"):
        rng.random()


def blocks_at_the_peak(comm, shape, split):
    def resident(field):
        return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024

    rng = ra.random.default_rng(0)
    rng.random(9)
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    a = rng.normal(size=shape, split=split)
    return (resident("VmHWM") - before) / a.local.nbytes


@pytest.mark.exhaustive
@pytest.mark.measures_memory
@pytest.mark.parametrize(("shape", "split"), [((4, 10**7), 0), ((10**7, 4), 1), ((6000, 6000), 1)])
def test_memory_is_little_more_than_the_block(shape, split):
    print(peak := max(rm.launch(blocks_at_the_peak, 4, args=[shape, split])))
    assert peak < 1.6
