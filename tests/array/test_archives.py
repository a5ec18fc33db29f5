import io
import os
import signal
import zipfile
import zlib
from itertools import pairwise
from unittest import mock

import numpy as np
import pytest
from array_cases import MESHES, assert_equal, draw_array, draw_placing, draw_shape, numbered

import rankmesh as rm
import rankmesh.array as ra
from rankmesh.array.storage.checksums import Part, joined

pytestmark = pytest.mark.by_default_on("shm")


def over_for(comm):
    return comm.mesh(**MESHES[comm.size]) if comm.size in MESHES else comm


def put(comm, path, content):
    comm.barrier()
    if comm.rank == 0:
        path.write_bytes(content)
    comm.barrier()


def written(write, **arrays):
    write(file := io.BytesIO(), **arrays)
    return file.getvalue()


def test_checksums_of_parts_join():
    rng = np.random.default_rng(0)
    data = rng.bytes(300_000)
    for _ in range(10):
        edges = [0, 0, *sorted(rng.integers(len(data), size=4).tolist()), len(data)]
        parts = {Part.of(a, data[a:b]) for a, b in pairwise(edges)}
        assert joined(parts) == zlib.crc32(data)


@pytest.mark.ranks(1, 3, 4)
def test_numpy_reads_what_is_saved(comm, tmp_path, thinning):
    over, path = over_for(comm), tmp_path / "a.npz"
    plain = {"step": 7, "path": "a text", "température": 2.5, "a/b": [[1, 2]], "over": np.ones(0)}
    plain |= {"records": np.ones(2, "i1, >f8"), "no fields": np.zeros(2, [])}
    for seed in range(12 if thinning == 1 else 2):
        rng = np.random.default_rng(seed)
        pairs = {name: draw_array(rng, over, draw_shape(rng, seed % 4)) for name in "uv"}
        x = numbered((211, 307))  # It has whole pages.
        pairs["w"] = ra.shard(x, ghost=1, **draw_placing(rng, over, x.shape))[::-1], x[::-1]
        expected = {**{name: x for name, (_, x) in pairs.items()}, **plain, "arr_0": x.T}
        with mock.patch("rankmesh.array.exchange.SLAB_BYTES", 50_000):
            ra.savez(path, x.T, **{name: a for name, (a, _) in pairs.items()}, **plain)
            with np.load(path) as theirs, ra.load(path, over=over) as ours:
                assert theirs.zip.testzip() is None
                assert theirs.files == ours.files == list(ours) == list(expected)
                for name, value in expected.items():
                    assert_equal(theirs[name], np.asarray(value), (seed, name))
                    assert_equal(ours[name], np.asarray(value), (seed, name))
    assert os.listdir(tmp_path) == ["a.npz"]


@pytest.mark.ranks(1, 3, 4)
@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_whatever_numpy_saves_is_loaded(comm, tmp_path, write):
    over, cube = over_for(comm), numbered((5, 6, 7))
    arrays = {
        **{dtype: cube.astype(dtype) for dtype in ("?", ">i4", "c8", "M8[s]", "U3")},
        **{"fortran": np.asfortranarray(cube), "number": np.array(2.5), "none": np.zeros((3, 0))},
    }
    put(comm, tmp_path / "a.npz", written(write, **arrays, objects=np.array([{}])))
    with ra.load(tmp_path / "a.npz", over=over) as archive:
        with pytest.raises(ValueError, match=r"'objects' in .*a\.npz.*Python objects"):
            archive["objects"]
        for seed, (name, x) in enumerate(arrays.items()):
            placing = draw_placing(np.random.default_rng(seed), over, x.shape)
            with mock.patch("rankmesh.array.exchange.SLAB_BYTES", 200):
                assert_equal(archive.load(name, ghost=seed % 2, **placing), x, name)


@pytest.mark.ranks(4)
def test_one_placing_serves_all_arrays(comm, tmp_path):
    path, mesh = tmp_path / "a.npz", comm.mesh(y=2, x=2)
    ra.savez(path, field=ra.ones((4, 6), over=comm), line=np.arange(5), step=3)
    archive = ra.load(path, over=mesh, split={"y": 0, "x": 1}, ghost=(1, 2))
    assert [(a.split, a.ghost) for a in archive.values()] == [
        ({"y": 0, "x": 1}, (1, 2)),
        ({"y": 0, "x": 0}, (0,)),
        (None, ()),
    ]
    archive = ra.load(path, over=comm, split=1, sizes=[6, 0, 0, 0])
    assert [a.split for a in archive.values()] == [1, 0, None]
    assert archive["field"].local.size == (24 if comm.rank == 0 else 0)
    assert archive.load("field", split=0).local.shape == (1, 6)
    assert ("step" in archive, "time" in archive, archive.get("time"), len(archive)) == (
        *(True, False, None, 3),
    )
    ra.savez(path, step=ra.full((), 4, over=comm))
    assert int(archive["step"]) == 3
    archive.close()
    with pytest.raises(ValueError, match="has been closed"):
        archive["step"]


@pytest.mark.ranks(3)
def test_a_checkpoint_of_some_ranks(comm, tmp_path):
    step, pair = ra.full((), 7, over=comm), comm.split(comm.rank // 2)
    if pair.size == 2:
        ra.savez(tmp_path / "a.npz", step=step, a=(a := ra.arange(5, over=pair)))
        with ra.load(tmp_path / "a.npz", device=a.device) as saved:
            assert (int(saved["step"]), saved["a"].tolist()) == (7, [0, 1, 2, 3, 4])


@pytest.mark.ranks(3)
def test_numpys_functions_save_too(comm, tmp_path):
    a = ra.arange(7, over=comm)
    np.save(tmp_path / "a", a)
    np.savez(tmp_path / "b", a, n=3)
    np.savez(file=str(tmp_path / "c.npz"), a=a)
    ra.savez(tmp_path / "d")
    assert sorted(os.listdir(tmp_path)) == ["a.npy", "b.npz", "c.npz", "d"]
    assert np.load(tmp_path / "a.npy").tolist() == list(range(7))
    with np.load(tmp_path / "b.npz") as both, np.load(tmp_path / "d") as empty:
        assert (both["arr_0"].tolist(), both["n"], empty.files) == (list(range(7)), 3, [])
    assert dict(ra.load(tmp_path / "d", over=comm)) == {}
    with pytest.raises(TypeError, match="a file's name"):
        np.save(io.BytesIO(), a)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_damage_is_found(comm, tmp_path, write):
    path = tmp_path / "a.npz"
    whole = written(write, a=np.random.default_rng(0).integers(99, size=30_000))
    for place in (len(whole) // 5, len(whole) // 2, len(whole) - 200):
        put(comm, path, whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        for split in (0, None):
            with pytest.raises(ValueError, match=r"'a' in .*a\.npz is (truncated|damaged)"):
                ra.load(path, over=comm, split=split)["a"]
        put(comm, path, whole[:place])
        with pytest.raises(ValueError, match=r"a\.npz is truncated or damaged"):
            ra.load(path, over=comm)


@pytest.mark.ranks(3)
def test_bad_calls_leave_the_earlier_file(comm, tmp_path):
    a, path = ra.arange(6, over=comm), tmp_path / "a.npz"
    ra.savez(path, a=a)
    for error, text, arrays in [
        (TypeError, "options is a dict", {"options": {}}),
        (TypeError, "masked", {"b": np.ma.array([1])}),
        (TypeError, "bfloat16", {"b": ra.zeros(2, "bfloat16", over=comm)}),
        (ValueError, "cannot hold the name", {"b\0": 1}),
        (rm.MismatchError, "b=int64", {"b": a.local}),
        (rm.MismatchError, "savez", {f"b{comm.rank}": 1}),
    ]:
        with pytest.raises(error, match=text):
            ra.savez(path, a=a + 1, **arrays)
    with pytest.raises(ValueError, match="arr_0 is also"):
        ra.savez(path, a, arr_0=a)
    archive = ra.load(path, over=comm)
    with pytest.raises(KeyError, match=r"has no 'b', only \['a"):
        archive["b"]
    with pytest.raises(rm.MismatchError):
        archive["ab"[comm.rank % 2]]
    assert_equal(archive["a"], np.arange(6))
    assert os.listdir(tmp_path) == ["a.npz"]


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_save_that_is_cut_short_leaves_the_earlier_file(tmp_path, is_killed):
    def main(comm):
        def fail(fd):
            if is_killed:
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError("no space left")

        if comm.rank == 1:
            os.fsync = fail
        ra.savez(tmp_path / "a.npz", a=ra.ones(100_000), step=2)

    np.savez(tmp_path / "a.npz", step=1)
    with pytest.raises(rm.PeerError if is_killed else OSError):
        rm.launch(main, 2)
    with np.load(tmp_path / "a.npz") as earlier:
        assert dict(earlier) == {"step": 1}
    assert os.listdir(tmp_path) == ["a.npz"]


@pytest.mark.exhaustive
@pytest.mark.timeout(600)
def test_an_archive_of_over_4_gib(tmp_path):
    path = tmp_path / "a.npz"

    def main(comm):
        a = ra.zeros(2**32 + 10, "u1")
        a[-1] = 5
        ra.savez(path, a=a, after=ra.arange(9))
        del a
        archive = ra.load(path)
        return archive["a"][-1].item(), archive["after"].sum()

    try:
        assert rm.launch(main, 2) == [(5, 36)] * 2
        with zipfile.ZipFile(path) as archive:
            assert archive.testzip() is None
    finally:
        path.unlink(missing_ok=True)
