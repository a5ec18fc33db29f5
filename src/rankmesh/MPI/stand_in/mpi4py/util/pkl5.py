"""These exist to send objects of over 2 GiB, which the adapter's own classes do."""

from rankmesh.MPI import Comm, Intercomm, Intracomm, Message, Request, Status, pickle

__all__ = ["Comm", "Intercomm", "Intracomm", "Message", "Request", "Status", "pickle"]
