import contextlib
from unittest import mock

import numpy as np
import pytest
from array_cases import MESHES, assert_equal, draw_array, draw_placing, draw_shape, numbered, pick

import rankmesh as rm
import rankmesh.array as ra

pytestmark = pytest.mark.by_default_on("shm")


def over_for(comm):
    return comm.mesh(**MESHES[comm.size]) if comm.size in MESHES else comm


class Recorded:
    """A dataset that counts how often each element is read and written."""

    def __init__(self, values, chunks=None):
        self.values, self.shape, self.dtype, self.chunks = (
            values,
            values.shape,
            values.dtype,
            chunks,
        )
        self.reads, self.writes = np.zeros((2, *values.shape), int)[..., None]

    def __getitem__(self, key):
        self.reads[key] += 1
        return self.values[key]

    def __setitem__(self, key, value):
        self.writes[key] += 1
        self.values[key] = value


@pytest.mark.ranks(1, 3, 4)
def test_each_rank_touches_its_part_and_each_chunk_has_one_writer(comm, thinning):
    over = over_for(comm)
    for seed in range(60 // thinning):
        rng = np.random.default_rng(seed)
        a, x = draw_array(rng, over, draw_shape(rng, seed % 4))
        chunks = pick(rng, [None, tuple(rng.integers(1, 7, x.ndim).tolist())])
        source, target = Recorded(x, chunks), Recorded(np.zeros_like(x), chunks)
        with mock.patch("rankmesh.array.exchange.SLAB_BYTES", int(pick(rng, [16, 2**23]))):
            b = ra.read(source, ghost=seed % 2, **draw_placing(rng, over, x.shape))
            ra.write(target, a)
        assert_equal(b, x, seed)
        assert source.reads.sum() == b.local.size, seed
        assert (comm.all_reduce(target.writes) == 1).all(), seed
        own = target.writes[..., 0] == 1
        assert (target.values[own] == x[own]).all(), seed
        if chunks:
            corners = np.ix_(*(np.arange(n) // c * c for n, c in zip(x.shape, chunks, strict=True)))
            assert (own == own[corners]).all(), seed
        else:
            assert own.sum() == (own[a.bounds].sum() if a.bounds is not None else 0), seed


@pytest.mark.ranks(3, 4)
def test_memory_maps_and_private_arrays(comm, tmp_path):
    x, path = numbered((50, 70)), tmp_path / "a.npy"
    a = ra.shard(x, over=over_for(comm), split=1)
    if comm.rank == 0:
        np.save(path, np.zeros_like(x, ">f4", "F"))
    comm.barrier()
    for private in (
        np.zeros((70, 50)).T,
        np.ndarray(x.shape, buffer=bytearray(x.nbytes)),
        np.load(path, "c"),
    ):
        ra.write(private, a)
        assert (private == x).all()
    assert not np.load(path).any()
    with pytest.raises(ValueError, match="read-only"):
        ra.write(np.load(path, "r"), a)
    ra.write(np.load(path, "r+"), a)
    assert (np.load(path) == x).all()
    assert_equal(ra.read(np.load(path, "r"), over=comm), x.astype(">f4"))
    comm.barrier()
    ra.write(np.load(path, "r+")[comm.rank], a[-1])  # Each rank's view is a dataset of its own.
    assert (np.load(path)[: comm.size] == x[-1]).all()


@pytest.mark.ranks(3)
def test_zarr(comm, tmp_path):
    zarr = pytest.importorskip("zarr")
    x = numbered((20, 31))
    for index, options in enumerate(
        [{"chunks": (7, 9)}, {"chunks": (2, 31)}, {"chunks": (2, 3), "shards": (8, 15)}]
    ):
        path = tmp_path / f"{index}.zarr"
        if comm.rank == 0:
            zarr.create_array(path, shape=x.shape, dtype=x.dtype, **options)
        comm.barrier()
        ra.write(zarr.open_array(path, mode="r+"), ra.shard(x, over=comm, split=1))
        assert_equal(ra.read(zarr.open_array(path, mode="r"), over=comm), x, options)
    ra.write(in_memory := zarr.zeros(x.shape, chunks=(7, 9)), ra.shard(x, over=comm))
    assert (in_memory[...] == x).all()


@pytest.mark.ranks(3)
def test_hdf5_that_one_rank_has_open(comm, tmp_path):
    h5py = pytest.importorskip("h5py")
    x, path = numbered((20, 31)), tmp_path / "a.h5"
    kinds = {"plain": {}, "packed": {"chunks": (7, 9), "compression": "gzip"}}
    with (
        h5py.File(path, "w") if comm.rank == 1 else contextlib.nullcontext() as file,
        mock.patch("rankmesh.array.exchange.SLAB_BYTES", 200),
    ):
        for name, options in kinds.items():
            dataset = file and file.create_dataset(name, x.shape, x.dtype, **options)
            ra.write(dataset, ra.shard(x, over=comm, split=1))
            assert_equal(ra.read(dataset, over=comm), x, name)
        ra.write(file and file.create_dataset("number", (), "i8"), ra.arange(5, over=comm)[4])
    comm.barrier()
    with h5py.File(path) as file:
        for name in kinds:
            assert_equal(ra.read(file[name], over=comm, split=1), x, name)
        assert_equal(ra.read(file["number"], over=comm), np.array(4))
        if hasattr(view := file["packed"].astype("f4"), "dtype"):  # Only in recent h5py.
            assert_equal(ra.read(view, over=comm), x.astype("f4"))


@pytest.mark.ranks(3)
def test_hdf5_that_all_ranks_have_open(comm, tmp_path):
    h5py = pytest.importorskip("h5py")
    x, path = numbered((150, 131)), tmp_path / "a.h5"
    a = ra.shard(x, over=comm, split=1)
    if comm.rank == 0:
        with h5py.File(path, "w") as file:
            for name, chunks in [("plain", None), ("chunked", (7, 9)), ("late", None)]:
                file.create_dataset(name, x.shape, x.dtype, chunks=chunks)
    comm.barrier()
    with h5py.File(path, "r+", locking=False) as file:
        ra.write(file["plain"], -a)
        ra.write(file["plain"], a)
        with pytest.raises(ValueError, match="open it on one rank, and pass None"):
            ra.write(file["chunked"], a)
    comm.barrier()
    with h5py.File(path) as file:
        assert (file["plain"][...] == x).all()
    comm.barrier()
    with h5py.File(path, "r+", locking=False) as file:
        late = file["late"]
        comm.barrier()
        if comm.rank == 0:  # Which the others do not know of.
            file["more"] = x
        with pytest.raises(ValueError, match="open it on one rank, and pass None"):
            ra.write(late, a)


@pytest.mark.ranks(3)
def test_bad_calls(comm):
    class Failing(Recorded):
        def __getitem__(self, key, value=None):
            if comm.rank == 2:
                raise OSError("the disk is gone")
            return self.values[key]

        __setitem__ = __getitem__

    a, masked = ra.ones(6, over=comm), np.ma.masked_equal(np.arange(6), 5)
    for error, text, call in [
        (ValueError, r"has shape \(7,\)", lambda: ra.write(np.zeros(7), a)),
        (TypeError, "use astype", lambda: ra.write(np.zeros(6, int), a)),
        (TypeError, "a must be a sharded", lambda: ra.write(np.zeros(6), np.ones(6))),
        (TypeError, "None on every rank", lambda: ra.write(None, a)),
        (TypeError, "a shape, a dtype and slicing", lambda: ra.read("a.h5", over=comm)),
        (TypeError, "not references", lambda: ra.read(np.array([{}]), over=comm)),
        (ValueError, "masked elements", lambda: ra.read(masked, over=comm)),
        (OSError, "disk is gone", lambda: ra.read(Failing(np.ones(6)), over=comm)),
        (OSError, "disk is gone", lambda: ra.write(Failing(np.ones(6)), a)),
        (rm.MismatchError, "different datasets", lambda: ra.read(np.ones(comm.rank), over=comm)),
    ]:
        with pytest.raises(error, match=text):
            call()
