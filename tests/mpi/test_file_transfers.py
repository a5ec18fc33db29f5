"""What MPI.File reads and writes, against NumPy and against mpi4py on MPICH."""

import os
import pickle
import struct
import tracemalloc
from unittest import mock

import numpy as np
import pytest
from mpi import file_programs
from mpi.adapting import adapted
from mpi.file_handles import WAYS, create, deal, fails
from mpi.recording import record_on_mpich

pytestmark = pytest.mark.timeout(120)


@pytest.fixture(scope="module", params=[25, pytest.param(400, marks=pytest.mark.exhaustive)])
def on_mpich(tmp_path_factory, request):
    return record_on_mpich(file_programs, request.param, tmp_path_factory.mktemp("mpich"))


@pytest.mark.ranks(file_programs.RANKS)
def test_generated_programs_go_as_on_mpich(comm, on_mpich, tmp_path):
    expected = pickle.loads((on_mpich / str(comm.rank)).read_bytes())
    seen = file_programs.play_all(*adapted(comm), len(expected), tmp_path)
    assert file_programs.differences(seen, expected) == {}


@pytest.mark.ranks(4)
def test_a_checkpoint_with_ghost_cells_takes_few_system_calls(comm, path):
    whole = np.arange(40 * 50 * 6.0).reshape(40, 50, 6)
    starts, counts = [0, comm.rank // 2 * 25, comm.rank % 2 * 3], [40, 25, 3]
    own = np.pad(whole[:, starts[1] :, starts[2] :][:, :25, :3], 1, constant_values=-1)
    for hints in [{}, *({"collective_buffering": way} for way in WAYS)]:
        MPI, file = create(comm, path, cb_buffer_size=10_001, **hints)
        file.Set_size(0)
        filetype = MPI.DOUBLE.Create_subarray(whole.shape, counts, starts).Commit()
        interior = MPI.DOUBLE.Create_subarray(own.shape, counts, [1, 1, 1]).Commit()
        file.Set_view(0, MPI.DOUBLE, filetype)
        back = np.full_like(own, -1)
        with (
            mock.patch("os.pwrite", wraps=os.pwrite) as writes,
            mock.patch("os.preadv", wraps=os.preadv) as reads,
        ):
            file.Write_all([own, 1, interior])
            file.Read_at_all(0, [back, 1, interior])
        file.Close()
        assert 0 < writes.call_count <= 10 and 0 < reads.call_count <= 30  # For 1,000 runs.
        assert np.array_equal(back, own) and np.array_equal(np.fromfile(path), whole.ravel())


@pytest.mark.ranks(3)
def test_a_rank_that_owns_nothing_takes_part(comm, path):
    whole = np.arange(10.0).reshape(5, 2)
    own = whole[:, comm.rank : comm.rank + 1].flatten()
    for way in WAYS:
        MPI, file = create(comm, path, collective_buffering=way, cb_buffer_size=16)
        kinds, blocks = [MPI.DISTRIBUTE_BLOCK] * 2, [MPI.DISTRIBUTE_DFLT_DARG] * 2
        column = MPI.DOUBLE.Create_darray(3, comm.rank, whole.shape, kinds, blocks, [1, 3])
        file.Set_size(0)
        file.Set_view(0, MPI.DOUBLE, column.Commit())
        back = np.zeros_like(own)
        file.Write_all(own)
        file.Read_at_all(0, back)
        assert np.array_equal(back, own) and path.read_bytes() == whole.tobytes()
        with fails(MPI, "TYPE", "rank 2 +an empty filetype"):
            file.Write_all(np.zeros(1))


@pytest.mark.ranks(2)
def test_ranks_that_write_the_same_bytes_leave_the_holes_as_they_were(comm, path):
    """Their sizes add up to the length of what they span."""
    MPI, file = create(comm, path, collective_buffering="true")
    file.Write_at_all(0, np.arange(8, dtype="u1"))
    file.Set_view(0, MPI.BYTE, MPI.BYTE.Create_vector(2, 2, 6).Commit())
    file.Write_all(np.full(4, 9, "u1"))
    assert list(path.read_bytes()) == [9, 9, 2, 3, 4, 5, 9, 9]


@pytest.mark.ranks(3)
def test_a_read_at_the_end_counts_and_stores_only_what_is_there(comm, path):
    values = np.arange(50, dtype="i")
    if comm.rank == 0:
        values.tofile(path)
    for way in WAYS:
        for length, name in [(1, "Read"), (4, "Read_all"), (7, "Iread"), (60, "Read_all")]:
            MPI, file = create(comm, path, collective_buffering=way, cb_buffer_size=70)
            deal(MPI, file, comm, MPI.INT, length)
            own = values[values // length % comm.size == comm.rank]
            back, status = np.full((60, 2), -1, "i"), MPI.Status()
            spec = [back, 60, MPI.INT.Create_resized(0, 8).Commit()]
            if name == "Iread":
                file.Iread(spec).Wait(status)
            else:
                getattr(file, name)(spec, status)
            assert status.Get_count(MPI.INT) == file.Get_position() == len(own)
            assert back.T.tolist() == [[*own, *[-1] * (60 - len(own))], [-1] * 60]
            file.Read_at(1000, spec, status)
            file.Seek(2, MPI.SEEK_END)
            assert (status.count, file.Get_position()) == (0, len(own) + 2)
            file.Close()


@pytest.mark.ranks(2)
def test_runs_that_lie_far_apart_are_reached_without_reading_between_them(comm, path):
    for way in WAYS:
        MPI, file = create(comm, path, collective_buffering=way)
        file.Set_size(0)
        runs = MPI.INT.Create_hindexed([2, 1, 2], [0, 1 << 19, 1 << 36]).Commit()
        file.Set_view(8 * comm.rank, MPI.INT, runs)
        data, back = np.arange(5, dtype="i") + 10 * comm.rank, np.zeros(5, "i")
        file.Write_all(data)
        file.Read_at_all(0, back)
        assert back.tolist() == data.tolist() and file.size == (1 << 36) + 16
        assert np.fromfile(path, "i", offset=1 << 36).tolist() == [3, 4, 13, 14]
        assert path.stat().st_blocks < 200
        file.Close()


@pytest.mark.ranks(1)
def test_a_view_that_overlaps_itself_can_only_be_read(comm, path):
    MPI, world = adapted(comm)
    np.arange(12, dtype="i").tofile(path)
    twice = MPI.INT.Create_indexed([2, 3], [0, 1]).Commit()
    column = MPI.INT.Create_vector(3, 1, 4).Create_resized(0, 4).Commit()
    for size in ("12", "4096"):
        file = MPI.File.Open(world, path, info=MPI.Info.Create({"cb_buffer_size": size}))
        for filetype, expected in [
            (twice, [0, 1, 1, 2, 3, 4, 5, 5, 6, 7, 8, 9, 9, 10, 11]),
            (column, [0, 4, 8, 1, 5, 9, 2, 6, 10, 3, 7, 11, 4, 8]),
        ]:
            file.Set_view(0, MPI.INT, filetype)
            back, status = np.zeros(20, "i"), MPI.Status()
            file.Read_all(back, status)
            assert back[: status.Get_count(MPI.INT)].tolist() == expected
    _, file = create(comm, path)
    with fails(MPI, "TYPE", "overlap itself"):
        file.Set_view(0, MPI.INT, twice)
    file.Set_view(0, MPI.INT, column)
    with fails(MPI, "TYPE", "run into each other"):
        file.Write(np.zeros(4, "i"))


@pytest.mark.ranks(3)
def test_external32_is_big_endian_with_sizes_of_its_own(comm, path):
    record = np.dtype([("a", "h"), ("b", "d"), ("c", "l")], align=True)
    for way in WAYS:
        MPI, file = create(comm, path, collective_buffering=way, cb_buffer_size=29)
        fields = MPI.Datatype.Create_struct([1] * 3, [0, 8, 16], [MPI.SHORT, MPI.DOUBLE, MPI.LONG])
        packed = MPI.Datatype.Create_struct([1] * 3, [0, 2, 10], [MPI.SHORT, MPI.DOUBLE, MPI.LONG])
        for etype, datatype, dtype, stored in [
            (MPI.LONG, MPI.LONG, "l", ">i4"),
            (MPI.C_DOUBLE_COMPLEX, MPI.C_DOUBLE_COMPLEX, "D", ">c16"),
            (packed.Commit(), fields.Commit(), record, ">i2,>f8,>i4"),
        ]:
            file.Set_size(0)
            deal(MPI, file, comm, etype, 2, datarep="external32")
            whole = np.arange(-30, 30).astype(dtype)
            own = whole.reshape(-1, comm.size, 2)[:, comm.rank].flatten()
            back, status = np.zeros(len(own) + 1, dtype), MPI.Status()
            file.Write_all([own, datatype])
            file.Read_at_all(0, [back, datatype], status)
            assert path.read_bytes() == whole.astype(stored).tobytes()
            assert np.array_equal(back[:-1], own) and status.Get_count(datatype) == len(own)
            assert file.Get_type_extent(etype) == np.dtype(stored).itemsize
        file.Close()


@pytest.mark.ranks(2, timeout=10)
def test_a_value_that_does_not_fit_external32_fails_before_anything_is_written(comm, path):
    MPI, file = create(comm, path, cb_buffer_size=4096)
    file.Set_view(datarep="external32")
    longs = np.zeros(100_000, "l")
    longs[-1] = 2**40 + 5
    fields = MPI.Datatype.Create_struct([1, 1], [0, 8], [MPI.DOUBLE, MPI.LONG]).Commit()
    for bad in [
        longs,
        np.array([2**31], "l"),
        np.array([-(2**31) - 1], "l"),
        np.array([2**32], "L"),
        [np.array([2**16], "u4"), MPI.WCHAR],
        [np.array([(0.5, 1), (0.5, 2**31)], "d,l"), fields],
    ]:
        for call in (file.Write, file.Write_shared):
            with fails(MPI, "CONVERSION", "does not fit"):
                call(bad)
        for call in (file.Write_all, file.Write_ordered):
            with fails(MPI, "CONVERSION", "rank 1 .* does not fit"):
                call(bad if comm.rank else longs[:1])
    assert (file.size, file.Get_position(), file.Get_position_shared()) == (0, 0, 0)
    every_other = MPI.LONG.Create_vector(2, 1, 2).Commit()
    file.Write_all([np.array([-(2**31), 2**40, 2**31 - 1], "l"), 1, every_other])
    file.Write_all(np.array([2**32 - 1], "L"))
    file.Write_all([longs[-1:], MPI.INT64_T])
    assert struct.unpack(">iiIq", path.read_bytes()) == (-(2**31), 2**31 - 1, 2**32 - 1, 2**40 + 5)


@pytest.mark.ranks(1)
def test_short_system_calls_are_continued(comm, path):
    _, file = create(comm, path)
    write, read, data, back = os.pwrite, os.preadv, np.arange(5.0), np.zeros(5)

    def first_bytes(array):
        return memoryview(array).cast("B")[:3]

    with (
        mock.patch("os.pwrite", lambda number, x, at: write(number, first_bytes(x), at)),
        mock.patch("os.preadv", lambda number, xs, at: read(number, [first_bytes(*xs)], at)),
    ):
        file.Write(data)
        file.Read_at(0, back)
    assert np.fromfile(path).tolist() == back.tolist() == data.tolist()


@pytest.mark.measures_memory
@pytest.mark.ranks(2)
def test_memory_stays_bounded(comm, path):
    data = (np.arange(1 << 21) + comm.rank / 2).reshape(-1, 8)
    for way, datarep in zip(WAYS, ["native", "external32"], strict=True):
        MPI, file = create(comm, path, collective_buffering=way, cb_buffer_size=1 << 18)
        deal(MPI, file, comm, MPI.DOUBLE, 3, datarep=datarep)
        some = MPI.DOUBLE.Create_indexed([4, 2], [0, 6]).Commit()
        back = data * [0, 0, 0, 0, 1, 1, 0, 0]
        tracemalloc.start()
        try:
            file.Write_all([data, some])
            file.Read_at_all(0, [back, some])
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert np.array_equal(back, data) and peak < data.nbytes / 5
        file.Set_size(0)


@pytest.mark.exhaustive
@pytest.mark.timeout(600)
@pytest.mark.parametrize("length", [None, 256], ids=["contiguous", "dealt"])
@pytest.mark.ranks(2)
def test_transfers_over_2_gib(comm, path, length):
    count = (2**28 + 256) if comm.rank == 0 else 256
    data = np.arange(comm.rank, 2 * count, 2)
    MPI, file = create(comm, path, collective_buffering=str(bool(length)))
    if length:
        deal(MPI, file, comm, MPI.LONG, length)
    else:
        file.Set_view(0 if comm.rank else 256 * 8, MPI.LONG)
    status, last = MPI.Status(), data[-1]
    try:
        file.Write_all(data, status)
        assert status.count == data.nbytes
        assert np.fromfile(path, int, 1, offset=file.Get_byte_offset(count - 1)) == last
        data[:] = -1
        file.Read_at_all(0, data, status)
    finally:
        file.Set_size(0)
    assert status.Get_count(MPI.LONG) == count
    for start in range(0, count, 1 << 22):
        part = data[start : start + (1 << 22)]
        assert np.array_equal(part, 2 * np.arange(start, start + len(part)) + comm.rank)
