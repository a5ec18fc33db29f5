"""mpi4py's interface on rankmesh. Importing it joins the job, as importing mpi4py.MPI does."""

import types as _types
import typing as _typing

from rankmesh.MPI import callbacks as _callbacks  # noqa: F401
from rankmesh.MPI.buffers.addresses import *  # noqa: F403
from rankmesh.MPI.comm.base import *  # noqa: F403
from rankmesh.MPI.comm.communicators import *  # noqa: F403
from rankmesh.MPI.comm.topologies import *  # noqa: F403
from rankmesh.MPI.comm.topology_making import *  # noqa: F403
from rankmesh.MPI.completion.requests import *  # noqa: F403
from rankmesh.MPI.constants import *  # noqa: F403
from rankmesh.MPI.datatypes import *  # noqa: F403
from rankmesh.MPI.environment import *  # noqa: F403
from rankmesh.MPI.errhandlers import *  # noqa: F403
from rankmesh.MPI.exceptions import *  # noqa: F403
from rankmesh.MPI.files import *  # noqa: F403
from rankmesh.MPI.groups import *  # noqa: F403
from rankmesh.MPI.hardware import *  # noqa: F403
from rankmesh.MPI.info import *  # noqa: F403
from rankmesh.MPI.internals import *  # noqa: F403
from rankmesh.MPI.messages.matched import *  # noqa: F403
from rankmesh.MPI.objects.pickling import *  # noqa: F403
from rankmesh.MPI.ops import *  # noqa: F403
from rankmesh.MPI.sessions import *  # noqa: F403
from rankmesh.MPI.status import *  # noqa: F403
from rankmesh.MPI.unsupported import *  # noqa: F403
from rankmesh.MPI.windows import *  # noqa: F403

if _typing.TYPE_CHECKING:
    from rankmesh.MPI.buffers.byte_buffer import buffer as buffer

    memory = buffer
else:
    _DEFERRED = ("buffer", "memory")  # Two names of a class that needs NumPy.
    # A type checker would take a computed list for an empty one. With none, it follows the imports.
    __all__ = [
        name
        for name, value in globals().items()
        if not (name.startswith("_") or isinstance(value, _types.ModuleType))
    ]
    __all__ = sorted([*__all__, *_DEFERRED])

    def __getattr__(name):
        if name not in _DEFERRED:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from rankmesh.MPI.buffers.byte_buffer import buffer

        globals().update(dict.fromkeys(_DEFERRED, buffer))
        return buffer

    def __dir__():
        return list({*globals(), *_DEFERRED})
