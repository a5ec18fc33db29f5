import re
from pathlib import Path

import jobs


def test_groups_splits_and_grids_answer_as_mpich_does(tmp_path):
    script = Path(__file__).with_name("against_mpi.py")
    # Its ranks outnumber the cores of a small machine, so they must not spin.
    throttle = "MPIR_CVAR_CH4_PROGRESS_THROTTLE"
    environment = {throttle: 1, f"{throttle}_NO_PROGRESS_COUNT": 1}
    result = jobs.mpiexec(tmp_path, 6, "-m", "mpi4py", script, env=environment)
    assert result.code == 0, result.err
    assert int(re.search(r"(\d+) answers are the same", result.out)[1]) > 20_000
