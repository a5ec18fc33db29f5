"""Two liquids that separate, by the Cahn-Hilliard equation, with a checkpoint between two runs.

    rankmesh run -n 2 examples/phase_separation.py --steps 150
    rankmesh run -n 3 examples/phase_separation.py --steps 300 --resume

Each run saves a checkpoint and draws the mixture, its spectrum and a histogram. The second goes on
from the first, on other ranks, and ends as a single run of 300 steps would. Needs matplotlib.
"""

import argparse
from pathlib import Path

import numpy as np

import rankmesh as rm
import rankmesh.array as ra

NOISE = 0.1
PIXELS = 512  # At most so many along each side are gathered for the picture.


def wavenumbers(size: int) -> ra.ShardedArray:
    """Cut along the second axis, as `rfft2` leaves a spectrum."""
    down = ra.fft.fftfreq(size, split=None)[:, None]
    return 2 * np.pi * np.hypot(down, ra.fft.rfftfreq(size))


def advance(mixture: ra.ShardedArray, rng: ra.random.Generator, steps: int) -> ra.ShardedArray:
    """Steps of one unit of time. The stiff term is implicit, and one more keeps them stable."""
    k2 = wavenumbers(len(mixture)) ** 2
    mobility = k2 / (1 + k2 + k2**2)
    for _ in range(steps):
        potential = mixture * (mixture**2 - 1) + rng.normal(0, NOISE, mixture.shape)
        spectrum = ra.fft.rfft2(mixture)
        spectrum -= mobility * (ra.fft.rfft2(potential) + k2 * spectrum)
        mixture = ra.fft.irfft2(spectrum, mixture.shape)
    return mixture


def ring_spectrum(mixture: ra.ShardedArray) -> tuple[np.ndarray, np.ndarray]:
    """The wavenumbers of rings one mode wide, and the mean power in each."""
    size = len(mixture)
    power = abs(ra.fft.rfft2(mixture, norm="ortho")) ** 2
    k, edges = wavenumbers(size), 2 * np.pi / size * np.arange(0.5, size / 2)
    totals, counts = np.histogram(k, edges, weights=power)[0], np.histogram(k, edges)[0]
    return (edges[:-1] + edges[1:]) / 2, (totals / counts).gather()


def draw(mixture: ra.ShardedArray, step: int, path: Path) -> None:
    stride = -(-len(mixture) // PIXELS)
    pixels = mixture[::stride, ::stride].gather(root=0)
    k, power = ring_spectrum(mixture)
    counts, edges = (each.gather() for each in np.histogram(mixture, 60))
    if pixels is None:
        return
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 3.8), layout="constrained")
    field, spectrum, histogram = figure.subplots(1, 3)
    figure.colorbar(field.imshow(pixels, cmap="RdBu_r", vmin=-1, vmax=1), label="Concentration")
    field.set(title=f"After {step} steps", xticks=[], yticks=[])
    spectrum.loglog(k, power)
    spectrum.set(title="Spectrum", xlabel="Wavenumber (radians per cell)", ylabel="Mean power")
    histogram.stairs(counts, edges, fill=True)
    histogram.set(title="Histogram", xlabel="Concentration", ylabel="Cells")
    figure.savefig(path)
    wavelength = 2 * np.pi / k[power.argmax()]
    print(f"Wrote {path}. The spectrum peaks at a wavelength of {wavelength:.1f} cells.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--size", type=int, default=256, help="cells along each side of a new run")
    parser.add_argument("--steps", type=int, default=150, help="the step to end at")
    parser.add_argument("--resume", action="store_true", help="go on from the checkpoint")
    parser.add_argument("--checkpoint", type=Path, default="phase_separation.npz")
    parser.add_argument("--picture", type=Path, default="phase_separation.png")
    options = parser.parse_args()
    if options.size < 8 or options.steps < 0:
        parser.error("--size must be at least 8, and --steps at least 0")
    if options.resume and not options.checkpoint.exists():
        parser.error(f"there is no {options.checkpoint} to resume from")

    rng = ra.random.default_rng(0)
    if options.resume:
        with ra.load(options.checkpoint) as saved:
            mixture, first, rng.state = saved["mixture"], int(saved["step"]), saved["rng"]
    else:
        mixture, first = rng.normal(0, NOISE, (options.size, options.size)), 0
    last = max(first, options.steps)
    mixture = advance(mixture, rng, last - first)
    ra.savez(options.checkpoint, mixture=mixture, step=last, rng=rng.state)
    if (comm := rm.world()).rank == 0:
        print(f"Went from step {first} to {last} on {comm.size} ranks, into {options.checkpoint}.")
    draw(mixture, last, options.picture)


if __name__ == "__main__":
    main()
