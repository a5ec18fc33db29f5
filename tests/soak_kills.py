"""Kills a random rank at a random moment of the soak, again and again.

    python tests/soak_kills.py KILLS

Every survivor must raise PeerError by itself, and nothing of the job may remain.
"""

import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SOAK = Path(__file__).with_name("soak.py")


def kill_once(seed):
    """Returns the seconds from the kill to the job's end."""
    rng = random.Random(seed)
    size = rng.choice([2, 3, 5])
    command = [
        sys.executable,
        "-m",
        "rankmesh",
        "run",
        "-n",
        str(size),
        SOAK,
        "10000000",
        str(seed),
    ]
    named_memory = set(os.listdir("/dev/shm"))
    with tempfile.TemporaryDirectory() as scratch:
        job = subprocess.Popen(
            command,
            cwd=scratch,
            env=os.environ | {"TMPDIR": scratch},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        try:
            pids = dict(map(int, re.findall(r"\d+", job.stdout.readline())) for _ in range(size))
            time.sleep(rng.random() * 0.4)
            victim = rng.randrange(size)
            os.kill(pids[victim], signal.SIGKILL)
            killed_at = time.monotonic()
            report = job.communicate(timeout=30)[1]
        finally:
            job.kill()
        seconds = time.monotonic() - killed_at
        assert not os.listdir(scratch)

    cause, aftermath = report.splitlines()[0], report.splitlines()[1:]
    assert cause == f"rankmesh: rank {victim} was killed by SIGKILL", (seed, report)
    assert len(aftermath) == 1, (seed, report)
    assert aftermath[0].endswith("then raised PeerError"), (seed, report)
    assert job.returncode == 128 + signal.SIGKILL
    assert not [pid for pid in pids.values() if os.path.exists(f"/proc/{pid}")]
    assert set(os.listdir("/dev/shm")) <= named_memory
    return seconds


if __name__ == "__main__":
    times = sorted(kill_once(seed) for seed in range(int(sys.argv[1])))
    print(
        f"{len(times)} kills; the job ended after {times[len(times) // 2]:.2f} s at the median, "
        f"and {times[-1]:.2f} s at most"
    )
