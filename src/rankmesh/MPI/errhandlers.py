"""The predefined error handlers, which a communicator only keeps."""

from __future__ import annotations

from rankmesh.MPI.constants import ERR_ERRHANDLER
from rankmesh.MPI.handles import Handle

__all__ = ["ERRHANDLER_NULL", "ERRORS_ABORT", "ERRORS_ARE_FATAL", "ERRORS_RETURN", "Errhandler"]


class _Identity:
    """Handlers differ in nothing else, as errors are exceptions under all of them."""


class Errhandler(Handle[_Identity]):
    __slots__ = ()
    _error_class = ERR_ERRHANDLER

    def Free(self) -> None:
        self._make_null()


ERRHANDLER_NULL = Errhandler._predefined("ERRHANDLER_NULL", None)
ERRORS_RETURN = Errhandler._predefined("ERRORS_RETURN", _Identity())
ERRORS_ABORT = Errhandler._predefined("ERRORS_ABORT", _Identity())
ERRORS_ARE_FATAL = Errhandler._predefined("ERRORS_ARE_FATAL", _Identity())
