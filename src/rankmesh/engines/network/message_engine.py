"""The half of the engine on a transport that sends, receives and waits."""

from collections.abc import Sequence
from typing import Any, NoReturn, TypeVar

from rankmesh.buffers.buffer import Buffer
from rankmesh.buffers.dtypes import Array
from rankmesh.diagnostics import failures
from rankmesh.engines.contract import Arrival, Subcontext, Transfer, Wait
from rankmesh.engines.network.context import Context
from rankmesh.engines.network.network import Network
from rankmesh.engines.network.p2p.messages import Receive, Send
from rankmesh.engines.network.transfer import NetworkTransfer, TransportEngine

T = TypeVar("T", bound=NetworkTransfer)


class MessageEngine(TransportEngine):
    waits_for_others = True

    def __init__(self, network: Network, members: Sequence[int], context: Context) -> None:
        super().__init__(network.endpoint, members, context)
        self.name = network.name
        self.origin = self.job = network.job
        self.tracer = network.job.tracer
        self.network = network

    def send(self, x: Buffer, dest: int, tag: int, subcontext: Subcontext) -> Transfer[Arrival]:
        self.job.check_process()
        send = Send(self, x, dest, tag)
        with self.network.lock:
            if self.context.is_troubled:
                send.review()
            if send.outcome is None:
                self.context.pending.add(send)
                try:
                    self.network.outbox.send(send, x, tag, subcontext)
                except MemoryError as error:  # In packing, before anything has left.
                    send.abandon(error)
                    raise
                except BaseException as error:
                    self.revoke(error)
                    raise
        return send

    def receive(
        self,
        out: Buffer | None,
        source: int,
        tag: int,
        subcontext: Subcontext,
        *,
        pickle: bool = False,
        peek: bool = False,
    ) -> Transfer[Arrival]:
        self.job.check_process()
        return self._post(Receive(self, out, source, tag, subcontext, pickle, peek))

    def _post(self, receive: Receive) -> Receive:
        with self.network.lock:
            self.context.pending.add(receive)
            if not self.context.breakage:
                try:
                    self.network.inbox.post(receive)
                except BaseException as error:
                    self.revoke(error)
                    raise
            if self.context.is_troubled:
                receive.review()
        return receive

    def wait(self, leaves: Sequence[Transfer[Any]], seconds: float, eager: bool) -> None:
        self.job.check_process()
        self.network.wait(leaves, seconds, eager)

    def revoke(self, reason: BaseException) -> None:
        self.network.contexts.revoke(self.context, failures.breakage_for(reason, self.job.slot))

    def free(self) -> None:
        self.network.progress_thread.let_go(self.context)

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
            rank for member, rank in self.rank_of.items() if hosts[member] == hosts[self.job.slot]
        ]

    def empty(self, nbytes: int) -> Array:
        return self.job.allocate_in_pool(nbytes)

    def watch(self, wait: Wait) -> None:
        self.job.report_wait(wait)

    def unwatch(self) -> None:
        self.job.watch.leave()

    def _enter(self, transfer: T) -> T:
        with self.network.lock:
            self.context.pending.add(transfer)
            if self.context.is_troubled:
                transfer.review()
        return transfer
