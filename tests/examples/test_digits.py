import re

import numpy as np
import pytest

import rankmesh as rm
from examples import digits

pytestmark = pytest.mark.xdist_group("digits")


@pytest.fixture(scope="module")
def data():
    # The last batch has one row, which leaves some ranks of dp with none.
    images, labels = digits.load_data()
    return images[:151], labels[:151]


@pytest.fixture(scope="module")
def expected(data):
    """Losses and weights from scikit-learn's own training loop, begun at the same weights."""
    from sklearn.neural_network import MLPClassifier  # Here, so that only one worker imports it.

    network = MLPClassifier(
        [digits.HIDDEN],
        solver="sgd",
        learning_rate_init=digits.RATE,
        batch_size=digits.BATCH,
        momentum=0,
        alpha=0,
        shuffle=False,
    )
    network.partial_fit(*data, classes=range(10))  # It has no weights to replace until then.
    weights = digits.initial_weights()
    network.coefs_, network.intercepts_ = weights[::2], weights[1::2]
    return [network.partial_fit(*data).loss_ for _ in range(digits.EPOCHS)], weights


@pytest.mark.ranks(2, 4, 6)
def test_the_mesh_trains_as_scikit_learn_does(comm, data, expected):
    losses, weights = digits.train_on_mesh(comm.mesh(dp=-1, tp=2), *data)
    np.testing.assert_allclose(losses, expected[0], rtol=1e-10)
    for weight, wanted in zip(weights, expected[1], strict=True):
        np.testing.assert_allclose(weight, wanted, rtol=0, atol=1e-10)


@pytest.mark.exhaustive
def test_the_demo_agrees_with_one_process_and_learns(run_example):
    result = run_example("digits.py", 4)
    assert result.returncode == 0, result.stderr
    assert "dp=2 x tp=2" in result.stdout
    assert result.stdout.count("equal up to rounding") == 1
    assert float(re.search(r"held-out digits: (.+)%", result.stdout)[1]) > 95


@pytest.mark.parametrize("error", [1e-9, float("nan")])
def test_the_demo_fails_if_the_losses_differ(error):
    whole = digits.load_data()

    def spoiled(comm):
        digits.load_data = lambda: whole
        alone = digits.train_alone
        digits.train_alone = lambda *data: alone(*data) + error
        try:
            digits.main(comm)
        except SystemExit as failure:
            return failure.code

    assert rm.launch(spoiled, 2)[0].startswith("The losses differ")
