"""Error handlers. The communicators decide when to act on one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .constants import ERR_ERRHANDLER
from .handles import Handle

__all__ = ["ERRHANDLER_NULL", "ERRORS_ABORT", "ERRORS_ARE_FATAL", "ERRORS_RETURN", "Errhandler"]


@dataclass(eq=False)
class ErrhandlerState:
    function: Callable[[Any, int], None] | None = None
    """The program's own handler, called with the communicator and the error code."""
    fatal: bool = False


class Errhandler(Handle[ErrhandlerState]):
    __slots__ = ()
    _error_class = ERR_ERRHANDLER


ERRHANDLER_NULL = Errhandler._predefined("ERRHANDLER_NULL", None)
ERRORS_RETURN = Errhandler._predefined("ERRORS_RETURN", ErrhandlerState())
ERRORS_ABORT = Errhandler._predefined("ERRORS_ABORT", ErrhandlerState(fatal=True))
ERRORS_ARE_FATAL = Errhandler._predefined("ERRORS_ARE_FATAL", ErrhandlerState(fatal=True))
