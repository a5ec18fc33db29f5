"""Microseconds that mpi4py.futures takes for one task, on the adapter and on MPICH.

    python benchmarks/pool_round_trip.py

The jobs take turns, and each figure is the median of their medians.
"""

import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

TURNS = 5
MPIEXEC = [Path(sys.executable).with_name("mpiexec"), "-hosts", "127.0.0.1", "-launcher", "fork"]
LAUNCHERS = {
    "MPICH": [*MPIEXEC, "-n", "2", sys.executable],
    "Adapter": [sys.executable, "-m", "rankmesh", "run", "--mpi4py", "-n", "2"],
}


def median_time(call, repeats):
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return statistics.median(times) * 1e6


def measure():
    import numpy as np
    from mpi4py.futures import MPIPoolExecutor

    x = np.ones(2**17)
    with MPIPoolExecutor() as pool:
        times = {
            "A number": median_time(lambda: pool.submit(abs, 1).result(), 300),
            "1 MiB each way": median_time(lambda: pool.submit(np.asarray, x).result(), 5),
            "Each of 200 in a `map`": median_time(lambda: [*pool.map(abs, range(200))], 3) / 200,
        }
    print(json.dumps(times))


def main():
    runs = {name: [] for name in LAUNCHERS}
    for _ in range(TURNS):
        for name, launcher in LAUNCHERS.items():
            command = [sys.executable, Path(__file__).with_name("loopback.py"), *launcher]
            command += ["-m", "mpi4py.futures", __file__, "--measure"]
            runs[name].append(json.loads(subprocess.check_output(command, timeout=120)))
    print(f"| Task | {' | '.join(runs)} |\n|---|--:|--:|")
    for task in runs["MPICH"][0]:
        cells = (f"{statistics.median(run[task] for run in each):,.0f}" for each in runs.values())
        print(f"| {task} | {' | '.join(cells)} |")


if __name__ == "__main__":
    measure() if sys.argv[1:] == ["--measure"] else main()
