"""Runs mpi4py's own tests, unedited, on MPICH and on the adapter, and compares them case by case.

This is what `make mpi4py-suite` runs. A case passes only if it does on every rank.
"""

import argparse
import json
import os
import runpy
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
# The files of each set, and the share of MPICH's passes that must pass here.
SETS = {
    "core": (CORE, 0.99),
    "neighbouring": ("request status op info pack attributes spawn", 0),
    "windows": ("win rma rma_nb", 0.95),
    "files": ("file io", 0.95),
    "utilities": ("util_dtlib util_pkl5 util_pool util_sync", 0.95),
    "futures": ("futures futures_shared", 0.95),
}
# One program, which has other cases under `python -m mpi4py.futures`, where only rank 0 runs it.
FUTURES, SHARED = "test_futures", "test_futures_shared"
KEPT = ROOT / f"build/mpi4py-{RELEASE}-on-mpich"
SECONDS = 1800


class Recorder(unittest.TestResult):
    """Writes each case's outcome as it ends, so that a job that dies leaves what it had."""

    def __init__(self, file, name):
        super().__init__()
        self.file, self.name = file, name

    def startTest(self, test):
        self.failures, self.errors, self.skipped = [], [], []

    def stopTest(self, test):
        problems = [f"fails: {text.splitlines()[-1]}" for _, text in self.failures + self.errors]
        outcome = (problems + [f"skips: {why}" for _, why in self.skipped] + ["passes"])[0]
        case = test.id().replace("__main__", self.name)
        print(json.dumps([case, outcome]), file=self.file, flush=True)
        for _, text in (self.failures + self.errors)[:1]:
            print(f"{case}\n{text}", file=sys.stderr)


def run_rank(directory, name):
    from mpi4py import MPI

    sys.modules.update(cupy=None, numba=None)  # As the suite's own runner does.
    with open(Path(directory, str(MPI.COMM_WORLD.rank)), "w") as file:

        def run(module):
            unittest.defaultTestLoader.loadTestsFromName(module).run(Recorder(file, name))

        if name in (FUTURES, SHARED):  # Workers must import it as the main module.
            unittest.main = lambda: run("__main__")
            runpy.run_path(str(SOURCE / f"demo/futures/{FUTURES}.py"), run_name="__main__")
        else:
            run(name)


def download():
    if SOURCE.exists():
        return
    with tempfile.TemporaryDirectory() as directory:
        flags = ["--quiet", "--no-deps", "--no-binary", "mpi4py"]
        pip = [sys.executable, "-m", "pip", "download", *flags, "--dest", directory]
        subprocess.run([*pip, f"mpi4py=={RELEASE}"], check=True)
        with tarfile.open(Path(directory, f"{SOURCE.name}.tar.gz")) as archive:
            archive.extractall(SOURCE.parent, filter="data")


def outcomes(library, ranks, name):
    """Of one file, and whether its job ended well."""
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
    variables["PYTHONPATH"] = str(SOURCE / "test")  # Spawned workers import the tests too.
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, ROOT / "benchmarks/loopback.py", "timeout", SECONDS, *launcher]
        command += ["-m", "mpi4py.futures"] * (name == SHARED)
        command += [__file__, "--rank", directory, name]
        if code := subprocess.run(list(map(str, command)), env=variables).returncode:
            print(f"{name} on {library} at {ranks} ranks exited with code {code}", file=sys.stderr)
        seen = defaultdict(list)
        for path in Path(directory).iterdir():
            for case, outcome in map(json.loads, path.read_text().splitlines()):
                seen[case].append(outcome)
    runners = 1 if name == SHARED else ranks
    return {
        case: min(each, key="passes".__eq__) if len(each) == runners else "does not end"
        for case, each in seen.items()
    }, code == 0


def outcomes_on_mpich(ranks, name, again):
    """Those of a job that died are not kept, since they would lower the bar for good."""
    path = KEPT / f"{name}-{ranks}.json"
    if path.exists() and not again:
        return json.loads(path.read_text())
    seen, is_whole = outcomes("MPICH", ranks, name)
    if is_whole:
        KEPT.mkdir(exist_ok=True)
        path.write_text(json.dumps(seen))
    return seen


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    ranks = "by default 2 and 3, and for futures also 1, where its pools spawn"
    parser.add_argument("-n", "--ranks", type=int, nargs="+", help=ranks)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--sets", nargs="+", choices=SETS, default=SETS, help="by default, all")
    choice.add_argument("--files", nargs="+", help="such as p2p_buf")
    parser.add_argument("--again", action="store_true", help="do not reuse MPICH's outcomes")
    return parser.parse_args()


def main():
    args = parse_arguments()
    download()
    sets = {title: SETS[title] for title in args.sets}
    if args.files:
        sets = {name: (name, 0.95) for name in args.files}
    rows, remainders, shortfalls = [], Counter(), []
    for title, (files, least_share) in sets.items():
        for ranks in args.ranks or ([1, 2, 3] if title == "futures" else [2, 3]):
            theirs, ours = {}, {}
            for name in (f"test_{name}" for name in files.split()):
                theirs |= outcomes_on_mpich(ranks, name, args.again)
                seen, is_whole = outcomes("rankmesh", ranks, name)
                ours |= seen
                if not is_whole:
                    shortfalls.append(f"{name} at {ranks} ranks: the job failed")
            due = [case for case, outcome in theirs.items() if outcome == "passes"]
            missed = [case for case in due if ours.get(case) != "passes"]
            for case in missed:
                file, _, method = case.split(".")
                remainders[f"{file}.{method} {ours.get(case, 'does not run')}"] += 1
            share = 1 - len(missed) / len(due) if due else 0
            if share < least_share:
                shortfalls.append(f"{title} at {ranks} ranks: under {least_share:.0%} pass")
            cells = title, ranks, len(theirs), len(due), len(due) - len(missed), f"{share:.1%}"
            rows.append(f"| {' | '.join(map(str, cells))} |")
            print(rows[-1], file=sys.stderr)
    print("| Files | Ranks | Cases | Pass on MPICH | Of those, pass here | Share |")
    print("|---|--:|--:|--:|--:|--:|", *rows, "", sep="\n")
    for remainder, count in sorted(remainders.items()):
        print(f"{count:4} x {remainder}")
    sys.exit("\n".join(shortfalls) or 0)


if __name__ == "__main__":
    run_rank(*sys.argv[2:]) if sys.argv[1:2] == ["--rank"] else main()
