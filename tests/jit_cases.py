"""Inputs and a comparison for the tests of calls under `jax.jit`."""

import numpy as np


def filled(rank, *shape, dtype=np.float32):
    return (np.arange(np.prod(shape, dtype=int)).reshape(shape) % 101 + 7 * rank).astype(dtype)


def assert_trees_equal(found, expected):
    import jax

    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for one, other in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(np.asarray(one), other, strict=True)
