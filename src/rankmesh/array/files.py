"""Ordinary .npy and .npz files. All ranks must see the path."""

import contextlib
import os
from typing import Any, Unpack

from rankmesh.array.agreement import agree, sharing_errors
from rankmesh.array.making import Maker, Placing
from rankmesh.array.npy import Header, read_header
from rankmesh.array.storage.archives import Archive
from rankmesh.array.storage.drafts import PathLike, check_regular
from rankmesh.array.storage.loading import load_array
from rankmesh.array.storage.saving import read_path, save
from rankmesh.array.storage.zip_records import END_MAGIC, LOCAL_MAGIC
from rankmesh.buffers.buffer import describe_array
from rankmesh.comm.communicator import Communicator

__all__ = ["load", "save"]


def load(path: PathLike, **placing: Unpack[Placing]) -> Any:
    """Collective: the sharded array in a .npy file, or the `Archive` of those in a .npz file."""
    maker = Maker("load", **placing)
    comm = maker.ranks.comm
    with maker.checking():
        path = read_path(path)
    agree(comm, f"load({path!r})")
    header = None
    with contextlib.ExitStack() as stack:
        with sharing_errors(comm):
            check_regular(path, "load")
            file = stack.enter_context(open(path, "rb"))
            nbytes = os.fstat(file.fileno()).st_size
            if file.peek(4)[:4] not in (LOCAL_MAGIC, END_MAGIC):
                header = read_header(file, path, nbytes)
        _check_same_file(comm, path, nbytes, header)
        if header:
            return load_array(maker, path, header, file)[0]
        archive = Archive(comm, path, file, placing)
        stack.pop_all()
        return archive


def _check_same_file(comm: Communicator, path: str, nbytes: int, header: Header | None) -> None:
    """A host may have an old file of that name on a disk of its own."""
    held = describe_array(header.dtype, header.shape) if header else "an archive"
    agree(comm, f"load({path!r}, which here has {held} in {nbytes} bytes)", header)
