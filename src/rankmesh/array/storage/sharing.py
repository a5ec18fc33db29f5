"""Which ranks can write to a dataset at once without undoing each other's writes."""

import os
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from rankmesh.array.distribution import Shape
from rankmesh.comm.communicator import Communicator

_IN_MEMORY = ("core", "fileobj")  # Of HDF5's drivers.


class Access(NamedTuple):
    """What a rank's dataset is. Ranks that have the same `place` see each other's writes."""

    shape: Shape
    dtype: Any
    chunks: Shape  # What is read and written whole. All ones if there is no such thing.
    place: str | None  # None if this process alone sees what it writes.
    has_one_writer: bool = False  # Whether it breaks if several processes have it open to write.


def access_of(dataset: Any) -> Access:
    if not all(hasattr(dataset, name) for name in ("shape", "dtype", "__getitem__")):
        raise TypeError(f"dataset must have a shape, a dtype and slicing, unlike {dataset!r}")
    if dataset.shape is None:
        raise ValueError(f"{dataset!r} has no shape")
    shape = tuple(map(int, dataset.shape))
    # Zarr rewrites a whole shard for each of its chunks.
    chunks = getattr(dataset, "shards", None) or getattr(dataset, "chunks", None)
    if not (isinstance(chunks, tuple) and all(isinstance(n, int) and n > 0 for n in chunks)):
        chunks = (1,) * len(shape)
    return Access(shape, np.dtype(dataset.dtype), chunks, *_place_of(dataset))


def several_writers(path: str) -> ValueError:
    return ValueError(
        f"several ranks have {path} open, and it breaks if more than one process writes to it; "
        "open it on one rank, and pass None on the others"
    )


def check_writable(dataset: Any) -> None:
    """Parallel HDF5 would raise an error too, but then hang when the file is closed."""
    is_parallel = _is_hdf5(dataset) and dataset.file.driver == "mpio"
    if is_parallel and dataset.id.get_create_plist().get_nfilters():
        raise ValueError(
            "the mpio driver cannot write to a dataset with compression or other filters in slabs; "
            "open the file on one rank without it, and pass None on the others"
        )


def flush(dataset: Any) -> None:
    """For HDF5 the whole file, whose header must say how long it now is."""
    owner = dataset.file if _is_hdf5(dataset) else dataset
    if hasattr(owner, "flush"):
        owner.flush()


def check_same_addresses(comm: Communicator, dataset: Any) -> None:
    """HDF5 gives a contiguous dataset its address at the first write, in each process anew."""
    is_on_disk = _is_hdf5(dataset) and dataset.file.driver not in _IN_MEMORY
    own = (os.path.realpath(dataset.file.filename), dataset.name) if is_on_disk else None
    found = {
        each for each in comm.all_gather_object(own and (own, dataset.id.get_offset())) if each
    }
    for (path, _), count in Counter(name for name, _ in found).items():
        if count > 1:
            raise several_writers(path)


def _is_from(library: str, dataset: Any) -> bool:
    return any(kind.__module__.partition(".")[0] == library for kind in type(dataset).__mro__)


def _is_hdf5(dataset: Any) -> bool:
    """The views from `astype` and `fields` have no file, and can only be read."""
    return _is_from("h5py", dataset) and hasattr(dataset, "file")


def _place_of(dataset: Any) -> tuple[str | None, bool]:
    if isinstance(dataset, np.ndarray):
        owner = dataset
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        if not (isinstance(owner, np.memmap) and owner.filename and owner.mode != "c"):
            return None, False
        offset = owner.offset + dataset.ctypes.data - owner.ctypes.data
        return f"{os.path.realpath(owner.filename)} at {offset} by {dataset.strides}", False
    if _is_hdf5(dataset):
        file = dataset.file
        if file.driver == "mpio":
            return f"{os.path.realpath(file.filename)}:{dataset.name}", False
        # Each process caches the file's index and parts of its data, and would write back its own.
        # Only a contiguous dataset comes out right, if all write all of it.
        is_indexed = dataset.chunks is not None and file.driver not in _IN_MEMORY
        return os.path.realpath(file.filename) if is_indexed else None, is_indexed
    if _is_from("zarr", dataset):
        store = dataset.store
        if "Memory" in type(store).__name__ or type(store).__name__ == "KVStore":
            return None, False
        root = getattr(store, "root", None) or getattr(store, "path", None)
        where = (
            os.path.realpath(root) if isinstance(root, str | os.PathLike) else type(store).__name__
        )
        is_zip = type(store).__name__ == "ZipStore"
        return where if is_zip else f"{where}/{dataset.path}", is_zip
    return type(dataset).__name__, False
