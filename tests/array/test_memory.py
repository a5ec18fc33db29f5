import re
import weakref
from pathlib import Path

import numpy as np
import pytest

import rankmesh as rm
import rankmesh.array as ra

MIB = 2**20


def resident(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def measure(comm, side):
    """What a rank takes at its peak, beyond its source and its destination."""
    a = ra.empty((side, side))
    a.local[...] = np.arange(a.bounds[0].start, a.bounds[0].stop)[:, None] * side
    a += np.arange(side)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = resident("VmRSS")
    b = a.redistribute(1)
    extra = resident("VmHWM") - before - b.local.nbytes
    rows, columns = (np.arange(own.start, own.stop) for own in b.bounds)
    assert (b.local[::97] == rows[::97, None] * side + columns).all()
    block = weakref.ref(b.local.base)
    del b
    assert block() is None  # At once, and not whenever cycles are next collected.
    return extra


@pytest.mark.measures_memory
@pytest.mark.parametrize(
    ("nbytes", "ranks"),
    [
        (4 * 10**8, 2),  # A second copy of half a block would break the limit.
        pytest.param(10**8, 2, marks=pytest.mark.exhaustive),
        pytest.param(10**8, 5, marks=pytest.mark.exhaustive),
        pytest.param(10**9, 3, marks=pytest.mark.exhaustive),
    ],
)
def test_a_redistribution_needs_little_beyond_its_two_blocks(nbytes, ranks):
    extra = max(rm.launch(measure, ranks, args=[int((nbytes / 8) ** 0.5)]))
    print(f"{nbytes:,} bytes on {ranks} ranks: {extra / MIB:.1f} MiB more")
    assert extra < 64 * MIB
