import re
from itertools import accumulate

import numpy as np
import pytest

import rankmesh as rm
from examples import pipeline


def loss_of(weights, x, targets):
    for weight in weights:
        x = x + np.tanh(x @ weight)
    return np.sum((x - targets) ** 2) / (2 * len(x))


def gradients_of(weights, x, targets):
    """By the complex step, which is exact to rounding and shares nothing with backpropagation."""
    grads = np.empty_like(weights)
    for index in np.ndindex(weights.shape):
        nudged = weights.astype(complex)
        nudged[index] += 1e-30j
        grads[index] = loss_of(nudged, x, targets).imag / 1e-30
    return grads


@pytest.mark.ranks(1, 2, 4)
@pytest.mark.parametrize(
    ("layers", "microbatches"),
    [(7, 5), (7, 2), (3, 16)],
    ids=["uneven", "never full", "empty stage and microbatches"],
)
def test_loss_and_gradients_are_those_of_one_process(comm, layers, microbatches):
    rng = np.random.default_rng(0)
    weights, (inputs, targets) = rng.normal(0, 0.5, (layers, 4, 4)), rng.normal(size=(2, 13, 4))
    mine = rm.partition(layers, comm.size)[comm.rank]

    loss, grads = pipeline.pipeline_step(comm, list(weights[mine]), inputs, targets, microbatches)

    assert loss == pytest.approx(loss_of(weights, inputs, targets), rel=1e-12)
    for grad, expected in zip(grads, gradients_of(weights, inputs, targets)[mine], strict=True):
        np.testing.assert_allclose(grad, expected, rtol=0, atol=1e-11)


def test_the_schedule_alternates_and_bounds_what_a_stage_holds():
    orders = ["".join(d for d, _ in pipeline.schedule(stage, 3, 5)) for stage in range(3)]
    assert orders == ["FFFBFBFBBB", "FFBFBFBFBB", "FBFBFBFBFB"]
    for stage in range(4):
        held = accumulate(1 if d == "F" else -1 for d, _ in pipeline.schedule(stage, 4, 100))
        assert max(held) == 4 - stage


@pytest.mark.exhaustive
def test_the_script_learns_the_same_on_any_number_of_stages(run_example):
    runs = [run_example("pipeline.py", ranks) for ranks in (1, 4)]
    assert [run.returncode for run in runs] == [0, 0], [run.stderr for run in runs]
    alone, staged = ([float(x) for x in re.findall(r"loss (.+)", run.stdout)] for run in runs)
    assert staged == pytest.approx(alone, abs=1e-9)
    assert staged[-1] < staged[0] / 4
