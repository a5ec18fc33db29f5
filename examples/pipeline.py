"""Train a deep network whose layers are spread over a pipeline, on the 1F1B schedule.

    rankmesh run -n 4 examples/pipeline.py

Each rank is a stage with some consecutive layers. A batch is cut into microbatches, whose
activations travel forward as messages and whose gradients travel back. Once the pipeline is full,
a stage alternates one forward pass with one backward pass. It therefore holds the activations of
at most as many microbatches as there are stages, however many the batch has.
"""

from collections import deque
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

import rankmesh as rm

Array = NDArray[np.float64]

LAYERS, WIDTH, BATCH, MICROBATCHES, STEPS, RATE = 8, 32, 256, 8, 100, 0.02


def schedule(stage: int, stages: int, microbatches: int) -> Iterator[tuple[str, int]]:
    """This stage's passes in order: "F" for forward or "B" for backward, and the microbatch."""
    # Enough to give every later stage something to do before the first gradient can come back.
    lead = stages - 1 - stage
    for tick in range(microbatches + lead):
        if tick < microbatches:
            yield "F", tick
        if tick >= lead:
            yield "B", tick - lead


def forward(weights: list[Array], x: Array) -> tuple[Array, list[tuple[Array, Array]]]:
    """The output of some residual layers, and what `backward` will need."""
    saved = []
    for weight in weights:
        update = np.tanh(x @ weight)
        saved.append((x, update))
        x = x + update
    return x, saved


def backward(
    weights: list[Array], saved: list[tuple[Array, Array]], d_x: Array, grads: list[Array]
) -> Array:
    """Adds to `grads`, and turns the gradient of the output into that of the input."""
    for weight, (x, update), grad in reversed(list(zip(weights, saved, grads, strict=True))):
        d_inner = d_x * (1 - update * update)
        grad += x.T @ d_inner
        d_x = d_x + d_inner @ weight.T
    return d_x


def pipeline_step(
    pp: rm.Communicator, weights: list[Array], inputs: Array, targets: Array, microbatches: int
) -> tuple[float, list[Array]]:
    """The mean over the batch of half the squared error, and its gradients for `weights`.

    Only the first stage reads `inputs`, and only the last reads `targets`.
    """
    # None at either end of the pipeline, and a message to None goes nowhere.
    previous, following = pp.shift()
    pieces = rm.partition(len(inputs), microbatches)
    loss, grads = 0.0, [np.zeros_like(weight) for weight in weights]
    in_flight: deque[tuple[Array, list[tuple[Array, Array]]]] = deque()
    sends = []  # Waited for at the end, so that a busy neighbour never holds this stage up.

    for direction, index in schedule(pp.rank, pp.size, microbatches):
        if direction == "F":
            x = inputs[pieces[index]] if previous is None else pp.recv(previous, tag=index)
            output, saved = forward(weights, x)
            sends.append(pp.isend(output, following, tag=index))
            in_flight.append((output, saved))
        else:
            output, saved = in_flight.popleft()
            if following is None:
                error = output - targets[pieces[index]]
                # Divided by the whole batch, so that uneven microbatches add up to its mean.
                loss += 0.5 * np.sum(error * error) / len(targets)
                d_output = error / len(targets)
            else:
                d_output = pp.recv(following, tag=index)
            sends.append(pp.isend(backward(weights, saved, d_output, grads), previous, tag=index))

    rm.wait_all(sends)
    return pp.broadcast(loss, root=pp.size - 1), grads


def main(comm: rm.Communicator) -> None:
    pp = comm.mesh(pp=-1)["pp"]
    shares = rm.partition(LAYERS, pp.size)
    # A seed per layer makes the network the same however it is cut.
    weights = [np.random.default_rng(n).normal(0, 0.05, (WIDTH, WIDTH)) for n in shares[pp.rank]]
    if pp.rank == 0:
        for stage, layers in enumerate(shares):
            passes = " ".join(f"{d}{index}" for d, index in schedule(stage, pp.size, MICROBATCHES))
            print(f"stage {stage}, layers {list(layers)}: {passes}")
        print()

    rng = np.random.default_rng(LAYERS)
    for step in range(STEPS + 1):
        inputs = rng.normal(size=(BATCH, WIDTH))
        targets = inputs + np.sin(inputs[:, ::-1])
        loss, grads = pipeline_step(pp, weights, inputs, targets, MICROBATCHES)
        for weight, grad in zip(weights, grads, strict=True):
            weight -= RATE * grad
        if pp.rank == 0 and step % 20 == 0:
            print(f"step {step:3}  loss {loss:.10f}")


if __name__ == "__main__":
    main(rm.world())
