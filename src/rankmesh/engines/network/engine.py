"""The engine on a link: its collectives, on top of its messages.

A collective waits for its turn, has the ranks agree, and then goes to the library if that gives the
promised result. Otherwise it is carried out by messages.
"""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from rankmesh import errors
from rankmesh._native import Kind, Op
from rankmesh.buffers.dtypes import Array
from rankmesh.diagnostics.calls import REDUCTIONS, Call, Testimony, describe_call
from rankmesh.engines.composite import Steps, Task
from rankmesh.engines.contract import Arrival, Engine, Transfer
from rankmesh.engines.generic import carry_out
from rankmesh.engines.generic.agreement import FAN, hear_all, judge, share, testify
from rankmesh.engines.generic.route import Route
from rankmesh.engines.network.ballots import ballot_for, is_sound
from rankmesh.engines.network.delegation import Extent, extent_of, flatten, suits_library
from rankmesh.engines.network.direct import DirectCollectives
from rankmesh.engines.network.frames import WHOLE_BYTES
from rankmesh.engines.network.hosts import Hosts
from rankmesh.engines.network.link import Handle, Library, keep_for_good
from rankmesh.engines.network.mailbox import Mailbox
from rankmesh.engines.network.messaging import MessageEngine
from rankmesh.engines.network.network import Network
from rankmesh.engines.network.transfers import Flight
from rankmesh.engines.network.turns import Turn


class NetworkEngine(MessageEngine):
    def __init__(self, network: Network, members: Sequence[int], mailbox: Mailbox) -> None:
        super().__init__(network, members, mailbox)
        self.line: deque[Turn] = deque()
        self.hosts = self._find_hosts()
        is_one_host = self.hosts is not None and len(self.hosts.ranks) == 1
        # A vote across hosts does not know who is late, so a timeout is better served without one.
        self.votes = is_one_host or not (network.any_timeout and self.size <= FAN)
        # The vote that `_direct` has cast for the next collective: ballot, transfer and tally.
        self.cast: tuple[Array, Transfer[Arrival] | None, Array] | None = None
        self._direct = DirectCollectives(self)

    def _find_hosts(self) -> Hosts | None:
        """Only if shared memory is of use. Under a named engine, it still carries the votes."""
        network = self.network
        count = len({network.hosts[member] for member in self.members})
        if count == self.size or (
            count > 1 and network.link.has_quick_collectives and not network.is_two_level
        ):
            return None
        hosts = Hosts(network, self.members, self.mailbox)
        if count > 1 and hosts.inner.rank == 0:
            hosts.outer = NetworkEngine(network, hosts.leaders, self.mailbox)
        return hosts

    def derive(self, ranks: Sequence[int], identity: bytes) -> Engine:
        self.job.check_process()
        return self.among(self.network, [self.members[rank] for rank in ranks], identity)

    @classmethod
    def among(cls, network: Network, members: Sequence[int], identity: bytes) -> Engine:
        return cls(network, members, network.open(identity, members))

    def free(self) -> None:
        if self.hosts:
            self.hosts.inner.free()
        super().free()

    def collective(self, call: Call) -> Transfer[Arrival]:
        self.job.check_process()
        testimony, mailbox = testify(call), self.mailbox
        with self.network.lock:
            self.network.link.poll()  # It may have broken since the courier last looked.
        turn = Turn(self, mailbox, self.line)
        try:
            self.line.append(turn)
            route = Route(self, mailbox.turns)
            mailbox.turns += 1
            task = turn.task = self._task_for(call, self._steps(turn, route, call, testimony))
            task.done()
        except BaseException as error:
            self.poison(error)
            turn.leave()
            raise
        return task

    def _steps(self, turn: Turn, route: Route, call: Call, own: Testimony) -> Steps[Arrival]:
        try:
            yield turn
            testimonies = yield from self._agree(route, call, own)
            agreed = judge(route, testimonies)
            if call.kind is Kind.barrier:
                return agreed
            extent = extent_of([each.record for each in testimonies], self.size)
            return (yield from self.perform(call, agreed, extent))
        finally:
            turn.leave()

    def _agree(self, route: Route, call: Call, own: Testimony) -> Steps[list[Testimony]]:
        cast, self.cast = self.cast, None
        if self.mailbox.breakage:
            yield self._enter(Flight(self, route.turn))  # Which fails at once.
        if not self.settings.check and call.kind in REDUCTIONS:
            if call.refused:
                cause = f"refused its arguments with {call.note.decode(errors='replace')}"
                raise errors.PeerError(cause, self.job.seat, cause)
            if call.op is not Op.custom:
                return [own] * self.size
        if self.votes and (self.hosts or self.has_quick_vote(route.turn)):
            ballot = ballot_for(own.record)
            if cast and cast[0].tobytes() != ballot.tobytes():
                raise errors.Error("an earlier collective was interrupted after it had begun")
            _, pending, tally = cast or (None, None, (yield from self.vote(route.turn, ballot)))
            if pending:
                yield pending
            # Ranks that all make the same mistake still tell each other their lines.
            if tally.tobytes() == ballot.tobytes() and is_sound(own.record, self.size):
                return [own] * self.size
        return (yield from hear_all(route, own))

    def has_quick_vote(self, turn: int) -> bool:
        # Many communicators serve just one collective, which does not repay the library's own.
        return self.network.link.has_quick_collectives and turn > 0 and self.size > 1

    def vote(self, turn: int, ballot: Array) -> Steps[Array]:
        """The maximum of the members' ballots."""
        if self.hosts:
            return (yield from self.hosts.vote(turn, ballot))
        library = (yield from self._library(turn)) if self.has_quick_vote(turn) else None
        if not library:
            ballots = yield from share(Route(self, turn), ballot.tobytes())
            tally: Array = np.frombuffer(b"".join(ballots), np.int64).reshape(self.size, -1).max(0)
            return tally
        tally = np.empty_like(ballot)
        start = partial(library.bind(Kind.all_reduce, Op.max, 0, ballot.dtype), ballot, tally)
        yield self.follow(start, (ballot, tally), turn, is_flowing=False)
        return tally

    def follow(
        self, start: Callable[[], Handle], arrays: object, turn: int, is_flowing: bool
    ) -> Flight:
        """The library goes on using `arrays` even if the flight is given up."""
        with self.network.lock:
            flight = self._enter(Flight(self, turn))
            flight.value = arrays
            if is_flowing and not flight.done():
                self.network.flowing.add(flight)
            try:
                self.network.link.follow(start(), flight.land)
            except BaseException as error:
                keep_for_good(arrays)
                flight.abandon(error)
                raise
        return flight

    def follow_as(
        self,
        record: bytes,
        handle: Handle,
        arrays: object,
        turn: int,
        finish: Callable[[], Arrival],
    ) -> Transfer[Arrival]:
        """The collective whose last step `_direct` has started."""

        def steps() -> Steps[Arrival]:
            yield self.follow(lambda: handle, arrays, turn, is_flowing=True)
            return finish()

        return Task(self, steps(), partial(describe_call, record, self.size))

    def run_collective(self, call: Call) -> Arrival | Transfer[Arrival] | None:
        return self._direct.run(call)

    def _library(self, turn: int) -> Steps[Library | None]:
        """Making one takes a thread on every member, so it is put off until each has one free."""
        mailbox, network = self.mailbox, self.network
        if mailbox.has_sought_library:
            return mailbox.library
        has_thread = network.makers.acquire(blocking=False)
        try:
            if not all((yield from share(Route(self, turn), has_thread))):
                return None
            mailbox.has_sought_library = True
            flight = self._enter(Flight(self, turn))

            def make() -> None:
                failure = None
                try:
                    mailbox.library = network.link.make_library(self.members, mailbox.identity)
                except Exception as error:
                    failure = error
                with network.lock:
                    flight.land(failure)

            network.link.helpers.run(make)
            yield flight
        finally:
            if has_thread:
                network.makers.release()
        return mailbox.library

    def delegates(self, call: Call, extent: Extent, turn: int) -> bool:
        if extent.nbytes <= WHOLE_BYTES and not self.has_quick_vote(turn):
            return False
        return suits_library(self.network.link, call, extent, self.size, self.settings)

    def perform(self, call: Call, agreed: Arrival, extent: Extent) -> Steps[Arrival]:
        """A collective on which the ranks agree."""
        rest = yield from self.launch(call, agreed, extent)
        return (yield from rest)

    def launch(self, call: Call, agreed: Arrival, extent: Extent) -> Steps[Steps[Arrival]]:
        """Gives the steps that remain. Others may be launched before those are taken, in order."""
        turn = agreed.tag
        if not (
            self.delegates(call, extent, turn) and (library := (yield from self._library(turn)))
        ):
            return carry_out(self, call, agreed)
        # After a timeout the program has its arrays back, and the library would go on using them.
        private = self.network.any_timeout
        errand, finish = flatten(call, agreed, extent, self.rank, self.size, private)
        flight = self.follow(partial(library.start, errand), errand, turn, is_flowing=True)

        def land() -> Steps[Arrival]:
            yield flight
            return finish()

        return land()
