"""Train a small transformer under `jax.jit`, with sharded weights and tensor parallelism.

    rankmesh run -n 4 examples/train_jax.py --tp 2

A whole step, collectives included, is one compiled function. Only the forward pass is written, with
`rankmesh.autograd`. The losses are the same on any mesh, up to rounding, and no size has to divide
by the number of ranks.

dp: each rank has some of the batch, and keeps a slice of every weight, as in FSDP. A weight is
    gathered where it is used, and the backward of that leaves each rank its slice's gradient.
tp: each rank has some attention heads, and some of the hidden units.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np

import rankmesh as rm
from rankmesh import autograd as ag

VOCABULARY, LENGTH, WIDTH, LAYERS, HEADS, HEAD_WIDTH, HIDDEN = 11, 8, 17, 3, 3, 6, 35
BATCH, RATE = 13, 0.3

# Every weight's last axis is cut along dp. Those of the layers have their second cut along tp.
SHAPES = {"tokens": (VOCABULARY, WIDTH), "places": (LENGTH, WIDTH), "head": (VOCABULARY, WIDTH)}
LAYER_SHAPES = {
    "qkv": (LAYERS, HEADS, 3, HEAD_WIDTH, WIDTH),
    "output": (LAYERS, HEADS, HEAD_WIDTH, WIDTH),
    "up": (LAYERS, HIDDEN, WIDTH),
    "down": (LAYERS, HIDDEN, WIDTH),
}

Weights = dict[str, jax.Array]


def initial_weights() -> Weights:
    """The whole model, which a large one would read in pieces from a checkpoint."""
    rng = np.random.default_rng(0)
    shapes = SHAPES | LAYER_SHAPES
    return {name: jnp.asarray(rng.normal(0, 0.2, shape)) for name, shape in shapes.items()}


def own_part(weights: Weights, mesh: rm.Mesh) -> Weights:
    return {
        name: ag.split(ag.split(x, mesh["tp"], 1) if name in LAYER_SHAPES else x, mesh["dp"], -1)
        for name, x in weights.items()
    }


def normalize(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)


def batch_loss(weights: Weights, batch: jax.Array, mesh: rm.Mesh) -> jax.Array:
    """The mean loss over the whole batch, the same on every rank."""
    dp, tp = mesh["dp"], mesh["tp"]
    widths = [len(piece) for piece in rm.partition(WIDTH, dp.size)]

    def whole(weight: jax.Array) -> jax.Array:
        return ag.all_gather(weight, dp, -1, counts=widths)

    def layer(x: jax.Array, slices: Weights) -> tuple[jax.Array, None]:
        qkv, output, up, down = (whole(slices[name]) for name in LAYER_SHAPES)
        queries, keys, values = jnp.einsum("btw,hndw->nbhtd", ag.replicate(normalize(x), tp), qkv)
        future = jnp.triu(jnp.full((LENGTH, LENGTH), -jnp.inf), 1)
        mixed = jax.nn.softmax(queries @ keys.mT / HEAD_WIDTH**0.5 + future) @ values
        x += ag.all_reduce(jnp.einsum("bhtd,hdw->btw", mixed, output), tp, replicated=True)
        hidden = jax.nn.gelu(ag.replicate(normalize(x), tp) @ up.T)
        return x + ag.all_reduce(hidden @ down, tp, replicated=True), None

    text = ag.split(batch, dp)
    x = whole(weights["tokens"])[text[:, :-1]] + whole(weights["places"])
    x, _ = jax.lax.scan(jax.checkpoint(layer), x, {name: weights[name] for name in LAYER_SHAPES})
    scores = jax.nn.log_softmax(normalize(x) @ whole(weights["head"]).T)
    loss = -jnp.take_along_axis(scores, text[:, 1:, None], -1).sum() / batch[:, 1:].size
    return ag.all_reduce(loss, dp, replicated=True)


def make_batch(step: int) -> jax.Array:
    """Sequences that count up from a random start by a random stride."""
    start, stride = np.random.default_rng(step).integers(VOCABULARY, size=(2, BATCH, 1))
    return jnp.asarray((start + (1 + stride % 3) * np.arange(LENGTH + 1)) % VOCABULARY)


def train(mesh: rm.Mesh, steps: int) -> list[float]:
    @jax.jit
    def descend(weights: Weights, batch: jax.Array) -> tuple[Weights, jax.Array]:
        loss, gradients = jax.value_and_grad(batch_loss)(weights, batch, mesh)
        return {name: weights[name] - RATE * gradients[name] for name in weights}, loss

    weights, losses = own_part(initial_weights(), mesh), []
    for step in range(steps):
        weights, loss = descend(weights, make_batch(step))
        losses.append(float(loss))
    return losses


def main(comm: rm.Communicator) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tp", type=int, default=1, help="ranks along this axis")
    parser.add_argument("--steps", type=int, default=201)
    options = parser.parse_args()
    losses = train(comm.mesh(dp=-1, tp=options.tp), options.steps)
    if comm.rank == 0:
        for step in range(0, options.steps, 20):
            print(f"step {step:3}  loss {losses[step]:.4f}")


if __name__ == "__main__":
    main(rm.world())
