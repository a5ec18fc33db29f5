"""Runs the distributed tests that ship inside PyTorch on our backend, unedited.

This is what `make torch-suite` runs. The arguments are unittest's, such as `-k all_gather -v`.

The tests choose their backends by name, when they are defined. So they are defined as for Gloo,
and each one that would run on Gloo then runs on rankmesh.
"""

import multiprocessing
import os
import tempfile
import unittest
from unittest import mock

os.environ.update(BACKEND="gloo", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
os.environ.setdefault("WORLD_SIZE", "4")
DIRECTORY = tempfile.TemporaryDirectory()
os.environ["INIT_METHOD"] = f"file://{DIRECTORY.name}/store"

from torch.testing._internal.common_distributed import DistTestCases  # noqa: E402
from torch.testing._internal.distributed import distributed_test  # noqa: E402

from rankmesh.torch.c10d_backend import CAN_BE_SUBCLASSED  # noqa: E402


class BackendName(str):
    """Ours, which is also equal to Gloo's, since some tests compare it as they run."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return other in ("rankmesh", "gloo")

    def __ne__(self, other):
        return not self == other


distributed_test.BACKEND = os.environ["BACKEND"] = BackendName("rankmesh")
for feature in ("plugin", "ddp", "subgroup"):
    DistTestCases.backend_feature[feature].add("rankmesh")

# docs/training.md lists these too.
LEFT_OUT = dict.fromkeys(
    [
        "test_barrier_timeout_full_group",
        "test_barrier_timeout_global",
        "test_barrier_timeout_group",
        "test_monitored_barrier_failure_order",
        "test_monitored_barrier_gloo",
    ],
    "it expects the words of Gloo's error",
)
if CAN_BE_SUBCLASSED:
    LEFT_OUT["test_ddp_logging_data_cpu"] = "torch's log calls every outside backend 'custom'"
else:
    for name in ("gloo_rank_0_timeout", "gloo_subgroup", "wait_all_ranks"):
        LEFT_OUT[f"test_monitored_barrier_{name}"] = "it needs torch 2.14"


def decorators_of(test):
    while hasattr(test, "__wrapped__"):
        yield test.__code__.co_qualname.partition(".")[0]
        test = test.__wrapped__


class OnRankmesh(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self):
        decorators = set(decorators_of(getattr(self, self._testMethodName)))
        if reason := LEFT_OUT.get(self._testMethodName):
            self.skipTest(f"left out: {reason}")
        if decorators & {"skip_if_no_gpu", "skip_if_lt_x_gpu"}:  # The forked ranks can use none.
            self.skipTest("it needs GPUs")
        if "skip_if_small_worldsize" in decorators:
            self.enterContext(mock.patch.dict(os.environ, WORLD_SIZE="8"))
        super().setUp()
        # Each rank of each test would otherwise import torch anew.
        self._start_processes(multiprocessing.get_context("fork").Process)


if __name__ == "__main__":
    unittest.main()
