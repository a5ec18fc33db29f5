"""MPI.File on every engine. tests/mpi has the rest, on one."""

import numpy as np
import pytest
from mpi.file_handles import WAYS, create, deal, fails


@pytest.mark.ranks(3)
def test_a_file_is_shared_on_every_engine(comm, tmp_path):
    path, whole = tmp_path / "data", np.arange(30_000)
    own = whole.reshape(-1, comm.size, 2)[:, comm.rank].flatten()
    for way in WAYS:
        MPI, file = create(comm, path, collective_buffering=way, cb_buffer_size=50_000)
        file.Set_size(0)
        deal(MPI, file, comm, MPI.LONG, 2)
        file.Write_all(own[:-10])
        file.Iwrite_all(own[-10:]).Wait()
        file.Sync()
        back = np.zeros_like(own)
        file.Read_at_all(0, back)
        assert np.array_equal(back, own)

        file.Set_view(whole.nbytes, MPI.LONG)
        file.Write_ordered(np.full(comm.rank + 1, comm.rank))
        file.Write_shared(np.full(1, comm.rank))
        with fails(MPI, "NOT_SAME", r"rank 2 +Set_size\(2\)"):
            file.Set_size(comm.rank)
        file.Close()
        written, ordered, shared = np.split(np.fromfile(path, int), [len(whole), -3])
        assert np.array_equal(written, whole) and ordered.tolist() == [0, 1, 1, 2, 2, 2]
        assert sorted(shared) == [0, 1, 2] and list(tmp_path.iterdir()) == [path]
