import subprocess
import sys

from examples import lost_ranks


def test_it_trains_through_kills_to_the_same_weights():
    command = [sys.executable, lost_ranks.__file__]
    result = subprocess.run(command, capture_output=True, text=True, timeout=110)
    assert result.returncode == 0, result.stderr
    assert "all 4 ranks end with the same bits" in result.stdout
    assert "1 of them finished" in result.stdout
    assert result.stderr.count("replacing it") >= 3
    first, last = (float(word) for word in result.stdout.replace(".\n", " ").split()[5:8:2])
    assert last < first / 10
