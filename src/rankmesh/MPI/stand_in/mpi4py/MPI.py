"""Replaces itself with the adapter, `rankmesh.MPI`."""

import sys

from rankmesh.importing import load

from . import rc

MPI = load("rankmesh.MPI")
load("rankmesh.MPI.environment").process.is_initialized = bool(rc.initialize)
sys.modules[__name__] = MPI
