"""Does a launcher's work for processes spawned by a program that has no launcher."""

import os
import sys

from rankmesh.bootstrap.shutdown import after_leaving
from rankmesh.diagnostics.threads import ServiceThread
from rankmesh.engines.shm import notes
from rankmesh.engines.shm.job import Job
from rankmesh.launcher.process_set import ProcessSet
from rankmesh.launcher.supervisor import Supervisor, describe_failure


class SpawnSupervisor(ServiceThread):
    def __init__(self, job: Job, first_slot: int) -> None:
        super().__init__(name="rankmesh-spawn_supervisor", daemon=True)
        self._job = job
        job.hears_causes = True
        self._process_set = ProcessSet(0, segment=job.segment)
        self._supervisor = Supervisor(self._process_set, self._announce)
        self._supervisor.forgiven = {s for s in range(first_slot) if job.has_failed(s)}
        self._process_set.start_spawned(first_slot)
        _spawn_supervisors.append(self)

    def _announce(self, slot: int, ending: notes.Ending) -> None:
        if (
            slot in self._process_set.running or slot in self._process_set.exits
        ):  # A parent speaks for itself.
            self._process_set.say(describe_failure(slot, ending))

    def run(self) -> None:
        try:
            self._supervisor.watch()
        finally:
            self._process_set.close()
        if has_failed := self._supervisor.root in self._process_set.exits:
            for line in self._supervisor.aftermath():
                self._process_set.say(line)
        self._process_set.drain(lambda: self._supervisor.output_timeout)
        if not has_failed:
            _spawn_supervisors.remove(self)

    def unheard_failure(self) -> notes.Ending | None:
        """One that no call of this process has raised, so the program cannot have handled it."""
        failures = self._supervisor.failures
        if self._supervisor.root is None or self._job.heard_of() & failures.keys():
            return None
        return failures[self._supervisor.root]


_spawn_supervisors: list[SpawnSupervisor] = []
os.register_at_fork(after_in_child=_spawn_supervisors.clear)


def _wait_for_spawned(has_failed: bool) -> None:
    """They would be killed if this process ended first."""
    for spawn_supervisor in list(_spawn_supervisors):
        spawn_supervisor.join()
    for spawn_supervisor in _spawn_supervisors:
        if not has_failed and (ending := spawn_supervisor.unheard_failure()):
            sys.stdout.flush()
            os._exit(ending.get("code", 1))  # The only way to change the exit code by now.


after_leaving.append(_wait_for_spawned)
