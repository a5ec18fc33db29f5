"""What MPI 4 has added: sessions, splitting by hardware, and partitioned messages."""

import os

import jobs
import pytest

PRELUDE = """import os, numpy as np; from mpi4py import MPI; comm = MPI.COMM_WORLD
def error_of(call, *args):
    try:
        call(*args)
    except MPI.Exception as error:
        return str(error)
"""


def run(directory, n, source):
    script = jobs.write(directory, source, prelude=PRELUDE)
    return jobs.execute([*jobs.RANKMESH, "run", "--mpi4py", "-n", n, script], directory)


def test_a_session_gives_the_world(tmp_path):
    source = """
        session = MPI.Session.Init()
        for name in map(session.Get_nth_pset, range(session.Get_num_psets())):
            group = MPI.Group.Create_from_session_pset(session, name)
            made = MPI.Intracomm.Create_from_group(group)
            print(name, made.allgather(comm.rank), session.Get_pset_info(name)["mpi_size"])
        assert "mpi://WORLD" in error_of(session.Create_group, "mpi://OTHER")
        session.Finalize()
        assert "null" in error_of(session.Get_num_psets)
    """
    expected = ["mpi://SELF [0] 1", "mpi://SELF [1] 1", *["mpi://WORLD [0, 1] 2"] * 2]
    assert run(tmp_path, 2, source).lines == expected


def test_ranks_split_by_the_hardware_that_they_are_bound_to(tmp_path):
    if len(cpus := sorted(os.sched_getaffinity(0))) < 2:
        pytest.skip("needs two CPUs")
    source = f"""
        first, second = {cpus[:2]}
        os.sched_setaffinity(0, [[first], [second], [first], [first, second]][comm.rank])

        def members(kind, **hints):
            part = comm.Split_type(kind, -comm.rank, info := MPI.Info.Create(hints))
            if part and kind == MPI.COMM_TYPE_HW_UNGUIDED:
                assert MPI.Get_hw_resource_info()[info["mpi_hw_resource_type"]] == "true"
            return comm.allgather(part.allgather(comm.rank) if part else None)

        by_cpu = [[2, 0], [1], [2, 0], None]
        assert members(MPI.COMM_TYPE_HW_GUIDED, mpi_hw_resource_type="hwloc://PU") == by_cpu
        assert members(MPI.COMM_TYPE_HW_UNGUIDED) == by_cpu
        guided = MPI.COMM_TYPE_RESOURCE_GUIDED
        assert members(guided, mpi_hw_resource_type="mpi_shared_memory") == [[3, 2, 1, 0]] * 4
        assert members(guided, mpi_pset_name="mpi://SELF") == [[0], [1], [2], [3]]
        assert members(guided, mpi_hw_resource_type="abacus") == [None] * 4
        some = members(MPI.COMM_TYPE_HW_UNGUIDED if comm.rank % 2 == 0 else MPI.UNDEFINED)
        assert some == [None] * 4  # No part has fewer ranks than all that asked.
        print(MPI.Get_hw_resource_info()["hwloc://PU"])
    """
    assert run(tmp_path, 4, source).lines == ["false", "true", "true", "true"]


def test_partitioned_messages_match_in_the_order_of_their_preparation(tmp_path):
    source = """
        xs, status = np.zeros((2, 6)), MPI.Status()
        if comm.rank == 2:
            first, second = sends = [comm.Psend_init([x, 2, MPI.DOUBLE], 3, 1, 7) for x in xs]
            assert "not started" in error_of(first.Pready, 0)
            comm.send("plain", 1, 7)
            for turn in range(2):
                MPI.Prequest.Startall(sends)
                xs[1] = turn + 10
                second.Pready_range(0, 2)
                first.Pready_list([2, 0])
                assert "ready already" in error_of(first.Pready, 0) and not first.Test()
                assert "from 0 to 2" in error_of(first.Pready, 3)
                xs[0] = turn
                first.Pready(1)
                MPI.Request.Waitall(sends)
        elif comm.rank == 1:
            receives = [comm.Precv_init(x, 2, 2, 7) for x in xs]
            for turn in range(2):
                MPI.Prequest.Startall(receives)
                while not receives[1].Parrived(1):
                    pass
                assert (xs[1] == turn + 10).all()
                MPI.Request.Waitall(receives, [status])
                assert (xs[0] == turn).all() and (status.source, status.tag) == (2, 7)
            print(comm.recv())
        else:
            held = [comm.Psend_init(xs, 1, 0) for _ in range(16)]
            assert "different tags" in error_of(comm.Psend_init, xs, 1, 0)
            held[0].Free()
            assert comm.Psend_init(xs, 1, 0)
        comm.Barrier()
    """
    assert run(tmp_path, 3, source).lines == ["plain"]


@pytest.mark.exhaustive
def test_waiting_for_a_partition_that_is_never_ready_is_a_deadlock(tmp_path):
    source = "send = comm.Psend_init(np.ones(2), 2, 0); send.Start(); send.Pready(0); send.Wait()"
    result = run(tmp_path, 1, source)
    assert "DeadlockError" in result.err and "partitions that are not ready" in result.err
