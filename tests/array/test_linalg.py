"""`linalg` against NumPy."""

import inspect
from unittest import mock

import numpy as np
import pytest
from linalg_cases import Case, check_refusals, run_cases

import rankmesh as rm
import rankmesh.array as ra
from rankmesh.array import products
from rankmesh.array.products import stacks

pytestmark = pytest.mark.by_default_on("shm")

DTYPES = ["float64", "float64", "float32", "complex128", "complex64"]
SIDES = (1, 2, 3, 5, 9, 17)


def adjoint(x):
    return x.conj().swapaxes(-1, -2)


def draw_stack(case):
    return case.lengths(case.pick(0, 0, 0, 1, 2), (1, 2, 5))


def draw_shape(case):
    return case.pick(case.lengths(2, SIDES), (150, 3), (2, 90), (40, 2), (50, 7))


def with_values(case, shape, values, dtype):
    """Matrices with those singular values."""
    u, _, vh = np.linalg.svd(case.normal(shape, np.result_type(dtype, float)), False)
    return (u * values @ vh).astype(dtype)


def draw_matrices(case, shape, rank=None):
    """Their singular values are far from zero and from each other, so the factors are stable."""
    values = np.linspace(3, 1, min(shape[-2:]))
    values[len(values) if rank is None else rank :] = 0
    return with_values(case, shape, values, case.pick(*DTYPES))


def draw_square(case):
    return draw_matrices(case, (*draw_stack(case), *case.lengths(1, SIDES) * 2))


def either(case):
    return case.pick(case.compare, case.compare_standard)


def qr(case):
    x = draw_matrices(case, (*draw_stack(case), *draw_shape(case)))
    either(case)("linalg.qr", [x], mode=case.pick("reduced", "reduced", "complete"), slack=10)
    case.compare("linalg.qr", [x], "r", slack=10)


def svd(case):
    x, is_full = draw_matrices(case, (*draw_stack(case), *draw_shape(case))), case.pick(False, True)
    result = case.pick(np, ra).linalg.svd(case.place(x), full_matrices=is_full)
    expected, k = np.linalg.svd(x, is_full), min(x.shape[-2:])
    assert [(a.shape, a.dtype) for a in result] == [(a.shape, a.dtype) for a in expected]
    case.check(result.S, expected.S)
    case.check((result.U[..., :k] * result.S[..., None, :]) @ result.Vh[..., :k, :], x, 3)
    for factor in (result.U.gather(), adjoint(result.Vh.gather())):
        error = adjoint(factor) @ factor - np.eye(factor.shape[-1])
        assert np.abs(error).max(initial=0) < 50 * np.finfo(x.dtype).eps
    either(case)("linalg.svdvals", [x])


def ill_conditioned_factors(case):
    shape = tuple(max(n, 1) for n in draw_shape(case))
    x = with_values(case, shape, np.logspace(0, -20, min(shape)), "float64")
    x[:, case.rng.random(shape[1]) < 0.2] = 0
    x[case.rng.random(shape[0]) < case.pick(0, 0.5)] = 0
    a = case.place(x * (scale := case.pick(1, 1e-200, 1e200)))
    (q, r), (u, s, vh) = ra.linalg.qr(a), ra.linalg.svd(a, full_matrices=False)
    assert not np.tril(r.gather(), -1).any()
    for left, right in ((q, r), (u, s[:, None] * vh)):
        case.check(left.T @ left, np.eye(min(shape)))
        case.check(left @ right / scale, x)


def cholesky(case):
    x, upper = draw_square(case), case.pick(False, True)
    x = x @ adjoint(x)
    unread = np.tri(x.shape[-1], k=-1, dtype=bool)
    x[..., unread if upper else unread.T] = np.nan
    either(case)("linalg.cholesky", [x], upper=upper, slack=3)


def solve(case):
    x = draw_square(case)
    n, stack = x.shape[-1], case.pick(case.broadcasting(x.shape[:-2]), (2, *x.shape[:-2]))
    b = case.normal(
        case.pick((n,), (*stack, n, *case.lengths(1, SIDES))), case.pick(*DTYPES, "int8")
    )
    either(case)("linalg.solve", [x, b], slack=10)


def inverse_and_determinant(case):
    x = draw_square(case)
    if case.rng.random() < 0.3:  # Every pivot is off the diagonal.
        x = np.roll(np.eye(x.shape[-1], dtype=int) * 2, 1, 0) + np.zeros(x.shape, int)
    for name in ("inv", "det", "slogdet"):
        either(case)(f"linalg.{name}", [x], slack=10)
    either(case)("linalg.matrix_power", [x], case.pick(-3, -1, 0, 1, 2, 5), slack=10)


def singular(case):
    n = case.pick(*SIDES)
    x = draw_matrices(case, (*case.pick((), (), (2,), (5,)), n, n))
    x.reshape(-1, n, n)[-1, :, case.rng.integers(n)] = 0
    for name in ("inv", "det", "slogdet"):
        case.compare(f"linalg.{name}", [x], slack=10)
    case.compare("linalg.solve", [x, np.ones(n)])
    case.compare("linalg.cholesky", [adjoint(x) @ x])
    case.compare("linalg.cond", [x], 1, slack=10)


def eigenvalues(case):
    x = draw_square(case)
    case.compare(case.pick("linalg.eigh", "linalg.eigvalsh"), [x], case.pick("L", "U"))
    case.compare_standard(case.pick("linalg.eigh", "linalg.eigvalsh"), [x])
    case.compare("linalg.svd", [x], hermitian=True)
    x = case.pick(x, np.triu(x))
    case.compare(case.pick("linalg.eig", "linalg.eigvals"), [x])
    a, dtype = case.place(x), np.result_type(x, np.complex64)
    expected = np.linalg.eig(x)
    case.check(ra.linalg.eig(a), expected._make(each.astype(dtype) for each in expected))
    case.check(ra.linalg.eigvals(a), np.linalg.eigvals(x).astype(dtype))


def rank_and_pseudo_inverse(case):
    stack, shape = draw_stack(case), tuple(max(n, 1) for n in draw_shape(case))
    x = draw_matrices(case, stack + shape, case.pick(None, 0, 1, 2))
    rtol = case.pick(1e-4, 0.4321, np.full(stack, 1e-3))
    either(case)("linalg.pinv", [x], rtol=rtol, slack=10)
    either(case)("linalg.matrix_rank", [x], rtol=rtol)
    case.compare("linalg.matrix_rank", [case.pick(x, x.ravel())], 1.2345)
    x = draw_matrices(case, stack + draw_shape(case))
    either(case)("linalg.pinv", [x], slack=10)
    if x.size:
        either(case)("linalg.matrix_rank", [x])


def lstsq(case):
    x = draw_matrices(case, draw_shape(case), rank := case.pick(None, None, 1, 2))
    b = case.normal((len(x), *case.pick((), (1,), (4,))), case.pick(*DTYPES, "int64"))
    rcond = 1e-4 if rank else case.pick(None, -1, 0.4321)
    if len(x):  # NumPy leaves the solution uninitialised.
        case.compare("linalg.lstsq", [x, b], rcond, slack=10)


def norms(case):
    x = case.normal(case.lengths(case.pick(0, 1, 2, 2, 3)), case.pick(*DTYPES, "int8", "bool"))
    if x.size and x.dtype.kind == "f" and case.rng.random() < 0.1:
        x.flat[-1] = case.pick(np.nan, np.inf)
    axes, keepdims = case.rng.permutation(x.ndim).tolist(), case.pick(False, True)
    of_vectors, of_matrices = [2, 2, 1, 0, np.inf, -np.inf, 3, 0.5], ["fro", 1, -1, np.inf, -np.inf]
    of_matrices += [2, -2, "nuc"] * bool(np.isfinite(x).all())
    axis = case.pick(None, tuple(axes[:2]), *axes[:1])
    order = case.pick(None, *of_vectors[2:], *of_matrices)
    with np.errstate(divide="ignore"):
        case.compare("linalg.norm", [x], order, axis, keepdims)
    compare = either(case) if x.size else case.compare
    compare("linalg.vector_norm", [x], axis=axis, keepdims=keepdims, ord=case.pick(*of_vectors))
    if x.ndim > 1:
        compare("linalg.matrix_norm", [x], keepdims=keepdims, ord=case.pick(*of_matrices))


def condition(case):
    case.compare(
        "linalg.cond", [draw_square(case)], case.pick(None, -2, 1, "fro", np.inf), slack=10
    )
    case.compare("linalg.cond", [draw_matrices(case, draw_shape(case))], slack=10)


def tensor_equations(case):
    x = draw_matrices(case, (6, 6))
    case.compare("linalg.tensorinv", [x.reshape(2, 3, 6)], slack=10)
    arrays = [np.moveaxis(x.reshape(6, 2, 3), -1, 0), case.normal((6,), x.dtype)]
    case.compare("linalg.tensorsolve", arrays, axes=(0,), slack=10)


TRIALS = [
    *(qr, svd, ill_conditioned_factors, cholesky, solve, inverse_and_determinant, singular),
    *(eigenvalues, rank_and_pseudo_inverse, lstsq, norms, norms, condition, tensor_equations),
]


@pytest.mark.ranks(1, 3, 4)
@pytest.mark.parametrize(
    "count", [8, pytest.param(30, marks=[pytest.mark.exhaustive, pytest.mark.timeout(600)])]
)
def test_random_calls(comm, thinning, count):
    run_cases(comm, TRIALS, count // thinning)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("dtype", ["f8", pytest.param("c16", marks=pytest.mark.exhaustive)])
def test_large_matrices_stay_cut_and_have_lapacks_signs(comm, dtype):
    """With the real limits."""
    case = Case(comm, 0)
    tall, square = case.normal((20_000, 8), dtype), case.normal((370, 370), dtype)
    square += 60 * np.eye(370)[::-1]
    for x, function, splits in [
        (tall, np.linalg.qr, [0, None]),
        (tall, lambda x: np.linalg.svd(x, False), [0, None, None]),
        (tall.T, lambda x: np.linalg.svd(x, False), [None, None, 1]),
        (tall, np.linalg.pinv, [1]),
        (square, np.linalg.qr, [0, 0]),
        (square, np.linalg.inv, [0]),
        (square @ adjoint(square), np.linalg.cholesky, [0]),
        (square, lambda x: np.linalg.solve(x, square[0]), [None]),
    ]:
        result = function(ra.shard(x, over=comm, split=int(np.argmax(x.shape))))
        assert [a.split for a in (result if isinstance(result, tuple) else [result])] == splits
        case.check(result, function(x), 1000)


@pytest.mark.ranks(3)
def test_single_precision_is_factored_in_double(comm):
    """In single, a repeated column would count as independent, and a kernel would lose digits."""
    case, t = Case(comm, 0), np.linspace(0, 3, 40)
    kernel = (np.exp(-((t[:, None] - t) ** 2)) + 1e-5 * np.eye(40)).astype("f4")
    repeated = case.normal((200, 3), "f4")[:, [0, 1, 2, 1]]
    with mock.patch.object(stacks, "SMALL_BYTES", 0):
        for name in ("cholesky", "inv", "slogdet", "qr"):
            case.compare(f"linalg.{name}", [kernel])
        case.compare("linalg.solve", [kernel, kernel[3]])
        case.compare("linalg.pinv", [repeated], 1e-12)
        case.compare("linalg.qr", [kernel[:, ::9]], "complete")
        case.compare("linalg.matrix_power", [kernel], 0)
        case.compare("linalg.cond", [kernel[::9, ::9]], "nuc")


@pytest.mark.ranks(3)
def test_values_that_are_not_finite_part_no_ranks(comm):
    x = Case(comm, 0).normal((9, 3), "f4")
    x[-1, 0] = 3e38
    a = ra.shard(x, over=comm)
    for function in (
        np.linalg.norm,
        lambda a: np.linalg.norm(a, 3, axis=1),
        lambda a: np.cov(a.T * np.array([np.inf, 1, 1])[:, None]),
        lambda a: np.corrcoef(a * np.array([[0]] + [[1]] * 8)),
        lambda a: np.linalg.pinv(a),
    ):
        with np.errstate(all="ignore"):
            expected = function(x)
        with np.errstate(all="raise"):
            Case(comm, 0).check(function(a), expected)
    a[0, 0] = np.inf  # NumPy's own call never returns.
    for function in (np.linalg.svd, np.linalg.pinv, lambda a: np.linalg.lstsq(a, a)):
        with pytest.raises(np.linalg.LinAlgError, match="a NaN or an infinity"):
            function(a)


@pytest.mark.ranks(3)
def test_an_operand_may_be_replicated_over_more_ranks(comm):
    case = Case(comm, 0)
    x, y = case.normal((4, 4)), case.normal((4, 4))
    everywhere, pair = ra.shard(x, over=comm, split=None), comm.split(comm.rank // 2)
    if pair.size == 2:
        for function in (np.matmul, np.linalg.solve, np.cov):
            for split in (0, None):
                result = function(everywhere, ra.shard(y, over=pair, split=split))
                assert result.over is pair
                assert np.allclose(result.gather(), function(x, y))


@pytest.mark.ranks(2, 5)
def test_tall_factors_at_other_rank_counts(comm, thinning):
    run_cases(comm, [qr, ill_conditioned_factors], 8 // thinning)


@pytest.mark.ranks(3)
def test_a_stack_stays_where_it_is(comm):
    x = Case(comm, 0).normal((7, 3, 3))
    a = ra.shard(x, over=comm, sizes=[5, 0, 2])
    for result in (np.linalg.det(a), *np.linalg.svd(a), np.linalg.solve(a, x[0])):
        assert (result.split, len(result.local)) == (0, [5, 0, 2][comm.rank])
    assert np.linalg.det(a.redistribute(2)).split == 0
    assert np.linalg.inv(a.redistribute(2)).split == 2


REFUSALS = {
    "np.linalg.inv(a[odd:])": (np.linalg.LinAlgError, r"square matrices, not shape \(3, 4\)"),
    "ra.linalg.qr(a[0] if odd else a)": (np.linalg.LinAlgError, "at least two axes"),
    "np.linalg.qr(a, 'raw' if odd else 'r')": (ValueError, "mode must be one of"),
    "np.linalg.det(a.astype('f2' if odd else 'f4'))": (TypeError, "float16 is unsupported"),
    "np.linalg.solve(a, np.ones(4 + odd))": (ValueError, r"as many rows in shape \(5,\)"),
    "np.linalg.lstsq(a, np.ones(4 + odd))": (np.linalg.LinAlgError, "as many rows"),
    "np.linalg.eigh(a, 'LX'[odd])": (ValueError, "UPLO"),
    "np.linalg.norm(a, 1 + 2 * odd)": (ValueError, "Invalid norm order"),
    "ra.linalg.vector_norm(a, axis=2 * odd)": (np.exceptions.AxisError, "axis 2"),
    "np.linalg.matrix_power(a, [2, 0.5][odd])": (TypeError, "integer"),
    "np.linalg.matrix_power(a[odd:], 2)": (np.linalg.LinAlgError, "square matrices"),
    "np.linalg.matrix_rank(a, [None, 1][odd], rtol=0.1)": (ValueError, "cannot both"),
    "np.linalg.tensorsolve(a, np.ones(4 + odd))": (np.linalg.LinAlgError, "no square system"),
    "np.linalg.tensorinv(a, 1 - odd)": (ValueError, "at least 1"),
    "np.linalg.multi_dot([a, a[0] if odd else a, a])": (np.linalg.LinAlgError, "takes matrices"),
    "np.linalg.pinv(a, [None, 0.1][odd], rtol=0.1)": (ValueError, "cannot both"),
    "np.linalg.multi_dot([a, a[odd:], a])": (ValueError, "equal inner lengths"),
    "ra.linalg.eigh(huge if odd else a)": (ValueError, "8193 rows on one rank"),
    "np.linalg.eigvals(huge if odd else a)": (ValueError, "at most 8192"),
    "ra.linalg.svdvals(huge if odd else a)": (ValueError, "at most 8192"),
}


@pytest.mark.ranks(3)
def test_bad_input_raises_on_every_rank(comm):
    a, huge = ra.shard(np.eye(4), over=comm), ra.empty((8193, 8193), "i1", over=comm)
    check_refusals(comm, {"a": a, "huge": huge}, REFUSALS)
    with pytest.raises(rm.MismatchError, match=r"rank 2 +norm\(.*ord=2"):
        np.linalg.norm(a, max(comm.rank, 1))
    tall = ra.zeros((300_000, 1), over=comm)
    tall[-1] = np.nan
    with pytest.raises(np.linalg.LinAlgError, match="did not converge"):
        ra.linalg.svd(tall, full_matrices=False)


@pytest.mark.ranks(2)
def test_plain_operands_need_no_other_rank(comm):
    if comm.rank:
        return
    x = np.array([[4.0, 1, 2], [1, 5, 0], [2, 0, 6]])
    arguments = dict.fromkeys(["matmul", "vecdot", "tensordot", "cross", "solve", "lstsq"], (x, x))
    arguments |= dict.fromkeys(["dot", "vdot", "inner", "kron", "outer"], (x[0], x[1].tolist()))
    arguments |= {"einsum": ("ij->j", x), "multi_dot": ([x, x, x],), "matrix_power": (x, -2)}
    arguments |= {"tensorinv": (x, 1), "tensorsolve": (x, x[0]), "fill_diagonal": (x.copy(), 1)}
    for ours, theirs, names in [
        (ra, np, products.__all__),
        (ra.linalg, np.linalg, ra.linalg.__all__),
    ]:
        for name in filter(str.islower, names):
            args = arguments.get(name, (x,))
            results = [getattr(module, name)(*args) for module in (ours, theirs)]
            for a, b in zip(*(r if isinstance(r, tuple) else [r] for r in results), strict=True):
                if isinstance(a, ra.ShardedArray):
                    assert (a.over, a.split) == (rm.world(), None), name
                    a = a.local
                assert a is b or np.allclose(a, b), name


@pytest.mark.ranks(3)
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_the_standards_extensions_equal_array_api_stricts(comm, dtype):
    strict, case = pytest.importorskip("array_api_strict"), Case(comm, 0)
    x = case.normal((2, 3, 3), dtype)
    x = x @ adjoint(x) + np.eye(3, dtype=dtype)
    arguments = dict.fromkeys(["matmul", "vecdot", "cross", "solve"], (x, x))
    arguments |= {"outer": x[0, :2], "tensordot": x, "matrix_power": (x, 2)}
    arguments |= dict.fromkeys(["rfft", "rfftn", "ihfft"], (x.real,))
    arguments |= dict.fromkeys(
        ["irfft", "irfftn", "hfft", "fft", "ifft", "fftn", "ifftn"], (x + 0j,)
    )
    for ours, theirs in [(ra.linalg, strict.linalg), (ra.fft, strict.fft)]:
        for name in (each for each in theirs.__all__ if not each.endswith("freq")):
            args = arguments.get(name, (x,))
            results = [
                getattr(xp, name)(*(put(each) if np.ndim(each) else each for each in args))
                for xp, put in [(ours, case.place), (theirs, strict.asarray)]
            ]
            for a, b in zip(*(r if isinstance(r, tuple) else [r] for r in results), strict=True):
                case.check(a, np.from_dlpack(b), 10)


def test_every_function_of_the_standard_has_its_signature():
    strict = pytest.importorskip("array_api_strict").linalg

    def parameters(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    for name in [*strict.__all__, "eig", "eigvals"]:
        assert parameters(getattr(ra.linalg, name)) == parameters(getattr(strict, name)), name


@pytest.mark.ranks(4)
def test_operands_over_other_meshes_and_rank_orders(comm):
    case = Case(comm, 0)
    x, y = case.normal((9, 9)).astype(">f8"), case.normal((9, 9))
    mesh, backwards = comm.mesh(y=2, x=2), comm.split(0, -comm.rank)
    a, b = ra.shard(x, over=backwards), ra.shard(y, over=mesh, split={"y": 1, "x": 0})
    for function in (np.matmul, np.linalg.solve, np.cov, np.kron, np.linalg.lstsq):
        with mock.patch.object(stacks, "SMALL_BYTES", 0):
            case.check(function(a, b), function(x, y), 1000)
            case.check(function(b, a), function(y, x), 1000)
    case.check(np.linalg.solve(a, b).reshape(-1), np.linalg.solve(x, y).reshape(-1), 1000)
