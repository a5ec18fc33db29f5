import numpy as np
import pytest

import rankmesh as rm
import rankmesh.array as ra
from examples import fft, wave


def test_the_wave_equals_one_stepped_whole():
    size, steps = 61, 40
    y, x = np.indices((size, size), float)
    speed = wave.medium(y, x, size)
    now = before = np.where(speed == 0, 0, wave.ripple(y, x, size))
    for _ in range(steps):
        padded = np.pad(now, 1)
        around = sum(np.roll(padded, step, axis) for step in (1, -1) for axis in (0, 1))
        now, before = 2 * now - before + speed * (around[1:-1, 1:-1] - 4 * now), now
    simulate = wave.simulate
    [actual, *_] = rm.launch(lambda comm: simulate(comm, size, steps).gather(), 4)
    assert abs(now).max() > 0.01
    np.testing.assert_allclose(actual, now, atol=1e-12)


@pytest.mark.exhaustive
def test_the_wave_draws_a_picture_and_a_bar(run_example, tmp_path):
    from matplotlib.image import imread

    path = tmp_path / "a wave.png"
    result = run_example("wave.py", 2, "--size", "64", "--steps", "30", "--picture", path)
    assert result.returncode == 0, result.stderr
    assert "100%" in result.stderr
    picture = imread(path)
    assert picture.shape[:2] == (64, 64)
    assert len(np.unique(picture.reshape(-1, 4), axis=0)) > 50


@pytest.mark.ranks(1, 3, 4)
def test_the_transform_equals_numpys(comm):
    x = np.random.default_rng(0).standard_normal((2, 7, 10))
    p, q = rm.balanced_dims(comm.size, 2)
    spectrum = fft.fftn(ra.shard(x, over=comm.mesh(p=p, q=q)))
    np.testing.assert_allclose(spectrum.gather(), np.fft.fftn(x), atol=1e-12)


@pytest.mark.exhaustive
def test_the_transform_as_a_script(run_example):
    result = run_example("fft.py", 2, "--shape", "9", "4", "6")
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("(9, 4, 6) on a 2 x 1 mesh")
