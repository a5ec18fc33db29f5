"""A forked process behaves as a fresh one does."""

import os
import signal
import sys

import jobs
import pytest
from forking import ForkServer, forking_ranks

import rankmesh as rm

pytestmark = pytest.mark.xdist_group("forking")


@pytest.fixture(scope="module")
def server():
    yield (started := ForkServer(with_torch=False))
    started.close()


def test_a_rank_is_the_launchers_child_and_has_done_its_imports(server, monkeypatch):
    def main(comm):
        return os.getppid(), os.getpgrp() == os.getpid(), "ml_dtypes" in sys.modules, os.getenv("A")

    monkeypatch.setenv("A", "set since")
    with forking_ranks(lambda: server.address):
        assert rm.launch(main, 2) == [(os.getpid(), True, True, "set since")] * 2
        with pytest.raises(rm.PeerError, match="rank 0 was killed by SIGKILL"):
            rm.launch(lambda comm: os.kill(os.getpid(), signal.SIGKILL), 1)


@pytest.mark.parametrize(
    ("ending", "code"),
    [("", 0), ("sys.exit(3)", 3), ("1 / 0", 1), ("os.kill(os.getpid(), 9)", 137)],
)
def test_a_script_has_the_stand_ins_network_and_gives_it_its_status(server, tmp_path, ending, code):
    script = jobs.write(tmp_path, f"print(os.readlink('/proc/self/ns/net'))\n{ending}")
    result = jobs.on_loopback(tmp_path, "numpy", *server.python, script)
    assert result.code == code, result
    assert result.out.startswith("net:") and result.out.strip() != os.readlink("/proc/self/ns/net")


def test_killing_the_stand_in_ends_the_script(server, tmp_path):
    script = jobs.write(tmp_path, "print('ready', 0, os.getpid()); time.sleep(1000)")
    with jobs.Started([*server.python, script], tmp_path) as stand_in:
        pids = stand_in.pids(1)
    jobs.assert_gone(pids)
