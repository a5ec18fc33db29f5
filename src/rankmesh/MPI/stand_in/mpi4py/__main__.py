"""`python -m mpi4py ...`, which only has to run the program: a rank that fails ends the job."""

import os
import sys

os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
