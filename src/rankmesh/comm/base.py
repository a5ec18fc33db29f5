"""What every communicator has: an engine, a name, and a way to run a call on them."""

import hashlib
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any, NamedTuple, NoReturn, Self

from rankmesh._native import Kind, Operation
from rankmesh.comm.preparation import Prepared, deliver
from rankmesh.comm.request import Request, Status
from rankmesh.comm.started import StartedRequest
from rankmesh.diagnostics.calls import Call, Purpose
from rankmesh.diagnostics.trace import NO_SPAN
from rankmesh.diagnostics.wording import name_error
from rankmesh.engines.background import background
from rankmesh.engines.contract import Engine, NoShortcuts, Transfer
from rankmesh.engines.waiting import complete
from rankmesh.geometry import integer

NO_SHORTCUTS: Any = NoShortcuts()


class _Refusing(NamedTuple):
    """On an error, takes the rank's turn in the background: its peers hear why and stay in step."""

    engine: Engine
    kind: Kind
    purpose: Purpose

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, Exception):
            note = name_error(error).encode(errors="replace")
            refusal = Call(self.kind, self.purpose, refused=True, note=note)
            background.keep(self.engine.collective(refusal))


def digest(*parts: object) -> bytes:
    return hashlib.blake2b(repr(parts).encode(), digest_size=32).digest()


class Base:
    """Attributes:
    rank: This process's place in the communicator, from 0.
    size: How many ranks it has.
    attrs: A dict for the program's own data.
    """

    def __init__(self, engine: Engine, identity: bytes) -> None:
        self.rank: int = engine.rank
        self.size: int = engine.size
        self.attrs: dict[Any, Any] = {}
        self._engine = engine
        self._identity = identity
        self._shortcuts = engine.shortcuts or NO_SHORTCUTS
        self._starters = engine.starters or NO_SHORTCUTS
        self._freed = False
        self._patience = math.inf  # Of each of its transfers.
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
            self._shortcuts = self._starters = NO_SHORTCUTS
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

    def _next_identity(self, *recipe: object) -> bytes:
        """The same on all ranks that follow this recipe for the same time on this communicator."""
        key = digest(*recipe)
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
        return engine, identity

    def _run(
        self,
        start: Callable[[], Transfer[Any]],
        finish: Callable[[Any], Any],
        async_op: bool,
        read_status: Callable[[Any], Status] | None = None,
    ) -> Any:
        tracer = self._engine.tracer
        began = time.monotonic_ns() if tracer else 0
        transfer = start()
        transfer.patience = self._patience
        span = NO_SPAN
        if tracer:
            span = tracer.begin(*transfer.describe(), self.name, began, blocking=not async_op)
        if async_op:
            return Request(transfer, finish, read_status, span)
        with span:
            result = complete(transfer)
        return finish(result)

    def _collective(
        self,
        prepare: Callable[..., Prepared],
        kind: Kind,
        async_op: bool,
        *args: Any,
        purpose: Purpose = Purpose.ARRAYS,
        **keywords: Any,
    ) -> Any:
        engine = self._live()
        with self._refusing(kind, purpose):
            call, finish = prepare(engine, kind, *args, **keywords)

        def start() -> Transfer[Any]:
            with self._refusing(kind, purpose):  # Memory may run out.
                return engine.collective(call._replace(purpose=purpose) if purpose else call)

        return self._run(start, finish, async_op)

    def _refusing(self, kind: Kind, purpose: Purpose) -> "_Refusing":
        """Goes around whatever may fail before a collective has taken its turn."""
        return _Refusing(self._live(), kind, purpose)

    def _hand_back(self, operation: Operation, x: Any, out: object) -> Request[Any]:
        """A shortcut hands over an asynchronous call that it has started."""
        return StartedRequest(self._engine, operation, x, out, self._patience)

    def _linger(self, operation: object, x: Any, out: object) -> Any:
        """A shortcut hands over a call that it could not finish quickly."""
        transfer = self._engine.resume(operation, out is None)
        transfer.patience = self._patience
        return deliver(complete(transfer), x, out)
