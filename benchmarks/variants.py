"""What the grid leaves out: other arrays, and a job's start. This is `make bench-variants`."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import loopback
from libraries import HERE, LIBRARIES

ROUNDS = 21
BARRIERS = {
    "rankmesh": "import rankmesh; rankmesh.world().barrier()",
    "mpi": "from mpi4py import MPI; MPI.COMM_WORLD.Barrier()",
}
STARTERS = [library for library in LIBRARIES.values() if library.interface in BARRIERS]
PRELUDES = {"Milliseconds": "", "With `import numpy`": "import numpy; "}


def time_starts(directory: Path) -> None:
    commands = {}
    for library in STARTERS:
        for index, (column, prelude) in enumerate(PRELUDES.items()):
            script = directory / f"{library.interface}_{index}.py"
            script.write_text(prelude + BARRIERS[library.interface])
            commands[library, column] = library.command(2, script)
    times: dict[object, list[float]] = {case: [] for case in commands}
    for _ in range(ROUNDS):
        for case, command in commands.items():
            start = time.perf_counter()
            subprocess.run(command, check=True, stdin=subprocess.DEVNULL)
            times[case].append(time.perf_counter() - start)
    print(f"\n| Starting 2 ranks, one barrier, exit | {' | '.join(PRELUDES)} |\n|---|--:|--:|")
    for library in STARTERS:
        cells = (f"{1e3 * statistics.median(times[library, column]):.0f}" for column in PRELUDES)
        print(f"| {library.title} | {' | '.join(cells)} |")


if __name__ == "__main__":
    subprocess.run(LIBRARIES["rankmesh"].command(2, HERE / "variants_rank.py"), check=True)
    sys.stdout.flush()
    for library in STARTERS:
        library.install()
    loopback.enter()  # Once, since entering it for each job would count towards that job's start.
    with tempfile.TemporaryDirectory() as directory:
        time_starts(Path(directory))
