"""The timing loop that every rank runs, the very same for every library.

A *case* is an operation and a size: the larger of a rank's two buffers, in bytes. A *sample* is a
barrier and then some timed calls. Small cases make many calls back to back in each sample. Large
ones make one, on an input that was just rewritten, because an unchanged buffer would still sit in
its reader's cache. A case's time is the slowest rank's median over samples.

The other libraries' environments load this file by path, so it imports nothing but NumPy.
"""

import json
import textwrap
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Sample = Callable[[int], float]
"""Takes one sample of so many calls, and gives the seconds per call."""

RESULT_PREFIX = "result: "
LARGE_BYTES = 32 * 1024
CASE_SECONDS = 0.03
SAMPLE_SECONDS = 0.003
MIN_CALLS = 10
MIN_SAMPLES = 5
PERIOD = 1021  # A prime, so that a chunk in the wrong place never looks right.

# The call is pasted into the loop, as timeit does: a wrapper's frame would cost as much as the
# differences that are being measured.
SAMPLE = """
def sample({names}, calls):
    turns = repeat(None, calls)
    {barrier}
    start = clock()
    for _ in turns:
{call}
    return (clock() - start) / calls
"""


def sampler(barrier: str, call: str, names: Mapping[str, Any]) -> Sample:
    """Compile the loop around `call`, which may have several lines. `names` are its locals."""
    scope: dict[str, Any] = {"repeat": repeat, "clock": time.perf_counter}
    body = textwrap.indent(call, " " * 8)
    exec(SAMPLE.format(names=", ".join(names), barrier=barrier, call=body), scope)
    return partial(scope["sample"], *names.values())


@dataclass(frozen=True)
class Library:
    """One rank's view of a library.

    `calls` holds each operation as a user would write it, in terms of `comm`, `x` and `out`.
    Ping-pong is made of its "send" and "recv", in which `{peer}` is the other rank. Operations in
    `in_place` leave their result in `x`. `wrap` views a NumPy array as the library's own kind.
    """

    comm: Any
    rank: int
    size: int
    calls: Mapping[str, str]
    in_place: Collection[str] = ("broadcast",)
    wrap: Callable[[Any], Any] = np.asarray

    def bind(self, op: str, x: NDArray[Any], out: NDArray[Any]) -> Sample:
        """The loop that makes this operation on these arrays."""
        if op != "ping_pong":
            call = self.calls[op]
        elif self.rank < 2:
            steps = ("send", "recv") if self.rank == 0 else ("recv", "send")
            call = "; ".join(self.calls[step] for step in steps).format(peer=1 - self.rank)
        else:
            call = "pass"
        names = {"comm": self.comm, "x": self.wrap(x), "out": self.wrap(out)}
        return sampler(self.calls["barrier"], call, names)


class Timer:
    """Times and checks cases. Every method is collective."""

    def __init__(self, library: Library) -> None:
        self.library = library
        self._mine, self._all = np.empty(1), np.empty(library.size)
        self._gather = library.bind("all_gather", self._mine, self._all)

    def largest(self, value: float) -> float:
        """The maximum over ranks, which keeps them agreed on how many calls to make."""
        self._mine[0] = value
        self._gather(1)
        return float(self._all.max())

    def measure(self, op: str, nbytes: int) -> tuple[float, bool]:
        """The case's seconds per call, and whether every rank's result was right."""
        x, out = buffers(op, nbytes, self.library.size)
        return self.prepare(op, nbytes, x, out)(MIN_SAMPLES), self.verify(op, x, out)

    def prepare(self, op: str, nbytes: int, x: Floats, out: Floats) -> Callable[[int], float]:
        """Warm a case up. The result takes at least so many samples and gives the case's time."""
        time_case = self.warm_up(
            self.library.bind(op, x, out), x if nbytes >= LARGE_BYTES else None
        )
        ways = 2 if op == "ping_pong" else 1  # One way, as is customary.
        return lambda min_samples: time_case(min_samples) / ways

    def warm_up(self, sample: Sample, large: Floats | None = None) -> Callable[[int], float]:
        """Like `prepare`, for any loop. `large` is an input to rewrite before every call."""
        if large is not None:
            calls = 1
            sample(calls)
        else:
            estimate = self.largest(min(sample(MIN_CALLS) for _ in range(3)))
            calls = max(MIN_CALLS, int(SAMPLE_SECONDS / estimate))

        def time_case(min_samples: int) -> float:
            samples: list[float] = []
            start = time.perf_counter()
            while not samples or self.largest(time.perf_counter() - start) < CASE_SECONDS:
                for _ in range(min_samples):
                    if large is not None:
                        self._gather(1)  # Or it would hold up ranks on this core that are timing.
                        large.fill(len(samples))
                    samples.append(sample(calls))
            return self.largest(float(np.median(samples)))

        return time_case

    def verify(self, op: str, x: Floats, out: Floats) -> bool:
        """Whether every rank's result is right."""
        sample = self.library.bind(op, x, out)
        right = self._holds(sample) if op == "barrier" else self._delivers(op, sample, x, out)
        return not self.largest(not right)

    def _holds(self, sample: Sample) -> bool:
        """Whether this rank stays in a barrier until a late rank has come."""
        if self.library.rank == self.library.size - 1:
            time.sleep(0.005)
        entered = time.monotonic()
        sample(1)
        left = time.monotonic()
        return left >= self.largest(entered)

    def _delivers(self, op: str, sample: Sample, x: Floats, out: Floats) -> bool:
        """Whether one more call, on new data, gives this rank what it should."""
        rank, size = self.library.rank, self.library.size
        x[:] = _input(rank, 0, len(x))
        out.fill(np.nan)
        sample(1)
        if op == "ping_pong" and rank >= 2:
            return True
        result = x if op in self.library.in_place else out
        if op in ("all_reduce", "reduce_scatter"):
            first = rank * len(result) if op == "reduce_scatter" else 0
            total = _input(0, first, len(result))
            total *= size
            total += sum(range(size))
            return np.array_equal(result, total)
        sources = {"broadcast": [0], "ping_pong": [1 - rank]}.get(op, range(size))
        blocks = result.reshape(len(sources), -1)
        first = rank * blocks.shape[1] if op == "all_to_all" else 0
        return all(
            np.array_equal(block, _input(source, first, len(block)))
            for source, block in zip(sources, blocks, strict=True)
        )


def buffers(op: str, nbytes: int, size: int) -> tuple[Floats, Floats]:
    """A case's `x` and `out` on one of `size` ranks."""
    x, out = map(_array, _lengths(op, nbytes, size))
    return x, out


def _lengths(op: str, nbytes: int, size: int) -> tuple[int, int]:
    """Elements in `x` and in `out`. Split buffers are cut evenly, at least one element a rank."""
    count = nbytes // 4
    block = max(1, count // size)
    return {
        "broadcast": (count, 0),
        "all_gather": (block, block * size),
        "reduce_scatter": (block * size, block),
        "all_to_all": (block * size, block * size),
    }.get(op, (count, count))


def _array(count: int) -> Floats:
    """Ordinary memory that starts 16 bytes into a page, as a fresh large NumPy array does.

    Left to the allocator, the distance between `x` and `out` depends on what each library has
    allocated before, and at some distances glibc's memcpy is many times slower.
    """
    memory = np.ones(count + 1024, np.float32)
    first = (16 - memory.ctypes.data) % 4096 // 4
    return memory[first : first + count]


def _input(rank: int, first: int, count: int) -> Floats:
    """Part of a rank's input for the check: small integers, which sum exactly in any order."""
    period = (np.arange(first, first + PERIOD) % PERIOD + rank).astype(np.float32)
    return np.tile(period, count // PERIOD + 1)[:count]


def run(library: Library, directory: str) -> None:
    """Serve the cases of the grid of operations and sizes."""
    serve(Timer(library).measure, library.rank, directory)


def serve(measure: Callable[[str, int], tuple[float, bool]], rank: int, directory: str) -> None:
    """Measure each case, such as "all_reduce:4096", that comes down this rank's pipe there.

    Rank 0 prints a line for each.
    """
    with open(f"{directory}/{rank}") as orders:
        for case in orders:
            op, nbytes = case.split(":")
            seconds, right = measure(op, int(nbytes))
            if rank == 0:
                print(RESULT_PREFIX + json.dumps([seconds, right]), flush=True)
