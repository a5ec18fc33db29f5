"""What the handles of one communicator share, and the checks of its ranks and tags."""

import operator
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from rankmesh._native import MpiComm
from rankmesh.comm.base import Base
from rankmesh.comm.communicator import Communicator
from rankmesh.comm.exchange import Ports, numbered
from rankmesh.comm.intercomm import Intercommunicator
from rankmesh.core.arguments import ANY, Wildcard
from rankmesh.core.request import Request
from rankmesh.engines.contract import Subcontext
from rankmesh.MPI import constants as c
from rankmesh.MPI.completion.under_way import catch_up
from rankmesh.MPI.entries import Described
from rankmesh.MPI.exceptions import MPIException, as_mpi_error


class Topology(NamedTuple):
    kind: int
    sources: list[int]
    destinations: list[int]
    details: Any  # A Grid, a graph's index and edges, or a distributed graph's weights.

    @property
    def receiving_order(self) -> list[int]:
        """The ports of `sources`. On a grid, what is sent downwards arrives in the upper one."""
        return [port ^ (self.kind == c.CART) for port in range(len(self.sources))]


class Context(Described):
    """Attributes:
    core: Carries the messages.
    whole: Carries the collectives. Of an intercommunicator, it has the ranks of both sides.
    peers: The ranks of `whole` that sources, destinations and roots stand for.
    roots: Below it, a root is simply that rank of `whole`.
    """

    def __init__(self, core: Communicator, topology: Topology | None = None) -> None:
        core._configure(subcontext=Subcontext.LOOSE)
        self.core = self.whole = core
        self.topology = topology
        self.local = self.peers = range(core.size)
        self.is_inter = isinstance(core, Intercommunicator)
        if isinstance(core, Intercommunicator):
            self.local, self.peers = core._local, core._remote
            self.whole = Communicator(*Base._derive(core, "both", range(core._engine.size)))
            self.whole.name = core.name
        core._engine.adapt_error = self.whole._engine.adapt_error = as_mpi_error
        self.acknowledged = 0  # How many of its lost ranks.
        self.lost: dict[int, None] = {}  # In the order in which this rank has heard of them.
        self.roots = 0 if self.is_inter else core.size
        self.name = ""
        self.has_persistent_requests = False
        self.attributes: dict[Any, Any] = {}
        self.hints: dict[str, str] = {}
        self.errhandler: Any = None
        self.buffer: Any = None
        # The receives of interrupted calls, and whether each one's message is still unclaimed.
        self.put_back: dict[Request[Any], bool] = {}
        catch_up()  # Making a communicator may have waited for the other ranks.

    @cached_property
    def ports(self) -> tuple[Ports, Ports]:
        """Those of its sources and of its destinations that have a peer."""
        if not self.topology:
            return (), ()
        _, sources, destinations, _ = self.topology
        incoming = ((sources[port], port) for port in self.topology.receiving_order)
        outgoing = ((peer, port) for port, peer in enumerate(destinations))
        first, second = (
            tuple(end for end in numbered(ends) if end[0] >= 0) for ends in (incoming, outgoing)
        )
        return first, second

    def describe(self) -> MpiComm:
        topology = self.topology
        return MpiComm(
            self.core._plans,
            self.whole._plans,
            self.put_back,
            (self.local.start, len(self.local)),
            (self.peers.start, len(self.peers)),
            (len(topology.sources), len(topology.destinations)) if topology else (0, 0),
            *self.ports,
        )

    def free(self) -> None:
        self.core.free()
        self.whole.free()

    def peer(self, rank: int, argument: str, error_class: int = c.ERR_RANK) -> int:
        if not 0 <= (number := operator.index(rank)) < len(self.peers):
            raise MPIException(
                error_class,
                f"{argument} must be a rank from 0 to {len(self.peers) - 1}, not {number}",
            )
        return number

    def dest(self, rank: int) -> int | None:
        return None if rank == c.PROC_NULL else self.peer(rank, "dest")

    def source(self, rank: int) -> int | Wildcard | None:
        if rank == c.ANY_SOURCE:
            return ANY
        return None if rank == c.PROC_NULL else self.peer(rank, "source")

    def role(self, root: int) -> tuple[bool, list[int]]:
        """Whether this rank is the root, and in a list the root that it serves, if any."""
        if self.is_inter and root in (c.ROOT, c.PROC_NULL):
            return root == c.ROOT, []
        served = self.peers[self.peer(root, "root", c.ERR_ROOT)]
        return served == self.whole.rank, [served]


def send_tag(tag: int) -> int:
    if (number := operator.index(tag)) < 0:
        raise MPIException(c.ERR_TAG, f"tag must not be negative, and is {number}")
    return number


def receive_tag(tag: int) -> int | Wildcard:
    return ANY if tag == c.ANY_TAG else send_tag(tag)


class HasContext:
    """The base of the mixins that make up Comm."""

    def __init_subclass__(cls, **options: Any) -> None:
        """Methods that a function has made get their names, by which they are pickled."""
        super().__init_subclass__(**options)
        for name, value in vars(cls).items() if cls.__module__.startswith("rankmesh.") else ():
            if "<locals>" in getattr(value, "__qualname__", ""):
                value.__name__, value.__qualname__ = name, f"{cls.__name__}.{name}"
                value.__module__ = cls.__module__

    if TYPE_CHECKING:
        _object: Context | None

        def _live(self) -> Context: ...
