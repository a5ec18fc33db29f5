"""A ripple that passes through two slits, on a 2-D mesh of ranks.

    rankmesh run -n 4 examples/wave.py --size 512 --steps 600 --picture wave.png

Each rank steps its own block of the wave equation, after one update of its ghost cells. Any number
of ranks gives the same picture. Needs matplotlib.
"""

import argparse

import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import track

import rankmesh as rm
import rankmesh.array as ra

Array = NDArray[np.float64]

COURANT_SQUARED = 0.4  # The scheme is stable up to 0.5.


def advance(now: Array, before: Array, speed: Array) -> None:
    """Turns `before` into the next step. It and `now` have a margin of one cell."""
    middle = now[1:-1, 1:-1]
    curvature = now[:-2, 1:-1] + now[2:, 1:-1]
    curvature += now[1:-1, :-2]
    curvature += now[1:-1, 2:]
    curvature -= 4 * middle
    curvature *= speed
    curvature += middle
    curvature += middle
    np.subtract(curvature, before[1:-1, 1:-1], out=before[1:-1, 1:-1])


def ripple(y: Array, x: Array, size: int) -> Array:
    distance = np.hypot(y / size - 0.5, x / size - 0.25)
    return np.cos(160 * distance) * np.exp(-((distance / 0.07) ** 2))


def medium(y: Array, x: Array, size: int) -> Array:
    """Nothing moves in the wall."""
    in_slit = abs(abs(y / size - 0.5) - 0.06) < 0.012
    return np.where((abs(x / size - 0.42) < 0.008) & ~in_slit, 0, COURANT_SQUARED)


def simulate(comm: rm.Communicator, size: int, steps: int) -> ra.ShardedArray:
    rows, columns = rm.balanced_dims(comm.size, 2)
    mesh, split, shape = comm.mesh(y=rows, x=columns), {"y": 0, "x": 1}, (size, size)
    speed = ra.fromfunction(lambda y, x: medium(y, x, size), shape, over=mesh, split=split)
    now = ra.fromfunction(lambda y, x: ripple(y, x, size), shape, over=mesh, split=split, ghost=1)
    now[speed == 0] = 0
    before = now.copy()

    # A rank writes to a pipe, and would otherwise show no bar until the end.
    console = Console(stderr=True, force_terminal=True)
    for _ in track(range(steps), "Stepping", console=console, disable=comm.rank > 0):
        now.update_ghosts()
        advance(now.padded, before.padded, speed.local)
        now, before = before, now
    return now


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--size", type=int, default=512, help="cells along each side")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--picture", default="wave.png")
    options = parser.parse_args()
    if options.size < 1 or options.steps < 0:
        parser.error("--size must be at least 1, and --steps at least 0")

    comm = rm.world()
    height = simulate(comm, options.size, options.steps)
    limit, whole = 2 * height.std(), height.gather(root=0)
    if comm.rank == 0:
        from matplotlib.image import imsave

        imsave(options.picture, whole, cmap="RdBu_r", vmin=-limit, vmax=limit)
        print(f"Wrote {options.picture} after {options.steps} steps on {comm.size} ranks.")


if __name__ == "__main__":
    main()
