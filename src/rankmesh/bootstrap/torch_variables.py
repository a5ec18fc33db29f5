"""What torchrun tells its ranks, and what Accelerate, Lightning and their like look for."""

import _socket  # `socket`, which only passes it on, takes 3 ms to import.
import functools
import os

from rankmesh.bootstrap.launch_info import LaunchInfo

RUN_ID, RUN_ID_PREFIX = "TORCHELASTIC_RUN_ID", "rankmesh-"
RESTART_VARIABLES = "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"


@functools.lru_cache(maxsize=256)
def _port_of(inode: int, first_slot: int) -> int:
    """A free one, and the same for all ranks of that world. Nothing listens on it yet."""
    probe = _socket.socket()
    try:
        probe.bind(("", 0))
        port: int = probe.getsockname()[1]
        return port
    finally:
        probe.close()


def torch_variables(launch_info: LaunchInfo) -> dict[str, str]:
    rank, size = str(launch_info.rank), str(launch_info.size)
    port = _port_of(launch_info.inode, launch_info.first_slot)
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    if not (launch_info.first_slot or "RANK" in os.environ):  # The user's, and not an outer job's.
        address = {name: os.environ.get(name) or value for name, value in address.items()}
    return {
        **dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), rank),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), size),
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "ROLE_NAME": "default",
        **address,
        RUN_ID: f"{RUN_ID_PREFIX}{port}",
        **dict.fromkeys(RESTART_VARIABLES, "0"),
        "TORCHELASTIC_USE_AGENT_STORE": "False",  # Rank 0 serves torch's store.
    }


def has_own_address() -> bool:
    """Whether MASTER_PORT is still the one that our launcher chose."""
    return os.environ.get(RUN_ID) == f"{RUN_ID_PREFIX}{os.environ.get('MASTER_PORT')}"
