"""MPI.File on real processes, against NumPy and against mpi4py on MPICH."""

import errno
import fcntl
import os
import pickle
import resource
import signal
import struct
import threading
import time
import tracemalloc
from unittest import mock

import jobs
import numpy as np
import pytest
from mpi import file_programs

import rankmesh as rm

pytestmark = pytest.mark.timeout(120)
WAYS = ["true", "false"]  # Of the hint `collective_buffering`.


def adapted(comm):
    from rankmesh import MPI
    from rankmesh.MPI.context import Context

    return MPI, MPI.Intracomm._of(Context(comm.dup()))


def create(comm, path, **hints):
    MPI, world = adapted(comm)
    info = MPI.Info.Create({key: str(value) for key, value in hints.items()})
    return MPI, MPI.File.Open(world, path, MPI.MODE_RDWR | MPI.MODE_CREATE, info)


def fails(MPI, name, match=None):
    def has_class(error):
        return error.error_class == getattr(MPI, f"ERR_{name}")

    return pytest.raises(MPI.Exception, match=match, check=has_class)


def deal(MPI, file, comm, etype, length=1, **options):
    """Sets a view of every `comm.size`-th block of `length` etypes."""
    block = etype.Create_subarray([comm.size * length], [length], [comm.rank * length])
    file.Set_view(0, etype, block.Commit(), **options)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data"


@pytest.fixture(scope="module", params=[25, pytest.param(400, marks=pytest.mark.exhaustive)])
def on_mpich(tmp_path_factory, request):
    directory = tmp_path_factory.mktemp("mpich")
    arguments = "-m", "mpi4py", file_programs.__file__, directory, request.param
    result = jobs.mpiexec(directory, file_programs.RANKS, *arguments)
    assert result.code == 0, result.err
    return directory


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


@pytest.mark.ranks(2)
def test_a_sieved_write_undoes_no_write_through_another_handle(comm, path):
    MPI, file = create(comm.subgroup([comm.rank]), path)
    if comm.rank == 0:
        deal(MPI, file, comm, MPI.BYTE)
        write = os.pwrite

        def write_late(*arguments):
            """The holes have been read by now."""
            comm.send_object(None, 1)
            time.sleep(0.1)
            return write(*arguments)

        with mock.patch("os.pwrite", write_late):
            file.Write(b"ace")
    else:
        comm.recv_object(0)
        file.Write_at(1, b"b")
    comm.barrier()
    assert path.read_bytes() == b"abc\0e"


def no_locks(number, command, lock):
    raise OSError(errno.ENOLCK, "no locks")


def locks_of_this_host(number, command, lock):
    return struct.pack("h", fcntl.F_UNLCK) + lock[2:]


@pytest.mark.parametrize("locking", [no_locks, locks_of_this_host])
@pytest.mark.ranks(3)
def test_unless_all_ranks_see_the_locks_no_hole_is_written(comm, path, locking):
    with mock.patch("fcntl.fcntl", locking if comm.rank == 1 else fcntl.fcntl):
        MPI, file = create(comm, path)
        deal(MPI, file, comm, MPI.INT)
        with mock.patch("os.pwrite", wraps=os.pwrite) as writes:
            file.Write(np.arange(comm.rank, 15, 3, dtype="i"))
        assert [len(call.args[1]) for call in writes.call_args_list] == [4] * 5
        file.Write_all(np.arange(15 + comm.rank, 30, 3, dtype="i"))
        file.Set_view(120, MPI.INT)
        file.Write_ordered(np.array([30 + comm.rank], "i"))
        with fails(MPI, "UNSUPPORTED_OPERATION", "shared pointer needs locks"):
            file.Write_shared(np.zeros(1, "i"))
        file.atomicity = True
        with fails(MPI, "UNSUPPORTED_OPERATION", "atomic mode needs locks"):
            file.Write(np.zeros(1, "i"))
    assert np.fromfile(path, "i").tolist() == list(range(33))


@pytest.mark.ranks(2)
def test_a_lock_of_the_programs_own_makes_no_rank_wait_for_good(comm, path):
    MPI, file = create(comm, path)
    with open(path, "r+b") as plain:
        if comm.rank == 0:
            fcntl.lockf(plain, fcntl.LOCK_EX)
        with (
            mock.patch("rankmesh.MPI.files.locks.SECONDS_FOR_OTHER_LOCKS", 0.02),
            fails(MPI, "FILE_IN_USE", f"rank 1 .* process {comm.broadcast_object(os.getpid())} "),
        ):
            file.Write_at_all(comm.rank, b"a")
    file.Write_at_all(1 + comm.rank, b"b")
    assert path.read_bytes() == b"abb"


def lock_description(plain, length):
    fcntl.fcntl(plain, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, 0, length, 0))


@pytest.mark.ranks(2, timeout=10)
def test_a_lock_of_a_description_ends_a_wait_unless_it_may_be_a_slow_ranks(comm, path):
    MPI, file = create(comm, path)
    with mock.patch("rankmesh.MPI.files.locks.SECONDS_FOR_OTHER_LOCKS", 0.02):
        with open(path, "r+b") as plain:
            if comm.rank == 0:
                lock_description(plain, 0)
            with fails(MPI, "FILE_IN_USE", "ranks 0.*1 .* some process keeps"):
                file.Write_at_all(comm.rank, b"a")
        with open(path, "r+b") as plain:
            if comm.rank == 0:
                lock_description(plain, 2)
            comm.barrier()
            if comm.rank == 0:
                with fails(MPI, "FILE_IN_USE", "this process keeps"):
                    file.Write_at(0, b"a")
                time.sleep(0.1)
            else:
                file.Write_at(1, b"b")
    file.Sync()
    assert path.read_bytes() == b"\0b"


@pytest.mark.parametrize("name", ["Write", "Write_shared"])
def test_the_timeout_ends_a_wait_for_a_rank_that_is_stuck_under_a_lock(tmp_path, name):
    source = f"""
        from rankmesh import MPI
        from rankmesh.MPI.files import opening
        rank, write = MPI.COMM_WORLD.rank, os.pwrite
        def meet(place):  # With no time limit, unlike a barrier.
            open(place + str(rank), "w").close()
            while not os.path.exists(place + str(1 - rank)):
                time.sleep(0.005)
        def write_late(*arguments):
            meet("locked")
            meet("tried")
            return write(*arguments)
        meet("imported")
        file = MPI.File.Open(MPI.COMM_WORLD, "data", MPI.MODE_RDWR | MPI.MODE_CREATE)
        file.atomicity = True
        if rank:
            os.pwrite = write_late
            file.{name}(b"x")
        else:
            meet("locked")
            try:
                file.{name}(b"y")
            except rm.TimeoutError as error:
                print("waiting for a lock" in str(error), flush=True)
            meet("tried")
        file.Close()
    """
    result = jobs.run(tmp_path, 2, source, "--timeout", "0.5")
    assert (result.code, result.out) == (0, "True\n"), result.err
    assert (tmp_path / "data").read_bytes() == b"x"


def test_a_fork_cannot_use_a_file(tmp_path):
    source = """
        from rankmesh import MPI
        file = MPI.File.Open(MPI.COMM_WORLD, "data", MPI.MODE_RDWR | MPI.MODE_CREATE)
        if file.group_rank == 0:
            if not os.fork():
                for call in (file.Write_shared, file.Write, lambda _: file.Close()):
                    try:
                        call(b"child")
                    except rm.Error as error:
                        print("is a fork" in str(error), flush=True)
                os._exit(0)
            os.wait()
        file.Write_shared(b"x")
        file.Close()
    """
    result = jobs.run(tmp_path, 2, source)
    assert (result.code, result.out) == (0, "True\n" * 3), result.err
    assert (tmp_path / "data").read_bytes() == b"xx"


@pytest.mark.ranks(2, timeout=10)
def test_a_signal_handler_cannot_use_the_file_whose_call_it_interrupts(comm, path):
    MPI, file = create(comm, path)
    deal(MPI, file, comm, MPI.BYTE)
    refusals = []

    def handle(*_):
        with fails(MPI, "FILE_IN_USE", "signal handler") as caught:
            file.Write_shared(b"!")
        refusals.append(caught)

    def read_interrupted(*arguments, read=os.preadv):
        """The pointer, or the holes of a sieved write."""
        count = read(*arguments)
        signal.raise_signal(signal.SIGUSR1)
        return count

    before = signal.signal(signal.SIGUSR1, handle)
    try:
        for is_atomic in (False, True):
            file.atomicity = is_atomic
            for call in (file.Write_shared, file.Write, lambda _: file.Get_position_shared()):
                refusals.clear()
                with mock.patch("os.preadv", read_interrupted):
                    call(b"abc")
                assert refusals
    finally:
        signal.signal(signal.SIGUSR1, before)
    file.Sync()
    assert file.Get_position_shared() == 12 and b"!" not in path.read_bytes()


@pytest.mark.ranks(2)
def test_copies_on_hosts_that_share_no_directory_can_only_be_read(comm, path):
    MPI, world = adapted(comm)
    own, open_any = path.with_name(str(comm.rank)), os.open
    own.mkdir()
    (own / "data").write_bytes(b"ab")

    def open_on_own_disk(name, *arguments):
        return open_any(own / os.path.basename(name), *arguments)

    with mock.patch("os.open", open_on_own_disk):
        with fails(MPI, "NOT_SAME", "rank 1 .* is not the file that rank 0 has"):
            MPI.File.Open(world, path, MPI.MODE_RDWR)
        file, back = MPI.File.Open(world, path), bytearray(2)
    file.Read_all(back)
    assert back == b"ab"


@pytest.mark.ranks(2)
def test_an_atomic_read_sees_all_of_a_write_or_none(comm, path):
    MPI, file = create(comm, path, cb_buffer_size=64)
    file.Set_view(0, MPI.INT, MPI.INT.Create_vector(40, 1, 2).Commit())
    file.Set_atomicity(True)
    data = np.zeros(40, "i")
    file.Write_at_all(0, data)
    write = os.pwrite

    def write_slowly(*arguments):
        comm.send_object(None, 1)
        time.sleep(0.01)
        return write(*arguments)

    if comm.rank == 0:
        with mock.patch("os.pwrite", write_slowly):
            file.Write_at(0, data + 1)
    else:
        comm.recv_object(0)
        comm.recv_object(0)  # The first part is written.
        file.Read_at(0, data)
        assert data.tolist() == [1] * 40
    file.Close()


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


@pytest.mark.ranks(3)
def test_the_shared_pointer_advances_while_a_rank_is_in_no_call(comm, path):
    MPI, file = create(comm, path)
    file.Set_view(0, MPI.INT)
    assert os.listdir(path.parent) == ["data"]

    def append(first):
        for value in range(first, first + 100):
            file.Write_shared(np.full(3, value, "i"))

    if comm.rank == 0:
        jobs.wait_until(lambda: path.stat().st_size == 400 * 12)
    else:
        thread = threading.Thread(target=append, args=[200 * comm.rank + 100])
        thread.start()
        append(200 * comm.rank)
        thread.join()
    file.Sync()
    records = np.fromfile(path, "i").reshape(-1, 3).tolist()
    assert sorted(records) == [[value] * 3 for value in range(200, 600)]
    assert file.Get_position_shared() == 1200


@pytest.mark.ranks(2)
def test_the_pointer_of_a_read_only_directory_is_kept_in_the_temporary_one(comm, path):
    open_any, temporary = os.open, path.with_name("temporary")
    temporary.mkdir(exist_ok=True)

    def open_no_other_here(name, *arguments):
        if name != str(path) and os.path.dirname(name) == str(path.parent):
            raise OSError(errno.EROFS, "read-only")
        return open_any(name, *arguments)

    with (
        mock.patch("os.open", open_no_other_here),
        mock.patch.dict(os.environ, TMPDIR=str(temporary)),
    ):
        _, file = create(comm, path)
    file.Write_shared(b"ab"[comm.rank :][:1])
    file.Sync()
    assert sorted(path.read_bytes()) == list(b"ab") and os.listdir(temporary) == []


@pytest.mark.ranks(2)
def test_a_file_opens_where_its_pointer_cannot_be_made(comm, path):
    open_any = os.open

    def open_only_the_data(name, *arguments):
        if name != str(path):
            raise OSError(errno.EROFS, "read-only")
        return open_any(name, *arguments)

    with mock.patch("os.open", open_only_the_data):
        MPI, file = create(comm, path)
    file.Set_view(comm.rank)
    file.Write_all(b"ab"[comm.rank :][:1])
    assert path.read_bytes() == b"ab"
    for call in (file.Write_shared, file.Write_ordered):
        with fails(MPI, "UNSUPPORTED_OPERATION", "no shared pointer"):
            call(b"c")


@pytest.mark.ranks(2)
def test_modes(comm, path):
    MPI, world = adapted(comm)
    new, own = MPI.MODE_WRONLY | MPI.MODE_CREATE | MPI.MODE_EXCL, b"ab"[comm.rank :][:1]
    descriptors = os.listdir("/proc/self/fd")
    file = MPI.File.Open(world, [str(path), bytes(path)][comm.rank], new | MPI.MODE_SEQUENTIAL)
    file.Write_ordered(own)
    file.Set_view(MPI.DISPLACEMENT_CURRENT, MPI.SHORT)
    file.Write_ordered(own * 2)
    for call in (lambda: file.Write(own * 2), lambda: file.Seek(0), lambda: file.Set_size(0)):
        with fails(MPI, "UNSUPPORTED_OPERATION", "MODE_SEQUENTIAL"):
            call()
    with fails(MPI, "ACCESS"):
        file.Read_shared(bytearray(2))
    copy = MPI.File(file)
    file.Close()
    for closed in (file, copy):
        with fails(MPI, "FILE"):
            closed.Write_shared(own)
    assert not file and path.read_bytes() == b"abaabb"
    with fails(MPI, "FILE_EXISTS"):
        MPI.File.Open(world, path, new)

    os.chdir(path.parent)
    amode = MPI.MODE_RDONLY | MPI.MODE_APPEND | MPI.MODE_DELETE_ON_CLOSE
    file = MPI.File.Open(world, "ufs:data", amode)
    os.chdir("/")
    assert (file.Get_position(), file.Get_position_shared(), file.amode) == (6, 6, amode)
    with fails(MPI, "READ_ONLY"):
        file.Write_all(own)
    file.Close()
    assert os.listdir(path.parent) == [] and len(os.listdir("/proc/self/fd")) <= len(descriptors)
    for amode in (0, MPI.MODE_RDONLY | MPI.MODE_CREATE, MPI.MODE_RDWR | MPI.MODE_WRONLY, 8 | 1024):
        with fails(MPI, "AMODE"):
            MPI.File.Open(world, path, amode)
    with fails(MPI, "BAD_FILE"):
        MPI.File.Open(world, path.parent)
    with fails(MPI, "NO_SUCH_FILE"):
        MPI.File.Delete(path)


@pytest.mark.ranks(2)
def test_sizes_hints_and_handlers(comm, path):
    MPI, file = create(comm, path, file_perm="600", striping_unit=4)
    sizes = []
    for change, size in [(file.Preallocate, 9), (file.Preallocate, 4), (file.Set_size, 2)]:
        change(size)
        sizes.append(file.size)
    assert sizes == [9, 9, 2] and path.stat().st_mode & 0o777 == 0o600
    file.Set_info(MPI.Info.Create({"cb_buffer_size": "77"}))
    assert dict(file.info) == {"cb_buffer_size": "77", "file_perm": "600", "striping_unit": "4"}
    assert (file.group_rank, file.group_size, file.group.size) == (comm.rank, 2, 2)
    MPI.FILE_NULL.Set_errhandler(MPI.ERRORS_ARE_FATAL)
    try:
        _, later = create(comm, path)
    finally:
        MPI.FILE_NULL.Set_errhandler(MPI.ERRORS_RETURN)
    file.Call_errhandler(MPI.ERR_IO)
    with fails(MPI, "IO"):
        later.Call_errhandler(MPI.ERR_IO)

    name = f"plain {os.urandom(4).hex()}"
    MPI.Register_datarep(name, None, None, lambda datatype: 4)
    with fails(MPI, "DUP_DATAREP"):
        MPI.Register_datarep(name, None, None, lambda datatype: 4)
    _, alone = create(comm.subgroup([comm.rank]), path.with_name(name))
    alone.Set_view(0, MPI.INT, datarep=name)
    alone.Write(np.array([7], "i"))
    assert path.with_name(name).read_bytes() == struct.pack("i", 7)
    with fails(MPI, "CONVERSION"):
        alone.Set_view(0, MPI.DOUBLE, datarep=name)


@pytest.mark.ranks(1)
def test_bad_arguments_change_nothing(comm, path):
    MPI, file = create(comm, path)
    pair, ints = MPI.INT.Create_contiguous(2).Commit(), np.zeros(2, "i")
    file.Set_view(4, pair)
    backwards = MPI.INT.Create_indexed([1, 1], [1, 0]).Commit()
    for name, call in [
        ("ARG", lambda: file.Write_at(-1, ints)),
        ("ARG", lambda: file.Write_at(2**62, ints)),
        ("ARG", lambda: file.Seek(-1, MPI.SEEK_CUR)),
        ("ARG", lambda: file.Seek(0, os.SEEK_END)),
        ("ARG", lambda: file.Set_size(-1)),
        ("ARG", lambda: file.Set_view(MPI.DISPLACEMENT_CURRENT)),
        ("ARG", lambda: file.Set_view(0, MPI.DOUBLE, MPI.INT)),
        ("TYPE", lambda: file.Set_view(0, MPI.INT, backwards)),
        ("TYPE", lambda: file.Set_view(0, MPI.INT, MPI.INT.Create_contiguous(2))),
        ("TYPE", lambda: file.Write(np.zeros(2, "q"))),
        ("UNSUPPORTED_DATAREP", lambda: file.Set_view(datarep="xdr")),
        ("INFO_VALUE", lambda: file.Set_info(MPI.Info.Create({"cb_buffer_size": "0"}))),
        ("IO", lambda: file.Write(ints[:1])),
        ("IO", lambda: file.Write_all_end(ints)),
    ]:
        with fails(MPI, name):
            call()
    assert (file.size, file.Get_position(), file.Get_byte_offset(1)) == (0, 0, 12)
    file.Write_all_begin(ints)
    with fails(MPI, "IO", "before Write_all_end"):
        file.Read_all(ints)


@pytest.mark.ranks(3)
def test_ranks_that_disagree_all_raise_and_stay_in_step(comm, path):
    MPI, file = create(comm, path)
    _, world = adapted(comm)
    odd, new = comm.rank == 1, MPI.MODE_RDWR | MPI.MODE_CREATE
    for call, shown in [
        (lambda: MPI.File.Open(world, f"{path}{odd}", new), "dataTrue"),
        (lambda: MPI.File.Open(world, f"{path}2", new | odd * MPI.MODE_EXCL), "MODE_EXCL"),
        (lambda: file.Set_size(5 + odd), r"Set_size\(6\)"),
        (lambda: file.Preallocate(5 + odd), r"Preallocate\(6\)"),
        (lambda: file.Set_atomicity(odd), r"Set_atomicity\(True\)"),
        (lambda: file.Seek_shared(int(odd)), r"Seek_shared\(1, SEEK_SET\)"),
        (lambda: file.Set_view(0, MPI.INT if odd else MPI.BYTE), "extent 4"),
        (lambda: (file.Write_ordered if odd else file.Write_all)(b"x"), "Write_ordered"),
        (lambda: file.Close() if odd else file.Sync(), "Close"),
    ]:
        line = f"test_files.py:{call.__code__.co_firstlineno}"
        with fails(MPI, "NOT_SAME", rf"ranks 0, 2 .*{line}\n +rank 1 .*{shown}.*{line}") as caught:
            call()
        assert isinstance(caught.value, rm.MismatchError)
    with pytest.raises(rm.MismatchError):
        world.allgather(None) if odd else MPI.File.Open(world, path)
    with pytest.raises(TypeError) if odd else fails(MPI, "ARG", "rank 1 +TypeError"):
        file.Write_at_all(0.5 if odd else 0, b"x")
    file.Close()
    assert os.listdir(path.parent) == ["data"] and path.read_bytes() == b""


@pytest.mark.ranks(3)
def test_an_error_of_one_ranks_system_call_reaches_all(comm, path):
    MPI, world = adapted(comm)
    data = np.arange(3000) + 3000 * comm.rank

    def on_rank_1(function, number):
        error = OSError(number, os.strerror(number)) if comm.rank == 1 else None
        return mock.patch(f"os.{function}", wraps=getattr(os, function), side_effect=error)

    with fails(MPI, "NO_SUCH_FILE", "rank 0 +cannot open .*missing"):
        create(comm, path / "missing")
    with on_rank_1("open", errno.EACCES), fails(MPI, "ACCESS", "rank 1 +cannot open"):
        create(comm, path)
    for way in WAYS:
        _, file = create(comm, path, collective_buffering=way, cb_buffer_size=4096)
        deal(MPI, file, comm, MPI.LONG)
        for call in (file.Write_all, file.Write_all_begin, file.Write_ordered):
            with on_rank_1("pwrite", errno.ENOSPC), fails(MPI, "NO_SPACE", "rank 1 +cannot write"):
                call(data)
        file.Write_all(data)
        with on_rank_1("preadv", errno.EIO), fails(MPI, "IO", "rank 1 +cannot read"):
            file.Read_at_all(0, data.copy())
        with on_rank_1("fsync", errno.EDQUOT), fails(MPI, "QUOTA", "rank 1 +cannot sync"):
            file.Sync()
        file.Close()
    assert np.array_equal(np.fromfile(path, int, 9000), np.arange(9000).reshape(3, -1).T.ravel())
    assert os.listdir(path.parent) == ["data"]

    file = MPI.File.Open(world, path, MPI.MODE_WRONLY)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**40 + 25, limits[1]))
    try:
        with fails(MPI, "IO", "rank 2 +cannot write .* too large"):  # It writes 5 of its 10 bytes.
            file.Write_at_all(2**40 + 10 * comm.rank, bytes(10))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
        file.Set_size(0)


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


@pytest.mark.ranks(2)
def test_a_non_blocking_collective_waits_for_nobody_and_is_checked_by_the_next(comm, path):
    MPI, file = create(comm, path)
    if comm.rank:
        comm.recv_object(0)
    request = file.Iwrite_at_all(comm.rank, b"ab"[comm.rank :][:1])
    if comm.rank == 0:
        comm.send_object(None, 1)
    request.Wait()
    file.Sync()
    assert path.read_bytes() == b"ab"

    (file.Iread_all if comm.rank else file.Iwrite_all)(bytearray(0)).Wait()
    with fails(MPI, "NOT_SAME", r"(?s)Iwrite_all.*Iread_all"):
        file.Sync()
    if comm.rank:
        with fails(MPI, "ARG"):
            file.Iwrite_at_all(-1, b"x")
    else:
        file.Iwrite_at_all(0, b"x").Wait()
    with fails(MPI, "ARG", "Iwrite_at_all failed .*\n +rank 1"):
        file.Close()
    assert not file


@pytest.mark.ranks(3, timeout=10)
def test_a_skipped_non_blocking_collective_raises_on_all_and_leaves_them_in_step(comm, path):
    MPI, file = create(comm, path)
    for counts, call in [([1, 0, 0], file.Sync), ([2, 0, 1], file.Sync), ([1, 1, 0], file.Close)]:
        for _ in range(counts[comm.rank]):
            file.Iwrite_at_all(0, b"x").Wait()
        for _ in range(max(counts)):
            with fails(MPI, "NOT_SAME", rf"(?s)Iwrite_at_all.*{call.__name__}"):
                call()
            comm.barrier()
        file.Sync()
    file.Close()


def test_a_rank_that_is_killed_under_a_lock_holds_up_nobody_and_leaves_no_file(tmp_path):
    source = """
        from rankmesh import MPI
        file = MPI.File.Open(MPI.COMM_WORLD, "data", MPI.MODE_RDWR | MPI.MODE_CREATE)
        if file.group_rank:
            os.pwrite = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        try:
            file.Write_at_all(0, b"x")
        except rm.PeerError as error:
            file.Write_at(0, b"y")
            print("lost", error.rank, flush=True)
    """
    assert jobs.run(tmp_path, 2, source).out == "lost 1\n"
    assert sorted(os.listdir(tmp_path)) == ["data", "job.py"]
    assert (tmp_path / "data").read_bytes() == b"y"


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
