import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run_example():
    """Starts an example as its docstring says to."""

    def run(script, ranks, *arguments):
        launcher = [sys.executable, "-m", "rankmesh", "run", "-n", str(ranks)]
        command = [*launcher, EXAMPLES / script, *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=110)

    return run
