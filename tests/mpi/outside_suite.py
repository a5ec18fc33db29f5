"""Runs mpi4py's own tests, unedited, on MPICH and on the adapter, and compares them case by case.

This is what `make mpi4py-suite` runs. A case passes only if it does on every rank.
"""

import argparse
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import unittest
from collections import Counter, defaultdict
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
RELEASE = "4.1.2"
SOURCE = ROOT / f"build/mpi4py-{RELEASE}"
CORE = """group comm comm_topo comm_inter p2p_buf p2p_obj p2p_buf_matched p2p_obj_matched cco_buf
cco_vec cco_obj msgzero cco_nb_buf cco_nb_vec cco_ngh_buf cco_ngh_obj cco_buf_inter cco_vec_inter
cco_obj_inter"""
SETS = {"core": CORE, "neighbouring": "request status op info pack attributes spawn"}
LEAST_SHARE = 0.95
SECONDS = 1800


class Recorder(unittest.TestResult):
    """Writes each case's outcome as it ends, so that a job that dies leaves what it had."""

    def __init__(self, file):
        super().__init__()
        self.file = file

    def startTest(self, test):
        self.failures, self.errors, self.skipped = [], [], []

    def stopTest(self, test):
        problems = [f"fails: {text.splitlines()[-1]}" for _, text in self.failures + self.errors]
        outcome = (problems + [f"skips: {why}" for _, why in self.skipped] + ["passes"])[0]
        print(json.dumps([test.id(), outcome]), file=self.file, flush=True)
        for _, text in (self.failures + self.errors)[:1]:
            print(f"{test.id()}\n{text}", file=sys.stderr)


def run_rank(directory, names):
    from mpi4py import MPI

    sys.path.insert(0, str(SOURCE / "test"))
    sys.modules.update(cupy=None, numba=None)  # As the suite's own runner does.
    with open(Path(directory, str(MPI.COMM_WORLD.rank)), "w") as file:
        unittest.defaultTestLoader.loadTestsFromNames(names).run(Recorder(file))


def download():
    if SOURCE.exists():
        return
    with tempfile.TemporaryDirectory() as directory:
        flags = ["--quiet", "--no-deps", "--no-binary", "mpi4py"]
        pip = [sys.executable, "-m", "pip", "download", *flags, "--dest", directory]
        subprocess.run([*pip, f"mpi4py=={RELEASE}"], check=True)
        with tarfile.open(Path(directory, f"{SOURCE.name}.tar.gz")) as archive:
            archive.extractall(SOURCE.parent, filter="data")


def outcomes(library, ranks, names):
    mpiexec = [
        Path(sys.executable).with_name("mpiexec"),
        "-hosts",
        "127.0.0.1",
        "-launcher",
        "fork",
    ]
    launcher = {
        "MPICH": [*mpiexec, "-n", ranks, sys.executable],
        "rankmesh": [sys.executable, "-m", "rankmesh", "run", "--mpi4py", "-n", ranks],
    }[library]
    # MPICH must not spin when the ranks outnumber the cores.
    throttle = "MPIR_CVAR_CH4_PROGRESS_THROTTLE"
    variables = os.environ | {throttle: "1", f"{throttle}_NO_PROGRESS_COUNT": "1"}
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, ROOT / "benchmarks/loopback.py", "timeout", SECONDS, *launcher]
        command += [__file__, "--rank", directory, *names]
        if code := subprocess.run(list(map(str, command)), env=variables).returncode:
            print(f"{library} at {ranks} ranks exited with code {code}", file=sys.stderr)
        seen = defaultdict(list)
        for path in Path(directory).iterdir():
            for case, outcome in map(json.loads, path.read_text().splitlines()):
                seen[case].append(outcome)
    return {
        case: min(each, key="passes".__eq__) if len(each) == ranks else "does not end"
        for case, each in seen.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-n", "--ranks", type=int, nargs="+", default=[1, 2, 3, 4])
    parser.add_argument("--files", nargs="+", help="such as p2p_buf; by default, both sets")
    args = parser.parse_args()
    download()
    sets = {"chosen": " ".join(args.files)} if args.files else SETS
    rows, remainders, is_enough = [], Counter(), True
    for title, files in sets.items():
        for ranks in args.ranks:
            names = [f"test_{name}" for name in files.split()]
            theirs, ours = (outcomes(library, ranks, names) for library in ("MPICH", "rankmesh"))
            due = [case for case, outcome in theirs.items() if outcome == "passes"]
            missed = [case for case in due if ours.get(case) != "passes"]
            for case in missed:
                file, _, method = case.split(".")
                remainders[f"{file}.{method} {ours.get(case, 'does not run')}"] += 1
            share = 1 - len(missed) / len(due) if due else 0
            is_enough &= title == "neighbouring" or share >= LEAST_SHARE
            cells = title, ranks, len(theirs), len(due), len(due) - len(missed), f"{share:.1%}"
            rows.append(f"| {' | '.join(map(str, cells))} |")
            print(rows[-1], file=sys.stderr)
    print("| Files | Ranks | Cases | Pass on MPICH | Of those, pass here | Share |")
    print("|---|--:|--:|--:|--:|--:|", *rows, "", sep="\n")
    for remainder, count in sorted(remainders.items()):
        print(f"{count:4} x {remainder}")
    sys.exit(0 if is_enough else f"under {LEAST_SHARE:.0%} of the cases pass")


if __name__ == "__main__":
    run_rank(sys.argv[2], sys.argv[3:]) if sys.argv[1:2] == ["--rank"] else main()
