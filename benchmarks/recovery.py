"""The time from killing a rank until every survivor has finished a collective without it."""

import os
import signal
import statistics
import tempfile
import time
from pathlib import Path

import click
import numpy as np

import rankmesh as rm


def recover_once(comm: rm.Communicator, victim: int, directory: str, how: str) -> float:
    """The victim notes the time, on the clock that all processes of a host share."""
    x, note = np.ones(1000), Path(directory, "killed")
    if not comm.replaced:
        for _ in range(20):
            comm.all_reduce(x)
        comm.agree(True)
        if comm.rank == victim:
            time.sleep(
                0.05 + victim / 100
            )  # So that the others are asleep, which is the worst case.
            note.write_text(str(time.monotonic()))
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            comm.all_reduce(x)
        except rm.PeerError:
            comm = getattr(comm, how)()
    comm.all_reduce(x)
    seconds = time.monotonic() - float(note.read_text())
    return float(comm.all_reduce(seconds, "max"))


def time_agree(comm: rm.Communicator) -> float:
    comm.agree(True)
    start = time.perf_counter()
    for _ in range(2000):
        comm.agree(True)
    return (time.perf_counter() - start) / 2000


@click.command(help=__doc__)
@click.option("--ranks", type=click.IntRange(2), default=8, show_default=True)
@click.option("--rounds", type=click.IntRange(1), default=16, show_default=True)
def main(ranks: int, rounds: int) -> None:
    for how, policy in (("shrink", "continue"), ("repair", "replace")):
        times = []
        for turn in range(rounds):
            with tempfile.TemporaryDirectory() as directory:
                arguments = turn % ranks, directory, how
                results = rm.launch(recover_once, ranks, args=arguments, on_failure=policy)
            times.append(1e3 * results[(turn + 1) % ranks])
        print(
            f"{how}: {statistics.median(times):.0f} ms at the median, {max(times):.0f} ms at most"
        )
    print(f"agree on 2 ranks: {1e6 * rm.launch(time_agree, 2)[0]:.0f} us")


if __name__ == "__main__":
    main()
