"""What the MPI, Gloo and NCCL engines share: matching, failures, and the order of collectives."""

import os
from typing import Any

# Each running `ProgressThread`. Here, so a job on one host can look without importing the rest.
progress_threads: list[Any] = []
os.register_at_fork(after_in_child=progress_threads.clear)
