"""Communicators, collectives and meshes for programs that run as many cooperating processes.

Only the names listed here are public. Each is imported on first use, so that the launcher starts
without NumPy, and a script can still set NumPy's environment variables after importing this.
"""

from rankmesh import moved as _moved
from rankmesh.importing import load as _load

_moved.install()

TYPE_CHECKING = False  # Importing it from typing would delay every job.
if TYPE_CHECKING:
    from rankmesh.bootstrap.adoption import from_mpi4py as from_mpi4py
    from rankmesh.bootstrap.adoption import from_torch as from_torch
    from rankmesh.bootstrap.connect import connect as connect
    from rankmesh.bootstrap.spawned import parent as parent
    from rankmesh.bootstrap.world import init as init
    from rankmesh.bootstrap.world import world as world
    from rankmesh.buffers.packing import pack as pack
    from rankmesh.buffers.packing import pack_into as pack_into
    from rankmesh.buffers.packing import pack_size as pack_size
    from rankmesh.buffers.packing import unpack_into as unpack_into
    from rankmesh.comm.communicator import Communicator as Communicator
    from rankmesh.comm.intercomm import Intercommunicator as Intercommunicator
    from rankmesh.comm.mesh import Mesh as Mesh
    from rankmesh.comm.topologies import CartesianCommunicator as CartesianCommunicator
    from rankmesh.comm.topologies import DistGraphCommunicator as DistGraphCommunicator
    from rankmesh.comm.topologies import GraphCommunicator as GraphCommunicator
    from rankmesh.comm.window import Window as Window
    from rankmesh.core.arguments import ANY as ANY
    from rankmesh.core.request import Request as Request
    from rankmesh.core.request import Status as Status
    from rankmesh.core.request import wait_all as wait_all
    from rankmesh.core.request import wait_any as wait_any
    from rankmesh.errors import DeadlockError as DeadlockError
    from rankmesh.errors import Error as Error
    from rankmesh.errors import MismatchError as MismatchError
    from rankmesh.errors import PeerError as PeerError
    from rankmesh.errors import TimeoutError as TimeoutError
    from rankmesh.errors import UnsupportedError as UnsupportedError
    from rankmesh.geometry import Group as Group
    from rankmesh.geometry import Layout as Layout
    from rankmesh.geometry import Relation as Relation
    from rankmesh.geometry import balanced_dims as balanced_dims
    from rankmesh.geometry import partition as partition
    from rankmesh.geometry.placement import Placement as Placement
    from rankmesh.launcher.launch import launch as launch
    from rankmesh.launcher.spawn import spawn as spawn

    __version__: str
else:
    _NAMES = {
        "core.arguments": "ANY",
        "comm.communicator": "Communicator",
        "comm.mesh": "Mesh",
        "core.request": "Request Status wait_all wait_any",
        "comm.topologies": "CartesianCommunicator DistGraphCommunicator GraphCommunicator",
        "comm.intercomm": "Intercommunicator",
        "comm.window": "Window",
        "buffers.packing": "pack pack_into pack_size unpack_into",
        "errors": "DeadlockError Error MismatchError PeerError TimeoutError UnsupportedError",
        "geometry": "Group Layout Relation balanced_dims partition",
        "geometry.placement": "Placement",
        "bootstrap.adoption": "from_mpi4py from_torch",
        "bootstrap.connect": "connect",
        "bootstrap.spawned": "parent",
        "bootstrap.world": "init world",
        "launcher.launch": "launch",
        "launcher.spawn": "spawn",
    }
    _HOMES = {name: home for home, names in _NAMES.items() for name in names.split()}
    __all__ = sorted(_HOMES)

    def __getattr__(name):
        if name == "__version__":
            return _load("importlib.metadata").version(__name__)
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(_load(f"{__name__}.{_HOMES[name]}"), name)
        return value

    def __dir__():
        return [*__all__, "__version__"]
