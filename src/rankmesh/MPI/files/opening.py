"""Opening and closing a file together."""

from __future__ import annotations

import contextlib
import operator
import os
import stat
from typing import Any

from rankmesh.comm.communicator import Communicator
from rankmesh.MPI import constants as c
from rankmesh.MPI.exceptions import MPIException
from rankmesh.MPI.files.agreement import Collective, Opening
from rankmesh.MPI.files.descriptor import Descriptor, system_call
from rankmesh.MPI.files.hints import DEFAULTS, Hints
from rankmesh.MPI.files.shared_pointer import FilePointer, SharedPointer
from rankmesh.MPI.files.state import OpenFile
from rankmesh.MPI.info import Info

_MODES = {
    name: getattr(c, f"MODE_{name}")
    for name in (
        *("RDONLY", "WRONLY", "RDWR", "CREATE", "EXCL"),
        *("DELETE_ON_CLOSE", "UNIQUE_OPEN", "SEQUENTIAL", "APPEND"),
    )
}
# With these, programs choose one of ROMIO's drivers.
_PREFIXES = ("ufs:", "nfs:", "lustre:", "gpfs:", "xfs:", "panfs:")


def path_of(filename: Any) -> str:
    path = os.fsdecode(filename)
    if not path or "\0" in path:
        raise MPIException(c.ERR_BAD_FILE, f"no file can have the name {path!r}")
    return path.partition(":")[2] if path.startswith(_PREFIXES) else path


def delete(path: str) -> None:
    system_call("delete", path, os.unlink, path)


def _name_amode(amode: int) -> str:
    """Raises if MPI does not allow it."""
    name = " | ".join(f"MODE_{name}" for name, bit in _MODES.items() if amode & bit)
    if amode & ~sum(_MODES.values()):
        problem = "has bits that are no mode of a file"
    elif (amode & (c.MODE_RDONLY | c.MODE_WRONLY | c.MODE_RDWR)).bit_count() != 1:
        problem = "needs exactly one of MODE_RDONLY, MODE_WRONLY and MODE_RDWR"
    elif amode & c.MODE_RDONLY and amode & (c.MODE_CREATE | c.MODE_EXCL):
        problem = "cannot create a file that it only reads"
    elif amode & c.MODE_RDWR and amode & c.MODE_SEQUENTIAL:
        problem = "cannot both read and write a sequential file"
    else:
        return name
    raise MPIException(c.ERR_AMODE, f"the amode {amode} ({name or 'no mode'}) {problem}")


def _open(path: str, amode: int, permissions: int) -> Descriptor:
    flags = 0
    if amode & c.MODE_CREATE:
        flags = os.O_CREAT | (os.O_EXCL if amode & c.MODE_EXCL else 0)
    try:
        # Sieved writes read the file, even under MODE_WRONLY.
        access = os.O_RDONLY if amode & c.MODE_RDONLY else os.O_RDWR
        descriptor = Descriptor(path, flags | access, permissions)
    except MPIException as error:
        if error != c.ERR_ACCESS or not amode & c.MODE_WRONLY:
            raise
        descriptor = Descriptor(path, flags | os.O_WRONLY, permissions)
    if stat.S_ISDIR(descriptor.status().st_mode):
        descriptor.close()
        raise MPIException(c.ERR_BAD_FILE, f"cannot open {path!r}: Is a directory")
    return descriptor


def open_file(core: Communicator, filename: Any, amode: int, info: Info) -> OpenFile:
    call = Opening(core, "File.Open")
    with call:
        path = path_of(filename)
        # Absolute, so that a later change of directory does not change what is deleted.
        path = path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
        amode, hints = operator.index(amode), DEFAULTS.updated(info)
        call.arguments = f"{os.path.realpath(path)!r}, {_name_amode(amode)}"

    with contextlib.ExitStack() as on_failure:
        if core.size == 1:
            descriptor, pointer = _open(path, amode, hints.permissions), SharedPointer()
            pointer.reset(start := _start(descriptor, amode))
        else:
            descriptor, pointer, start = _open_on_all(call, path, amode, hints, on_failure)
        file = OpenFile(core.dup(), descriptor, amode, hints, pointer)
        on_failure.pop_all()
    file.core.name, file.pointer = f"file {os.path.basename(path)}", start
    return file


def _start(descriptor: Descriptor, amode: int) -> int:
    return descriptor.status().st_size if amode & c.MODE_APPEND else 0


def _open_on_all(
    call: Collective, path: str, amode: int, hints: Hints, on_failure: contextlib.ExitStack
) -> tuple[Descriptor, SharedPointer, int]:
    """Rank 0 goes first, and is the only one that may create the file."""
    pointer, is_first = FilePointer(), call.core.rank == 0
    on_failure.callback(pointer.close)
    with contextlib.ExitStack() as once_attached:
        with call:
            if is_first:
                descriptor = _open(path, amode, hints.permissions)
                on_failure.callback(descriptor.close)
                if pointer_path := pointer.create(descriptor):
                    once_attached.callback(_discard, pointer_path)
                pointer.mark()
                pointer.reset(start := _start(descriptor, amode))
                call.offer = pointer_path, start, descriptor.status().st_ino
        pointer_path, start, inode = call.offers[0]
        with call:
            if not is_first:
                descriptor = _open(path, amode & ~c.MODE_CREATE, hints.permissions)
                on_failure.callback(descriptor.close)
                problem = pointer.attach(pointer_path) if pointer_path else None
                # Neither sign alone is proof: not all file systems number their files alike.
                is_copy = problem == c.ERR_NO_SUCH_FILE and descriptor.status().st_ino != inode
                if is_copy and not amode & c.MODE_RDONLY:
                    raise MPIException(c.ERR_NOT_SAME, f"{path!r} is not the file that rank 0 has")
    with call:  # After this step, no rank can find the pointer's file in the directory.
        call.offer = descriptor.has_locks and (is_first or not pointer.misses_mark())
    if not all(call.offers):
        descriptor.has_locks = False
        pointer.distrust_locks()
    return descriptor, pointer, start


def _discard(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def close_file(file: OpenFile) -> None:
    """It stays open only if the ranks do not all come to close it."""
    earlier, call = file.unchecked.take_error(), Collective(file.core, "Close")
    with call:
        pass
    file.is_closed = True
    try:
        with call:
            file.descriptor.close()
    finally:
        file.shared_pointer.close()
        with file.core:
            if file.amode & c.MODE_DELETE_ON_CLOSE:
                with call:
                    if file.core.rank == 0:
                        delete(file.descriptor.path)
    if earlier is not None:
        raise earlier
