"""The engine named "mpi"."""

from collections.abc import Sequence

from rankmesh.engines.mpi.shortcuts import MpiShortcuts
from rankmesh.engines.network.engine import NetworkEngine
from rankmesh.engines.network.mailbox import Mailbox
from rankmesh.engines.network.network import Network


class MpiEngine(NetworkEngine):
    def __init__(self, network: Network, members: Sequence[int], mailbox: Mailbox) -> None:
        super().__init__(network, members, mailbox)
        if not self.tracer:
            self.shortcuts = MpiShortcuts(self)
