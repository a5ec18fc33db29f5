"""Times MPI.File on the adapter and on MPICH, with one mpi4py program.

    python benchmarks/files.py [-n RANKS] [--directory DIRECTORY]

A write opens a new file, sets the view, writes and closes. A read does the same on that file, and
checks what it got. Nothing is synced, so the figures are those of the page cache and not of a disk.
Each is the median, over all repeats of all launches, of the slowest rank's time.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

REPEATS = 5
RECORDS = 2000


def distributed(MPI, size, rank, shape, axis, cyclic=0):
    kinds, blocks = [MPI.DISTRIBUTE_NONE] * len(shape), [MPI.DISTRIBUTE_DFLT_DARG] * len(shape)
    grid = [1] * len(shape)
    kinds[axis], grid[axis] = MPI.DISTRIBUTE_CYCLIC if cyclic else MPI.DISTRIBUTE_BLOCK, size
    blocks[axis] = cyclic or blocks[axis]
    return MPI.DOUBLE.Create_darray(size, rank, shape, kinds, blocks, grid)


def slab(MPI, size, rank, shape, axis):
    counts, starts = list(shape), [0] * len(shape)
    starts[axis], end = (shape[axis] * each // size for each in (rank, rank + 1))
    counts[axis] = end - starts[axis]
    return MPI.DOUBLE.Create_subarray(shape, counts, starts)


def scattered(MPI, size, rank, length):
    owners = np.random.default_rng(0).integers(size, size=length)
    return MPI.DOUBLE.Create_indexed_block(1, np.flatnonzero(owners == rank).tolist())


CHECKPOINTS = {
    "2048 x 4096 by rows": (slab, (2048, 4096), 0),
    "2048 x 4096 by columns": (slab, (2048, 4096), 1),
    "256 x 256 x 128 along the last axis": (slab, (256, 256, 128), 2),
    "512 x 1024 x 16 along the last axis": (slab, (512, 1024, 16), 2),
    "2048 x 4096, columns dealt in fours": (distributed, (2048, 4096), 1, 4),
    "2048 x 1024, columns dealt singly": (distributed, (2048, 1024), 1, 1),
    "1,000,000 dealt at random": (scattered, 1_000_000),
    "64 x 64 by columns": (slab, (64, 64), 1),
}


def run_rank(directory):
    from mpi4py import MPI

    comm, path, seconds = MPI.COMM_WORLD, os.path.join(directory, "data"), {}

    def write_and_read(name, filetype, data, write, read):
        for _ in range(REPEATS):
            back = np.full_like(data, -1)
            for verb, amode, move, array in (
                ("write", MPI.MODE_WRONLY | MPI.MODE_CREATE, write, data),
                ("read", MPI.MODE_RDONLY, read, back),
            ):
                comm.Barrier()
                start = time.perf_counter()
                file = MPI.File.Open(comm, path, amode)
                file.Set_view(0, MPI.DOUBLE, filetype)
                move(file, array)
                file.Close()
                slowest = comm.allreduce(time.perf_counter() - start, MPI.MAX)
                seconds.setdefault(name, {}).setdefault(verb, []).append(slowest)
            assert np.array_equal(back, data), name
            if comm.rank == 0:
                os.unlink(path)

    def each_record(method):
        def move(file, array):
            for at, record in enumerate(array):
                method(file, (at * comm.size + comm.rank) * len(record), record)

        return move

    for name, (make, *arguments) in CHECKPOINTS.items():
        filetype = make(MPI, comm.size, comm.rank, *arguments).Commit()
        data = np.arange(filetype.size // 8) + comm.rank / comm.size
        write_and_read(name, filetype, data, MPI.File.Write_all, MPI.File.Read_all)
    data = np.arange(RECORDS * 8.0).reshape(RECORDS, 8) + comm.rank / comm.size
    methods = map(each_record, (MPI.File.Write_at, MPI.File.Read_at))
    write_and_read(f"{RECORDS:,} calls a rank of 8 each", MPI.DOUBLE, data, *methods)
    if comm.rank == 0:
        print(json.dumps(seconds))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("-n", "--ranks", default="2")
    parser.add_argument("--launches", type=int, default=3)
    parser.add_argument("--directory", help="on the file system to measure")
    args = parser.parse_args()
    mpiexec = [Path(sys.executable).with_name("mpiexec"), "-hosts", "127.0.0.1"]
    launchers = {
        "rankmesh": [sys.executable, "-m", "rankmesh", "run", "--mpi4py", "-n", args.ranks],
        "MPICH": [*mpiexec, "-launcher", "fork", "-n", args.ranks, sys.executable],
    }
    loopback, seconds = [sys.executable, Path(__file__).with_name("loopback.py")], {}
    for library, launcher in [*launchers.items()] * args.launches:
        with tempfile.TemporaryDirectory(dir=args.directory) as directory:
            output = subprocess.check_output([*loopback, *launcher, __file__, "--rank", directory])
        for name, verbs in json.loads(output).items():
            for verb, times in verbs.items():
                seconds.setdefault(name, {}).setdefault((verb, library), []).extend(times)
    columns = [(verb, library) for verb in ("write", "read") for library in launchers]
    print("| float64 |", " | ".join(f"{verb.title()}, {name}" for verb, name in columns), "|")
    print("|---|--:|--:|--:|--:|")
    for name, row in seconds.items():
        cells = (f"{statistics.median(row[column]) * 1e3:.1f}" for column in columns)
        print(f"| {name} |", " | ".join(cells), "|")


if __name__ == "__main__":
    run_rank(sys.argv[2]) if sys.argv[1:2] == ["--rank"] else main()
