"""The errors of a call that cannot complete, in the same words on every engine."""

import copy
from typing import TypedDict

from rankmesh import errors
from rankmesh._native import Dtype
from rankmesh.buffers.buffer import ArraySpec
from rankmesh.diagnostics.wording import name_error

FREED = "has freed the communicator"
_FAILED = " failed on rank "


class Breakage(TypedDict, total=False):
    """Tells the other members, and later calls, why a collective was cut short."""

    text: str
    late: list[int]  # After a timeout.
    rank: int  # These two when one rank is the cause.
    cause: str
    revoker: str  # Who revoked it and where, if the program did.


def name_failure(call: str, label: str, site: str, rank: int) -> str:
    """How each of these errors begins."""
    return f"{call} on {label!r} at {site}{_FAILED}{rank}"


def reworded(error: BaseException, failed: str) -> BaseException:
    """The error of one step as that of the whole call, which is what the user knows."""
    _, found, rest = str(error).partition(_FAILED)
    if not (found and isinstance(error, errors.Error)) or isinstance(error, errors.MismatchError):
        return error
    error = copy.copy(error)
    error.args = (failed + rest.lstrip("0123456789"),)
    return error


def breakage_for(reason: BaseException, own_rank: int) -> Breakage:
    note = Breakage(text=str(reason))
    if isinstance(reason, errors.TimeoutError):
        note["late"] = list(reason.ranks)
    elif isinstance(reason, errors.PeerError):
        note["rank"], note["cause"] = reason.rank, reason.cause
    elif not isinstance(reason, errors.DeadlockError):
        note["rank"], note["cause"] = own_rank, f"left a collective with {name_error(reason)}"
    return note


def revocation(own_rank: int, label: str, site: str, lost: tuple[int, str] | None) -> Breakage:
    """`lost` is a member that is known to have failed, and how."""
    deed = f"revoked {label!r} at {site}"
    rank, cause = lost or (own_rank, deed)
    return Breakage(
        text=deed, rank=rank, cause=cause, revoker=f"rank {own_rank} {deed}" * bool(lost)
    )


def broken(failed: str, note: Breakage) -> errors.Error:
    if "rank" in note:
        error = lost(failed, note["rank"], note["cause"], False, note.get("revoker", ""))
        error._is_revocation = "revoker" in note
        return error
    if "late" in note:
        message = f"{failed}: the communicator broke when {note['text']}"
        return errors.TimeoutError(message, note["late"])
    return errors.DeadlockError(f"{failed}: the communicator broke because {note['text']}")


def lost(failed: str, rank: int, cause: str, orderly: bool, hint: str = "") -> errors.PeerError:
    message = f"{failed}: rank {rank} {cause}" + f"; {hint}" * bool(hint)
    error = errors.PeerError(message, rank, cause)
    error._is_orderly = orderly
    return error


def other_tag(sender: int, tag: int) -> str:
    """For a receive that would match a queued message but for its tag."""
    return f"a message from rank {sender} with tag {tag} is waiting to be received"


def message_mismatch(
    failed: str,
    sender: tuple[int, int],
    tag: int,
    message: ArraySpec,
    wanted: ArraySpec | None,
    is_lost: bool,
) -> errors.MismatchError:
    """`sender` is its rank as the receiver knows it, and its rank in the world."""
    if message.code is Dtype.pickle:
        problem = "which needs recv_object"
    else:
        problem = f"and out is {wanted}" if wanted else "which needs recv"
    rank, in_world = sender
    name = f"rank {rank}" + f" (world rank {in_world})" * (rank != in_world)
    fate = "it is dropped" if is_lost else "it stays queued"
    return errors.MismatchError(
        f"{failed}: the message from {name} with tag {tag} is {message}, {problem}; {fate}"
    )


def no_memory(failed: str, reason: str = "") -> MemoryError:
    return MemoryError(f"{failed}: {reason or 'there is no memory for its result'}")
