"""Each set of vector kernels that this CPU can run, against NumPy."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from oracle import REDUCIBLE, assert_same, fill, fold, ops_for

from rankmesh import _native
from rankmesh.buffers.ops import parse_op

every_kernel_set = pytest.mark.parametrize("kernels", _native.kernel_names())


def run(kernels, op, sources, dtype):
    out = np.empty(sources[0].shape, dtype)
    _native.fold(out, sources, parse_op(op), kernels=_native.kernel_names().index(kernels))
    return out


@every_kernel_set
@pytest.mark.parametrize("dtype", REDUCIBLE, ids=str)
def test_every_operation_at_every_length_of_tail(kernels, dtype):
    rng = np.random.default_rng(0)
    for op in ops_for(dtype):
        for length in range(67):
            sources = [fill(rng, [length], dtype) for _ in range(1 + length % 5)]
            expected = fold(op, sources)
            assert_same(run(kernels, op, sources, expected.dtype), expected, f"{op} {length}")


@every_kernel_set
@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
@pytest.mark.parametrize("op", ["sum", "prod", "mean", "min", "max"])
def test_all_sixteen_bit_values(kernels, dtype, op):
    values = np.arange(2**16, dtype=np.uint16).view(dtype)
    rng = np.random.default_rng(1)
    for others in (values, np.roll(values, 1), rng.permutation(values)):
        expected = fold(op, [values, others])
        actual = run(kernels, op, [values, others], dtype)
        with np.errstate(invalid="ignore"):
            is_nan = np.isnan(expected)
            assert_same(np.isnan(actual), is_nan)
        assert_same(actual[~is_nan], expected[~is_nan])


@every_kernel_set
def test_any_nonzero_byte_is_true(kernels):
    left, right = np.array([[2, 2, 0], [4, 0, 0]], np.uint8).view(bool)
    assert run(kernels, "and", [left, right], bool).view(np.uint8).tolist() == [1, 0, 0]
    assert run(kernels, "xor", [left, right], bool).view(np.uint8).tolist() == [0, 1, 0]
