"""`connect`: forming a job out of processes that someone else started."""

import os
from typing import Any

from rankmesh.bootstrap.attach import check_engine
from rankmesh.bootstrap.commands import check_rank_count
from rankmesh.bootstrap.named_engine import on_named_engine
from rankmesh.bootstrap.shared_file import connect_on_host
from rankmesh.bootstrap.stores import DirectoryStore, Store
from rankmesh.comm.communicator import Communicator
from rankmesh.core.arguments import rank_in
from rankmesh.settings import resolve


def connect(
    store: Store | str | os.PathLike[str], rank: int, size: int, **settings: Any
) -> Communicator:
    """Collective: a communicator among `size` processes of one host and one user.

    `store` has `set` and a blocking `get`, as torch's stores do, or is a directory. It serves one
    group of processes at a time.
    """
    size = check_rank_count(size, "size")
    rank, resolved = rank_in(size, rank, "rank"), resolve(settings)
    check_engine(resolved, size)
    if isinstance(store, str | os.PathLike):
        store = DirectoryStore(store)
    elif not (hasattr(store, "set") and hasattr(store, "get")):
        raise TypeError(f"store must be a directory or have `set` and `get`, and is {store!r}")
    return on_named_engine(connect_on_host(store, rank, range(size), size, resolved))
