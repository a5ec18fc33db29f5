"""The job that a `rankmesh run` command line asks for."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rankmesh import settings
from rankmesh.runtime.launcher import run_job

# By path, since importing the adapter would join a job.
_STAND_IN = os.path.join(os.path.dirname(os.path.abspath(settings.__file__)), "MPI", "stand_in")


class Order(NamedTuple):
    ranks: int
    script: str
    arguments: Sequence[str]
    environment: Mapping[str, str]  # The variables of the settings that were given as flags.
    is_module: bool = False
    label: bool = False
    mpi4py: bool = False
    bind: bool = True
    grace: float = settings.GRACE_SECONDS

    def run(self) -> int:
        """Returns the exit code."""
        environment = dict(self.environment)
        if self.mpi4py:
            environment["PYTHONPATH"] = os.pathsep.join(
                filter(None, [_STAND_IN, os.environ.get("PYTHONPATH")])
            )
        target = ["module" if self.is_module else "script", self.script, *self.arguments]
        return run_job(
            target, self.ranks, environment, label=self.label, bind=self.bind, grace=self.grace
        )
