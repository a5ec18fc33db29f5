"""What a rank needs for sorting and statistics, in blocks of the input."""

import re
from pathlib import Path

import numpy as np
import pytest

import rankmesh as rm
import rankmesh.array as ra

LENGTH = 24 * 10**6
CASES = {  # With the blocks allowed, the result included.
    "sort": (np.sort, 1.5),
    "sort of ties": (lambda a: np.sort(np.minimum(a, 0.01, out=a)), 1.5),
    "argsort": (np.argsort, 4.5),
    "unique": (np.unique, 4.2),
    "median": (np.median, 0.2),
    "quartiles": (lambda a: np.percentile(a, [25, 50, 75]), 1.2),
    "cumsum": (np.cumsum, 1.2),
    "histogram": (lambda a: np.histogram(a, 50), 0.2),
    "searchsorted with one rank asked": (lambda a: np.searchsorted(np.cumsum(a), a), 3.5),
}


def measure(comm):
    def status(field):
        return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024

    a, blocks = ra.empty(LENGTH), {}
    for name, (function, _) in CASES.items():
        np.random.default_rng(comm.rank).random(out=a.local)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before = status("VmRSS")
        function(a)
        blocks[name] = (status("VmHWM") - before) / a.local.nbytes
    return blocks


@pytest.mark.exhaustive
@pytest.mark.measures_memory
@pytest.mark.parametrize("ranks", [2, 4])
def test_a_rank_needs_a_few_of_its_blocks(ranks):
    measured = rm.launch(measure, ranks)
    peaks = {name: round(max(each[name] for each in measured), 2) for name in CASES}
    print(peaks)
    assert not {name: peak for name, peak in peaks.items() if peak > CASES[name][1]}
