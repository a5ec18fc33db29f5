"""A native operation as a transfer, and its outcome as an error that says what happened."""

import copy
import threading

from rankmesh import errors
from rankmesh._native import Dtype, Operation, Outcome
from rankmesh.buffers.buffer import Form
from rankmesh.diagnostics.calls import (
    Testimony,
    describe_call,
    describe_message_call,
    disagreement,
    name_members,
)
from rankmesh.diagnostics.wording import name_error, name_site
from rankmesh.engines.contract import Arrival, Engine, Transfer
from rankmesh.engines.shm import notes
from rankmesh.engines.shm.job import Job


class ShmTransfer(Transfer[Arrival]):
    def __init__(self, engine: Engine, job: Job, operation: Operation, allocates: bool) -> None:
        self.engine = engine
        # Dropped once it is done, since it keeps the communicator from being let go.
        self.operation: Operation | None = operation
        self._job = job
        self._allocates = allocates
        self._lock = threading.RLock()
        self._outcome: Arrival | BaseException = Arrival()

    def done(self) -> bool:
        operation = self.operation
        if operation is not None and operation.done:
            with self._lock:
                if self.operation is not None:
                    succeeded = operation.outcome is Outcome.success
                    self._outcome = (self._arrival if succeeded else self._error)(operation)
                    self.operation = None
        return self.operation is None

    def result(self) -> Arrival:
        if isinstance(self._outcome, errors.Error):
            # Its traceback leads back here, and that cycle would keep the communicator alive.
            raise copy.copy(self._outcome)
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        return self._outcome

    def abandon(self, reason: BaseException) -> None:
        with self._lock:
            operation = self.operation
            if operation is None or self.done():
                return
            operation.abandon(0 if operation.address else write_breakage(self._job, reason))
            if operation.outcome is not Outcome.success:
                self._outcome, self.operation = reason, None
            self.done()

    def cancel(self) -> bool:
        with self._lock:
            operation = self.operation
            if operation is None:
                return False
            address = operation.address
            if address is None or address[0] == "send" or not operation.cancel():
                return False
            self.operation = None
            return True

    def detach(self) -> None:
        if operation := self.operation:
            operation.run_in_background()

    def describe(self) -> tuple[str, str]:
        operation = self.operation
        return self._describe(operation) if operation else ("a finished call", "")

    def awaited(self) -> list[int]:
        operation = self.operation
        return [self.engine.members[rank] for rank in operation.awaited()] if operation else []

    def progress(self) -> object:
        operation = self.operation
        return operation and (operation.parts_done, operation.done)

    def _describe(self, operation: Operation) -> tuple[str, str]:
        if address := operation.address:
            name, peer, tag, form = address
            peer -= self.engine.first_peer
            call = describe_message_call(name, peer, tag, Form(*form) if form else None)
        else:
            call = describe_call(operation.record, self.engine.size)
        return call, name_site(*operation.site)

    def _arrival(self, operation: Operation) -> Arrival:
        address = operation.address
        if address and address[0] == "send":
            return Arrival()
        form = Form(*fields) if (fields := operation.form) else None
        array = operation.take_result(form.dtype) if form and self._allocates else None
        if address:
            return Arrival(array, form, *operation.found)
        return Arrival(array, form, tag=operation.sequence, counts=operation.counts)

    def _error(self, operation: Operation) -> BaseException:
        engine, outcome = self.engine, operation.outcome
        if outcome in (Outcome.mismatch, Outcome.misfit) and operation.address is None:
            testimonies = [Testimony(*each) for each in operation.testimonies]
            return disagreement(
                testimonies, operation.sequence, engine.label, engine.members, engine.rank
            )
        call, site = self._describe(operation)
        failed = f"{call} on {engine.label!r} at {site} failed on rank {self._job.seat}"
        if outcome is Outcome.mismatch:
            return errors.MismatchError(f"{failed}: {self._misfit(operation)}")
        if outcome is Outcome.no_memory:
            return MemoryError(f"{failed}: there is no memory for its result")
        # The first rank to hear of a deadlock may end, or break the communicator, before the rest.
        if deadlock := self._job.watch.verdict_since():
            return deadlock
        if outcome is Outcome.broken and operation.broken > 0:
            return read_breakage(self._job, operation.broken, failed)
        rank = operation.culprit if outcome is Outcome.lost else -1 - operation.broken
        seat = engine.members[rank]
        cause = self._job.fate_of(seat) or (
            "has freed the communicator" if operation.has_freed(rank) else "gave up a collective"
        )
        error = errors.PeerError(f"{failed}: rank {seat} {cause}", seat, cause)
        error._is_orderly = outcome is Outcome.lost and not self._job.has_failed(seat)
        return error

    def _misfit(self, operation: Operation) -> str:
        assert operation.form
        message, (source, tag) = Form(*operation.form), operation.found
        if message.code is Dtype.pickle:
            problem = "which needs recv_object"
        elif wanted := operation.wanted:
            problem = f"and out is {Form(*wanted)}"
        else:
            problem = "which needs recv"
        first = self.engine.first_peer
        sender = name_members([source - first], self.engine.members[first:])
        return f"the message from {sender} with tag {tag} is {message}, {problem}; it stays queued"


def write_breakage(job: Job, reason: BaseException) -> int:
    """A note that tells the other members, and later calls, why a collective was cut short."""
    note: dict[str, object] = {"text": str(reason)}
    if isinstance(reason, errors.TimeoutError):
        note["late"] = reason.ranks
    elif isinstance(reason, errors.PeerError):
        note |= {"rank": reason.rank, "cause": reason.cause}
    elif not isinstance(reason, errors.DeadlockError):
        note |= {"rank": job.seat, "cause": f"left a collective with {name_error(reason)}"}
    return notes.write_note(job.segment, note)


def read_breakage(job: Job, offset: int, failed: str) -> errors.Error:
    note = notes.read_note(job.segment, offset)
    if "rank" in note:
        rank, cause = note["rank"], note["cause"]
        return errors.PeerError(f"{failed}: rank {rank} {cause}", rank, cause)
    message = f"{failed}: the communicator broke when {note['text']}"
    if "late" in note:
        return errors.TimeoutError(message, note["late"])
    return errors.DeadlockError(message.replace("broke when", "broke because", 1))
