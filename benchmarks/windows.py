"""Times one-sided calls on 2 ranks: `comm.window`, and one mpi4py script on each library."""

import argparse
import json
import statistics
import subprocess
from collections import defaultdict

from libraries import HERE, LIBRARIES, loopback_only

MPIS = ["openmpi", "mpich", "intelmpi"]
OURS = {"rankmesh": "`comm.window`", "adapter": "`MPI.Win`"}
SECONDS = 120


def run_rounds(rounds: int) -> dict[str, dict[str, dict[str, list[float]]]]:
    """Seconds by the kind of window, the case and the library. The libraries take turns."""
    times: dict = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    prefix = [*loopback_only(), "timeout", str(SECONDS)]
    for _ in range(rounds):
        for name in [*OURS, *MPIS]:
            library = LIBRARIES[name]
            command = library.command(2, HERE / "windows_rank.py", library.interface)
            job = subprocess.run([*prefix, *command], check=True, stdout=subprocess.PIPE)
            for flavor, cases in json.loads(job.stdout.splitlines()[-1]).items():
                for case, seconds in cases.items():
                    times[flavor][case][name].append(seconds)
    return times


def show(micros: float) -> str:
    return f"{micros:,.{2 if micros < 10 else 0}f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--best", action="store_true", help="the best round, not the median one")
    args = parser.parse_args()
    for name in MPIS:
        LIBRARIES[name].install()
    summary = min if args.best else statistics.median
    for flavor, cases in run_rounds(args.rounds).items():
        ours = [name for name in OURS if name in cases["fence"]]
        titles = [*(LIBRARIES[name].title for name in MPIS), *map(OURS.get, ours)]
        print(f"\n| `{flavor}`, microseconds | {' | '.join(titles)} | Best MPI / `MPI.Win` |")
        print("|---|" + "--:|" * (len(titles) + 1))
        for case, times in cases.items():
            micros = {name: 1e6 * summary(times[name]) for name in times}
            ratio = min(micros[name] for name in MPIS) / micros["adapter"]
            cells = (show(micros[name]) if name in micros else "" for name in [*MPIS, *ours])
            print(f"| {case} | {' | '.join(cells)} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
