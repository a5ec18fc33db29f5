"""MPI's exception, and the error classes, codes and strings behind it."""

from __future__ import annotations

import functools
import operator
from typing import Any

from rankmesh import errors
from rankmesh.MPI import constants
from rankmesh.MPI.constants import ERR_ARG, ERR_LASTCODE, ERR_UNKNOWN, SUCCESS

__all__ = [
    "Add_error_class",
    "Add_error_code",
    "Add_error_string",
    "Exception",
    "Get_error_class",
    "Get_error_string",
    "Remove_error_class",
    "Remove_error_code",
    "Remove_error_string",
]

# Reversed, so that of several names for one value the first is kept.
_STANDARD = {
    value: f"MPI_{name}"
    for name, value in reversed(vars(constants).items())
    if name.startswith("ERR_") or name == "SUCCESS"
}
_added: dict[int, int] = {}  # code -> class; a class is its own code
_added_strings: dict[int, str] = {}


@functools.total_ordering
class MPIException(RuntimeError):
    """An MPI error. It compares as its error code does, and `detail` names the cause."""

    def __init__(self, ierr: int = SUCCESS, detail: str = "") -> None:
        code = operator.index(ierr)
        super().__init__(code if code >= SUCCESS else ERR_UNKNOWN)
        self.detail = detail

    def Get_error_code(self) -> int:
        return int(self.args[0])

    def Get_error_class(self) -> int:
        return Get_error_class(self.error_code)

    def Get_error_string(self) -> str:
        return ": ".join(filter(None, (Get_error_string(self.error_code), self.detail)))

    error_code = property(Get_error_code)
    error_class = property(Get_error_class)
    error_string = property(Get_error_string)
    __int__ = __index__ = Get_error_code
    __str__ = Get_error_string

    def __repr__(self) -> str:
        return f"MPI.Exception({int(self)})"

    def __bool__(self) -> bool:
        return int(self) != SUCCESS

    def __hash__(self) -> int:
        return hash(int(self))

    def __eq__(self, other: object) -> bool:
        return int(self) == other

    def __lt__(self, other: Any) -> bool:
        return bool(int(self) < other)


Exception = MPIException


class PeerError(errors.PeerError, MPIException):
    """Programs for fault-tolerant MPI catch it as an `MPI.Exception`, and ask for its class."""

    __module__ = "rankmesh"
    __str__ = Get_error_string = RuntimeError.__str__
    __repr__ = RuntimeError.__repr__
    error_string = property(Get_error_string)

    def __init__(self, message: str) -> None:
        RuntimeError.__init__(self, message)
        self.detail = message

    def Get_error_code(self) -> int:
        return constants.ERR_REVOKED if self._is_revocation else constants.ERR_PROC_FAILED

    error_code = property(Get_error_code)
    __int__ = __index__ = Get_error_code

    def __copy__(self) -> BaseException:
        return as_mpi_error(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """As the plain error, since importing the adapter would join a job."""
        return errors.PeerError, self.args, vars(self)


def as_mpi_error(error: BaseException) -> BaseException:
    if not isinstance(error, errors.PeerError):
        return error
    adapted = PeerError(str(error))
    vars(adapted).update(vars(error))
    return adapted


def Get_error_class(errorcode: int) -> int:
    return errorcode if errorcode in _STANDARD else _added.get(errorcode, ERR_UNKNOWN)


def Get_error_string(errorcode: int) -> str:
    if errorcode in _added:
        return _added_strings.get(errorcode, "")
    return _STANDARD.get(errorcode, f"unknown error code {errorcode}")


def last_used_code() -> int:
    """The value of the LASTUSEDCODE attribute: the largest error class."""
    return max([ERR_LASTCODE, *_added.values()])


def _unused_code() -> int:
    return max(_added, default=ERR_LASTCODE) + 1


def _require_added(errorcode: int) -> None:
    if errorcode not in _added:
        raise MPIException(ERR_ARG, f"error code {errorcode} was not added by this program")


def Add_error_class() -> int:
    errorclass = _unused_code()
    _added[errorclass] = errorclass
    return errorclass


def Add_error_code(errorclass: int) -> int:
    if Get_error_class(errorclass) != errorclass:
        raise MPIException(ERR_ARG, f"{errorclass} is not an error class")
    errorcode = _unused_code()
    _added[errorcode] = errorclass
    return errorcode


def Add_error_string(errorcode: int, string: str) -> None:
    _require_added(errorcode)
    _added_strings[errorcode] = string


def Remove_error_class(errorclass: int) -> None:
    if any(code != errorclass == owner for code, owner in _added.items()):
        raise MPIException(ERR_ARG, f"error class {errorclass} still has codes")
    Remove_error_code(errorclass)


def Remove_error_code(errorcode: int) -> None:
    _require_added(errorcode)
    if errorcode in _added_strings:
        raise MPIException(ERR_ARG, f"error code {errorcode} still has a string")
    del _added[errorcode]


def Remove_error_string(errorcode: int) -> None:
    if _added_strings.pop(errorcode, None) is None:
        raise MPIException(ERR_ARG, f"no string was added for error code {errorcode}")
