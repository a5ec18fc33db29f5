"""Makes way for the adapter."""

import sys

from rankmesh import MPI
from rankmesh.MPI.environment import process

from . import rc

process.is_initialized = bool(rc.initialize)
sys.modules[__name__] = MPI
