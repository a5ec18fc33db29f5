"""The installed module, or else the adapter's own classes, which send objects of over 2 GiB too."""

from rankmesh.MPI import Comm, Intercomm, Intracomm, Message, Request, Status, pickle

from .. import _installed

__all__ = ["Comm", "Intercomm", "Intracomm", "Message", "Request", "Status", "pickle"]

if _installed.DIRECTORY:
    _installed.replace(__name__)
