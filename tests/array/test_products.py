"""Products, diagonals and covariances against NumPy."""

import warnings
from unittest import mock

import numpy as np
import pytest
from array_cases import assert_equal, numbered
from linalg_cases import check_refusals, run_cases

import rankmesh as rm
import rankmesh.array as ra
from rankmesh.array import shards

pytestmark = pytest.mark.by_default_on("shm")

DTYPES = ["float64", "float64", "float32", "float16", "complex128", "complex64"]
DTYPES += ["int64", "int8", "uint8", "bool"]


def draw(case, *shapes, dtypes=DTYPES):
    first = case.pick(*dtypes)
    return [case.normal(shape, case.pick(first, first, case.pick(*dtypes))) for shape in shapes]


def matmul(case):
    stack, (m, k, n) = case.lengths(case.pick(0, 0, 1, 2)), case.lengths(3, (1, 2, 5, 40))
    left = case.pick((k,), *[(*case.broadcasting(stack), m, k)] * 3)
    right = case.pick((k,), *[(*case.broadcasting(stack), k, n)] * 3)
    case.pick(case.compare, case.compare_standard)("matmul", draw(case, left, right))


def gram_matrix(case):
    [x] = draw(case, (*case.lengths(1, (7, 60)), *case.lengths(1)))
    a = case.place(x)
    case.check(a.T @ a, x.T @ x)


def vecdot(case):
    shape = list(case.lengths(case.pick(1, 2, 3)))
    axis = -int(case.rng.integers(len(shape))) - 1
    other = [n if i == axis else case.pick(n, n, 1) for i, n in enumerate(shape, -len(shape))]
    arrays = draw(case, shape, other[case.pick(0, len(shape) + axis) :])[:: case.pick(1, -1)]
    compare = case.pick(case.compare, case.compare_standard)
    compare(case.pick("vecdot", "linalg.vecdot"), arrays, axis=axis)
    case.compare("vecdot", arrays, axis=axis, keepdims=True)
    if hasattr(np, "matvec"):
        m, n = case.lengths(2)
        case.compare("matvec", draw(case, (*shape[1:], m, n), (*other[2:], n)))
        case.compare("vecmat", draw(case, (*shape[1:], m), (m, n)))


def tensordot(case):
    inner = case.lengths(case.pick(0, 1, 2))
    shapes = [(*inner, *case.lengths(case.pick(0, 1, 2))) for _ in range(2)]
    orders = [case.rng.permutation(len(shape)) for shape in shapes]
    arrays = [x.transpose(order) for x, order in zip(draw(case, *shapes), orders, strict=True)]
    axes = [np.argsort(order)[: len(inner)].tolist() for order in orders]
    case.compare_standard("tensordot", arrays, axes=axes)
    case.compare("tensordot", draw(case, (2, *inner), (*inner, 3)), len(inner))


def dot_and_its_relatives(case):
    k, (left, right) = case.lengths(1), (case.lengths(case.pick(0, 1, 2)) for _ in range(2))
    case.compare("dot", draw(case, case.pick(left + k, left + k, ()), right[1:] + k + right[:1]))
    case.compare("inner", draw(case, left + k, case.pick(right + k, right + k, ())))
    case.compare("vdot", draw(case, left + k, case.pick(left + k, k + left)))
    case.compare(case.pick("outer", "kron"), draw(case, left, right))
    case.compare("linalg.outer", draw(case, k, right))


def multi_dot(case):
    sides = case.lengths(case.pick(3, 4, 5))
    shapes = [sides[i : i + 2] for i in range(len(sides) - 1)]
    shapes[0], shapes[-1] = shapes[0][case.pick(0, 1) :], shapes[-1][: case.pick(1, 2)]
    arrays = draw(case, *shapes, dtypes=["float64", "complex128"])
    case.check(np.linalg.multi_dot(case.operands(*arrays)), np.linalg.multi_dot(arrays), 10)


def einsum(case):
    lengths, stack = dict(zip("ijkA", case.lengths(4), strict=True)), case.lengths(case.pick(0, 2))
    words, shapes = [], []
    for _ in range(case.pick(1, 2, 2, 3)):
        letters = [case.pick(*lengths) for _ in range(case.pick(0, 1, 2, 2, 3))]
        own = {letter: case.pick(*[n] * 7, 1) for letter, n in lengths.items()}
        shape, at = [own[letter] for letter in letters], int(case.rng.integers(len(letters) + 1))
        if stack:
            letters[at:at], shape[at:at] = ["..."], case.broadcasting(stack)
        words.append("".join(letters))
        shapes.append(shape)
    output = [each for each in lengths if each in "".join(words) and case.rng.random() < 0.6]
    output = "".join(case.rng.permutation([*output, "..."]))
    subscripts = ",".join(words) + case.pick("", f"->{output}", f" -> {output}")
    arrays = draw(case, *shapes, dtypes=[each for each in DTYPES if each != "float16"])
    expected = np.einsum(subscripts, *arrays)
    case.check(np.einsum(subscripts, *case.operands(*arrays)), expected, 20)


def diagonals(case):
    [x] = draw(case, case.lengths(case.pick(2, 2, 3)))
    offset, axes = case.pick(0, 0, 1, -2, 9), case.rng.permutation(x.ndim)[:2].tolist()
    case.compare(case.pick("diagonal", "trace"), [x], offset, *axes)
    name = case.pick("linalg.diagonal", "linalg.trace")
    case.pick(case.compare, case.compare_standard)(name, [x], offset=offset)
    case.compare("diag", draw(case, case.lengths(case.pick(1, 2))), offset)
    view = np.diagonal(case.place(x), offset, *axes)
    case.check(view[..., ::-1] * 2, np.diagonal(x, offset, *axes)[..., ::-1] * 2)
    case.check(view.any(axis=-1), np.diagonal(x, offset, *axes).any(axis=-1))


def fill_diagonal(case):
    x = case.normal(case.pick(case.lengths(2), (13, 3), (3, 3, 3)))
    a, wrap, values = case.place(x), case.pick(False, True), case.normal(case.lengths(1))
    case.inputs.clear()
    ours, theirs = case.pick((7, 7), (values, values), (case.place(values), values))
    np.fill_diagonal(a, ours, wrap)
    np.fill_diagonal(x, theirs, wrap)
    case.check(a, x)


def cross(case):
    stack = case.lengths(case.pick(0, 1, 2))
    arrays = draw(case, (*stack, 3), (*case.broadcasting(stack), 3), dtypes=DTYPES[:-1])
    case.pick(case.compare, case.compare_standard)("linalg.cross", arrays)
    case.compare(
        "cross", [np.moveaxis(arrays[0], -1, 0), arrays[1]], axisa=0, axisc=case.pick(0, -1)
    )


def covariance(case):
    count, rowvar = case.pick(2, 7, 30), case.pick(True, False)
    shapes = [case.pick((count,), (2, count), (5, count)) for _ in range(case.pick(1, 2))]
    arrays = [x if rowvar else x.T for x in draw(case, *shapes)]
    keywords = {"rowvar": rowvar}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of constant variables and no degrees of freedom.
        case.compare("corrcoef", arrays, **keywords, slack=10)
        keywords |= {"bias": case.pick(False, True), "ddof": case.pick(None, None, 0)}
        weights = {"fweights": case.rng.integers(1, 4, count), "aweights": case.rng.random(count)}
        weights = {name: each for name, each in weights.items() if case.rng.random() < 0.4}
        ours = {name: case.pick(each, case.place(each)) for name, each in weights.items()}
        actual = np.cov(*case.operands(*arrays), **keywords, **ours)
        case.check(actual, np.cov(*arrays, **keywords, **weights), 10)


TRIALS = [
    *(matmul, matmul, gram_matrix, vecdot, tensordot, dot_and_its_relatives, multi_dot),
    *(einsum, einsum, diagonals, fill_diagonal, cross, covariance),
]


@pytest.mark.ranks(1, 3, 4)
@pytest.mark.parametrize(
    "count", [8, pytest.param(30, marks=[pytest.mark.exhaustive, pytest.mark.timeout(600)])]
)
def test_random_calls(comm, thinning, count):
    run_cases(comm, TRIALS, count // thinning)


@pytest.mark.ranks(1, 3)
def test_results_are_cut_as_the_first_split_operand(comm):
    x, sizes = numbered((7, 4, 4)), {1: [7], 3: [5, 0, 2]}[comm.size]
    a = ra.shard(x, over=comm, sizes=sizes)
    for compute in (
        lambda a: a @ x[0],
        lambda a: x[0] @ a,
        lambda a: a @ a,
        lambda a: np.vecdot(a, a),
        lambda a: np.einsum("bij,bjk->bik", a, a),
        lambda a: np.cross(a[..., :3], x[0, 0, :3]),
    ):
        assert_equal(result := compute(a), compute(x))
        assert (result.split, len(result.local)) == (0, sizes[comm.rank])
    assert (a[:, 0].T @ a[:, 0]).split == 1
    assert np.cov(a[:, 0].T).local.shape == (4, 4)


@pytest.mark.ranks(3)
def test_a_large_product_of_one_ranks_rows_is_spread(comm):
    x = numbered((60_000, 3))
    a = ra.shard(x, over=comm)
    for compute in (lambda a: a[:3] @ a.T, lambda a: np.outer(a[0], a[:, 0])):
        assert_equal(result := compute(a), compute(x))
        assert result.local.size * 3 == result.size


@pytest.mark.ranks(2)
def test_a_gram_matrix_moves_only_partial_products(comm):
    x = numbered((4000, 3))
    a = ra.shard(x, over=comm)
    with mock.patch.object(shards, "bind", wraps=shards.bind) as moves:
        result = a.T @ a
    assert 0 < max(call.args[2][0].largest for call in moves.call_args_list) <= 2 * 9
    assert_equal(result, x.T @ x)


@pytest.mark.ranks(2)
def test_outs_dtypes_and_sublists(comm):
    x = numbered((4, 4), "int8")
    a, out = ra.shard(x, over=comm), ra.zeros((4, 4), over=comm, split=1)
    assert np.matmul(a, x, out=out, dtype=float) is out
    assert_equal(out, x.astype(float) @ x)
    assert ra.einsum("ij,kj", a, a, out=out, order="C") is out
    assert_equal(out, x.astype(float) @ x.T)
    assert_equal(np.einsum(a, [0, ...], x, [30, 0], [..., 30]), (x @ x).T)
    assert_equal(np.dot(a.astype("m8[s]"), 2), x.astype("m8[s]") * 2)
    assert_equal(np.outer(a[0].astype("m8[s]"), [1, 2]), np.outer(x[0].astype("m8[s]"), [1, 2]))
    with pytest.raises(ValueError, match="read-only"):
        np.diagonal(a).local[...] = 0
    a @= a
    assert_equal(a, x @ x)


REFUSALS = {
    "a @ a[: 4 + odd]": (ValueError, "equal inner lengths"),
    "a @ (2 if odd else a.T)": (ValueError, r"more axes than shapes \(6, 4\) and \(\)"),
    "a.reshape(2, 3, 4) @ np.ones((2 + odd, 4, 1))": (ValueError, "cannot be broadcast"),
    "np.vecdot(a, a[:, : 4 - 3 * odd])": (ValueError, "equal inner lengths"),
    "ra.vecdot(a, a, axis=2 * odd)": (np.exceptions.AxisError, "axis 2"),
    "np.tensordot(a, a, 2 - odd)": (ValueError, r"axes \(1,\) of shape \(6, 4\)"),
    "np.tensordot(a, a, -odd)": (ValueError, "must not be negative"),
    "np.vdot(a, a[odd:])": (ValueError, "equal size"),
    "np.dot(a, np.ones(4, 'U1' if odd else int))": (TypeError, "matmul"),
    "np.einsum('ij,ij', a, a[odd:])": (ValueError, "lengths 6 and 5 for 'i'"),
    "np.einsum('ij->' + 'ik'[odd], a)": (ValueError, "never appeared"),
    "np.einsum('ii', a[: 4 + odd])": (ValueError, "unequal axes"),
    "np.einsum(a, [0, 60 * odd + 1])": (ValueError, "from 0 to 51"),
    "np.trace(a[0] if odd else a)": (ValueError, "at least two axes"),
    "np.diag(a[None] if odd else a)": (ValueError, "a vector or a matrix"),
    "np.fill_diagonal(a.astype('u1'), -odd)": (OverflowError, "out of bounds"),
    "np.cross(a[:, : 3 + odd], a[:, :3])": (ValueError, "length 3"),
    "np.cov(a, a[:, odd:])": (ValueError, "m has 4 observations, and y has 3"),
    "np.cov(a[None] if odd else a)": (ValueError, "at most 2 axes"),
    "np.cov(a, ddof=[1, 0.5][odd])": (ValueError, "ddof must be an integer"),
    "np.fill_diagonal(a[0] if odd else a.copy(), 1)": (ValueError, "a matrix or equal axes"),
    "np.cov(a, fweights=np.ones(4 + odd))": (RuntimeError, "fweights has shape"),
}


@pytest.mark.ranks(3)
def test_bad_input_raises_on_every_rank(comm):
    a = ra.shard(numbered((6, 4)), over=comm)
    check_refusals(comm, {"a": a}, REFUSALS)
    with pytest.raises(rm.MismatchError, match=r"rank 2 +einsum\(.*subscripts=ij->j"):
        np.einsum("ij->" + "iij"[comm.rank], a)
    with pytest.raises(ValueError, match="aweights cannot be negative"):
        np.cov(a.T, aweights=ra.arange(4, -2, -1, over=comm))
    with pytest.raises(TypeError, match="fweights must be integers"):
        np.cov(a, fweights=[1, 1, 1, 0.5])
    with pytest.raises(ZeroDivisionError, match="add up to zero"):
        np.cov(a, aweights=np.zeros(4))
    with pytest.warns(RuntimeWarning, match="Degrees of freedom") as caught:
        assert np.isnan(ra.cov(a[:, :1])).all()
    assert caught[0].filename == __file__
    a[-1, -1] = 1e200
    with np.errstate(over="raise"), pytest.raises(FloatingPointError, match="overflow"):
        a.T @ a
