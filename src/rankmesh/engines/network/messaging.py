"""The half of the engine on a link that sends, receives and waits."""

from collections.abc import Sequence
from typing import Any, NoReturn, TypeVar

from rankmesh.buffers.buffer import Buffer
from rankmesh.buffers.dtypes import Array
from rankmesh.diagnostics import failures
from rankmesh.engines.contract import Arrival, Lane, Transfer, Wait
from rankmesh.engines.generic import GenericCollectives
from rankmesh.engines.network.mailbox import Mailbox
from rankmesh.engines.network.network import Network
from rankmesh.engines.network.transfers import NetworkTransfer, Receive, Send

T = TypeVar("T", bound=NetworkTransfer)


class MessageEngine(GenericCollectives):
    waits_for_others = True

    def __init__(self, network: Network, members: Sequence[int], mailbox: Mailbox) -> None:
        own = network.link.rank
        super().__init__(members.index(own), members, network.settings)
        self.name = network.name
        self.origin = self.job = network.job
        self.tracer = network.job.tracer
        self.network = network
        self.mailbox = mailbox
        self.others = [member for member in members if member != own]
        self.wildcard_senders: Sequence[int] = self.others
        self.rank_of = {member: rank for rank, member in enumerate(members)}

    def send(self, x: Buffer, dest: int, tag: int, lane: Lane) -> Transfer[Arrival]:
        self.job.check_process()
        send = Send(self, x, dest, tag)
        with self.network.lock:
            if self.mailbox.is_troubled:
                send.review()
            if send.outcome is None:
                self.mailbox.pending.add(send)
                try:
                    self.network.outbox.send(send, x, tag, lane)
                except MemoryError as error:  # In packing, before anything has left.
                    send.abandon(error)
                    raise
                except BaseException as error:
                    self.poison(error)
                    raise
        return send

    def receive(
        self,
        out: Buffer | None,
        source: int,
        tag: int,
        lane: Lane,
        *,
        pickle: bool = False,
        peek: bool = False,
    ) -> Transfer[Arrival]:
        self.job.check_process()
        return self._post(Receive(self, out, source, tag, lane, pickle, peek))

    def _post(self, receive: Receive) -> Receive:
        with self.network.lock:
            self.mailbox.pending.add(receive)
            if not self.mailbox.breakage:
                try:
                    self.network.inbox.post(receive)
                except BaseException as error:
                    self.poison(error)
                    raise
            if self.mailbox.is_troubled:
                receive.review()
        return receive

    def wait(self, leaves: Sequence[Transfer[Any]], seconds: float, eager: bool) -> None:
        self.job.check_process()
        self.network.wait(leaves, seconds, eager)

    def poison(self, reason: BaseException) -> None:
        self.network.poison(self.mailbox, failures.breakage_for(reason, self.job.seat))

    def free(self) -> None:
        self.network.courier.let_go(self.mailbox)

    def face(self, peers: range) -> None:
        super().face(peers)
        facing = {self.members[rank] for rank in peers}
        self.wildcard_senders = [peer for peer in self.wildcard_senders if peer in facing]

    def abort(self, code: int) -> NoReturn:
        self.job.check_process()
        self.job.abort(code)

    def ranks_on_host(self) -> Sequence[int]:
        hosts = self.network.hosts
        return [
            rank for member, rank in self.rank_of.items() if hosts[member] == hosts[self.job.seat]
        ]

    def empty(self, nbytes: int) -> Array:
        return self.job.allocate_in_pool(nbytes)

    def watch(self, wait: Wait) -> None:
        self.job.report_wait(wait)

    def unwatch(self) -> None:
        self.job.watch.leave()

    def _enter(self, transfer: T) -> T:
        with self.network.lock:
            self.mailbox.pending.add(transfer)
            if self.mailbox.is_troubled:
                transfer.review()
        return transfer
