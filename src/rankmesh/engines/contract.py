"""What an engine must provide. Everything else is written once, on top of this.

An engine object serves one communicator on one rank. Its methods may be called from any thread.
Only `wait` blocks; the others start something and return.
"""

from __future__ import annotations

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, ClassVar, Generic, NamedTuple, NoReturn, TypeVar
from weakref import WeakSet

from rankmesh._native import Operation, Team
from rankmesh.buffers.buffer import ArraySpec, Buffer
from rankmesh.buffers.dtypes import Array
from rankmesh.deferred import np
from rankmesh.diagnostics.calls import Call
from rankmesh.diagnostics.failures import Breakage, broken, name_failure
from rankmesh.diagnostics.trace import Tracer
from rankmesh.engines.descendants import Descendants
from rankmesh.errors import Error, UnsupportedError
from rankmesh.settings import Settings

T = TypeVar("T")
WILDCARD = -1


class Subcontext(IntEnum):
    """Traffic in one subcontext never matches a receive in another.

    In the loose ones MPI's rules hold: `out` takes any message that is no longer than itself and
    has its dtype, and uint8 on either side stands for any dtype. A message that does not fit is
    used up all the same.
    """

    USER = 0
    COLLECTIVE = 1
    LOOSE = 2
    LOOSE_COLLECTIVE = 3
    SYNCHRONOUS = 6  # Sends in LOOSE, and is done only once a receive has matched.
    SYNCHRONOUS_COLLECTIVE = 7  # Likewise in LOOSE_COLLECTIVE.


class Arrival(NamedTuple):
    """What a receive, a probe or a collective gives."""

    array: Array | None = None  # Only if the engine had to make it.
    spec: ArraySpec | None = None
    source: int = WILDCARD
    tag: int = WILDCARD  # For a collective, its place in the communicator's history.
    counts: Sequence[int] = ()


def to_raise(error: BaseException | None) -> BaseException | None:
    """A kept error's traceback would lead back to its holder, and keep the communicator alive."""
    return copy.copy(error) if isinstance(error, Error) else error


class Transfer(ABC, Generic[T]):
    """Something under way. Its arrays belong to the engine until it is done."""

    engine: Engine
    # When a waiter last saw it make progress, and how far it then was.
    last_progress: tuple[float, object] | None = None
    # Seconds that it may wait, as under `timeout`, but while counting as blocked for good.
    stall_timeout = math.inf
    moves_unseen = False  # Its traffic is a library's, so stillness proves no deadlock.

    @abstractmethod
    def done(self) -> bool: ...

    @abstractmethod
    def error(self) -> BaseException | None:
        """Why a transfer that is done has failed, if it has.

        It is given and not raised, to tell it from what a signal's handler raises.
        """

    @abstractmethod
    def result_value(self) -> T:
        """Of a transfer that has succeeded."""

    def result(self) -> T:
        if (error := self.error()) is None:
            return self.result_value()
        try:
            raise error
        finally:
            del error  # Or its traceback would be a cycle, which keeps all the caller's variables.

    @abstractmethod
    def abandon(self, reason: BaseException) -> None:
        """Makes it done at once, failed with `reason`. For a collective, breaks the engine."""

    @abstractmethod
    def detach(self) -> None:
        """Lets it advance while no thread waits for it."""

    @abstractmethod
    def describe(self) -> tuple[str, str]:
        """The call, and the user's file and line."""

    @abstractmethod
    def awaited(self) -> list[int]:
        """The ranks, in the world, that it is waiting for."""

    @abstractmethod
    def progress(self) -> object:
        """A value that changes whenever it gets further."""

    def relays(self) -> list[int]:
        """Ranks of the world that must pass on what it is waiting for."""
        return []

    def name_failure(self) -> str:
        call, site = self.describe()
        engine = self.engine
        return name_failure(call, engine.label, site, engine.members[engine.rank])

    def hint(self) -> str:
        """A likely reason why it is not done, for a report."""
        hints = (leaf.hint() for leaf in self.leaves() if leaf is not self)
        return next(filter(None, hints), "")

    def finish_soon(self) -> bool:
        """Whether it is done after whatever brief wait costs the engine little to set up."""
        return self.done()

    def leaves(self) -> list[Transfer[Any]]:
        """The engine's own transfers that it is waiting for."""
        return [self]

    def cancel(self) -> bool:
        """Withdraws a receive that no message has matched."""
        return False

    def withdraw(self) -> bool:
        """Takes back a send that has not left yet, if the engine can."""
        return False


def _unchanged(error: BaseException) -> BaseException:
    return error


def engine_to_wait_on(transfers: Sequence[Transfer[Any]]) -> Engine:
    for transfer in transfers:
        if transfer.engine.waits_for_others:
            return transfer.engine
    return transfers[0].engine


class Wait(NamedTuple):
    """A thread's stay in one blocking call."""

    transfers: Sequence[Transfer[Any]]
    since: float
    endless: bool


class Regrouped(NamedTuple):
    """What takes the place of an engine that has lost ranks."""

    engine: Engine
    identity: bytes
    replaced: tuple[int, ...] = ()


class Engine(ABC):
    name: str
    # Those on which native code may run its collectives, and its messages.
    team: Team | None = None
    message_team: Team | None = None
    tracer: Tracer | None = None
    descendants: Descendants | None = None  # Its own, if it has no shared file to find them in.
    waits_for_others: ClassVar[bool] = False  # Its `wait` also takes other engines' leaves.
    stages_for_itself: ClassVar[bool] = False  # Its collectives take CUDA tensors uncopied.
    origin: object = None  # The same for all engines whose members are ranks of one world.

    def __init__(self, rank: int, members: Sequence[int], settings: Settings) -> None:
        self.rank = rank
        self.members = tuple(members)  # Their ranks in the world.
        self.size = len(self.members)
        self.settings = settings
        self.label = "world"
        # Its ranks in the communicator that it serves, of which it may be one host's part.
        self.places: Sequence[int] = range(self.size)
        self.first_peer = 0
        self._closing = False
        self.tasks: WeakSet[Transfer[Any]] = WeakSet()  # Those that may yet start more.
        self.ancestry: list[Descendants] = []  # It is in each of these.
        # A front end may raise its own library's exceptions.
        self.adapt_error: Callable[[BaseException], BaseException] = _unchanged

    @abstractmethod
    def send(self, x: Buffer, dest: int, tag: int, subcontext: Subcontext) -> Transfer[Arrival]:
        """Messages from one rank to another match receives in the order sent."""

    @abstractmethod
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
        """With `peek`, or if the message does not fit, it stays queued."""

    @abstractmethod
    def wait(self, leaves: Sequence[Transfer[Any]], seconds: float, eager: bool) -> None:
        """Advances everything until a leaf is done or the time is up. May return early.

        It is `eager` when the wait may well be short, so that spinning is worth while.
        """

    @abstractmethod
    def derive(self, ranks: Sequence[int], identity: bytes) -> Engine:
        """An engine among some of the ranks, this one included. Waits for none of them."""

    @abstractmethod
    def revoke(self, reason: BaseException) -> None:
        """Makes what is pending, and every later call, fail on all members."""

    @abstractmethod
    def free(self) -> None:
        """Lets go once its pending transfers have completed. May be called again."""

    @abstractmethod
    def abort(self, code: int) -> NoReturn: ...

    @abstractmethod
    def collective(self, call: Call) -> Transfer[Arrival]:
        """`GenericCollectives` provides this from the methods above."""

    def break_with(self, note: Breakage) -> None:
        """Like `revoke`, for a reason that another rank has given."""
        self.revoke(broken("", note))

    def descend_from(self, parent: Engine, is_successor: bool = False) -> None:
        """A successor takes the place of its parent, and has only the ancestors that are whole."""
        self.adapt_error = parent.adapt_error
        for descendants in parent.ancestry:
            is_left_behind = descendants.revocation or descendants is parent.descendants
            if not (descendants.is_closed or (is_successor and is_left_behind)):
                self.ancestry.append(descendants)
                descendants.add(self)

    def revoke_with_derived(self, note: Breakage) -> None:
        """Revokes it on all members, and with it every engine that descends from it."""
        raise self._cannot_recover("revoke")

    @property
    def is_revoked(self) -> bool:
        return any(descendants.revocation for descendants in self.ancestry)

    def lost_members(self) -> dict[int, str]:
        """Its ranks that are known to have failed, each with the cause."""
        return {}

    def check_can_recover(self, call: str) -> None:
        """An engine that does not raise here has `agree` and `regroup`, both of which block."""
        raise self._cannot_recover(call)

    def agree(self, flags: int) -> int:
        """The bitwise and of the survivors' 32 flags."""
        raise NotImplementedError

    def regroup(self, replaces: bool) -> Regrouped:
        """An engine among the survivors, and with `replaces` also the lost ranks' replacements."""
        raise NotImplementedError

    def _cannot_recover(self, call: str) -> UnsupportedError:
        return UnsupportedError(
            f"{self.label!r} is on the {self.name} engine, which has no {call}(): a job outlives a "
            "lost rank only on the shared memory of one host, or under Open MPI's `mpiexec "
            "--with-ft ulfm`. Save checkpoints, and restart the job from the last one"
        )

    def free_after_tasks(self) -> None:
        self._closing = True
        if not self.tasks:
            self.free()

    def retire(self, task: Transfer[Any]) -> None:
        self.tasks.discard(task)
        if self._closing and not self.tasks:
            self.free()

    def face(self, peers: range) -> None:
        """Only these ranks will be peers, and reports count from the first of them."""
        self.first_peer = peers.start

    def peer_as_shown(self, rank: int) -> int:
        return WILDCARD if rank == WILDCARD else self.places[rank] - self.first_peer

    def ranks_on_host(self) -> Sequence[int]:
        """The ranks known to share this one's host."""
        return [self.rank]

    def empty(self, nbytes: int) -> Array:
        """Bytes that the engine can send at the least cost."""
        return np.empty(nbytes, np.uint8)

    def watch(self, wait: Wait) -> None:  # noqa: B027
        """Called now and then during a long wait. May raise DeadlockError."""

    def unwatch(self) -> None:  # noqa: B027
        """Called when a wait that was watched ends."""

    def resume(self, operation: Operation) -> Transfer[Arrival]:
        """The transfer for what native code has started on one of those teams."""
        raise NotImplementedError

    def carry_on(
        self, call: Call, operation: Operation, allocates: bool = False
    ) -> Transfer[Arrival]:
        """Likewise, for a collective whose data native code may leave to the engine."""
        raise NotImplementedError

    def departure_of(self, rank: int) -> tuple[str, bool] | None:
        """Why a member that the shared file does not show has gone, and whether in good order."""
        return None
