"""A communicator's calls in one class, so that calls.pyi can say what each gives."""

from rankmesh.comm.collectives import Collectives
from rankmesh.comm.messages import Messages
from rankmesh.comm.objects import ObjectCollectives


class Calls(Collectives, ObjectCollectives, Messages):
    pass
