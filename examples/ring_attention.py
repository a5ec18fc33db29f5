"""Causal attention over a sequence that no rank holds whole.

    rankmesh run -n 2 examples/ring_attention.py

Each rank keeps its own queries, while the keys and values go round a ring. A rank starts to pass a
block on before it computes with it, so the transfer hides behind the arithmetic. The softmax is
built up block by block and is exact. Arrays are (heads, positions, depth).
"""

import time

import numpy as np
from numpy.typing import NDArray

import rankmesh as rm

Array = NDArray[np.floating]

HEADS, LENGTH, DEPTH = 4, 4096, 64


def spans_of(rank: int, size: int, length: int) -> list[tuple[range, slice]]:
    """A rank's runs of positions in the sequence, each with the place where it lies locally.

    Late queries see more keys than early ones, so with one run each the last rank would do most
    of the work. Pairing an early run with a late one gives every rank the same amount.
    """
    runs = rm.partition(length, 2 * size)
    early, late = runs[rank], runs[-1 - rank]
    return [(early, slice(len(early))), (late, slice(len(early), None))]


def positions_of(rank: int, size: int, length: int) -> list[int]:
    return [position for run, _ in spans_of(rank, size, length) for position in run]


class RunningSoftmax:
    """Attention for some queries, over keys and values that arrive in any order."""

    def __init__(self, queries: Array, positions: range) -> None:
        self.queries, self.positions = queries * queries.shape[-1] ** -0.5, positions
        self.peak = np.full((*queries.shape[:-1], 1), -np.inf, queries.dtype)
        self.total = np.zeros_like(self.peak)
        self.mixed = np.zeros_like(queries)

    def add(self, keys: Array, values: Array, positions: range) -> None:
        # Two runs are the same or do not overlap, so their starts say which is in the future.
        if not positions or positions.start > self.positions.start:
            return
        scores = self.queries @ keys.mT
        if positions == self.positions:
            scores[:, ~np.tri(len(positions), dtype=bool)] = -np.inf
        # Terms are kept relative to the highest score so far, or exp would overflow.
        peak = np.maximum(self.peak, scores.max(axis=-1, keepdims=True))
        odds, fade = np.exp(scores - peak), np.exp(self.peak - peak)
        self.total = self.total * fade + odds.sum(axis=-1, keepdims=True)
        self.mixed = self.mixed * fade + odds @ values
        self.peak = peak

    def result(self) -> Array:
        return self.mixed / self.total


def ring_attention(
    cp: rm.Communicator, queries: Array, keys: Array, values: Array, length: int
) -> tuple[Array, float]:
    """The output at this rank's positions, and the seconds spent waiting for blocks.

    The inputs hold the rows that `positions_of` names, of a sequence that is `length` long.
    """
    source, dest = cp.shift(periodic=True)
    spans = spans_of(cp.rank, cp.size, length)
    parts = [RunningSoftmax(queries[:, rows], run) for run, rows in spans]
    block, waited = np.stack([keys, values]), 0.0

    for step in range(cp.size):
        is_last = step == cp.size - 1
        if not is_last:
            # A block that is being sent may be read. The next needs no buffer made for it: its
            # shape travels with it, so blocks may differ in length.
            transfer = cp.sendrecv(block, dest=dest, source=source, async_op=True)
        owner = (cp.rank - step) % cp.size
        for run, rows in spans_of(owner, cp.size, length):
            for part in parts:
                part.add(block[0, :, rows], block[1, :, rows], run)
        if not is_last:
            began = time.perf_counter()
            block = transfer.wait()
            waited += time.perf_counter() - began

    return np.concatenate([part.result() for part in parts], axis=1), waited


def main(comm: rm.Communicator) -> None:
    cp = comm.mesh(cp=-1)["cp"]
    mine = positions_of(cp.rank, cp.size, LENGTH)
    # A seed per position makes the sequence the same however it is cut.
    rows = [np.random.default_rng(n).standard_normal((3, HEADS, DEPTH), np.float32) for n in mine]
    queries, keys, values = np.stack(rows, axis=2)

    cp.barrier()
    began = time.perf_counter()
    output, waited = ring_attention(cp, queries, keys, values, LENGTH)
    times = cp.gather_object((time.perf_counter() - began, waited))
    norm = np.sqrt(cp.all_reduce(np.sum(output * output, dtype=np.float64)))

    if cp.rank == 0:
        for rank, (total, idle) in enumerate(times):
            runs = " and ".join(f"{r.start}:{r.stop}" for r, _ in spans_of(rank, cp.size, LENGTH))
            print(f"rank {rank}, positions {runs}: {total:.3f} s, {idle / total:.1%} of it waiting")
        print(f"Norm of the output: {norm:.2f}")


if __name__ == "__main__":
    main(rm.world())
