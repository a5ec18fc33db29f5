"""Runs a script on N ranks with torchrun's variables: forking_launcher.py N SCRIPT [ARGS...]

Imports take seconds, so they are done once, before the ranks are forked. The port is fixed, so
this needs a network namespace of its own.
"""

import gc
import os
import runpy
import sys

import ml_dtypes  # noqa: F401
import pytest  # noqa: F401
import torch.distributed  # noqa: F401

import rankmesh.bootstrap.worker  # noqa: F401

size, *sys.argv = sys.argv[1:]
os.environ.update(
    WORLD_SIZE=size, MASTER_ADDR="127.0.0.1", MASTER_PORT="29500", GLOO_SOCKET_IFNAME="lo"
)
gc.freeze()  # Or each rank's collector would copy every page of torch's objects.
children = []
for rank in range(int(size)):
    if not (child := os.fork()):
        os.environ["RANK"] = str(rank)
        runpy.run_path(sys.argv[0], run_name="__main__")
        sys.exit()
    children.append(child)
codes = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
if any(codes):
    sys.exit(f"the ranks exited with codes {codes}")
