"""The rules of `revoke`, `agree`, `shrink` and `repair`, for communicators and for the adapter."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar

from rankmesh._native import find_site
from rankmesh.comm.base import Base
from rankmesh.diagnostics.failures import revocation
from rankmesh.diagnostics.user_warnings import warn_caller
from rankmesh.diagnostics.wording import name_site
from rankmesh.engines.background import background
from rankmesh.engines.contract import Engine, Regrouped
from rankmesh.errors import PeerError

T = TypeVar("T")

after_repair: list[Callable[[Any, Any], None]] = []  # Each gets the old communicator and the new.
_SHRUNK = "/shrunk"
_MOST_FUTILE = 100
_futile = 0  # Recoveries, since the last loss, from an error that was not the communicator's.


def revoke(comm: Base) -> None:
    engine = comm._live()
    # Once it is revoked, the first reason stands, and a cause can take a moment to find.
    lost = {} if engine.is_revoked else engine.lost_members()
    first = next(((engine.members[rank], cause) for rank, cause in lost.items()), None)
    site = name_site(*find_site())
    engine.revoke_with_derived(revocation(engine.members[engine.rank], comm.name, site, first))


def agree(comm: Base, flags: int) -> int:
    engine = _recoverable(comm, "agree")
    return _traced(engine, "agree", engine.agree, flags)


def regroup(comm: Base, call: Literal["shrink", "repair"], revokes: bool = True) -> Regrouped:
    engine, replaces = _recoverable(comm, call), call == "repair"
    error, PeerError._latest = PeerError._latest, ""
    is_futile = bool(error) and not engine.is_revoked
    if revokes:
        revoke(comm)
    regrouped = _traced(engine, call, engine.regroup, replaces)
    regrouped.engine.label = comm.name if replaces else comm.name.removesuffix(_SHRUNK) + _SHRUNK
    background.sweep()  # The failed step may have dropped requests.
    global _futile
    has_lost = regrouped.replaced or regrouped.engine.size < engine.size
    _futile = 0 if has_lost else _futile + is_futile
    if is_futile and _futile == _MOST_FUTILE:
        warn_caller(
            f"{call}() has followed a PeerError {_futile} times with no rank lost. Make meshes, "
            "windows, arrays, GradientSyncs and jitted functions anew on the communicator that it "
            f"returns, since those of an earlier one raise for good. The last error was: {error}"
        )
    return regrouped


def _recoverable(comm: Base, call: str) -> Engine:
    engine = comm._live()
    comm._require_one_group(call)
    engine.check_can_recover(call)
    return engine


def _traced(engine: Engine, call: str, run: Callable[[Any], T], argument: object) -> T:
    if not engine.tracer:
        return run(argument)
    end_span = engine.tracer.begin(f"{call}()", engine.label, blocking=True)
    try:
        result = run(argument)
    except BaseException as error:
        end_span(error)
        raise
    end_span(None)
    return result
