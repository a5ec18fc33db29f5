"""The locks of MPI.File: sieved writes, atomic mode, and ranks that stop under one."""

import errno
import fcntl
import os
import struct
import time
from unittest import mock

import jobs
import numpy as np
import pytest
from mpi.file_handles import create, deal, fails

pytestmark = pytest.mark.timeout(120)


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
