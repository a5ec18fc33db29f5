"""What the MPI, Gloo and NCCL engines share: matching, failures, and the order of collectives."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rankmesh.engines.network.courier import Courier

# Those at work. Here, so that a job on one host can look without importing the rest.
couriers: list["Courier"] = []
os.register_at_fork(after_in_child=couriers.clear)
