"""A 3-D Fourier transform by redistribution, checked against NumPy's.

    rankmesh run -n 4 examples/fft.py --shape 96 80 60

The ranks form a 2-D mesh, so each holds a pencil: one axis of the array whole, and a part of the
other two. Each pass transforms the whole axis, and then turns the pencils. `ra.fft.fftn` does this
for you; the example shows how to write such a function for work of your own along whole axes.
"""

import argparse
import sys

import numpy as np

import rankmesh as rm
import rankmesh.array as ra

TOLERANCE = 1e-12
# For each axis in turn, the split that leaves it whole. Each turn changes one mesh axis only.
PENCILS = {2: {"p": 0, "q": 1}, 1: {"p": 0, "q": 2}, 0: {"p": 1, "q": 2}}


def fftn(a: ra.ShardedArray) -> ra.ShardedArray:
    """`a` lies over a mesh with the axes p and q."""
    a = a.astype(np.complex128, copy=False)
    for axis, split in PENCILS.items():
        a = a.redistribute(split)
        np.fft.fft(a.local, axis=axis, out=a.local)
    return a


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--shape", type=int, nargs=3, default=[96, 80, 60])
    shape = parser.parse_args().shape
    if min(shape) < 1:
        parser.error("each extent of --shape must be at least 1")

    comm = rm.world()
    p, q = rm.balanced_dims(comm.size, 2)
    a = ra.random.default_rng(0).standard_normal(shape, over=comm.mesh(p=p, q=q), split=PENCILS[2])
    x, *spectra = (each.gather(root=0) for each in (a, fftn(a), ra.fft.fftn(a)))
    if x is not None:
        expected = np.fft.fftn(x)
        error = abs(np.array(spectra) - expected).max() / abs(expected).max()
        print(f"{x.shape} on a {p} x {q} mesh: differs from np.fft.fftn by {error:.1e}")
        if not error < TOLERANCE:
            sys.exit("That is more than rounding.")


if __name__ == "__main__":
    main()
