"""Does a launcher's work for processes spawned by a program that has no launcher."""

import os
import sys

from rankmesh.diagnostics.threads import ServiceThread
from rankmesh.engines.shm import notes
from rankmesh.engines.shm.job import Job
from rankmesh.runtime.crew import Crew
from rankmesh.runtime.leaving import after_leaving
from rankmesh.runtime.supervisor import Supervisor, describe_failure


class Keeper(ServiceThread):
    def __init__(self, job: Job, first_seat: int) -> None:
        super().__init__(name="rankmesh-keeper", daemon=True)
        self._job = job
        job.hears_causes = True
        self._crew = Crew(0, segment=job.segment)
        self._supervisor = Supervisor(self._crew, self._announce)
        self._supervisor.forgiven = {s for s in range(first_seat) if job.has_failed(s)}
        self._crew.enlist(first_seat)
        _keepers.append(self)

    def _announce(self, seat: int, ending: notes.Ending) -> None:
        if seat in self._crew.running or seat in self._crew.exits:  # A parent speaks for itself.
            self._crew.say(describe_failure(seat, ending))

    def run(self) -> None:
        try:
            self._supervisor.watch()
        finally:
            self._crew.close()
        if has_failed := self._supervisor.root in self._crew.exits:
            for line in self._supervisor.aftermath():
                self._crew.say(line)
        self._crew.drain(lambda: self._supervisor.patience)
        if not has_failed:
            _keepers.remove(self)

    def unheard_failure(self) -> notes.Ending | None:
        """One that no call of this process has raised, so the program cannot have handled it."""
        failures = self._supervisor.failures
        if self._supervisor.root is None or self._job.heard_of() & failures.keys():
            return None
        return failures[self._supervisor.root]


_keepers: list[Keeper] = []
os.register_at_fork(after_in_child=_keepers.clear)


def _wait_for_spawned(has_failed: bool) -> None:
    """They would be killed if this process ended first."""
    for keeper in list(_keepers):
        keeper.join()
    for keeper in _keepers:
        if not has_failed and (ending := keeper.unheard_failure()):
            sys.stdout.flush()
            os._exit(ending.get("code", 1))  # The only way to change the exit code by now.


after_leaving.append(_wait_for_spawned)
