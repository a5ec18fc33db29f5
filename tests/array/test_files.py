import io
import os
import signal
import warnings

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
        (written(np.savez, np.arange(3)), "is a zip archive"),
        (written(np.save, np.array([{}])), "Python objects"),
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
