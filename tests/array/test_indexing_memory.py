"""Indexing and manipulation need a small multiple of a rank's block, also if indices are skewed."""

import tracemalloc

import numpy as np
import pytest

import rankmesh.array as ra

pytestmark = [pytest.mark.exhaustive, pytest.mark.only_on("shm", reason="others pack their pieces")]

# The most that each may take, in blocks and with its result. The whole array is 6 blocks.
LIMITS = {
    "a[order]": 2,
    "a[order * 0]": 3.5,  # All ranks ask one owner, a fixed amount in each round.
    "a[a > 0]": 1.3,
    "a.T[a.T > 0]": 2.8,
    "a[order] = a": 2.2,
    "a[order * 0] = a": 3.2,
    "np.add.at(a, order % 7, a)": 3.2,
    "np.nonzero(a)": 3.2,
    "np.concatenate([a, a])": 2.2,
    "np.repeat(a[:1], len(a), 0)": 1.2,
    "np.roll(a, 5)": 1.2,
    "np.diff(a, axis=0)": 1.1,
    "np.gradient(a, axis=0)": 1.1,
    "np.pad(a, 3, 'reflect')": 1.2,
    "np.apply_along_axis(np.sum, 0, a)": 1.2,
}


@pytest.mark.ranks(6)
def test_peak_memory(comm):
    a = ra.ones((6 * 8192, 240), over=comm)
    names = {"np": np, "a": a, "order": ra.arange(len(a), over=comm) * 1031 % len(a)}
    peaks = {}
    for call in LIMITS:
        tracemalloc.start()
        exec(call, names)
        peak = tracemalloc.get_traced_memory()[1] / a.local.nbytes
        tracemalloc.stop()
        peaks[call] = round(float(comm.all_reduce(peak, "max")), 2)
    print(peaks)
    assert {call: peak for call, peak in peaks.items() if peak > LIMITS[call]} == {}
