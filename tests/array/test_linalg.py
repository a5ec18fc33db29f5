"""`linalg` against NumPy."""

import numpy as np
import pytest
from linalg_cases import run_cases

import rankmesh.array as ra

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
def test_random_calls(comm, thinning):
    run_cases(comm, TRIALS, 12 // thinning)
