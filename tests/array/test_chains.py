"""Random chains of operations, each step against NumPy."""

import warnings

import numpy as np
import pytest
from array_cases import (
    DTYPES,
    MESHES,
    assert_equal,
    draw_array,
    draw_index,
    draw_placing,
    draw_shape,
    draw_slice,
    numbered,
    pick,
)

import rankmesh.array as ra

pytestmark = pytest.mark.by_default_on("shm", "shm+mpi")

REDUCTIONS = ["sum", "prod", "min", "max", "mean", "var", "std", "any", "all", "argmin", "argmax"]
UFUNCS = [np.add, np.multiply, np.maximum, np.less, np.true_divide, np.logical_xor]


def view(rng, over, a, x):
    index = draw_index(rng, x.shape)
    return a[index], x[index]


def transpose(rng, over, a, x):
    axes = rng.permutation(x.ndim).tolist()
    return a.transpose(axes), x.transpose(axes)


def redistribute(rng, over, a, x):
    return a.redistribute(**draw_placing(rng, over, x.shape)), x.copy()


def reshape(rng, over, a, x):
    shape, rest = [], x.size
    for _ in range(rng.integers(3)):
        shape.append(pick(rng, [n for n in range(1, rest + 1) if rest % n == 0] or [2]))
        rest //= shape[-1]
    shape.insert(rng.integers(len(shape) + 1), pick(rng, [rest, -1]))
    return a.reshape(*shape), x.reshape(shape).copy()


def draw_operand(rng, over, shape):
    """Something that broadcasts to the shape, as both libraries take it."""
    shape = tuple(1 if rng.random() < 0.2 else n for n in shape)[pick(rng, [0, 0, 0, 1]) :]
    kind = pick(rng, ["sharded", "sharded", "sharded", "plain", "number"])
    if kind == "sharded":
        return draw_array(rng, over, shape)
    return [numbered(shape, pick(rng, DTYPES)) if kind == "plain" else pick(rng, [3, 0.5])] * 2


def assign(rng, over, a, x):
    index = draw_index(rng, x.shape)
    a[index], x[index] = draw_operand(rng, over, x[index].shape)
    return a, x


def assign_to_itself(rng, over, a, x):
    counts = [int(rng.integers(n // 2, n + 1)) for n in x.shape]
    to, source = ((*map(draw_slice, [rng] * x.ndim, x.shape, counts), ...) for _ in range(2))
    a[to] = a[source]
    x[to] = x[source].copy()
    return a, x


def arithmetic(rng, over, a, x):
    ufunc, order = pick(rng, UFUNCS), pick(rng, [1, -1])
    shape = tuple(4 if n == 1 and rng.random() < 0.5 else n for n in x.shape)
    b, y = draw_operand(rng, over, (2,) * (x.ndim < 3 and rng.random() < 0.2) + shape)
    return ufunc(*(a, b)[::order]), np.asarray(ufunc(*(x, y)[::order]))


def add_in_place(rng, over, a, x):
    index = (*[slice(None, None, pick(rng, [1, -1])) for _ in x.shape], ...)
    a += a[index]
    x += x[index].copy()
    return a, x


def reduction(rng, over, a, x):
    name = pick(rng, REDUCTIONS)
    axes = [None, *range(-x.ndim, x.ndim)]
    if not name.startswith("arg"):
        axes.append(tuple(rng.permutation(x.ndim)[: rng.integers(x.ndim + 1)].tolist()))
    function, keywords = (
        getattr(np, name),
        {"axis": pick(rng, axes), "keepdims": rng.random() < 0.3},
    )
    b, y = a, x
    if name == "prod" and x.dtype.kind in "fc":  # So that the order cannot decide an overflow.
        b, y = (np.cos(each.real) / 100 + 1 for each in (a, x))
    elif name in ("sum", "mean", "var", "std") and x.dtype.kind in "fc":
        b, y = (np.where(np.isfinite(each), abs(each) % 100, 1) for each in (a, x))
    try:
        expected = function(y, **keywords)
    except ValueError:
        with pytest.raises(ValueError, match=r"zero-size|empty"):
            function(b, **keywords)
    else:
        assert_equal(function(b, **keywords), expected, f"{name} {keywords} of {a}", rounding=True)
    return a, x


def product(rng, over, a, x):
    rows, inner, columns = (pick(rng, [0, 1, 2, 3, 7, 7, 30]) for _ in range(3))
    shapes = [(rows, inner)[pick(rng, [0, 0, 1]) :], (inner, columns)[: pick(rng, [2, 2, 1])]]
    (left, p), (right, q) = (draw_array(rng, over, shape) for shape in shapes)
    left, right = pick(rng, [(left, right), (left, right), (p, right), (left, q)])
    assert_equal(left @ right, p @ q, f"{left!r} @ {right!r}", rounding=True)
    return a, x


STEPS = [
    *(view, transpose, redistribute, reshape, assign, assign_to_itself),
    *(arithmetic, add_in_place, reduction, reduction, product),
]


def run_chains(comm, over, count):
    for seed in range(count):
        rng = np.random.default_rng([comm.size, over is comm, seed])
        a, x = first = draw_array(rng, over, draw_shape(rng))
        for _ in range(8):
            step, before = pick(rng, STEPS), repr(a)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Of empty means, overflows and lossy casts.
                if step is assign and x.dtype.kind in "iu":  # The cast of an infinity is undefined.
                    a, x = a.astype(float), x.astype(float)
                a, x = step(rng, over, a, x)
            assert_equal(a, x, f"seed {seed}: {step.__name__} of {before}")
        assert_equal(*first, f"seed {seed}: what the views were taken from")


@pytest.mark.ranks(1, 2, 3, 4, 7)
def test_chains(comm, thinning):
    run_chains(comm, comm, 240 // max(comm.size, 2) // thinning)


@pytest.mark.ranks(4, 6)
def test_chains_on_a_mesh(comm, thinning):
    run_chains(comm, comm.mesh(**MESHES[comm.size]), 300 // comm.size // thinning)


@pytest.mark.ranks(3, 4)
def test_ghosts_mirror_the_padded_whole(comm, thinning):
    over = comm.mesh(**MESHES[comm.size]) if comm.size in MESHES else comm
    for seed in range(90 // thinning):
        rng = np.random.default_rng(seed)
        shape = tuple(max(n, 1) for n in draw_shape(rng))
        widths = [int(pick(rng, [0, 1, 1, 2, 7])) for _ in shape]
        widths[0] = widths[0] or 1
        wraps = tuple(bool(rng.integers(2)) for _ in shape)
        source, x = draw_array(rng, over, shape, "int64")
        a = source.with_ghosts(widths)
        memory = a.padded
        for step in range(2):
            a += 1
            whole = x + step + 1
            for axis, (width, wrap) in enumerate(zip(widths, wraps, strict=True)):
                margin = [(width * (each == axis),) * 2 for each in range(x.ndim)]
                mode = {"mode": "wrap"} if wrap else {"constant_values": -step}
                whole = np.pad(whole, margin, **mode)
            request = a.update_ghosts(wraps, fill=-step, async_op=(seed + step + comm.rank) % 2)
            assert request is None or request.wait() is None
            if a.bounds:
                box = [
                    slice(s.start, s.stop + 2 * w) for s, w in zip(a.bounds, widths, strict=True)
                ]
                np.testing.assert_array_equal(memory, whole[tuple(box)], f"seed {seed}")


@pytest.mark.ranks(3)
def test_pieces_larger_than_a_slab(comm):
    x = np.arange(1500 * 2 * 1100.0).reshape(1500, 2, 1100)
    a = ra.shard(x, over=comm, sizes=[1400, 0, 100])
    b = ra.empty(x.shape, np.int64, over=comm, split=2, sizes=[0, 1000, 100])
    b[::-1] = a
    np.testing.assert_array_equal(b.local, x[::-1][b.bounds or np.s_[..., :0]].astype(int))
    a[1:] = a[:-1]
    total = np.concatenate([x[:1], x[:-1]]).reshape(6, -1).sum(axis=0)
    assert_equal(a.reshape(6, -1).sum(axis=0), total)
