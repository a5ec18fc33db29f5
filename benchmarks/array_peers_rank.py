"""The script that each process runs for array_peers.py.

    array_peers_rank.py "LIBRARY ARGUMENTS..." DATA LIMIT DIRECTORY

An order is a case and its bytes. With "peak " before the case, the answer is the largest memory of
any rank, in MB, in place of a time. NumPy's first result is what the others must give.
"""

import re
import signal
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from array_workloads import LIBRARIES
from peer_rank import loop

name, *arguments = sys.argv[1].split()
library, data, limit = LIBRARIES[name](*arguments), Path(sys.argv[2]), int(sys.argv[3])
held: dict[tuple[str, int], list[Any]] = {}


def run(case: str, nbytes: int) -> tuple[float, tuple[Any, ...]]:
    if (case, nbytes) not in held:
        held.clear()
        paths = sorted(data.glob(f"{case} {nbytes} input *"))
        held[case, nbytes] = [library.load(case, str(path)) for path in paths]
    function = library.cases()[case]
    library.gather(None)
    signal.alarm(limit)  # It ends the process, wherever that is.
    began = time.perf_counter()
    result = function(*held[case, nbytes])
    results = library.finish(tuple(result) if isinstance(result, tuple) else (result,))
    seconds = time.perf_counter() - began
    signal.alarm(0)
    return max(library.gather(seconds)), results


def is_right(case: str, nbytes: int, results: tuple[Any, ...]) -> bool:
    # The sign of each column of Q is free, with that of R's row.
    signs = np.sign(library.whole(results[1]).diagonal()) if case == "qr" else None
    verdicts, elements = [], 0
    for place, result in enumerate(results):
        path = data / f"{case} {nbytes} result {place}.npy"
        for where, values in library.blocks(result):
            if signs is not None:
                full = np.broadcast_to([signs, signs[:, None]][place], result.shape)
                values = values * full[where]
            if name == "numpy":
                np.save(path, values)
            expected = np.load(path, "r")[where]
            verdicts.append(values.size == expected.size and are_close(values, expected))
            elements += values.size
    total = sum(np.load(path, "r").size for path in data.glob(f"{case} {nbytes} result *"))
    return all(library.gather(all(verdicts))) and sum(library.gather(elements)) >= total


def are_close(values: np.ndarray, expected: np.ndarray) -> bool:
    pairs = zip(
        *(np.array_split(np.atleast_1d(each), 256) for each in (values, expected)), strict=True
    )
    return all(np.allclose(*pair, rtol=1e-9, atol=1e-9) for pair in pairs)


def resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def measure(order: str, nbytes: int) -> tuple[float, bool]:
    if order.startswith("peak "):
        import scipy.fft  # What a first call imports is no part of its memory.
        import scipy.linalg  # noqa: F401

        before = resident("VmRSS")
        run(order.removeprefix("peak "), nbytes)
        return max(library.gather(resident("VmHWM") - before)) / 1e6, True
    is_first = (order, nbytes) not in held
    seconds, results = run(order, nbytes)
    return seconds, not is_first or is_right(order, nbytes, results)


if __name__ == "__main__":
    loop["serve"](measure, library.rank, sys.argv[4])
