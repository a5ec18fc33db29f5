import re
from pathlib import Path

import jobs


def test_groups_splits_and_grids_answer_as_mpich_does(tmp_path):
    script = Path(__file__).with_name("against_mpi.py")
    result = jobs.mpiexec(tmp_path, 6, "-m", "mpi4py", script)
    assert result.code == 0, result.err
    assert int(re.search(r"(\d+) answers are the same", result.out)[1]) > 20_000
