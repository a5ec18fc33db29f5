"""Random sharded arrays, each with the NumPy array that it must equal. All ranks draw alike."""

import numpy as np

import rankmesh.array as ra

DTYPES = ["float64", "float64", "float32", "int64", "int16", "uint8", "complex128", "bool"]
MESHES = {4: {"y": 2, "x": 2}, 6: {"y": 2, "x": 3}}


def pick(rng, options):
    return options[rng.integers(len(options))]


def numbered(shape, dtype="float64", offset=0):
    """Every element differs from its neighbours, and is exact in any of the dtypes."""
    flat = (np.arange(int(np.prod(shape))) * 7 + offset) % 101
    if dtype == "bool":
        flat = flat % 3 > 0
    elif dtype == "complex128":
        flat = flat + 1j * (flat % 5)
    return flat.astype(dtype).reshape(shape)


def draw_shape(rng, ndim=None):
    ndim = int(rng.integers(1, 4)) if ndim is None else ndim
    return tuple(int(pick(rng, [0] + [1, 2, 3, 5, 6, 8, 13] * 4)) for _ in range(ndim))


def draw_sizes(rng, length, parts):
    return np.diff([0, *np.sort(rng.integers(0, length + 1, parts - 1)), length]).tolist()


def draw_placing(rng, over, shape):
    if not shape:
        return {"over": over, "split": None}
    if not hasattr(over, "layout"):
        split = pick(rng, [None, *range(len(shape)), *range(-len(shape), 0)])
        is_uneven = split is not None and rng.random() < 0.4
        sizes = draw_sizes(rng, shape[split], over.size) if is_uneven else None
        return {"over": over, "split": split, "sizes": sizes}
    split = {name: int(rng.integers(len(shape))) for name in ("y", "x") if rng.random() < 0.8}
    sizes = None
    if split and len(set(split.values())) == len(split) and rng.random() < 0.4:
        sizes = {name: draw_sizes(rng, shape[a], over[name].size) for name, a in split.items()}
    return {"over": over, "split": split, "sizes": sizes}


def draw_slice(rng, length, count):
    """One with exactly `count` elements."""
    if count == 0:
        return pick(rng, [slice(0), slice(length, None), slice(0, 0, -2)])
    step = int(rng.integers(1, (length - 1) // max(count - 1, 1) + 1)) if count > 1 else 9
    first = int(rng.integers(length - step * (count - 1)))
    if rng.random() < 0.6:
        return slice(first, first + step * (count - 1) + 1, step)
    return slice(first + step * (count - 1), first - 1 if first else None, -step)


def draw_index(rng, shape):
    index = []
    for length in shape:
        if length and rng.random() < 0.15:
            index.append(int(rng.integers(-length, length)))
        else:
            index.append(draw_slice(rng, length, int(rng.integers(length // 2, length + 1))))
        if rng.random() < 0.05:
            index.append(None)
    return (*index[: rng.integers(len(index) // 2, len(index) + 1)], ...)


def draw_array(rng, over, shape, dtype=None):
    """Often a strided view of a larger one, so that its blocks lie in any order."""
    dtype, offset = dtype or pick(rng, DTYPES), int(rng.integers(100))
    outer = tuple(n * int(pick(rng, [1, 1, 3])) + int(rng.integers(2)) for n in shape)
    order = tuple(rng.permutation(len(shape)).tolist())
    x = numbered([outer[axis] for axis in order], dtype, offset)
    a = ra.shard(x, **draw_placing(rng, over, x.shape))
    back = tuple(np.argsort(order).tolist())
    index = (*(draw_slice(rng, length, n) for length, n in zip(outer, shape, strict=True)), ...)
    return a.transpose(back)[index], x.transpose(back)[index]


def has_same_bits(first, second):
    first, second = ((x.dtype, x.shape, x.tobytes()) for x in map(np.asarray, (first, second)))
    return first == second


def assert_equal(a, x, context="", rounding=False):
    """Both as a whole and block by block, which also checks each replica."""
    if not isinstance(a, ra.ShardedArray):
        assert type(a) is type(x), context
        pairs = [(a, x)]
    else:
        assert (a.shape, a.dtype) == (x.shape, x.dtype), context
        pairs = [(a.gather(), x)]
        if a.bounds is None:
            assert a.local.size == 0, context
        else:
            pairs.append((a.local, x[(*a.bounds, ...)]))
    for actual, expected in pairs:
        if has_same_bits(actual, expected):  # NumPy's assertions take far longer.
            continue
        if rounding and x.dtype.kind in "fc":
            tolerance = 200 * np.finfo(x.dtype).eps
            scale = np.abs(np.nan_to_num(x, posinf=0, neginf=0)).max(initial=0)
            np.testing.assert_allclose(
                actual, expected, tolerance, tolerance * scale, err_msg=context
            )
        else:
            np.testing.assert_array_equal(actual, expected, context, strict=True)
