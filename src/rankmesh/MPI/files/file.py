"""The File handle: everything but reading and writing.

What an open file needs is imported with the first one, since that takes 5 ms of every start.
"""

from __future__ import annotations

import operator
import os
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from rankmesh.MPI import constants as c
from rankmesh.MPI.comm.base import Comm
from rankmesh.MPI.datatypes.datatype import Datatype
from rankmesh.MPI.datatypes.predefined import BYTE
from rankmesh.MPI.errhandlers import ERRORS_RETURN, Errhandler
from rankmesh.MPI.exceptions import MPIException
from rankmesh.MPI.files.offsets import LARGEST_OFFSET
from rankmesh.MPI.files.representations import in_file
from rankmesh.MPI.files.transfers import Transfers
from rankmesh.MPI.groups import Group
from rankmesh.MPI.handles import Handle
from rankmesh.MPI.info import INFO_NULL, Info, text
from rankmesh.MPI.unsupported import refusing

if TYPE_CHECKING:
    from rankmesh.MPI.files.state import OpenFile

Path: TypeAlias = "os.PathLike[Any] | str | bytes"

_WHENCES = {c.SEEK_SET: "SEEK_SET", c.SEEK_CUR: "SEEK_CUR", c.SEEK_END: "SEEK_END"}


class _Defaults:
    """What is set on the null handle, and passes to the files that are opened afterwards."""

    errhandler = ERRORS_RETURN


_defaults = _Defaults()


def _byte_count(value: int, what: str) -> int:
    if not 0 <= (number := operator.index(value)) <= LARGEST_OFFSET:
        raise MPIException(c.ERR_ARG, f"{what} cannot be {number}")
    return number


class File(Handle["OpenFile"], Transfers):
    __slots__ = ()
    _error_class = c.ERR_FILE

    def _live(self) -> OpenFile:
        file = self._object
        if file is None or file.is_closed:
            raise MPIException(c.ERR_FILE, "this File is null or has been closed")
        file.check_caller()
        return file

    @classmethod
    def Open(
        cls, comm: Comm, filename: Path, amode: int = c.MODE_RDONLY, info: Info = INFO_NULL
    ) -> Self:
        from rankmesh.MPI.files.opening import open_file

        context = Comm._checked(comm)._live()
        if context.whole is not context.core:
            raise MPIException(c.ERR_COMM, "an intercommunicator cannot open a file")
        file = open_file(context.core, filename, amode, info)
        file.errhandler = _defaults.errhandler
        return cls._of(file)

    def Close(self) -> None:
        from rankmesh.MPI.files.opening import close_file

        file = self._live()
        try:
            close_file(file)
        finally:
            if file.is_closed:
                self._object = None

    def free(self) -> None:
        """`Close`, but harmless on a file that is not open."""
        if self._object is not None and not self._object.is_closed:
            self.Close()
        self._object = None

    @classmethod
    def Delete(cls, filename: Path, info: Info = INFO_NULL) -> None:
        from rankmesh.MPI.files.opening import delete, path_of

        Info._checked(info)
        delete(path_of(filename))

    def _resize(self, name: str, size: int, shrinks: bool) -> None:
        file = self._live()
        call = file.collective(name)
        with call:
            file.require_writable()
            file.require_random_access()
            call.arguments = str(size := _byte_count(size, "the size of a file"))
        with call:
            if file.core.rank == 0:
                (file.descriptor.truncate if shrinks else file.descriptor.allocate)(size)

    def Set_size(self, size: int) -> None:
        self._resize("Set_size", size, shrinks=True)

    def Preallocate(self, size: int) -> None:
        self._resize("Preallocate", size, shrinks=False)

    def Get_size(self) -> int:
        return self._live().descriptor.status().st_size

    def Get_amode(self) -> int:
        return self._live().amode

    def Get_group(self) -> Group:
        return Group._from_ids(self._live().core.group)

    def Get_info(self) -> Info:
        return Info.Create(self._live().hints.entries)

    def Set_info(self, info: Info) -> None:
        file = self._live()
        with file.collective("Set_info"):
            hints = file.hints.updated(info)
        file.hints = hints

    def Get_atomicity(self) -> bool:
        return self._live().is_atomic

    def Set_atomicity(self, flag: bool) -> None:
        file = self._live()
        call = file.collective("Set_atomicity")
        with call:
            call.arguments = str(bool(flag))
        file.is_atomic = bool(flag)

    def Sync(self) -> None:
        file = self._live()
        with file.collective("Sync"):
            file.descriptor.sync()

    size, amode, group = property(Get_size), property(Get_amode), property(Get_group)
    info, atomicity = property(Get_info, Set_info), property(Get_atomicity, Set_atomicity)
    group_size = property(lambda self: self._live().core.size)
    group_rank = property(lambda self: self._live().core.rank)

    # Views

    def Set_view(
        self,
        disp: int = 0,
        etype: Datatype = BYTE,
        filetype: Datatype | None = None,
        datarep: str = "native",
        info: Info = INFO_NULL,
    ) -> None:
        from rankmesh.MPI.files.view import View

        file = self._live()
        call = file.collective("Set_view")
        if file.amode & c.MODE_SEQUENTIAL:
            with call:
                if disp != c.DISPLACEMENT_CURRENT:
                    raise MPIException(c.ERR_ARG, "MODE_SEQUENTIAL needs DISPLACEMENT_CURRENT")
            with call:  # By now every rank's accesses have moved the pointer.
                if file.core.rank == 0:
                    call.offer = file.update_shared(lambda old: old, alone=True)
            disp = file.view.byte_offset(call.offers[0])
        with call:
            if disp == c.DISPLACEMENT_CURRENT:
                raise MPIException(c.ERR_ARG, "DISPLACEMENT_CURRENT needs MODE_SEQUENTIAL")
            disp = _byte_count(disp, "a view's displacement")
            filetype = etype if filetype is None else filetype
            Datatype._checked(etype)
            Datatype._checked(filetype)
            view = View(disp, etype, filetype, text(datarep, "datarep"), file.is_writable)
            hints = file.hints.updated(info)
            call.arguments = f"etype of extent {view.etype_extent}, datarep={view.datarep!r}"
        with call:
            if file.core.rank == 0:
                file.reset_shared()
        file.view, file.hints, file.pointer = view, hints, 0

    def Get_view(self) -> tuple[int, Datatype, Datatype, str]:
        view = self._live().view
        etype, filetype = (Datatype._of(each.twin()) for each in (view.etype, view.filetype))
        return view.displacement, etype, filetype, view.datarep

    def Get_byte_offset(self, offset: int) -> int:
        return self._live().view.byte_offset(operator.index(offset))

    def Get_type_extent(self, datatype: Datatype) -> int:
        Datatype._checked(datatype)
        return in_file(datatype, self._live().view.datarep).Get_extent()[1]

    # File pointers

    def Seek(self, offset: int, whence: int = c.SEEK_SET) -> None:
        file = self._live()
        file.require_random_access()
        file.seek(operator.index(offset), whence)

    def Get_position(self) -> int:
        file = self._live()
        file.require_random_access()
        return file.pointer

    def Seek_shared(self, offset: int, whence: int = c.SEEK_SET) -> None:
        file = self._live()
        call = file.collective("Seek_shared")
        with call:
            file.require_random_access()
            offset = operator.index(offset)
            call.arguments = f"{offset}, {_WHENCES.get(whence, whence)}"
        with call:
            if file.core.rank == 0:
                file.update_shared(lambda old: file.sought(offset, whence, old), alone=True)

    def Get_position_shared(self) -> int:
        file = self._live()
        file.require_random_access()
        return file.update_shared(lambda old: old)

    # Error handlers

    def _errhandler_owner(self) -> OpenFile | _Defaults:
        return _defaults if self._object is None else self._live()

    def Get_errhandler(self) -> Errhandler:
        return Errhandler(self._errhandler_owner().errhandler)

    def Set_errhandler(self, errhandler: Errhandler) -> None:
        """It is only kept: errors are exceptions whichever handler is set."""
        Errhandler._checked(errhandler)._live()
        self._errhandler_owner().errhandler = Errhandler(errhandler)

    def Call_errhandler(self, errorcode: int) -> None:
        if self.Get_errhandler() != ERRORS_RETURN:
            raise MPIException(errorcode, "the program called its error handler")

    Create_errhandler = refusing("File", "error handlers of the program's own")


FILE_NULL = File._predefined("FILE_NULL", None)
