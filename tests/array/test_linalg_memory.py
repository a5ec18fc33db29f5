"""A rank needs a small multiple of its own block, at any number of ranks."""

import tracemalloc

import numpy as np
import pytest

import rankmesh as rm
import rankmesh.array as ra

TALL, SQUARE = (400_000, 40), (4000, 4000)
# The shape, and how many blocks the call may take, its results included.
CALLS = {
    "a.T @ a": (TALL, 0.1),
    "np.linalg.norm(a)": (TALL, 0.1),
    "np.cov(a.T)": (TALL, 1.2),
    "np.linalg.qr(a, 'r')": (TALL, 0.3),
    "np.linalg.qr(a)": (TALL, 1.3),
    "np.linalg.svd(a.T, False)": (TALL, 1.3),
    "np.linalg.lstsq(a, a[:, 0])": (TALL, 1.5),
    "a @ a": (SQUARE, 2.2),
    "np.linalg.solve(a, a[:, 0])": (SQUARE, 2.2),
    "np.linalg.cholesky(a)": (SQUARE, 3),
    "np.linalg.inv(a)": (SQUARE, 3.2),
    "np.linalg.qr(a)[0]": (SQUARE, 4.2),
}


def measure(comm):
    import scipy.linalg  # noqa: F401  Its own memory is not the calls'.

    peaks = {}
    for call, (shape, _) in CALLS.items():
        a = ra.empty(shape)
        np.random.default_rng(comm.rank).random(out=a.local)
        np.fill_diagonal(a, len(a))
        tracemalloc.start()
        eval(call)
        peaks[call] = tracemalloc.get_traced_memory()[1] / a.local.nbytes
        tracemalloc.stop()
    return peaks


@pytest.mark.exhaustive
@pytest.mark.timeout(400)
@pytest.mark.measures_memory
@pytest.mark.parametrize("ranks", [2, 4])
def test_peak_memory(ranks):
    everyone = rm.launch(measure, ranks)
    peaks = {call: round(max(each[call] for each in everyone), 2) for call in CALLS}
    print(peaks)
    assert {call: peak for call, peak in peaks.items() if peak > CALLS[call][1]} == {}
