"""Sessions. Importing the adapter has joined the job, so one only names its two process sets."""

from typing import Any, Self

from rankmesh.bootstrap.world import world
from rankmesh.MPI import constants as c
from rankmesh.MPI import environment
from rankmesh.MPI.errhandlers import ERRORS_RETURN, Errhandler
from rankmesh.MPI.exceptions import MPIException
from rankmesh.MPI.groups import Group
from rankmesh.MPI.handles import Handle
from rankmesh.MPI.info import INFO_NULL, Info, text
from rankmesh.MPI.unsupported import refusing

__all__ = ["SESSION_NULL", "Session"]

_WORLD = "mpi://WORLD"
_PSETS = _WORLD, "mpi://SELF"


class _State:
    errhandler = ERRORS_RETURN
    buffer: Any = None


class Session(Handle[_State], environment.BufferHolder):
    _error_class = c.ERR_SESSION

    @classmethod
    def Init(cls, info: Info = INFO_NULL, errhandler: Errhandler | None = None) -> Self:
        session = cls._of(_State())
        if errhandler:
            session.Set_errhandler(errhandler)
        return session

    def Finalize(self) -> None:
        self._make_null()

    def Get_info(self) -> Info:
        self._live()
        return Info.Create({"thread_level": "MPI_THREAD_MULTIPLE"})

    def Get_num_psets(self, info: Info = INFO_NULL) -> int:
        self._live()
        return len(_PSETS)

    def Get_nth_pset(self, n: int, info: Info = INFO_NULL) -> str:
        if not 0 <= n < self.Get_num_psets():
            raise MPIException(c.ERR_ARG, f"there is no process set number {n} among {len(_PSETS)}")
        return _PSETS[n]

    def Get_pset_info(self, pset_name: str) -> Info:
        return Info.Create({"mpi_size": str(self.Create_group(pset_name).size)})

    def Create_group(self, pset_name: str) -> Group:
        self._live()
        name, own = text(pset_name, "pset_name"), world()
        if name not in _PSETS:
            raise MPIException(c.ERR_ARG, f"the process sets are {_PSETS}, and not {name!r}")
        return Group._from_ids(own.group if name == _WORLD else [own.group[own.rank]])

    def Get_errhandler(self) -> Errhandler:
        return Errhandler(self._live().errhandler)

    def Set_errhandler(self, errhandler: Errhandler) -> None:
        """It is only kept: errors are exceptions whichever handler is set."""
        errhandler._live()
        self._live().errhandler = Errhandler(errhandler)

    def Call_errhandler(self, errorcode: int) -> None:
        if self.Get_errhandler() != ERRORS_RETURN:
            raise MPIException(errorcode, "the program called its error handler")

    Create_errhandler = refusing("Session", "error handlers of the program's own")


SESSION_NULL = Session._predefined("SESSION_NULL", None)
