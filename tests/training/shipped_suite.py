"""Runs the distributed tests that ship inside PyTorch on our backend, unedited.

This is what `make torch-suite` runs. The arguments are unittest's, such as `-k all_gather -v`.
"""

import multiprocessing
import os
import unittest

os.environ.update(BACKEND="rankmesh", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
os.environ.setdefault("WORLD_SIZE", "3")

from torch.testing._internal.common_distributed import DistTestCases

import rankmesh.torch  # noqa: F401

for feature in ("plugin", "ddp", "subgroup"):
    DistTestCases.backend_feature[feature].add("rankmesh")

from torch.testing._internal.distributed import distributed_test  # noqa: E402


class OnRankmesh(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        # Each rank of each test would otherwise import torch anew.
        self._start_processes(multiprocessing.get_context("fork").Process)


if __name__ == "__main__":
    unittest.main()
