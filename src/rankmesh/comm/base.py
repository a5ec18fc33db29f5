"""What every communicator has: an engine, a name, and the plans of the calls made on it."""

import math
import threading
from _blake2 import blake2b  # hashlib's own, without the 4 ms that it takes to load OpenSSL.
from collections import Counter
from collections.abc import Sequence
from types import TracebackType
from typing import Any, NamedTuple, NoReturn, Self

from rankmesh._native import Kind, PlanCache
from rankmesh.core.plans import refuse
from rankmesh.diagnostics.calls import Purpose
from rankmesh.engines.contract import Engine, Subcontext
from rankmesh.errors import Error
from rankmesh.geometry import integer


class _Refusing(NamedTuple):
    engine: Engine
    kind: Kind
    purpose: Purpose

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is not None:
            refuse(*self, error)


def digest(*parts: object) -> bytes:
    return blake2b(repr(parts).encode(), digest_size=32).digest()


class Base:
    """Attributes:
    rank: This process's place in the communicator, from 0.
    size: How many ranks it has.
    attrs: A dict for the program's own data.
    """

    __slots__ = ("__dict__", "__weakref__", "_plans")  # Native code reads the last by its offset.

    def __init__(self, engine: Engine, identity: bytes) -> None:
        self.rank: int = engine.rank
        self.size: int = engine.size
        self.attrs: dict[Any, Any] = {}
        self._engine = engine
        self._identity = identity
        limit = engine.settings.max_message_bytes
        self._plans = PlanCache(engine.rank, engine.size, limit, engine.stages_for_itself)
        self._subcontext = Subcontext.USER  # Of its messages.
        self._freed = False
        self._stall_timeout = math.inf  # Of each of its transfers.
        self._made: Counter[bytes] = Counter()
        self._made_lock = threading.Lock()
        self._name = engine.label

    @property
    def name(self) -> str:
        """Shown in errors, traces and `rankmesh status`. Setting it affects this rank only."""
        return self._name

    @name.setter
    def name(self, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, not {name!r}")
        self._name = self._engine.label = name

    @property
    def engine(self) -> str:
        """The name of the engine that carries its traffic."""
        return self._engine.name

    def free(self) -> None:
        """Lets go of it, and waits for nobody. Pending requests and sent messages complete."""
        if not self._freed:
            self._freed = True
            self._plans.clear()
            self._engine.free_after_tasks()

    def __del__(self) -> None:
        self.free()

    def abort(self, code: int = 1) -> NoReturn:
        """Ends the whole job at once, with that exit code."""
        if not 0 <= integer("code", code) <= 255:
            raise ValueError(f"code must be an exit code from 0 to 255, not {code}")
        self._engine.abort(int(code))

    def __enter__(self) -> Self:
        self._live()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self.free()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"communicator {self.name!r} cannot be pickled or copied: it belongs to this process. "
            "Use dup() for a copy, or pass its group"
        )

    def __repr__(self) -> str:
        state = "freed" if self._freed else f"rank {self.rank} of {self.size} on {self.engine}"
        return f"<{type(self).__name__} {self.name!r}: {state}>"

    def _live(self) -> Engine:
        if self._freed:
            raise ValueError(f"communicator {self.name!r} has been freed")
        return self._engine

    def _next_identity(self, *derivation: object) -> bytes:
        """A new communicator's identity. All ranks get the same from their n-th such derivation."""
        key = digest(*derivation)
        with self._made_lock:
            self._made[key] += 1
            return digest(self._identity, key, self._made[key])

    def _derive(
        self, how: str, ranks: Sequence[int], identity: bytes | None = None
    ) -> tuple[Engine, bytes]:
        """The arguments for a new communicator among `ranks`, this one included."""
        parent = self._live()
        identity = identity or self._next_identity(how, tuple(ranks))
        engine = parent.derive(ranks, identity)
        engine.label = f"{self.name}/{how}"
        engine.descend_from(parent)
        return engine, identity

    def _configure(
        self, *, subcontext: Subcontext | None = None, stall_timeout: float | None = None
    ) -> None:
        """For the front ends, whose communicators follow other libraries' rules."""
        self._subcontext = self._subcontext if subcontext is None else subcontext
        self._stall_timeout = stall_timeout or self._stall_timeout
        self._plans.clear()

    def _engine_for(self, kind: Kind, purpose: Purpose = Purpose.ARRAYS) -> Engine:
        """Raises if the communicator does not have that collective."""
        return self._live()

    def _require_one_group(self, call: str) -> None:
        """Raises on an intercommunicator."""

    def _refusing(self, kind: Kind, purpose: Purpose) -> _Refusing:
        """Goes around what may fail before a collective is issued, to tell the peers of that."""
        return _Refusing(self._live(), kind, purpose)

    def _refuse(self, kind: Kind, purpose: Purpose, error: BaseException) -> None:
        """What native code does in place of `_refusing`."""
        if not self._freed:
            refuse(self._engine, kind, purpose, error)

    def _break(self, reason: BaseException) -> None:
        """For a call that may be half made. rankmesh's own errors never leave one so."""
        if not (self._freed or isinstance(reason, Error)):
            self._engine.revoke(reason)
