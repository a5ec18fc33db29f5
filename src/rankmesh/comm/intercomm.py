"""Two groups of ranks that face each other."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NoReturn

from rankmesh._native import Kind
from rankmesh.comm.communicator import Communicator
from rankmesh.comm.mpi_export import Shaping
from rankmesh.core.arguments import flag, rank_in
from rankmesh.diagnostics.calls import Purpose
from rankmesh.engines.contract import Engine
from rankmesh.errors import UnsupportedError
from rankmesh.geometry import Group


class Intercommunicator(Communicator):
    """`rank`, `size` and `group` are this side's. Every `source` and `dest` is a remote rank.

    It has messages, `barrier`, `dup` and `merge`. Other collectives need the merged communicator.

    Attributes:
        remote_size: How many ranks the other side has.
    """

    __module__ = "rankmesh"

    def __init__(self, engine: Engine, identity: bytes, first_size: int) -> None:
        """The engine has the first side's ranks, and then the second's."""
        super().__init__(engine, identity)
        self._sides = range(first_size), range(first_size, engine.size)
        self._local, self._remote = self._sides[:: 1 if engine.rank < first_size else -1]
        self.rank = self._local.index(engine.rank)
        self.size = len(self._local)
        self.remote_size: int = len(self._remote)
        engine.face(self._remote)

    @cached_property
    def group(self) -> Group:
        """This side's ranks in the world."""
        return Group(self._engine.members[rank] for rank in self._local)

    @cached_property
    def remote_group(self) -> Group:
        """The other side's ranks in the world."""
        return Group(self._engine.members[rank] for rank in self._remote)

    def dup(self) -> "Intercommunicator":
        everyone = range(self._engine.size)
        return Intercommunicator(*super()._derive("dup", everyone), len(self._sides[0]))

    def merge(self, high: bool = False) -> Communicator:
        """Collective: one communicator of both sides, the side that passes `high` coming last.

        On a tie the first side, or the parents, lead.
        """
        with self._refusing(Kind.all_gather, Purpose.merge):
            high = flag(high, "high")
        wishes, sites = self._exchange(Purpose.merge, high)
        for side in self._sides:
            if len({wishes[rank] for rank in side}) > 1:
                calls = {rank: f"merge(high={wishes[rank]})" for rank in side}
                raise self._discord("the ranks of one side", calls, sites)
        leading, trailing = sorted(self._sides, key=lambda side: wishes[side.start])
        return Communicator(*super()._derive("merged", [*leading, *trailing]))

    def _mpi_shaping(self) -> Shaping:
        def face(both: Any) -> Any:
            own = both.Split(self._local.start, self.rank)
            try:
                return own.Create_intercomm(0, both, self._remote.start)
            finally:
                own.Free()

        return face

    def _groups(self) -> tuple[Group, ...]:
        return self.group, self.remote_group

    def _peer(self, rank: object, argument: str) -> int:
        return self._remote[rank_in(self.remote_size, rank, argument)]

    def _engine_for(self, kind: Kind, purpose: Purpose = Purpose.ARRAYS) -> Engine:
        engine = self._live()
        if kind is not Kind.barrier and purpose not in (Purpose.merge, Purpose.to_mpi4py):
            self._unsupported(purpose.name if purpose > Purpose.OBJECTS else kind.name)
        return engine

    def _derive(self, how: str, ranks: Sequence[int], identity: bytes | None = None) -> NoReturn:
        self._unsupported(f"deriving {how!r}")

    def _require_one_group(self, call: str) -> NoReturn:
        self._unsupported(call)

    def _unsupported(self, what: str) -> NoReturn:
        raise UnsupportedError(
            f"{self.name!r} is an intercommunicator, which has only messages, barrier, dup and "
            f"merge; {what} works on the communicator that merge() gives"
        )
