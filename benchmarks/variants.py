"""What the grid leaves out: other arrays, and a job's start. This is `make bench-variants`."""

import statistics
import subprocess
import sys
import time

from libraries import HERE, LIBRARIES, Mpi, loopback_only

ROUNDS = 9
BARRIERS = {
    "rankmesh": "import rankmesh; rankmesh.world().barrier()",
    "mpi": "from mpi4py import MPI; MPI.COMM_WORLD.Barrier()",
    "mpi, with NumPy": "import numpy; from mpi4py import MPI; MPI.COMM_WORLD.Barrier()",
}


def time_starts() -> None:
    script, prefix = HERE.parent / "build/barrier.py", loopback_only()
    cases = [(LIBRARIES["rankmesh"], "rankmesh")]
    for library in LIBRARIES.values():
        if isinstance(library, Mpi):
            library.install()
            cases += [(library, "mpi"), (library, "mpi, with NumPy")]
    times: dict[object, list[float]] = {case: [] for case in cases}
    for _ in range(ROUNDS):
        for library, program in cases:
            script.write_text(BARRIERS[program])
            start = time.perf_counter()
            subprocess.run([*prefix, *library.command(2, script)], check=True)
            times[library, program].append(time.perf_counter() - start)
    print("\n| Starting 2 ranks, one barrier, exit | Milliseconds |\n|---|--:|")
    for library, program in cases:
        title = library.title + program.removeprefix(library.interface)
        print(f"| {title} | {1e3 * statistics.median(times[library, program]):.0f} |")


if __name__ == "__main__":
    subprocess.run(LIBRARIES["rankmesh"].command(2, HERE / "variants_rank.py"), check=True)
    sys.stdout.flush()
    time_starts()
