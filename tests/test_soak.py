"""Short runs of what `make soak` runs at length."""

import subprocess
import sys

import pytest
from soak_kills import SOAK, kill_once

# Beside busy processes, each of the many short waits lasts a time slice. And a kill is followed by
# a search of /dev/shm, where another test's MPI may have put something.
pytestmark = [pytest.mark.exhaustive, pytest.mark.runs_alone]


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_a_random_mix_matches_the_serial_model(ranks):
    command = [sys.executable, "-m", "rankmesh", "run", "-n", str(ranks), SOAK, "10000", "7"]
    job = subprocess.run(command, capture_output=True, text=True)
    assert job.returncode == 0, job.stderr
    assert f"10000 operations on {ranks} ranks" in job.stdout


@pytest.mark.parametrize("seed", range(4))
def test_a_kill_at_a_random_moment_ends_the_job_cleanly(seed):
    kill_once(seed)
