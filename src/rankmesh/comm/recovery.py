"""The rules of `revoke`, `agree`, `shrink` and `repair`, for communicators and for the adapter."""

from collections.abc import Callable
from typing import Any

from rankmesh._native import find_site
from rankmesh.comm.base import Base
from rankmesh.diagnostics.failures import revocation
from rankmesh.diagnostics.wording import name_site
from rankmesh.engines.contract import Engine, Regrouped

after_repair: list[Callable[[Any, Any], None]] = []  # Each gets the old communicator and the new.
_SHRUNK = "/shrunk"


def revoke(comm: Base) -> None:
    engine = comm._live()
    # Once it is revoked, the first reason stands, and a cause can take a moment to find.
    lost = {} if engine.is_revoked else engine.lost_members()
    first = next(((engine.members[rank], cause) for rank, cause in lost.items()), None)
    site = name_site(*find_site())
    engine.revoke_with_derived(revocation(engine.members[engine.rank], comm.name, site, first))


def agree(comm: Base, flags: int) -> int:
    return _recoverable(comm, "agree").agree(flags)


def regroup(comm: Base, replaces: bool) -> Regrouped:
    engine = _recoverable(comm, "repair" if replaces else "shrink")
    revoke(comm)
    regrouped = engine.regroup(replaces)
    regrouped.engine.label = comm.name if replaces else comm.name.removesuffix(_SHRUNK) + _SHRUNK
    return regrouped


def _recoverable(comm: Base, call: str) -> Engine:
    engine = comm._live()
    comm._require_one_group(call)
    engine.check_can_recover(call)
    return engine
