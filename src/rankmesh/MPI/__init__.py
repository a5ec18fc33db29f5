"""mpi4py's interface on rankmesh. Importing it joins the job, as importing mpi4py.MPI does."""

import types as _types
import typing as _typing

from .addresses import *  # noqa: F403
from .comm_base import *  # noqa: F403
from .communicators import *  # noqa: F403
from .constants import *  # noqa: F403
from .datatypes import *  # noqa: F403
from .environment import *  # noqa: F403
from .errhandlers import *  # noqa: F403
from .exceptions import *  # noqa: F403
from .groups import *  # noqa: F403
from .info import *  # noqa: F403
from .message_handles import *  # noqa: F403
from .ops import *  # noqa: F403
from .pickling import *  # noqa: F403
from .requests import *  # noqa: F403
from .status import *  # noqa: F403
from .topologies import *  # noqa: F403
from .topology_making import *  # noqa: F403
from .unsupported import *  # noqa: F403

if _typing.TYPE_CHECKING:
    from .byte_buffer import buffer as buffer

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
        from .byte_buffer import buffer

        globals().update(dict.fromkeys(_DEFERRED, buffer))
        return buffer

    def __dir__():
        return list({*globals(), *_DEFERRED})
