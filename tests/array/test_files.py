import contextlib
import io
import os
import resource
import signal
import stat
import warnings
from unittest import mock

import jobs
import numpy as np
import pytest
from array_cases import MESHES, assert_equal, draw_array, draw_placing, draw_shape, numbered

import rankmesh as rm
import rankmesh.array as ra

pytestmark = pytest.mark.by_default_on("shm", "shm+mpi")


@pytest.mark.ranks(1, 3, 4)
def test_numpy_reads_what_is_saved(comm, tmp_path):
    over = comm.mesh(**MESHES[comm.size]) if comm.size in MESHES else comm
    for seed in range(25):
        rng = np.random.default_rng(seed)
        a, x = draw_array(rng, over, draw_shape(rng, seed % 4))
        ra.save(tmp_path / "a.npy", a)
        np.save(expected := io.BytesIO(), x.copy())
        assert (tmp_path / "a.npy").read_bytes() == expected.getvalue(), seed
    assert os.listdir(tmp_path) == ["a.npy"]


@pytest.mark.ranks(1, 3, 4)
def test_whatever_numpy_saves_is_loaded(comm, tmp_path):
    over = comm.mesh(**MESHES[comm.size]) if comm.size in MESHES else comm
    cube = numbered((5, 3, 4))
    arrays = [
        *(cube.astype(dtype) for dtype in ("?", "u1", ">i4", "f2", ">f8", "g", "c8", "M8[s]")),
        *(np.asfortranarray(cube), np.asfortranarray(cube[:, :1]), cube[::-1, :, ::2]),
        *(np.array(2.5), np.zeros((0, 3)), np.zeros((3, 0)), cube.astype([("温度", "f4")])),
    ]
    for index, x in enumerate(arrays):
        path = tmp_path / f"{index} 'é.npy"
        if comm.rank == 0:
            with warnings.catch_warnings(action="ignore"), path.open("wb") as file:
                np.lib.format.write_array(file, x, (2, 0) if index == 1 else None)
        for seed in range(3):
            placing = draw_placing(np.random.default_rng([index, seed]), over, x.shape)
            assert_equal(ra.load(path, ghost=seed // 2, **placing), x, f"{index} {placing}")


def written(write, *arrays, **options):
    write(file := io.BytesIO(), *arrays, **options)
    return file.getvalue()


@pytest.mark.ranks(3)
def test_a_bad_file_gives_all_ranks_the_same_error(comm, tmp_path):
    whole = written(np.save, np.arange(100))
    for content, text in [
        (whole[:-1], "is truncated"),
        (whole[:128], "is truncated"),
        (whole[:40], "is truncated"),
        (b"", "is not a .npy file: it is empty"),
        (b"1,2,3\n4,5,6\n", "is not a .npy file: it starts with b'1,2,3"),
        (written(np.savez, np.arange(3))[:-30], "is truncated or damaged"),
        (written(np.save, np.array([{}])), "Python objects"),
        (whole.replace(b"NUMPY\1", b"NUMPY\4"), "unknown version"),
        (whole.replace(b"NUMPY\1", b"NUMPY\2"), "its header has"),
        (whole.replace(b"(100,)", b"(-10,)"), "its shape is"),
        (whole.replace(b"descr", b"other"), "cannot be read"),
    ]:
        comm.barrier()
        if comm.rank == 0:
            (tmp_path / "bad.npy").write_bytes(content)
        with pytest.raises(ValueError, match=rf"bad\.npy.*{text}") as caught:
            ra.load(tmp_path / "bad.npy", over=comm)
        assert len(set(comm.all_gather_object(str(caught.value)))) == 1
    with pytest.raises(FileNotFoundError, match=r"none\.npy"):
        ra.load(tmp_path / "none.npy", over=comm)
    with pytest.raises(FileNotFoundError, match=r"none/a\.npy'"):
        ra.save(tmp_path / "none/a.npy", ra.zeros(3, over=comm))
    with pytest.raises(TypeError, match="cannot name dtype bfloat16"):
        ra.save(tmp_path / "a.npy", ra.zeros(3, "bfloat16", over=comm))


@pytest.mark.ranks(3)
def test_ranks_that_do_not_see_the_same_file(comm, tmp_path):
    (own := tmp_path / str(comm.rank)).mkdir()
    with contextlib.chdir(own):
        np.save("a.npy", x := np.ones(6, "f8" if comm.rank else "i8"))
        with pytest.raises(rm.MismatchError, match=r"here has int64\[6\] in 176 bytes"):
            ra.load("a.npy", over=comm)
        with pytest.raises(FileNotFoundError, match=r"'a\.npy'\nAll ranks must see the same"):
            ra.save("a.npy", ra.ones(9, over=comm))
        comm.barrier()
        assert os.listdir() == ["a.npy"]
        assert_equal(np.load("a.npy"), x)


@pytest.mark.ranks(3)
def test_the_longest_name_and_a_disk_that_is_full_on_one_rank(comm, tmp_path):
    path, limits = tmp_path / ("é" * 125 + "a.npy"), resource.getrlimit(resource.RLIMIT_FSIZE)
    ra.save(path, ra.arange(5, over=comm))
    try:
        if comm.rank == 2:
            resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
        with pytest.raises(OSError, match=r"too large: .*éa\.npy'"):
            ra.save(path, ra.ones(200_000, over=comm))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_equal(ra.load(path, over=comm), np.arange(5))
    assert os.listdir(tmp_path) == [path.name]


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_save_that_is_cut_short_leaves_the_earlier_file(tmp_path, is_killed):
    def main(comm):
        def fail(fd):
            if is_killed:
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError("no space left")

        if comm.rank == 1:
            os.fsync = fail
        ra.save(tmp_path / "a.npy", ra.ones(1000))

    np.save(tmp_path / "a.npy", np.arange(5))
    with pytest.raises(rm.PeerError if is_killed else OSError):
        rm.launch(main, 2)
    assert np.load(tmp_path / "a.npy").tolist() == [0, 1, 2, 3, 4]
    assert os.listdir(tmp_path) == ["a.npy"]


@pytest.mark.ranks(3)
def test_no_two_ranks_write_to_one_page(comm, tmp_path):
    """An NFS client may send whole pages, with stale bytes where another host has written."""
    pages = set()

    class Recorded(io.FileIO):
        def write(self, data):
            if data:
                pages.update(range(self.tell() >> 16, (self.tell() + len(data) - 1 >> 16) + 1))
            return super().write(data)

    rng = np.random.default_rng(0)
    for shape, dtype, options in [
        ((7,), "u1", {}),
        ((100_003,), "S7", {}),
        ((301, 499), "f4", {"split": 1}),
        ((300_000,), "u1", {"sizes": [2**16 - 128, 0, 300_128 - 2**16]}),
        ((4,), "S100000", {}),
        ((9_000_001,), "u1", {"sizes": [5, 8_999_990, 6]}),  # More than one slab.
    ]:
        x = np.frombuffer(rng.bytes(np.empty(shape, dtype).nbytes), dtype).reshape(shape)
        a = ra.shard(x, over=comm, **options)
        pages.clear()
        with mock.patch("rankmesh.array.storage.drafts.open", Recorded, create=True):
            ra.save(tmp_path / "a.npy", a)
        expected = written(np.save, x)
        assert (tmp_path / "a.npy").read_bytes() == expected
        writes = sorted(page for each in comm.all_gather_object(pages) for page in each)
        assert writes == list(range(-(-len(expected) // 2**16))), shape


@pytest.mark.ranks(3)
def test_only_a_regular_file_is_saved_or_loaded(comm, tmp_path):
    if comm.rank == 0:
        os.mkfifo(tmp_path / "pipe")
        os.symlink("pipe", tmp_path / "link")
        os.mknod(tmp_path / "socket", stat.S_IFSOCK | 0o600)
        with contextlib.suppress(PermissionError):
            os.mknod(tmp_path / "device", stat.S_IFCHR | 0o600, os.stat(os.devnull).st_rdev)
    comm.barrier()
    modes = {path: path.lstat().st_mode for path in sorted(tmp_path.iterdir())}
    for path in modes:
        kind = path.name.replace("link", "pipe")
        with pytest.raises(ValueError, match=f"is a {kind}, and save needs a regular file"):
            ra.save(path, ra.ones(5, over=comm))
        with pytest.raises(ValueError, match=f"is a {kind}, and load needs a regular file"):
            ra.load(path, over=comm)
    with pytest.raises(IsADirectoryError):
        ra.save(tmp_path, ra.ones(5, over=comm))
    assert {path: path.lstat().st_mode for path in tmp_path.iterdir()} == modes


@pytest.mark.ranks(3)
def test_records_of_many_fields(comm, tmp_path):
    for count, name in [(700, "field"), (700, "é"), (700, "温\\度"), (3000, "a long name")]:
        dtype = np.dtype([(f"{name}{index}", "i2") for index in range(count)])
        x = np.arange(4 * count, dtype="i2").view(dtype)
        ra.save(tmp_path / "a.npy", ra.shard(x, over=comm))
        with warnings.catch_warnings(action="ignore"):
            assert (tmp_path / "a.npy").read_bytes() == written(np.save, x)
        loaded = ra.load(tmp_path / "a.npy", over=comm)
        assert (loaded.dtype, loaded.local.tobytes()) == (dtype, x[loaded.bounds].tobytes())


def test_no_rank_needs_address_space_for_the_whole_file(tmp_path):
    source = """
        import resource, rankmesh.array as ra
        for rows in (4, 96):
            a = ra.zeros((rows, 2**20), "u1")
            a.local[:, -1] = rm.world().rank + 1
            ra.save("a.npy", a)
            del a
            total = int(ra.load("a.npy").local[:, -1].sum())
            if rows == 4:  # Everything is imported and mapped by now.
                used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
                resource.setrlimit(resource.RLIMIT_AS, (used + 72 * 2**20,) * 2)
        print(total)
    """
    assert jobs.run(tmp_path, 3, source).lines == ["32", "64", "96"]


@pytest.mark.exhaustive
def test_800_mib_on_4_ranks_of_600_mib_each(tmp_path):
    source = """
        import rankmesh.array as ra
        ra.save("a.npy", ra.ones((800, 2**20), "u1"))
        print(ra.load("a.npy").local.sum() >> 20)
    """
    command = ["prlimit", f"--as={600 * 2**20}", *jobs.RANKMESH, "run", "-n", 4]
    result = jobs.execute(
        [*command, jobs.write(tmp_path, source)], tmp_path, env={"OMP_NUM_THREADS": 1}
    )
    (tmp_path / "a.npy").unlink(missing_ok=True)
    assert result.lines == ["200"] * 4


@pytest.mark.ranks(3)
def test_an_unsupported_function_is_not_sent_to_one_block(comm):
    a = ra.arange(6, over=comm)
    for function in (np.poly, np.roots, np.trim_zeros, np.asarray):
        with pytest.raises(TypeError, match=r"gather\(\)") as caught:
            function(a)
        assert "local" not in str(caught.value)
