"""Joining, splitting, repeating, shifting and padding, against NumPy."""

import numpy as np
import pytest
from array_cases import assert_equal, draw_array, draw_shape, numbered, pick
from indexing_cases import assert_same, compare, draw_broadcast_shape, draw_holding, each_seed

import rankmesh.array as ra

pytestmark = pytest.mark.by_default_on("shm")

NUMBERS = ["float64", "float32", "int64", "uint8", "complex128"]


def draw_source(rng, over, dtype=None):
    return draw_array(rng, over, draw_shape(rng, pick(rng, [0] + [1, 2, 3] * 5)), dtype)


def draw_several(rng, over, shapes):
    """One is sharded, and the others may be plain."""
    pairs = [draw_array(rng, over, shape) for shape in shapes]
    sharded = rng.integers(len(pairs))
    ours = [a if at == sharded or rng.random() < 0.7 else x for at, (a, x) in enumerate(pairs)]
    return ours, [x for _, x in pairs]


def join(rng, over):
    shape = draw_shape(rng)
    axis, count = int(rng.integers(len(shape))), int(rng.integers(1, 4))
    shapes = [(*shape[:axis], *draw_shape(rng, 1), *shape[axis + 1 :]) for _ in range(count)]
    ours, plain = draw_several(rng, over, shapes)
    assert_equal(ra.concat(ours, axis=axis - len(shape)), np.concatenate(plain, axis))
    assert_equal(np.concatenate(ours, None), np.concatenate(plain, None))
    a, x = draw_array(rng, over, shape)
    assert_equal(np.append(a, ours[0], axis), np.append(x, plain[0], axis))
    compare(pick(rng, [np.hstack, np.vstack, np.dstack, np.column_stack]), [ours], [plain])


def stack(rng, over):
    shape = draw_shape(rng, int(rng.integers(4)))
    ours, plain = draw_several(rng, over, [shape] * int(rng.integers(1, 5)))
    axis = int(rng.integers(-len(shape) - 1, len(shape) + 1))
    assert_equal(ra.stack(ours, axis=axis), np.stack(plain, axis))
    compare(
        pick(rng, [np.stack, np.hstack, np.vstack, np.dstack, np.column_stack]), [ours], [plain]
    )


def views(rng, over):
    a, x = draw_source(rng, over)
    axis, turns = int(rng.integers(-2, 3)), int(rng.integers(-4, 5))
    places = pick(rng, [1, 2, 3, [1, 4], [3, -1, 20], []])
    for function in (
        lambda a: np.expand_dims(a, axis),
        lambda a: np.expand_dims(a, (0, -1)),
        np.squeeze,
        lambda a: np.squeeze(a[None], (axis,)),
        lambda a: np.array_split(a[None, None, None], places, axis + 1),
        lambda a: np.split(a[..., None, None, None], places, axis),
        lambda a: np.hsplit(a, places),
        lambda a: np.vsplit(a, places),
        lambda a: np.dsplit(a, places),
        np.atleast_1d,
        lambda a: np.atleast_2d(a, a),
        np.atleast_3d,
        np.fliplr,
        np.flipud,
        lambda a: np.rot90(a[None], turns, (-1, 0)) if a.ndim else a,
    ):
        compare(function, [a], [x])
    if x.ndim:
        assert_same(ra.unstack(a, axis=-1), [x[..., at] for at in range(x.shape[-1])])


def broadcast(rng, over):
    shape = draw_shape(rng)
    ours, plain = draw_several(rng, over, [draw_broadcast_shape(rng, shape) for _ in range(3)])
    assert_same(np.broadcast_arrays(*ours), np.broadcast_arrays(*plain))
    a, x = draw_array(rng, over, draw_broadcast_shape(rng, shape))
    assert_equal(ra.broadcast_to(a, (2, *shape)), np.broadcast_to(x, (2, *shape)))


def roll(rng, over):
    a, x = draw_source(rng, over)
    axis = pick(rng, [None, *range(-x.ndim, x.ndim), *[(0, -1)] * x.ndim])
    shift = pick(rng, [int(rng.integers(-20, 20)), tuple(rng.integers(-5, 5, 2).tolist())])
    assert_equal(ra.roll(a, shift, axis=axis), np.roll(x, shift, axis))


def repeat(rng, over):
    a, x = draw_source(rng, over)
    axis = pick(rng, [None, *range(-x.ndim, x.ndim)])
    counts = rng.integers(
        5, size=pick(rng, [(), 1, *[x.size if axis is None else x.shape[axis]] * 2])
    )
    assert_equal(np.repeat(a, draw_holding(rng, over, counts), axis), np.repeat(x, counts, axis))
    repetitions = rng.choice([0, 1, 1, 1, 2, 2, 3, 5], rng.integers(4)).tolist()
    assert_equal(np.tile(a, repetitions), np.tile(x, repetitions))


def diff(rng, over):
    a, x = draw_array(rng, over, draw_shape(rng))
    axis, n = int(rng.integers(-1, x.ndim)), pick(rng, [0, 1, 1, 1, 2, 3, 7])
    ours, plain = {}, {}
    for end in ("prepend", "append"):
        if rng.random() < 0.3:
            shape = list(x.shape)
            shape[axis] = 2
            plain[end] = numbered(pick(rng, [(), shape]), "int16", 5)
            ours[end] = draw_holding(rng, over, plain[end])
    assert_equal(np.diff(a, n, axis, **ours), np.diff(x, n, axis, **plain))


def gradient(rng, over):
    shape = tuple(n + 2 for n in draw_shape(rng))
    a, x = draw_array(rng, over, shape, pick(rng, NUMBERS))
    axes = pick(rng, [None, *range(x.ndim), tuple(range(x.ndim))[::-1]])
    lengths = [shape[axis] for axis in np.atleast_1d(range(x.ndim) if axes is None else axes)]
    each = [
        pick(rng, [0.3, np.arange(n) * 3, rng.random(n).cumsum() + np.arange(n)]) for n in lengths
    ]
    spacings, order = pick(rng, [[], [0.7], [np.float64(2.1)], each, each]), pick(rng, [1, 2])
    ours = [draw_holding(rng, over, h) if np.ndim(h) else h for h in spacings]
    compare(lambda *xs: np.gradient(*xs, axis=axes, edge_order=order), [a, *ours], [x, *spacings])


def convolve(rng, over):
    shapes = [(pick(rng, [1, 2, 3, 4, 9, 30]),) for _ in range(2)]
    ours, plain = draw_several(rng, over, shapes)
    for mode in ("full", "same", "valid"):
        assert_equal(np.convolve(*ours, mode), np.convolve(*plain, mode), mode)


def pad(rng, over):
    a, x = draw_source(rng, over, pick(rng, NUMBERS))
    pairs = rng.choice([0, 1, 2, 3, 17], (max(x.ndim, 1), 2)).tolist()
    widths = pick(rng, [pairs, pairs, pairs[0], pairs[0][0]])
    mode, keywords = pick(
        rng,
        [
            ("constant", {}),
            ("constant", {"constant_values": pairs}),
            ("edge", {}),
            ("wrap", {}),
            ("reflect", {}),
            ("symmetric", {}),
            (pick(rng, ["reflect", "symmetric"]), {"reflect_type": "odd"}),
            ("linear_ramp", pick(rng, [{}, {"end_values": pairs}, {"end_values": (2.5, 40)}])),
            (
                pick(rng, ["maximum", "minimum", "mean", "median"]),
                {"stat_length": pick(rng, [None, 2, (1, 4)])},
            ),
        ],
    )
    compare(
        lambda a: np.pad(a, widths, mode, **keywords), [a], [x], mode in ("mean", "linear_ramp")
    )


def map_blocks(rng, over):
    a, x = draw_source(rng, over, "float64")
    b, y = draw_array(rng, over, x.shape)
    assert_equal(ra.map_blocks(lambda p, q, r: p * q + r, a, b, 2), np.asarray(x * y + 2))
    pairs = ra.map_blocks(lambda p: np.stack([p, -p], axis=-1), a)
    assert_equal(pairs, np.stack([x, -x], axis=-1))
    if x.ndim:
        assert_equal(ra.map_blocks(np.repeat, a, repeats=2, axis=0), np.repeat(x, 2, 0))


def apply_along_axis(rng, over):
    a, x = draw_array(rng, over, draw_shape(rng))
    axis = int(rng.integers(-1, x.ndim))
    function = pick(rng, [np.sum, np.sort, lambda line: np.outer(line[:2], line), len])
    compare(lambda a: np.apply_along_axis(function, axis, a), [a], [x])


CHECKS = {join: 18, stack: 18, views: 8, broadcast: 18, roll: 24, repeat: 24, diff: 24}
CHECKS |= {gradient: 18, convolve: 12, pad: 48, map_blocks: 12, apply_along_axis: 18}


@pytest.mark.parametrize(("check", "count"), CHECKS.items())
@pytest.mark.ranks(1, 3, 4)
def test_against_numpy(comm, thinning, check, count):
    each_seed(comm, count, thinning, check)
