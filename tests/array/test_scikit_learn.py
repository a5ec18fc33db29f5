"""scikit-learn's own code on sharded arrays. The cases are in scikit_learn_job.py."""

from pathlib import Path

import jobs
import pytest

JOB = Path(__file__).with_name("scikit_learn_job.py")
MAIN = ["StandardScaler", "PCA/full", "PCA/covariance", "PCA/randomized", "Ridge", "Ridge/weights"]
exhaustive = pytest.mark.exhaustive


@pytest.mark.parametrize(
    ("ranks", "cut", "cases"),
    [
        (
            2,
            "rows",
            [
                *MAIN,
                "PCA/default",
                "Ridge/auto",
                "Pipeline",
                "RidgeClassifier",
                "roc_curve",
                "r2_score",
            ],
        ),
        pytest.param(4, "memory", MAIN, marks=exhaustive),
        pytest.param(1, "rows", [], marks=exhaustive),
        pytest.param(3, "rows", [], marks=exhaustive),
        pytest.param(2, "columns", [], marks=exhaustive),
        pytest.param(4, "mesh", [], marks=exhaustive),
        pytest.param(3, "part", MAIN, marks=exhaustive),
    ],
)
def test_results_are_those_for_numpy_arrays(tmp_path, ranks, cut, cases):
    jobs.require("sklearn")
    command = [*jobs.RANKMESH, "run", "-n", ranks, JOB, cut, *cases]
    result = jobs.execute(command, tmp_path, env={"SCIPY_ARRAY_API": 1})
    assert result.code == 0, result.err
