import re

import numpy as np
import pytest

jax = pytest.importorskip("jax")

from examples import train_jax as example  # noqa: E402

pytestmark = [pytest.mark.needs("jax"), pytest.mark.exhaustive, pytest.mark.timeout(300)]
jnp = jax.numpy


def serial_loss(weights, batch):
    """With no pieces, no scan, and one head at a time."""

    def normalize(x):
        return x / jnp.sqrt((x**2).mean(-1, keepdims=True) + 1e-6)

    x = weights["tokens"][batch[:, :-1]] + weights["places"]
    for qkv, output, up, down in zip(*map(weights.get, example.LAYER_SHAPES), strict=True):
        normal = normalize(x)
        for (query, key, value), back in zip(qkv, output, strict=True):
            scores = (normal @ query.T) @ (normal @ key.T).mT / np.sqrt(example.HEAD_WIDTH)
            shares = jnp.tril(jnp.exp(scores))
            x += shares / shares.sum(-1, keepdims=True) @ normal @ value.T @ back
        x += jax.nn.gelu(normalize(x) @ up.T) @ down
    logits = normalize(x) @ weights["head"].T
    right = (logits * jax.nn.one_hot(batch[:, 1:], example.VOCABULARY)).sum(-1)
    return (jax.nn.logsumexp(logits, -1) - right).mean()


@pytest.mark.ranks(1, 3, 4)
def test_loss_and_gradients_are_those_of_one_process(comm):
    with jax.enable_x64():
        whole, batch = example.initial_weights(), example.make_batch(0)
        expected, gradients = jax.jit(jax.value_and_grad(serial_loss))(whole, batch)
        for tp in [size for size in (1, 2, 3, 4) if comm.size % size == 0]:
            mesh = comm.mesh(dp=-1, tp=tp)
            step = jax.jit(jax.value_and_grad(example.batch_loss), static_argnums=2)
            loss, found = step(example.own_part(whole, mesh), batch, mesh)
            assert float(loss) == pytest.approx(float(expected), rel=1e-12), mesh
            for name, gradient in example.own_part(gradients, mesh).items():
                np.testing.assert_allclose(found[name], gradient, rtol=0, atol=1e-12, strict=True)


def test_the_script_learns_as_one_process_does(run_example):
    weights, expected = example.initial_weights(), []
    differentiate = jax.jit(jax.value_and_grad(serial_loss))
    for step in range(61):
        loss, gradients = differentiate(weights, example.make_batch(step))
        weights = {name: weights[name] - example.RATE * gradients[name] for name in weights}
        expected.append(float(loss))
    assert expected[-1] < expected[0] / 2

    run = run_example("train_jax.py", 4, "--tp", "2", "--steps", "61")
    assert run.returncode == 0, run.stderr
    losses = [float(x) for x in re.findall(r"loss (.+)", run.stdout)]
    assert losses == pytest.approx(expected[::20], abs=1e-3)
