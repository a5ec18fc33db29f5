"""An engine with nothing but the contract, so that every collective on it is the generic one."""

from rankmesh.comm.communicator import Communicator
from rankmesh.engines.generic import GenericCollectives

PATHS = ["native", "generic"]


class PlainEngine(GenericCollectives):
    name = "plain"

    def __init__(self, inner):
        super().__init__(inner.rank, inner.members, inner.settings)
        self._inner = inner

    def send(self, *args):
        return self._inner.send(*args)

    def receive(self, *args, **keywords):
        return self._inner.receive(*args, **keywords)

    def wait(self, leaves, seconds, eager):
        self._inner.wait(leaves, seconds, eager)

    def derive(self, ranks, identity):
        return PlainEngine(self._inner.derive(ranks, identity))

    def revoke(self, reason):
        self._inner.revoke(reason)

    def free(self):
        self._inner.free()

    def abort(self, code):
        self._inner.abort(code)


def on_path(comm, path):
    if path == "native":
        return comm
    engine, identity = comm._derive("plain", range(comm.size))
    return Communicator(PlainEngine(engine), identity)
