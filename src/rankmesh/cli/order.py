"""The job that a `rankmesh run` command line asks for."""

import os
from collections.abc import Mapping, Sequence
from types import SimpleNamespace

import rankmesh
from rankmesh.grace import GRACE_SECONDS
from rankmesh.launcher.policy import FailurePolicy
from rankmesh.launcher.run import run_job

# By path, since importing the adapter would join a job.
_STAND_IN = os.path.join(os.path.dirname(os.path.abspath(rankmesh.__file__)), "MPI", "stand_in")


class Order(SimpleNamespace):
    def __init__(
        self,
        ranks: int,
        script: str,
        arguments: Sequence[str],
        environment: Mapping[str, str],
        is_module: bool = False,
        label: bool = False,
        mpi4py: bool = False,
        bind: bool = True,
        grace: float = GRACE_SECONDS,
        policy: FailurePolicy | None = None,
    ) -> None:
        """`environment` has the variables of the settings that were given as flags."""
        self.ranks = ranks
        self.script = script
        self.arguments = arguments
        self.environment = environment
        self.is_module = is_module
        self.label = label
        self.mpi4py = mpi4py
        self.bind = bind
        self.grace = grace
        self.policy = policy or FailurePolicy()

    def run(self) -> int:
        """Returns the exit code."""
        environment = dict(self.environment)
        if self.mpi4py:
            environment["PYTHONPATH"] = os.pathsep.join(
                filter(None, [_STAND_IN, os.environ.get("PYTHONPATH")])
            )
        target = ["module" if self.is_module else "script", self.script, *self.arguments]
        return run_job(
            target,
            self.ranks,
            environment,
            label=self.label,
            bind=self.bind,
            grace=self.grace,
            policy=self.policy,
        )
