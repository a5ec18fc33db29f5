"""The half of the engine on a transport that sends, receives and waits."""

import hashlib
import time
from collections.abc import Sequence
from typing import Any, TypeVar

from rankmesh._native import Span, Team
from rankmesh.diagnostics import failures
from rankmesh.engines.contract import Regrouped, Transfer
from rankmesh.engines.network.context import Context
from rankmesh.engines.network.network import Network
from rankmesh.engines.network.recovery import decide
from rankmesh.engines.network.transfer import NetworkTransfer, TransportEngine
from rankmesh.errors import UnsupportedError

T = TypeVar("T", bound=NetworkTransfer)

# A rank of this host may hear of a departure, and break the communicator, before this one has.
_WAIT_FOR_DEPARTURE = 0.5


class MessageEngine(TransportEngine):
    waits_for_others = True

    def __init__(self, network: Network, members: Sequence[int], context: Context) -> None:
        super().__init__(network.endpoint, members, context)
        self.name = network.name
        self.network = network
        self.descendants = context.descendants
        self.ancestry.append(context.descendants)

    def _make_team(self) -> None:
        """With an engine named, each rank counts as a host, so that the library carries all."""
        network, context, members = self.network, self.context, self.members
        numbers: dict[int, int] = {}
        places = (
            [network.hosts[member] for member in members] if network.is_hierarchical else members
        )
        hosts = [numbers.setdefault(place, len(numbers)) for place in places]
        has_collectives = not self.stages_for_itself and (
            self.size <= Span.MOST_MEMBERS and len(numbers) <= Span.MOST_HOSTS
        )
        here = f"span of {places[self.rank]}".encode()
        self.message_team = Team(
            self.job.process,
            hashlib.blake2b(context.identity + here, digest_size=32).digest(),
            members,
            context.key,
            hosts,
            has_collectives,
            self.settings.reproducible,
        )
        self.team = self.message_team if has_collectives else None
        network.contexts.attach(context, self.message_team.span, members)

    def wait(self, leaves: Sequence[Transfer[Any]], seconds: float, eager: bool) -> None:
        self.job.check_process()
        self.network.wait(leaves, seconds, eager)

    def revoke(self, reason: BaseException) -> None:
        self.break_with(failures.breakage_for(reason, self.job.slot))

    def break_with(self, note: failures.Breakage) -> None:
        self.network.contexts.revoke(self.context, note)

    def revoke_with_derived(self, note: failures.Breakage) -> None:
        self.job.check_process()
        self.network.contexts.revoke_with_derived(self.context, note)

    def check_can_recover(self, call: str) -> None:
        self.job.check_process()
        if not self.network.transport.tolerates_losses:
            super().check_can_recover(call)
        if call == "repair":
            raise UnsupportedError(
                f"{self.label!r} is on the {self.name} engine, where nothing replaces a rank. Go "
                "on with shrink(), or save checkpoints and restart the job from the last one"
            )

    def agree(self, flags: int) -> int:
        decision = decide(self, flags)
        assert isinstance(decision, int)
        return decision

    def regroup(self, replaces: bool) -> Regrouped:
        while isinstance(survivors := decide(self, None), int):
            continue
        self.job.process.release_dead()
        name = f"shrunk in round {self.context.rounds}".encode()
        identity = hashlib.blake2b(self.context.identity + name, digest_size=32).digest()
        engine = self.derive(survivors, identity)
        engine.descend_from(self, is_successor=True)
        return Regrouped(engine, identity)

    def lost_members(self) -> dict[int, str]:
        found = {rank: self.context.departure_of(each) for rank, each in enumerate(self.members)}
        return {rank: each.cause for rank, each in found.items() if each and not each.is_orderly}

    def free(self) -> None:
        self.message_team.release()
        self.network.progress_thread.let_go(self.context)

    def departure_of(self, rank: int) -> tuple[str, bool] | None:
        network, member = self.network, self.members[rank]
        is_near = network.is_hierarchical and network.hosts[member] == network.hosts[self.job.slot]
        if is_near or rank == self.rank:
            return None
        deadline = time.monotonic() + _WAIT_FOR_DEPARTURE
        while not (found := self.context.departure_of(member)) and time.monotonic() < deadline:
            time.sleep(0.002)
        return (found.cause, found.is_orderly) if found else ("has left the communicator", False)

    def ranks_on_host(self) -> Sequence[int]:
        hosts, own = self.network.hosts, self.job.slot
        return [rank for rank, member in enumerate(self.members) if hosts[member] == hosts[own]]

    def _enter(self, transfer: T) -> T:
        with self.network.lock:
            self.context.pending.add(transfer)
            if self.context.is_troubled:
                transfer.review()
        return transfer
