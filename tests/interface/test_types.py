"""What a type checker tells a user is precise, and true."""

import subprocess
import sys
from pathlib import Path

import jobs
import pytest

PROGRAM = Path(__file__).with_name("typed_program.py")
ROOT = Path(__file__).parents[2]


@pytest.mark.exhaustive  # `make lint` checks the same.
def test_a_program_passes_strict_mypy_with_real_types():
    command = [sys.executable, "-m", "mypy", "src", PROGRAM]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_the_same_program_runs(tmp_path):
    result = jobs.execute([sys.executable, PROGRAM], tmp_path)
    assert (result.code, result.err) == (0, "")
