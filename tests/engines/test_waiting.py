"""What a waiting rank does with its core, and what it says when the wait is in vain."""

import os
import subprocess
import sys
import time

import jobs
import pytest

import rankmesh as rm


@pytest.mark.ranks(2)
def test_long_waits_stop_yielding_and_short_ones_start_again(comm):
    process = comm._engine.job.process

    def wait_for_sleeper(seconds):
        if comm.rank == 1:
            time.sleep(seconds)
        comm.barrier()
        return comm.broadcast(process.poll_seconds)

    assert [wait_for_sleeper(0.005) for _ in range(20)].count(100e-6) > 0
    assert any(wait_for_sleeper(0.0003) == 2e-3 for _ in range(2000))


def test_a_rank_stops_yielding_to_another_program():
    def main(comm):
        process, cpu = comm._engine.job.process, min(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cpu})
        assert not process.avoids_yields
        busy = f"import os\nwhile os.getppid() == {os.getpid()}: pass"
        with subprocess.Popen([sys.executable, "-S", "-c", busy]) as stranger:
            try:
                while not comm.all_reduce(process.avoids_yields, op="max"):
                    time.sleep(0.0005 * comm.rank)
            finally:
                stranger.kill()
        jobs.wait_until(lambda: not process.avoids_yields, "the next trial")

    rm.launch(main, 2)


def test_a_deadlock_names_the_tag_that_is_waiting():
    def main(comm):
        comm.send(0, 1 - comm.rank, tag=3 + comm.rank)
        with pytest.raises(rm.DeadlockError) as raised:
            comm.recv(1 - comm.rank, tag=5)
        return str(raised.value)

    report = rm.launch(main, 2)[0]
    assert "waiting for rank 1; a message from rank 1 with tag 4 is waiting" in report
    assert "waiting for rank 0; a message from rank 0 with tag 3 is waiting" in report
