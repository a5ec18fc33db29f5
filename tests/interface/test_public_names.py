"""A released name is kept for good, so no change to the list may pass unnoticed.

After adding a name or an optional argument, record it:
    python tests/interface/public_names.py > tests/interface/public_names.txt
The file's diff must then take nothing away from a program that works today.
"""

import sys
from pathlib import Path

import jobs

HERE = Path(__file__).parent


def test_the_public_names_and_signatures_are_those_recorded(tmp_path):
    result = jobs.execute([sys.executable, HERE / "public_names.py"], tmp_path)
    assert (result.code, result.err) == (0, "")
    recorded = set((HERE / "public_names.txt").read_text().splitlines())
    found = set(result.out.splitlines())
    assert sorted(recorded - found) == [], "these are gone or have changed"
    assert sorted(found - recorded) == [], "these are new: record them, or make them private"
