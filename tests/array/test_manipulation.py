"""Joining, splitting, repeating, shifting and padding, against NumPy."""

import threading

import numpy as np
import pytest
from array_cases import assert_equal, draw_array, draw_shape, numbered, pick
from indexing_cases import assert_same, compare, draw_broadcast_shape, draw_holding, each_seed

import rankmesh as rm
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


@pytest.mark.ranks(3)
def test_keywords_and_plain_operands(comm):
    x = numbered((5, 4))
    a, days = ra.shard(x, over=comm), np.arange(7).cumsum().astype("M8[D]")

    def numbering(line, widths, axis, keywords):
        line[: widths[0]], line[len(line) - widths[1] :] = line.sum(), keywords["last"] + axis

    for function in (
        lambda a: np.concatenate([a, x], 1, dtype="i2", casting="unsafe"),
        lambda a: np.concatenate([a[:2], x[:3]], out=np.zeros_like(a)),
        lambda a: np.stack([a[4], a[0]], 1, out=np.zeros_like(a[:4, :2])),
        lambda a: np.concatenate(a),
        lambda a: np.hstack([1, a[2], [2, 3]], dtype="f4"),
        lambda a: np.append(a, 1),
        lambda a: np.atleast_2d(a[0], 3)[0],
        lambda a: np.roll(a, 2**62 + 1, 0),
        lambda a: np.pad(a, ((1, 2), (0, 3)), numbering, last=5),
        lambda a: np.pad(a, 1, "empty")[1:-1, 1:-1],
        lambda a: np.pad(a > 9, [[2], [1]]),
        lambda a: np.apply_along_axis(np.clip, 0, a, 5, a_max=50),
    ):
        assert_equal(function(a), function(x), str(function.__code__.co_firstlineno))
    for function in (np.diff, np.gradient):
        assert_equal(function(ra.shard(days, over=comm)), function(days))
    assert_equal(np.pad(a, {-1: (1, 2)}), np.pad(x, ((0, 0), (1, 2))))
    assert_equal(ra.roll(a, ra.arange(3, over=comm)[2]), np.roll(x, 2))
    assert_equal(ra.concat([x, x]), np.concatenate([x, x]))
    assert_equal(ra.squeeze(ra.expand_dims(x, 1), 1), x)
    assert_equal(ra.take(x, [7]), x.take([7]))


@pytest.mark.ranks(3)
def test_a_convolution_in_many_parts(comm):
    x, kernel = numbered(200_000), numbered(6, offset=1)
    assert_equal(np.convolve(kernel, ra.shard(x, over=comm)), np.convolve(kernel, x))


@pytest.mark.ranks(4)
def test_results_stay_cut_and_balanced(comm):
    a = ra.arange(120.0, over=comm).reshape(40, 3)
    for result in (
        ra.concat([a, a[:8], np.ones((4, 3))]),
        ra.concat([a, a.redistribute(1)], axis=1),
        ra.stack([a, a], axis=1),
        ra.broadcast_to(a[:1], (80, 3)),
        ra.broadcast_arrays(np.ones(3), a)[0],
        ra.repeat(a[:1], 80, axis=0),
        ra.repeat(a, [40] * 4 + [0] * 36, axis=0),
        ra.tile(a[:2], (40, 1)),
        ra.pad(a, ((80, 0), (1, 1)), "wrap"),
        ra.roll(a, 7),
        ra.gradient(a, axis=0),
    ):
        assert (result.split, len(result.local)) == (0, len(result) // 4)
    assert np.shares_memory(ra.broadcast_to(a, (2, 40, 3)).local, a.local)
    assert ra.apply_along_axis(np.sort, 0, a.T.reshape(10, 12)).split == 1


@pytest.mark.ranks(4)
def test_functions_see_no_empty_block_and_replicas_stay_equal(comm):
    x, mesh = numbered((6, 4)), comm.mesh(y=2, x=2)
    a = ra.shard(x, over=comm, sizes=[4, 0, 2, 0])
    greatest = ra.map_blocks(lambda block: block.max(axis=0, keepdims=True), a[::-1])
    assert_equal(greatest, np.stack([x[4:].max(0), x[:4].max(0)]))
    assert_equal(ra.map_blocks(lambda block: block[block[:, 0] > 20], a), x[x[:, 0] > 20])
    assert_equal(ra.map_blocks(np.linalg.norm, a, axis=1), np.linalg.norm(x, axis=1))
    assert_equal(ra.map_blocks(lambda p, q: np.hstack([p, q]), a, x[:, :2]), np.c_[x, x[:, :2]])
    assert not np.shares_memory(ra.map_blocks(lambda block: block, a).local, a.local)
    halves = ra.shard(x, over=mesh, split={"y": 0})
    for result in (
        ra.map_blocks(lambda block: block + comm.rank, halves),
        ra.apply_along_axis(lambda line: line + comm.rank, 1, halves),
    ):
        assert_equal(result, x + np.repeat([0, 2], 3)[:, None])


class Unpicklable(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} {second}")
        self.lock = threading.Lock()


def fail(block, error=KeyError):
    if 6 in block:
        raise error("no", "six")
    return block


BAD = {
    "ra.map_blocks(fail, last)": (KeyError, "six"),
    "ra.map_blocks(fail, last, error=Unpicklable)": (RuntimeError, "Unpicklable.*no six"),
    "ra.apply_along_axis(fail, 1, last[:, None])": (KeyError, "six"),
    "ra.apply_along_axis(fail, 0, last)": (KeyError, "six"),
    "ra.apply_along_axis(lambda v: np.ones(2 + v[0] // 6), 1, last[:, None])": (
        ValueError,
        r"returned float64\[2\] for the first line",
    ),
    "ra.apply_along_axis(np.sum, 0, a[:, :0])": (ValueError, "no lines"),
    "ra.apply_along_axis(np.sum, 0, ra.empty(2**26, over=comm))": (ValueError, "256 MiB"),
    "ra.map_blocks(lambda b: b[:, odd:], a)": (rm.MismatchError, r"rank 2 +int64\[2, 3\]"),
    "ra.map_blocks(lambda b: b / 1 if odd else b, a)": (rm.MismatchError, r"rank 2 +float64"),
    "ra.map_blocks(lambda b: b.sum(axis=0), a)": (rm.MismatchError, "do not fit"),
    "ra.map_blocks(np.sum, a)": (rm.MismatchError, "do not fit"),
    "ra.map_blocks(lambda b: None if odd else b, a)": (TypeError, "returned None"),
    "ra.map_blocks(lambda b: (b, b), a)": (TypeError, "a tuple"),
    "ra.map_blocks(np.add, a, last)": (ValueError, "cannot be paired"),
    "ra.map_blocks(a, np.sin)": (TypeError, "function first"),
    "ra.concat([a, a[:, 1:]])": (ValueError, r"array 1 has shape \(6, 3\)"),
    "ra.concat([a, a], axis=2)": (np.exceptions.AxisError, "axis 2"),
    "ra.concat([])": (ValueError, "at least one"),
    "np.concatenate([a / 2], dtype=int)": (TypeError, "same_kind"),
    "np.concatenate([text], dtype=int, casting='unsafe')": (ValueError, "'six'"),
    "ra.stack([a, a.T])": (ValueError, "same shape"),
    "ra.broadcast_to(a, (6, 5))": (ValueError, "could not broadcast"),
    "ra.squeeze(a, 0)": (ValueError, "not of length 1"),
    "ra.split(a, 4)": (ValueError, "no equal division"),
    "ra.roll(a, 0.5)": (TypeError, "shift"),
    "ra.repeat(a, 5 - last, axis=0)": (ValueError, "one is -1"),
    "ra.repeat(a, [1, 2], axis=0)": (ValueError, "each of 6"),
    "ra.tile(a, -1)": (ValueError, "negative"),
    "ra.diff(a, n=-1)": (ValueError, "negative"),
    "ra.gradient(a[:2], edge_order=2)": (ValueError, "too small"),
    "ra.gradient(a, [1, 2], axis=0)": (ValueError, "6 coordinates"),
    "with np.errstate(all='raise'): ra.diff(np.where(last > 4, np.inf, 0))": (
        FloatingPointError,
        "invalid",
    ),
    "ra.pad(a, -1)": (ValueError, "negative"),
    "ra.pad(a, 1.5)": (TypeError, "integers"),
    "ra.pad(a, [1, 2, 3])": (ValueError, "pad_width must be one value"),
    "ra.pad(a, 1, 'mirror')": (ValueError, "mode must be"),
    "ra.pad(a, 1, 'edge', constant_values=1)": (ValueError, "takes no constant_values"),
    "ra.pad(a, (1, 0), constant_values='one')": (ValueError, "'one'"),
    "ra.pad(a[:0], 1, 'wrap')": (ValueError, "empty axis"),
    "ra.convolve(a, [1])": (ValueError, "two vectors"),
    "ra.convolve(*[ra.empty(2**24, over=comm)] * 2)": (ValueError, "64 MiB"),
    "ra.roll(a, odd, axis=0)": (rm.MismatchError, r"rank 2 +roll.*1"),
    "ra.repeat(a, 1 + odd)": (rm.MismatchError, "repeat"),
    "ra.concat([a[:4], a[:4]], axis=odd)": (rm.MismatchError, "concat"),
    "ra.pad(a, 1, constant_values=odd)": (rm.MismatchError, "pad"),
    "ra.gradient(a, 1 + odd)": (rm.MismatchError, "gradient"),
    "ra.convolve(last, [1, odd])": (rm.MismatchError, "convolve"),
}


@pytest.mark.ranks(3)
def test_all_ranks_raise(comm):
    names = {"np": np, "ra": ra, "comm": comm, "fail": fail, "Unpicklable": Unpicklable}
    names |= {"a": ra.shard(numbered((6, 4), "int64"), over=comm), "odd": int(comm.rank == 2)}
    names["last"] = ra.arange(1, 7, over=comm)
    names["text"] = ra.shard(np.array([*"12345", "six"]), over=comm)
    for call, (error, report) in BAD.items():
        with pytest.raises(error, match=report):
            exec(call, names)
    assert_equal(names["a"], numbered((6, 4), "int64"))
