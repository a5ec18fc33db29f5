"""What the launcher does when a rank is lost."""

from __future__ import annotations

from collections.abc import Callable

from rankmesh.launcher.process_set import ProcessSet
from rankmesh.launcher.supervisor import Supervisor

TYPE_CHECKING = False  # Importing it from typing would delay every job.
if TYPE_CHECKING:
    from rankmesh.engines.shm.notes import Ending

CHOICES = "stop", "continue", "replace"
MAX_RESTARTS = 3
MOST_RESTARTS = 60_000  # Each takes one of the job's 65,536 slots.


class FailurePolicy:
    def __init__(self, on_failure: str = "stop", max_restarts: int = MAX_RESTARTS) -> None:
        if on_failure not in CHOICES:
            raise ValueError(
                f"on_failure must be 'stop', 'continue' or 'replace', not {on_failure!r}"
            )
        if not 0 <= max_restarts <= MOST_RESTARTS:
            raise ValueError(f"max_restarts must be from 0 to {MOST_RESTARTS}, not {max_restarts}")
        self.on_failure = on_failure
        self.max_restarts = max_restarts

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FailurePolicy) and vars(self) == vars(other)

    def check_engine(self, engine: str | None) -> None:
        if self.on_failure != "stop" and engine not in (None, "shm"):
            from rankmesh.errors import UnsupportedError

            raise UnsupportedError(
                f"a job on the {engine} engine cannot outlive a lost rank. Name "
                "no engine, or save checkpoints and restart the job from the last one"
            )

    def supervise(
        self,
        process_set: ProcessSet,
        announce: Callable[[int, Ending], None],
        grace: float,
        restart: Callable[[int, dict[str, str]], None],
    ) -> Supervisor:
        """To be called before any rank starts."""
        if self.on_failure == "stop":
            return Supervisor(process_set, announce, grace)
        from rankmesh.launcher.losses import LossSupervisor

        replace = restart if self.on_failure == "replace" else None
        return LossSupervisor(process_set, announce, grace, replace, self.max_restarts)
