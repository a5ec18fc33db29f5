"""The errors that involve more than one rank. A bad argument is a ValueError or a TypeError."""

import builtins
from collections.abc import Sequence


class Error(RuntimeError):
    """The base of rankmesh's own errors. Those of torch.distributed are RuntimeErrors too."""

    __module__ = "rankmesh"


class MismatchError(Error):
    """The ranks of a collective made different calls, or a message does not fit its receive."""

    __module__ = "rankmesh"
    # Set when a rank refused its own arguments, whose error is then the one to show.
    _follows_refusal = False


class PeerError(Error):
    """A rank that the call needs has raised, exited or been killed.

    Or a member has freed or revoked the communicator.

    Attributes:
        rank: That rank, in the world.
        cause: What happened to it.
    """

    __module__ = "rankmesh"
    # Set when the rank finished or freed the communicator, rather than failed.
    _is_orderly = False
    _is_revocation = False
    _latest = ""  # The last one's message, to explain a recovery loop that swallows it for ever.

    def __init__(self, message: str, rank: int = -1, cause: str = "") -> None:
        super().__init__(message)
        PeerError._latest = message
        self.rank = rank
        self.cause = cause


class DeadlockError(Error):
    """Every rank that could end this wait is itself waiting for good."""

    __module__ = "rankmesh"


class TimeoutError(Error, builtins.TimeoutError):
    """The time allowed for a wait has passed.

    Attributes:
        ranks: The ranks, in the world, that had not arrived.
    """

    __module__ = "rankmesh"

    def __init__(self, message: str, ranks: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.ranks = tuple(ranks)


class UnsupportedError(Error, NotImplementedError):
    """The engine cannot do what was asked."""

    __module__ = "rankmesh"
