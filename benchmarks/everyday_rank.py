"""The script that each rank runs for the everyday grid: `everyday_rank.py NAME PACKAGES DIRECTORY`.

NAME is "rankmesh", "mpi" for mpi4py, or "gloo" for torch.distributed. PACKAGES is a directory that
has torch and JAX.
"""

import math
import sys
from typing import Any

import numpy as np
from adapter_calls import ADAPTER_CALLS, LARGE_CALLS
from everyday_calls import CALLS as GRID
from everyday_calls import Call
from everyday_torch import IDIOMS
from numpy.typing import DTypeLike, NDArray
from peer_rank import MPI_CALLS, TORCH_CALLS, loop

CALLS = GRID | ADAPTER_CALLS | LARGE_CALLS
MIN_SAMPLES = 3

Names = dict[str, Any]


class Everyday:
    """One rank's part in timing and checking the calls. Every method is collective."""

    def __init__(self, interface: str) -> None:
        self.is_mpi, self.is_torch = interface == "mpi", interface == "gloo"
        wrap = np.asarray
        if self.is_mpi:
            from mpi4py import MPI

            comm, spelling, names = MPI.COMM_WORLD, MPI_CALLS, {"MPI": MPI}
        elif self.is_torch:
            import torch

            comm, spelling, names = torch.distributed, TORCH_CALLS, {"torch": torch}
            comm.init_process_group("gloo")
            comm.rank, comm.size, wrap = comm.get_rank(), comm.get_world_size(), torch.from_numpy
        else:
            import rankmesh as rm
            from rankmesh.cli.benchmark.rank import CALLS as OUR_CALLS

            comm, spelling, names = rm.world(), OUR_CALLS, {"rm": rm}
        self.rank, self.size = rank, size = comm.rank, comm.size
        self._barrier = spelling["barrier"]
        self._timer = loop["Timer"](loop["Library"](comm, rank, size, spelling, wrap=wrap))
        self._common = names | {"np": np, "filled": filled, "comm": comm}
        self._common |= {"rank": rank, "size": size}
        self._common |= {"left": (rank - 1) % size, "right": (rank + 1) % size}
        self._lasting: dict[str, Names] = {}

    def measure(self, name: str, _nbytes: int) -> tuple[float, bool]:
        """The seconds that the quickest idiom takes, and whether all of them are right."""
        call, times = CALLS[name], []
        for idiom in self._idioms(call):
            sample = loop["sampler"](self._barrier, idiom, self._names(call))
            times.append(self._timer.warm_up(sample)(MIN_SAMPLES))
        return min(times), self.verify(name)

    def verify(self, name: str) -> bool:
        """Whether each idiom, on new data, gives every rank what it should."""
        call, right = CALLS[name], True
        for idiom in self._idioms(call):
            names = self._names(call)
            expected = eval(call.expected, names)
            exec(idiom, names)
            right &= same(names["y"], expected)
        return not self._timer.largest(not right)

    def _idioms(self, call: Call) -> list[str]:
        if self.is_torch:
            return [IDIOMS[call.name][1]]
        return call.mpi_idioms if self.is_mpi else [call.ours]

    def _names(self, call: Call) -> Names:
        """What the call's code sees, with new data."""
        if call.name not in self._lasting:
            self._lasting[call.name] = dict(self._common)
            exec(call.mpi_once if self.is_mpi else call.ours_once, self._lasting[call.name])
        names = dict(self._lasting[call.name])
        make = eval(f"lambda r: {call.x}", names)
        names |= {"x": make(self.rank), "xs": [make(r) for r in range(self.size)], "y": None}
        exec(call.setup, names)
        if self.is_torch:
            exec(IDIOMS[call.name][0], names)
        return names


def filled(rank: int, shape: int | tuple[int, ...], dtype: DTypeLike = float) -> NDArray[Any]:
    """Whole numbers that tell their rank and position, and sum exactly in any order."""
    return (np.arange(np.prod(shape)) + 1000 * rank + 1).astype(dtype).reshape(shape)


def same(got: Any, expected: Any) -> bool:
    """Whether the type, dtype, shape and values agree. An array may stand for a list."""
    if isinstance(expected, list) and isinstance(got, np.ndarray):
        return np.array_equal(got, expected)
    if type(got) is not type(expected):
        return False
    if isinstance(expected, list | tuple):
        return len(got) == len(expected) and all(map(same, got, expected))
    if hasattr(expected, "dtype"):
        got, expected = np.asarray(got), np.asarray(expected)
        alike = (got.dtype, got.shape) == (expected.dtype, expected.shape)
        return alike and np.allclose(got, expected, rtol=1e-6, atol=0)
    return math.isclose(got, expected) if isinstance(expected, float) else got == expected


if __name__ == "__main__":
    interface, packages, directory = sys.argv[1:]
    sys.path.append(packages)  # Last, so that a peer keeps its own mpi4py and MPI.
    everyday = Everyday(interface)
    loop["serve"](everyday.measure, everyday.rank, directory)
