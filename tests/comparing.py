"""Comparing arrays. Apart from the oracle, whose ml_dtypes takes a rank over a second to import."""

import hashlib

import numpy as np


def assert_same(actual, expected, context=""):
    if expected is None:
        assert actual is None, context
        return
    assert type(actual) is np.ndarray, context
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), context
    assert actual.tobytes() == expected.tobytes(), context


def assert_between(actual, low, high, context=""):
    assert type(actual) is np.ndarray, context
    assert (actual.dtype, actual.shape) == (low.dtype, low.shape), context
    actual, low, high = (each.astype(np.complex128) for each in (actual, low, high))
    for part in (np.real, np.imag):
        assert ((part(low) <= part(actual)) & (part(actual) <= part(high))).all(), context


def assert_same_on_all_ranks(comm, x, context=""):
    digests = comm.all_gather_object(hashlib.blake2b(x.tobytes()).digest())
    assert len(set(digests)) == 1, f"the ranks have different bits: {context}"
