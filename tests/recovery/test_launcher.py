"""What `rankmesh run` says and returns when ranks are lost, and recovery with no launcher."""

import json
import random
import signal
import subprocess

import jobs
import pytest
import soak_recovery

CONTINUE, REPLACE = ("--on-failure", "continue"), ("--on-failure", "replace")
RESTARTS = "restarts = int(os.environ['TORCHELASTIC_RESTART_COUNT'])"


def test_survivors_outlast_the_grace_and_each_loss_takes_one_line(tmp_path):
    source = """
        comm = rm.world()
        if comm.rank == 0:
            child = subprocess.Popen(["sleep", "100"])
            print(child.pid)
            os.kill(os.getpid(), signal.SIGKILL)
        comm = comm.shrink()
        if comm.rank == 0:
            threading.Thread(target=time.sleep, args=(100,)).start()
            raise ValueError("bad\\nbatch")
        time.sleep(0.6)
        print("left", comm.shrink().size)
    """
    result = jobs.run(tmp_path, 3, source, *CONTINUE, "--grace", "0.1")
    child, left = result.out.splitlines()
    assert (result.code, left) == (0, "left 1")
    assert sorted(result.err.splitlines()) == [
        "rankmesh: rank 0 was killed by SIGKILL",
        "rankmesh: rank 1 raised ValueError: bad (job.py:10)",
    ]
    jobs.assert_gone([child])


def test_a_loss_that_a_survivor_does_not_handle_fails_the_job(tmp_path):
    source = """
        comm = rm.world()
        if comm.rank == 1:
            sys.exit(7)
        if comm.rank == 2:
            comm.recv(1)
    """
    result = jobs.run(tmp_path, 3, source, *CONTINUE)
    assert result.code == 7 and "rank 2 raised PeerError" in result.err


def test_repair_outlasts_replacements_that_die_while_they_start(tmp_path):
    source = f"""
        {RESTARTS}
        if os.environ["RANK"] == "0" and restarts < 3:
            os.kill(os.getpid(), signal.SIGKILL)
        comm = rm.world()
        comm = comm if comm.replaced else comm.repair()
        print(comm.replaced, comm.all_reduce(comm.rank + 1))
    """
    result = jobs.run(tmp_path, 2, source, *REPLACE, "--label", "--trace", "trace.json")
    assert (result.code, sorted(result.out.splitlines())) == (0, ["[0] (0,) 3", "[1] (0,) 3"])
    assert result.err.splitlines() == [
        f"rankmesh: rank 0 was killed by SIGKILL; replacing it (restart {count} of 3)"
        for count in (1, 2, 3)
    ]
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {event["pid"] for event in events} == {0, 1}
    assert [(e["pid"], e["ph"]) for e in events if e["name"] == "repair"] == [(1, "B"), (1, "E")]


@pytest.mark.parametrize("survivor", ["comm = comm.repair()", "time.sleep(100)"])
def test_a_rank_that_always_fails_ends_the_job_with_its_traceback(tmp_path, survivor):
    source = f"""
        if os.environ["RANK"] == "1":
            raise LookupError("no such shard")
        comm = rm.world()
        while True:
            {survivor}
    """
    result = jobs.run(tmp_path, 2, source, *REPLACE, "--max-restarts", "2", "--grace", "0.2")
    assert result.code == 1 and result.err.count("replacing it") == 2
    assert "rank 1 failed:\nTraceback" in result.err and 'raise LookupError("no' in result.err


def test_replacements_that_cannot_be_started_use_up_the_restarts(tmp_path):
    source = """
        import resource
        comm = rm.world()
        comm.barrier()
        if comm.rank == 1:
            resource.prlimit(os.getppid(), resource.RLIMIT_NOFILE, (3, 3))
            sys.exit(1)
        comm.repair()
    """
    result = jobs.run(tmp_path, 2, source, *REPLACE, "--max-restarts", "1100")
    assert result.code == 1 and result.err.count("rank 1 could not be started") == 1100


def test_max_restarts_alone_is_refused(tmp_path):
    result = jobs.run(tmp_path, 2, "", "--max-restarts", "5")
    assert result.code == 2 and "without --on-failure replace" in result.err


def test_with_no_launcher_a_rank_that_exits_after_the_shrink_is_cleared_up_too(tmp_path):
    source = """
        import atexit
        atexit.register(lambda: rank and sys.stdin.read())
        comm = rm.connect("store", rank, 2)
        if rank == 1:
            comm.empty(2**20)[:] = 1
            raise KeyError("gone")
        comm = comm.shrink()
        print("shrunk")
        request = comm.irecv(0)
        while os.fstat(comm._engine.job.segment.fd).st_blocks * 512 > 2**20:
            request.done()
            time.sleep(0.01)
    """
    with jobs.start_each(tmp_path, [0, 1], source, stdin=subprocess.PIPE) as (survivor, lost):
        survivor.expect("shrunk")
        lost.stdin.close()
        assert survivor.finish().code == 0


def test_ctrl_c_and_abort_end_the_job_and_replace_nobody(tmp_path):
    source = "comm = rm.world(); comm.barrier(); print('ready', comm.rank, 0); time.sleep(100)"
    with jobs.start(tmp_path, 2, source, *REPLACE) as job:
        job.expect("ready", 2)
        job.send_signal(signal.SIGINT)
        result = job.finish()
    assert result.code == 130 and "replacing" not in result.err
    source = "comm = rm.world(); comm.abort(5) if comm.rank else time.sleep(100)"
    result = jobs.run(tmp_path, 2, source, *REPLACE)
    assert result.code == 5 and "replacing" not in result.err


def test_status_shows_each_rank_once(tmp_path):
    source = f"""
        {RESTARTS}
        if os.environ["RANK"] == "1" and not restarts:
            sys.exit(1)
        print("ready", os.environ["RANK"], 0)
        rm.world()
        time.sleep(100)
    """
    with jobs.start(tmp_path, 2, source, *REPLACE) as job:
        job.expect("ready", 2)

        def status():
            shown = jobs.execute([*jobs.RANKMESH, "status", job.pid], tmp_path).out
            return "waits for repair()" in shown and shown

        rows = jobs.wait_until(status).splitlines()[2:]
    assert [row.split()[0] for row in rows] == ["0", "1"]


def test_the_adapter_recovers_as_fault_tolerant_mpi_does(tmp_path):
    source = """
        from mpi4py import MPI
        comm = MPI.COMM_WORLD.Dup()
        assert not comm.Is_revoked() and comm.Agree(-1) == -1
        assert comm.Shrink().size == 3 and not comm.Is_revoked()
        window = MPI.Win.Allocate(8, comm=MPI.COMM_WORLD)
        file = MPI.File.Open(MPI.COMM_WORLD, "file", MPI.MODE_CREATE | MPI.MODE_RDWR)
        comm.Agree(0)
        if comm.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            comm.recv(source=1 if comm.rank == 0 else 0)
        except MPI.Exception as error:
            kinds = {MPI.ERR_PROC_FAILED: "failed", MPI.ERR_REVOKED: "revoked"}
            assert isinstance(error, rm.PeerError) and "SIGKILL" in error.Get_error_string()
            kind = kinds[error.Get_error_class()]
            comm.Revoke()
        assert comm.Is_revoked() and not MPI.COMM_WORLD.Is_revoked()
        assert comm.Get_failed().Translate_ranks([0], comm.group) == [1] and comm.Ack_failed() == 1
        for call in (window.Fence, lambda: window.Lock(1), file.Close):
            try:
                sys.exit(f"{call} gave {call()}")
            except MPI.Exception as error:
                assert error.Get_error_class() == MPI.ERR_PROC_FAILED
        flags, shrunk = comm.Agree(6 if comm.rank else 3), comm.Shrink()
        print(kind, flags, shrunk.rank, shrunk.allreduce(comm.rank), type(shrunk).__name__)
    """
    result = jobs.run(tmp_path, 3, source, *CONTINUE, "--mpi4py")
    assert result.code == 0, result.err
    assert sorted(result.out.splitlines()) == ["failed 2 0 2 Intracomm", "revoked 2 1 2 Intracomm"]


def test_a_short_soak_with_replacements(tmp_path):
    soak_recovery.soak_replacing(tmp_path, random.Random(1), size=4, kills=8)


@pytest.mark.parametrize("has_launcher", [True, False])
def test_a_short_soak_without(tmp_path, has_launcher):
    soak_recovery.soak_shrinking(tmp_path, random.Random(2), 5, 4, has_launcher)
