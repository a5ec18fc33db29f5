"""The installed module, or else the adapter's own classes, which send objects of over 2 GiB too."""

from rankmesh.MPI import Comm, Intercomm, Intracomm, Message, Request, Status, pickle

from .. import _installed
from ._irecv import add_irecv

__all__ = ["Comm", "Intercomm", "Intracomm", "Message", "Request", "Status", "pickle"]

if _installed.DIRECTORY:
    add_irecv(_installed.replace(__name__))
