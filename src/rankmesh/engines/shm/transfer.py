"""A native operation as a transfer, and its outcome as an error that says what happened."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

from rankmesh._native import Operation, Outcome, read_record
from rankmesh.buffers.buffer import ArraySpec
from rankmesh.diagnostics import failures
from rankmesh.diagnostics.calls import (
    CallReport,
    Purpose,
    Record,
    describe_call,
    describe_message_call,
    disagreement,
    edges_disagree,
    neighbors_disagree,
)
from rankmesh.diagnostics.wording import name_site
from rankmesh.engines.contract import Arrival, Engine, Transfer, to_raise
from rankmesh.engines.shm import notes
from rankmesh.engines.shm.job import Job

_NOTHING = Arrival()


class ShmTransfer(Transfer[Arrival]):
    _last_hint = ""
    _is_taken_back = False
    _may_be_taken_back = False  # Set first, since a signal may come right after the attempt.

    def __init__(self, engine: Engine, job: Job, operation: Operation, allocates: bool) -> None:
        self.engine = engine
        # Dropped once it is done, since it keeps the communicator from being let go.
        self.operation: Operation | None = operation
        self._job = job
        self._allocates = allocates
        self._lock = threading.RLock()
        self._outcome: Arrival | BaseException = _NOTHING

    def done(self) -> bool:
        operation = self.operation
        if operation is not None and operation.done:
            with self._lock:
                if self.operation is not None:
                    if operation.has_succeeded:
                        self._outcome = self._arrival(operation)
                    elif operation.outcome is Outcome.deferred:
                        self._outcome = Arrival(tag=operation.sequence)
                    elif self._may_be_taken_back and operation.outcome is Outcome.abandoned:
                        self._is_taken_back = True
                    else:
                        self._outcome = self.engine.adapt_error(self._error(operation))
                    self.operation = None
        return self.operation is None

    def finish_soon(self) -> bool:
        if operation := self.operation:
            operation.finish_soon()
        return self.done()

    def error(self) -> BaseException | None:
        return None if isinstance(self._outcome, Arrival) else to_raise(self._outcome)

    def result_value(self) -> Arrival:
        assert isinstance(self._outcome, Arrival)
        return self._outcome

    def abandon(self, reason: BaseException) -> None:
        with self._lock:
            operation = self.operation
            if operation is None or self.done():
                return
            note = failures.breakage_for(reason, self._job.rank)
            operation.abandon(0 if operation.address else notes.write_note(self._job.segment, note))
            if operation.outcome is not Outcome.success:
                self._outcome, self.operation = reason, None
            self.done()

    def cancel(self) -> bool:
        return self._take_back(lambda operation: operation.is_receive and operation.cancel())

    def withdraw(self) -> bool:
        return self._take_back(lambda op: bool(op.address) and not op.is_receive and op.withdraw())

    def _take_back(self, attempt: Callable[[Operation], bool]) -> bool:
        with self._lock:
            if self.operation is not None:
                self._may_be_taken_back = True
                attempt(self.operation)
            return self.done() and self._is_taken_back

    def detach(self) -> None:
        if operation := self.operation:
            operation.run_in_background()

    def describe(self) -> tuple[str, str]:
        operation = self.operation
        return self._describe(operation) if operation else ("a finished call", "")

    def awaited(self) -> list[int]:
        operation = self.operation
        return [self.engine.members[rank] for rank in operation.awaited()] if operation else []

    def relays(self) -> list[int]:
        operation = self.operation
        relay = operation.relay if operation else None
        return [] if relay in (None, self.engine.rank) else [self.engine.members[relay or 0]]

    def progress(self) -> object:
        operation = self.operation
        return operation and (operation.parts_done, operation.done)

    def hint(self) -> str:
        if operation := self.operation:
            found = operation.other_tag
            self._last_hint = (
                failures.other_tag(self.engine.members[found[0]], found[1]) if found else ""
            )
        return self._last_hint

    def _describe(self, operation: Operation) -> tuple[str, str]:
        if address := operation.address:
            name, peer, tag, spec = address
            peer = self.engine.peer_as_shown(peer)
            call = describe_message_call(name, peer, tag, ArraySpec(*spec) if spec else None)
        else:
            call = describe_call(operation.record, self.engine.size)
        return call, name_site(*operation.site)

    def _arrival(self, operation: Operation) -> Arrival:
        address = operation.address
        if address and address[0] == "send":
            return _NOTHING
        spec = ArraySpec(*fields) if (fields := operation.spec) else None
        array = operation.result(spec.dtype) if spec and self._allocates else None
        if address:
            source, tag = operation.found
            return Arrival(array, spec, self.engine.places[source], tag)
        return Arrival(array, spec, tag=operation.sequence, counts=operation.counts)

    def _error(self, operation: Operation) -> BaseException:
        engine, outcome = self.engine, operation.outcome
        if outcome in (Outcome.mismatch, Outcome.size_mismatch) and operation.address is None:
            reports = [CallReport(*each) for each in operation.reports]
            sites = [name_site(each.file, each.line) for each in reports]
            if discords := operation.discords:
                purpose = Purpose(Record(*read_record(operation.record, engine.size)).purpose)
                place = operation.sequence, engine.label, engine.members
                return edges_disagree(purpose, discords, sites, *place)
            if edges := operation.mismatched_edges:
                return neighbors_disagree(
                    [
                        (a, b, port, _name_spec(sent), _name_spec(out))
                        for a, b, port, sent, out in edges
                    ],
                    sites,
                    operation.sequence,
                    engine.label,
                )
            return disagreement(
                reports, operation.sequence, engine.label, engine.members, engine.rank
            )
        failed = self.name_failure()
        if outcome is Outcome.mismatch:
            assert operation.spec
            source, tag = operation.found
            sender = engine.peer_as_shown(source), engine.members[source]
            wanted = ArraySpec(*operation.wanted) if operation.wanted else None
            return failures.message_mismatch(
                failed, sender, tag, ArraySpec(*operation.spec), wanted, operation.discards
            )
        if outcome is Outcome.no_memory:
            return failures.no_memory(failed, operation.shortage)
        # The first rank to hear of a deadlock may end, or break the communicator, before the rest.
        if deadlock := self._job.watch.verdict_since():
            return deadlock
        if outcome is Outcome.broken and operation.broken > 0:
            return failures.broken(failed, notes.read_note(self._job.segment, operation.broken))
        rank = operation.culprit if outcome is Outcome.lost else -1 - operation.broken
        member = engine.members[rank]
        if departure := engine.departure_of(rank):
            cause, orderly = departure
            orderly = orderly and outcome is Outcome.lost
            return failures.lost(failed, member, cause, orderly, self.hint())
        slot = operation.slot_of(rank)
        cause = self._job.fate_of(slot) or (
            failures.FREED if operation.has_freed(rank) else "gave up a collective"
        )
        orderly = outcome is Outcome.lost and not self._job.has_failed(slot)
        return failures.lost(failed, member, cause, orderly, self.hint())


def _name_spec(fields: tuple[Any, ...] | None) -> str:
    return str(ArraySpec(*fields)) if fields else "another dtype or shape"


def native_operations(leaves: Sequence[Transfer[Any]]) -> list[Operation] | None:
    """Of those leaves that are native. None if one of them is done already."""
    operations = [leaf.operation for leaf in leaves if type(leaf) is ShmTransfer]
    pending = [operation for operation in operations if operation is not None]
    return pending if len(pending) == len(operations) else None
