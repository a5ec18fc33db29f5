"""All that the handlers in native/mpi use of the adapter."""

from __future__ import annotations

from typing import Any

from rankmesh._native import Dtype, Kind, MpiRequestState
from rankmesh.buffers.dtypes import Array, decode_dtype
from rankmesh.comm import validation
from rankmesh.comm.exchange import plan_exchange as plan_core_exchange
from rankmesh.core.arguments import ANY
from rankmesh.core.plans import Plan
from rankmesh.deferred import np
from rankmesh.diagnostics.calls import Purpose
from rankmesh.engines.contract import Subcontext
from rankmesh.errors import MismatchError
from rankmesh.MPI import constants as c
from rankmesh.MPI import ops
from rankmesh.MPI.buffers.addresses import IN_PLACE
from rankmesh.MPI.buffers.regions import Region
from rankmesh.MPI.comm.base import Comm
from rankmesh.MPI.completion.activity import FROM_NOBODY, Activity, Found, TruncationError
from rankmesh.MPI.completion.requests import Request
from rankmesh.MPI.completion.under_way import settle_activities, under_way, watch
from rankmesh.MPI.context import Context
from rankmesh.MPI.datatypes.datatype import Datatype
from rankmesh.MPI.datatypes.state import BY_CODE, TypeState
from rankmesh.MPI.entries import Described
from rankmesh.MPI.exceptions import MPIException
from rankmesh.MPI.groups import Group
from rankmesh.MPI.handles import Handle
from rankmesh.MPI.messages.matched import Held, Message
from rankmesh.MPI.messages.methods import exchange_pickle
from rankmesh.MPI.messages.steps import unpickled
from rankmesh.MPI.objects.pickling import pickle
from rankmesh.MPI.ops import Combine, Op, OpState
from rankmesh.MPI.status import Status
from rankmesh.MPI.windows.access import window_kernel
from rankmesh.MPI.windows.win import Win

__all__ = [
    "BY_CODE",
    "IN_PLACE",
    "Comm",
    "Datatype",
    "Group",
    "Op",
    "Request",
    "Status",
    "Win",
    "exchange_pickle",
    "pickle",
    "settle_activities",
    "under_way",
    "window_kernel",
]

STATE_SLOT, DESCRIPTION_SLOT = vars(Handle)["_object"], vars(Described)["_description"]
LAND, LOR, LXOR, MAXLOC, MINLOC = (
    op._object for op in (ops.LAND, ops.LOR, ops.LXOR, ops.MAXLOC, ops.MINLOC)
)
_WRITES, _RECEIVES, _UNPACKS, _UNPICKLES, _HAS_NO_PEER = 1, 2, 4, 8, 16  # `Traits`, in requests.hpp


def datatype_for(code: Dtype) -> Datatype:
    return Datatype._of(BY_CODE.get(decode_dtype(code, b"").char))


def plan_message(
    context: Context,
    dest: int,
    source: int,
    synchronous: bool,
    both: bool,
    peeks: bool,
    polls: bool,
) -> Plan | None:
    if context.core._freed:
        return None
    return context.core._plan_message(
        Subcontext.SYNCHRONOUS if synchronous else None,
        dest=None if dest == c.PROC_NULL else dest,
        source={c.PROC_NULL: None, c.ANY_SOURCE: ANY}.get(source, source),
        any_tag=source != c.PROC_NULL and not both,
        peeks=peeks,
        polls=polls,
    )


def plan_collective(
    context: Context, kind: Kind, root: int, op: OpState | None, state: TypeState | None
) -> Plan | None:
    if (core := context.whole)._freed:
        return None
    if op is None:
        return validation.move(core, kind, root)
    if not (state and isinstance(name := _combination(op, state), str)):
        return None
    return validation.reduction(core, kind, np.empty(0, state.typemap.signature.dtype), name, root)


def plan_fold(context: Context, kind: Kind, op: OpState, state: TypeState) -> Plan | None:
    if context.whole._freed or not callable(combine := _combination(op, state)):
        return None
    purpose = Purpose.Reduce if kind is Kind.reduce else Purpose.Allreduce
    return plan_core_exchange(context.whole, purpose, combine.__name__)


def _combination(op: OpState, state: TypeState) -> str | Combine | None:
    try:
        return Op._of(op)._for(Region(None, 0, 0, state, writable=False))
    except MPIException:
        return None


def plan_exchange(context: Context, purpose: int) -> Plan | None:
    return None if context.whole._freed else plan_core_exchange(context.whole, Purpose(purpose))


def refuse(context: Context, error: BaseException) -> None:
    context.whole._refuse(Kind.barrier, Purpose.collective, error)


def adopt(state: MpiRequestState, request: Any, traits: int, put_back: Any) -> Activity:
    """Python's side of a request that a handler has started. `request` is the core's, or None."""
    activity = Activity()
    activity.requests = [] if request is None else [request]
    activity.is_receive, activity.writes = bool(traits & _RECEIVES), bool(traits & _WRITES)
    if traits & _UNPACKS:
        activity.finishers.append(request.wait)
    if traits & _UNPICKLES:
        activity.decode, activity.put_back = unpickled, put_back
    if traits & _HAS_NO_PEER:
        activity.found = FROM_NOBODY
    if activity.writes:
        watch(activity, state)
    return activity


def hold(content: Array | bytes, found: Found) -> Message:
    message = object.__new__(Message)
    message._object = Held(content, found)
    return message


def hold_request(state: MpiRequestState, status: Status | None) -> Message:
    return Message._holding(state.current, status)


def as_truncation(error: BaseException) -> Exception | None:
    is_mismatch = isinstance(error, MismatchError)
    return TruncationError(c.ERR_TRUNCATE, str(error)) if is_mismatch else None
