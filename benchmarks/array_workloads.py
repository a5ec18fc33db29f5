"""The cases of array_peers.py, and how each library holds its arrays and runs them."""

import math
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np

Block = tuple[tuple[slice, ...], np.ndarray]  # Where it lies, and its values.
QR_COLUMNS = 64


def inputs_of(case: str, nbytes: int) -> list[np.ndarray]:
    """Together they have about that many bytes."""
    from scipy.fft import prev_fast_len

    rng, count = np.random.default_rng(0), nbytes // 8
    if case == "fft":
        edge = prev_fast_len(round((count / 2) ** (1 / 3) * 1.02), real=True)
        return [rng.random((edge, edge, 2 * edge)).view(complex)]
    shapes = {
        "qr": [(count // QR_COLUMNS, QR_COLUMNS)],
        "matmul": [(math.isqrt(count // 2),) * 2] * 2,
        **dict.fromkeys(["stencil", "halo"], ((math.isqrt(count),) * 2,)),
    }
    return [rng.random(shape) for shape in shapes.get(case, [(count,)])]


def stencil(a: Any) -> Any:
    return (a[1:-1, 1:-1] + a[:-2, 1:-1] + a[2:, 1:-1] + a[1:-1, :-2] + a[1:-1, 2:]) / 5


class Numpy:
    rank = 0

    def cases(self) -> dict[str, Callable[..., Any]]:
        return {
            "sort": np.sort,
            "median": np.median,
            "fft": np.fft.fftn,
            "qr": np.linalg.qr,
            "matmul": lambda a, b: a @ b,
            "cumsum": np.cumsum,
            "stencil": stencil,
            "halo": stencil,
        }

    def load(self, case: str, path: str) -> Any:
        return np.load(path)

    def finish(self, results: tuple[Any, ...]) -> tuple[Any, ...]:
        """Computes what is lazy."""
        return results

    def blocks(self, result: Any) -> Iterator[Block]:
        """This process's."""
        yield (), np.asarray(result)

    def whole(self, result: Any) -> np.ndarray:
        return np.asarray(result)

    def gather(self, value: Any) -> list[Any]:
        """Each process's, once all have come."""
        return [value]


class Rankmesh(Numpy):
    """It runs NumPy's own functions."""

    def __init__(self) -> None:
        import rankmesh as rm
        import rankmesh.array as ra

        self.ra, self.rank, self.gather = ra, rm.world().rank, rm.world().all_gather_object

    def cases(self) -> dict[str, Callable[..., Any]]:
        def halo(a: Any) -> Any:
            a.update_ghosts()
            return self.ra.from_local(stencil(a.padded))[1:-1, 1:-1]

        return {**super().cases(), "halo": halo}

    def load(self, case: str, path: str) -> Any:
        return self.ra.load(path, ghost=int(case == "halo"))

    def blocks(self, result: Any) -> Iterator[Block]:
        if not isinstance(result, self.ra.ShardedArray):
            yield from super().blocks(result)
        elif result.bounds is not None:
            yield result.bounds, result.local

    def whole(self, result: Any) -> np.ndarray:
        return result.gather()


class Heat(Numpy):
    def __init__(self) -> None:
        # Heat imports these for its image datasets alone, and they fit few builds of PyTorch.
        stand_in = mock.MagicMock(**{"datasets.MNIST": object})
        sys.modules.update({"torchvision": stand_in, "torchvision.transforms": stand_in})
        import heat
        from mpi4py import MPI

        self.ht, self.rank, self.gather = heat, MPI.COMM_WORLD.rank, MPI.COMM_WORLD.allgather

    def cases(self) -> dict[str, Callable[..., Any]]:
        ht = self.ht

        def halo(a: Any) -> Any:
            a.get_halo(1)
            return ht.array(stencil(a.array_with_halos), is_split=0, copy=False)

        return {
            **super().cases(),
            "sort": lambda a: ht.sort(a, axis=0)[0],  # With -1, it sorts each block alone.
            "median": ht.median,
            "fft": ht.fft.fftn,
            "qr": ht.linalg.qr,
            "cumsum": lambda a: ht.cumsum(a, 0),
            "halo": halo,
        }

    def load(self, case: str, path: str) -> Any:
        import torch

        whole = np.load(path, "r")
        *_, own = self.ht.MPI_WORLD.chunk(whole.shape, 0)
        return self.ht.array(torch.from_numpy(whole[own].copy()), is_split=0, copy=False)

    def blocks(self, result: Any) -> Iterator[Block]:
        values, axis = result.larray.numpy(), result.split
        if axis is None:
            yield (), values
        else:
            start = sum(self.gather(values.shape[axis])[: self.rank])
            yield (*[slice(None)] * axis, slice(start, start + values.shape[axis])), values

    def whole(self, result: Any) -> np.ndarray:
        return result.numpy()


class Dask(Numpy):
    """On threads, which NumPy's calls do not block, and between which nothing is copied."""

    def __init__(self, workers: str, chunks: str) -> None:
        import dask
        import dask.array

        dask.config.set(scheduler="threads", num_workers=int(workers))
        self.dask, self.da, self.count = dask, dask.array, int(workers) * int(chunks)

    def cases(self) -> dict[str, Callable[..., Any]]:
        da = self.da

        def fft(a: Any) -> Any:
            """Dask transforms only axes that are whole."""
            planes = da.fft.fft2(a, axes=(1, 2))
            return da.fft.fft(planes.rechunk((-1, a.chunksize[0], -1)), axis=0)

        def halo(a: Any) -> Any:
            extended = da.overlap.overlap(a, {0: 1, 1: 0}, "none")
            rows = tuple(n - 2 for n in extended.chunks[0])
            return extended.map_blocks(stencil, chunks=(rows, (a.shape[1] - 2,)), dtype=a.dtype)

        return {
            "median": lambda a: da.median(a, axis=0),
            "fft": fft,
            "qr": da.linalg.qr,
            "matmul": lambda a, b: a @ b.rechunk(-1),
            "cumsum": lambda a: da.cumsum(a, axis=0, method="blelloch"),
            "stencil": stencil,
            "halo": halo,
        }

    def load(self, case: str, path: str) -> Any:
        whole = np.load(path)
        chunks = (-(-len(whole) // self.count), *whole.shape[1:])
        return self.da.from_array(whole, chunks, name=False).persist()

    def finish(self, results: tuple[Any, ...]) -> tuple[Any, ...]:
        return self.dask.persist(*results)

    def blocks(self, result: Any) -> Iterator[Block]:
        yield (), result.compute()


LIBRARIES = {"numpy": Numpy, "rankmesh": Rankmesh, "heat": Heat, "dask": Dask}
