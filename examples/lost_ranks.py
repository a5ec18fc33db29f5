"""Train while ranks are killed at random, and keep the state on the other ranks, not in a file.

    python examples/lost_ranks.py

It trains a small network three times on four ranks: undisturbed, with each killed rank replaced,
and on whichever ranks survive. The second run must end with the very bits of the first. The third
adds the same terms in other groups, and so must match it up to rounding.
"""

import os
import random
import signal
import sys
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import rankmesh as rm
from rankmesh.gradients import GradientSync

Array = NDArray[np.float64]

RANKS, STEPS, BATCH, RATE = 4, 300, 96, 0.05
TOLERANCE = 1e-9


class State(NamedTuple):
    """A step makes a new one, so a step that raises leaves the last one whole."""

    step: int
    weights: dict[str, Array]
    momentum: dict[str, Array]


def first_state() -> State:
    rng = np.random.default_rng(0)
    weights = {"hidden": rng.normal(0, 0.5, (8, 32)), "output": rng.normal(0, 0.1, 32)}
    return State(0, weights, {name: np.zeros_like(each) for name, each in weights.items()})


def batch(step: int) -> tuple[Array, Array]:
    """It follows from the step alone, so a step that is done again sees the same data."""
    x = np.random.default_rng(step).normal(size=(BATCH, 8))
    return x, np.sin(x[:, 0]) + x[:, 1] / 2


def loss_of(weights: dict[str, Array]) -> float:
    x, y = batch(STEPS)
    return float(np.mean((np.tanh(x @ weights["hidden"]) @ weights["output"] - y) ** 2))


def train_step(comm: rm.Communicator, sync: GradientSync, state: State) -> State:
    rows = rm.partition(BATCH, comm.size)[comm.rank]
    x, y = (each[rows] for each in batch(state.step))
    hidden = np.tanh(x @ state.weights["hidden"])
    error = (hidden @ state.weights["output"] - y) / BATCH
    d_hidden = np.outer(error, state.weights["output"]) * (1 - hidden**2)
    grads = sync.reduce({"hidden": x.T @ d_hidden, "output": hidden.T @ error})
    momentum = {name: 0.9 * state.momentum[name] + grads[name] for name in grads}
    weights = {name: state.weights[name] - RATE * momentum[name] for name in grads}
    return State(state.step + 1, weights, momentum)


def newest_state(comm: rm.Communicator, state: State) -> State:
    """Some ranks may have finished a step that others have not, and a replacement has none."""
    newest: State = comm.broadcast_object(state, int(comm.all_gather(state.step).argmax()))
    return newest


def train(comm: rm.Communicator, replaces: bool, kills: dict[int, int]) -> dict[str, Array]:
    """`kills` has the rank of the world that dies soon after each of some steps."""
    state, world_rank = first_state(), comm.rank
    while True:
        try:
            sync = GradientSync(comm, op="sum")
            state = newest_state(comm, state)
            while state.step < STEPS:
                state = train_step(comm, sync, state)
                if kills.get(state.step) == world_rank:
                    signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
                    signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-6, 1e-3))
            if comm.agree(True):  # Nobody leaves while another rank may still need it.
                return state.weights
        except rm.PeerError:
            pass
        comm = comm.repair() if replaces else comm.shrink()


def main() -> None:
    steps = random.sample(range(10, STEPS - 50), RANKS - 1)
    kills = dict(zip(steps, random.sample(range(RANKS), RANKS - 1), strict=True))
    expected = rm.launch(train, RANKS, args=(False, {}))[0]
    print(f"Undisturbed, the loss falls from {loss_of(first_state().weights):.4f}", end=" ")
    print(f"to {loss_of(expected):.4f}.", flush=True)

    results = rm.launch(train, RANKS, args=(True, kills), on_failure="replace", max_restarts=10)
    for weights in results:
        if isinstance(weights, rm.PeerError):
            raise weights
        if any(weights[name].tobytes() != expected[name].tobytes() for name in expected):
            sys.exit("With replacements, the weights differ.")
    print(f"With replacements, all {RANKS} ranks end with the same bits.", flush=True)

    results = rm.launch(train, RANKS, args=(False, kills), on_failure="continue")
    survivors = [each for each in results if not isinstance(each, rm.PeerError)]
    gap = max(np.abs(each[name] - expected[name]).max() for each in survivors for name in expected)
    if not gap <= TOLERANCE:
        sys.exit(f"On the survivors, the weights differ by {gap:.1e}.")
    print(f"Without, {len(survivors)} of them finished, with weights within {gap:.1e}.")


if __name__ == "__main__":
    main()
