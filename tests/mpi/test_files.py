"""MPI.File's modes, hints, shared pointer and errors."""

import errno
import os
import resource
import signal
import struct
import threading
from unittest import mock

import jobs
import numpy as np
import pytest
from mpi.adapting import adapted
from mpi.file_handles import WAYS, create, deal, fails

import rankmesh as rm

pytestmark = pytest.mark.timeout(120)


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
