"""Train a small network on handwritten digits, with data and tensor parallelism at once.

    rankmesh run -n 4 examples/digits.py

The ranks form a mesh of dp x tp, with tp=2, so any even number of them works. Ranks along tp hold
different hidden units, and ranks along dp see different rows of each batch. Rank 0 then trains the
same network alone, and the run fails unless the two sets of losses are equal up to rounding.

Needs scikit-learn, for the data.
"""

import sys
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

import rankmesh as rm

Array = NDArray[np.float64]
Labels = NDArray[np.int64]

HIDDEN, EPOCHS, BATCH, RATE = 128, 20, 50, 0.3
HELD_OUT = 297
TOLERANCE = 1e-12  # The mesh adds the same float64 terms in another order.


def load_data() -> tuple[Array, Labels]:
    # Imported here because it is slow to import, and only one rank needs it.
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(images))
    return images[order] / 16, labels[order]


def initial_weights() -> list[Array]:
    rng = np.random.default_rng(1)
    w1, w2 = rng.normal(0, 0.1, (64, HIDDEN)), rng.normal(0, 0.1, (HIDDEN, 10))
    return [w1, np.zeros(HIDDEN), w2, np.zeros(10)]


def batches(images: Array, labels: Labels) -> Iterator[tuple[Array, Labels]]:
    for start in range(0, len(images), BATCH):
        yield images[start : start + BATCH], labels[start : start + BATCH]


def backward(
    x: Array, y: Labels, hidden: Array, logits: Array, w2: Array
) -> tuple[float, list[Array]]:
    """The cross-entropy summed over the rows, and its gradient for each weight."""
    shifted = logits - logits.max(axis=1, keepdims=True)
    log_p = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    d_logits = np.exp(log_p) - np.eye(10)[y]
    d_hidden = (d_logits @ w2.T) * (hidden > 0)
    grads = [x.T @ d_hidden, d_hidden.sum(axis=0), hidden.T @ d_logits, d_logits.sum(axis=0)]
    return -log_p[np.arange(len(y)), y].sum(), grads


def train_alone(images: Array, labels: Labels) -> Array:
    """Each epoch's mean loss, with no communication at all."""
    w1, b1, w2, b2 = weights = initial_weights()
    losses = np.zeros(EPOCHS)
    for epoch in range(EPOCHS):
        for x, y in batches(images, labels):
            hidden = np.maximum(x @ w1 + b1, 0)
            loss, grads = backward(x, y, hidden, hidden @ w2 + b2, w2)
            losses[epoch] += loss
            for weight, grad in zip(weights, grads, strict=True):
                weight -= RATE / len(x) * grad
    return losses / len(images)


def train_on_mesh(mesh: rm.Mesh, images: Array, labels: Labels) -> tuple[Array, list[Array]]:
    """Each epoch's mean loss, and the trained weights put back together."""
    dp, tp = mesh["dp"], mesh["tp"]
    # Cutting w1 by columns and w2 by rows keeps each hidden unit on one rank, so that tp needs
    # one all_reduce on the way forward and none on the way back.
    units = rm.partition(HIDDEN, tp.size)[tp.rank]
    w1, b1, w2, b2 = initial_weights()
    w1, b1, w2, b2 = weights = [w1[:, units], b1[units], w2[units], b2]

    losses = np.zeros(EPOCHS)
    for epoch in range(EPOCHS):
        for batch_x, batch_y in batches(images, labels):
            rows = rm.partition(len(batch_x), dp.size)[dp.rank]
            x, y = batch_x[rows], batch_y[rows]
            hidden = np.maximum(x @ w1 + b1, 0)
            loss, grads = backward(x, y, hidden, tp.all_reduce(hidden @ w2) + b2, w2)
            losses[epoch] += loss
            # A sum over the whole batch, since a mean of means is wrong when shares are uneven.
            for weight, grad in zip(weights, grads, strict=True):
                weight -= RATE / len(batch_x) * dp.all_reduce(grad)

    whole = [tp.all_gather(w1, axis=1), tp.all_gather(b1), tp.all_gather(w2), b2]
    return dp.all_reduce(losses) / len(images), whole


def main(comm: rm.Communicator) -> None:
    mesh = comm.mesh(dp=-1, tp=2)
    images, labels = comm.broadcast_object(load_data() if comm.rank == 0 else None)
    training = images[HELD_OUT:], labels[HELD_OUT:]
    losses, (w1, b1, w2, b2) = train_on_mesh(mesh, *training)
    if comm.rank != 0:
        return

    expected = train_alone(*training)
    gaps = np.abs(losses - expected)
    title = f"dp={mesh['dp'].size} x tp={mesh['tp'].size}"
    print(f"Training loss on {len(images) - HELD_OUT} digits\n")
    print(f"epoch  {title:>14}  {'one process':>14}  difference")
    for epoch in [0, *range(3, EPOCHS, 4)]:
        print(f"{epoch + 1:5}  {losses[epoch]:.12f}  {expected[epoch]:.12f}  {gaps[epoch]:10.1e}")
    if not gaps.max() <= TOLERANCE:  # Written this way round so that NaN fails too.
        sys.exit(f"The losses differ by {gaps.max():.1e}; rounding explains {TOLERANCE:.0e}.")
    print(f"\nAll {EPOCHS} epochs are equal up to rounding (largest difference {gaps.max():.1e}).")

    guesses = (np.maximum(images[:HELD_OUT] @ w1 + b1, 0) @ w2 + b2).argmax(axis=1)
    print(f"Accuracy on {HELD_OUT} held-out digits: {np.mean(guesses == labels[:HELD_OUT]):.1%}")


if __name__ == "__main__":
    main(rm.world())
