import contextlib
import io
import sys
from pathlib import Path

import numpy as np
import pytest

import rankmesh as rm
import rankmesh.array as ra
from examples import phase_separation

SIZE, STEPS = 45, 60


def run_main(comm, arguments):
    """Only a resumed run draws, since matplotlib is slow to import."""
    sys.argv[1:] = arguments
    if "--resume" not in arguments:
        phase_separation.draw = lambda *arguments: None
    with contextlib.redirect_stdout(io.StringIO()) as output:
        phase_separation.main()
    return output.getvalue()


@pytest.mark.parametrize("as_script", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_a_restart_on_other_ranks_equals_one_run_in_numpy(run_example, tmp_path, as_script):
    from PIL import Image

    def noises(comm):
        rng = ra.random.default_rng(0)
        return rng.normal(0, 0.1, (SIZE, SIZE)).gather(), [
            rng.normal(0, 0.1, (SIZE, SIZE)).gather() for _ in range(STEPS)
        ]

    [(mixture, kicks)] = rm.launch(noises, 1)
    k = 2 * np.pi * np.hypot(*np.meshgrid(*[np.fft.fftfreq(SIZE)] * 2))
    for kick in kicks:
        known = (1 + k**2) * np.fft.fft2(mixture) - k**2 * np.fft.fft2(mixture**3 - mixture + kick)
        mixture = np.fft.ifft2(known / (1 + k**2 + k**4)).real

    checkpoint, picture = tmp_path / "a run.npz", tmp_path / "a run.png"
    files = "--checkpoint", checkpoint, "--picture", picture
    for ranks, options in [(2, f"--size {SIZE} --steps 25"), (3, f"--resume --steps {STEPS}")]:
        arguments = [*options.split(), *map(str, files)]
        if as_script:
            result = run_example("phase_separation.py", ranks, *arguments)
            assert result.returncode == 0, result.stderr
        output = result.stdout if as_script else rm.launch(run_main, ranks, args=[arguments])[0]
    assert f"from step 25 to {STEPS} on 3 ranks" in output
    with np.load(checkpoint) as saved:
        np.testing.assert_allclose(saved["mixture"], mixture, atol=1e-9)
    assert (abs(mixture) > 0.5).mean() > 0.5  # The liquids have separated.
    rings, power = np.rint(k * SIZE / (2 * np.pi)), abs(np.fft.fft2(mixture)) ** 2
    peak = max(range(1, SIZE // 2), key=lambda ring: power[rings == ring].mean())
    assert f"a wavelength of {SIZE / peak:.1f} cells" in output
    assert len(np.unique(np.array(Image.open(picture))[::3, ::3, 0])) > 50
    assert ".local" not in Path(phase_separation.__file__).read_text()
