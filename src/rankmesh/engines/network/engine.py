"""The whole engine on a transport: messages, collectives, and the direct way for blocking ones."""

from collections.abc import Sequence

from rankmesh.diagnostics.calls import Call
from rankmesh.engines.contract import Arrival, Transfer
from rankmesh.engines.network.collectives.direct import DirectCollectives
from rankmesh.engines.network.collectives.engine import CollectiveEngine
from rankmesh.engines.network.context import Context
from rankmesh.engines.network.network import Network


class NetworkEngine(CollectiveEngine):
    def __init__(self, network: Network, members: Sequence[int], context: Context) -> None:
        super().__init__(network, members, context)
        self._direct = DirectCollectives(self)

    def run_collective(self, call: Call) -> Arrival | Transfer[Arrival] | None:
        return self._direct.run(call)
