"""Random collective calls, and what NumPy says that each must give.

Every rank draws the same case from the same seed, so each can work out everyone's input.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
from comparing import assert_between, assert_same, assert_same_on_all_ranks

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", ml_dtypes.bfloat16, "float32", "float64", "complex64", "complex128"]
REDUCIBLE = [np.dtype(each) for each in ("bool", *INTEGERS, *FLOATS)]
MOVABLE = REDUCIBLE + [
    np.dtype(each)
    for each in (
        ml_dtypes.float8_e4m3fn,
        "datetime64[ms]",
        "S3",
        "U2",
        ">f4",
        [("id", "u1"), ("where", [("xy", "f4", (2,)), ("w", ml_dtypes.bfloat16)])],
    )
]
UFUNCS = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "mean": np.add,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
MOVES = ["broadcast", "all_gather", "gather", "scatter", "all_to_all"]
REDUCTIONS = ["all_reduce", "reduce", "scan", "reduce_scatter"]
GUARD = 0xA5


def pick(rng, options):
    return options[rng.integers(len(options))]


def ops_for(dtype):
    return list(UFUNCS)[: 8 if dtype.kind in "biu" else 5]


def fill(rng, shape, dtype):
    """Values that differ by rank and position, over enough magnitudes that order matters."""
    count = int(np.prod(shape))
    if dtype.kind == "b":
        flat = rng.random(count) < 0.5
    elif dtype in REDUCIBLE and dtype.kind not in "iu":
        parts = rng.standard_normal((2, count)) * 2.0 ** rng.integers(-3, 4, (2, count))
        flat = (parts[0] + 1j * parts[1] if dtype.kind == "c" else parts[0]).astype(dtype)
    else:
        flat = rng.integers(0, 256, count * dtype.itemsize, np.uint8).view(dtype)
    return flat.reshape(shape)


def fold(op, arrays):
    dtype = carry = arrays[0].dtype
    if op == "mean" and dtype.kind in "biu":
        dtype = carry = np.dtype(np.float64)
    elif dtype.name in ("float16", "bfloat16"):
        carry = np.dtype(np.float32)
    with np.errstate(all="ignore"):
        flat = [each.astype(carry).reshape(-1) for each in arrays]
        total = functools.reduce(op if callable(op) else UFUNCS[op], flat)
        if op == "mean":
            total = total / carry.type(len(arrays))
        return total.astype(dtype).reshape(arrays[0].shape)


def rounding_limit(op, sign, arrays):
    """The least (sign -1) or greatest (+1) result of any order of folding, part by part.

    Each step may be off by half an ulp of the type that carries it, and the result is rounded once.
    So a 16-bit float usually has only one value between its limits.
    """
    dtype = arrays[0].dtype
    carry = np.dtype(np.float32) if dtype.itemsize == 2 else dtype
    is_complex = dtype.kind == "c"
    precise = np.result_type(carry, np.longdouble)
    wide = [each.astype(carry).astype(precise).reshape(-1) for each in arrays]
    exact = fold(op, wide)
    if op == "prod":
        scale = abs(exact) * (5**0.5 * (1 + 1j) if is_complex else 1)
    else:
        scale = fold(op, [abs(x.real) + 1j * abs(x.imag) if is_complex else abs(x) for x in wide])
    steps = len(arrays) + 2 * (op == "mean")  # Dividing may be multiplying by a rounded inverse.
    with np.errstate(all="ignore"):
        limit = exact + sign * steps * np.finfo(carry).eps / 2 * scale
        return limit.astype(carry).astype(dtype).reshape(arrays[0].shape)


def promises_rank_order(comm):
    """Without `reproducible=True`."""
    return comm.size <= 2 or comm.engine in ("shm", "plain")


def horner(left, right):
    """Gives another result for any other order of the ranks."""
    return left + left + right


def strided(rng, shape, dtype):
    """An array with random strides, inside memory whose other bytes are all GUARD."""
    order = rng.permutation(len(shape))
    steps = [int(pick(rng, [1, 1, 1, 2, -1, -3])) for _ in shape]
    margins = rng.integers(0, 2, len(shape))
    outer = [shape[axis] * abs(steps[axis]) + int(margins[axis]) for axis in order]
    misalignment = int(pick(rng, [0, 0, 0, 1]))
    memory = np.full(int(np.prod(outer)) * dtype.itemsize + misalignment, GUARD, np.uint8)
    whole = memory[misalignment:].view(dtype).reshape(outer).transpose(np.argsort(order))
    stepped = whole[(*(slice(None, None, step) for step in steps), ...)]
    return stepped[(*(slice(extent) for extent in shape), ...)], memory


@dataclass
class Case:
    name: str
    inputs: list
    expected: list
    keywords: dict = field(default_factory=dict)
    own_keywords: list | None = None
    counts: list | None = None  # For each rank, the length that it gets from each.
    limits: Callable | None = None  # A rank's lowest and highest result, if the order matters.

    def __str__(self):
        forms = [None if x is None else f"{x.dtype}{list(x.shape)}" for x in self.inputs]
        return f"{self.name} {self.keywords} {self.own_keywords} of {forms}"


def draw_shape(rng, least_ndim, most_elements):
    ndim = int(rng.integers(least_ndim, 4))
    shape = [int(pick(rng, [0, 1, 1, 2, 3, 3, 4, 5, 7, 8, 9, 16])) for _ in range(ndim)]
    if ndim and most_elements > 2000:
        axis = rng.integers(ndim)
        shape[axis] = 1
        shape[axis] = int(rng.integers(1, 2 + most_elements // max(np.prod(shape), 1)))
    return shape


def draw_counts(rng, length, size):
    return np.diff([0, *np.sort(rng.integers(0, length + 1, size - 1)), length]).tolist()


def cut(array, axis, counts, size):
    return np.array_split(array, size if counts is None else np.cumsum(counts)[:-1], axis)


def draw_reduction(rng, name, size, most_elements):
    dtype = pick(rng, REDUCIBLE)
    op = horner if rng.random() < 0.1 else pick(rng, ops_for(dtype))
    shape = draw_shape(rng, name == "reduce_scatter", most_elements)
    return draw_reduction_of(rng, name, size, dtype, op, shape)


def draw_reduction_of(rng, name, size, dtype, op, shape):
    inputs = [fill(rng, shape, dtype) for _ in range(size)]
    keywords = {"op": op}
    if name == "reduce":
        keywords["root"] = int(rng.integers(size))
    elif name == "scan":
        keywords["exclusive"] = bool(rng.integers(2))
    elif name == "reduce_scatter":
        axis = int(rng.integers(-len(shape), len(shape))) * int(rng.integers(2))
        counts = draw_counts(rng, shape[axis], size) if rng.integers(2) else None
        keywords |= {"axis": axis, "counts": counts}

    def results_of(combine):
        if name == "scan":
            depths = [rank + 1 - keywords["exclusive"] for rank in range(size)]
            return [combine(inputs[:depth]) if depth else None for depth in depths]
        total = combine(inputs)
        if name == "reduce_scatter":
            return cut(total, axis, counts, size)
        return [total if keywords.get("root", rank) == rank else None for rank in range(size)]

    def limits(rank):
        return [results_of(functools.partial(rounding_limit, op, sign))[rank] for sign in (-1, 1)]

    case = Case(name, inputs, results_of(functools.partial(fold, op)), keywords)
    if op in ("sum", "prod", "mean") and dtype.kind not in "biu":
        case.limits = limits
    return case


def draw_move(rng, name, size, most_elements):
    dtype, root = pick(rng, MOVABLE), int(rng.integers(size))
    shape = draw_shape(rng, name in ("scatter", "all_to_all"), most_elements)
    ndim = max(len(shape), 1)
    axis, other = (int(rng.integers(-ndim, ndim)) * int(rng.integers(2)) for _ in range(2))
    if name in ("broadcast", "scatter"):
        x = fill(rng, shape, dtype)
        inputs = [x if rank == root else None for rank in range(size)]
        if name == "broadcast":
            return Case(name, inputs, [x] * size, {"root": root})
        counts = draw_counts(rng, shape[axis], size) if rng.integers(2) else None
        keywords = {"root": root, "axis": axis, "counts": counts}
        return Case(name, inputs, cut(x, axis, counts, size), keywords)

    shapes = [list(shape) for _ in range(size)]
    if shape and rng.integers(2):
        for each in shapes:
            each[axis] = int(rng.integers(shape[axis] + 2))
    elif name == "all_to_all":
        for each in shapes:
            each[other] = -(-shape[other] // size) * size
    inputs = [fill(rng, each, dtype) for each in shapes]
    if name == "all_to_all":
        counts = [None] * size
        if rng.integers(2):
            counts = [draw_counts(rng, each[other], size) for each in shapes]
            counts = counts if axis % ndim == other % ndim else [counts[0]] * size
        pieces = [cut(x, other, own, size) for x, own in zip(inputs, counts, strict=True)]
        arrivals = [[each[rank] for each in pieces] for rank in range(size)]
        case = Case(name, inputs, [], {"split_axis": other, "concat_axis": axis})
        case.own_keywords = [{"counts": own} for own in counts]
    else:
        arrivals = [[np.atleast_1d(x) for x in inputs]] * size
        case = Case(name, inputs, [], {"axis": axis} | ({"root": root} if name == "gather" else {}))
    case.counts = [[piece.shape[axis] for piece in own] for own in arrivals]
    case.expected = [
        np.concatenate(own, axis, dtype=dtype) if name != "gather" or rank == root else None
        for rank, own in enumerate(arrivals)
    ]
    return case


def draw_case(rng, name, size, most_elements=0):
    draw = draw_reduction if name in REDUCTIONS else draw_move
    return draw(rng, name, size, most_elements)


def start_case(comm, case, rng, in_rank_order=True):
    """Makes the call in a way that `rng`, which is this rank's own, chooses.

    Returns a function that waits for it if need be, and checks everything. Unless
    `in_rank_order`, that is collective: it compares the ranks' bits.
    """
    original, expected = case.inputs[comm.rank], case.expected[comm.rank]
    keywords = case.keywords | (case.own_keywords[comm.rank] if case.own_keywords else {})
    x = out = memory = None
    if original is not None:
        layout = pick(rng, ["plain", "plain", "strided", "pool"])
        if layout == "strided":
            x = strided(rng, original.shape, original.dtype)[0]
        else:
            x = (comm.empty if layout == "pool" else np.empty)(original.shape, original.dtype)
        x[...] = original
    target = "none" if expected is None else pick(rng, ["none", "plain", "strided", "x", "x"])
    if target == "strided":
        out, memory = strided(rng, expected.shape, expected.dtype)
    elif target == "x" and x is not None and (x.shape, x.dtype) == (expected.shape, expected.dtype):
        out = x
    elif target != "none":
        out = np.empty(expected.shape, expected.dtype)
    if case.counts and rng.random() < 0.3:
        keywords["return_counts"] = True
        if case.name == "all_to_all":
            keywords["recv_counts"] = case.counts[comm.rank]
    is_async = rng.random() < 0.3
    pending = getattr(comm, case.name)(x, out=out, async_op=is_async, **keywords)

    def check():
        result = pending.wait() if is_async else pending
        context = f"{case} on rank {comm.rank}, out={target}"
        if keywords.get("return_counts") and expected is not None:
            result, counts = result
            assert counts == case.counts[comm.rank], context
        if in_rank_order or not case.limits or expected is None:
            assert_same(result, expected, context)
        else:
            assert_between(result, *case.limits(comm.rank), context)
            if case.name == "all_reduce":
                assert_same_on_all_ranks(comm, result, context)
        assert out is None or result is out, context
        if x is not out:
            assert_same(x, original, context)
        if memory is not None:
            out.view(f"V{out.itemsize}")[...] = bytes([GUARD] * out.itemsize)
            assert (memory == GUARD).all(), context

    return check
